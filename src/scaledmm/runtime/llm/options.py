"""The options of generating: their names, the values that each takes, and a checkpoint's defaults for them."""

from __future__ import annotations

import difflib
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from scaledmm.core.fields import Fields
from scaledmm.errors import InputError

CONFIG = "generation_config.json"


class GenerationOptions(TypedDict, total=False):
    """What `generate`, `stream` and `chat` all take. None is as good as leaving one out."""

    do_sample: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    eos_token_id: int | Sequence[int] | None
    stop_strings: str | Sequence[str] | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    no_repeat_ngram_size: int | None
    bad_words_ids: Sequence[Sequence[int]] | None
    min_length: int | None
    min_new_tokens: int | None
    forced_bos_token_id: int | None
    forced_eos_token_id: int | Sequence[int] | None
    suppress_tokens: Sequence[int] | None
    begin_suppress_tokens: Sequence[int] | None
    logits_processor: Callable[[Any, Any], Any] | Sequence[Callable[[Any, Any], Any]] | None
    json_schema: Mapping[str, Any] | None
    top_logprobs: int | None


OPTIONS = tuple(GenerationOptions.__annotations__)
# transformers' other ways to change the tokens, each with the value that turns it off.
NOT_IMPLEMENTED = {"num_beams": 1, "encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0, "typical_p": 1}
NOT_IMPLEMENTED |= {"epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": 1, "guidance_scale": 1, "penalty_alpha": 0}
NOT_IMPLEMENTED |= {"num_return_sequences": 1, "max_time": 0}
NOT_IMPLEMENTED |= dict.fromkeys(("token_healing", "dola_layers", "force_words_ids"), False)
NOT_IMPLEMENTED |= dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "watermarking_config"), False)
_ONLY_A_CALLER_S = ("seed", "eos_token_id", "logit_bias", "logits_processor", "json_schema", "top_logprobs")
_OF_A_CHECKPOINT = {"max_new_tokens", "max_length", *OPTIONS, *NOT_IMPLEMENTED} - set(_ONLY_A_CALLER_S)

_Rule = tuple[Callable[[Any], Any], str]  # gives a value in its plain form, or None if it is not allowed


def _number(holds: Callable[[Any], bool], kind: type = numbers.Real) -> Callable[[Any], Any]:
    plain: Any = int if kind is numbers.Integral else float
    return lambda value: plain(value) if isinstance(value, kind) and holds(value) else None


def _several(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A lone value counts as a list of one."""

    def read_all(given: Any) -> Any:
        given = given.tolist() if hasattr(given, "tolist") else given
        values = tuple(map(read, given if isinstance(given, list | tuple) else [given]))
        return None if None in values else values

    return read_all


def _biases(given: Any) -> Any:
    is_valid = isinstance(given, Mapping) and _tokens(list(given)) is not None
    return (
        dict(given) if is_valid and _several(_number(lambda x: x < np.inf))(list(given.values())) is not None else None
    )


_tokens = _several(_number(lambda _: True, numbers.Integral))
_COUNT: _Rule = _number(lambda value: value >= 0, numbers.Integral), "an integer from 0 up"
_TOKENS: _Rule = _tokens, "an integer or a list of them"
_PENALTY: _Rule = _number(lambda value: abs(value) < np.inf), "a number"
_RULES: dict[str, _Rule] = {
    "do_sample": (lambda value: bool(value) if value in (True, False) else None, "True or False"),
    "temperature": (_number(lambda value: 0 <= value < np.inf), "a number from 0 up"),
    "top_k": (_number(lambda value: value >= -1, numbers.Integral), "an integer from 0 up"),  # -1 is vLLM's 0
    "top_p": (_number(lambda value: 0 < value <= 1), "above 0 and at most 1"),
    "min_p": (_number(lambda value: 0 <= value <= 1), "from 0 to 1"),
    "repetition_penalty": (_number(lambda value: 0 < value < np.inf), "a number above 0"),
    "stop_strings": (
        _several(lambda text: text or None if isinstance(text, str) else None),
        "a string or a list of them, and none empty",
    ),
    "logit_bias": (_biases, "a dict from token ids to numbers"),
    "bad_words_ids": (
        _several(lambda word: _tokens(word) or None if isinstance(word, list | tuple) else None),
        "a list of lists of token ids",
    ),
    "logits_processor": (_several(lambda hook: hook if callable(hook) else None), "a function or a list of them"),
    "json_schema": (
        lambda schema: dict(schema) if isinstance(schema, Mapping) else None,
        "a dict; a pydantic model gives one with model_json_schema()",
    ),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), _PENALTY),
    **dict.fromkeys(("eos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens"), _TOKENS),
    **dict.fromkeys(("max_new_tokens", "max_length", "min_length", "min_new_tokens", "seed", "top_logprobs"), _COUNT),
    **dict.fromkeys(("no_repeat_ngram_size", "forced_bos_token_id"), _COUNT),
}


def checked(name: str, value: Any, is_default: bool = False) -> Any:
    read, allowed = _RULES[name]
    if (plain := read(value)) is None:
        place, cure = (f" in the checkpoint's {CONFIG}", ". Pass another") if is_default else ("", "")
        raise InputError(f"{name} is {value!r:.80}{place}; it must be {allowed}{cure}")
    return plain


def unknown(name: str, others: Iterable[str] = ()) -> InputError:
    """`others` are the variables of a chat template."""
    others = sorted(others)
    meant = difflib.get_close_matches(name, ["max_new_tokens", *OPTIONS, *others], 1)
    message = f"{name} is no option for generating{f' (did you mean {meant[0]}?)' if meant else ''}"
    template = f". This chat template also reads {', '.join(others)}" if others else ""
    return InputError(f"{message}; the options are max_new_tokens, {', '.join(OPTIONS)}{template}")


def of_checkpoint(folder: Path) -> dict[str, Any]:
    """As in transformers, an older checkpoint keeps them in its config. A value is checked when it is used."""
    config = Fields.read(folder / (CONFIG if (folder / CONFIG).exists() else "config.json"))
    return {name: value for name, value in config.values.items() if name in _OF_A_CHECKPOINT and value is not None}
