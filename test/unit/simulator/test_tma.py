"""TMA and `setmaxnreg`, in PTX by hand."""

import numpy as np
import pytest

from scaledmm.simulator import ptx
from scaledmm.simulator.memory import KernelFaultError, Memory

TENSOR, RESULT = 1024, 8192  # addresses. The descriptor lies at 0
KERNEL = """
.extern .shared .align 16 .b8 tile[];
.visible .entry k()
.reqntid {}
.maxnreg 64
{{
.reg .pred %first, %p; .reg .b32 %r<5>; .reg .b64 %at;
setp.eq.u32 %first, %tid.x, 0;
{}
ret;
}}
"""
ACQUIRE = "fence.proxy.tensormap::generic.acquire.gpu [0], 128;"
WAIT = "mbarrier.try_wait.parity.shared.b64 %p, [2048], 0;"


def run(body, threads):
    memory = Memory(np.zeros(RESULT + 1024, np.uint8))
    memory.data[TENSOR:RESULT].view("u2")[:] = np.arange((RESULT - TENSOR) // 2) + 1
    ptx.launch(KERNEL.format(threads, body).encode(), "k", (1, 1, 1), (threads, 1, 1), 4224, [], memory)
    return memory.data[RESULT:].view("u2")


def load(swizzle=3, columns=64, size=(128, 16), corner=(0, 0), stride=256, address=TENSOR):
    """Of a box of 8 rows of uint16, which then goes to the result just as it lies in shared memory."""
    fields = {
        "global_address": address,
        "rank": 1,
        "elemtype": 1,
        "swizzle_mode": swizzle,
        "global_stride": f"0, {stride}",
    }
    fields = [*fields.items(), ("interleave_layout", 0), ("fill_mode", 0)]
    for name, values in {"global_dim": size, "box_dim": (columns, 8), "element_stride": (1, 1)}.items():
        fields += [(name, f"{axis}, {value}") for axis, value in enumerate(values)]
    bits = {"global_address": 64, "global_stride": 64}
    replaced = (
        f"@%first tensormap.replace.tile.{x}.shared::cta.b1024.b{bits.get(x, 32)} [4096], {y};" for x, y in fields
    )
    return f"""
        shl.b32 %r0, %tid.x, 2; st.shared.b32 [%r0+4096], 0; bar.warp.sync -1; {" ".join(replaced)}
        tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [0], [4096], 128;
        {ACQUIRE} @%first mbarrier.init.shared.b64 [2048], 1; bar.sync 0;
        @%first mbarrier.arrive.expect_tx.shared.b64 _, [2048], {16 * columns};
        @%first cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes
            [0], [0, {{{corner[0]}, {corner[1]}}}], [2048];
        {WAIT} shl.b32 %r0, %tid.x, 5; cvt.u64.u32 %at, %r0;
        ld.shared.v4.b32 {{%r1, %r2, %r3, %r4}}, [%r0]; st.global.v4.b32 [%at+{RESULT}], {{%r1, %r2, %r3, %r4}};
        ld.shared.v4.b32 {{%r1, %r2, %r3, %r4}}, [%r0+16]; st.global.v4.b32 [%at+{RESULT + 16}], {{%r1, %r2, %r3, %r4}};
    """


@pytest.mark.parametrize(
    ("swizzle", "rows"),
    [
        (0, "01 01 01 01 01 01 01 01"),
        (1, "01 01 01 01 10 10 10 10"),
        (2, "0123 0123 1032 1032 2301 2301 3210 3210"),
        (3, "01234567 10325476 23016745 32107654 45670123 54761032 67452301 76543210"),
    ],
)
def test_the_order_of_each_row_s_chunks(swizzle, rows):
    """As the figures of "Swizzling Modes" in the PTX manual show it."""
    order = np.array([list(map(int, row)) for row in rows.split()])
    got = run(load(swizzle, 8 * order.shape[1], corner=(16, 3)), 32)[: order.size * 8].reshape(8, -1, 8)
    np.testing.assert_array_equal(
        got, 1 + 128 * (3 + np.arange(8))[:, None, None] + 16 + 8 * order[..., None] + np.arange(8)
    )


def test_what_lies_outside_the_tensor_is_zero():
    wanted = np.zeros((8, 16))
    wanted[2:7, :5] = 1 + 128 * np.arange(5)[:, None] + np.arange(8, 13)
    np.testing.assert_array_equal(run(load(0, 16, size=(13, 5), corner=(8, -2)), 32)[:128], wanted.ravel())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (load().replace(ACQUIRE, ""), "for want of fence.proxy.tensormap"),
        (load().replace(WAIT, ""), "for want of a wait for the mbarrier"),
        (load().replace("[2048], 1024", "[2048], 1040"), "hangs"),
        (load(address=TENSOR + 8), "not aligned to 16"),
        (load(stride=264), "not aligned to 16"),
        (load(size=(128, 0)), "a size is 0"),
        (load(swizzle=2), "as wide as its swizzle"),
        (load(size=(128, 99), corner=(0, 90)), "stray access"),
    ],
    ids=range(8),
)
def test_a_broken_rule_is_a_fault(body, message):
    with pytest.raises(KernelFaultError, match=message):
        run(body, 32)


def test_warps_take_only_the_registers_that_others_give_up():
    share = (
        "setp.lt.u32 %p, %tid.x, 128; @%p setmaxnreg.inc.sync.aligned.u32 {}; @!%p setmaxnreg.dec.sync.aligned.u32 24;"
    )
    run(share.format(104), 256)
    with pytest.raises(KernelFaultError, match="hangs"):
        run(share.format(112), 256)
    with pytest.raises(KernelFaultError, match="has 64 registers"):
        run(share.format(56), 256)
