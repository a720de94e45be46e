"""`manifest.json`: what a compiled folder holds, what it needs, and how it is called."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from scaledmm import __version__
from scaledmm.core import documents, expressions, records
from scaledmm.core.signature import Signature, Tree, with_small_sizes
from scaledmm.errors import InputError

FORMAT = "scaledmm"
FORMAT_VERSION = 2
MANIFEST, MODULE, WEIGHTS = "manifest.json", "module.vmfb", "weights.safetensors"
ID_KEY, ID_LENGTH = "scaledmm_compile_id", 32  # in the weights' metadata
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
class EntryPoints:
    """The names of the module's functions."""

    main: str = "main"
    decode: str | None = None  # a faster copy of `main`, for calls whose dynamic sizes are all 1
    few_rows: str | None = None  # a copy whose GPU kernels are made for few rows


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
    signature: Signature
    calls: tuple[dict[str, Any], ...] = ()
    entry_points: EntryPoints = EntryPoints(decode="main_single")  # format 1 names none, and may have these
    launches: dict[str, Launch] = field(default_factory=dict)  # of the GPU kernels that are ours, by name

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
    version = document.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and scaledmm {__version__} reads up to {FORMAT_VERSION}; "
            "upgrade scaledmm, or compile the model again with this version"
        )
    try:
        manifest = records.decode(Manifest, document, "a field is wrong", ignore_unknown=True)
        _check_files(manifest)
        if document.get("checksum") != checksum(document):
            raise ValueError("its checksum does not match")
        _check_signature(manifest.signature)
    except (InputError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged or was edited ({error}); {SUGGESTION}") from None
    return _migrated(manifest)


def _migrated(manifest: Manifest) -> Manifest:
    """Of a program without its module, release 0.1 stored the traced sizes alone, without 0 and 1."""
    signature = manifest.signature
    if manifest.versions.get("scaledmm") != "0.1.0" or len(signature.traced) != 1 or signature.other_branches:
        return manifest
    return replace(manifest, signature=replace(signature, traced=(with_small_sizes(signature.traced[0]),)))


def _check_files(manifest: Manifest) -> None:
    for name in manifest.files:
        if not is_plain_name(name):
            raise ValueError(f"it names the file {name!r}, which is outside its folder")
    if not {MODULE, WEIGHTS} <= manifest.files.keys():
        raise ValueError(f"it does not list {MODULE} and {WEIGHTS}")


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
