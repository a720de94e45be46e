"""What a compiled folder needs to embed or to classify, beside its module and its tokenizer."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from scaledmm.core import documents, records
from scaledmm.runtime.artifact.folder import Folder

FILE = "task.json"
# The module's inputs, each int64 [texts, tokens]. It has the last two only if it needs them.
IDS, MASK, TYPES, POOLED = "input_ids", "attention_mask", "token_type_ids", "pooling_mask"
Activation = Literal["identity", "sigmoid", "softmax", "tanh"]


@dataclass(frozen=True)
class Settings:
    task: Literal["embedding", "classification"]
    longest: int  # the most tokens of one text, with its prompt and its special tokens
    vocabulary: int
    width: int  # of a text's result
    pad_token: int | None  # None if padding would change a result, so that only texts of one length go together
    truncation_side: Literal["left", "right"] = "right"
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None  # a name
    labels: tuple[str, ...] = ()
    activation: Activation = "identity"  # from a classifier's logits to its scores


def of_folder(folder: Folder) -> Settings | None:
    if FILE not in folder.contents:
        return None
    what = str(folder.path / FILE)
    return records.decode(Settings, documents.parse_json(folder.contents[FILE][:], what), what, ignore_unknown=True)


def inputs_in(given: Any, has_pairs: bool) -> list[Any]:
    """A text's lines that are not blank. Where pairs are taken, a tab parts the two of one."""
    if not isinstance(given, str):
        return [given]
    return [as_input(line, has_pairs) for line in given.split("\n") if line.strip()]


def as_input(line: str, has_pairs: bool) -> str | tuple[str, str]:
    first, tab, second = line.partition("\t")
    return (first, second) if tab and has_pairs else line
