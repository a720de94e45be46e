"""The list of modules in which sentence-transformers saves a model: a transformer, and what follows it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from scaledmm.core import documents, records
from scaledmm.errors import InputError, UnsupportedProgramError

MODULES, CONFIG = "modules.json", "config_sentence_transformers.json"
VOCABULARIES = ("*.model", "merges.txt", "vocab.txt")  # a tokenizer's class may read these, as well as JSON
MODULE_FILES = ("*.json", "*.safetensors", *VOCABULARIES)  # in the folder of a module
_LIBRARY = "sentence_transformers."


@dataclass(frozen=True)
class Module:
    type: str
    path: str = ""  # of its folder

    @property
    def kind(self) -> str:
        """The library has moved its classes about, and kept their names."""
        return self.type.rpartition(".")[2] if self.type.startswith(_LIBRARY) else self.type


def modules(folder: Path) -> tuple[Module, ...]:
    """None, for a checkpoint of transformers alone."""
    if not (file := folder / MODULES).exists():
        return ()
    listed = documents.read_json(file, list)
    found = records.decode(tuple[Module, ...], listed, str(file), ignore_unknown=True)
    for module in found:
        if (path := PurePosixPath(module.path)).is_absolute() or ".." in path.parts:
            raise InputError(f"{file} gives the path {module.path!r}, which must be in the checkpoint's folder")
    if not found or found[0].kind != "Transformer":
        first = found[0].type if found else "nothing"
        raise UnsupportedProgramError(f"{file} starts with {first}; scaledmm runs those that start with a Transformer")
    return found


def transformer(folder: Path) -> Path:
    """The folder of the model of transformers. The first releases put it in one of its own."""
    return folder / found[0].path if (found := modules(folder)) else folder


def nested_patterns(folder: Path) -> list[str]:
    """For the files in the modules' own folders."""
    paths = (PurePosixPath(module.path) for module in modules(folder))
    return [f"{path}/{pattern}" for path in paths if path.parts for pattern in MODULE_FILES]
