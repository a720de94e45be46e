"""What a call costs besides its kernels, counted on the stub drivers."""

import pytest
import torch
from support import torchao_models
from support.checkpoints import FIXTURES, eager_logits, error, random_model
from support.gpu import simulation
from support.gpu.builds import build, exported
from torch.export import Dim

import scaledmm
from scaledmm import checkpoints, targets
from scaledmm.cli.main import main
from scaledmm.core.options import Options
from scaledmm.driver import pipeline
from scaledmm.gpu_check.cases import dynamic_rows

DECODING = """
    llm, ids = scaledmm.load(value[0]), value[1]
    logits = [llm._decoder.next_logits([ids[0, :2]])]
    with leaving_free(-1_000_000):
        try:
            llm._decoder.next_logits([ids[0, :3]])
        except scaledmm.DeviceError as error:
            refusal = str(error)
    logits.append(llm._decoder.next_logits([ids[0, :3]]))
    note("logits")
    logits.append(llm._decoder.next_logits([ids[0, :4]]))
    note("batch")
    best = llm._decoder._best
    llm._decoder._best = lambda inputs: (note("step"), best(inputs), note("done"))[1]
    result = logits, refusal, llm.generate(ids[:, :1], max_new_tokens=3, eos_token_id=[])
"""


def kernels_of_a_token(checkpoint, folder, target, quantize=None):
    """Decodes one text's logits, with a step that runs out of memory, and then two texts greedily."""
    checkpoints.compile_to(checkpoint, folder, Options(targets.resolve(target)), quantize=quantize, dtype="float32")
    machine, ids = simulation.Machine(target), torch.arange(3, 11).view(2, 4)
    logits, refusal, texts = machine.python(DECODING, (folder, ids.numpy()))
    for got, wanted in zip(logits, eager_logits(checkpoint, ids[:1], quantize)[0, 1:], strict=True):
        assert error(got[0], wanted) < 1e-5
    assert "too little free memory" in refusal
    assert (eager_logits(checkpoint, torch.tensor(texts[:, :-1]), quantize).argmax(-1).numpy() == texts[:, 1:]).all()
    alone, together = machine.between("logits", "batch"), machine.between("step", "done")
    for log, downloaded in (alone, logits[0].nbytes), (together, 2 * 4):
        work = [first for first, *_ in log if first != "free"]  # HIP frees earlier calls' memory on its own thread
        end = work.index("graph_end")
        assert work[0] == "graph" and set(work[1:end]) == {"upload", "launch", "download"}
        assert work[end + 1 :] in (["event"], ["event"] * 2)  # as IREE ends one submission
        assert [int(rest[0]) for first, *rest in log if first == "download"] == [downloaded]
    return machine.costs("logits", "batch").launches


@pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx942"])
@pytest.mark.always("sm_90")
def test_a_decoded_token_is_one_graph_launch(target, tmp_path, capsys):
    """The model has one layer, and a global scale for each of q, k and v."""
    random_model("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    assert kernels_of_a_token(tmp_path, tmp_path / "model", target, "nvfp4a16") <= 22
    assert main(["inspect", str(tmp_path / "model")]) == 0
    assert capsys.readouterr().out.count("launched as one graph") == 2


@pytest.mark.exhaustive
def test_another_layer_takes_ten_more_kernels(tmp_path):
    assert kernels_of_a_token(FIXTURES / "compressed-tensors-nvfp4", tmp_path / "model", "cuda:sm_90") <= 22 + 10


def build_with_a_decode_entry(module, rows, target, folder):
    options = Options(targets.resolve(target), decode_entry=True)
    program = torch.export.export(module, (rows,), dynamic_shapes=({0: Dim("rows")},))
    pipeline.build(pipeline.read(program, options), options, folder)


class Doubled(torch.nn.Module):
    def forward(self, x):
        return x * 2


@pytest.mark.parametrize("target", ["cuda:sm_80", "rocm:gfx942"])
def test_the_device_chooses_the_first_of_the_likeliest_tokens(target, tmp_path):
    rows = -torch.rand(8, 4100, generator=torch.Generator().manual_seed(0)) - 1
    rows[1, [4099, 2048, 2177]], rows[2, 4099], rows[3, 130], rows[3, 3000] = 5, -0.5, -0.0, 0.0
    rows[4, 7], rows[5, 4000], rows[6], rows[7, :4000] = -torch.nan, torch.inf, -torch.inf, -torch.inf
    build_with_a_decode_entry(Doubled(), rows, target, tmp_path / "model")
    script = """
        executable = scaledmm.load(value[0])._executable
        result = [executable.run([row[None]], checked=True, greedy=True)[0].item() for row in value[1]]
    """
    chosen = simulation.Machine(target).python(script, (tmp_path / "model", rows.numpy()))
    assert chosen == [int(rows[0].argmax()), 2048, 4099, 130, -1, -1, -1, int(rows[7].argmax())]


class Branching(torch.nn.Module):
    def forward(self, x):
        sums = x.sum(0)
        return x + torch.cond(sums[0] > 0, lambda y: y * 2, lambda y: y - 1, (sums,))


def test_a_form_whose_commands_depend_on_values_is_not_replayed(tmp_path):
    build_with_a_decode_entry(Branching(), torch.ones(2, 4), "cuda:sm_80", tmp_path)
    script = """
        executable = scaledmm.load(value[0])._executable
        result = [executable.run([row[None]], checked=True)[0].tolist() for row in value[1]]
    """
    rows = torch.tensor([1.0, 2.0, -3.0])[:, None].repeat(1, 4).numpy()
    assert simulation.Machine("cuda:sm_80").python(script, (tmp_path, rows)) == [[[x] * 4] for x in (3, 6, -7)]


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
