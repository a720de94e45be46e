"""At sizes that export never saw, a module's signature takes those where the trace is right, and no others."""

import pytest
import torch
import torch.nn.functional as F
from support import torchao_models
from torch.export import Dim

import scaledmm
from scaledmm import targets
from scaledmm.core.options import Options
from scaledmm.driver import pipeline
from scaledmm.importer import branches
from scaledmm.importer.branches import results
from scaledmm.importer.exporting import export

OPTIONS = Options(targets.resolve("cpu"))
ROWS = {0: Dim.DYNAMIC}


class Calls(torch.nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def examined(module, inputs, *dynamic):
    return pipeline.trace(export.export(module, inputs, None, (dynamic,)), OPTIONS, module).signature


def verdict(signature, *shapes):
    try:
        return "right" if signature.is_traced(signature.bind(shapes)) else "unknown"
    except scaledmm.InputError as error:
        return "branch" if "another branch" in str(error) else "refused"


def _needs_two(_, x):
    assert x.shape[0] > 1
    return x + 1


AT_ONE = {
    "another result": (lambda _, x: x.cumsum(0) if x.shape[0] > 1 else x * 100, "branch"),
    "hidden by ones in the example": (lambda _, x: x * x if x.shape[0] > 1 else x + 0, "branch"),
    "another constant": (lambda _, x: x * torch.tensor([2.0 if x.shape[0] > 1 else 3.0]), "branch"),
    "another number in the result": (lambda _, x: (x + 1, 1 if x.shape[0] > 1 else 2), "branch"),
    "squeeze": (lambda _, x: x.squeeze() + 1, "branch"),
    "a slice that is cut short": (lambda _, x: x[:2] + 1, "branch"),
    "an assertion": (_needs_two, "branch"),
    "a short cut": (lambda _, x: x.cumsum(0) if x.shape[0] > 1 else x + 0, "right"),
    "a squeeze that does not show": (lambda _, x: x.squeeze().sum(), "right"),
}


@pytest.mark.parametrize("case", AT_ONE)
def test_a_size_of_one_is_refused_only_where_the_results_differ(case):
    function, expected = AT_ONE[case]
    signature = examined(Calls(function), (torch.ones(5, 4),), ROWS)
    assert [verdict(signature, (rows, 4)) for rows in (1, 2, 900)] == [expected, "right", "right"]


def test_an_empty_input_is_checked_if_the_result_is_not_empty():
    for function, expected in [(lambda x: x.sum(0), "right"), (lambda x: x.mean(0), "branch")]:
        module = Calls(lambda _, x, function=function: function(x) if x.shape[0] else torch.zeros(4))
        assert verdict(examined(module, (torch.ones(5, 4),), ROWS), (0, 4)) == expected


def test_only_the_combination_of_sizes_that_differs_is_refused():
    def attend(_, queries, keys):
        return F.scaled_dot_product_attention(queries, keys, keys, is_causal=bool(queries.shape[1] > 1))

    signature = examined(Calls(attend), (torch.ones(1, 3, 4), torch.ones(1, 5, 4)), {1: Dim.DYNAMIC}, {1: Dim.DYNAMIC})
    found = {(q, k): verdict(signature, (1, q, 4), (1, k, 4)) for q in (1, 7) for k in (1, 9)}
    assert found == {(1, 1): "right", (1, 9): "branch", (7, 1): "right", (7, 9): "right"}


def test_a_branch_that_only_changes_the_state_is_found_and_the_module_keeps_its_own():
    def count(module, x):
        module.total.mul_(2 if x.shape[0] > 1 else 3)
        return x + 1

    module = Calls(count, total=torch.nn.Buffer(torch.ones(1)))
    assert verdict(examined(module, (torch.ones(5, 4),), ROWS), (1, 4)) == "branch"
    assert module.total.item() == 1


@pytest.fixture(scope="module")
def linear():
    return torchao_models.quantised_mlp("mxfp8", 32)[0]


def test_a_branch_past_torchaos_128_rows_is_found_with_its_bounds(linear):
    def double(module, x):
        y = module.linear(x)
        return y * 2 if 256 < y.shape[0] <= 300 else y

    signature = examined(Calls(double, linear=linear), (torchao_models.activations(8, 32),), ROWS)
    assert [rows for rows in range(1, 2000) if verdict(signature, (rows, 32)) != "right"] == list(range(257, 301))


def test_a_slice_before_a_linear_keeps_no_limit_and_one_graph_needs_no_eager_run(linear, monkeypatch):
    monkeypatch.setattr(results, "agree", lambda *_: pytest.fail("the graphs differ"))
    module = Calls(lambda module, x: module.linear(x[3:].contiguous()), linear=linear)
    signature = examined(module, (torchao_models.activations(11, 32),), ROWS)
    assert {verdict(signature, (rows, 32)) for rows in (5, 131, 132, 5000)} == {"right"}


def test_sizes_that_the_exports_do_not_reach_stay_unchecked(monkeypatch):
    monkeypatch.setattr(branches, "_MAX_EXPORTS", 1)
    module = Calls(lambda _, x, y: (x + 1 if x.shape[0] > 1 else 1 + x, y + 1 if y.shape[0] > 1 else 1 + y))
    signature = examined(module, (torch.ones(3), torch.ones(5)), ROWS, ROWS)
    assert [verdict(signature, (x,), (y,)) for x, y in ((1, 7), (7, 1), (1, 1))] == ["right", "unknown", "unknown"]


def test_a_result_that_is_empty_only_in_the_trace_is_refused():
    module = Calls(lambda _, x: x + 1 if x.shape[0] else torch.zeros(1, 4))
    assert verdict(examined(module, (torch.ones(5, 4),), ROWS), (0, 4)) == "branch"


ALONE = {  # the verdicts at 0 and 1 rows: eager adapts some ops, and fails on others
    "a branch that export dropped": (AT_ONE["another result"][0], ["right", "right"]),
    "a squeeze that does not show": (AT_ONE["a squeeze that does not show"][0], ["right", "right"]),
    "a slice that is cut short": (AT_ONE["a slice that is cut short"][0], ["branch", "branch"]),
    "a squeeze": (lambda _, x: x.squeeze(0), ["right", "branch"]),
    "the last row": (lambda _, x: x[-1], ["branch", "right"]),
}


@pytest.mark.parametrize("case", ALONE)
def test_a_program_alone_takes_a_small_size_where_it_gives_what_eager_does(case):
    function, expected = ALONE[case]
    program = export.export(Calls(function), (torch.ones(5, 4),), None, ((ROWS,),))
    signature = pipeline.trace(program, OPTIONS).signature
    assert [verdict(signature, (rows, 4)) for rows in (0, 1, 2, 900)] == [*expected, "right", "right"]


def test_a_saved_program_keeps_the_verdicts_of_its_module(linear, tmp_path):
    def double(module, x):
        y = module.linear(x)
        return y * 2 if y.shape[0] > 300 else y

    def verdicts(source):
        signature = pipeline.trace(source, OPTIONS).signature
        return [verdict(signature, (rows, 32)) for rows in (1, 128, 129, 300, 301)]

    module, path = Calls(double, linear=linear), tmp_path / "m.pt2"
    program = export.export(module, (torchao_models.activations(8, 32),), None, ((ROWS,),))
    scaledmm.save_program(program, path, module=module)
    scaledmm.save_program(scaledmm.load_program(path), path)
    assert verdicts(path) == ["right", "right", "right", "right", "branch"]
    assert verdicts(program) == ["right", "right", "unknown", "unknown", "unknown"]


def test_another_module_than_the_exported_one_is_refused(tmp_path):
    program = torch.export.export(torch.nn.ReLU(), (torch.ones(3),))
    with pytest.raises(scaledmm.InputError, match="pass the module that was exported"):
        scaledmm.save_program(program, tmp_path / "m.pt2", module=torch.nn.Identity())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "last",
    [
        lambda x: x * 2 if x.shape[0] >= 2 else x * 3,
        lambda x: x + 1 if x.shape[0] == 1 else x + 2,
        lambda x: x * x.squeeze().dim(),
    ],
)
def test_many_dynamic_sizes_are_checked_together(last, monkeypatch):
    monkeypatch.setattr(branches, "_MAX_EXPORTS", 2)
    module = Calls(lambda _, *inputs: (*(x.cumsum(0) for x in inputs[:-1]), last(inputs[-1])))
    signature = examined(module, tuple(torch.ones(rows, 4) for rows in range(2, 7)), *[ROWS] * 5)
    found = [verdict(signature, (1, 4), (9, 4), (1, 4), (1, 4), (rows, 4)) for rows in (1, 2)]
    assert found[0] != "right" and found[1] == "right"


def test_a_branch_at_no_rows_is_found_among_many_dynamic_sizes(monkeypatch):
    monkeypatch.setattr(branches, "_MAX_EXPORTS", 2)
    module = Calls(lambda _, x, y: (x.sum() if x.shape[0] else torch.ones(()), y + 1))
    signature = examined(module, (torch.ones(3), torch.ones(4)), ROWS, ROWS)
    assert [verdict(signature, (rows,), (1,)) == "right" for rows in (0, 1)] == [False, True]
