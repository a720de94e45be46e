"""A language model against its original, by the distribution of each next token."""

from __future__ import annotations

import functools
import numbers
from typing import Any

import torch
from torch import Tensor

from scaledmm.core.progress import Progress
from scaledmm.errors import InputError
from scaledmm.evaluation import originals, ranking
from scaledmm.evaluation.reports import LanguageReport, Layer
from scaledmm.evaluation.subjects import Subject
from scaledmm.evaluation.texts import Text
from scaledmm.runtime.llm.language_model import LanguageModel

_WINDOW, _WINDOWS = 512, 8
_LEAST_DEFAULT_WINDOW = 32  # in a shorter one, most tokens are guessed from next to nothing
_TOKENS_AT_ONCE = 16  # so that no second copy of a window's logits is made
_RANKED_LENGTH = 128  # each text gives one sample of a layer's harm, so ranking takes shorter ones, and more


def compared(
    subject: Subject, original: originals.LanguageModel, given: Any, window: int | None, windows: int | None
) -> LanguageReport:
    window, count = _count("window", window, 2), _count("windows", windows, 1) or _WINDOWS
    text = Text.of(given, original.tokenizer)
    module, model = original.module, subject.opened
    _check_vocabulary(model, module, text)
    length = _length(window, model, module)
    rows = text.windows(length, count)
    layers: tuple[Layer, ...] = ()
    with originals.in_inference(model, module):
        if subject.ranked:
            texts = text.windows(min(length, _RANKED_LENGTH), 2 * count)
            batches = texts.split(max(1, length // _RANKED_LENGTH))
            run = functools.partial(_logits, module)
            layers = ranking.by_estimate(ranking.pairs(subject.quantised_module(), module), run, batches)
        totals = torch.zeros(4, dtype=torch.float64)
        with Progress() as progress:
            progress.stage("evaluating", 0)
            for row in rows.split(1):
                totals += sums_of(_logits(model, row)[0], _logits(module, row)[0], row[0, 1:])
                progress.advance(100 / len(rows))
    return report(totals / rows[:, 1:].numel(), rows[:, 1:].numel(), len(rows), layers)


def report(means: Tensor, tokens: int, windows: int, layers: tuple[Layer, ...]) -> LanguageReport:
    """From the means of what `sums_of` gives."""
    kl, loss, original_loss, agreement = means
    perplexities = loss.exp().item(), original_loss.exp().item()
    return LanguageReport(kl.clamp(min=0).item(), *perplexities, agreement.item(), tokens, windows, layers)


def _logits(model: Any, ids: Tensor) -> Tensor:
    """Of every token but the last, which has no next one."""
    result = model(ids.to(getattr(model, "device", "cpu")))
    logits = getattr(result, "logits", result)
    if getattr(logits, "shape", ())[:-1] != ids.shape:
        raise InputError(f"{type(model).__name__} gives no logits [batch, tokens, vocabulary]; give it inputs instead")
    return torch.as_tensor(logits)[:, :-1].cpu()


def sums_of(got: Tensor, wanted: Tensor, following: Tensor) -> Tensor:
    """Over the tokens: KL, each model's loss, and whether their likeliest tokens agree."""
    if got.shape != wanted.shape:
        raise _other_vocabulary(f"the model has {got.shape[1]} tokens, and the original {wanted.shape[1]}")
    sums = torch.zeros(4, dtype=torch.float64)
    for ours, theirs, tokens in zip(*(x.split(_TOKENS_AT_ONCE) for x in (got, wanted, following)), strict=True):
        log_q, log_p = ours.float().log_softmax(1), theirs.float().log_softmax(1)
        kl = (log_p.exp() * (log_p - log_q)).masked_fill_(log_p.isneginf(), 0)
        losses = (-log.gather(1, tokens[:, None]) for log in (log_q, log_p))
        sums += torch.tensor([x.sum().item() for x in (kl, *losses, ours.argmax(1) == theirs.argmax(1))])
    return sums


def _check_vocabulary(model: Any, original: Any, text: Text) -> None:
    size = _setting(original, "vocab_size")
    if size and (own := _setting(model, "vocab_size")) and own != size:
        raise _other_vocabulary(f"the model has {own} tokens, and the original {size}")
    if outside := [token for token in text.tokens if size and not 0 <= token < size]:
        raise InputError(f"the text holds the token {outside[0]}, outside the vocabulary of {size} tokens")
    has_tokenizer = isinstance(model, LanguageModel) and "tokenizer.json" in model._decoder.executable.folder.contents
    if has_tokenizer and text.source and model._decoder.tokenizer.encode(text.source, False) != text.tokens:
        raise _other_vocabulary("the two tokenizers give the text other ids")


def _other_vocabulary(how: str) -> InputError:
    return InputError(f"the vocabularies differ: {how}; the original is the checkpoint that the model was made from")


def _length(window: int | None, *models: Any) -> int:
    context = min(filter(None, (_setting(model, "max_position_embeddings") for model in models)), default=None)
    if context is None:
        return window or _WINDOW
    if context < (least := window or _LEAST_DEFAULT_WINDOW):
        raise InputError(
            f"the context of {context} tokens is too short for a window of {least}; "
            f"compile with a longer one, or set the window to {context} (--window)"
        )
    return window or min(_WINDOW, context)


def _setting(model: Any, name: str) -> int | None:
    """By its name in transformers. A plain function has none."""
    if isinstance(model, LanguageModel):
        return {"vocab_size": model._settings.vocabulary, "max_position_embeddings": model._settings.context}[name]
    config: Any = getattr(model, "config", None)
    return getattr(config.get_text_config(), name, None) if hasattr(config, "get_text_config") else None


def _count(name: str, value: Any, least: int) -> int | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least):
        raise InputError(f"{name} is {value!r}; it must be an integer of at least {least}")
    return None if value is None else int(value)
