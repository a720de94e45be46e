"""The function of a parsed module that is compiled, and how it is called."""

from __future__ import annotations

from scaledmm.core.signature import Signature, TensorSpec
from scaledmm.errors import InputError, UnsupportedProgramError
from scaledmm.formats.dtypes import DType
from scaledmm.ir import control, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program
from scaledmm.ir.torch_types import TorchTensor
from scaledmm.ir.types import Type
from scaledmm.ir.values import attribute


def name_entry_point(program: Program) -> None:
    public = {
        name: function
        for name, function in program.functions().items()
        if "sym_visibility" not in function.attributes or function.attributes["sym_visibility"].value == "public"
    }
    if "main" in public:
        return
    if len(public) != 1:
        raise InputError(f"the module has {len(public)} public functions {list(public)}; name the one to compile @main")
    public.popitem()[1].attributes["sym_name"] = attribute("main")


def read_signature(program: Program) -> None:
    program.signature = signature_of(program)


def signature_of(program: Program) -> Signature:
    """Its inputs are named `input_0`, `input_1` and so on."""
    functions = program.functions()
    if "main" not in functions:
        raise InputError("the module has no function @main")
    type = control.type_of(functions["main"])
    return Signature.flat(
        [_spec_of_type(f"input_{i}", argument) for i, argument in enumerate(type.inputs)],
        [_spec_of_type(f"output_{i}", result) for i, result in enumerate(type.results)],
    )


def _spec_of_type(name: str, type: mlir.Type) -> TensorSpec:
    dtype: DType | None = None
    shape = None
    if isinstance(type, mlir.RankedTensorType):
        builtin = Type.of(type)
        dtype, shape = tosa.dtype_of(builtin), builtin.shape
        if dtype is not None and dtype.per_byte > 1:
            if not shape or (shape[-1] or 0) % dtype.per_byte:
                raise UnsupportedProgramError(
                    f"{name} is {type}; FP4 is passed in pairs, so its last size must be even"
                )
            shape = (*shape[:-1], shape[-1] and shape[-1] // dtype.per_byte)
    elif (tensor := TorchTensor.of(type)) is not None:
        dtype, shape = tensor.dtype, tensor.shape
    if dtype is None or shape is None:
        raise UnsupportedProgramError(f"{name} is {type}; @main must take and return tensors of known rank and dtype")
    return TensorSpec(name, dtype, shape)
