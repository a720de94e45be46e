"""Kernels that give each row of some matrices to some blocks, and compute those matrices on the way.

A norm, an activation or the sum of a split matmul would be launches of their own. Here they become part of the kernel
that reads them, which also stores whatever other operations need of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from scaledmm.formats.layouts import ceil_div
from scaledmm.ir import control, tensors
from scaledmm.ir.dispatch import Buffer, stored_as, workgroup
from scaledmm.ir.tensors import Size
from scaledmm.ir.types import I1, Type
from scaledmm.ir.values import Value, as_value
from scaledmm.kernels.gpu import grids
from scaledmm.kernels.gpu.rows.reading import Bound, Row
from scaledmm.kernels.gpu.threads import MOST_TENSORS, Block
from scaledmm.kernels.kernel import Site
from scaledmm.kernels.rows.graph import Limits
from scaledmm.kernels.rows.tracing import trace
from scaledmm.targets.gpu import Gpu

_THREADS, _REDUCING_THREADS = 256, 512
_SHARE = 64  # items that a block takes at a time, of a row that it has had to reduce


@dataclass(frozen=True)
class Job:
    """What a kernel does with its rows."""

    purpose: str
    facts: object  # all that `body` depends on, besides the types of its tensors
    body: Callable[..., None]  # takes the `Work`, and the buffers of the inputs and the outputs
    items: int  # the most that it shares out with `Work.each`
    inputs: Sequence[Value] = ()
    outputs: Sequence[tuple[Sequence[Size], Type]] = ()
    in_place: Sequence[int] = ()  # the inputs that it writes. Their new values follow the outputs
    whole_rows: bool = False  # whether it reduces a row, which each of that row's blocks then does for itself


class Work:
    """A block's part of a job."""

    def __init__(self, bound: Bound, roots: Sequence[int], rows: Size, parts: Size, share: int) -> None:
        self._bound, self._roots, self._parts, self._share = bound, roots, parts, share
        self.block, self.rows, self.row = bound.block, rows, Row(bound, workgroup(0))

    def read(self, source: int, column: Value, row: Row | None = None) -> Value:
        return (row or self.row).element(self._roots[source], column)

    def other_row(self, index: Value) -> Row:
        return Row(self._bound, index)

    def each(self, count: int, body: Callable[[Value], None]) -> None:
        """Shares out `body(0)` to `body(count - 1)` among the row's threads. Neighbouring lanes get neighbours."""
        thread = self.block.thread()
        first = (thread // self._share * self._parts + workgroup(1)) * self._share + thread % self._share
        control.loop(first, count, self._parts * self.block.threads, body)


def launch(site: Site, gpu: Gpu, sources: Sequence[Value], job: Job, only_if_fused: bool = False) -> list[Value]:
    """`sources` are matrices with the same rows. With `only_if_fused`, returns nothing if they are stored anyway."""
    traced = trace(site, sources, Limits(MOST_TENSORS - len(job.inputs) - len(job.outputs)))
    graph, rows = traced.graph, tensors.dim(sources[0], 0)
    if only_if_fused and not traced.computes:
        return []
    whole_rows = job.whole_rows or graph.reduces
    threads = min(_REDUCING_THREADS if whole_rows else _THREADS, 1 << (job.items - 1).bit_length())
    block = Block(gpu, ceil_div(threads, gpu.lanes))
    share = min(_SHARE, block.threads) if whole_rows else block.threads
    most = min(ceil_div(job.items, share), gpu.multiprocessors)

    def parts(count: Size) -> Size:
        """Blocks for each row. Only multiprocessors that would be idle repeat a row's reductions."""
        if not whole_rows or most == 1:
            return most
        if isinstance(count, int):
            return min(max(gpu.multiprocessors // count, 1), most)
        return (as_value(gpu.multiprocessors) // count.max(1)).max(1).min(most)

    stored = traced.stored
    inputs = [*job.inputs, *graph.tensors]
    outputs = [*job.outputs, *(([rows, width], element) for width, element in stored.values())]

    def body(count: Size, *arguments: Value | Buffer) -> None:
        sizes = [each for each in arguments if isinstance(each, Value)]
        buffers = [each for each in arguments if isinstance(each, Buffer)]
        bound, results = Bound(graph, block, buffers[len(job.inputs) : len(inputs)], sizes), buffers[len(inputs) :]

        def run() -> None:
            work = Work(bound, traced.roots, count, parts(count), share)
            for (node, (width, _)), buffer in zip(stored.items(), results[len(job.outputs) :], strict=True):
                _store(work, node, width, buffer)
            job.body(work, *buffers[: len(job.inputs)], *results[: len(job.outputs)])

        control.when(workgroup(0) < count, run)

    types = [*(value.type for value in inputs), *(tensors.shaped(*output) for output in outputs)]
    name = grids.kernel_name(job.purpose, job.facts, graph.nodes, traced.roots, stored, types, sources[0].type)
    grid = [grids.blocks(rows, 1, "M"), grids.blocks(parts(rows), 1, "parts")]
    results = block.launch(name, grid, [rows, *graph.sizes], inputs, outputs, body, job.in_place)
    traced.redirect(site, results[len(job.outputs) :])
    return [*results[: len(job.outputs)], *results[len(outputs) :]]


def _store(work: Work, node: int, width: int, buffer: Buffer) -> None:
    def store(column: Value) -> None:
        element = work.row.element(node, column)
        buffer.store(work.row.index * width + column, element.to(stored_as(I1)) if element.type == I1 else element)

    work.each(width, store)
