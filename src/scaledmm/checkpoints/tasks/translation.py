"""Generating from a source: the two functions of an encoder-decoder, such as T5, BART or Whisper."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim
from transformers.models.auto import modeling_auto

from scaledmm.checkpoints.choices import SELF, Choices
from scaledmm.checkpoints.files import tokenizer
from scaledmm.checkpoints.models import configs, halves, whole
from scaledmm.core import records
from scaledmm.core.fields import Fields
from scaledmm.core.signature import MAIN
from scaledmm.errors import InputError
from scaledmm.importer.graphs.trace import Trace
from scaledmm.ops.cached import MOST_TOKENS
from scaledmm.quantisation.conversions import INT8_HEAD
from scaledmm.reference.emulation import emulate
from scaledmm.runtime.llm import options, settings
from scaledmm.runtime.llm.settings import Settings, Source, Speech
from scaledmm.runtime.texts.settings import inputs_in

CLASSES = {**modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, "whisper": "WhisperForConditionalGeneration"}
_TESTED = ("bart", "t5", "whisper")  # any other family has a trial
_USUAL_CONTEXT = 2048  # of a model whose positions are relative, and so have no end
_EXAMPLE_SOURCE, _EXAMPLE_TOKENS = 24, 5
_CALIBRATION_TEXTS, _CALIBRATION_TOKENS = 128, 32


@dataclass(frozen=True)
class Built:
    model: Any  # with its caches
    settings: Settings
    source: Source

    def example(self) -> tuple[Tensor, Tensor]:
        """A source, and the first tokens of the decoder."""
        generator, vocabulary = torch.Generator().manual_seed(0), self.settings.vocabulary
        sizes = min(_EXAMPLE_SOURCE, self.source.longest), min(_EXAMPLE_TOKENS, self.settings.context)
        source, ids = (torch.randint(vocabulary // 2, vocabulary, (size,), generator=generator) for size in sizes)
        return torch.randn(self.source.features, generator=generator) if self.source.features else source, ids

    def both(self) -> halves.Both:
        return halves.Both(self.model, self.source.longest if self.source.features else len(self.example()[0]))


def is_encoder_decoder(config: Fields) -> bool:
    """The decoder of some of these families is also published alone."""
    named = config.items("architectures", str, default=[])
    is_causal = any(name.endswith("ForCausalLM") for name in named)
    return config.get("model_type", str) in CLASSES and not is_causal


def built(folder: Path, choices: Choices) -> Built:
    config = Fields.read(folder / "config.json")
    model = whole.loaded(folder, CLASSES[kind := config.get("model_type", str)], choices)
    with configs.refusals_explained(config), torch.no_grad(), emulate():
        source, context = _source(folder, model, choices.context), _context(model, choices.context)
        head = next(name for name, each in model.named_modules() if each is model.get_output_embeddings())
        samples = _samples(folder, model, choices, source, context) if choices.calibration else None
        chosen = whole.quantised(model, choices.plan, samples, {head: INT8_HEAD if choices.head else None})

        def with_caches(model: Any, rows: int | None) -> Built:
            sizes = halves.give_caches(model, source.longest, context, rows), MOST_TOKENS
            tokens, defaults = settings.special_tokens(folder), options.of_checkpoint(folder)
            found = Settings(context, model.config.vocab_size, *tokens, *sizes, defaults=defaults, source=source)
            return Built(model, found, source)

        if kind in _TESTED:
            return with_caches(chosen, choices.rows)
        example = Built(model, Settings(context, model.config.vocab_size, (), None), source).example()
        wanted = model(example[0][None], decoder_input_ids=example[1][None]).logits[0].float()
        tried = with_caches(model, choices.rows)
        error = (tried.both()(*example)[0] - wanted).norm() / wanted.norm()
        if not error < whole.tolerance(model):
            raise config.unsupported("model_type", f"this family, whose logits would be off by {error:.2g}")
        return tried if chosen is model else with_caches(chosen, choices.rows)


def _context(model: Any, given: int | None, name: str = "max_target_positions") -> int:
    own = getattr(model.config, name, None) or getattr(model.config, "max_position_embeddings", None)
    own = own if hasattr(model.get_decoder(), "embed_positions") else None
    if given and own and given > own:
        raise InputError(f"context is {given}, past the model's own {own} tokens; give at most that")
    return int(given or own or _USUAL_CONTEXT)


def _source(folder: Path, model: Any, context: int | None) -> Source:
    config = model.config
    own = Fields.read(folder / options.CONFIG, optional=True)
    older = Fields.read(folder / "config.json")
    keys = ((fields, key) for key in ("decoder_start_token_id", "bos_token_id") for fields in (own, older))
    start = next((fields.get(key, int) for fields, key in keys if fields.values.get(key) is not None), None)
    if start is None or not 0 <= start < config.vocab_size:
        raise older.invalid("decoder_start_token_id", f"is {start}, but must be a token of the vocabulary")
    if model.main_input_name == "input_ids":
        return Source(start, _context(model, context, "max_position_embeddings"))
    features = config.num_mel_bins, 2 * config.max_source_positions
    return Source(start, config.max_source_positions, features, _speech(own, older))


def _speech(own: Fields, older: Fields) -> Speech:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    own.refuse({"return_timestamps": "Whisper's timestamps"})
    codes = {token.strip("<|>"): index for token, index in own.get("lang_to_id", dict[str, int], default={}).items()}
    names = {name: codes[code] for name, code in TO_LANGUAGE_CODE.items() if code in codes}
    pairs = tuple[tuple[int, int | None], ...]
    place = own if own.values.get("forced_decoder_ids") is not None else older
    forced = place.get("forced_decoder_ids", pairs, default=[])
    if [position for position, _ in forced] != list(range(1, len(forced) + 1)):
        raise place.unsupported("forced_decoder_ids", "forced tokens that do not follow the first in a row")
    return Speech(
        codes | names,
        own.get("task_to_id", dict[str, int], default={}),
        tuple(token for _, token in forced),
        own.get("no_timestamps_token_id", int, default=None),
        *(own.get(key, str, default=None) for key in ("language", "task")),
    )


def _samples(
    folder: Path, model: Any, choices: Choices, source: Source, context: int
) -> Iterator[Mapping[str, Tensor]]:
    """Each line is a source, and the decoder gets the model's own answer to it."""
    if source.features or choices.calibration == SELF:
        raise InputError("an encoder-decoder is calibrated on texts that it will get, and Whisper not at all")
    lines = [line for given in choices.calibration or () for line in inputs_in(given, has_pairs=False)]
    text = tokenizer.of_texts(folder) if any(isinstance(line, str) for line in lines) else None
    for line in lines[:: -(-len(lines) // _CALIBRATION_TEXTS)]:
        ids = text(line, verbose=False).input_ids if text and isinstance(line, str) else line
        if not all(isinstance(token, int) and 0 <= token < model.config.vocab_size for token in ids):
            raise InputError(f"the calibration holds {line!r:.60}; give texts, with a tokenizer, or the model's tokens")
        given = torch.tensor([ids[: source.longest]])
        most = min(_CALIBRATION_TOKENS, context - 1)
        answer = model.generate(given, max_new_tokens=most, min_length=0, num_beams=1, do_sample=False, use_cache=True)
        yield {"input_ids": given, "decoder_input_ids": answer}


def trace(folder: Path, choices: Choices) -> Trace:
    found = built(folder, choices)
    return whole.traced(found.both(), dict(zip(("source", "decoder_input_ids"), found.example(), strict=True)), None)


def program(folder: Path, choices: Choices) -> tuple[dict[str, Trace], dict[str, bytes]]:
    found = built(folder, choices)
    (source, ids), longest = found.example(), found.source.longest
    places, rows = torch.arange(len(ids)), torch.zeros_like(ids)
    length = None if found.source.features else {0: Dim("source", min=1, max=longest) if longest > 2 else Dim.AUTO}
    given = {"source": source, "sequence": rows[:1]}
    encode = whole.traced(halves.Encode(found.model), given, {"source": length, "sequence": None})
    given = {"input_ids": ids, "positions": places, "sequences": rows, "wanted": places, "source_ends": rows}
    sizes = dict.fromkeys(given, {0: Dim("tokens", min=1)}) | {"wanted": {0: Dim("wanted", min=1)}}  # noqa: RUF024
    decode = whole.traced(halves.Decode(found.model), given, sizes)
    with tempfile.TemporaryDirectory(prefix="scaledmm-") as scratch:
        files = {name: path.read_bytes() for name, path in tokenizer.text_files(folder, Path(scratch)).items()}
    files[settings.FILE] = json.dumps(records.encode(found.settings)).encode()
    return {settings.ENCODE: encode, MAIN: decode}, files
