"""How a kernel divides a matmul among blocks of threads: the table of tiles, and the choice among them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from scaledmm.core.signature import FEW_ROWS
from scaledmm.core.tuning import Tile, Tuned
from scaledmm.kernels.gpu.matmul.plan import PROMOTE_EVERY, GpuPlan
from scaledmm.ops.matmul import recipe_name
from scaledmm.targets import Target
from scaledmm.targets.gpu import BY_NAME, Gpu

_RESERVED_KIB = 16  # shared memory for scales and barriers


@dataclass(frozen=True)
class _Row:
    gpus: tuple[str, ...]  # the starts of targets' names
    kernel: str
    tiles: tuple[Tile, ...]  # the first that suits a shape and does not spill is used; the GPU check times them all


def _row(gpus: str, kernel: str, *tiles: tuple[int, ...]) -> _Row:
    return _Row(tuple(gpus.split()), kernel, tuple(Tile(*tile) for tile in tiles))


_TABLE = (
    _row("cuda", "streaming", (16, 16, 128, 8, 2), (16, 16, 128, 4, 4), (32, 16, 128, 8, 2)),
    _row("rocm", "streaming", (16, 16, 128, 4, 2), (16, 16, 128, 8, 2), (32, 16, 128, 4, 1)),
    _row("cuda", "few", (64, 16, 256, 4, 4), (64, 16, 128, 4, 6), (128, 16, 256, 4, 4), (128, 16, 128, 4, 6)),
    _row("rocm", "few", (64, 16, 128, 4, 3), (64, 16, 256, 4, 2), (128, 16, 128, 4, 2)),
    # On Hopper, four warps become three groups: one that loads, and two that multiply.
    _row("cuda:sm_90", "tma", (128, 256, 128, 4, 4), (128, 128, 128, 4, 6), (128, 128, 128, 8, 4)),
    _row("cuda:sm_10", "tma", (128, 256, 128, 8, 4), (128, 128, 128, 8, 5), (128, 128, 128, 8, 3)),
    _row("cuda", "tma", (128, 256, 128, 8, 4), (128, 128, 128, 8, 4)),
    _row("cuda", "many", (128, 256, 128, 8, 4), (128, 128, 128, 8, 4), (128, 128, 128, 8, 3), (64, 128, 128, 4, 4)),
    _row("rocm:gfx9", "many", (256, 128, 128, 8, 2), (128, 128, 128, 8, 2), (128, 64, 128, 4, 2)),
    _row("rocm:gfx11", "many", (128, 64, 64, 8, 2), (64, 64, 64, 4, 2)),
    _row("rocm", "many", (128, 128, 128, 8, 2), (128, 128, 128, 8, 3), (128, 64, 128, 4, 2)),
    _row("cuda:sm_90 cuda:sm_10", "decoding", (128, 256, 64, 8, 4), (128, 128, 128, 8, 4), (128, 128, 64, 8, 4)),
    _row("cuda", "decoding", (128, 128, 64, 8, 3), (128, 64, 64, 4, 4)),
    _row("rocm:gfx11", "decoding", (128, 64, 32, 8, 2), (64, 64, 32, 4, 2)),
    _row("rocm", "decoding", (128, 128, 64, 8, 2), (128, 64, 64, 8, 2)),
    _row("cuda rocm", "float32 few", (64, 16, 16, 4, 2)),
    _row("cuda rocm", "float32", (64, 64, 16, 8, 2)),
)


def from_users_table(plan: GpuPlan, target: Target, few_rows: bool) -> Tile | None:
    """That of the nearest shape, among the tiles that suit this matmul."""
    matmul = plan.matmul
    rows = [row for row in target.tuning if row.recipe == recipe_name(matmul) and (row.m <= FEW_ROWS) == few_rows]
    if not rows:
        return None
    suitable = choices(plan, BY_NAME[target.name], few_rows)

    def distance(row: Tuned) -> float:
        sizes = zip((matmul.m, matmul.n, matmul.k), (row.m, row.n, row.k), strict=True)
        return sum(abs(math.log(own / size)) for own, size in sizes if own)

    return next((row.tile for row in sorted(rows, key=distance) if row.tile in suitable), None)


def choices(plan: GpuPlan, gpu: Gpu, few_rows: bool) -> list[Tile]:
    kernel = _kernel(plan, few_rows)
    tiles = list(next(x.tiles for x in _TABLE if x.kernel == kernel and gpu.target.name.startswith(x.gpus)))
    if plan.streams:
        # Wide weights and the scales of block sums take the registers that a second step in flight would need.
        crowded = plan.sums_blocks or not plan.matmul.b.element.low_precision
        return list(dict.fromkeys(replace(tile, stages=1) if crowded else tile for tile in tiles))
    tiles = [tile for tile in tiles if plan.unit is None or tile.x >= plan.unit.min_rows]
    even = plan.matmul.n is not None and plan.matmul.n % 256 == 0
    holds_scales = plan.unit and plan.unit.scale and gpu.family == "mma.sync"
    old_ptxas_spills = gpu.target.name == "cuda:sm_89" and not plan.matmul.b.element.low_precision
    if plan.sums_blocks or plan.promotes or holds_scales or old_ptxas_spills or not even:
        # A second accumulator, the scales, or stores of single elements take registers that the widest tile needs.
        tiles = [tile for tile in tiles if max(tile.x, tile.y) <= 128]
    if plan.sums_blocks:
        # Each thread also holds a scale for each of its columns, unless they share one. Hopper's groups have the room.
        narrow, scale = replace(tiles[0], y=min(tiles[0].y, 64)), plan.matmul.b.scale
        has_room = not plan.decodes and ((plan.tma and gpu.family == "wgmma") or (scale and scale.block_rows != 1))
        tiles = [*tiles, narrow] if has_room else [narrow, *tiles]
    return list(dict.fromkeys(_fitted(tile, plan, gpu) for tile in tiles))


def _kernel(plan: GpuPlan, few_rows: bool) -> str:
    if plan.streams:
        return "streaming"
    if plan.unit is None:
        return "float32 few" if few_rows else "float32"
    return "decoding" if plan.decodes else "few" if few_rows else "tma" if plan.tma else "many"


def _fitted(tile: Tile, plan: GpuPlan, gpu: Gpu) -> Tile:
    """With a step that suits the blocks, and as many stages as shared memory holds, which are two buffers or more."""
    step, block = plan.step(tile.depth), plan.block or 1
    # A step stays within a block whose sum is scaled, or that does not divide it.
    whole = block if step % block and block % step else plan.summed_block
    fitting = math.gcd(step, whole, PROMOTE_EVERY if plan.promotes else 0)
    a_bits, b_bits = (plan.decoded or plan.matmul.a.element).value_bits, plan.matmul.b.element.value_bits
    step_bytes = (tile.x * b_bits + tile.y * a_bits) * fitting // 8  # where they differ, X is B
    room = (gpu.shared_kib - _RESERVED_KIB) * 1024 // step_bytes
    if gpu.backend == "cuda" and room < 2:
        return _fitted(replace(tile, depth=tile.depth // 2), plan, gpu)
    in_registers = gpu.family not in ("wgmma", "tcgen05.mma")  # where the unit reads registers, they hold a stage
    return replace(tile, depth=tile.depth * fitting // step, stages=min(tile.stages, max(room + in_registers, 2)))
