"""Keeps the IR of each stage and IREE's assembly, for `--dump-dir`. It replaces only what an earlier dump left."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path

from scaledmm.core import documents
from scaledmm.core.options import STAGES
from scaledmm.errors import InputError
from scaledmm.importer.dialect.mlir_text import of_stage
from scaledmm.ir.program import Program
from scaledmm.runtime.artifact import safetensors, staging

_RECORD = ".scaledmm-dumps.json"  # the hash of each dump in the folder


class Dumps:
    def __init__(self, program: Program, folder: Path | None) -> None:
        self._program, self._folder = program, folder

    def __call__(self, stage: str) -> None:
        if self._folder is not None:
            _keep(self._folder, {f"{STAGES.index(stage) + 1}-{stage}.mlir": of_stage(self._program, stage).encode()})

    def collect(self, scratch: Path) -> None:
        """Takes the files that IREE dumped there. It would itself overwrite anything."""
        if self._folder is not None:
            _keep(self._folder, {file.name: file.read_bytes() for file in sorted(scratch.glob("*"))})


def _keep(folder: Path, files: dict[str, bytes]) -> None:
    with staging.explained(folder):
        hashes = documents.read_json(folder / _RECORD) if (folder / _RECORD).exists() else {}
        for path in (folder / name for name in files if os.path.lexists(folder / name)):
            if path.is_symlink() or _sha256(safetensors.map_file(path)) != hashes.get(path.name):
                raise InputError(f"{path} is not as a dump left it, and is kept; move it, or dump to another folder")
    try:
        for name, contents in files.items():
            _write(folder / name, contents)
            hashes[name] = _sha256(contents)
    finally:
        _write(folder / _RECORD, json.dumps(hashes, indent=1).encode())


def _write(path: Path, contents: bytes) -> None:
    with staging.replacing_file(path) as staged:
        staged.write_bytes(contents)


def _sha256(contents: safetensors.Contents) -> str:
    return hashlib.sha256(contents).hexdigest()
