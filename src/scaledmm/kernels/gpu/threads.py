"""Hand-written GPU kernels: the threads of one block, and how they exchange values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from scaledmm.ir import control, vectors
from scaledmm.ir.bindings import mlir
from scaledmm.ir.dispatch import Buffer, dispatch
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import I32, INDEX, Type
from scaledmm.ir.values import Value, as_value, attribute, create, emit, segments
from scaledmm.kernels.gpu import grids
from scaledmm.targets.gpu import Gpu

MOST_TENSORS = 16  # that IREE's drivers bind for one launch
Combine = Callable[[Value, Value], Value]
_THREAD_ID = {"cuda": "nvvm.read.ptx.sreg.tid.x", "rocm": "amdgcn.workitem.id.x"}


@dataclass(frozen=True)
class Block:
    """It calls intrinsics, because the attributes of the GPU dialect's ops differ between our MLIR and IREE's."""

    gpu: Gpu
    warps: int

    @property
    def threads(self) -> int:
        return self.warps * self.gpu.lanes

    def thread(self) -> Value:
        return vectors.intrinsic(_THREAD_ID[self.gpu.backend], [], I32).to(INDEX)

    def launch(
        self,
        name: str,
        grid: Sequence[grids.Blocks],
        sizes: Sequence[Size],
        inputs: Sequence[Value],
        outputs: Sequence[tuple[Sequence[Size], Type]],
        body: Callable[..., None],
        in_place: Sequence[int] = (),
    ) -> list[Value]:
        """As `dispatch`, but each thread runs `body`."""
        counts, shape = [axis.launched for axis in grid], (self.threads, self.gpu.lanes)
        return dispatch(name, counts, sizes, inputs, outputs, body, in_place, shape, grids.attributes(grid))

    def across_lanes(self, value: Value, lanes: int, combine: Combine) -> Value:
        """The 32-bit values of each run of `lanes` lanes, combined. Every lane of the warp must take part."""
        for step in range(lanes.bit_length() - 1):
            value = combine(value, self._of_other_lane(value.bitcast(I32), 1 << step).bitcast(value.type))
        return value

    def across_threads(self, value: Value, combine: Combine) -> Value:
        """Every thread's 32-bit value, combined in the same order on every run. Every thread must take part."""
        value, lanes = self.across_lanes(value, self.gpu.lanes, combine), self.gpu.lanes
        if self.warps == 1:
            return value
        of_warps, thread = shared(self.warps, value.type), self.thread()
        control.when((thread % lanes).eq(0), lambda: of_warps.store(thread // lanes, value))
        barrier()
        value = of_warps.item(thread % self.warps)
        barrier()  # in a loop, the next round writes here again
        return self.across_lanes(value, self.warps, combine)

    def _of_other_lane(self, word: Value, distance: int) -> Value:
        if self.gpu.backend == "cuda":
            operands = [as_value(each, I32) for each in (-1, word, distance, 31)]
            return vectors.intrinsic("nvvm.shfl.sync.bfly.i32", operands, I32)
        other = (self.thread() % self.gpu.lanes ^ distance).to(I32)
        return vectors.intrinsic("amdgcn.ds.bpermute", [other * 4, word], I32)


def shared(size: int, element: Type) -> Buffer:
    """An array in the block's shared memory."""
    type = mlir.Type.parse(f"memref<{size}x{element}, #gpu.address_space<workgroup>>")
    function = control.enclosing_function()
    notes = function.parent.parent.attributes
    notes[grids.SHARED_BYTES] = attribute(notes[grids.SHARED_BYTES].value + size * element.bits // 8)
    with mlir.InsertionPoint.at_block_begin(function.regions[0].blocks[0]):
        return Buffer(emit("memref.alloc", [], type, operandSegmentSizes=segments(0, 0)), element, size)


def barrier() -> None:
    create("gpu.barrier")
