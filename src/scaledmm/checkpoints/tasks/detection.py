"""Which task a checkpoint's own files give it. This imports no torch, since the cache's key depends on it."""

from __future__ import annotations

from pathlib import Path

from scaledmm.checkpoints.files import pipelines
from scaledmm.core.fields import Fields

GENERATION, EMBEDDING, CLASSIFICATION = "generation", "embedding", "classification"
CLASSIFIER = "ForSequenceClassification"
_OF_THE_LIBRARY = {"SentenceTransformer": EMBEDDING, "CrossEncoder": CLASSIFICATION}  # by its `model_type`
_BODIES = ("Model", "ForMaskedLM", "ForPreTraining")  # which sentence-transformers embeds with
_WRITERS = ("HeadModel", "HeadsModel", "MarianMTModel", "EncoderDecoderModel")  # though their names end so too
_OTHER_HEADS = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")


def own_task(folder: Path) -> str:
    if pipelines.modules(folder):
        return library_task(folder)
    config = Fields.read(folder / "config.json")
    named = next(iter(config.items("architectures", str, default=[])), "")
    if named.endswith(_OTHER_HEADS):
        raise config.unsupported("architectures", "this head", "any module goes through scaledmm.compile")
    if named.endswith(CLASSIFIER):
        return CLASSIFICATION
    return EMBEDDING if named.endswith(_BODIES) and not named.endswith(_WRITERS) else GENERATION


def library_task(folder: Path) -> str:
    """Of a model of sentence-transformers. One that gives many vectors, or sparse ones, is refused."""
    config = Fields.read(folder / pipelines.CONFIG, optional=True)
    if (kind := config.get("model_type", str, default="SentenceTransformer")) not in _OF_THE_LIBRARY:
        raise config.unsupported("model_type", "this kind of model", f"it runs {' and '.join(_OF_THE_LIBRARY)}")
    return _OF_THE_LIBRARY[kind]
