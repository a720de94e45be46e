"""CPU targets, and the features of this host."""

from __future__ import annotations

import functools
import platform
import re
from pathlib import Path

from scaledmm.core.target import Target
from scaledmm.errors import DeviceError

STACK_BYTES = 65536  # what one kernel may use: half the stack of an IREE worker thread

# Only the features whose instructions LLVM emits of its own accord. Others, such as AES or XSAVE, need an
# intrinsic, and virtual machines often hide them.
_V1 = "cmov sse sse2"
_V2 = f"{_V1} popcnt sahf sse3 ssse3 sse4.1 sse4.2"
_V3 = f"{_V2} avx avx2 bmi bmi2 f16c fma lzcnt movbe"
_V4 = f"{_V3} avx512f avx512bw avx512cd avx512dq avx512vl"
_ICELAKE = f"{_V4} adx prfchw avx512vnni avx512vbmi avx512vbmi2 avx512bitalg avx512ifma avx512vpopcntdq gfni"
_ZEN4 = f"{_ICELAKE} sse4a avx512bf16"

# By LLVM's names. `cpu` is the last row that the host can run.
_X86 = {
    "x86-64": _V1,
    "x86-64-v2": _V2,
    "x86-64-v3": _V3,
    "znver2": f"{_V3} adx prfchw sse4a",
    "znver3": f"{_V3} adx prfchw sse4a vaes",
    "alderlake": f"{_V3} adx prfchw gfni avxvnni",
    "x86-64-v4": _V4,
    "cascadelake": f"{_V4} adx prfchw avx512vnni",
    "cooperlake": f"{_V4} adx prfchw avx512vnni avx512bf16",
    "icelake-server": _ICELAKE,
    "sapphirerapids": f"{_ICELAKE} avx512bf16",
    "znver4": _ZEN4,
    "znver5": f"{_ZEN4} avxvnni avx512vp2intersect",
}
_ARM = {"armv8": "neon", "aarch64": "neon dotprod", "aarch64-i8mm": "neon dotprod i8mm"}

_LINUX_NAMES = {
    "pni": "sse3",
    "sse4_1": "sse4.1",
    "sse4_2": "sse4.2",
    "lahf_lm": "sahf",
    "abm": "lzcnt",
    "bmi1": "bmi",
    "3dnowprefetch": "prfchw",
    "asimd": "neon",
    "asimddp": "dotprod",
}
_WITHOUT_LINUX = {"x86_64": _V2, "amd64": _V2, "arm64": _ARM["aarch64"]}


def _target(arch: str, features: str, triple: str, *flags: str) -> Target:
    common = (
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-triple={triple}-unknown-unknown-eabi-elf",
        f"--iree-llvmcpu-stack-allocation-limit={STACK_BYTES}",
        "--iree-llvmcpu-reassociate-fp-reductions",  # or IREE adds one element at a time; eager adds vectors too
        "--iree-llvmcpu-vector-pproc-strategy=peel",  # AVX2 masks bytes and 16-bit values one element at a time
        "--iree-llvmcpu-max-allowed-number-of-native-vectors=2048",  # its float64 tile for AVX-512 is over the default
    )
    return Target("cpu", arch, (*common, *flags), frozenset(features.split()))


def _extended(cpu: str, features: str) -> tuple[str, str]:
    enabled = ",".join(f"+{feature}" for feature in features.split())
    return f"--iree-llvmcpu-target-cpu={cpu}", f"--iree-llvmcpu-target-cpu-features={enabled}"


def _x86_flags(arch: str, features: str) -> tuple[str, ...]:
    """LLVM's Sapphire Rapids needs AVX-512 FP16 and AVX-VNNI too, which older kernels and virtual machines hide."""
    return _extended("icelake-server", features) if arch == "sapphirerapids" else (f"--iree-llvmcpu-target-cpu={arch}",)


TARGETS = {
    target.name: target
    for target in (
        *(_target(arch, features, "x86_64", *_x86_flags(arch, features)) for arch, features in _X86.items()),
        *(_target(arch, features, "aarch64", *_extended("generic", features)) for arch, features in _ARM.items()),
    )
}


@functools.cache
def host_features() -> frozenset[str]:
    """Those of the targets' features that this host has. Without Linux's list, the least that the system implies."""
    try:
        listed = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    except OSError:
        listed = None
    names = listed[1] if listed else _WITHOUT_LINUX.get(platform.machine().lower(), "")
    known = {feature for target in TARGETS.values() for feature in target.features}
    return frozenset(known & {_LINUX_NAMES.get(name, name.replace("_", "")) for name in names.split()})


def find(name: str) -> Target | None:
    if name != "cpu":
        return TARGETS.get(name)
    runnable = [target for target in TARGETS.values() if target.features <= host_features()]
    if not runnable:
        raise DeviceError(f"this host's CPU ({platform.machine()}) is neither x86-64 nor AArch64; name a target")
    return runnable[-1]
