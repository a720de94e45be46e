"""The operations that a CPU's matmul takes in, against eager, and how often a layer makes the threads wait."""

import re

import iree.compiler
import pytest
import torch
import torch.nn.functional as F
from support.checkpoints import error, random_model
from support.cpu_kernels import compile_for
from support.memory import exit_status, sanitised
from support.row_operations import WIDTH, Blocks
from torch.export import Dim

import scaledmm
from scaledmm import checkpoints, targets
from scaledmm.core.options import Options
from scaledmm.driver import pipeline

TARGET = targets.resolve("cpu:x86-64-v3")


@pytest.mark.parametrize("name", ["avx2", "avx512-bf16", "sse2"])
@pytest.mark.always("avx2")
def test_norms_residuals_and_what_crosses_rows(name):
    torch.manual_seed(0)
    module, x = Blocks().requires_grad_(False), torch.randn(3, 5, WIDTH)
    for parameter in module.norm.parameters():
        parameter.normal_()
    with sanitised():
        model = compile_for(name, torch.export.export(module, (x,)))
    assert exit_status(model, [(x,)]) == 0
    assert max(map(error, model(x), module(x))) < 1e-5


class Encoder(torch.nn.Module):
    """Each linear is an identity, so each result shows what was computed on the way to it."""

    def __init__(self):
        super().__init__()
        self.eye, self.norm = torch.nn.Buffer(torch.eye(WIDTH)), torch.nn.LayerNorm(WIDTH)
        for parameter in self.norm.parameters():
            torch.nn.init.normal_(parameter)

    def forward(self, x, y):
        normed = F.linear(self.norm(total := x + y), self.eye)
        activated = F.linear(torch.where(x > 0, F.gelu(normed), y), self.eye)
        return total, normed, activated


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float16], ids=str)
@pytest.mark.always("bfloat16")
def test_each_step_rounds_as_eager_does(dtype):
    torch.manual_seed(0)
    module = Encoder().to(dtype).requires_grad_(False)
    pairs = [tuple(torch.randn(2, batch, length, WIDTH, dtype=dtype)) for batch, length in ((2, 3), (1, 1), (7, 41))]
    pairs[2][0][1] += 1000  # an offset must not cost the variance its precision
    sizes = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    model = compile_for("avx2", torch.export.export(module, pairs[0], dynamic_shapes=(sizes, sizes)))
    step = torch.finfo(dtype).eps
    for x, y in pairs:
        total, normed, activated = model(x, y)
        exact = F.layer_norm(total.double(), [WIDTH], module.norm.weight.double(), module.norm.bias.double())
        assert torch.equal(total, x + y)
        # In float32, the mean of a row near 1,000 is rounded by up to 3e-5.
        torch.testing.assert_close(normed.double(), exact, rtol=step, atol=2e-4)
        torch.testing.assert_close(activated, torch.where(x > 0, F.gelu(normed), y), rtol=step, atol=4e-6)


FUNCTIONS = [
    lambda x: x.abs().log() + x.abs().log2() + x.erf() + x.erfc(),
    lambda x: x.sin() * x.atan() + x.expm1() + x.exp2(),
    lambda x: x.abs() ** x + F.gelu(x, approximate="tanh") + x.abs().log1p(),
    lambda x: (x * 8).floor() % 3 + (x * 8).round() + x.fmod(0.25) + x.sign(),
    lambda x: ((x * 64).long() // 3 + ((x * 64).int() >> 1) + (x > 0)).float(),
    lambda x: (x.double().exp() / x.double().exp().sum(-1, keepdim=True)).float() * 100,
    lambda x: x.half().float() - x.amin(-1, keepdim=True) + x.to(torch.float8_e4m3fn).float(),
]


class Functions(torch.nn.Linear):
    def forward(self, x):
        return [F.linear(function(x), self.weight) for function in FUNCTIONS]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["avx2", "avx512-bf16"])
def test_each_kind_of_arithmetic_works_on_vectors(name):
    torch.manual_seed(0)
    module, x = Functions(WIDTH, WIDTH).requires_grad_(False), torch.randn(2, WIDTH)
    assert max(map(error, compile_for(name, torch.export.export(module, (x,)))(x), module(x))) < 1e-5


def waves(stopped, functions):
    """The names of each function's commands, in groups that run side by side. The threads wait after each group."""
    flags = [*TARGET.iree_flags, "--iree-opt-const-eval=false", "--compile-to=stream"]
    text = iree.compiler.compile_file(str(stopped / "program.mlir"), input_type="torch", extra_args=flags).decode()
    found = {}
    for name in functions:
        body = re.search(rf"util\.func public @{name}\$async\(.*?\n  }}", text, re.DOTALL)[0]
        groups = re.findall(r"^( {6})stream\.cmd\.(.*\n(?:\1[ }].*\n)*)", body, re.MULTILINE)
        found[name] = [re.findall(r"dispatch @(?:scaledmm_)?([a-z_$]+)_\w+::", group) for _, group in groups]
    return found


def test_a_decoder_s_layer_makes_the_threads_wait_eight_times(tmp_path):
    random_model("llama", num_hidden_layers=3).save_pretrained(tmp_path / "source")
    options = Options(TARGET, stop_after="iree")
    checkpoints.compile_to(tmp_path / "source", tmp_path / "model", options, quantize="mxint8a8")

    def layer(found):
        _, second, third = (at for at, wave in enumerate(found) if any(name.endswith("attend") for name in wave))
        return found[second + 1 : third + 1]

    rest = [["prepare"], ["multiply"] * 2, ["prepare"], ["multiply"], ["prepare"], ["multiply"] * 3]
    found = waves(tmp_path / "model", ["decode", "main"])
    assert layer(found["decode"]) == [["multiply_row"], *rest, ["store_and_attend"]]
    assert layer(found["main"]) == [["prepare"], ["multiply"], *rest, ["store"], ["attend"]]


class FeedForward(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = torch.nn.ModuleList(torch.nn.LayerNorm(WIDTH) for _ in range(2))
        self.linears = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, y):
        up, down, query, key = self.linears
        x = self.norms[0](x + y)
        x = self.norms[1](x + down(F.gelu(up(x))))
        return x, query(x), key(x)


@pytest.mark.exhaustive
def test_verify_sees_inside_what_was_taken_in():
    torch.manual_seed(0)
    report = scaledmm.verify(scaledmm.quantize(FeedForward(), "mxint8a8"), tuple(torch.randn(2, 2, 5, WIDTH)))
    assert report.ok, report


def test_an_encoder_s_norms_activations_and_residuals_are_no_dispatches(tmp_path):
    options, inputs = Options(TARGET, stop_after="iree"), tuple(torch.randn(2, 2, 5, WIDTH))
    pipeline.build(pipeline.read(torch.export.export(FeedForward(), inputs), options), options, tmp_path / "model")
    wanted = [["prepare"], ["multiply"], ["prepare"], ["multiply"], ["prepare"], ["multiply"] * 2]
    assert waves(tmp_path / "model", ["main"])["main"] == wanted
