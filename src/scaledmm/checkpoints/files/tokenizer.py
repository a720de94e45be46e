"""A checkpoint's tokenizer, as files that give transformers' ids without transformers."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import transformers
from tokenizers import normalizers

from scaledmm.checkpoints.files.pipelines import VOCABULARIES
from scaledmm.core.fields import Fields
from scaledmm.errors import InputError, UnsupportedProgramError
from scaledmm.runtime.llm.settings import TOKENIZER_FILES


def text_files(folder: Path, scratch: Path) -> dict[str, Path]:
    """By their names in a compiled folder.

    transformers does not take tokenizer.json as it is: a tokenizer's class sets its own rules for spaces, and adds the
    tokens that only other files declare. What it saves again holds all of that.
    """
    if not (folder / "tokenizer.json").is_file():
        return {}
    processor = Fields.read(folder / "chat_template.json", optional=True)  # older models with a vision tower have one
    tokenizer = loaded(folder)
    tokenizer.chat_template = tokenizer.chat_template or processor.get("chat_template", str, default=None)
    tokenizer.save_pretrained(scratch, save_jinja_files=False)
    return {name: scratch / name for name in TOKENIZER_FILES if (scratch / name).is_file()}


def of_texts(folder: Path, lowers: bool = False) -> Any:
    """None if there is no tokenizer. Its `backend_tokenizer` alone gives the same ids, and neither cuts nor pads."""
    if not any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", "vocab.json", *VOCABULARIES)):
        return None
    tokenizer = loaded(folder)
    if not tokenizer.is_fast or tokenizer.split_special_tokens:
        raise UnsupportedProgramError(
            f"{folder} has a {type(tokenizer).__name__}, which the tokenizers library cannot run alone; "
            "compile a copy without its files, and pass token ids"
        )
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    if lowers:
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    return tokenizer


def loaded(folder: Path) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # transformers and tokenizers raise every kind
        raise InputError(
            f"transformers cannot load the tokenizer of {folder} without running its code, or at all ({error}); "
            "mend its files, or compile a copy without tokenizer.json and pass token ids"
        ) from error
