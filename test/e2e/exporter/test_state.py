"""Changed buffers and caches as TOSA's variables: in Arm's reference model, and read back."""

import json
import re

import numpy as np
import pytest
import torch
from support import cached_ops, tosa_tools

import scaledmm
from scaledmm import targets
from scaledmm.cli.main import main
from scaledmm.core.options import Options
from scaledmm.driver import emitting
from scaledmm.importer.exporting import export

OPTIONS = Options(targets.resolve("cpu"))


class Counters(torch.nn.Module):
    """A buffer of each type that a variable holds in another way."""

    def __init__(self):
        super().__init__()
        self.total = torch.nn.Buffer(torch.tensor([1.5, -2.0, 0.1]))
        self.mean = torch.nn.Buffer(torch.tensor([0.3, 7.0, -1.0], dtype=torch.bfloat16))
        self.steps = torch.nn.Buffer(torch.tensor(2**40 - 2))
        self.sums = torch.nn.Buffer(torch.tensor([[-70000, 255, -1]], dtype=torch.int32))
        self.seen = torch.nn.Buffer(torch.tensor([True, False, False]))
        self.weight = torch.nn.Buffer(torch.arange(96.0).reshape(32, 3))

    def forward(self, x):
        self.total += x
        self.mean.copy_(self.mean * 0.5 + x.bfloat16())
        self.steps += 1
        self.sums -= (x * 300).int()
        self.seen |= x > 1
        return self.total * self.weight, self.mean.float(), self.steps - 2**40, self.sums + 0, self.seen.float()


class Peek(torch.nn.Module):
    def __init__(self, counters):
        super().__init__()
        self.counters = counters

    def forward(self, x):
        return (self.counters.weight + self.counters.total * x,)


def test_two_functions_share_their_variables_and_weights(tmp_path):
    counters, x = Counters(), torch.tensor([0.5, 2.0, -3.0])
    modules = {"count": counters, "peek": Peek(counters)}
    programs = {name: torch.export.export(module, (x,)) for name, module in modules.items()}
    whole = emitting.to_tosa(programs, OPTIONS)
    alone = {name: emitting.to_tosa(programs, OPTIONS, function=name).text for name in programs}
    assert len(whole.resources) == 1
    tosa_tools.validate(whole.text)
    whole.write(tmp_path / "model.mlir")
    model = scaledmm.compile(tmp_path / "model.mlir", threads=1)
    for step, name in enumerate(["count", "peek", "count", "count", "peek"]):
        given = x.roll(step)
        wanted, found = modules[name](given), model.functions[name](given)
        in_arm = tosa_tools.run_reference_model(alone[name], [given.numpy()], len(wanted), tmp_path)
        for eager, ours, raw in zip(wanted, found if name == "count" else [found], in_arm, strict=True):
            torch.testing.assert_close(ours, eager)
            torch.testing.assert_close(torch.from_numpy(raw).view(eager.dtype).reshape(eager.shape), eager)


def test_a_variable_of_another_tool_starts_as_zeros_and_keeps_no_input(tmp_path):
    (tmp_path / "delay.mlir").write_text("""
    tosa.variable @last : tensor<16xf32>
    func.func @main(%x: tensor<?xf32>) -> tensor<16xf32> {
      %old = tosa.variable_read @last : tensor<16xf32>
      tosa.variable_write @last, %x : tensor<?xf32>
      return %old : tensor<16xf32>
    }""")
    model, x = scaledmm.compile(tmp_path / "delay.mlir", threads=1), torch.ones(16)
    assert not model(x).any()
    x += 1
    assert model(x).tolist() == [1] * 16
    with pytest.raises(scaledmm.InputError, match="expected 16"):
        model(torch.ones(3))
    assert model(x).tolist() == [2] * 16


def attention_layers():
    torch.manual_seed(0)
    return cached_ops.Together(
        [
            cached_ops.Attention(4, 2, (8, 8), rotation=True),
            cached_ops.Attention(3, 1, (8, 4), window=5, softcap=2.0, sinks=True),
            cached_ops.Attention(2, 2, (8, 8), dtype=torch.bfloat16, rotation=True),
            cached_ops.Attention(2, 1, (8, 8), cache=torch.float8_e4m3fn),
        ]
    )


def emitted(module, ranges):
    trace = export.trace(export.export(module, cached_ops.inputs_of(ranges), None, None), functional=True)
    return emitting.to_tosa(trace, OPTIONS).text


@pytest.fixture(scope="module")
def attention():
    return emitted(attention_layers(), {0: (0, 8)})


CALLS = [{0: (0, 3), 2: (0, 5)}, {0: (3, 4), 1: (0, 1), 2: (5, 11)}, {0: (2, 10)}]


def assert_close(found, wanted):
    for number, (got, eager) in enumerate(zip(found, wanted, strict=True)):
        tolerance = 2**-7 if number == 2 else 1e-5  # a last place of bfloat16
        torch.testing.assert_close(got.reshape(eager.shape), eager, rtol=tolerance, atol=1e-5)


def run_in_arm(text, module, calls, state):
    for ranges in calls:
        inputs = cached_ops.inputs_of(ranges)
        found = tosa_tools.run_reference_model(text, [x.numpy() for x in inputs], len(module), state)
        assert_close([torch.from_numpy(raw.view(np.float32)) for raw in found], module(*inputs))


def test_cached_attention_in_arm_s_model(attention, tmp_path):
    tosa_tools.validate(attention)
    run_in_arm(attention, attention_layers(), CALLS, tmp_path)


def test_a_window_wraps_around_its_slots(tmp_path):
    module = cached_ops.Together([cached_ops.Attention(1, 1, (2, 2), window=5)])
    run_in_arm(emitted(module, {1: (0, 260)}), module, [{1: (0, 260)}, {1: (260, 520)}], tmp_path)


def test_attention_comes_back_as_itself_unless_it_was_edited(attention, tmp_path, capsys):
    """The second layer gets an edit that changes nothing, and another function reads the third's cache."""
    assert attention.count('"tosa.tanh"') == 1
    text = re.sub(
        r'(%\d+) = "tosa.tanh"(.*-> (.*))', r'%t = "tosa.tanh"\2\n\1 = tosa.identity %t : (\3) -> \3', attention
    )
    type = re.search(r"Variable 2.keys, (tensor<.*>),", text)[1]
    spy = f'func.func @keys() -> {type} {{ %k = tosa.variable_read @"2.keys" : {type}\n return %k : {type} }}\n'
    (tmp_path / "edited.mlir").write_text(text.replace('  "func.func"', spy + '  "func.func"'))
    assert main(["compile", str(tmp_path / "edited.mlir"), "-o", str(tmp_path / "model")]) == 0
    assert main(["inspect", str(tmp_path / "model"), "--json"]) == 0
    calls = json.loads(capsys.readouterr().out)["cached_attention"]
    assert [call["layer"] for call in calls] == ["0", "3"]
    model, module = scaledmm.load(tmp_path / "model", threads=1), attention_layers()
    for ranges in CALLS:
        inputs = cached_ops.inputs_of(ranges)
        assert_close(model(*inputs), module(*inputs))
    assert torch.equal(model.functions["keys"]()[:, :10], module[2].keys[0, :10].transpose(0, 1).float())


def test_the_caches_without_tosa_are_refused_by_name():
    module = cached_ops.Together([cached_ops.Convolution(8, 4), cached_ops.DeltaRule()])
    with pytest.raises(scaledmm.UnsupportedProgramError, match=r"(?s)causal_convolution has no.*delta_rule has no"):
        emitted(module, {0: (0, 8)})


def test_packed_weights_beside_the_text(tmp_path):
    """Arm's serialiser takes a resource's bytes as they are, so each type's layout has to be its own."""
    torch.manual_seed(0)
    recipes = {"0": "mxfp4", "1": "mxfp6", "2": "mxint8"}
    layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in recipes))
    module, x, emitted = scaledmm.quantize(layers, "mxfp8", layers=recipes), torch.randn(4, 64), tmp_path / "m.mlir"
    scaledmm.save_program(torch.export.export(module, (x,)), tmp_path / "m.pt2")
    assert main(["compile", str(tmp_path / "m.pt2"), "--emit", "tosa", "--external-weights", "-o", str(emitted)]) == 0
    assert '"0x' not in emitted.read_text()
    text = emitted.read_text() + (tmp_path / "m.resources").read_text()
    (raw,) = tosa_tools.run_reference_model(text, [x.numpy()], 1)
    torch.testing.assert_close(torch.from_numpy(raw.view(np.float32)).reshape(4, 64), module(x))
    assert main(["compile", str(emitted), "--stop-after", "torch", "-o", str(tmp_path / "stopped")]) == 0
    assert main(["compile", str(tmp_path / "stopped"), "-o", str(tmp_path / "model")]) == 0
    torch.testing.assert_close(scaledmm.load(tmp_path / "model", threads=1)(x), module(x))
