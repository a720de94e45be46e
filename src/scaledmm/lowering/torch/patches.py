"""The patches that no convolution has absorbed, which are copied for their matmul."""

from __future__ import annotations

import math

from scaledmm.ir import tensors, windows
from scaledmm.ir.program import Program, before, origin, replace
from scaledmm.ir.torch_ops import OPAQUE
from scaledmm.ir.torch_types import from_builtin, to_builtin
from scaledmm.ir.types import tensor
from scaledmm.ir.values import Value
from scaledmm.kernels.gpu.matmul import flow
from scaledmm.lowering.describing.convolutions import read_patches
from scaledmm.ops.convolution import Patches


def lower_patches(program: Program) -> None:
    for operation in program.operations(OPAQUE):
        if (call := read_patches(operation)) is None:
            continue
        with before(operation):
            patches, image = call.patches, to_builtin(call.image)
            batch, *lengths, _ = tensors.sizes(image)
            windows.require_room(patches.windows, lengths, origin(operation))
            places = patches.places(lengths)
            rows = image if patches.are_pixels else _copied(patches, image, batch, places)
            rows = tensors.reshape(rows, [batch * math.prod(places), patches.k])
            rows = tensors.cast(rows, tensor((patches.rows, patches.k), rows.type.element))
            replace(operation, [from_builtin(rows, operation.result.type)])


def _copied(patches: Patches, image: Value, batch: tensors.Size, places: list[tensors.Size]) -> Value:
    """In a kernel as it stands. IREE would flatten it, and find each element by five divisions."""
    shape = [batch, *places, *(window.size for window in patches.windows), patches.depth]
    return flow.one_launch(
        shape, image.type.element, lambda: windows.patches(image, patches.windows, places, patches.depth)
    )
