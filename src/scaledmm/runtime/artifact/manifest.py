"""`manifest.json`: what a compiled folder holds, what it needs, and how it is called."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from scaledmm import __version__
from scaledmm.core import documents, expressions, records
from scaledmm.core.signature import MAIN, Function, Purpose, Signature, TensorSpec, Tree, with_small_sizes
from scaledmm.errors import InputError

FORMAT = "scaledmm"
FORMAT_VERSION = 3
MANIFEST, MODULE, WEIGHTS = "manifest.json", "module.vmfb", "weights.safetensors"
PROGRAM = "program.mlir"  # in place of the module, where a compile stopped after a stage
ID_KEY, ID_LENGTH = "scaledmm_compile_id", 32  # in the weights' metadata
_WRONG = "a field is wrong"
SUGGESTION = "copy the whole folder again, or compile the model again"


@dataclass(frozen=True)
class Requirements:
    """The target, as far as it concerns running."""

    name: str
    backend: Literal["cpu", "cuda", "rocm", "vulkan"]
    features: tuple[str, ...]


@dataclass(frozen=True)
class File:
    size: int
    sha256: str  # of the weights: only what follows the header


@dataclass(frozen=True)
class Launch:
    """What `inspect` cannot read from a GPU kernel's code."""

    grid: str
    shared_bytes: int


@dataclass(frozen=True)
class Manifest:
    compile_id: str  # the weights' header holds it too
    target: Requirements
    versions: dict[str, str]
    files: dict[str, File]
    weights_header_sha256: str
    functions: dict[str, Function]
    calls: tuple[dict[str, Any], ...] = ()
    state: tuple[TensorSpec, ...] = ()  # formats 1 and 2 do not list theirs
    launches: dict[str, Launch] = field(default_factory=dict)  # of the GPU kernels that are ours, by name

    def signatures(self) -> dict[str, Signature]:
        """Of the functions that a user calls."""
        return {name: function.signature for name, function in self.functions.items() if function.form_of is None}

    def function(self, name: str | None = None) -> str:
        """The name of one of those. Without a name, that is `main`, or the only one."""
        names = list(self.signatures())
        chosen = name if name is not None else names[0] if len(names) == 1 else MAIN
        if chosen not in names:
            raise InputError(
                f"the model has no function {chosen!r}; name one of {', '.join(names)}, as in "
                f"model.functions[{names[0]!r}] or scaledmm run --function {names[0]}"
            )
        return chosen

    def forms(self, name: str) -> dict[Purpose, str]:
        return {each.made_for: form for form, each in self.functions.items() if name in (form, each.form_of)}

    def text(self) -> str:
        document = {"format": FORMAT, "format_version": FORMAT_VERSION, **records.encode(self)}
        return json.dumps({**document, "checksum": checksum(document)}, indent=1) + "\n"


def checksum(document: dict[str, Any]) -> str:
    """Of the values, so that a change of spacing, key order or line ends is no damage."""
    values = {key: value for key, value in document.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def compile_id(module_sha256: str, weights_sha256: str) -> str:
    return hashlib.sha256((module_sha256 + weights_sha256).encode()).hexdigest()[:ID_LENGTH]


def is_plain_name(name: str) -> bool:
    """Whether `name` is a file in the folder itself."""
    return name.isprintable() and name not in ("", ".", "..") and not set(name) & set("/\\:")


def read(path: Path) -> Manifest:
    try:
        document = documents.read_json(path)
    except InputError as error:
        raise InputError(f"{error}; {SUGGESTION}") from None
    if document.get("format") != FORMAT:
        raise InputError(f"{path} is not the manifest of a compiled model; give a folder that `scaledmm compile` wrote")
    if stage := document.get("stage"):
        raise InputError(f"{path.parent} stopped after the stage {stage}; give it to `scaledmm compile` to finish it")
    version = document.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and scaledmm {__version__} reads up to {FORMAT_VERSION}; "
            "upgrade scaledmm, or compile the model again with this version"
        )
    try:
        current = document if version == FORMAT_VERSION else _migrated(document)
        manifest = records.decode(Manifest, current, _WRONG, ignore_unknown=True)
        _check_files(manifest)
        if document.get("checksum") != checksum(document):
            raise ValueError("its checksum does not match")
        _check_functions(manifest)
    except (InputError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged or was edited ({error}); {SUGGESTION}") from None
    return manifest


@dataclass(frozen=True)
class _BeforeFormat3:
    """One function, `main`, and the names of its copies. Format 1 names none, and may have this one."""

    versions: dict[str, str]
    signature: Signature
    entry_points: dict[str, str | None] = field(default_factory=lambda: {"decode": "main_single"})


def _migrated(document: dict[str, Any]) -> dict[str, Any]:
    """A manifest of format 1 or 2, as one of today."""
    old = records.decode(_BeforeFormat3, document, _WRONG, ignore_unknown=True)
    signature = old.signature
    # Of a program without its module, release 0.1 stored the traced sizes alone, without 0 and 1.
    if old.versions.get("scaledmm") == "0.1.0" and len(signature.traced) == 1 and not signature.other_branches:
        signature = replace(signature, traced=(with_small_sizes(signature.traced[0]),))
    purposes: dict[str, Purpose] = {"few_rows": "few rows", "decode": "one token"}
    forms = {
        name: Function(signature, each, MAIN) for key, each in purposes.items() if (name := old.entry_points.get(key))
    }
    return document | {"functions": records.encode({MAIN: Function(signature), **forms})}


def _check_files(manifest: Manifest) -> None:
    for name in manifest.files:
        if not is_plain_name(name):
            raise ValueError(f"it names the file {name!r}, which is outside its folder")
    if not {MODULE, WEIGHTS} <= manifest.files.keys():
        raise ValueError(f"it does not list {MODULE} and {WEIGHTS}")


def _check_functions(manifest: Manifest) -> None:
    called = manifest.signatures()
    if not called or not all(
        each.form_of is None if each.made_for == "any call" else each.form_of in called
        for each in manifest.functions.values()
    ):
        raise ValueError("its functions do not fit their forms")
    for signature in called.values():
        _check_signature(signature)


def _check_signature(signature: Signature) -> None:
    arguments, results = list(signature.arguments.walk()), list(signature.result.walk())
    for nodes, specs in (arguments, signature.inputs), (results, signature.outputs):
        if sum(node.kind == "tensor" for node in nodes) != len(specs) or not all(map(_is_well_formed, nodes)):
            raise ValueError("its arguments or results do not fit its tensors")
    named = signature.arguments.kind == "dict" and 0 <= signature.positional <= len(signature.arguments.keys)
    if not named or any(node.kind == "size" for node in arguments):
        raise ValueError("its arguments are impossible")
    sizes = [size for spec in signature.inputs for size in spec.shape]
    regions = [condition for region in (*signature.traced, *signature.other_branches) for condition in region]
    for text in (*sizes, *signature.guards, *regions, *(node.value for node in results if node.kind == "size")):
        if isinstance(text, str):
            expressions.parse(text)
            if not expressions.symbols(text) <= signature.sources().keys():
                raise ValueError(f"no input gives the symbols of {text}")
    if any(type(size) is not int or size < 0 for shape in signature.example_shapes() for size in shape):
        raise ValueError("the shapes of its inputs are impossible")


def _is_well_formed(node: Tree) -> bool:
    if node.kind in ("dict", "record"):
        return len(set(node.keys)) == len(node.keys) == len(node.children)
    if node.kind == "size":
        return isinstance(node.value, int | str) and not node.children
    return node.kind in ("tuple", "list") or not node.children
