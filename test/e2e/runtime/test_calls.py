"""Calling a compiled model: what it takes, what it refuses, and who owns the results."""

import collections
import concurrent.futures
import dataclasses
import gc
import multiprocessing

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.export import Dim

import scaledmm

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Result:
    total: torch.Tensor
    note: torch.Tensor | None = None


torch.export.register_dataclass(Result)


class Nested(torch.nn.Module):
    def forward(self, x, parts, gain, *, shift):
        total = (x + parts["pair"].low * parts["pair"].high) * gain + parts["more"][0] + shift
        return {"result": Result(total), "rest": [Pair(x - 1, None), x.shape[0] * 2, "text"]}


class Sharing(torch.nn.Module):
    """Returns all that IREE would rather not copy."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.arange(64.0))

    def forward(self, x, half, codes):
        return x * self.weight, x * self.weight, x, self.weight, self.weight + 1, half + half, codes


def nested_call(rows):
    x = torch.arange(rows * 3.0).reshape(rows, 3)
    return (x, {"pair": Pair(x + 1, x + 2), "more": [x[0] + 5]}, 2), {"shift": torch.tensor(0.5)}


def inputs(rows=4):
    x = torch.arange(rows * 64.0).reshape(rows, 64)
    return x, (x % 100).bfloat16(), (x % 16).to(torch.float8_e4m3fn)


def assert_same(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape) and torch.equal(ours.float(), theirs.float())


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    rows = {0: Dim("rows")}
    shapes = {"x": rows, "parts": {"pair": Pair(rows, rows), "more": [None]}, "gain": None, "shift": None}
    path = tmp_path_factory.mktemp("nested")
    scaledmm.compile(Nested(), *nested_call(4), dynamic_shapes=shapes).save(path)
    return scaledmm.load(path)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("sharing")
    scaledmm.compile(Sharing(), inputs(), dynamic_shapes=({0: Dim("rows")},) * 3).save(path)
    return path


@pytest.fixture(params=[1, 2], ids=["inline", "workers"])
def model(saved, request):
    return scaledmm.load(saved, threads=request.param)


def test_a_loaded_model_has_the_originals_signature(nested):
    (x, parts, gain), kwargs = nested_call(5)
    expected = Nested()(x, parts, gain, **kwargs)
    reordered = dict(reversed(parts.items()))
    for got in nested(x, parts, gain, **kwargs), nested(gain=gain, parts=reordered, x=x, **kwargs):
        assert type(got["result"]) is Result and torch.equal(got["result"].total, expected["result"].total)
        assert type(got["rest"][0]) is Pair and torch.equal(got["rest"][0].low, x - 1)
        assert (got["rest"][0].high, got["rest"][1:]) == (None, [10, "text"])


def test_a_class_that_is_not_imported_comes_back_as_a_dict_with_attributes(nested, monkeypatch):
    args, kwargs = nested_call(2)
    monkeypatch.delitem(globals(), "Result")
    result = nested(*args, **kwargs)["result"]
    assert isinstance(result, dict) and result.total is result["total"] is result[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f, x, parts, shift: f(x, parts, 2), r"takes \(x, parts, gain, \*, shift\), but 'shift' is missing"),
        (lambda f, x, parts, shift: f(x, parts, 2, shift), "4 positional arguments"),
        (lambda f, x, parts, shift: f(x, parts, 2, shift=shift, x=x), "'x' was given twice"),
        (lambda f, x, parts, shift: f(x, parts, 2, shift=shift, self=x), "'self' is unknown"),
        (lambda f, x, parts, shift: f(x, parts, 3, shift=shift), "gain is 3, but export fixed it at 2"),
        (
            lambda f, x, parts, shift: f(x, {**parts, "more": []}, 2, shift=shift),
            r"parts\['more'\] must be a list of 1",
        ),
        (lambda f, x, parts, shift: f(x, {"pair": parts["pair"]}, 2, shift=shift), "exactly the items"),
        (lambda f, x, parts, shift: f(x[:2], parts, 2, shift=shift), r"needs x.shape\[0\] = 2"),
        (lambda f, x, parts, shift: f(x.double(), parts, 2, shift=shift), "'x' is float64, but .* takes float32"),
        (lambda f, x, parts, shift: f(x.int().numpy(), parts, 2, shift=shift), "'x' is int32, but .* takes float32"),
        (lambda f, x, parts, shift: f(x, parts, 2, shift=0.5), "'shift' is a float; pass a torch tensor"),
        (lambda f, x, parts, shift: f(x.to("meta"), parts, 2, shift=shift), "not a dense tensor"),
        (lambda f, x, parts, shift: f(x.to_sparse(), parts, 2, shift=shift), "not a dense tensor"),
        (lambda f, x, parts, shift: torch.vmap(lambda y: f(y, parts, 2, shift=shift))(x[None]), "not a dense tensor"),
    ],
)
def test_a_wrong_call_is_explained(nested, call, message):
    (x, parts, _), kwargs = nested_call(4)
    with pytest.raises(scaledmm.InputError, match=message):
        call(nested, x, parts, kwargs["shift"])


@pytest.mark.parametrize("rows", [0, 1, 300])
def test_any_number_of_rows(model, rows):
    assert_same(model(*inputs(rows)), Sharing()(*inputs(rows)))


@pytest.mark.parametrize(
    "awkward",
    [
        lambda t: t.t().contiguous().t(),
        lambda t: torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape),
        lambda t: t[:1].expand(4, 64),
        lambda t: torch.nn.Parameter(t),
        lambda t: torch._neg_view(t) if t.dtype == torch.float32 else t,
    ],
    ids=["transposed", "unaligned", "expanded", "parameter", "negated"],
)
def test_awkward_tensors_just_work(model, awkward):
    tensors = [awkward(tensor) for tensor in inputs()]
    assert_same(model(*tensors), Sharing()(*tensors))


@pytest.mark.parametrize(
    "awkward",
    [
        lambda a: a,
        lambda a: a[::-1].copy()[::-1],
        lambda a: np.frombuffer(b"x" + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
        lambda a: a.astype(">f4") if a.dtype == np.float32 else a.view(f"u{a.itemsize}"),
    ],
    ids=["plain", "reversed", "read-only and unaligned", "big-endian, or bits"],
)
def test_numpy_in_gives_numpy_out(model, awkward):
    types = np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
    got = model(*(awkward(tensor.float().numpy().astype(t)) for tensor, t in zip(inputs(), types, strict=True)))
    for ours, theirs, dtype in zip(got, Sharing()(*inputs()), [np.float32] * 4 + [*types], strict=True):
        np.testing.assert_array_equal(ours, theirs.float().numpy().astype(dtype), strict=True)


@pytest.mark.parametrize("threads", [1, 2])
def test_results_belong_to_the_caller(saved, threads):
    model, given, expected = scaledmm.load(saved, threads), inputs(), Sharing()(*inputs())
    spoiled, kept = model(*given), [result[1:] for result in model(*given)]
    for index, result in enumerate(spoiled):
        assert_same([result], [expected[index]])
        result.view(torch.uint8).fill_(7)
    assert_same(given, inputs())
    assert_same(model(*given), expected)
    for tensor in given:
        tensor.view(torch.uint8).fill_(9)
    del model, given
    gc.collect()
    scaledmm.load(saved, threads)(*(tensor.flip(0) for tensor in (*inputs()[:2],)), inputs()[2])
    assert_same(kept, [result[1:] for result in expected])


def test_more_results_than_irees_pool_holds_can_be_kept(model):
    given = inputs(8192)
    kept = [model(*given)[0] for _ in range(40)]
    assert len({result.data_ptr() for result in kept}) == 40
    assert torch.equal(kept[0], kept[-1])


def test_several_threads_call_one_model(model):
    def work(rows):
        given = inputs(rows)
        expected = Sharing()(*given)
        for _ in range(60):
            assert_same(model(*given)[:2], expected[:2])

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [1, 50, 200, 400]))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_calls_its_parents_model(model):
    given, expected = inputs(), Sharing()(*inputs())
    model(*given)
    child = multiprocessing.get_context("fork").Process(target=lambda: assert_same(model(*given), expected))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_a_call_past_the_size_limit_is_refused_before_any_copy(model):
    with pytest.raises(scaledmm.InputError, match="2,147,483,648 elements; the limit is 2,147,483,647"):
        model(*(tensor[:1].expand(2**25, 64) for tensor in inputs()))


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", True, 10**6])
def test_a_wrong_number_of_threads(saved, threads):
    with pytest.raises(scaledmm.InputError, match="threads is"):
        scaledmm.load(saved, threads)


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.full((4096,), 10.0))
        self.register_buffer("last", torch.zeros(4096))

    def forward(self, x):
        earlier = self.last * 2
        self.last.copy_(x)
        self.total += x
        return self.total, earlier


@pytest.fixture(scope="module")
def counter():
    return scaledmm.compile(Counter(), (torch.ones(4096),), threads=1)


def test_calls_of_a_model_with_state_take_turns_and_it_can_start_afresh(counter):
    one = torch.ones(4096)
    counter(one)
    counter._executable.reset()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(counter, [one] * 400))
    assert sorted(total.unique().item() for total, _ in results) == list(range(11, 411))


def test_state_does_not_keep_the_callers_memory(counter):
    x = torch.ones(4096)
    counter(x)
    x.fill_(5)
    assert counter(x)[1].unique().item() == 2


def test_workers_and_the_callers_thread_give_the_same_bits_for_subnormals(saved):
    x, *rest = inputs()
    inline, on_workers = (scaledmm.load(saved, threads)(x * 1e-41, *rest)[0] for threads in (1, 2))
    assert torch.equal(inline.view(torch.int32), on_workers.view(torch.int32))
    assert (x * 1e-41)[0, 1] != 0  # and the caller's own arithmetic is left as it was
