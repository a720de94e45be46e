"""The functions of a parsed module that a user can call, and how each is called."""

from __future__ import annotations

import dataclasses

from scaledmm.core.signature import MAIN, Function, Signature, TensorSpec
from scaledmm.errors import InputError, UnsupportedProgramError
from scaledmm.formats.dtypes import DType
from scaledmm.ir import control, dialect, tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program
from scaledmm.ir.torch_types import TorchTensor
from scaledmm.ir.types import Type
from scaledmm.ir.values import attribute


def name_entry_point(program: Program) -> None:
    """A function that another calls is a part of that one, unless it is `@main`. A lone one that is left is `@main`."""
    if program.functions:
        return
    called = {call.attributes["callee"].value for call in program.operations("func.call")} - {MAIN}
    for name, function in program.definitions(public=True).items():
        if name in called:
            function.attributes["sym_visibility"] = attribute("private")
    if len(public := program.definitions(public=True)) == 1 and MAIN not in program.definitions():
        public.popitem()[1].attributes["sym_name"] = attribute(MAIN)


def read_signatures(program: Program) -> None:
    """Of each public function that has no record yet. An exported program brings its own."""
    public, known = program.definitions(public=True), program.functions
    if not public:
        raise InputError("the module has no public function that no other calls; make one public")
    stateful = bool(dialect.declared_state(program))
    program.functions = {
        name: known.get(name) or Function(dataclasses.replace(signature_of(each), stateful=stateful))
        for name, each in public.items()
    }


def signature_of(function: mlir.Operation) -> Signature:
    """Its inputs are named `input_0`, `input_1` and so on."""
    type, owner = control.type_of(function), f"@{control.symbol_of(function)}"
    return Signature.flat(
        [spec_of_type(f"input_{i}", argument, owner) for i, argument in enumerate(type.inputs)],
        [spec_of_type(f"output_{i}", result, owner) for i, result in enumerate(type.results)],
    )


def spec_of_type(name: str, type: mlir.Type, owner: str = "a function") -> TensorSpec:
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
        raise UnsupportedProgramError(f"{name} is {type}; {owner} must take and return tensors of known rank and dtype")
    return TensorSpec(name, dtype, shape)
