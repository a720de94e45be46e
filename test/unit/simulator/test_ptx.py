"""PTX by hand: results that the manual spells out, and what the interpreter must refuse."""

import numpy as np
import pytest

from scaledmm.simulator import ptx
from scaledmm.simulator.memory import KernelFaultError, Memory

KERNEL = """
.extern .shared .align 16 .b8 tile[];
.visible .entry k(.param .u64 k_param_0)
.reqntid 64
{{
.reg .pred %p<2>; .reg .b16 %h<2>; .reg .b32 %r<3>; .reg .b64 %d<1>;
ld.param.b64 %d0, [k_param_0];
{}
st.global.b32 [%d0], %r0;
ret;
}}
"""
COPY = "cp.async.cg.shared.global [tile], [%d0+16], 16; cp.async.commit_group;"


def run(body):
    """What the last thread leaves in %r0. The kernel has 32 bytes of global memory, and 16 of shared."""
    memory = Memory(np.arange(32, dtype=np.uint8), base=256)
    ptx.launch(KERNEL.format(body).encode(), "k", (1, 1, 1), (64, 1, 1), 16, [256], memory)
    return int(memory.data.view("u4")[0])


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("add.rp.f32 %r0, 0f3F800000, 0f30000000;", 0x3F800001),
        ("fma.rm.f32 %r0, 0fBF800000, 0f3F800000, 0fB0000000;", 0xBF800001),
        ("mul.rz.f32 %r0, 0f7F000000, 0f40800000;", 0x7F7FFFFF),
        ("mul.ftz.f32 %r0, 0f80800000, 0f3F000000;", 0x80000000),
        ("sub.f32 %r0, 0f7F800000, 0f7F800000;", 0x7FFFFFFF),
        ("max.f32 %r0, 0f00000000, 0f80000000;", 0),
        ("min.f32 %r0, 0f7FC00000, 0f40000000;", 0x40000000),
        ("min.NaN.f32 %r0, 0f40000000, 0f7FC00000;", 0x7FFFFFFF),
        ("cvt.rn.bf16x2.f32 %r0, 0f3F808000, 0f3F818000;", 0x3F803F82),
        ("cvt.rn.satfinite.e4m3x2.f32 %h0, 0f7F800000, 0fBF800000; cvt.u32.u16 %r0, %h0;", 0x7EB8),
        ("cvt.rzi.s32.f32 %r0, 0f4F800000;", 0x7FFFFFFF),
        ("cvt.rzi.u32.f32 %r0, 0fBFC00000;", 0),
        ("bfe.s32 %r0, 0x0A00, 8, 4;", 0xFFFFFFFA),
        ("bfi.b32 %r0, 0xAB, 0x11111111, 8, 4;", 0x11111B11),
        ("prmt.b32 %r0, 0x33221100, 0x776655F4, 0xC731;", 0xFF773311),
        ("lop3.b32 %r0, 0xF0, 0xCC, 0xAA, 0x6A;", 0x6A),
        ("clz.b32 %r0, 0x100;", 23),
        ("brev.b32 %r0, 6;", 0x60000000),
        ("dp4a.s32.u32 %r0, 0x000002FF, 0x00000380, 1;", 2**32 - 121),
        ("redux.sync.add.u32 %r0, %laneid, -1;", 496),
        ("setp.lt.u32 %p0, %laneid, 3; vote.sync.ballot.b32 %r0, %p0, -1;", 7),
        ("shfl.sync.up.b32 %r0, %laneid, 2, 0, -1;", 29),
        ("st.shared.b32 [tile], 0; bar.sync 0; atom.shared.add.u32 %r0, [tile], 2;", 126),
        ("ld.b32 %r0, [%d0+4];", 0x07060504),
        (f"{COPY} cp.async.wait_group 0; bar.sync 0; ld.shared.b32 %r0, [tile];", 0x13121110),
    ],
)
def test_an_instruction(body, expected):
    assert hex(run(body)) == hex(expected)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("sad.u32 %r0, 1, 2, 3;", "at `sad.u32 .*does not know this instruction"),
        ("add.cc.u32 %r0, 1, 2;", "does not know this instruction"),
        ("mov.u32 %r0, %clock;", "does not know the operand %clock"),
        ("ld.global.b32 %r0, [%d0+32];", "a stray access of 4 bytes"),
        ("ld.shared.b32 %r0, [tile+16];", "a stray access .* of shared memory"),
        ("ld.global.b32 %r0, [%d0+2];", "not aligned"),
        ("setp.lt.u32 %p0, %tid.x, 32; @%p0 bra OTHER; bar.sync 0; OTHER: bar.sync 1;", "hangs"),
        ("setp.lt.u32 %p0, %laneid, 9; @%p0 bra OTHER; bar.warp.sync -1; OTHER: bar.sync 0;", "hangs"),
        ("tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r0}, [0];", "outside its own quarter"),
    ],
)
def test_a_fault(body, message):
    with pytest.raises(KernelFaultError, match=message):
        run(body)


def test_a_load_may_pass_the_end_only_with_words_that_nothing_reads():
    kernel = KERNEL.replace("%r<3>", "%r<4>").format("ld.global.nc.v4.b32 {%r1, %r2, %r0, %r3}, [%d0]; USE")
    memory = Memory(np.arange(12, dtype=np.uint8), base=256)
    ptx.launch(kernel.replace("USE", "").encode(), "k", (1, 1, 1), (64, 1, 1), 16, [256], memory)
    assert memory.data[:4].tolist() == [8, 9, 10, 11]
    with pytest.raises(KernelFaultError, match="stray access"):
        ptx.launch(kernel.replace("USE", "mov.b32 %r0, %r3;").encode(), "k", (1, 1, 1), (64, 1, 1), 16, [256], memory)
