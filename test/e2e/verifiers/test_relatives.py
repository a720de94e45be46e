"""The scaled matmul's relatives in newer PyTorch, against the formulas in its documentation."""

import pytest
import torch

import scaledmm

E4M3, E5M2, E8M0, BF16 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, torch.bfloat16
ONE_BY_128, MN_K4, M, N, K = [4], [3], 6, 16, 656
ADDMM = (
    "Tensor mat1, Tensor mat2, Tensor[] scale_a, int[] recipe_a, int[] swizzle_a, Tensor[] scale_b, int[] recipe_b, "
    "int[] swizzle_b, int[] contraction_dim=[], *, Scalar beta=1, Scalar alpha=1, bool use_fast_accum=False"
)


@pytest.fixture(autouse=True)
def scaled_addmm():
    """On a torch that lacks the op, a stand-in with no kernel."""
    with torch.library._scoped_library("aten", "FRAGMENT") as library:
        if not hasattr(torch.ops.aten, "_scaled_addmm"):
            library.define(f"_scaled_addmm(Tensor self, {ADDMM}) -> Tensor")
            library.define(f"_scaled_addmm_(Tensor(a!) self, {ADDMM}) -> Tensor(a!)")
            library.impl("_scaled_addmm", lambda addend, *_, **__: torch.empty_like(addend), "Meta")
        yield


def operand(rows, dtype):
    """Elements, their packed scales with NaN for padding, and the values that both stand for."""
    elements, exponents = torch.randint(-4, 5, (rows, K)).to(dtype), torch.randint(-2, 3, (rows, 6))
    packed = torch.full((2, rows + -rows % 4, 4), 255, dtype=torch.uint8)
    for block in range(6):
        packed[block // 4, :rows, block % 4] = 127 + exponents[:, block]
    return elements, packed.flatten().view(E8M0), elements.double() * 2.0 ** exponents.repeat_interleave(128, 1)[:, :K]


class Relatives(torch.nn.Module):
    def __init__(self, b, scale_b):
        super().__init__()
        self.b, self.scale_b = torch.nn.Buffer(b), torch.nn.Buffer(scale_b)

    def forward(self, a, scale_a, one, addend, spoilt):
        packed = a, self.b.t(), [scale_a], ONE_BY_128, MN_K4, [self.scale_b], ONE_BY_128, MN_K4
        return (
            torch.ops.aten._scaled_mm_v2(*packed, None, torch.float32),
            torch.ops.aten._scaled_addmm(addend, *packed, beta=-3, alpha=0.5),
            torch.ops.aten._scaled_addmm(spoilt, a, self.b.t(), [one], [0], [0], [one], [0], [0], [], beta=0),
        )


@pytest.fixture
def case():
    torch.manual_seed(0)
    (a, scale_a, left), (b, scale_b, right) = operand(M, E5M2), operand(N, E4M3)
    addend, product = (100 * torch.randn(M, N)).to(BF16), left @ right.T
    inputs = a, scale_a, torch.ones(1), addend, torch.full((M, N), torch.nan)
    return (
        Relatives(b, scale_b),
        inputs,
        (product.float(), (product / 2 - 3 * addend.double()).to(BF16), a.float() @ b.float().T),
    )


@pytest.mark.parametrize("kernels", ["tuned", "portable"])
@pytest.mark.always("tuned")
def test_compiled_and_emulated(case, kernels):
    module, inputs, expected = case  # each sum is exact in float32
    torch.testing.assert_close(
        scaledmm.compile(module, inputs, kernels=kernels, threads=1)(*inputs), expected, rtol=0, atol=0
    )
    with scaledmm.emulate():
        torch.testing.assert_close(module(*inputs), expected, rtol=0, atol=0)


@pytest.mark.exhaustive
def test_verified(case):
    report = scaledmm.verify(*case[:2])
    assert report.ok and sum(row.kind == "matmul" for row in report.rows) == 1, report


def test_wrong_sizes_are_named(case):
    module, (a, scale_a, one, addend, spoilt), _ = case
    with pytest.raises(scaledmm.InvalidProgramError, match=r"scale_a has 48 elements, but .*SWIZZLE_MN_K4 needs 64"):
        scaledmm.check(module, (a, scale_a[:48], one, addend, spoilt))
    with pytest.raises(scaledmm.Error, match=r"\[6, 16\]"):
        scaledmm.check(module, (a, scale_a, one, addend[:1], spoilt))
