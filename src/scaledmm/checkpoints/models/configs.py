"""From a checkpoint's config to transformers' config of its language model. It needs no weights."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import transformers
from transformers.activations import ACT2FN
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from scaledmm.checkpoints.models.architectures import ARCHITECTURES, TOWERS, WRAPPERS, Architecture
from scaledmm.core.fields import Fields
from scaledmm.errors import Error, InputError

_ROTATIONS = ("default", "linear", "llama3", "yarn", "longrope", "proportional")  # "dynamic" changes with every token
_LARGEST = {"num_hidden_layers": 1 << 10, "sliding_window": 1 << 62, "max_position_embeddings": 1 << 62}
_LARGEST |= dict.fromkeys(
    ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"),
    1 << 24,
)
# With the first five, transformers could fetch and run code, or quantise in its own way.
_WITHHELD = {"attn_implementation", "auto_map", "quantization_config", "compression_config", "experts_implementation"}
_WITHHELD |= {"vision_config", "audio_config", "output_attentions", "output_hidden_states", "output_router_logits"}
_ELSEWHERE = "any module goes through scaledmm.compile"


@dataclass(frozen=True)
class ModelConfig:
    fields: Fields  # of the language model, for messages
    parsed: Any
    architecture: Architecture
    wrapped: bool
    tied: bool  # whether the head may be stored only as the embedding

    @property
    def has_record(self) -> bool:
        return self.parsed.model_type in ARCHITECTURES

    @property
    def skipped(self) -> dict[str, str]:
        """The tensors that generating does not need: what they are, and a pattern for their names."""
        first = self.parsed.num_hidden_layers
        extra = min(self.fields.get("num_nextn_predict_layers", int, default=0), _LARGEST["num_hidden_layers"])
        layers = "".join(rf"|model\.layers\.{first + index}\." for index in range(extra))
        return {
            **({"towers for images or sound": TOWERS} if self.wrapped else {}),
            "extra prediction layers": rf"(model\.)?mtp\.{layers}",
        }


def read(config: Fields) -> ModelConfig:
    kind = config.get("model_type", str)
    wrapped = kind in WRAPPERS
    text = config.child("text_config") if wrapped else config
    model_class = WRAPPERS[kind] if wrapped else _architecture(kind, config).model_class
    if config.items("architectures", str, default=[]) not in ([], [model_class]):
        raise config.unsupported("architectures", f"other {kind} models than {model_class}, nor their code")
    for key, limit in _LARGEST.items():
        if not 0 < (size := text.get(key, int, default=1)) <= limit:
            raise text.invalid(key, f"is {size}, but must be from 1 to {limit}")
    values = _given(config) | ({"text_config": _given(text)} if wrapped else {})
    with refusals_explained(config):
        whole = getattr(transformers, model_class).config_class(**copy.deepcopy(values))
        parsed = whole.get_text_config()
        architecture = _architecture(parsed.model_type, text)
        text.refuse(dict(architecture.refused))
        _check_attention(parsed, text)
    tied = any(getattr(each, "tie_word_embeddings", False) for each in (whole, parsed))
    return ModelConfig(text, parsed, architecture, wrapped, tied)


@contextlib.contextmanager
def refusals_explained(config: Fields) -> Iterator[None]:
    """transformers validates little, so a bad value can raise anything."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())
        raise InputError(f"{config.place}transformers refuses it: {type(error).__name__}: {reason}") from error


def _architecture(kind: str, config: Fields) -> Architecture:
    if kind in ARCHITECTURES:
        return ARCHITECTURES[kind]
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        what = f"this architecture, which is no causal language model of transformers {transformers.__version__}"
        raise config.unsupported("model_type", what, _ELSEWHERE)
    return Architecture(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind])


def _given(config: Fields) -> dict[str, Any]:
    values = {key: value for key, value in config.values.items() if key not in _WITHHELD and not key.startswith("_")}
    for key in ("hidden_act", "hidden_activation"):
        if name := config.get(key, str, default=None):
            values[key] = name.lower()
            if values[key] not in ACT2FN:
                raise config.invalid(key, f"is {name!r}, but must be one of {', '.join(ACT2FN)}")
    return values


def rotations(parsed: Any) -> list[dict[str, Any]]:
    """The parameters of each kind of layer's rotary positions."""
    parameters = getattr(parsed, "rope_parameters", None) or {}
    return [each for each in (parameters, *parameters.values()) if isinstance(each, dict) and "rope_type" in each]


def _check_attention(parsed: Any, config: Fields) -> None:
    for rotation in (parameters["rope_type"] for parameters in rotations(parsed)):
        if rotation not in _ROTATIONS:
            key = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
            raise config.unsupported(key, f"{rotation} rotary positions", f"it runs {', '.join(_ROTATIONS)}")
    if not config.get("is_causal", bool, default=True):
        raise config.unsupported("is_causal", "attention that is not causal")
    heads, kv_heads = (config.get(key, int, default=0) for key in ("num_attention_heads", "num_key_value_heads"))
    if kv_heads and heads % kv_heads:
        raise config.invalid("num_key_value_heads", "must divide num_attention_heads")
