"""Sorts and searches, on both sides of each length at which their method changes."""

import math
import subprocess
import sys

import pytest
import torch
from support.bits import Functions, assert_same_bits
from support.gpu import simulation
from torch.export import Dim

import scaledmm

SPECIAL = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, -1e-40, 1.0, 1.0])


def floats(*shape):
    """With many ties, and every special value."""
    generator = torch.Generator().manual_seed(sum(shape))
    x, kind = torch.randn(shape, generator=generator), torch.randint(40, shape, generator=generator)
    return torch.where(kind < 10, SPECIAL[kind % 10], torch.where(kind < 20, (x * 3).round(), x * 100))


def integers(*shape):
    return floats(*shape).nan_to_num().double().view(torch.int64)


def assert_same(got, expected):
    for name, results in expected.items():
        for own, theirs in zip(*(x if isinstance(x, tuple) else [x] for x in (got[name], results)), strict=True):
            assert_same_bits(own, theirs)


def test_sorts_of_every_type_along_dynamic_axes():
    model = Functions(
        {
            "float32": lambda x, n: x.sort(stable=True),
            "descending, across rows": lambda x, n: x.sort(dim=0, descending=True, stable=True),
            "int64": lambda x, n: n.argsort(descending=True, stable=True),
            "float64": lambda x, n: n.view(torch.float64).argsort(stable=True),
            "bfloat16": lambda x, n: x.bfloat16().argsort(stable=True),
            "uint8": lambda x, n: (n >> 45).to(torch.uint8).argsort(stable=True),
            "bool": lambda x, n: (x > 0).sort(stable=True),
            "an axis of one": lambda x, n: x[:, :1].sort(1),
        }
    )
    axes = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    program = torch.export.export(model, (floats(5, 7), integers(5, 7)), dynamic_shapes=((axes, axes),))
    compiled = scaledmm.compile(program, threads=2)
    for shape in (2, 2), (96, 97), (17, 33), (131, 300), (3, 70_000):
        assert_same(compiled(floats(*shape), integers(*shape)), model(floats(*shape), integers(*shape)))


def test_a_million_values_are_sorted_and_searched():
    """Comparing all pairs would not end within the tests' time."""
    model = Functions(
        {
            "topk": lambda x: x.topk(50),
            "kthvalue": lambda x: x.kthvalue(1234),
            "median": lambda x: x.median(),
            "searchsorted": lambda x: torch.searchsorted(x.sort()[0], x + 0.5),
            "isin": lambda x: torch.isin(x, x[::2] * 3),
        }
    )
    x = torch.randperm(1 << 20, generator=torch.Generator().manual_seed(0)).float()
    assert_same(scaledmm.compile(model, (x,), threads=1)(x), model(x))


SEARCHES = {
    "left": lambda x, y: torch.searchsorted(x.sort()[0], y),
    "right, with a sorter": lambda x, y: torch.searchsorted(x, y, side="right", sorter=x.argsort(), out_int32=True),
    "static": lambda x, y: torch.bucketize(y, torch.tensor([-3, 0, 0, 1, 50]), right=True),
    "a number": lambda x, y: torch.searchsorted(x[0].sort()[0], 1),
    "isin": lambda x, y: torch.isin(y, x),
    "not in": lambda x, y: torch.isin(y, x.clamp(max=9), invert=True),
}


def test_searches_among_nan_and_ties():
    model, axes = Functions(SEARCHES), {1: Dim.DYNAMIC}
    program = torch.export.export(model, (floats(2, 5), floats(2, 7)), dynamic_shapes=((axes, axes),))
    compiled = scaledmm.compile(program, threads=1)
    for length in 2, 3, 64, 1000:
        inputs = floats(2, length), floats(2, 301)
        assert_same(compiled(*inputs), model(*inputs))


@pytest.mark.parametrize("gpu", ["cuda:sm_90", "rocm:gfx950"])
@pytest.mark.always("sm_90")
def test_a_long_sort_and_a_search_on_a_gpu(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("scaledmm.lowering.torch.sorting._SHORT_ON_GPUS", 16)
    model = Functions(
        {
            "sort": lambda x, y: x.argsort(dim=0, descending=True, stable=True),
            "search": lambda x, y: torch.searchsorted(y, x),
        }
    )
    inputs = floats(27, 2), floats(50).sort()[0]
    program = torch.export.export(model, inputs, dynamic_shapes=((None, {0: Dim.DYNAMIC}),))
    scaledmm.compile(program, target=gpu).save(tmp_path / "m")
    (got,) = simulation.run(tmp_path / "m", [inputs], gpu).results
    assert_same({name: torch.from_numpy(x) for name, x in got.items()}, model(*inputs))


@pytest.mark.parametrize("gpu", ["cuda:sm_90", "rocm:gfx950"])
@pytest.mark.always("sm_90")
def test_a_dynamic_axis_on_a_gpu_is_merged_eight_doublings_at_once(gpu, tmp_path):
    model = Functions({"sort": lambda x: x.sort(descending=True, stable=True)})
    program = torch.export.export(model, (floats(2, 5),), dynamic_shapes=(({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},),))
    scaledmm.compile(program, target=gpu).save(tmp_path / "m")
    script = """
        model, result = scaledmm.load(value[0]), []
        for x in value[1]:
            note(f"before{x.shape[1]}")
            result.append(tuple(model(x)["sort"]))
            note(f"after{x.shape[1]}")
    """
    machine, inputs = simulation.Machine(gpu), [floats(2, length) for length in (3, 259)]
    results = machine.python(script, (tmp_path / "m", [x.numpy() for x in inputs]))
    for got, x in zip(results, inputs, strict=True):
        assert_same({"sort": tuple(map(torch.from_numpy, got))}, model(x))
    short, long = (machine.costs(f"before{length}", f"after{length}") for length in (3, 259))
    assert (short.submissions, long.submissions, long.launches - short.launches) == (3, 4, 8)


def test_a_long_sort_and_a_search_on_vulkan(vulkan):
    model = Functions(
        {
            "sort": lambda x, y: x.sort(stable=True),
            "dynamic": lambda x, y: y.flip(0).argsort(stable=True),
            "search": lambda x, y: torch.searchsorted(y, x),
        }
    )
    inputs = floats(2, 5000), floats(50).sort()[0]
    program = torch.export.export(model, inputs, dynamic_shapes=((None, {0: Dim.DYNAMIC}),))
    assert_same(scaledmm.compile(program, target="vulkan")(*inputs), model(*inputs))


class Largest(torch.nn.Module):
    def forward(self, x):
        return x.topk(2)


def test_a_program_returns_topk_as_it_is(tmp_path):
    x = torch.tensor([1.0, 5.0, 3.0])
    scaledmm.save_program(torch.export.export(Largest(), (x,)), tmp_path / "m.pt2")
    model = scaledmm.compile(tmp_path / "m.pt2", threads=1)
    assert type(model(x)) is torch.return_types.topk
    torch.testing.assert_close(model(x), x.topk(2))
    model.save(tmp_path / "m")
    script = """
import sys, numpy, scaledmm
values, indices = result = scaledmm.load("m")(numpy.float32([1, 5, 3]))
assert values is result.values and indices is result.indices and "torch" not in sys.modules
assert (values.tolist(), indices.tolist()) == ([5, 3], [1, 2])
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
