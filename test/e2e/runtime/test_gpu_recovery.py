"""No call ends a GPU for the calls after it, and memory stays bounded."""

import functools

import pytest
import torch
from support.gpu.builds import build
from support.gpu.simulation import Machine
from torch.export import Dim

from scaledmm.driver.driver_limits import keep_within_limits

vendors = pytest.mark.parametrize("target", ["cuda:sm_80", "rocm:gfx942"])
WIDTH = 32
PROLOGUE = f"""
        import numpy as np
        model, other = scaledmm.load(value), np.ones(4, "f4")

        def call(rows, first=0):
            found, plus_one, total = model(np.arange(first, first + rows) % 9, other)
            expected = np.repeat((np.arange(rows) % 9 + 1.0)[:, None], {WIDTH}, 1)
            return np.array_equal(found, expected) and (plus_one == 2).all() and (total == expected.sum(0)).all()
"""


class Lookup(torch.nn.Module):
    """It checks its indices, and has results that are not empty for 0 rows."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(9.0)[:, None].repeat(1, WIDTH))

    def forward(self, indices, other):
        found = torch.nn.functional.embedding(indices, self.table) + 1
        return found, other + 1, found.sum(0)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    shapes = {0: Dim("rows", min=0)}, None
    program = torch.export.export(Lookup(), (torch.arange(3), torch.ones(4)), dynamic_shapes=shapes)
    return functools.cache(lambda target: build(tmp_path_factory.mktemp("lookup"), program, target).folder)


@vendors
def test_the_next_call_works_after_no_rows_a_refusal_and_too_little_memory(saved, target):
    script = """
        def refusal(function, *arguments):
            try:
                function(*arguments)
            except scaledmm.Error as error:
                return f"{type(error).__name__}: {error}"

        right, refusals = [call(3), call(0), call(3)], [refusal(model, np.array([9]), other)]
        right.append(call(3))
        with leaving_free(50_000):
            refusals.append(refusal(call, 1000))
        right.append(call(5))
        with leaving_free(-100_000):
            refusals += refusal(call, 7), refusal(scaledmm.load, value)
        result = [*right, call(7)], refusals
    """
    right, (index, *memory) = Machine(target).python(PROLOGUE + script, saved(target))
    assert right == [True] * 6 and index.startswith("InputError")
    assert all(each.startswith("DeviceError: the device has too little free memory") for each in memory), memory


@vendors
def test_memory_stays_bounded_under_ever_new_sizes(saved, target):
    script = """
        call(1)
        before, result = allocated().value, []
        for rows in range(10, 16):
            assert call(rows)
            result.append(allocated().value - before)
    """
    held = Machine(target).python(PROLOGUE + script, saved(target))
    assert min(held[-2:]) < 3 * 16 * WIDTH * 4  # the driver frees on a thread of its own, and so at times late


def test_a_grid_that_cuda_would_refuse_is_refused_before_it_is_queued():
    launch = "    hal.command_buffer.dispatch<%cmd> target(%x)[%f] workgroups([%c1, %c{}, %c1]) bindings([\n"
    fitting, too_tall = (f"  util.func public @main() {{\n{launch.format(y)}  }}\n" for y in (65535, 65536))
    assert keep_within_limits(fitting, "cuda") == fitting
    assert "too large for one launch" in keep_within_limits(too_tall, "cuda")
