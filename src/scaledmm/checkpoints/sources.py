"""From a folder name or a hub id to a checkpoint's folder."""

from __future__ import annotations

import os
import re
from pathlib import Path

from scaledmm.core.fields import Fields
from scaledmm.errors import InputError
from scaledmm.runtime.artifact.folder import is_model

Source = str | os.PathLike[str]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PROGRAM_SUFFIXES = (".pt2", ".mlir")
# Data only: neither code nor pickles are fetched.
_WANTED = ("*.json", "*.safetensors", "chat_template.jinja")
_UNWANTED = ("*/*", "consolidated*")


def is_checkpoint(source: Source) -> bool:
    """Whether this is a folder with a config.json, or could be a hub id. It reads no file and asks no hub."""
    return (Path(source) / "config.json").is_file() or _is_hub_id(source)


def _is_hub_id(source: Source) -> bool:
    if not isinstance(source, str) or source.endswith(_PROGRAM_SUFFIXES):
        return False
    return bool(_HUB_ID.fullmatch(source)) and not Path(source).exists()


def locate(source: Source) -> Path:
    """The folder of a checkpoint or of a compiled model. It is downloaded first if `source` is a hub id."""
    if not isinstance(source, (str, os.PathLike)):
        raise InputError(f"a checkpoint is a folder or a hub id, not {type(source).__name__}")
    folder = _download(str(source)) if _is_hub_id(source) else Path(source)
    if not folder.is_dir():
        raise InputError(f"{source} is neither a folder nor a hub id of the form owner/name")
    if not ((folder / "config.json").is_file() or is_model(folder)):
        raise InputError(f"{source} is not a checkpoint: it has no config.json")
    return folder


def weight_files(folder: Path) -> list[Path]:
    """The one file, or else the shards that the index names, as in transformers."""
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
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
    paths = sorted({*weight_files(folder), *(path for pattern in _WANTED for path in folder.glob(pattern))})
    found = {path.name: path.stat() for path in paths if path.exists()}
    stamps = [(name, file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns) for name, file in found.items()]
    return repr((folder.resolve(), stamps))


def _download(hub_id: str) -> Path:
    from huggingface_hub import snapshot_download

    from scaledmm.checkpoints.progress import DownloadBar

    wanted, unwanted = list(_WANTED), list(_UNWANTED)
    try:
        return Path(snapshot_download(hub_id, allow_patterns=wanted, ignore_patterns=unwanted, tqdm_class=DownloadBar))
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{hub_id} is not a folder, and could not be fetched from the hub: {reason}") from error
