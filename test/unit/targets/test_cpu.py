import re

import iree.compiler
import pytest

from scaledmm import targets
from scaledmm.kernels.cpu import isa
from scaledmm.targets import cpu

# LLVM emits these only for their own intrinsics, or every x86-64 has them.
NEVER_EMITTED = """64bit aes clflushopt clwb clzero crc32 cx16 cx8 fsgsbase fxsr invpcid mmx
    movdir64b movdiri mwaitx pclmul pconfig pku prefetchi rdpid rdpru rdrnd rdseed sgx sha shstk vaes vpclmulqdq
    amx-bf16 amx-int8 amx-tile cldemote enqcmd hreset kl ptwrite serialize tsxldtrk uintr waitpkg widekl
    wbnoinvd x87 xsave xsavec xsaveopt xsaves reserve-x18"""


@pytest.mark.parametrize("target", cpu.TARGETS.values(), ids=cpu.TARGETS)
def test_a_target_names_every_feature_that_llvm_may_use(target):
    flags = [*target.iree_flags, "--compile-to=preprocessing"]
    text = iree.compiler.compile_str("func.func @f() { return }", extra_args=flags).decode()
    enabled = set(re.findall(r"\+([\w.-]+)", re.search(r'cpu_features = "(.*?)"', text)[1]))
    assert enabled <= {*target.features, *NEVER_EMITTED.split()}


@pytest.mark.parametrize(
    ("name", "best"),
    [
        ("x86-64", "sse2"),
        ("x86-64-v3", "avx2"),
        ("znver3", "avx2-zen"),
        ("alderlake", "avx-vnni"),
        ("cooperlake", "avx512-bf16-no-vbmi"),
        ("icelake-server", "avx512-vnni"),
        ("sapphirerapids", "avx512-bf16"),
        ("znver5", "avx512-bf16"),
    ],
)
def test_a_host_gets_the_best_target_that_it_can_run(monkeypatch, name, best):
    monkeypatch.setattr(cpu, "host_features", lambda: cpu.TARGETS[f"cpu:{name}"].features)
    assert targets.resolve("cpu").arch == name
    assert isa.best_for(targets.resolve("cpu")).name == best


SKYLAKE = "cmov sse sse2 pni ssse3 sse4_1 sse4_2 popcnt lahf_lm avx avx2 bmi1 bmi2 f16c fma abm movbe adx 3dnowprefetch"
CASCADE_LAKE = f"{SKYLAKE} avx512f avx512dq avx512cd avx512bw avx512vl avx512_vnni"
ICE_LAKE = f"{CASCADE_LAKE} avx512ifma avx512vbmi avx512_vbmi2 avx512_bitalg avx512_vpopcntdq gfni vaes"
INTEL = {
    "Skylake": (SKYLAKE, "avx2"),
    "Alder Lake": (f"{SKYLAKE} gfni vaes avx_vnni", "avx-vnni"),
    "Cooper Lake": (f"{CASCADE_LAKE} avx512_bf16", "avx512-bf16-no-vbmi"),
    "Tiger Lake": (f"{ICE_LAKE} avx512_vp2intersect", "avx512-vnni"),
    "Sapphire Rapids": (f"{ICE_LAKE} avx512_bf16 avx512_fp16 avx_vnni amx_tile amx_bf16", "avx512-bf16"),
    "Sapphire Rapids with hidden features": (f"{ICE_LAKE} avx512_bf16", "avx512-bf16"),
}


@pytest.mark.parametrize("name", INTEL)
def test_an_intel_host_gets_its_best_kernel_and_nothing_of_amd_s(monkeypatch, name):
    flags, best = INTEL[name]
    monkeypatch.setattr(cpu.Path, "read_text", lambda path: f"flags\t\t: {flags}\n")
    monkeypatch.setattr(cpu, "host_features", cpu.host_features.__wrapped__)
    target = targets.resolve("cpu")
    assert isa.best_for(target).name == best
    assert not isa.best_for(target).fast_subnormals
    assert not any("znver" in flag or "sse4a" in flag for flag in target.iree_flags)


def test_features_are_read_under_the_names_that_linux_gives_them(monkeypatch):
    listing = "model\t: 1\nflags\t\t: fpu pni sse4_1 abm bmi1 avx512_vnni avx_vnni hypervisor\nbugs\t: avx2\n"
    monkeypatch.setattr(cpu.Path, "read_text", lambda path: listing)
    assert cpu.host_features.__wrapped__() == {"sse3", "sse4.1", "lzcnt", "bmi", "avx512vnni", "avxvnni"}
