"""What a user chooses about a checkpoint's program, beside its target."""

from __future__ import annotations

import numbers
import operator
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from scaledmm.errors import InputError
from scaledmm.formats import dtypes
from scaledmm.formats.dtypes import HIGH_PRECISION, I8
from scaledmm.quantisation.plans import Plan

SELF = "self"  # the calibration on text that the model samples
_MOST_ROWS = 512
# Each task, with its other names: its method's, and those on the hub.
TASK_NAMES = {
    "generation": ("generate", "text-generation", "text2text-generation", "translation", "summarization"),
    "embedding": ("embed", "feature-extraction", "sentence-similarity"),
    "classification": (
        "classify",
        "text-classification",
        "sequence-classification",
        "rerank",
        "reranking",
        "text-ranking",
    ),
}
Text = str | tuple[Any, ...]  # or its token ids, or a pair of texts


@dataclass(frozen=True)
class Choices:
    """None leaves a choice to the checkpoint."""

    plan: Plan = Plan()  # noqa: RUF009 (it is frozen)
    dtype: str | None = None
    context: int | None = None
    rows: int | None = None
    activations: str | None = None
    head: str | None = None
    calibration: str | tuple[Text, ...] | None = None  # SELF, or texts
    task: str | None = None

    @property
    def quantize(self) -> str | None:
        return self.plan.recipe

    @classmethod
    def of(
        cls,
        quantize: object = None,
        dtype: object = None,
        context: object = None,
        rows: object = None,
        activations: object = None,
        head: object = None,
        calibration: object = None,
        skip: object = None,
        layers: object = None,
        task: object = None,
    ) -> Choices:
        """From values as a user gives them."""
        plan = Plan.of(quantize, skip, layers)
        if calibration is not None and plan.recipe is None:
            raise InputError("calibration improves the rounding of a recipe; give quantize too")
        name, names = dtypes.name_of(dtype), [type.name for type in HIGH_PRECISION]
        if name not in (*names, "None", "auto"):
            raise InputError(f"dtype is {dtype!r}; it must be one of {', '.join(names)}")
        counts = _count("context", context, 2, 1 << 24), _count("rows", rows, 1, _MOST_ROWS)
        widths = _int8("activations", activations), _int8("head", head)
        return cls(plan, name if name in names else None, *counts, *widths, _texts(calibration), _task(task))


def _task(given: object) -> str | None:
    for name, others in TASK_NAMES.items():
        if isinstance(given, str) and given.lower() in (name, *others):
            return name
    if given is not None:
        raise InputError(f"task is {given!r}; it must be one of {', '.join(TASK_NAMES)}")
    return None


def _texts(given: Any) -> str | tuple[Text, ...] | None:
    if given is None or (isinstance(given, str) and given.strip().lower() == SELF):
        return given and SELF
    try:
        texts = tuple(map(_text, given)) if not isinstance(given, (str, Mapping)) else ()
    except TypeError:
        texts = ()
    if not texts:
        raise InputError(f'calibration is {given!r:.80}; it must be "self", or a list of texts or of token ids')
    if not any(text.strip() if isinstance(text, str) else text for text in texts):
        raise InputError('the calibration holds no text; give some, or "self"')
    if all(isinstance(text, str) and os.path.isfile(text) for text in texts):  # noqa: PTH113 (a text may be long)
        raise InputError(f"calibration holds {texts[0]!r}, which names a file; give the text that is in it")
    return texts


def _text(given: Any) -> Text:
    if isinstance(given, bytes):
        raise TypeError("its bytes would pass for token ids")
    if isinstance(given, (tuple, list)) and len(given) == 2 and all(isinstance(each, str) for each in given):
        return tuple(given)
    return given if isinstance(given, str) else tuple(map(operator.index, given))


def _int8(name: str, value: object) -> str | None:
    if value is not None and dtypes.name_of(value).lower() != I8.name:
        raise InputError(f"{name} is {value!r}; it must be 'int8', or be left out")
    return None if value is None else I8.name


def _count(name: str, value: Any, least: int, most: int) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise InputError(f"{name} is {value!r}; it must be an integer from {least} to {most}")
    return int(value)
