"""`scaledmm.evaluate`: how far a quantised model is from the original that it was made from."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from scaledmm.errors import InputError
from scaledmm.evaluation import distances, language, originals, subjects
from scaledmm.evaluation.reports import DistanceReport, LanguageReport

__all__ = ["evaluate"]


def evaluate(
    model: Any,
    against: Any,
    inputs: Any = None,
    *,
    text: str | os.PathLike[str] | Sequence[int] | None = None,
    layers: bool | dict[str, str] = False,
    rank: bool = False,
    window: int | None = None,
    windows: int | None = None,
    **options: Any,
) -> LanguageReport | DistanceReport:
    """Compares a model with its unquantised original: on `inputs`, or else as a language model on a text.

    Args:
        model: A compiled model or its folder, a checkpoint, a quantised module, a `.pt2` file, or any function that is
            called as the original is.
        against: The original: a module, an `ExportedProgram`, a `.pt2` file, or a checkpoint's folder or hub id.
        inputs: One call's arguments, as a tuple or as a dict by name, or a list of such calls. For an embedding
            model, a classifier or an encoder-decoder, a list of its texts, or Whisper's features.
        text: A string, a `Path` to a UTF-8 file, or token ids. By default, Python's language reference. Those
            models take each line as an input.
        layers: True also ranks the quantised layers by the harm that each does alone. That needs a checkpoint or a
            quantised module as `model`. A dict is the option of `from_pretrained`.
        rank: As `layers=True`, for use beside such a dict.
        window: The tokens in one window of the text. By default 512, or a context that is shorter.
        windows: How many windows are taken, evenly from the text. By default 8.
        options: For a checkpoint, those of `from_pretrained`, such as `quantize`. For a folder, those of `load`.

    Returns:
        A report that prints as a table. It has `kl` and `perplexity` for a text, and `distance` for inputs.
    """
    if not isinstance(layers, bool):
        options["layers"] = layers
    subject = subjects.Subject(model, options, ranked=rank or layers is True)
    if subject.has_a_task_of_its_own:
        from scaledmm.evaluation import tasks  # imports transformers

        if window is not None or windows is not None or (inputs is not None and text is not None):
            raise InputError("this model is evaluated on inputs, or on the lines of a text, with no windows; give one")
        if not isinstance(against, (str, os.PathLike)):
            raise InputError("the original of this model is its checkpoint; give that one's folder or hub id")
        folder = originals.folder_of(against, subject.revision_of(against))
        compared = tasks.of_encoder_decoder if callable(subject.opened) else tasks.of_texts
        return compared(subject, folder, inputs, text)
    if inputs is None:
        subject.check_is_language_model()
        original = originals.LanguageModel(against, subject.revision_of(against))
        return language.compared(subject, original, text, window, windows)
    if any(each is not None for each in (text, window, windows)):
        raise InputError("a text and its windows are for a language model, and inputs for any other; give only one")
    return distances.compared(subject, against, inputs)
