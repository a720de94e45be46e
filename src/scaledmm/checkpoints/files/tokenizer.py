"""A checkpoint's tokenizer, as files that give transformers' ids without transformers."""

from __future__ import annotations

from pathlib import Path

import transformers

from scaledmm.core.fields import Fields

_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


def text_files(folder: Path, scratch: Path) -> dict[str, Path]:
    """By their names in a compiled folder.

    transformers does not take tokenizer.json as it is: a tokenizer's class sets its own rules for spaces, and adds the
    tokens that only other files declare. What it saves again holds all of that.
    """
    source = scratch if (folder / "tokenizer.json").is_file() and _saved_again(folder, scratch) else folder
    return {name: source / name for name in _FILES if (source / name).is_file()}


def _saved_again(folder: Path, output: Path) -> bool:
    processor = Fields.read(folder / "chat_template.json", optional=True)  # older models with a vision tower have one
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception:  # it needs the checkpoint's code, or transformers cannot read it; logits need no tokenizer
        return False
    tokenizer.chat_template = tokenizer.chat_template or processor.get("chat_template", str, default=None)
    tokenizer.save_pretrained(output, save_jinja_files=False)
    return True
