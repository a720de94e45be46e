"""The pixels under each place of a window on an image, copied into the rows of a matmul."""

from __future__ import annotations

from collections.abc import Sequence

from scaledmm.errors import Diagnostic, Origin
from scaledmm.ir import control, tensors
from scaledmm.ir.tensors import Size
from scaledmm.ir.values import Value, select
from scaledmm.ops.convolution import Window


def require_room(windows: Sequence[Window], lengths: Sequence[Size], where: Origin) -> None:
    """Checks the dynamic ones of an image's lengths on each call."""
    for length, window in zip(lengths, windows, strict=True):
        if isinstance(length, Value):
            fault = Diagnostic(where, "the input is empty, or smaller than the filter when it is padded")
            control.require((length > 0) & (length + 2 * window.padding > window.reach), str(fault))


def patches(image: Value, windows: Sequence[Window], places: Sequence[Size], depth: int, outside: int = 0) -> Value:
    """[batch, *places, *window sizes, depth], of an image [batch, height, width, channels] that has pixels."""
    batch, *sizes = tensors.sizes(image)

    def entry(n: Value, *at: Value) -> Value:
        wanted = [at[i] * each.stride + at[2 + i] * each.dilation - each.padding for i, each in enumerate(windows)]
        y, x = (index.max(0).min(size - 1) for index, size in zip(wanted, sizes, strict=False))
        channel = at[4] if sizes[2] == depth else at[4].min(sizes[2] - 1)
        inside = y.eq(wanted[0]) & x.eq(wanted[1]) & channel.eq(at[4])
        return select(inside, tensors.extract(image, n, y, x, channel), outside)

    return tensors.generate([batch, *places, *(each.size for each in windows), depth], image.type.element, entry)
