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

from scaledmm.checkpoints.models.architectures import ALIASES, ARCHITECTURES, WRAPPERS, Architecture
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
_ACTIVATIONS = ("hidden_act", "hidden_activation")
_ELSEWHERE = "any module goes through scaledmm.compile"


@dataclass(frozen=True)
class ModelConfig:
    fields: Fields  # of the language model, for messages
    parsed: Any  # of the language model too
    architecture: Architecture
    whole: Any  # of the wrapper, if there is one
    whole_class: str

    @property
    def wrapped(self) -> bool:
        return self.whole is not self.parsed

    @property
    def tied(self) -> bool:
        """Whether the head may be stored only as the embedding."""
        return any(getattr(each, "tie_word_embeddings", False) for each in (self.whole, self.parsed))

    @property
    def has_record(self) -> bool:
        return self.parsed.model_type in ARCHITECTURES

    @property
    def context(self) -> int:
        """The model's own. Qwen's configs switch YaRN on and leave `max_position_embeddings` as it was."""
        scaled = (each for each in rotations(self.parsed) if each["rope_type"] == "yarn")
        stretched = (each["original_max_position_embeddings"] * (each.get("factor") or 1) for each in scaled)
        with refusals_explained(self.fields):
            return int(max([self.parsed.max_position_embeddings, *stretched]))

    @property
    def prediction_layers(self) -> str:
        """A pattern for the tensors that predict several tokens. transformers knows only some models' layers."""
        first = self.parsed.num_hidden_layers
        extra = min(self.fields.get("num_nextn_predict_layers", int, default=0), _LARGEST["num_hidden_layers"])
        return rf"(\w+\.){{0,2}}({'|'.join(['mtp', *(f'layers.{first + index}' for index in range(extra))])})\."


def read(config: Fields) -> ModelConfig:
    kind = config.get("model_type", str)
    kind = ALIASES.get(kind, kind)
    wrapped = kind in WRAPPERS
    text = config.child("text_config") if wrapped else config
    model_class = WRAPPERS[kind] if wrapped else _architecture(kind, config).model_class
    if model_class is None:
        raise config.unsupported("model_type", "this language model without its wrapper, and nor does transformers")
    named = [name.replace("_", "") for name in config.items("architectures", str, default=[])]
    if named not in ([], [model_class.replace("_", "")]):
        raise config.unsupported("architectures", f"other {kind} models than {model_class}, nor their code")
    for key, limit in _LARGEST.items():
        if not (least := int(key != "sliding_window")) <= (size := text.get(key, int, default=1)) <= limit:
            raise text.invalid(key, f"is {size}, but must be from {least} to {limit}")
    values = _given(config) | {"model_type": kind} | ({"text_config": _given(text)} if wrapped else {})
    with refusals_explained(config):
        whole = getattr(transformers, model_class).config_class(**copy.deepcopy(values))
        parsed = whole.get_text_config()
        architecture = _architecture(parsed.model_type, text)
        text.refuse(dict(architecture.refused))
        _check_attention(parsed, text)
        for key in _ACTIVATIONS:
            if text.values.get(key) and getattr(parsed, key) not in ACT2FN:
                raise text.invalid(key, f"is {text.values[key]!r}, but must be one of {', '.join(ACT2FN)}")
    return ModelConfig(text, parsed, architecture, whole if wrapped else parsed, model_class)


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
    return values | {key: name.lower() for key in _ACTIVATIONS if (name := config.get(key, str, default=None))}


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
