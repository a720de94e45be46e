"""`verify` passes right programs, and points at the layer where a fault was planted in the compiler's copy."""

import contextlib
import dataclasses
import json

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from support import torchao_models
from support.calls import E4M3, Matmuls, draw

import scaledmm
from scaledmm.cli.main import main
from scaledmm.driver import pipeline
from scaledmm.importer.custom_ops import quantisers
from scaledmm.importer.exporting import out_overloads
from scaledmm.lowering.describing import layers
from scaledmm.runtime.executable import Executable


def failures(report):
    return [(row.kind, row.layer) for row in report.rows if not row.ok]


@pytest.fixture
def plant(monkeypatch):
    """`plant(edit)` has `edit(trace)` change what each compile gets. Eager keeps the original."""

    def install(edit, read=pipeline.read):
        def spoiled_read(trace, options):
            trace = trace.copy()
            edit(trace)
            return read(trace, options)

        monkeypatch.setattr(pipeline, "read", spoiled_read)

    return install


def changing(changes):
    """An edit that gives the bytes of each named weight to its function."""

    def edit(trace):
        for node, constant in trace.constants.items():
            if constant.name in changes:
                tensor = constant.load()
                changed = changes[constant.name](tensor.reshape(-1).view(torch.uint8).clone())
                changed = changed.view(tensor.dtype).reshape(tensor.shape)
                trace.constants[node] = dataclasses.replace(constant, load=changed.detach)

    return edit


def test_a_wrong_scale_nibble_order_and_swizzle_are_each_found(plant):
    module = Matmuls([draw("mxfp4", 2, 128, 128, seed=seed) for seed in range(4)])
    faults = {
        "layers.0.b_scale_0": lambda codes: codes.index_add(0, torch.tensor([77]), torch.ones(1, dtype=torch.uint8)),
        "layers.1.b": lambda codes: codes << 4 | codes >> 4,
        "layers.3.b_scale_0": lambda codes: codes.reshape(32, 4, 4).transpose(0, 1).flatten(),
    }
    plant(changing(faults))
    report = scaledmm.verify(module, module.inputs())
    assert not report.ok and not report
    assert failures(report) == [("matmul", "layers.0"), ("matmul", "layers.1"), ("matmul", "layers.3")]
    assert str(report).count("DIFFERS") == 3 and "differs from eager in 3 of" in str(report)


@pytest.mark.parametrize(("recipe", "kernels"), [("fp8_per_row", "tuned"), ("nvfp4", "tuned"), ("mxfp8", "portable")])
@pytest.mark.always("nvfp4")
def test_a_torchao_model_equals_eager_on_other_inputs(recipe, kernels):
    program = torchao_models.exported_mlp(recipe, 4, 32, dynamic=True)
    report = scaledmm.verify(program, (torchao_models.activations(7, 32, seed=5),), kernels=kernels)
    assert report.ok, report
    first, second = (row for row in report.rows if row.kind == "matmul")
    assert [(row.layer, row.shape) for row in (first, second)] == [("0", (7, 64, 32)), ("2", (7, 32, 64))]
    assert first.eager == ("PyTorch" if recipe == "fp8_per_row" else "reference")
    assert (first.kernel == "portable") == (kernels == "portable")
    assert 0 < first.error <= 1


def test_another_rounding_rule_in_a_fused_quantiser_is_found(plant):
    def round_down(trace):
        for node in trace.graph.find_nodes(op="call_function", target=quantisers.QUANTISE):
            node.update_arg(1, "torchao.mxfp4_floor")

    plant(round_down)
    report = scaledmm.verify(torchao_models.quantised_mlp("mxfp4", 32)[:1], (torchao_models.activations(4, 32),))
    assert failures(report) == [("matmul", "0")]


class Block(torch.nn.Module):
    """A norm, a quantiser written by hand, a scaled matmul, attention and an unquantised linear."""

    def __init__(self):
        super().__init__()
        call, generator = draw("tensorwise", 1, 32, 32), torch.Generator().manual_seed(0)
        self.register_buffer("weight", call.b)
        self.register_buffer("scale", call.scale_b[0] / 8)
        self.register_buffer("gain", torch.tensor([3.0]))
        self.register_buffer("head", torch.randn(16, 32, generator=generator))

    def forward(self, x, *, shift):
        x = F.rms_norm(x, (32,)) * self.gain
        y = torch._scaled_mm(x.to(E4M3), self.weight.t(), self.scale, self.scale, out_dtype=torch.float32)
        y = torch.softmax(y @ y.T, -1) @ F.silu(y) + shift
        return {"logits": F.linear(y, self.head), "rows": len(x)}


BLOCK_INPUTS = (torchao_models.activations(5, 32).float(),), {"shift": torch.ones(32)}


def test_the_ops_between_matmuls_are_compared_too():
    program = torch.export.export(Block(), *BLOCK_INPUTS)
    report = scaledmm.verify(program, (BLOCK_INPUTS[0][0].numpy(),), {"shift": np.full(32, 2, np.float32)})
    assert report.ok, report
    assert [row.recipe for row in report.rows if row.kind == "matmul"] == ["TensorWise", "unquantised"]


def test_a_wrong_op_between_matmuls_is_found_and_the_matmuls_are_not_blamed(plant):
    plant(changing({"gain": lambda _: torch.tensor([3.1]).view(torch.uint8)}))
    assert failures(scaledmm.verify(Block(), *BLOCK_INPUTS)) == [("operation", "")]


def test_a_fault_of_the_untapped_model_alone_is_found(plant):
    spoil = changing({"head": lambda codes: (codes.view(torch.float32) * 1.05).view(torch.uint8)})
    plant(lambda trace: len(trace.signature.outputs) == 1 and spoil(trace))
    assert failures(scaledmm.verify(Block(), *BLOCK_INPUTS)) == [("end to end", "output_0")]


class IntoOut(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = torch.nn.Buffer(torch.zeros(()))

    def forward(self, a):
        one = torch.ones(())
        return torch._scaled_mm(a, a.t(), one, one, out=torch.empty(16, 16, dtype=torch.bfloat16)), self.calls.add_(
            1
        ) * 1


@pytest.mark.parametrize("exported", [False, True], ids=["module", "program"])
@pytest.mark.always("module")
def test_a_fault_before_the_copy_of_the_graph_is_found(exported, monkeypatch):
    monkeypatch.setattr(out_overloads, "rewritten", lambda *_: contextlib.nullcontext())
    module, args = IntoOut(), (torch.full((16, 64), 4.0).to(E4M3),)
    report = scaledmm.verify(torch.export.export(module, args) if exported else module, args)
    assert failures(report) == [("original", "output_0")]
    assert module.calls == 0


def test_a_column_major_fp4_input():
    class Product(torch.nn.Module):
        def forward(self, a, b, scales):
            mx = F.ScalingType.BlockWise1x32
            return F.scaled_mm(a, b, scales, mx, scales, mx, output_dtype=torch.float32)

    a, b = torch.randint(256, (2, 16, 32), dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    report = scaledmm.verify(Product(), (a, b.t(), torch.ones(16, 2).to(torch.float8_e8m0fnu)))
    assert report.ok and "MXFP4" in str(report), report


def test_a_changed_input_is_found_and_the_callers_is_kept(monkeypatch):
    call = Executable.call

    def overwriting(executable, tensors, *rest, **options):
        results = call(executable, tensors, *rest, **options)
        tensors[0][1] = -5  # which changes no result
        return results

    monkeypatch.setattr(Executable, "call", overwriting)
    x = torch.tensor([1.0, -1.0])
    assert failures(scaledmm.verify(torch.nn.ReLU(), (x,))) == [("input", "input")]
    assert x.tolist() == [1, -1]


@pytest.fixture
def saved(tmp_path):
    module = Matmuls([draw("mxfp4", 2, 16, 32, swizzle=0)])
    scaledmm.save_program(module.export(dynamic_m=True), tmp_path / "m.pt2")
    call = module.calls[0].with_rows(9, values="special")
    safetensors.torch.save_file({"inputs_0": call.a, "inputs_1": call.scale_a[0]}, tmp_path / "in.safetensors")
    return tmp_path / "m.pt2"


def test_the_command_reads_inputs_and_prints_json(saved, capsys):
    assert main(["verify", str(saved), "--input", str(saved.with_name("in.safetensors")), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    first = report["rows"][0]
    assert report["ok"] and (first["layer"], first["recipe"], first["shape"]) == ("layers.0", "MXFP4", [9, 16, 32])


def test_the_command_exits_with_1_when_results_differ(saved, plant, capsys):
    plant(changing({"layers.0.b_scale_0": lambda codes: codes.fill_(255)}))
    assert main(["verify", str(saved)]) == 1
    assert "inf" in capsys.readouterr().out


def test_bad_input_is_refused_before_anything_is_compiled(saved, plant, capsys):
    plant(lambda trace: pytest.fail("compiled"))
    a, scale = Matmuls([draw("mxfp4", 2, 16, 32, swizzle=0)]).inputs()
    for args, message in [(a, "tuple"), ((a,), "missing"), ((a, scale[:1]), "shape"), ((scale, a), "convert")]:
        with pytest.raises(scaledmm.InputError, match=message):
            scaledmm.verify(saved, args)
    saved.with_name("m.mlir").touch()
    assert main(["verify", str(saved.with_name("m.mlir"))]) == 2
    assert "verify the .pt2 file" in capsys.readouterr().err


def test_a_missing_device_is_refused_before_anything_is_compiled(saved, plant):
    if torch.cuda.is_available():
        pytest.skip("this machine has a GPU")
    plant(lambda trace: pytest.fail("compiled"))
    with pytest.raises(scaledmm.DeviceError):
        scaledmm.verify(saved, target="rocm:gfx950")


class Attention(torch.nn.Module):
    def forward(self, q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v)


def test_attention_may_round_its_weights_but_not_have_another_scale(monkeypatch):
    """Two large values cancel in each result, so a weight's last bit shows in it."""
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 4, 64, 32)
    k[:, :, 1], v[:, :, 0, 0], v[:, :, 1, 0] = k[:, :, 0] * 1.02, 3000, -3000
    inputs = q.bfloat16(), k.bfloat16(), v.bfloat16()
    assert scaledmm.verify(Attention(), inputs).ok
    described = layers.Attention
    monkeypatch.setattr(layers, "Attention", lambda *given: described(*given[:4], given[4] * 1.05, *given[5:]))
    assert [row.ok for row in scaledmm.verify(Attention(), inputs).rows if row.recipe == "attention"] == [False]
