"""Long sums do not drift, and a CPU keeps subnormals."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.bits import Functions
from support.gpu import simulation
from torch.export import Dim

import scaledmm

LONG = {
    "sum": lambda x: x.sum(),
    "mean": lambda x: x.mean(0),
    "variance": lambda x: x.var(),
    "cumsum": lambda x: x.cumsum(0),
}
LONG_ON_CPUS = LONG | {
    "norm": lambda x: x.norm(dim=0),
    "logsumexp": lambda x: x.logsumexp(0),
    "logcumsumexp": lambda x: x.logcumsumexp(0),
    "cumprod": lambda x: (x * 2.0**-22 + 1).cumprod(0),
    "dot": lambda x: x[:, 0] @ x[:, 1],
}


def steady(rows, dtype=torch.float32):
    """Equal terms all round the same way, which is the worst case."""
    return torch.tensor([0.9, 0.3, 0.7], dtype=dtype).repeat(rows, 1)


def compiled(functions, example, **options):
    exported = torch.export.export(Functions(functions), (example,), dynamic_shapes=(({0: Dim.DYNAMIC},),))
    return scaledmm.compile(exported, threads=1, **options)


def test_long_sums_are_within_rounding():
    x = steady(1 << 21)
    exact = {name: function(x.double()).float() for name, function in LONG_ON_CPUS.items()}
    exact["cumprod"] = (x * 2.0**-22 + 1).double().cumprod(0).float()
    got = compiled(LONG_ON_CPUS | {"gram": lambda x: x.t() @ x}, x[:5])(x)
    # Eager's BLAS sums a product in float32 blocks, at best. One term after another, this is off by 3%.
    torch.testing.assert_close(got.pop("gram"), (x.double().t() @ x.double()).float(), rtol=1e-5, atol=0)
    torch.testing.assert_close(got, exact, rtol=1e-6, atol=0)


@pytest.mark.edge_values
def test_a_long_sum_of_float64_and_a_long_norm():
    rows = 1 << 21
    got = compiled({"sum": lambda x: x.sum(0)}, steady(5, torch.float64))(steady(rows, torch.float64))
    torch.testing.assert_close(got["sum"], steady(1, torch.float64)[0] * rows, rtol=1e-13, atol=0)
    x = steady(rows).flatten()
    norm = Functions({"norm": lambda x: F.layer_norm(x, x.shape)})
    exact = F.layer_norm(x.double(), x.shape).float()
    torch.testing.assert_close(scaledmm.compile(norm, (x,), threads=1)(x)["norm"], exact, rtol=2e-6, atol=0)


def test_a_gpu_sums_in_blocks(vulkan):
    model = compiled(LONG, steady(5), target="vulkan")
    for x in steady(7), steady(1_100_000):
        exact = {name: function(x.double()).float() for name, function in LONG.items()}
        torch.testing.assert_close(model(x), exact, rtol=5e-5, atol=0)


@pytest.mark.parametrize("gpu", ["cuda:sm_90", "rocm:gfx950"])
@pytest.mark.always("sm_90")
def test_blocks_in_a_gpus_machine_code(gpu, tmp_path):
    functions = {name: LONG[name] for name in ("sum", "mean", "cumsum")}
    compiled(functions, steady(5), target=gpu).save(tmp_path / "model")
    x = torch.randint(-9, 10, (1030, 3), generator=torch.Generator().manual_seed(0)).float()
    (got,) = simulation.run(tmp_path / "model", [(x,)], gpu).results
    torch.testing.assert_close({name: torch.as_tensor(value) for name, value in got.items()}, Functions(functions)(x))


@pytest.mark.edge_values
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.always("float32", "float64")
def test_subnormals_are_kept(dtype):
    least = torch.finfo(dtype).smallest_normal

    def exponents(x):
        return math.floor(math.log(least)) - (x / least).ceil()

    names = "neg sign ceil floor sqrt rsqrt expm1 log log2 log10 log1p sin atan tanh erf relu asinh sinh"
    functions = {name: getattr(torch, name) for name in names.split()} | {
        "product": lambda x: x * 0.25 + x,
        "quotient": lambda x: x / x.flip(0),
        "comparison": lambda x: x > x.flip(0),
        "remainder": lambda x: x.fmod(x[2]),
        "power": lambda x: x.pow(2.0**-8),
        "exp": lambda x: exponents(x).exp(),
        "silu": F.silu,
        "sum": lambda x: x[:5].sum() + x[:5].cumsum(0) + x[:5].amax(),
        "softmax": lambda x: torch.stack([exponents(x), x], -1).softmax(-1),
        "matmul": lambda x: x[:, None] @ torch.ones_like(x[None]),
        "casts": lambda x: x.double().float().bfloat16(),
    }
    x = torch.tensor([0.75, 0.5, 0.09375, 2.0**-4, 2.0**-6, 1.0, 3.0], dtype=dtype) * least
    expected, step = Functions(functions)(x), torch.finfo(dtype).eps
    expected["erf"] = x.double().erf().to(dtype)  # eager's for bfloat16 is an approximation, which gives 0 here
    exported = torch.export.export(Functions(functions), (x,))
    for threads in 1, 2:
        got = scaledmm.compile(exported, threads=threads)(x)
        tolerance = 2 * step if dtype == torch.bfloat16 else 16 * step
        torch.testing.assert_close(got, expected, rtol=tolerance, atol=2 * step * least)


def test_a_call_leaves_the_callers_flushing_as_it_was():
    tiny = torch.tensor([1e-40, 2e-40])
    model = scaledmm.compile(Functions({"twice": lambda x: x * 2}), (tiny,), threads=1)
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush subnormals")
    try:
        kept, flushed = model(tiny)["twice"], tiny * 2
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(kept, tiny * 2) and not flushed.any()
