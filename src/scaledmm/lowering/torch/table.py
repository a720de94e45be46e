"""The closed table of ops. Any other op is decomposed into these before it is imported, or refused."""

from __future__ import annotations

import functools
import math
from typing import Any

from scaledmm.formats.dtypes import I32, I64
from scaledmm.ir.torch_calls import TensorType, TorchCall
from scaledmm.lowering.torch import creation, gathers, numbers, scatters, sequences, sorting
from scaledmm.lowering.torch.casts import lower_cast, lower_view
from scaledmm.lowering.torch.elementwise import lower_elementwise
from scaledmm.lowering.torch.reductions import lower_extreme, lower_total
from scaledmm.lowering.torch.reshapes import lower_reshape
from scaledmm.lowering.torch.rows import ANY, FLOATS, PYTHON, Condition, Lowering, Row, row


def _is_constant(argument: Any) -> bool:
    return argument is not ... and (not isinstance(argument, list) or ... not in argument)


def _has_elements(*arguments: Any) -> bool:
    return all(0 not in tensor.shape for tensor in TorchCall("", list(arguments), []).inputs)


def _are_integers(indices: Any) -> bool:
    given = [index for index in indices if index is not None] if isinstance(indices, list) else []
    return bool(given) and all(isinstance(index, TensorType) and index.dtype in (I32, I64) for index in given)


def _are_alike(tensors: Any, dim: Any) -> bool:
    return isinstance(tensors, list) and _has_elements(tensors) and len({tensor.dtype for tensor in tensors}) == 1


def _has_short_rows(x: TensorType, *others: Any) -> bool:
    return _has_elements(x, *others) and bool(x.shape) and (x.shape[-1] or math.inf) <= 2**17


_CONSTANTS = Condition("constant axes and flags", lambda *arguments: all(map(_is_constant, arguments)))
_AXES = Condition("not 0-d", lambda x, *_: x.shape)
_FILLED = Condition("not empty", _has_elements)
_LISTED = Condition("sizes in a list", lambda first, second, *_: isinstance(first, list) or isinstance(second, list))
_INDICES = Condition("integer indices", lambda x, indices, *flags: _are_integers(indices) and ... not in flags)
_BINARY = "Tensor Scalar"


def _elementwise(names: str, overloads: str = "default", prefix: str = "") -> list[Row]:
    return [row(name, lower_elementwise, overloads, prefix + name) for name in names.split()]


def _by_target(name: str, lowering: Lowering, overloads: str = "default", **others: Any) -> Row:
    return row(name, lowering, overloads, **others, on_cpus=functools.partial(lowering, on_cpu=True))


_ELEMENTWISE = [
    *_elementwise("add sub rsub mul fmod copysign eq ne lt le gt ge masked_fill", _BINARY),
    *_elementwise("neg abs sign signbit reciprocal ceil floor round trunc sqrt rsqrt maximum minimum"),
    *_elementwise("isnan isinf isfinite logical_not logical_and logical_or bitwise_not"),
    *_elementwise("exp exp2 expm1 log log2 log10 log1p sin cos atan tanh erf erfc sigmoid"),
    *_elementwise("relu relu6 hardtanh silu gelu", prefix="nn.functional."),
    *_elementwise("clamp clamp_min clamp_max", "default Tensor"),
    *_elementwise("remainder", f"{_BINARY} Scalar_Tensor"),
    *_elementwise("floor_divide", "default Scalar"),
    *_elementwise("bitwise_and bitwise_or bitwise_xor", f"{_BINARY} Scalar_Tensor"),
    *_elementwise("bitwise_left_shift bitwise_right_shift", "Tensor Tensor_Scalar Scalar_Tensor"),
    *(row(f"__{name}__", lower_elementwise, _BINARY, "operators") for name in ("and", "or", "xor", "lshift", "rshift")),
    *_elementwise("pow", "Tensor_Tensor Tensor_Scalar Scalar"),
    *_elementwise("where", "self ScalarSelf ScalarOther Scalar"),
    *_elementwise("ldexp", "Tensor"),
    row("div", lower_elementwise, f"{_BINARY} Tensor_mode Scalar_mode"),
]

_CONVERSIONS = [
    row("_to_copy", lower_cast, samples="casts"),
    row("type_as", lower_cast, samples="casts"),
    row("prims.convert_element_type", lower_cast, samples="casts"),
    row("to", lower_cast, "dtype dtype_layout device other", "casts"),
    row("view", lower_view, "dtype", "bit_views", ANY),
    row("full", creation.lower_full, condition=_LISTED),
    row("scalar_tensor", creation.lower_scalar_tensor),
    row(
        "arange",
        creation.lower_arange,
        "start_step",
        condition=Condition("integer bounds", lambda *given: all(type(x) is int or x is ... for x in given[:3])),
    ),
]

_MOVES = [
    row("view", lower_reshape, types=ANY, condition=_LISTED),
    row("_unsafe_view", lower_reshape, samples="aliases", types=ANY, condition=_LISTED),
    *(
        row(name, lambda _, x, *how: x, samples="aliases", types=ANY)
        for name in ("clone", "alias", "detach", "contiguous")
    ),
    row("reshape", lower_reshape, samples="reshape aliases", types=ANY, condition=_LISTED),
    row("unsqueeze", None, types=ANY, condition=_FILLED),
    row(
        "squeeze",
        None,
        "dim",
        "aliases",
        types=ANY,
        condition=Condition("a size of 1", lambda x, dim: x.shape and x.shape[dim] == 1),
    ),
    row("permute", None, types=ANY, condition=_AXES),
    row("transpose", None, "int", types=ANY, condition=_AXES),
    row("t", None, types=ANY, condition=Condition("a matrix", lambda x: len(x.shape) == 2)),
    row("expand", None, types=ANY),
    row("slice", None, "Tensor", types=ANY),
    row("select", None, "int", types=ANY),
    row(
        "slice_scatter",
        None,
        types=ANY,
        condition=Condition("one type, not empty", lambda x, y, *_: _are_alike([x, y], 0)),
    ),
    row("cat", None, types=ANY, condition=Condition("one type, none empty", _are_alike)),
    row("constant_pad_nd", creation.lower_pad, types=ANY, condition=_LISTED),
]

_INDEXING = [
    _by_target("embedding", gathers.lower_embedding, samples="nn.functional.embedding", types=ANY),
    row("index_select", gathers.lower_index_select, types=ANY, condition=_CONSTANTS),
    row("gather", gathers.lower_gather, types=ANY, condition=_CONSTANTS),
    row("index", gathers.lower_index, "Tensor Tensor_hacked_twin", "indexing", ANY, _INDICES),
    _by_target("_unsafe_index", gathers.lower_index, "Tensor", samples="flip indexing", types=ANY, condition=_INDICES),
    row("index_put", scatters.lower_index_put, "default hacked_twin", "index_put assignment", ANY, _INDICES),
    row("index_copy", scatters.lower_index_copy, types=ANY, condition=_CONSTANTS),
    row(
        "index_add",
        scatters.lower_index_copy,
        condition=Condition("an alpha of 1", lambda *given: given[-1] == 1 and ... not in given),
    ),
    row("scatter", scatters.lower_scatter, "src", "scatter assignment", types=ANY, condition=_CONSTANTS),
    row("scatter_add", scatters.lower_scatter, condition=_CONSTANTS),
    row(
        "scatter_reduce",
        scatters.lower_scatter,
        "two",
        condition=Condition(
            "`include_self`, no mean", lambda *given: given[-1] is True and given[-2] in ("sum", "prod", "amax", "amin")
        ),
    ),
    _by_target("nonzero", sequences.lower_nonzero, condition=_AXES),
]

_REDUCTIONS = [
    _by_target("sum", lower_total, "default dim_IntList", condition=_CONSTANTS),
    _by_target("mean", lower_total, "default dim", condition=_CONSTANTS),
    row("prod", lower_total, "default dim_int", condition=_CONSTANTS),
    *(row(name, lower_extreme, condition=_CONSTANTS) for name in ("amax", "amin", "argmax", "argmin")),
    *(row(name, lower_extreme, "default dim", condition=_CONSTANTS) for name in ("max", "min")),
    *(_by_target(name, sequences.lower_scan, condition=_CONSTANTS) for name in ("cumsum", "cumprod", "logcumsumexp")),
    _by_target("sort", sorting.lower_sort, "default stable", condition=_CONSTANTS),
    row(
        "searchsorted",
        sorting.lower_searchsorted,
        "Tensor",
        condition=Condition(
            "one type, no `side` or `sorter`",
            lambda ordered, x, narrow, right, *rest: _are_alike([ordered, x], 0) and right is not ... and not any(rest),
        ),
    ),
]

_PRODUCTS = [
    row("mm", None, types=FLOATS, condition=Condition("not empty, a static K to 2^17", _has_short_rows)),
    row("bmm", None, types=FLOATS, condition=_FILLED),
    row(
        "addmm",
        None,
        samples="addmm products",
        types=FLOATS,
        condition=Condition(
            "as `mm`, alpha and beta of 1",
            lambda bias, x, y, *factors: _has_short_rows(x, y, bias) and factors == (1, 1),
        ),
    ),
    row(
        "linear",
        None,
        samples="nn.functional.linear",
        types=FLOATS,
        condition=Condition(
            "as `mm`, a matrix of weights", lambda x, weight, bias: _has_short_rows(x) and len(weight.shape) == 2
        ),
    ),
    row(
        "convolution",
        None,
        samples="nn.functional.conv1d nn.functional.conv2d nn.functional.conv3d",
        types=FLOATS,
        condition=Condition(
            "not transposed, groups only in 2-d and with static filters",
            lambda x, weight, bias, stride, padding, dilation, transposed, _, groups: (
                _has_elements(x)
                and transposed is False
                and len(stride) == len(padding) == len(dilation) == len(x.shape) - 2
                and (groups == 1 or (len(x.shape) == 4 and None not in weight.shape))
            ),
        ),
    ),
]


def _on_numbers(names: str, overloads: str) -> list[Row]:
    return [row(name, numbers.lower_arithmetic, overloads, "sizes", PYTHON) for name in names.split()]


_NUMBERS = [
    Row(("aten.size.int", "aten.sym_size.int"), None, ("sizes",), ANY),
    row("_assert_scalar", None, samples="assertions", types=PYTHON),
    row("item", numbers.lower_item, samples="items"),
    # The importer spells this op by its result's type.
    Row(
        ("aten._local_scalar_dense", "aten.Int.Tensor", "aten.Float.Tensor", "aten.Bool.Tensor"),
        numbers.lower_item,
        ("items", "assertions"),
    ),
    *_on_numbers("add sub mul eq ne lt le gt ge prim.max prim.min", "int float"),
    *_on_numbers("floordiv remainder Float", "int"),
    *_on_numbers("div ceil floor sqrt pow", "float"),
    *_on_numbers("Int", "float bool"),
    *_on_numbers("__and__ __or__", "bool"),
    *_on_numbers("__not__", "default"),
]

SECTIONS = {
    "Elementwise": _ELEMENTWISE,
    "Casts and new tensors": _CONVERSIONS,
    "Moves": _MOVES,
    "Indexing": _INDEXING,
    "Along axes": _REDUCTIONS,
    "Products": _PRODUCTS,
    "Sizes and numbers": _NUMBERS,
}
ROWS = [each for rows in SECTIONS.values() for each in rows]
_BY_NAME = {name: each for each in ROWS for name in each.names}


def row_of(call: TorchCall) -> Row | None:
    """The row that takes this call."""
    found = _BY_NAME.get(call.name)
    return found if found is not None and found.accepts(call) else None
