"""Calls a norm's kernel, unless the matmul that reads it can compute it on the way."""

from __future__ import annotations

from scaledmm.ir import dialect, tensors
from scaledmm.ir.tensors import AXES
from scaledmm.ir.torch_types import to_builtin
from scaledmm.ir.types import F32, F64, Type
from scaledmm.ir.values import Value, emit
from scaledmm.ir.views import readers, viewed
from scaledmm.kernels import codecs
from scaledmm.kernels.kernel import Inline
from scaledmm.kernels.selection import choose
from scaledmm.lowering.binding import layers
from scaledmm.lowering.binding.uses import Binding
from scaledmm.ops.matmul import Role
from scaledmm.ops.normalisation import Normalisation


def bind(binding: Binding) -> Value:
    if binding.description.kind == "layer_norm" and _is_taken_in(binding):
        return _layer_norm(binding.description, {name: to_builtin(x) for name, x in binding.given.items()})
    return layers.bind(binding)


def _is_taken_in(binding: Binding) -> bool:
    """Whether its first reader is a matmul, on the same rows, whose kernel takes in what makes its A."""
    norm = binding.site.operation
    found = list(readers(Value(norm.result)))
    if not found or any(each.block != norm.block for each in found):
        return False
    first = next(each for each in found if not any(other.is_before_in_block(each) for other in found))
    if first.name != dialect.MATMUL or viewed(dialect.arguments_of(first)[Role.A]).raw != norm.result:
        return False
    matmul = dialect.description_of(first)
    choice = choose(matmul, binding.options)
    takes_in = isinstance(build := choice.kernel.build, Inline) and build.takes_in and choice.computes == matmul
    return takes_in and matmul.k == binding.description.shape[-1]


def _layer_norm(norm: Normalisation, given: dict[str, Value]) -> Value:
    """As operations that work row by row. The mean is summed in float64, so that a large offset costs no precision."""
    x, affine = given["input"], {name: given[name] for name in ("weight", "bias") if name in given}
    sizes, length = tensors.sizes(x), norm.shape[-1] or 0
    axes = AXES[: len(sizes)]
    whole, by_row = (x, axes), axes[:-1]

    def zeros(type: Type) -> tuple[Value, str]:
        return tensors.full(sizes[:-1], 0, type), by_row

    def centred(stored: Value, mean: Value) -> Value:
        return codecs.decode(stored, norm.dtype) - mean

    def add_square(stored: Value, mean: Value, total: Value) -> Value:
        distance = centred(stored, mean)
        return total + distance * distance

    def element(stored: Value, mean: Value, factor: Value, *terms: Value) -> Value:
        value = centred(stored, mean) * factor
        for name, term in zip(affine, terms, strict=False):
            decoded = codecs.decode(term, getattr(norm, name))
            value = value * decoded if name == "weight" else value + decoded
        return codecs.encode(value, norm.result)

    sums = tensors.generic([whole], zeros(F64), lambda stored, total: total + codecs.decode(stored, norm.dtype).to(F64))
    means = tensors.elementwise([sums], F32, lambda total: (total / length).to(F32))
    squares = tensors.generic([whole, (means, by_row)], zeros(F32), add_square)
    factors = tensors.elementwise([squares], F32, lambda x: 1.0 / emit("math.sqrt", [x / length + norm.epsilon], F32))
    inputs = [whole, (means, by_row), (factors, by_row), *((each, axes[-1]) for each in affine.values())]
    return tensors.generic(inputs, (tensors.empty(sizes, Type(norm.result.storage)), axes), element)
