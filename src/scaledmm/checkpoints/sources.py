"""From a folder name or a hub id to a checkpoint's folder."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable
from pathlib import Path

from scaledmm.core.fields import Fields
from scaledmm.errors import InputError
from scaledmm.runtime.artifact.folder import is_model

Source = str | os.PathLike[str]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PROGRAM_SUFFIXES = (".pt2", ".mlir")
# Data only: neither code nor pickles are fetched.
_DESCRIPTIONS = ("*.json", "chat_template.jinja", "additional_chat_templates/*.jinja")
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def is_checkpoint(source: Source) -> bool:
    """Whether this is a folder with a config.json, or could be a hub id. It reads no file and asks no hub."""
    return (Path(source) / "config.json").is_file() or _is_hub_id(source)


def _is_hub_id(source: Source) -> bool:
    if not isinstance(source, str) or source.endswith(_PROGRAM_SUFFIXES):
        return False
    return bool(_HUB_ID.fullmatch(source)) and not Path(source).exists()


def locate(source: Source, revision: str | None, check: Callable[[Path], None]) -> Path:
    """The folder of a checkpoint or of a compiled model. It is downloaded first if `source` is a hub id.

    `check` gets the folder before any weight is fetched, so that it can refuse the config.
    """
    if not isinstance(source, (str, os.PathLike)):
        raise InputError(f"a checkpoint is a folder or a hub id, not {type(source).__name__}")
    if revision is not None and not (isinstance(revision, str) and revision):
        raise InputError(f"revision is {revision!r}; it must name a branch, a tag or a commit")
    if revision and not _is_hub_id(source):
        raise InputError(f"{source} is not a hub id, and only those have a revision")
    folder = _download(str(source), revision, check) if _is_hub_id(source) else Path(source)
    if not folder.is_dir():
        raise InputError(f"{source} is neither a folder nor a hub id of the form owner/name")
    if not ((folder / "config.json").is_file() or is_model(folder)):
        raise InputError(f"{source} is not a checkpoint: it has no config.json")
    return folder


def weight_files(folder: Path) -> list[Path]:
    """The one file, or else the shards that the index names, as in transformers."""
    whole, index = folder / _WHOLE, folder / _INDEX
    if whole.exists():
        return [whole]
    if not index.exists():
        raise InputError(
            f"{folder} has no {whole.name} or {index.name}; pickled weights can run code, and are not read"
        )
    shards = Fields.read(index).child("weight_map")
    for tensor in shards.values:
        if Path(name := shards.get(tensor, str)).name != name:
            raise shards.invalid(tensor, f"is {name!r}, but must name a file in the checkpoint's folder")
    return [folder / name for name in sorted(set(shards.values.values()))]


def fingerprint(folder: Path) -> str:
    """Changes whenever a file that a compile may read does. Hashing the weights would take too long."""
    paths = sorted({*weight_files(folder), *(path for pattern in _DESCRIPTIONS for path in folder.glob(pattern))})
    found = {path.name: path.stat() for path in paths if path.exists()}
    stamps = [(name, file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns) for name, file in found.items()]
    return repr((folder.resolve(), stamps))


def _download(hub_id: str, revision: str | None, check: Callable[[Path], None]) -> Path:
    from scaledmm.checkpoints import hub

    folder = hub.fetch(hub_id, revision, _DESCRIPTIONS)
    if not (folder / "config.json").is_file():
        raise InputError(f"{hub_id} is not a checkpoint: it has no config.json")
    weights = weight_files(folder) if (folder / _INDEX).exists() else [folder / _WHOLE]
    if not all(path.exists() for path in weights):
        check(folder)
        hub.fetch(hub_id, folder.name, [glob.escape(path.name) for path in weights])  # the branch may have moved
    return folder
