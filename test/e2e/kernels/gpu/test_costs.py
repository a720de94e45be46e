"""What a call costs besides its kernels, counted on the stub drivers."""

import pytest
import torch
from support import torchao_models
from support.checkpoints import FIXTURES, eager_logits, error, random_model
from support.gpu import simulation
from support.gpu.builds import build, exported
from support.gpu.cases import dynamic_rows
from torch.export import Dim

import scaledmm
from scaledmm import checkpoints, targets
from scaledmm.core.options import Options

DECODING = """
    decoder, ids = scaledmm.load(value[0])._decoder, value[1]
    result = [decoder.next_logits([ids[:-2]]), decoder.next_logits([ids[:-1]])]
    note("start")
    result.append(decoder.next_logits([ids]))
    note("end")
"""


def costs_of_a_token(checkpoint, folder, target, quantize=None):
    checkpoints.compile_to(checkpoint, folder, Options(targets.resolve(target)), quantize=quantize, dtype="float32")
    machine, ids = simulation.Machine(target), torch.arange(3, 8)
    logits = machine.python(DECODING, (folder, ids.numpy()))
    for got, wanted in zip(logits, eager_logits(checkpoint, ids[None], quantize)[0, -3:], strict=True):
        assert error(got[0], wanted) < 1e-5
    return machine.costs("start", "end")


@pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx942"])
@pytest.mark.always("sm_90")
def test_a_decoded_token(target, tmp_path):
    """The fixture has two layers. The other model has one, and a global scale for each of q, k and v."""
    random_model("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    two = costs_of_a_token(FIXTURES / "compressed-tensors-nvfp4", tmp_path / "two", target)
    one = costs_of_a_token(tmp_path, tmp_path / "one", target, "nvfp4a16")
    assert two.launches - one.launches == 10 and one.launches <= 20
    for costs in one, two:
        assert (costs.submissions, costs.waits, costs.copied_bytes) == (1, 3, 0) and costs.allocations <= 2


@pytest.mark.parametrize(
    ("recipe", "target", "launches_for_many_rows"),
    [("mxfp4", "cuda:sm_90", 4), ("fp8_per_row", "rocm:gfx950", 4), ("fp8_per_tensor", "cuda:sm_89", 6)],
)
@pytest.mark.always("gfx950")
def test_an_mlp_with_a_dynamic_m(recipe, target, launches_for_many_rows, tmp_path):
    """With many rows, a scale for the whole tensor needs a launch that finds each row's largest value."""
    module, inputs = torchao_models.quantised_mlp(recipe, 128), [torchao_models.activations(m, 128) for m in (3, 70)]
    program = torch.export.export(module, (inputs[0],), dynamic_shapes=({0: Dim.DYNAMIC},))
    script = """
        model, result = scaledmm.load(value[0]), []
        for name, x in zip(("few", "many"), value[1]):
            note(name)
            result.append(model(x))
        note("end")
    """
    machine = simulation.Machine(target)
    results = machine.python(script, (build(tmp_path, program, target).folder, list(map(simulation.as_array, inputs))))
    few, many = machine.costs("few", "many"), machine.costs("many", "end")
    assert (few.submissions, few.launches, many.submissions, many.launches) == (1, 4, 1, launches_for_many_rows)
    assert {name.split("_")[0] for name, _ in machine.noted("launch", "many")} >= {"many"}
    for x, got in zip(inputs, results, strict=True):
        with scaledmm.emulate():
            torch.testing.assert_close(simulation.as_tensor(got, torch.bfloat16), module(x), rtol=2**-7, atol=2**-9)


def test_the_sizes_of_quantised_inputs_are_checked_before_the_first_launch(tmp_path):
    module, machine = dynamic_rows(), simulation.Machine("cuda:sm_90")
    made = build(tmp_path, exported(module, dynamic_m=True), "cuda:sm_90")
    script = "model = scaledmm.load(value[0]); note('start'); model(*value[1]); note('end')"
    machine.python(script, (made.folder, list(map(simulation.as_array, module.inputs()))))
    assert machine.costs("start", "end").submissions == 1
