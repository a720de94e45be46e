"""`torch.cond` and `while_loop`: compiled, written as TOSA for Arm's reference model, and read back."""

import json

import pytest
import torch
from support import torchao_models, tosa_tools

import scaledmm
from scaledmm.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:the program holds no quantised matmul")


class Nested(torch.nn.Module):
    """Its loop holds a branch, writes to a tensor from outside, and may not run at all."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Buffer(torch.randn(6, 6) / 3)
        self.total = torch.nn.Buffer(torch.zeros(6))

    def forward(self, x, times, place):
        marked = x.index_copy(0, place[:1] * 0, x[-1:] * 2)

        def step(count, y):
            y = torch.cond(count == 1, lambda y: (y @ self.weight).tanh(), lambda y: y + x, (y,))
            return count + 1, y + marked.index_copy(0, count[None], y[:1])

        count, y = torch.while_loop(lambda count, y: count < times, step, (torch.zeros_like(times), x + 1))
        row, best = torch.cond(place[0] < 4, lambda: (y[place][0], y.argmax()), lambda: (-y[0], count * 7))
        self.total += row
        return y, self.total + 0, best


# The last index is out of range, in the branch that is not taken.
CALLS = [(torch.tensor(times), torch.tensor([place])) for times, place in [(3, 1), (0, 3), (2, 99)]]


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    torch.manual_seed(0)
    module, x, path = Nested(), torch.randn(4, 6), tmp_path_factory.mktemp("flow") / "nested.pt2"
    scaledmm.save_program(torch.export.export(module, (x, *CALLS[0])), path)
    assert main(["compile", str(path), "--emit", "tosa", "-o", str(path.with_suffix(".mlir"))]) == 0
    module.total.zero_()
    with torch.compiler.set_stance("force_eager"):
        return path, [((x, *call), module(x, *call)) for call in CALLS]


@pytest.mark.parametrize("suffix", [".pt2", ".mlir"])
def test_compiled_it_equals_eager(nested, suffix):
    model = scaledmm.compile(nested[0].with_suffix(suffix), threads=1)
    for inputs, wanted in nested[1]:
        torch.testing.assert_close(tuple(model(*inputs)), wanted)


def test_in_arm_s_model_it_equals_eager(nested, tmp_path):
    text = nested[0].with_suffix(".mlir").read_text()
    tosa_tools.validate(text)
    assert text.count('"tosa.cond_if"') == 2 and text.count('"tosa.while_loop"') == 1
    for inputs, wanted in nested[1]:
        found = tosa_tools.run_reference_model(text, [x.numpy() for x in inputs], 3, tmp_path)
        for raw, eager in zip(found, wanted, strict=True):
            torch.testing.assert_close(torch.from_numpy(raw).view(eager.dtype).reshape(eager.shape), eager)


class Either(torch.nn.Module):
    """Both branches quantise the same input, and so does what follows them."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(3))

    def forward(self, x, flag):
        x = x * 2
        return torch.cond(flag, lambda x: self.layers[0](x), lambda x: -self.layers[1](x), (x,)), self.layers[2](x)


@pytest.fixture(scope="module")
def either(tmp_path_factory):
    torch.manual_seed(0)
    module, x = scaledmm.quantize(Either(), "mxfp8"), torch.randn(8, 64)
    path = tmp_path_factory.mktemp("flow") / "either.pt2"
    scaledmm.save_program(torch.export.export(module, (x, torch.tensor(True))), path)
    return module, x, path


def test_a_linear_in_a_branch_keeps_its_tuned_kernel(either, capsys):
    module, x, path = either
    emitted = path.with_suffix(".mlir")
    assert main(["compile", str(path), "--emit", "tosa", "-o", str(emitted)]) == 0
    for source in path, emitted:
        capsys.readouterr()
        assert main(["inspect", str(source), "--json"]) == 0
        kernels = [call["kernel"] for call in json.loads(capsys.readouterr().out)["calls"]]
        assert len(kernels) == 3 and all("fused quantiser" in kernel for kernel in kernels)
    model = scaledmm.compile(emitted, threads=1)
    with scaledmm.emulate():
        first, second, third = (layer(x * 2) for layer in module.layers)
    torch.testing.assert_close(tuple(model(x, torch.tensor(True))), (first, third))
    torch.testing.assert_close(tuple(model(x, torch.tensor(False))), (-second, third))


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [(), ("--tosa",)])
def test_verify_compares_a_branch_as_a_whole(either, options):
    assert main(["verify", str(either[2]), *options]) == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx950"])
def test_branches_and_loops_compile_for_gpus(either, nested, target, tmp_path):
    for source in either[2], nested[0]:
        assert main(["compile", str(source), "--target", target, "-o", str(tmp_path / "model")]) == 0


class Carrying(torch.nn.Module):
    """What a loop carries starts as an input, a weight or state, is swapped, is written to, or is never read."""

    def __init__(self):
        super().__init__()
        self.weight, self.rows = (torch.nn.Buffer(torch.randn(4, 3)) for _ in range(2))

    def forward(self, x, times):
        def step(i, a, b, rows, table, unread):
            rows = rows.index_copy(0, i[None], rows[:1] + a.sum(0, keepdim=True))
            return i + 1, b.clone(), a + b, rows, table.index_copy(0, i[None], rows[3:] + table[:1]), a * 3

        first = torch.zeros_like(times), x, x.flip(0), self.rows, self.weight, x * 2
        _, a, _, rows, table, _ = torch.while_loop(lambda i, *_: i < times, step, first)
        before = self.rows + 1
        self.rows.copy_(rows)
        return a, before, table + self.weight, x + 0


def test_a_loop_changes_nothing_that_it_starts_from():
    module, sizes = Carrying(), ({0: torch.export.Dim("n")}, None)
    model = scaledmm.compile(torch.export.export(module, (torch.ones(5, 3), torch.tensor(1)), dynamic_shapes=sizes))
    for rows, times in (2, 3), (7, 0), (4, 4), (2, 1):
        x, count = torch.randn(rows, 3), torch.tensor(times)
        with torch.compiler.set_stance("force_eager"):
            wanted = module(x, count)
        torch.testing.assert_close(tuple(model(x, count)), wanted)


class BySize(torch.nn.Module):
    def forward(self, x):
        y = torch.cond(x.shape[0] > 3, lambda x: x.flatten().flip(0), lambda x: x.flatten() * 2, (x,))
        return y.reshape(-1, 2) + x


def test_a_condition_on_a_dynamic_size(tmp_path, capsys):
    program = torch.export.export(BySize(), (torch.ones(5, 2),), dynamic_shapes=({0: torch.export.Dim("n")},))
    model = scaledmm.compile(program, threads=1)
    for x in torch.randn(2, 2), torch.randn(6, 2):
        torch.testing.assert_close(model(x), x.flip(0, 1) + x if len(x) > 3 else 3 * x)
    scaledmm.save_program(program, tmp_path / "m.pt2")
    assert main(["compile", str(tmp_path / "m.pt2"), "--emit", "tosa", "-o", str(tmp_path / "m.mlir")]) == 3
    assert "condition is a Python value" in capsys.readouterr().err


def test_a_loop_that_carries_a_number_is_refused():
    class Counting(torch.nn.Module):
        def forward(self, x):
            return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * 2), (0, x))[1]

    with pytest.raises(scaledmm.UnsupportedProgramError, match="make it a tensor"):
        scaledmm.compile(Counting(), (torch.ones(2),))


def test_torchao_s_layers_in_a_branch_are_refused_with_the_cure():
    module, x = Either().bfloat16(), torchao_models.activations(8, 64)
    torchao_models.quantise(module, "mxfp8", x)
    with pytest.raises(scaledmm.UnsupportedProgramError, match="a loop holds a tensor subclass"):
        scaledmm.compile(module, (x, torch.tensor(True)))
