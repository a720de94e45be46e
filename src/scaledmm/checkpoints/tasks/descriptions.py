"""What a checkpoint's files say about embedding or classifying with it, as its own library reads them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import transformers
from transformers.models.auto import modeling_auto

from scaledmm.checkpoints.files import pipelines
from scaledmm.checkpoints.tasks import pooling
from scaledmm.checkpoints.tasks.detection import CLASSIFICATION, CLASSIFIER, EMBEDDING, library_task
from scaledmm.core.fields import Fields
from scaledmm.errors import InputError
from scaledmm.runtime.texts.settings import Activation

_LONGEST = 1 << 20  # for a model that states no limit
_OLD_NAMES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_OUTPUTS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}  # by `transformer_task`
_REFUSED = {
    **dict.fromkeys(("model_args", "model_kwargs", "config_args", "config_kwargs"), "options for loading the model"),
    **dict.fromkeys(("tokenizer_args", "processor_kwargs", "processing_kwargs"), "options for the tokenizer"),
    **dict.fromkeys(("query_length", "document_length", "query_expansion"), "queries and documents that are cut apart"),
    "tokenizer_name_or_path": "a tokenizer from elsewhere",
}


@dataclass(frozen=True)
class Description:
    folder: Path
    task: str
    config: Fields  # transformers'
    library: Fields  # sentence-transformers', of the whole model
    transformer: Fields  # sentence-transformers', of its first module
    modules: tuple[pipelines.Module, ...]  # those after the transformer, if they serve this task

    @classmethod
    def read(cls, folder: Path, task: str) -> Description:
        """Refuses all that it can without a weight."""
        inner, modules = pipelines.transformer(folder), pipelines.modules(folder)
        library = Fields.read(folder / pipelines.CONFIG, optional=True)
        files = [inner / f"sentence_{name}_config.json" for name in _OLD_NAMES]
        transformer = Fields.read(next(filter(Path.exists, files), files[0]), optional=True)
        if not modules or library_task(folder) != task:
            library, modules = Fields({}, library.place), ()
            transformer = Fields({}, transformer.place)
        found = cls(folder, task, Fields.read(inner / "config.json"), library, transformer, modules[1:])
        found._check_transformer()
        if found.modules or (modules and task == EMBEDDING):
            pooling.check(folder, found.modules)
        found.model_class  # noqa: B018 (it refuses)
        return found

    def _check_transformer(self) -> None:
        self.transformer.refuse(_REFUSED)
        kind = self.transformer.choice("transformer_task", _OUTPUTS, "a transformer with this head")
        if kind == "sequence-classification" and self.modules:
            raise self.transformer.unsupported("transformer_task", "modules after a classifier's head")
        modalities = self.transformer.child("modality_config", optional=True)
        plain = {"method": "forward", "method_output_name": _OUTPUTS[kind]}
        if modalities.values and ("message" in modalities.values or modalities.values.get("text") != plain):
            raise self.transformer.unsupported("modality_config", "chat templates, or other outputs, for this task")

    @property
    def has_head(self) -> bool:
        """Whether transformers' own class gives the result, with no pooling of sentence-transformers."""
        return self.task == CLASSIFICATION and not self.modules

    @property
    def model_class(self) -> str:
        kind = self.config.get("model_type", str)
        if self.has_head:
            classes = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
            if not any(
                name.endswith(CLASSIFIER) for name in self.config.items("architectures", str, default=[CLASSIFIER])
            ):
                raise self.config.unsupported("architectures", f"it as a classifier, since it is no ...{CLASSIFIER}")
        else:
            classes = modeling_auto.MODEL_MAPPING_NAMES
        name = classes.get(kind)
        name = name[0] if isinstance(name, tuple) else name
        if name is None or getattr(transformers, name).main_input_name != "input_ids":
            what = f"this architecture, for which transformers {transformers.__version__} has no such model of text"
            raise self.config.unsupported("model_type", what, "any module goes through scaledmm.compile")
        if self.has_head or not getattr(transformers, name).config_class().is_encoder_decoder:
            return name
        if not hasattr(transformers, encoder := name.removesuffix("Model") + "EncoderModel") and kind != "bart":
            raise self.config.unsupported("model_type", "this encoder-decoder as an embedding model")
        return name if kind == "bart" else encoder

    def pooling(self) -> pooling.Pooling:
        """Where the files name none, sentence-transformers takes the mean, or a causal model's last token."""
        if not self.modules:
            named = self.config.items("architectures", str, default=[])[:1]
            is_causal = any(name.endswith("ForCausalLM") for name in named) and self.config.get("is_causal", bool, True)
            return pooling.Pooling(["lasttoken" if is_causal else "mean"])
        found = pooling.read(self.folder, self.modules, *["scores"] * (self.task == CLASSIFICATION))
        found.width = self.library.get("truncate_dim", int, default=None)
        return found

    def prompts(self) -> tuple[dict[str, str], str | None]:
        """By name, and the name of the default."""
        given = self.library.child("prompts", optional=True)
        prompts = {name: given.get(name, str, default="") for name in given.values}
        if (default := self.library.get("default_prompt_name", str, default=None)) not in (None, *prompts):
            raise self.library.invalid("default_prompt_name", f"is {default!r}, which is none of its prompts")
        return prompts, default

    def activation(self, labels: int) -> Any:
        """As sentence-transformers' CrossEncoder chooses it, or else transformers' pipeline."""
        places = [
            (self.library, "activation_fn"),
            (self.config.child("sentence_transformers", optional=True), "activation_fn"),
            (self.config, "sbert_ce_default_activation_function"),
        ]
        for fields, key in places:
            if name := fields.get(key, str, default=None):
                if (found := name.rpartition(".")[2].lower()) not in get_args(Activation):
                    raise fields.unsupported(key, "this activation", f"it runs {', '.join(get_args(Activation))}")
                return found
        problem = self.config.get("problem_type", str, default="")
        if self.library.values:
            return "sigmoid" if labels == 1 else "identity"
        if problem == "regression":
            return "identity"
        return "sigmoid" if labels == 1 or problem == "multi_label_classification" else "softmax"

    def longest(self, model: Any, tokenizer: Any, given: int | None) -> int:
        """The tokens to which a text is cut. It is never past a table of positions, where the library would fail."""
        table = _positions_in_table(model)
        if given is not None and given > (table or given):
            raise InputError(f"context is {given}, past the model's own {table} tokens; give at most that")
        if (stated := given or self.transformer.get("max_seq_length", int, default=None)) is None:
            positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
            limits = [getattr(tokenizer, "model_max_length", 0), positions, _LONGEST]
            stated = min(int(limit) for limit in limits if limit > 0)
        least = max(2, tokenizer.num_special_tokens_to_add(pair=self.task == CLASSIFICATION) + 1 if tokenizer else 0)
        if stated < least:
            raise InputError(f"a length of {stated} leaves no room for a text; give a context of at least {least}")
        return int(min(stated, table or stated))


def _positions_in_table(model: Any) -> int | None:
    """RoBERTa's positions start after its padding, and BART's after an offset."""
    sizes = [
        len(table.weight) - getattr(table, "offset", 0 if table.padding_idx is None else table.padding_idx + 1)
        for name, table in model.named_modules()
        if name.endswith(("position_embeddings", "embed_positions", "wpe")) and hasattr(table, "num_embeddings")
    ]
    return min(sizes, default=None)
