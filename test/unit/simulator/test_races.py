"""PTX by hand. Each program is right as it stands, and has a race once the part between « and » is left out."""

import re

import numpy as np
import pytest

from scaledmm.simulator import ptx
from scaledmm.simulator.memory import KernelFaultError, Memory
from scaledmm.simulator.ptx import mbarriers
from scaledmm.simulator.ptx.rules import rule

# %own and %next are the words of this thread and of its neighbour, and %far is that of a thread in another warp.
KERNEL = """
.extern .shared .align 16 .b8 tile[];
.visible .entry k(.param .u64 k_param_0)
.reqntid 128
{{
.reg .pred %first, %low, %p; .reg .b32 %own, %next, %far, %r<9>; .reg .b64 %data;
ld.param.b64 %data, [k_param_0];
shl.b32 %own, %tid.x, 2; xor.b32 %next, %own, 4; xor.b32 %far, %own, 256;
setp.eq.u32 %first, %tid.x, 0; setp.lt.u32 %low, %tid.x, 64;
{}
ret;
}}
"""
STORE, COPY = "st.shared.b32 [%own], 1;", "cp.async.ca.shared.global [%own], [%data], 4;"
OWN, NEXT, FAR = (f"ld.shared.b32 %r0, [{place}];" for place in ("%own", "%next", "%far"))
COMMIT, BARRIER = "cp.async.commit_group;", "bar.sync 0;"
INIT = "@%first mbarrier.init.shared.b64 [1024], {}; bar.sync 0;".format
WAIT = "mbarrier.try_wait.parity.shared.b64 %p, [1024], {};".format
BULK = (
    "@%first mbarrier.arrive.expect_tx.shared.b64 _, [1024], {}; @%first test.bulk [0], [1024];"
    "@%first test.bulk [256], [1024];"
).format
PROXY = "fence.proxy.async.shared::cta;"
WGMMA = "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {{%r1, %r2, %r3, %r4}}, {}, 0, 1, 1, 1;".format
FENCE, END, DONE = (f"wgmma.{name}.sync.aligned" for name in ("fence", "commit_group", "wait_group"))
MULTIPLY = f"{FENCE}; {WGMMA(0)} {END};"
ALLOCATE = (
    "setp.lt.u32 %p, %tid.x, 32; @%p tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [1032], 512;"
    f"{INIT(1)} shl.b32 %r8, %warpid, 21;"
)
PUT, GET = "tcgen05.st.sync.aligned.32x32b.x1.b32 [%r8], {%r0};", "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r0}, [%r8];"
MMA = (
    "@%first tcgen05.mma.cta_group::1.kind::f16 [0], 0, 0, 0x8020010, 1;"
    "@%first tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [1024];"
)


@rule(r"test\.bulk")
def bulk_copy(threads, target, mbarrier):
    """Brings 256 bytes as TMA does."""
    issuers, threads.queue = threads.index[threads.active], mbarriers.queue_of(threads, mbarrier)
    threads.write_shared(issuers, threads.address(target, "shared")[issuers], np.zeros((len(issuers), 256), "u1"))
    mbarriers.complete_bytes(threads, mbarrier, 256)


def specialised(low, high):
    """The first two warps do one thing and the others another, as in Triton's partitions."""
    table = "TABLE: .branchtargets HIGH, LOW; selp.b32 %r7, 1, 0, %low; brx.idx %r7, TABLE;"
    return f"{table} LOW: {low} ret; HIGH: {high}"


CASES = {
    "a read after a write": (f"{STORE} «{BARRIER}» {FAR}", "between warp 0 and warp 2.*a barrier"),
    "a write after a read": (f"{FAR} «{BARRIER}» {STORE}", "ld.shared.*a barrier"),
    "a write after a write": (f"{STORE} «{BARRIER}» st.shared.b32 [%far], 2;", "a barrier"),
    "one byte of a word": (
        f"st.shared.b8 [%own+1], 1; ld.shared.b8 %r0, [%far]; «{BARRIER}» {FAR}",
        "ld.shared.b32.*st.shared.b8",
    ),
    "within a warp": (f"{STORE} {OWN} «bar.warp.sync -1;» {NEXT}", "between warp 0 and warp 0"),
    "within an instruction": ("«@%first» st.shared.b32 [0], %own;", "different values"),
    "a copy's target": (f"{COPY} {COMMIT} «cp.async.wait_group 0;» {OWN}", "cp.async.wait_group"),
    "a copy in no group": (f"{COPY} «{COMMIT}» cp.async.wait_group 0; {OWN}", "cp.async.wait_group"),
    "a copy in the last group": (f"{COPY} {COMMIT} «{COMMIT}» cp.async.wait_group 1; {OWN}", "cp.async.wait_group"),
    "a wait after the barrier": (f"{COPY} {BARRIER} cp.async.wait_all; «{BARRIER}» {FAR}", "a barrier"),
    "a proxy fence": (f"{STORE} «{PROXY}» {BARRIER} {MULTIPLY}", "fence.proxy.async"),
    "a proxy fence too early": (f"{STORE} {PROXY} {BARRIER} {STORE} {BARRIER} «{PROXY}» {MULTIPLY}", "fence.proxy"),
    "wgmma's tile": (f"{MULTIPLY} «{DONE} 0;» {BARRIER} {STORE}", "shared memory.*wgmma.wait_group"),
    "wgmma's result": (f"{MULTIPLY} {MULTIPLY} {DONE} 1; «{DONE} 0;» add.f32 %r0, %r1, %r1;", "%r1.*wait_group"),
    "wgmma's A": (
        f"{FENCE}; {WGMMA('{%r5, %r6, %r7, %r8}')} {END}; add.u32 %r0, %r5, 1; «{DONE} 0;» add.u32 %r5, %r0, 1;",
        "add.u32 %r5.*register %r5",
    ),
    "wgmma's fence": (f"{MULTIPLY} {DONE} 0; add.f32 %r1, %r1, %r1; «{FENCE};» {WGMMA(0)}", "wgmma.fence"),
    "tcgen05's store": (f"{ALLOCATE} {PUT} «tcgen05.wait::st.sync.aligned;» {BARRIER} {MMA}", "tcgen05.wait::st"),
    "tcgen05's result": (f"{ALLOCATE} {MMA} «{WAIT(0)}» {BARRIER} {GET}", "tensor memory.*tcgen05.commit"),
    "tcgen05's tile": (f"{ALLOCATE} {MMA} «{WAIT(0)}» {BARRIER} {STORE}", "shared memory.*tcgen05.commit"),
    "tcgen05's load": (
        f"{ALLOCATE} {GET} add.u32 %r1, %r0, 1; «tcgen05.wait::ld.sync.aligned;» {BARRIER} {MMA}",
        "tensor memory.*tcgen05.wait::ld",
    ),
    "an mbarrier's start": (f"@%first mbarrier.init.shared.b64 [1024], 1; «{BARRIER}» {WAIT(1)}", "mbarrier.init"),
    "a phase's end": (f"{INIT(1)} «@%first mbarrier.arrive.shared.b64 _, [1024];» {WAIT(0)}", "hangs"),
    "a phase that is missed": (
        f"{INIT(1)} {WAIT(1)} «{BARRIER}» @%first mbarrier.arrive.shared.b64 _, [1024];",
        "phase.*mbarrier.try_wait.*a barrier",
    ),
    "a bulk copy": (f"{INIT(1)} {BULK(512)} «{WAIT(0)}» {BARRIER} {OWN}", "mbarrier at 1024"),
    "a bulk copy's bytes": (
        f"{INIT(1)} «@%first mbarrier.expect_tx.shared.b64 [1024], 256;» {BULK(256)} {WAIT(0)} {OWN}",
        "at 256.*mbarrier at 1024",
    ),
    "a bulk copy over a read": (f"{INIT(1)} {OWN} «{BARRIER}» {BULK(512)}", "ld.shared.*a barrier"),
    "a named barrier": (specialised(f"«bar.sync 1, 128;» {FAR}", f"{STORE} bar.arrive 1, 128;"), "a barrier"),
    "a barrier of others": (
        specialised(f"bar.sync 1, 64; «{BARRIER}» {FAR}", f"{STORE} bar.sync 2, 64; «{BARRIER}»"),
        "a barrier",
    ),
    "a producer and its consumer": (
        INIT(64) + specialised(f"«{WAIT(0)}» {FAR}", f"{STORE} mbarrier.arrive.shared.b64 _, [1024];"),
        "a barrier",
    ),
    "copies that signal": (
        f"{INIT(128)} {COPY} cp.async.mbarrier.arrive.noinc.shared.b64 [1024]; «{WAIT(0)}» {BARRIER} {FAR}",
        "cp.async",
    ),
}


def run(body):
    ptx.launch(
        KERNEL.format(body).encode(), "k", (2, 1, 1), (128, 1, 1), 2048, [256], Memory(np.zeros(16, "u1"), base=256)
    )


@pytest.mark.parametrize("name", CASES)
def test_a_race(name):
    body, message = CASES[name]
    run(re.sub("[«»]", "", body))
    with pytest.raises(KernelFaultError, match=message):
        run(re.sub("«.*?»", "", body))
