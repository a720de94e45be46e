"""The operations that move elements without reading them, and so mean the same on any type of one width."""

from __future__ import annotations

from scaledmm.core import views
from scaledmm.formats.dtypes import BOOL, I32, I64
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import operands, results
from scaledmm.ir.torch_ops import dtype_of, family, literal, name_of, tensor_operands


def _names(*lines: str) -> frozenset[str]:
    return frozenset(" ".join(lines).split())


_SELECTIONS = _names(
    "numpy_T movedim expand expand_as broadcast_to repeat repeat_interleave tile flip roll",
    "slice select narrow as_strided unfold diagonal split split_with_sizes chunk unbind embedding gather index",
    "index_select",
)
_COMBINATIONS = _names(
    "cat stack copy slice_scatter select_scatter index_copy index_put",
)
_QUERIES = frozenset(["size", "sym_size", "numel", "sym_numel", "dim", "_assert_tensor_metadata"])
_ACCUMULATE = 3  # the operand that has a put add to what is there


def only_moves(operation: mlir.Operation) -> bool:
    name = family(operation)
    if name in views.SAME_ORDER | views.PERMUTATIONS | _SELECTIONS | _QUERIES:
        return True
    if name == "constant_pad_nd":
        return repr(literal(operands(operation)[2])) in ("0", "0.0")
    if name not in _COMBINATIONS and name_of(operation) != "aten.scatter.src":
        return False
    if name == "index_put" and literal(operands(operation)[_ACCUMULATE]) is not False:
        return False
    indices = {BOOL, I32, I64} if name.startswith(("index", "scatter")) else set()
    return len({dtype_of(value) for value in (*tensor_operands(operation), *results(operation))} - indices) <= 1
