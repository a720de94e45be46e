"""What dynamic sizes leave to run time. A kernel's caller checks K and each count of elements; the rest is here."""

from __future__ import annotations

from collections.abc import Iterator

from scaledmm.errors import Diagnostic, Origin
from scaledmm.formats.layouts import K_FIRST
from scaledmm.formats.scale_shapes import Shape, ShapeRule, needed, shape_text
from scaledmm.importer.dialect.call_sites import Site, Tensor
from scaledmm.ir import control
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import is_public, replace
from scaledmm.ir.torch_ops import size_of
from scaledmm.ir.torch_types import TorchTensor
from scaledmm.ir.values import Value, emit
from scaledmm.verifiers.rules import scales_of


def check_at_run_time(site: Site, where: Origin) -> None:
    """With the count checked, and one size of a matrix known, its other size is right too."""
    for tensor, shape, fault in _expected_matrices(site):
        if tensor.shape is None or len(tensor.shape) != 2:
            continue
        for axis, (found, size) in enumerate(zip(tensor.shape, shape, strict=True)):
            if found is None and size is not None:
                control.require(size_of(tensor.value, axis).eq(size), f"{where}: {fault}" if str(where) else fault)
    if site.k is None:
        for holds, fault in _with_dynamic_k(site):
            control.require(holds, str(Diagnostic(where, fault)))


def _with_dynamic_k(site: Site) -> Iterator[tuple[Value, str]]:
    """Neither size of a matrix of scales may be known then."""
    for side, name, tensor, scaling in scales_of(site):
        scale = scaling.laid_out(side.first_swizzle)
        assert scale is not None
        need = needed(scale, side.rows_name, side.rows, None)
        if scale.block_k and need.rule is not ShapeRule.ANY and len(tensor.shape or ()) == 2:
            rows = scale.grid(size_of(side.operand.value, int(side is site.b)), 1)[0]
            yield size_of(tensor.value, int(scale.layout is K_FIRST)).eq(rows), f"R9: {name} must be {need}"
    if site.bias is not None and not site.is_v1:
        yield size_of(site.a.operand.value, 1) > 0, "K is 0, where PyTorch drops the bias; add the bias to the result"


def _expected_matrices(site: Site) -> Iterator[tuple[Tensor, Shape, str]]:
    for side, name, tensor, scaling in scales_of(site):
        scale = scaling.laid_out(side.first_swizzle)
        assert scale is not None
        need = needed(scale, side.rows_name, side.rows, site.k)
        if need.rule is not ShapeRule.ANY:
            yield tensor, need.shape, f"R9: {name} must be {need}"
    if site.bias is not None:
        yield site.bias, (1, site.b.rows), "R10: the bias must be [N] or [1, N]"
    if site.result.shape is not None:
        fault = f"R11: [M, N] must be {shape_text(site.result.shape)}, as the result's type says"
        yield site.a.operand, (site.result.size(0), None), fault
        yield site.b.operand, (None, site.result.size(1)), fault


def replace_result(operation: mlir.Operation, inferred: Value) -> None:
    """Replaces a call by a value of the inferred type, which may say more or less than the declared one."""
    declared = TorchTensor.of(operation.result.type)
    if declared is None or declared.shape is None or declared.dtype is None:
        _return_directly(operation, inferred)
    if inferred.raw.type != operation.result.type:
        inferred = emit("torch.tensor_static_info_cast", [inferred], operation.result.type)
    replace(operation, [inferred])


def _return_directly(operation: mlir.Operation, inferred: Value) -> None:
    """A model's results need a rank and a dtype, so an entry point takes those that were inferred."""
    function = operation.parent
    if function.name != "func.func" or not is_public(function):
        return
    for use in list(operation.result.uses):
        user = use.owner.operation
        if user.name == "func.return":
            user.operands[use.operand_number] = inferred.raw
            control.set_types(function, results=[result.type for result in user.operands])
