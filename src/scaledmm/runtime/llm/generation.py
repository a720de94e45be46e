"""How to continue a prompt: a call's options over the checkpoint's defaults."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from scaledmm.errors import InputError
from scaledmm.runtime.llm import options
from scaledmm.runtime.llm.processors import Processors
from scaledmm.runtime.llm.sampling import Sampling

_FILTERS = tuple(field.name for field in dataclasses.fields(Sampling))
_OTHER_FILTERS = ("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h")


@dataclass(frozen=True)
class Generation:
    sampling: Sampling
    processors: Processors
    stop_tokens: Sequence[int]
    max_new_tokens: int | None = None  # None for as many as the context holds
    max_length: int | None = None  # the checkpoint's, which counts the prompt too
    seed: int | None = None
    stop_strings: Sequence[str] = ()
    json_schema: Mapping[str, Any] | None = None
    top_logprobs: int | None = None  # None for no log-probabilities at all
    scores_prompt: bool = False  # whether the prompt's tokens get them too

    @classmethod
    def of(cls, given: Mapping[str, Any], defaults: Mapping[str, Any] = {}) -> Generation:
        """Unless `do_sample` says otherwise, giving a temperature or any filter asks for sampling."""
        if unknown := [x for x in given if x not in ("max_new_tokens", *options.OPTIONS, *options.NOT_IMPLEMENTED)]:
            raise options.unknown(unknown[0])
        given = {name: value for name, value in given.items() if value is not None}
        if any(name in given for name in _FILTERS):
            given.setdefault("do_sample", True)
        merged = {**defaults, **given}
        samples = options.checked("do_sample", merged.pop("do_sample", False), "do_sample" not in given)
        used = {name: value for name, value in merged.items() if samples or name not in (*_FILTERS, *_OTHER_FILTERS)}
        for name in options.NOT_IMPLEMENTED:
            _check_is_off(name, used.pop(name, None), name in given)
        values = {name: options.checked(name, value, name not in given) for name, value in used.items()}
        sampling = Sampling(**{"temperature": float(samples), **_taken(values, Sampling)})
        return cls(sampling, Processors(**_taken(values, Processors)), values.pop("eos_token_id", ()), **values)

    @property
    def is_plainly_greedy(self) -> bool:
        return self.sampling.temperature == 0 and self.processors == Processors() and self.top_logprobs is None

    def limit(self, prompt: int, context: int) -> int:
        """The most new tokens after a prompt of this length, whether or not they fit."""
        if self.max_new_tokens is not None:
            return self.max_new_tokens
        if self.max_length is not None and self.max_length <= prompt:
            raise InputError(
                f"the prompt has {prompt} tokens, and max_length is {self.max_length} in the checkpoint's "
                f"{options.CONFIG}; pass max_new_tokens"
            )
        return context if self.max_length is None else self.max_length - prompt


def _taken(values: dict[str, Any], record: Any) -> dict[str, Any]:
    return {field.name: values.pop(field.name) for field in dataclasses.fields(record) if field.name in values}


def _check_is_off(name: str, value: Any, is_given: bool) -> None:
    if not value or value == (off := options.NOT_IMPLEMENTED[name]):
        return
    if is_given:
        raise InputError(f"{name} is {value!r:.80}, but scaledmm does not implement it; leave it out")
    warnings.warn(
        f"the checkpoint's {options.CONFIG} sets {name} to {value!r:.80}, which scaledmm does not implement, so the "
        f"text is that of {name}={off}. In Python, pass that to say so",
        stacklevel=5,
    )
