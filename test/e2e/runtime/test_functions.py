"""Several programs as the functions of one model, against eager calls of the module that they share."""

import dataclasses
import json

import pytest
import safetensors.torch
import torch
from support import cached_ops
from support.checkpoints import error
from support.functions import WIDTH, Memory, exported
from support.torchao_models import activations, quantise
from torch.export import Dim

import scaledmm
from scaledmm import targets
from scaledmm.cli.main import main
from scaledmm.core.options import Options
from scaledmm.driver import pipeline
from scaledmm.importer.exporting import export

OPTIONS = Options(targets.resolve("cpu"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("functions")
    scaledmm.compile(Memory().programs()).save(path)
    return path


@pytest.mark.parametrize("threads", [1, 2])
def test_functions_that_are_called_in_turn_share_a_buffer(saved, threads):
    model, module, results = scaledmm.load(saved, threads), Memory(), []
    for step, name in enumerate(["decode", "encode", "decode", "encode", "encode", "decode", "clear", "decode"] * 2):
        inputs = [] if name == "clear" else [activations(1 + step, WIDTH, step)]
        wanted = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, getattr(module, name)(*inputs))
        results.append((model.functions[name](*inputs), wanted))
    for got, wanted in results:  # at the end, so that a later call has changed none
        torch.testing.assert_close(got, wanted)


def test_a_shared_weight_is_packed_once_and_state_never(saved):
    stored = safetensors.torch.load_file(saved / "weights.safetensors")
    large = {name: tensor for name, tensor in stored.items() if tensor.nbytes > 1024}
    assert torch.equal(large.pop("memory"), Memory().memory)
    assert [tensor.nbytes // WIDTH**2 for tensor in large.values()] == [1]


def test_the_commands_list_and_run_each_function(saved, tmp_path, capsys):
    assert main(["inspect", str(saved), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert list(report["functions"]) == ["encode", "decode", "clear"]
    assert report["functions"]["decode"]["inputs"] == ["x: bfloat16[rows, 64]"]
    assert [call["function"] for call in report["calls"]][:2] == ["encode", "decode"]
    assert report["state"] == ["memory: float32[8, 64]"]
    assert main(["inspect", str(saved)]) == 0
    assert "--function=decode" in capsys.readouterr().out
    safetensors.torch.save_file({"x": (x := activations(3, WIDTH))}, tmp_path / "x.safetensors")
    run = ["run", str(saved), "--input", str(tmp_path / "x.safetensors"), "-o", str(tmp_path / "y.safetensors")]
    assert main([*run, "--function", "decode"]) == 0
    results = safetensors.torch.load_file(tmp_path / "y.safetensors")
    torch.testing.assert_close((results["output_0"], results["output_1"]), Memory().decode(x))
    for choice, name in ([], "main"), (["--function", "Decode"], "Decode"):
        assert main([*run, *choice]) == 2
        assert f"no function '{name}'; name one of encode, decode, clear" in capsys.readouterr().err


def test_a_model_without_a_main_function_names_those_that_it_has(saved):
    model = scaledmm.load(saved)
    assert "encode, decode, clear" in repr(model)
    for call in model, lambda: model.functions["main"]:
        with pytest.raises(scaledmm.InputError, match="no function 'main'; name one of encode, decode, clear"):
            call()


class Layer(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight, self.count = torch.nn.Buffer(weight), torch.nn.Buffer(torch.zeros(()))

    def forward(self, x):
        return x @ self.weight.t() + self.count.add_(1)

    def doubled(self, x):
        return x @ (self.weight * 2).t()

    def tripled(self, x):
        return x @ (self.weight * 3).t()


def test_different_tensors_of_one_name_stay_apart():
    first, second, x = Layer(torch.randn(4, 4)), Layer(torch.randn(4, 4)), torch.randn(2, 4)
    eager = {"main": first.forward, "other": second.forward, "doubled": first.doubled, "tripled": first.tripled}
    model = scaledmm.compile({name: exported(method, x) for name, method in eager.items()})
    for name in "main", "other", "main", "doubled", "tripled", "other":
        torch.testing.assert_close(model.functions[name](x), eager[name](x))
    torch.testing.assert_close(model(x), first(x))


class Doubling(torch.nn.Module):
    """Without `doubled`, the buffer `weight` would be a constant, to fold and repack."""

    def __init__(self):
        super().__init__()
        self.linear = quantise(torch.nn.Linear(128, 128, bias=False).bfloat16(), "mxfp4")
        self.weight = torch.nn.Buffer(torch.randn(16, 128).to(torch.float8_e4m3fn), persistent=False)

    def forward(self, x):
        return torch.nn.functional.linear(self.linear(x).float(), self.weight.float() * torch.ones(16, 1))

    def doubled(self, x):
        self.weight = (self.weight.float() * 2).to(self.weight.dtype)
        return self.linear(x)


def test_a_quantised_buffer_that_another_function_assigns_is_no_constant():
    module, x = Doubling(), activations(4, 128)
    eager = {"main": module.forward, "double": module.doubled}
    model = scaledmm.compile({name: exported(method, x) for name, method in eager.items()})
    assert sum(weight.nbytes > 4096 for weight in model._executable.folder.weights.tensors.values()) == 1
    for name in "main", "double", "main":
        with scaledmm.emulate():
            assert error(model.functions[name](x).float(), eager[name](x).float()) < 1e-2


def test_a_view_of_what_another_function_changes_is_refused():
    first, second, x = Layer(torch.ones(1, 1)), Layer(torch.ones(1, 1)), torch.ones(2, 1)
    second.weight = first.count.view(1, 1)
    programs = {"first": torch.export.export(first, (x,)), "second": torch.export.export(second, (x,))}
    with pytest.raises(scaledmm.UnsupportedProgramError, match=r"changes 'count', which shares memory with .*'weight'"):
        scaledmm.compile(programs)


def test_bad_functions_are_refused():
    program = torch.export.export(torch.nn.ReLU(), (torch.ones(2),))
    faults = {
        "dict of programs is empty": [{}],
        "'two words' cannot name a function": [{"two words": program}],
        "0 cannot name a function": [{0: program}],
        "'scaledmm_matmul_0' cannot name": [{"scaledmm_matmul_0": program}],
        "'encode' is a ReLU; export it": [{"encode": torch.nn.ReLU()}],
        "apply only to a module": [{"encode": program}, (torch.ones(2),)],
    }
    for message, arguments in faults.items():
        with pytest.raises(scaledmm.InputError, match=message):
            scaledmm.compile(*arguments)


def test_each_public_function_of_a_file_is_compiled(tmp_path):
    (tmp_path / "m.mlir").write_text("""
        !t = !torch.vtensor<[2],f32>
        func.func @negated(%x: !t) -> !t {
          %0 = torch.aten.neg %x : !t -> !t
          return %0 : !t
        }
        func.func @product(%x: !t, %y: !t) -> !t {
          %0 = torch.aten.mul.Tensor %x, %y : !t, !t -> !t
          return %0 : !t
        }
        func.func @square(%x: !t) -> !t {
          %0 = func.call @product(%x, %x) : (!t, !t) -> !t
          return %0 : !t
        }
    """)
    functions = scaledmm.compile(tmp_path / "m.mlir").functions
    results = {name: function(torch.tensor([2.0, -3.0])).tolist() for name, function in functions.items()}
    assert results == {"negated": [-2, 3], "square": [4, 9]}


def traced(module):
    tokens = Dim("tokens", min=1)
    sizes = {1: tokens}, {0: tokens}, {0: tokens}
    return export.trace(export.export(module, cached_ops.inputs_of({0: (0, 5)}), None, sizes), functional=True)


def test_functions_share_a_kv_cache_and_keep_their_own():
    torch.manual_seed(0)
    shared, own = (cached_ops.Attention(4, 2, (16, 16)) for _ in range(2))
    eager = {"main": cached_ops.Together([own, shared]), "decode": cached_ops.Together([shared])}
    options = dataclasses.replace(OPTIONS, decode_entry=True)
    executable = pipeline.compile_executable({name: traced(module) for name, module in eager.items()}, options, 2)
    assert [spec.name for spec in executable.folder.manifest.state] == ["0.keys", "0.values", "1.keys", "1.values"]
    steps = [("main", (0, 7)), ("decode", (7, 8)), ("decode", (8, 11)), ("main", (7, 8)), ("decode", (8, 9))]
    for name, span in steps:
        inputs = cached_ops.inputs_of({1: span})
        results = executable.run(inputs, checked=True, function=name)
        assert max(map(error, results, eager[name](*inputs))) < 1e-5, (name, span)
    with pytest.raises(scaledmm.InputError, match="whose earlier tokens the cache holds"):  # its own ends at 8
        executable.run(cached_ops.inputs_of({1: (9, 10)}), function="main")


class Peeking(torch.nn.Module):
    def __init__(self, keys):
        super().__init__()
        self.keys = torch.nn.Buffer(keys)

    def forward(self, x, positions, sequences):
        return self.keys.sum()


def test_a_cache_is_left_to_operators_that_lay_it_out_alike():
    first, second = cached_ops.Attention(4, 2, (16, 16)), cached_ops.Attention(2, 2, (16, 16))
    second.keys, second.values = first.keys, first.values
    others = {"only its operator may read": Peeking(first.keys), "cache '0.keys' differ": cached_ops.Together([second])}
    for message, other in others.items():
        traces = {"first": traced(cached_ops.Together([first])), "second": traced(other)}
        with pytest.raises(scaledmm.UnsupportedProgramError, match=message):
            pipeline.compile_executable(traces, OPTIONS, 1)
