"""From a folder name or a hub id to a checkpoint's folder."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable
from pathlib import Path

from scaledmm.checkpoints.files import pipelines
from scaledmm.core.fields import Fields
from scaledmm.errors import InputError, UnsupportedProgramError
from scaledmm.runtime.artifact.folder import is_model

Source = str | os.PathLike[str]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PROGRAM_SUFFIXES = (".pt2", ".mlir", ".tosa")
# Data only: neither code nor pickles are fetched.
DESCRIPTIONS = ("*.json", "chat_template.jinja", "additional_chat_templates/*.jinja")
# Without one of these, a repository that has it would give other results. A tokenizer is missed only by texts.
_DECISIVE = (
    *("config.json", "generation_config.json", "hf_quant_config.json", "adapter_config.json"),
    *(pipelines.MODULES, pipelines.CONFIG, "sentence_*.json"),
)
WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
NAMED, _INDEX_SUFFIX = "transformers_weights", ".safetensors.index.json"


def is_checkpoint(source: Source) -> bool:
    """Whether this is a folder with a config.json, or could be a hub id. It reads no file and asks no hub."""
    return _is_described(Path(source)) or _is_hub_id(source)


def _is_described(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("config.json", pipelines.MODULES))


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
    if not (_is_described(folder) or is_model(folder)):
        raise InputError(f"{source} is not a checkpoint: it has no config.json")
    return folder


def weight_files(folder: Path) -> list[Path]:
    """The file that the config names, or the usual one, or else the shards that the index names, as in transformers."""
    config = Fields.read(folder / "config.json", optional=True)
    _refuse_other_files(folder, config)
    if named := _named_weights(config):
        return _shards(folder, folder / named) if named.endswith(_INDEX_SUFFIX) else [folder / named]
    whole, index = folder / WHOLE, folder / INDEX
    if whole.exists():
        return [whole]
    if not index.exists():
        raise InputError(
            f"{folder} has no {whole.name} or {index.name}; pickled weights can run code, and are not read"
        )
    return _shards(folder, index)


def _refuse_other_files(folder: Path, config: Fields) -> None:
    """With either of these, transformers may build another model than config.json and the weights describe."""
    if config.values.get("configuration_files"):
        suggestion = "copy the one that you mean over config.json"
        raise config.unsupported("configuration_files", "a choice of configs by version", suggestion)
    if (adapter := folder / "adapter_config.json").exists():
        raise UnsupportedProgramError(
            f"{adapter} describes a PEFT adapter, which scaledmm does not apply; "
            "merge it into the weights with merge_and_unload(), or remove that file to run the base model"
        )


def _named_weights(config: Fields) -> str | None:
    name: str | None = config.get(NAMED, str, default=None)
    if name is not None and not name.endswith((".safetensors", _INDEX_SUFFIX)):
        raise config.invalid(NAMED, f"is {name!r}, but only safetensors are read: pickled weights can run code")
    if name is not None and (Path(name).is_absolute() or ".." in Path(name).parts):
        raise config.invalid(NAMED, f"is {name!r}, but must name a file in the checkpoint's folder")
    return name


def _shards(folder: Path, index: Path) -> list[Path]:
    shards = Fields.read(index).child("weight_map")
    for tensor in shards.values:
        if Path(name := shards.get(tensor, str)).name != name:
            raise shards.invalid(tensor, f"is {name!r}, but must name a file in the checkpoint's folder")
    return [folder / name for name in sorted(set(shards.values.values()))]


def _download(hub_id: str, revision: str | None, check: Callable[[Path], None]) -> Path:
    from scaledmm.checkpoints.files import hub

    folder = hub.fetch(hub_id, revision, DESCRIPTIONS, _DECISIVE)
    if not _is_described(folder):
        raise InputError(f"{hub_id} is not a checkpoint: it has no config.json")
    vocabularies = () if (folder / "tokenizer.json").exists() else pipelines.VOCABULARIES
    if (nested := pipelines.nested_patterns(folder)) or vocabularies:
        needed = [*nested, "config.json"]  # the client warns if no file matches
        hub.fetch(hub_id, folder.name, [*vocabularies, *needed], needed)
    if pipelines.transformer(folder) != folder:
        return folder
    config = Fields.read(folder / "config.json")
    _refuse_other_files(folder, config)
    named = _named_weights(config)
    weights = weight_files(folder) if named or (folder / INDEX).exists() else [folder / WHOLE]
    if not all(path.exists() for path in weights):
        check(folder)
        _fetch_beside(hub_id, folder, weights if named else [folder / WHOLE])
        if not named and (folder / INDEX).exists():  # its shards count only if there is no whole file
            _fetch_beside(hub_id, folder, weight_files(folder))
    return folder


def _fetch_beside(hub_id: str, folder: Path, paths: list[Path]) -> None:
    """From the commit that `folder` is named by, as the branch may have moved."""
    from scaledmm.checkpoints.files import hub

    hub.fetch(hub_id, folder.name, [glob.escape(str(path.relative_to(folder))) for path in paths])
