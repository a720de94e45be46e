"""An embedding model, a classifier or an encoder-decoder against its checkpoint, on texts as they will come."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scaledmm.checkpoints import Choices
from scaledmm.checkpoints.files import tokenizer
from scaledmm.checkpoints.models import pretrained
from scaledmm.checkpoints.tasks import texts, translation
from scaledmm.core.fields import Fields
from scaledmm.errors import InputError
from scaledmm.evaluation import distances, language, originals, ranking
from scaledmm.evaluation import texts as samples
from scaledmm.evaluation.reports import DistanceReport, LanguageReport, Layer, Output, nan_first
from scaledmm.evaluation.subjects import Subject
from scaledmm.runtime import tensor_files
from scaledmm.runtime.texts.models import Classifier
from scaledmm.runtime.texts.settings import inputs_in

_TEXTS, _SOURCES, _NEW_TOKENS = 128, 32, 48  # the first two are of the default text


def of_texts(subject: Subject, folder: Path, inputs: Any, text: Any) -> DistanceReport:
    model = subject.opened
    has_pairs = isinstance(model, Classifier)
    if isinstance(inputs, distances.Files):
        raise InputError("this model is evaluated on lines of text; give them with --text, and leave --input out")
    if inputs is None:
        inputs = _lines(text, _TEXTS, has_pairs)
        is_reranker = text is None and has_pairs and len(model.labels) == 1
        inputs = list(itertools.pairwise(inputs)) if is_reranker else inputs
    inputs = inputs if isinstance(inputs, (str, tuple)) else list(inputs)
    task, name = ("classification", "logits") if has_pairs else ("embedding", "embeddings")
    built = texts.original(task, folder, Choices.of(context=model.max_length))
    pretrained.refuse_quantised(built.folder)

    def run(each: Any) -> Tensor:
        return torch.from_numpy(each.classify(inputs) if has_pairs else each.embed(inputs))

    original = built.in_eager()
    got, wanted = run(model), run(original)
    if got.shape != wanted.shape or not len(got):
        shapes = f"the model gives {list(got.shape)}, and the original {list(wanted.shape)}"
        raise InputError(f"{shapes}; give some texts, and the original that it was made from")

    def measured(name: str, ours: Tensor, theirs: Tensor) -> Output:
        return distances.measured([{name: ours}], [{name: theirs}])[0]

    outputs = [measured(name, got, wanted)]
    if not has_pairs:
        each = (measured("the farthest text", *rows) for rows in zip(got, wanted, strict=True))
        outputs.append(min(each, key=lambda output: nan_first(output.distance)))
    layers = _ranked(subject, built.module.whole, lambda: measured(name, run(original), wanted).distance)
    return DistanceReport(outputs[0].distance, outputs[0].cosine, tuple(outputs), layers)


def of_encoder_decoder(subject: Subject, folder: Path, inputs: Any, text: Any) -> LanguageReport:
    """Both models read the original's own greedy answer to each source."""
    kind = Fields.read(folder / "config.json").get("model_type", str)
    if kind not in translation.CLASSES:
        raise InputError(f"{folder} is no encoder-decoder; give the original that the model was made from")
    original = pretrained.loaded(folder, translation.CLASSES[kind])
    sources, model = _sources(folder, original, inputs, text), subject.opened
    most = min(_NEW_TOKENS, model._settings.context // 2)
    greedy = {"max_new_tokens": most, "min_length": 0, "num_beams": 1, "do_sample": False}
    with torch.no_grad(), pretrained.quietly():
        sources = [each if each.is_floating_point() else each[:, : model._source.longest] for each in sources]
        got = [model(each, decoder_input_ids=[[model._source.start]]) for each in sources[:1]]  # refuses a bad source
        answers = [original.generate(each, **greedy, return_dict_in_generate=True).sequences for each in sources]

        def logits(each: Any) -> list[Tensor]:
            results = (each(x, decoder_input_ids=ids[:, :-1]) for x, ids in zip(sources, answers, strict=True))
            return [getattr(result, "logits", result)[0] for result in results]

        def means(got: list[Tensor]) -> Tensor:
            return sum(map(language.sums_of, got, wanted, (ids[0, 1:] for ids in answers))) / tokens  # type: ignore[return-value]

        got, wanted, tokens = logits(model), logits(original), sum(ids.shape[1] - 1 for ids in answers)
        layers = _ranked(subject, original, lambda: means(logits(original))[0].item())
    return language.report(means(got), tokens, len(sources), layers)


def _sources(folder: Path, original: Any, inputs: Any, text: Any) -> list[Tensor]:
    """Each is a batch of one."""
    if isinstance(inputs, distances.Files):
        files = (tensor_files.read(path).values() for path in inputs.paths)
        return [x for file in files for each in file for x in torch.tensor(np.array(each.load())).split(1)]
    if isinstance(inputs, (Tensor, np.ndarray)):
        return list(torch.as_tensor(inputs).split(1))
    if original.main_input_name != "input_ids":
        raise InputError("Whisper is evaluated on the features of real speech; give them as the inputs (--input)")
    lines = _lines(text, _SOURCES, has_pairs=False) if inputs is None else inputs
    if not (isinstance(lines, list) and lines and all(isinstance(line, str) for line in lines)):
        raise InputError(f"inputs is {inputs!r:.80}; it must be a list of texts, or token ids [sources, tokens]")
    if (tokenize := tokenizer.of_texts(folder)) is None:
        raise InputError("the original has no tokenizer; save one beside it, or give token ids as the inputs")
    return [torch.tensor([tokenize(line, verbose=False).input_ids]) for line in lines]


def _lines(text: Any, count: int, has_pairs: bool) -> list[Any]:
    if text is None:
        return samples.sentences(count)
    if not isinstance(text, (str, Path)):
        raise InputError(f"text is {text!r:.80}; it must be a string or a Path, with an input on each line")
    return inputs_in(samples.string(text), has_pairs)


def _ranked(subject: Subject, original: torch.nn.Module, harm: Callable[[], float]) -> tuple[Layer, ...]:
    if not subject.ranked:
        return ()
    with originals.in_inference():
        return ranking.one_at_a_time(ranking.pairs(subject.quantised_module(), original), harm)
