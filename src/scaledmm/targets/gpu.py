"""GPU targets: one row for each architecture, with the matrix units that kernels may use on it."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

from scaledmm.core.target import Target
from scaledmm.errors import DeviceError
from scaledmm.formats.dtypes import BF16, E2M1, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, E8M0, F16, DType
from scaledmm.targets import drivers


@dataclass(frozen=True)
class Unit:
    """A matrix instruction, and the operands that it takes as they are."""

    name: str
    elements: tuple[DType, ...]
    scale: tuple[DType, int] | None = None  # the type and the block of the scales that it applies itself
    mixed: bool = False  # whether A and B may be different ones of `elements`
    exclusive: bool = False  # whether later NVIDIA GPUs lack it. The streaming kernel uses no such unit.
    min_rows: int = 0  # of a Triton tile's long side
    narrow_sums: bool = False  # whether its accumulator keeps fewer bits than float32


@dataclass(frozen=True)
class Gpu:
    backend: str
    arch: str
    products: tuple[str, ...]
    units: tuple[Unit, ...]  # the first that fits is used
    evidence: str  # a key of EVIDENCE
    shared_kib: int = 0  # shared memory for one block of a Triton kernel, on every GPU that the module loads on
    multiprocessors: int = 0  # of its largest product
    described: bool = False  # whether the module must describe the device, because IREE has no right entry for it

    @property
    def lanes(self) -> int:
        """Of a warp."""
        return 64 if self.arch.startswith("gfx9") else 32

    @property
    def has_tma(self) -> bool:
        return self.backend == "cuda" and not self.arch.startswith("sm_8")

    @property
    def family(self) -> str:
        """Of its fastest matrix instructions, such as `wgmma`."""
        return self.units[0].name.partition(" ")[0]

    @property
    def target(self) -> Target:
        return Target(self.backend, self.arch, tuple(flag.format(self.arch) for flag in _FLAGS[self.backend]))


# How far tests have taken a target's modules.
EVIDENCE = {
    "interpreted": "run in an interpreter of its machine code, not on a GPU",
    "software driver": "run on a software driver, not on a GPU",
    "run": "run on a GPU",
}
_FLAGS = {
    "cuda": ("--iree-hal-target-device=cuda", "--iree-cuda-target={}"),
    "rocm": ("--iree-hal-target-device=hip", "--iree-rocm-target={}"),
    # Python's floats arrive as float64 constants. A program with float64 tensors has been refused by now.
    "vulkan": ("--iree-hal-target-device=vulkan", "--iree-input-demote-f64-to-f32=true"),
}
_OCP, _FNUZ, _MX, _NV = (E4M3, E5M2), (E4M3FNUZ, E5M2FNUZ), (E8M0, 32), (E4M3, 16)


def _decoding(family: str, exclusive: bool = False) -> tuple[Unit, ...]:
    return Unit(f"{family} bf16", (BF16,), exclusive=exclusive), Unit(f"{family} f16", (F16,), exclusive=exclusive)


def _block_scaled(family: str, min_rows: int = 0) -> tuple[Unit, ...]:
    formats = (((*_OCP, E2M1), _MX), ((E2M1,), _NV))
    name = f"{family} block-scaled"
    return tuple(Unit(name, elements, scale, exclusive=True, min_rows=min_rows) for elements, scale in formats)


_MMA, _MFMA, _WMMA = map(_decoding, ("mma.sync", "mfma", "wmma"))
_ADA = (Unit("mma.sync fp8", _OCP, narrow_sums=True), *_MMA)
_HOPPER = (
    Unit("wgmma fp8", _OCP, mixed=True, exclusive=True, narrow_sums=True),
    *_decoding("wgmma", exclusive=True),
    *_MMA,
)
_BLACKWELL = (
    *_block_scaled("tcgen05.mma", 128),
    Unit("tcgen05.mma fp8", _OCP, mixed=True, exclusive=True),
    *_decoding("tcgen05.mma", exclusive=True),
    *_MMA,
)
_BLACKWELL_RTX = (*_block_scaled("mma.sync"), Unit("mma.sync fp8", _OCP), *_MMA)
_CDNA2 = _MFMA[:1]  # its 16-bit units flush subnormals, and float16's, below 6e-5, are ordinary values
_CDNA3 = (Unit("mfma fp8", _FNUZ, mixed=True), *_MFMA)
_CDNA4 = (
    Unit("mfma block-scaled", (*_OCP, E2M1), _MX),
    Unit("mfma fp8", _OCP, mixed=True),
    *_MFMA,
)
_RDNA4 = (Unit("wmma fp8", _OCP, mixed=True), *_WMMA)

GPUS = (
    Gpu("cuda", "sm_80", ("a100", "a30"), _MMA, "interpreted", 99, 108),
    Gpu("cuda", "sm_86", ("a10", "a40", "rtx3090"), _MMA, "interpreted", 99, 84, described=True),
    Gpu("cuda", "sm_89", ("l4", "l40", "l40s", "rtx4090"), _ADA, "interpreted", 99, 142),
    Gpu("cuda", "sm_90", ("h100", "h200", "gh200"), _HOPPER, "interpreted", 227, 132, described=True),
    Gpu("cuda", "sm_100", ("b200", "gb200"), _BLACKWELL, "interpreted", 227, 148, described=True),
    Gpu("cuda", "sm_103", ("b300", "gb300"), _BLACKWELL, "interpreted", 227, 160, described=True),
    Gpu("cuda", "sm_120", ("rtx5090", "rtxpro6000"), _BLACKWELL_RTX, "interpreted", 99, 188),
    Gpu("cuda", "sm_121", ("gb10", "dgxspark"), _BLACKWELL_RTX, "interpreted", 99, 48, described=True),
    Gpu("rocm", "gfx90a", ("mi210", "mi250", "mi250x"), _CDNA2, "interpreted", 64, 110),
    Gpu("rocm", "gfx942", ("mi300", "mi300a", "mi300x", "mi325x"), _CDNA3, "interpreted", 64, 304),
    Gpu("rocm", "gfx950", ("mi350x", "mi355x"), _CDNA4, "interpreted", 160, 256),
    Gpu("rocm", "gfx1100", ("rx7900xtx", "w7900"), _WMMA, "interpreted", 64, 96),
    Gpu("rocm", "gfx1200", ("rx9060xt",), _RDNA4, "interpreted", 64, 32),
    Gpu("rocm", "gfx1201", ("rx9070", "rx9070xt", "r9700"), _RDNA4, "interpreted", 64, 64),
    Gpu("vulkan", "", (), (), "software driver", described=True),
)
BY_NAME = {name: gpu for gpu in GPUS for name in (gpu.target.name, *gpu.products)}


def find(name: str, index: int = 0) -> Target | None:
    """The target of this name or product. Bare `cuda` and `rocm` stand for the local GPU of this index."""
    if name in drivers.BACKENDS:
        return _detect(name, index).target
    return BY_NAME[name].target if name in BY_NAME else None


def check_device(target_name: str, index: int = 0) -> drivers.Driver | None:
    """Raises DeviceError unless this local GPU runs modules of this target. Other targets pass, with no driver."""
    backend = target_name.partition(":")[0]
    if backend not in drivers.BACKENDS:
        return None
    needed = f"the model needs {target_name}"
    driver = drivers.BACKENDS[backend](index, needed)
    if not _runs_on(BY_NAME[target_name], (found := driver.device()).arch):
        suggestion = f"compile it again with the target {backend!r}, or choose another device"
        raise DeviceError(f"{needed}, but the GPU is {found}; {suggestion}")
    _warn_if_older(BY_NAME[target_name], found)
    return driver


def _detect(backend: str, index: int) -> Gpu:
    example = next(gpu.target.name for gpu in GPUS if gpu.backend == backend)
    needed = f"the target {backend!r} stands for the local GPU (to compile without one, name one, such as {example})"
    found = drivers.BACKENDS[backend](index, needed).device()
    fitting = [gpu for gpu in GPUS if gpu.backend == backend and _runs_on(gpu, found.arch)]
    if not fitting:
        raise DeviceError(f"no target runs on {found}; `scaledmm targets` lists the GPUs that scaledmm compiles for")
    _warn_if_older(fitting[-1], found)
    return fitting[-1]


def _warn_if_older(gpu: Gpu, found: drivers.Device) -> None:
    """sm_80 to sm_88 have the same matrix units."""
    own = BY_NAME.get(f"{gpu.backend}:{found.arch}")
    if gpu.backend == "cuda" and gpu.arch != found.arch and int(found.arch.removeprefix("sm_")) >= 89:
        cure = f"compile it for {own.target.name}" if own else "scaledmm has no target for this GPU yet"
        cause = f"{found} gets the code of the older {gpu.target.name}, which leaves its newer matrix units idle"
        warnings.warn(f"{cause}; {cure}", stacklevel=1)


def _runs_on(gpu: Gpu, arch: str) -> bool:
    """NVIDIA's driver compiles PTX for later GPUs too, unless it has an instruction of one architecture."""
    if gpu.backend != "cuda" or any(unit.exclusive for unit in gpu.units):
        return gpu.arch == arch
    return int(gpu.arch.removeprefix("sm_")) <= int(arch.removeprefix("sm_"))
