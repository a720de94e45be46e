"""Embedding and classifying: the program that gives one row for each text of a padded batch."""

from __future__ import annotations

import dataclasses
import inspect
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import Dim

from scaledmm.checkpoints.choices import SELF, Choices
from scaledmm.checkpoints.files import pipelines, tokenizer
from scaledmm.checkpoints.models import configs, whole
from scaledmm.checkpoints.tasks import pooling
from scaledmm.checkpoints.tasks.descriptions import Description
from scaledmm.checkpoints.tasks.detection import CLASSIFICATION
from scaledmm.core import records
from scaledmm.core.weights import Array
from scaledmm.errors import InputError, UnsupportedProgramError
from scaledmm.importer.graphs.trace import Trace
from scaledmm.reference.emulation import emulate
from scaledmm.runtime.texts import batches, models, settings
from scaledmm.runtime.texts.settings import IDS, MASK, POOLED, TYPES, Settings
from scaledmm.runtime.texts.tokens import Reader, Tokens

_EXAMPLE_LENGTHS = (32, 29, 23, 3)
_MOST_CALIBRATION_TOKENS = 1 << 15  # memory holds their activations


class Rows(whole.Holder):
    """A model, and its pooling if it has no head."""

    def __init__(self, model: Any, after: pooling.Pooling | None) -> None:
        super().__init__(model)
        self.pooling = after

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        token_type_ids: Tensor | None = None,
        pooling_mask: Tensor | None = None,
    ) -> Tensor:
        model, config = self.whole, self.whole.config.get_text_config()
        given = {IDS: input_ids, MASK: attention_mask} | ({} if token_type_ids is None else {TYPES: token_type_ids})
        if "decoder_input_ids" in inspect.signature(model.forward).parameters:
            given["decoder_input_ids"] = _shifted(input_ids, attention_mask, model.config)
        if self.pooling is not None:
            return self.pooling.forward(model(**given)[0], attention_mask if pooling_mask is None else pooling_mask)
        # transformers' own forward cannot be exported for the first of these, and takes no batch for the second.
        if hasattr(model, "classification_head") and model.config.is_encoder_decoder:
            head, ends = model.classification_head, attention_mask * (input_ids == config.eos_token_id)
        elif hasattr(model, "score") and config.pad_token_id is None:
            head, ends = model.score, attention_mask
        else:
            logits: Tensor = model(**given).logits.float()
            return logits
        states = model.base_model(**given)[0]
        return torch.as_tensor(head(pooling.last(states, ends).to(states.dtype))).float()


def _shifted(ids: Tensor, mask: Tensor, config: Any) -> Tensor:
    """What the decoder of BART or T5 reads. transformers' own slice would hold the export to three tokens or more."""
    places, first = torch.arange(ids.shape[1]), config.decoder_start_token_id
    if config.model_type in ("mbart", "plbart"):
        first = (ids * (places == mask.sum(1, keepdim=True) - 1)).sum(1, keepdim=True)
    return torch.where(places == 0, first, ids.index_select(1, (places - 1).clamp(min=0)))


@dataclass(frozen=True)
class Built:
    module: Rows
    settings: Settings
    input_names: list[str]
    files: dict[str, bytes]  # of a compiled folder, beside the settings
    folder: Path  # of the model of transformers

    def in_eager(self) -> Any:
        """The runtime's model, on this module."""

        def run(arrays: Mapping[str, Array]) -> Array:
            with torch.no_grad(), emulate():
                return np.asarray(self.module(**{name: torch.from_numpy(arrays[name]) for name in self.input_names}))

        return models.BY_TASK[self.settings.task](self.settings, self.files, run)

    def inputs(self, texts: list[Tokens]) -> dict[str, Tensor]:
        arrays = batches.padded(texts, self.settings.pad_token or 0)
        return {name: torch.from_numpy(arrays[name]) for name in self.input_names}

    def example(self, lengths: tuple[int, ...]) -> list[Tokens]:
        """Random tokens. Each text ends as the tokenizer ends one, since some heads read that token."""
        generator, vocabulary = torch.Generator().manual_seed(0), self.settings.vocabulary
        end = getattr(self.module.whole.config, "eos_token_id", None)
        ends = [end] if isinstance(end, int) and 0 <= end < vocabulary else []
        sizes = ((min(length, self.settings.longest),) for length in lengths)
        drawn = (torch.randint(vocabulary // 2, vocabulary, size, generator=generator).tolist() for size in sizes)
        return [Tokens([*ids[len(ends) :], *ends]) for ids in drawn]


def check_config(task: str, folder: Path, quantize: str | None) -> None:
    Description.read(folder, task)
    whole.check_config(pipelines.transformer(folder), quantize)


def original(task: str, folder: Path, choices: Choices) -> Built:
    """Unquantised."""
    description, inner = Description.read(folder, task), pipelines.transformer(folder)
    model = whole.loaded(inner, description.model_class, choices)
    after = None if description.has_head else description.pooling()
    if after and "add_pooling_layer" in inspect.signature(type(model)).parameters:
        model.pooler = None
    text = tokenizer.of_texts(inner, description.transformer.get("do_lower_case", bool, default=False))
    has_types = text and TYPES in text.model_input_names and TYPES in inspect.signature(model.forward).parameters
    names = [IDS, MASK, *[TYPES] * bool(has_types), *[POOLED] * bool(after and not after.includes_prompt)]
    vocabulary, pad = len(model.get_input_embeddings().weight), getattr(model.config, "pad_token_id", None)
    found = Settings(
        "classification" if task == CLASSIFICATION else "embedding",
        description.longest(model, text, choices.context),
        vocabulary,
        0,
        pad if pad is not None and 0 <= pad < vocabulary else 0,
        getattr(text, "truncation_side", "right"),
        *description.prompts(),
    )
    files = {"tokenizer.json": text.backend_tokenizer.to_str().encode()} if text else {}
    built = Built(Rows(model, after), found, names, files, inner)
    with configs.refusals_explained(description.config), torch.no_grad(), emulate():
        found = _tried(built, folder)
    if task == CLASSIFICATION:
        named = model.config.id2label if description.has_head else {}
        labels = tuple(str(named.get(index, f"LABEL_{index}")) for index in range(found.width))
        found = dataclasses.replace(found, labels=labels, activation=description.activation(found.width))
    return dataclasses.replace(built, settings=found)


def _tried(built: Built, folder: Path) -> Settings:
    """Finds the width, and whether padding leaks, as into FNet's Fourier transform. A head must be the model's own."""
    texts = built.example((12, 3))
    together, alone = (built.module(**built.inputs(each))[-1] for each in (texts, texts[1:]))
    if not alone.isfinite().all():
        raise InputError(f"{folder} gives a NaN or an infinity; check its weights, or try dtype float32")
    allowed = whole.tolerance(built.module.whole)
    if built.module.pooling is None:
        own = built.module.whole(**built.inputs(texts[1:])).logits[0].float()
        if (own - alone).norm() > allowed * own.norm():
            raise UnsupportedProgramError(f"scaledmm does not run the head of {type(built.module.whole).__name__}")
    pad_token = built.settings.pad_token if (together - alone).norm() <= allowed * alone.norm() else None
    return dataclasses.replace(built.settings, width=len(alone), pad_token=pad_token)


def quantised(built: Built, choices: Choices) -> Built:
    """A head and a pooler see one row for each text, so quantising them would save no time."""
    model = built.module.whole
    body = "" if model.base_model is model else f"{model.base_model_prefix}."
    names = (name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear))
    heads = dict.fromkeys(name for name in names if not name.startswith(body) or "pooler" in name.split("."))
    samples = _samples(built, choices) if choices.calibration else None
    return dataclasses.replace(
        built, module=Rows(whole.quantised(model, choices.plan, samples, heads), built.module.pooling)
    )


def _samples(built: Built, choices: Choices) -> Iterator[Mapping[str, Tensor]]:
    """Each goes alone, so that no padding is counted. Of too many, some are taken evenly from first to last."""
    if choices.calibration == SELF:
        raise InputError("this model writes no text to calibrate itself on; give some of the texts that it will get")
    is_classifier, found = built.settings.task == CLASSIFICATION, built.settings
    inputs = [each for given in choices.calibration or () for each in settings.inputs_in(given, is_classifier)]
    texts = Reader(built.files, found).read(inputs, found.prompts.get(found.default_prompt or "", ""), cut=True)
    texts = [text for text in texts if text.ids]
    for text in texts[:: max(1, -(-sum(len(text.ids) for text in texts) // _MOST_CALIBRATION_TOKENS))]:
        yield {name: tensor for name, tensor in built.inputs([text]).items() if name != POOLED}


def program(task: str, folder: Path, choices: Choices, tokens: int | None = None) -> tuple[Trace, dict[str, bytes]]:
    """For any batch, or for one text that is padded to so many `tokens`. Also gives the files of its folder."""
    built = quantised(original(task, folder, choices), choices)
    longest = built.settings.longest
    inputs = built.inputs(built.example((tokens,) if tokens else _EXAMPLE_LENGTHS))
    sizes = {0: Dim("texts", min=1), 1: Dim("tokens", min=1, max=longest) if longest > 2 else Dim.AUTO}
    trace = whole.traced(built.module, inputs, None if tokens else dict.fromkeys(inputs, sizes))
    return trace, built.files | {settings.FILE: json.dumps(records.encode(built.settings)).encode()}
