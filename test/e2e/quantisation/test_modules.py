"""`scaledmm.quantize`, against the original module in eager."""

import copy
import threading

import pytest
import torch
import transformers
from support.checkpoints import error, random_model
from torch import nn

import scaledmm
from scaledmm.quantisation.conversions import CONVERSIONS

# Twice what the elements' precision costs two layers.
DISTANCES = {"mxint8": 0.04, "mxfp6": 0.12, "mxfp8": 0.12, "fp8": 0.12, "nvfp4": 0.35, "mxfp4": 0.45}


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 10, bias=False)).eval()


def inputs(*shape, seed=0):
    """Correlated, as real ones are."""
    mixing = torch.randn(12, 64, generator=torch.Generator().manual_seed(99))
    return torch.randn(*shape, 12, generator=torch.Generator().manual_seed(seed)) @ mixing


@pytest.mark.parametrize("recipe", CONVERSIONS)
def test_a_copy_runs_in_eager_and_no_row_depends_on_its_batch(recipe):
    module, x = mlp(), inputs(3, 5)
    before, quantised = module(x), scaledmm.quantize(module, recipe)
    assert torch.equal(module(x), before)
    assert 1e-3 < error(quantised(x), before) < DISTANCES[recipe.removesuffix("a8").removesuffix("a16")]
    assert torch.equal(quantised(x[1, 2]), quantised(torch.cat([x, 1000 * x]))[1, 2])


class Each(nn.ModuleDict):
    def forward(self, x):
        return [layer(x) for layer in self.values()]


@pytest.mark.parametrize("recipes", [["mxint8a8", "nvfp4", "mxfp8"], list(CONVERSIONS)], ids=["some", "all"])
@pytest.mark.always("some")
def test_recipes_compile_with_tuned_kernels(recipes, tmp_path):
    module, x = Each({recipe: mlp()[0] for recipe in recipes}), inputs(2, 7)
    quantised = scaledmm.quantize(module, "fp8", layers={recipe: recipe for recipe in recipes})
    program = torch.export.export(quantised, (x,), dynamic_shapes=[{1: torch.export.Dim("length")}])
    scaledmm.save_program(program, tmp_path / "m.pt2")
    model = scaledmm.compile(tmp_path / "m.pt2")
    calls = model._executable.folder.manifest.calls
    assert [call["layer"] for call in calls] == recipes
    assert [call for call in calls if "portable" in call["kernel"]] == []
    torch.testing.assert_close(model(inputs(2, 3)), quantised(inputs(2, 3)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("form", [lambda x: (x,), lambda x: x, lambda x: {"input": x}])
def test_calibration_brings_unseen_inputs_nearer(form):
    module, x = mlp(), inputs(64)
    samples = (form(inputs(4, length, seed=length)) for length in (40, 50, 60))
    plain, calibrated = (scaledmm.quantize(module, "nvfp4a8", calibration=given) for given in (None, samples))
    assert error(calibrated(x), module(x)) < 0.7 * error(plain(x), module(x))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large, self.never, self.last = (nn.Linear(64, 64) for _ in range(4))
        self.calls = nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        x = x.mul_(0.5)
        return self.last(self.last((self.small if len(x) < 200 else self.large)(x)))


def test_calibration_follows_each_sample_s_own_way_and_changes_nothing():
    torch.manual_seed(0)
    module, samples = Branching(), [inputs(150), inputs(300)]
    calibrated, plain = (scaledmm.quantize(module, "nvfp4a8", calibration=given) for given in (samples, None))
    assert module.calls == calibrated.calls == 0 and torch.equal(samples[0], inputs(150))
    assert torch.equal(calibrated.never.weight, plain.never.weight)
    for name in "small", "large":
        wanted, *found = (each.get_submodule(name)(inputs(50, seed=1)) for each in (module, calibrated, plain))
        assert error(found[0], wanted) < 0.8 * error(found[1], wanted)


class Remembering(nn.Sequential):
    def forward(self, x):
        self.shape = x.shape[:-1]
        return super().forward(x.flatten(0, -2)).unflatten(0, self.shape)


def test_each_sample_finds_what_it_kept_on_the_module():
    samples, x = [inputs(3, 20), inputs(5, 7)], inputs(4)
    found = [scaledmm.quantize(each, "mxfp4a8", calibration=samples)(x) for each in (Remembering(*mlp()), mlp())]
    assert torch.equal(*found)


def test_gpt2_s_conv1d_and_its_tied_embedding():
    model, ids = random_model("gpt2", n_embd=64, n_head=4, num_hidden_layers=1), torch.arange(20)[None]
    quantised = scaledmm.quantize(model, "mxint8a8", layers={"lm_head": "mxfp6a8"})
    assert error(quantised(ids).logits, model(ids).logits) < 0.06
    storages = {x.untyped_storage().data_ptr(): x.nbytes for x in quantised.state_dict().values()}
    assert sum(storages.values()) < 0.3 * sum(x.nbytes for x in model.parameters())
    assert torch.equal(quantised.lm_head.weight, quantised.transformer.wte.weight)


def test_a_model_that_reads_its_layers_weights():
    """T5 casts to the dtype of a weight, and PyTorch's encoder layer has a path that calls no linear."""
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=100, d_model=64, d_kv=16, d_ff=96, num_layers=1, num_heads=4)
    t5 = transformers.T5EncoderModel(config).eval()
    ids = torch.arange(20)[None]
    assert error(scaledmm.quantize(t5, "mxfp8")(ids).last_hidden_state, t5(ids).last_hidden_state) < 0.12
    encoder = scaledmm.quantize(nn.TransformerEncoderLayer(64, 4, 96, batch_first=True).eval(), "mxfp4")
    with_grad = encoder(inputs(2, 5))
    with torch.no_grad():
        torch.testing.assert_close(encoder(inputs(2, 5)), with_grad, atol=1e-3, rtol=1e-3)


def test_another_dtype_leaves_the_quantised_tensors_alone():
    calibrated = scaledmm.quantize(mlp(), "fp8", calibration=[inputs(100)])
    assert calibrated.half()[0].stored.scales.dtype == torch.float32
    quantised, x = scaledmm.quantize(mlp(), "nvfp4a16"), inputs(4)
    narrow = copy.deepcopy(quantised).bfloat16()
    assert narrow(x.bfloat16()).dtype == torch.bfloat16 and error(narrow(x.bfloat16()), quantised(x)) < 0.02


def test_a_skipped_layer_is_a_copy_of_the_original():
    quantised = scaledmm.quantize(module := mlp(), "mxfp4", skip=["2"])
    assert torch.equal(quantised[2].weight, module[2].weight) and quantised[2].weight is not module[2].weight
    assert not torch.equal(quantised[0].weight, module[0].weight)


class Closing(nn.Module):
    """It reaches its layers through closures, and keeps a result that has a gradient's history."""

    def __init__(self):
        super().__init__()
        self.first, _, self.last = mlp()
        last = self.last
        self.run = lambda x: last(nn.functional.gelu(self.first(x)))

    def forward(self, x):
        self.results = [self.run(x)]
        return self.results[0]


@pytest.mark.parametrize("samples", [None, [inputs(100)]])
def test_the_copy_runs_its_own_layers(samples):
    module, x = Closing(), inputs(4)
    before, wanted = module(x), scaledmm.quantize(mlp(), "mxfp4", calibration=samples)(x)
    assert torch.equal(scaledmm.quantize(module, "mxfp4", calibration=samples)(x), wanted)
    assert torch.equal(module(x), before)


def test_a_module_that_cannot_be_copied():
    module = mlp()
    module.lock = threading.Lock()
    with pytest.raises(scaledmm.InputError, match=r"cannot copy.*lock"):
        scaledmm.quantize(module, "fp8")


def test_torch_saves_the_copy(tmp_path):
    torch.save(quantised := scaledmm.quantize(mlp(), "nvfp4", layers={"2": "mxfp6a8"}), tmp_path / "m.pt")
    assert torch.equal(torch.load(tmp_path / "m.pt", weights_only=False)(inputs(4)), quantised(inputs(4)))


@pytest.mark.parametrize(
    ("module", "recipe", "options", "message"),
    [
        (nn.ReLU(), "fp8", {}, "would change no layer"),
        (mlp(), "fp8", {"skip": "*"}, "would change no layer"),
        (mlp(), "int3", {}, "must be one of fp8"),
        (mlp(), "fp8", {"skip": ["1"]}, "'1' names no layer"),
        (mlp().double(), "fp8", {}, "float64"),
        (nn.Linear(5, 4), "mxfp4", {}, "5 inputs.*skip"),
        (mlp(), "fp8", {"calibration": "self"}, "a list of the module's inputs"),
        (mlp(), "fp8", {"calibration": []}, "a list of the module's inputs"),
        (mlp(), "fp8", {"calibration": [(1, 2)]}, "fails on an input"),
        (mlp(), "fp8", {"calibration": [torch.ones(2, 3)]}, "gives 0 3 inputs"),
        (mlp(), "fp8", {"calibration": [torch.full((2, 64), torch.nan)]}, "gives 0 a NaN"),
    ],
)
def test_bad_input(module, recipe, options, message):
    with pytest.raises(scaledmm.Error, match=message):
        scaledmm.quantize(module, recipe, **options)


class Indirect(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(64, 64) for _ in range(3))
        method = self.first.forward
        self.steps = [lambda x: method(x), (lambda x: self.second(x),)]
        self.register_forward_hook(lambda _, __, y: self.third(y))

    def forward(self, x):
        return self.steps[1][0](self.steps[0](x))


def test_no_closure_reaches_the_original_s_layers():
    quantised, x = scaledmm.quantize(Indirect(), "mxfp4a16"), inputs(4)
    assert torch.equal(quantised(x), quantised.third(quantised.second(quantised.first(x))))
