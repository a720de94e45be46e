"""The grouped reference, held to one plain call a group and to torchao's layout helpers."""

import pytest
import torch
import torch.nn.functional as F
from support.calls import E8M0, FP4
from support.grouped_calls import draw_grouped

import scaledmm
from scaledmm.reference import scaled_grouped_mm

FORMS = [("rowwise", cut) for cut in ("M", "N", "K", "none")]
FORMS += [(recipe, cut) for recipe in ("mxfp8", "mxfp4", "nvfp4_two_level") for cut in "MK"]


def drawn(recipe, cut):
    return draw_grouped(recipe, cut, *(([160, 0, 32], 32) if cut == "K" else ([130, 0, 3], 2)), k=128)


@pytest.mark.parametrize(("recipe", "cut"), FORMS)
def test_each_group_is_a_plain_call(recipe, cut):
    call = drawn(recipe, cut)
    call.assert_right(call.run(scaled_grouped_mm))


def test_a_group_agrees_with_pytorchs_own_kernel():
    call = drawn("rowwise", "M")
    torch.testing.assert_close(call.run(scaled_grouped_mm)[130:133], call.groups[2].run())


@pytest.mark.parametrize("cut", "MK")
def test_scales_lie_where_torchao_puts_them(cut):
    helpers = pytest.importorskip("torchao.prototype.moe_training.kernels.mxfp8.quant")
    ends = torch.tensor([160, 160, 192], dtype=torch.int32)
    shapes = [(192, 128), (3, 40, 128)] if cut == "M" else [(130, 192), (40, 192)]
    a, b = (torch.randn(shape).to(torch.float8_e4m3fn) for shape in shapes)
    plain = [torch.randint(124, 130, (*x.shape[:-1], x.shape[-1] // 32), dtype=torch.uint8) for x in (a, b)]
    x, y = (
        x.double() * 2.0 ** (s.double() - 127).repeat_interleave(32, -1) for x, s in zip((a, b), plain, strict=True)
    )
    if cut == "M":
        scales = (
            helpers.torch_to_blocked_2d_M_groups(plain[0], ends)[0],
            helpers.torch_to_blocked_per_group_3d(plain[1]),
        )
        expected = torch.cat([x[:160] @ y[0].T, x[160:] @ y[2].T])
    else:
        scales = [helpers.torch_to_blocked_2d_K_groups(each, ends // 32)[0] for each in plain]
        expected = torch.stack([x[:, i:j] @ y[:, i:j].T for i, j in ((0, 160), (0, 0), (160, 192))])
    scale_a, scale_b = (each.view(E8M0) for each in scales)
    got = scaled_grouped_mm(a, b.mT, scale_a, 3, scale_b, 3, 1, 1, offs=ends)
    torch.testing.assert_close(got, expected.bfloat16())


@pytest.mark.parametrize("function", [F.scaled_grouped_mm, torch._scaled_grouped_mm])
def test_emulate_runs_both_ops_and_then_leaves(function):
    call = drawn("mxfp8", "M")
    with scaledmm.emulate():
        call.assert_right(call.run(function))
    with pytest.raises(NotImplementedError):
        call.run(function)


def offsets(*ends):
    return {"offs": torch.tensor(ends, dtype=torch.int32)}


@pytest.mark.parametrize(
    ("cut", "changes", "error", "message"),
    [
        ("M", offsets(5, 4, 9), scaledmm.InputError, "must not fall"),
        ("M", offsets(-1, 4, 9), scaledmm.InputError, "must lie from 0 to M = 135"),
        ("M", offsets(1, 4, 136), scaledmm.InputError, "must lie from 0 to M = 135"),
        ("K", offsets(32, 40, 64), scaledmm.InputError, "multiples of the block, 32"),
        ("M", {"a_scale": torch.ones(135, 4).to(E8M0)}, scaledmm.InputError, "scale_a is too short"),
        ("M", {"b_scale": torch.ones(3, 48, 4).to(E8M0)}, scaledmm.InvalidProgramError, r"must be \[3, 512\]"),
        ("M", {"a_scale": torch.ones(999, 4)}, scaledmm.InvalidProgramError, "takes torch.float8_e8m0fnu"),
        ("M", offsets(1, 4), scaledmm.InvalidProgramError, "one number of groups"),
        ("M", {"offs": None}, scaledmm.InvalidProgramError, "offs must be None if"),
        ("M", {"a": torch.zeros(135, 32, dtype=torch.uint8).view(FP4)}, scaledmm.InvalidProgramError, "contracted"),
    ],
)
def test_bad_calls_are_refused(cut, changes, error, message):
    call = drawn("mxfp4", cut)
    with pytest.raises(error, match=message):
        call.run(scaled_grouped_mm, **call.tensors() | changes)
