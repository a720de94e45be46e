"""A compile that stopped after a stage, as a folder: its IR, its weights, and what else it needs to go on."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scaledmm import __version__, targets
from scaledmm.core import documents, records
from scaledmm.core.options import STAGES, Options
from scaledmm.core.signature import Function, TensorSpec
from scaledmm.core.tuning import Tuned
from scaledmm.errors import InputError, UnsupportedProgramError
from scaledmm.formats.dtypes import DType
from scaledmm.importer.dialect import mlir_text
from scaledmm.importer.dialect.entry_point import spec_of_type
from scaledmm.ir import blobs, control, dialect
from scaledmm.ir.program import Program
from scaledmm.runtime.artifact import folder, manifest, safetensors, staging
from scaledmm.runtime.artifact.manifest import MANIFEST, PROGRAM, WEIGHTS, File


@dataclass(frozen=True)
class _Record:
    stage: str
    files: dict[str, File]
    target: str
    tuning: tuple[Tuned, ...]
    options: dict[str, Any]  # the others
    functions: dict[str, Function]
    function_types: dict[str, str]  # as those records need them
    calls: tuple[dict[str, Any], ...]
    state: tuple[TensorSpec, ...]
    dtypes: dict[str, DType]  # of the weights whose types safetensors cannot name


@dataclass(frozen=True)
class Stopped:
    stage: str
    program: Program
    options: Options
    extra_files: Mapping[str, Path]  # for the compiled folder
    is_edited: bool = False


def write(stopped: Stopped, output: Path) -> None:
    """Replaces an earlier one, unless its IR was edited. A failure changes nothing."""
    program, last = stopped.program, stopped.stage == STAGES[-1]
    if program.refusals:
        raise UnsupportedProgramError(*program.refusals)
    used = {each.attributes["name"].value for each in program.operations(dialect.WEIGHT, dialect.STATE)}
    weights = {name: weight for name, weight in program.weights.items() if last or name in used} | blobs.named(program)
    with staging.replacing_model(output, [PROGRAM, *stopped.extra_files, WEIGHTS, MANIFEST]) as scratch:
        text = mlir_text.of_stage(program, stopped.stage, locations=True).encode()
        contents = {PROGRAM: text} | {name: safetensors.map_file(path) for name, path in stopped.extra_files.items()}
        files = {name: folder.write_file(scratch / name, [data]) for name, data in contents.items()}
        files[WEIGHTS], _, _ = folder.write_weights(scratch / WEIGHTS, weights, lambda: files[PROGRAM])
        options, target = records.encode(stopped.options), stopped.options.target
        del options["target"]
        types = {name: type for name, type in _function_types(program).items() if name in program.functions}
        interface = program.functions, types, tuple(program.calls), program.state
        dtypes = {name: weight.dtype for name, weight in weights.items() if weight.dtype.scalar_type is None}
        record = _Record(stopped.stage, files, target.name, target.tuning, options, *interface, dtypes)
        document = {"format": manifest.FORMAT, "scaledmm": __version__, **records.encode(record)}
        (scratch / MANIFEST).write_text(json.dumps({**document, "checksum": manifest.checksum(document)}, indent=1))


def read(path: Path) -> Stopped:
    with staging.locked(path, exclusive=False):
        record = _read_record(staging.current(path, MANIFEST))
        files = {name: staging.current(path, name) for name in record.files}
        text, weights = files.pop(PROGRAM), safetensors.read(files.pop(WEIGHTS)).tensors
        parsed, is_edited = mlir_text.read(text), _sha256(text) != record.files[PROGRAM].sha256
    weights = {
        name: dataclasses.replace(weight, dtype=record.dtypes.get(name, weight.dtype))
        for name, weight in weights.items()
        if not safetensors.is_padding(name)
    }
    program = Program(parsed.module, weights, record.functions, list(record.calls), record.state)
    _check_interface(program, record, text)
    target = dataclasses.replace(targets.resolve(record.target), tuning=record.tuning)
    return Stopped(record.stage, program, Options(target, **record.options), files, is_edited)


def _read_record(path: Path) -> _Record:
    document = documents.read_json(path)
    if document.get("scaledmm") != __version__ or document.get("checksum") != manifest.checksum(document):
        raise InputError(f"{path} was edited, or is not from scaledmm {__version__}; compile the source again")
    return records.decode(_Record, document, str(path), ignore_unknown=True)


def _check_interface(program: Program, record: _Record, text: Path) -> None:
    """An edit may change what the functions compute, but not what stands beside the IR."""
    types = _function_types(program)
    for name, type in record.function_types.items():
        if types.get(name) != type:
            raise InputError(
                f"{text}: @{name} must keep its name and its type, {type}, since {MANIFEST} says how it is called; "
                "change its inputs or results in the source instead"
            )
    with program.editing():
        for operation in program.operations(dialect.WEIGHT):
            wanted = spec_of_type(operation.attributes["name"].value, operation.result.type)
            held = program.weights.get(wanted.name)
            if held is None or (held.shape, held.dtype.storage) != (wanted.shape, wanted.dtype.storage):
                raise InputError(f"{text} reads the weight {wanted.name!r} as {wanted}; put such a tensor in {WEIGHTS}")


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _function_types(program: Program) -> dict[str, str]:
    return {name: str(control.type_of(each)) for name, each in program.definitions(public=True).items()}
