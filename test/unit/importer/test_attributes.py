"""State outside a module's buffers is refused by name, unless no later call depends on it. The module never changes."""

import collections
import importlib.util
import itertools
import logging
import random
import re
import types

import numpy as np
import pytest
import torch
from torch import nn

import scaledmm
from scaledmm import api
from scaledmm.importer.exporting import snapshots

CALLS = 0
X = torch.tensor([1.0, 2, 3])


class Slots:
    __slots__ = ("count",)


class Holds(nn.Module):
    shared = 0

    def __init__(self, function):
        super().__init__()
        self.function, self.inner, self.log = function, nn.Identity(), logging.getLogger(__name__)
        self.step = self.inner.step = 0
        self.first, self.nothing, self.history, self.seen = True, None, [], collections.defaultdict(int)
        self.total, self.parts, self.array = torch.zeros(3), [torch.zeros(3)], np.zeros(3, np.float32)
        self.settings, self.slots = types.SimpleNamespace(gain=1.0), Slots()
        self.inner.buffer = nn.Buffer(torch.ones(3))
        self.slots.count, self.names = 0, {0}
        self.buffer, self.weight = nn.Buffer(torch.zeros(3)), nn.Parameter(torch.zeros(3), requires_grad=False)

    def forward(self, x):
        return self.function(self, x)

    def outline(self):
        return repr((vars(self), vars(self.inner), self.slots.count, Holds.shared, CALLS)), id(self.history)


def running(statement, result="x + 1"):
    """A module whose forward runs `statement` and returns `result`."""
    exec(f"def _function(self, x):\n    global CALLS\n    {statement}\n    return {result}", globals())
    return Holds(globals().pop("_function"))


def export(module, x=X):
    before = module.outline()
    try:
        return api.as_source(module, (x,), None, ({0: torch.export.Dim.AUTO},))
    finally:
        assert module.outline() == before


CARRIED = [
    ("self.step", "self.step += 1", "x * self.step"),
    ("self.inner.step", "self.inner.step += 1", "x * (self.inner.step > 100)"),
    ("self.first", "gain, self.first = 2 if self.first else 1, False", "x * gain"),
    ("self.first", "self.first or self.buffer.add_(1); self.first = False", "x + self.buffer"),
    ("self.total", "self.total = self.total + 1", "x * self.total"),
    ("self.total", "self.total.add_(1)", "x * self.total"),
    ("self.total", "self.total = torch.maximum(self.total, x)", "x - self.total"),
    ("self.parts[0]", "self.parts[0][1:] += x[1:]", "x * self.parts[0]"),
    ("self.history[0]", "self.history.append(x)", "sum(self.history)"),
    ("self.names", "self.names.add(len(self.names))", "x * len(self.names)"),
    ("self.seen['x']", "self.seen['x'] += 1", "x * self.seen['x']"),
    ("self.previous", "y, self.previous = x - getattr(self, 'previous', x), x", "y"),
    ("self.nothing", "self.nothing = x.mean() if self.nothing is None else self.nothing", "x - self.nothing"),
    ("self.step", "self.step = self.step or x.shape[0]", "x / self.step"),
    ("self.settings.gain", "self.settings.gain *= 2", "x * self.settings.gain"),
    ("self.slots.count", "self.slots.count += 1", "x * self.slots.count"),
    ("self.array", "self.array += 1", "x * float(self.array[0])"),
    ("self.buffer", "self.buffer.data = self.buffer + x", "x * self.buffer"),
    ("self.inner.buffer", "self.inner.buffer = self.inner.buffer + x", "x * self.inner.buffer"),
    ("self.inner.buffer", "self.inner.buffer = self.inner.buffer.mul_(2) + x", "x * self.inner.buffer"),
    ("self.weight", "self.weight = nn.Parameter(self.weight + 1, requires_grad=False)", "x * self.weight"),
    ("Holds.shared", "Holds.shared += 1", "x * Holds.shared"),
    ("CALLS", "CALLS += 1", "x * CALLS"),
    ("random numbers", "pass", "x * random.random()"),
]


@pytest.mark.parametrize(("name", "statement", "result"), CARRIED, ids=[case[1] for case in CARRIED])
def test_state_that_export_would_freeze_is_refused_by_name(name, statement, result):
    with pytest.raises(scaledmm.UnsupportedProgramError, match=rf"changes .*{re.escape(name)}.*register_buffer"):
        export(running(statement, result))


@pytest.mark.parametrize("statement", ["counters.tick()", "counters.steps += 1"])
def test_state_in_another_file_of_the_users_is_refused(statement, tmp_path, monkeypatch):
    (tmp_path / "counters.py").write_text("steps = 0\ndef tick():\n    global steps\n    steps += 1")
    spec = importlib.util.spec_from_file_location("counters", tmp_path / "counters.py")
    spec.loader.exec_module(counters := importlib.util.module_from_spec(spec))
    monkeypatch.setitem(globals(), "counters", counters)
    with pytest.raises(scaledmm.UnsupportedProgramError, match=r"changes .*steps"):
        export(running(statement, "x * counters.steps"))
    assert counters.steps == 0


def test_a_global_that_only_has_an_attributes_name_is_left_alone(monkeypatch):
    """Another thread may write to it meanwhile."""
    monkeypatch.setitem(globals(), "log", lines := [])
    module = running("pass", "x.log()")
    with snapshots.kept(module):
        lines.append("served")
    assert lines == ["served"]


def test_an_iterator_is_refused_only_if_the_results_follow_it():
    used, unused = running("pass", "x * next(self.inner.steps)"), running("pass")
    used.inner.steps, unused.inner.steps = itertools.cycle([1, 2]), itertools.cycle([1, random.random()])
    with pytest.raises(scaledmm.UnsupportedProgramError, match=r"self\.inner\.steps"):
        export(used)
    export(unused)


HARMLESS = [
    ("self.nothing = torch.arange(9.0) if self.nothing is None else self.nothing", "x * self.nothing[: x.shape[0]]"),
    ("self.seen.setdefault(x.dtype, torch.full((), 3.0))", "x * self.seen[x.dtype]"),
    ("self.last = x * 2; self.log.info('called')", "self.last + 1"),
    ("self.first = False; self.buffer = self.buffer + x", "x * self.buffer"),
    ("self.first = self.first and not self.inner.register_forward_hook(lambda *_: None)", "self.inner(x) + 1"),
    ("self.inner.buffer += x", "x * self.inner.buffer"),
    ("self.inner.buffer = x * 2", "x * self.inner.buffer"),
    ("self.first = False; self.weight.add_(x)", "x * self.weight"),
]


@pytest.mark.parametrize(("statement", "result"), HARMLESS)
def test_a_change_that_no_later_call_depends_on_is_let_through(statement, result):
    program, eager = export(running(statement, result)).module(), running(statement, result)
    for x in X, X.flip(0) * 2:
        assert torch.equal(program(x), eager(x))


def test_checking_other_sizes_leaves_the_module_as_it_was_and_finds_state_there():
    module = running("self.nothing = x + 1; self.step += bool(x.shape[0] < 2)", "self.nothing * (1 + self.step // 50)")
    before = module.outline()
    model = scaledmm.compile(module, (X,), dynamic_shapes=({0: torch.export.Dim("rows")},), threads=1)
    assert module.outline() == before
    assert model(X[:2]).tolist() == [2, 3]
    with pytest.raises(scaledmm.InputError, match="another branch"):
        model(X[:1])


def test_saving_with_the_module_refuses_its_state_too(tmp_path):
    module = running("self.step += 1", "x * self.step")
    with pytest.raises(scaledmm.UnsupportedProgramError, match=r"self\.step"):
        scaledmm.save_program(torch.export.export(module, (X,)), tmp_path / "m.pt2", module=module)
