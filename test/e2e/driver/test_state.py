"""A buffer that a program changes keeps its value between calls."""

import pytest
import torch
from support import forks

import scaledmm


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("history", torch.ones(4, 3))
        self.register_buffer("count", torch.zeros(1, dtype=torch.long))
        self.register_buffer("last", torch.zeros(3))

    def forward(self, x):
        self.history.index_copy_(0, self.count % 4, x[None])
        self.count += 1
        self.last.copy_(x)
        return self.history.sum(0), self.history


def test_state_follows_eager_and_a_saved_model_starts_afresh(tmp_path):
    inputs = torch.arange(18.0).reshape(6, 3)
    model = scaledmm.compile(Recorder(), (inputs[0],))
    for run in model, None:
        if run is None:
            model.save(tmp_path / "model")
            run = scaledmm.load(tmp_path / "model")
        eager = Recorder()
        expected = [[result.clone() for result in eager(x)] for x in inputs]
        torch.testing.assert_close([list(run(x)) for x in inputs], expected)


class Overwrites(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for value, name in enumerate(["earlier", "latest", "first_call", "rows", "twin"]):
            self.register_buffer(name, torch.full((2, 3), value + 1.0))
        self.register_buffer("rounded", torch.zeros(2, 3, dtype=torch.bfloat16))

    def forward(self, x):
        before = self.earlier + self.twin, self.first_call * x
        self.earlier.copy_(self.latest)
        self.latest.copy_(x)
        self.twin.copy_(self.latest)
        self.first_call.fill_(0)
        self.rows.copy_(x[0])
        self.rounded.copy_(x)
        return *before, self.rows.sum(0), self.rounded.float() - x


def test_state_that_is_overwritten_starts_from_its_own_value_and_keeps_its_type():
    inputs, eager = torch.arange(18.0).reshape(3, 2, 3) + 1000.5, Overwrites()
    model = scaledmm.compile(Overwrites(), (inputs[0],))
    torch.testing.assert_close([model(x) for x in inputs], [eager(x) for x in inputs])


def test_an_input_that_is_kept_as_state_may_be_reused_once_the_call_returns():
    class Delays(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.last = torch.nn.Buffer(torch.zeros(1 << 22))  # so large that a copy of it outlasts the call

        def forward(self, x):
            before = self.last[-2:] + x[:2]
            self.last.copy_(x)
            return before

    x = torch.zeros(1 << 22)
    model = scaledmm.compile(Delays(), (x,), threads=2)
    for step in range(1, 40):
        assert model(x.fill_(step)).tolist() == [2 * step - 1] * 2
        x[-2:] = -1000


def test_state_that_shares_memory_is_refused():
    module = Recorder()
    module.last = module.history[0]
    with pytest.raises(scaledmm.UnsupportedProgramError, match="shares memory with another"):
        scaledmm.compile(module, (torch.ones(3),))


def test_changing_an_input_is_refused():
    class Changes(torch.nn.Module):
        def forward(self, x):
            return x.add_(1) * 2

    with pytest.raises(scaledmm.UnsupportedProgramError, match="changes its input 'x' in place"):
        scaledmm.compile(Changes(), (torch.ones(2),))


@pytest.mark.parametrize("threads", [1, 2])
def test_a_forked_child_keeps_the_state_or_refuses(threads):
    x, eager = torch.ones(3), Recorder()
    model = scaledmm.compile(Recorder(), (x,), threads=threads)
    first, second = (eager(x * step)[0].tolist() for step in (2, 3))

    def calling(step, expected):
        def call():
            assert model(x * step)[0].tolist() == expected

        return call

    def refused():
        with pytest.raises(scaledmm.DeviceError, match="before this process was forked"):
            model(x)

    assert forks.exit_code_of(calling(2, first)) == 0
    calling(2, first)()
    assert forks.exit_code_of(calling(3, second) if threads == 1 else refused) == 0
    calling(3, second)()
