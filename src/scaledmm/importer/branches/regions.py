"""Regions of sizes, and the search for a size that lies in none."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from scaledmm.core import expressions
from scaledmm.core.signature import Region, Signature, contains, with_small_sizes
from scaledmm.errors import InputError
from scaledmm.importer.exporting import samples
from scaledmm.importer.exporting.constraints import traced_region

_NUMBER = re.compile(r"\b\d+\b")
_POWERS = [1 << power for power in range(1, 21)]
_MAX_ELEMENTS = 1 << 28  # of an input that is made only to be traced
_MAX_STARTS = 64


def exactly(sizes: Mapping[str, int]) -> Region:
    return tuple(f"{symbol} == {size}" for symbol, size in sizes.items())


def alike(sizes: Mapping[str, int]) -> Region:
    """The sizes that are 0 or 1 in the same places."""
    return tuple(f"{symbol} == {size}" if size < 2 else f"{symbol} >= 2" for symbol, size in sizes.items())


def outside(region: Region) -> str:
    return f"not ({' and '.join(region)})"


def of_export(again: Signature, original: Signature, sizes: Mapping[str, int], from_one: bool = False) -> Region:
    """The region that an export at `sizes` holds for, in the original's symbols. Empty if they cannot express it.

    `from_one` is for an export that assumed its sizes to be at least 1, and not 2.
    """
    pairs = zip(original.inputs, again.inputs, strict=True)
    axes: list[tuple[Any, Any]] = [
        pair for old, new in pairs for pair in zip(old.shape, new.shape, strict=True) if isinstance(pair[0], str)
    ]
    names = {new: old if str(old).isidentifier() else f"({old})" for old, new in axes if isinstance(new, str)}
    if not again.sources().keys() <= names.keys():
        return ()
    equalities = [(old, expressions.renamed(new, names)) for old, new in axes]
    conditions = [f"{old} == {new}" for old, new in equalities if old != new]
    traced = traced_region(again)
    if from_one:
        traced = (*(f"{symbol} >= 1" for symbol in again.sources()), *with_small_sizes(traced), *again.guards)
    conditions += [expressions.renamed(condition, names) for condition in traced]
    region = tuple(condition for condition in dict.fromkeys(conditions) if condition not in original.guards)
    return region if contains(region, sizes) else ()


def next_sizes(signature: Signature, known: Sequence[Region], passed: set[tuple[int, ...]]) -> dict[str, int] | None:
    """Sizes that the model takes, at which it has something to compute, and that are in none of the regions.

    `passed` gathers the sizes that are not. Regions only grow, so the next search leaves those out.
    """
    if not signature.example:
        return None
    for sizes in _candidates(signature.example, [signature.guards, *known]):
        if (values := tuple(sizes.values())) not in passed and not any(contains(region, sizes) for region in known):
            with contextlib.suppress(InputError, ValueError):
                if _is_worth_tracing(signature, sizes):
                    return sizes
        passed.add(values)
    return None


def _candidates(example: Mapping[str, int], regions: Sequence[Region]) -> Iterator[dict[str, int]]:
    """The example with some sizes set to 1, and then each of those with one size moved to where a region may end."""
    choices = (ones for count in range(len(example) + 1) for ones in itertools.combinations(example, count))
    starts = [{**example, **dict.fromkeys(ones, 1)} for ones in itertools.islice(choices, _MAX_STARTS)]
    numbers = {int(number) for region in regions for condition in region for number in _NUMBER.findall(condition)}
    edges = sorted({number + step for number in (*numbers, *_POWERS) for step in (-1, 0, 1) if number + step > 1})
    singles = len(example) + 1
    for group in starts[:singles], starts[singles:]:
        yield from group
        yield from ({**start, symbol: size} for start in group for symbol in example for size in edges)
    yield from ({**example, symbol: 0} for symbol in example)


def _is_worth_tracing(signature: Signature, sizes: Mapping[str, int]) -> bool:
    inputs = samples.shapes(signature, sizes)
    if any(min(shape, default=0) < 0 or math.prod(shape) > _MAX_ELEMENTS for shape in inputs):
        return False
    signature.bind(inputs)
    return not is_idle(signature, sizes)


def is_idle(signature: Signature, sizes: Mapping[str, int]) -> bool:
    """Whether a call has nothing to compute: the runtime then only makes its empty results."""
    known = [
        [s for s in spec.shape if s is not None and expressions.symbols(s) <= sizes.keys()]
        for spec in signature.outputs
    ]
    return not signature.stateful and all(any(contains((f"{s} == 0",), sizes) for s in shape) for shape in known)
