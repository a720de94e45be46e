"""Small programs of one op each, drawn from PyTorch's OpInfo database and from our own samples."""

import functools
import itertools
import math
import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from support.ops.own_samples import OWN
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, ReductionOpInfo, UnaryUfuncInfo
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
FLOAT_EDGES = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1e30, -1e30, 1e-30, -1e-30, 100, -100, 1, -1, 0.5, -2.5, 3, 3)
INTEGER_EDGES = (2**53 + 1, 2**53, -(2**53) - 1, 2**62 + 1, 2**31, 1, -1, 2, -7, 7, 7)
# How a sample is varied, and in which types.
KINDS = {
    "float32": (torch.float32,),
    "bfloat16": (torch.bfloat16,),
    "integer": INTEGERS,
    "float64": (torch.float64,),
    "dynamic": (torch.float32, torch.int64),
    "edges": (torch.float32,),
    "big integers": (torch.int64,),
    "constants": (torch.float32,),
}
_LARGEST = 50_000  # elements of a sample
_LEFT_OUT = ("backward", "complex", "triton", "rand", "fractional", "empty", "resize_", "ctc_loss", "nonzero")
# Beside elementwise ops and reductions, those whose results eager defines for every value.
_TAKE_EDGES = ("sort", "topk", "max", "min", "cum", "softm", "log_softmax", "logsumexp", "clamp", "where", "histc")
_ACTIVATIONS = ("gelu", "leaky_relu", "hardswish", "max_pool1d", "max_pool2d", "adaptive_max_pool2d", "glu")
# Core ATen ops whose entries have other names, and ordinary ops outside the core.
_ALSO = "softmax log_softmax cdist to __getitem__ unfold roll argsort histc searchsorted index_copy index_add"

OPINFOS = {op.full_name: op for op in op_db}


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable
    inputs: tuple
    resized: tuple = ()  # other inputs, which differ in the sizes that are dynamic
    ties: bool = field(default=False, repr=False)  # whether its second result may name either of two equal elements


def reach():
    """The entries of every Core ATen op and every nn.functional op, but for random, complex and backward ops."""

    def is_core(name):
        packet = getattr(torch.ops.aten, name or "", None)
        return hasattr(packet, "overloads") and any(
            torch.Tag.core in getattr(packet, o).tags for o in packet.overloads()
        )

    return [
        name
        for name, op in OPINFOS.items()
        if (name.startswith("nn.functional") or is_core(op.name) or is_core(op.aten_name) or op.name in _ALSO.split())
        and not any(word in name for word in _LEFT_OUT)
    ]


def entries(name):
    """An op's entries, one for each variant."""
    return [name] if name in OWN else [full for full, op in OPINFOS.items() if name in (op.name, full)]


def draw(entry, kind, count, seed=0, tosa=False):
    """Up to `count` cases, in a seeded order: a larger count gives the same ones first. Eager accepts them all.

    `tosa` leaves out those with an empty input, which TOSA lacks.
    """
    chance = random.Random(f"{entry} {kind} {seed}")
    with warnings.catch_warnings(action="ignore"):
        cases = _own(entry, kind) if entry in OWN else _of_opinfo(OPINFOS[entry], kind, chance)
        cases = (case for case in cases if not tosa or all(x.numel() for x in case.inputs))
        if kind == "dynamic":
            cases = filter(None, (_made_dynamic(case, chance) for case in cases if _runs(case, case.inputs)))
        return list(itertools.islice((case for case in cases if _runs(case, case.inputs)), count))


def _own(entry, kind):
    for dtype in KINDS[kind] if kind in ("float32", "bfloat16", "integer", "dynamic") else ():
        x = (torch.randn(7, 5, generator=torch.Generator().manual_seed(0)) * 20).to(dtype)
        for label, function in OWN[entry].items():
            yield Case(f"{entry}/{kind}/{dtype}/{label}", function, (x,))


def _of_opinfo(op, kind, chance):
    dtypes = [dtype for dtype in KINDS[kind] if dtype in op.supported_dtypes("cpu")]
    if kind in ("edges", "big integers", "constants"):
        yield from (case for dtype in dtypes for case in _edges(op, kind, dtype, chance))
        return
    dtypes = chance.sample(dtypes, len(dtypes)) if kind == "integer" else dtypes[:1]
    for cases in itertools.zip_longest(*(_samples(op, kind, dtype, chance) for dtype in dtypes)):
        yield from filter(None, cases)


def _samples(op, kind, dtype, chance):
    samples = list(enumerate(op.sample_inputs("cpu", dtype)))
    for index, sample in chance.sample(samples, len(samples)):
        # Resizing repeats values. Their order must then be defined, and a sorter would no longer sort.
        args, kwargs = sample.args, sample.kwargs
        if kind == "dynamic" and kwargs.get("sorter") is not None:
            continue
        if kind == "dynamic" and op.name in ("sort", "argsort"):
            kwargs, args = kwargs | dict(zip(("dim", "descending"), args, strict=False), stable=True), ()
        leaves, spec = pytree.tree_flatten(((sample.input, *args), kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if all(x.layout == torch.strided and not x.is_complex() and x.numel() <= _LARGEST for x in tensors):
            inputs = tuple(x.detach().clone(memory_format=torch.contiguous_format) for x in tensors)
            function = functools.partial(_call, op.op, leaves, spec)
            yield Case(f"{op.full_name}/{kind}/{dtype}/{index}", function, inputs, ties=op.name in ("topk", "kthvalue"))


def _call(op, leaves, spec, *tensors):
    given = iter(tensors)
    args, kwargs = pytree.tree_unflatten([next(given) if isinstance(x, torch.Tensor) else x for x in leaves], spec)
    return op(*args, **kwargs)


def _edges(op, kind, dtype, chance):
    values = torch.tensor(FLOAT_EDGES if dtype.is_floating_point else INTEGER_EDGES, dtype=dtype)
    name = f"{op.full_name}/{kind}/{dtype}"
    if isinstance(op, BinaryUfuncInfo):
        function = functools.partial(op.op, **op.sample_kwargs("cpu", dtype, values)[0])
        if kind != "constants":
            yield Case(f"{name}/pairs", function, (values[:, None].clone(), values))
        else:
            yield Case(
                f"{name}/-3", lambda x: [function(y, -3) for y in (x, torch.ones_like(x), x.long())], (values[11:],)
            )
            yield Case(f"{name}/full", lambda x: function(torch.full_like(x, -2), x), (values,))
    elif kind != "constants" and (
        isinstance(op, (UnaryUfuncInfo, ReductionOpInfo))
        or op.name.startswith(_TAKE_EDGES)
        or op.name.removeprefix("nn.functional.") in _ACTIVATIONS
    ):
        for case in _samples(op, kind, dtype, chance):
            first, *rest = case.inputs
            if isinstance(op, UnaryUfuncInfo) and not rest:
                yield replace(case, inputs=(values,))
            elif first.numel() > 4 and first.dtype == dtype:
                picks = torch.tensor([chance.randrange(len(values)) for _ in range(first.numel())])
                yield replace(case, inputs=(values[picks].reshape(first.shape), *rest))


def _made_dynamic(case, chance):
    """Every axis of one size varies. Eager shows which sizes may."""
    sizes = sorted({size for x in case.inputs for size in x.shape if size > 1})
    for size in sizes[-1:] if case.name.partition("/")[0] in OWN else chance.sample(sizes, len(sizes)):
        resized = [
            tuple(_resized(x, size, other) for x in case.inputs) for other in (size + 3, max(2, size - 1), 2 * size + 8)
        ]
        resized = [
            inputs for inputs in resized if sum(x.numel() for x in inputs) < 20 * _LARGEST and _runs(case, inputs)
        ]
        if len(resized) > 1:
            return replace(case, resized=tuple(resized))
    return None


def _resized(x, size, other):
    """What is sorted stays so."""
    for axis in range(x.dim()):
        x = x.index_select(axis, torch.arange(other) * size // other) if x.shape[axis] == size else x
    return x


class _RefusingRandom(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op._opname.startswith(("bernoulli", "uniform", "normal", "rand")) or (
            "rrelu" in op._opname and args[4:] == (True,)
        ):
            raise RuntimeError("random")
        return op(*args, **kwargs or {})


def _runs(case, inputs):
    """Whether eager gives real tensors, draws no random number, and leaves the inputs alone."""
    copies = [x.clone() for x in inputs]
    try:
        with _RefusingRandom():
            results = pytree.tree_leaves(case.function(*copies))
    except Exception:
        return False
    unchanged = all(((a == b) | (a != a)).all() for a, b in zip(inputs, copies, strict=True))
    return unchanged and all(
        isinstance(x, torch.Tensor) and not x.is_complex() and x.layout == torch.strided for x in results
    )
