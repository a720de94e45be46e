"""Replaces each verified call of a grouped matmul by its description."""

from __future__ import annotations

from dataclasses import replace

from scaledmm.errors import Origin
from scaledmm.formats import dtypes
from scaledmm.importer.dialect.grouped_sites import GroupedSite
from scaledmm.ir import dialect, tensors
from scaledmm.ir.constants import transposed
from scaledmm.ir.program import Program, before, erase_dead
from scaledmm.ir.torch_ops import VIEW, shape_of, tensor_type, torch_int
from scaledmm.ir.torch_types import TorchTensor, from_builtin, to_builtin
from scaledmm.ir.types import I32, Type, tensor
from scaledmm.ir.values import Value, emit
from scaledmm.lowering.binding.sizes import require_size
from scaledmm.lowering.describing.calls import constant_if_weights
from scaledmm.lowering.describing.deferred import replace_result
from scaledmm.ops.grouped_matmul import OFFSETS, GroupedMatmul, GroupedRole
from scaledmm.ops.matmul import SIDES, Matmul, Role
from scaledmm.verifiers import grouped_matmuls, require_valid
from scaledmm.verifiers.grouped_rules import result_shape


def describe_grouped_calls(program: Program) -> None:
    findings = grouped_matmuls.examine(program)
    require_valid(findings)
    # Last first: a site holds its operands' values, and one of those may be the result of an earlier call.
    for finding in reversed(findings):
        with before(finding.operation):
            replace_result(finding.operation, _described(program, finding.site))
    if findings:
        erase_dead(program)


def _described(program: Program, site: GroupedSite) -> Value:
    call, operands, k = site.one_group, grouped_matmuls.operands_of(site), grouped_matmuls.stated_k(site)
    assert operands and site.cut and site.groups is not None and call.out_element
    stored = call.a.operand.value, transposed(program, call.b.operand.value)
    sides = list(zip(call.sides, operands, stored, strict=True))[:: -1 if site.cut == "N" else 1]
    arguments: dict[GroupedRole, Value] = {OFFSETS: site.offsets.value} if site.offsets else {}
    for roles, (side, _, elements) in zip(SIDES, sides, strict=True):
        arguments |= zip(roles, (elements, *(scale.value for scale in side.scales or ())), strict=False)
    (left, a, _), (right, b, _) = sides
    b = constant_if_weights(program, b, *(arguments[role] for role in (Role.B, Role.B_SCALE) if role in arguments))
    matmul = Matmul(a, b, left.rows, right.rows, k or 0, dtypes.BY_MLIR[call.out_element], None, call.fast_accum)
    grouped = GroupedMatmul(matmul.with_dynamic_k() if k is None else matmul, site.groups, site.cut, True)
    result = TorchTensor(result_shape(site), call.out_element)
    if site.cut == "none":
        batch = _batch(grouped, arguments, tensor(result_shape(site), matmul.result))
        return _viewed(from_builtin(batch, tensor_type(result_shape(site), _storage(matmul.result))), matmul.result)
    if site.cut == "N":
        swapped = replace(result, shape=(matmul.m, matmul.n))
        return transposed(program, dialect.described(grouped, arguments, swapped.build()))
    return dialect.described(grouped, arguments, result.build())


def _batch(grouped: GroupedMatmul, arguments: dict[GroupedRole, Value], result: Type) -> Value:
    """A stack of A is one matrix, whose groups are equal."""
    groups, matmul = grouped.groups, grouped.matmul
    a, b = (to_builtin(_viewed(arguments[role], _storage(matmul.operand(role).element))) for role in (Role.A, Role.B))
    (count, m, k), n = tensors.sizes(a), tensors.dim(b, 1)
    require_size(count, groups, Origin(), "a and b must have equal numbers of groups")
    ends = tensors.generate([groups], I32, lambda group: ((group + 1) * m).to(I32))
    stacked = replace(grouped, matmul=replace(matmul, m=matmul.m and groups * matmul.m), checks_offsets=False)
    arguments = arguments | {Role.A: tensors.reshape(a, [groups * m, k]), OFFSETS: ends}
    rows = dialect.described(stacked, arguments, tensors.shaped([groups * m, n], result.element))
    return tensors.cast(tensors.reshape(rows, [groups, m, n]), result)


def _storage(dtype: dtypes.DType) -> dtypes.DType:
    """A builtin tensor has a low-precision float's bytes, and only a Torch tensor of bytes converts to that."""
    return dtypes.U8 if dtype.low_precision else dtype


def _viewed(value: Value, dtype: dtypes.DType) -> Value:
    type = tensor_type(shape_of(value), dtype)
    return value if value.raw.type == type else emit(VIEW, [value, torch_int(dtypes.SCALAR_TYPES[dtype])], type)
