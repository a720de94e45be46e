"""Keeps the IR of each stage, for `--dump-dir`."""

from __future__ import annotations

import itertools
from pathlib import Path

from scaledmm.errors import InputError
from scaledmm.importer.mlir_text import printed
from scaledmm.ir.program import Program


class Dumps:
    def __init__(self, program: Program, folder: Path | None) -> None:
        self._program, self._folder, self._numbers = program, folder, itertools.count(1)

    def __call__(self, stage: str, generic: bool = False) -> None:
        if self._folder is None:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            text = printed(self._program, generic)
            (self._folder / f"{next(self._numbers)}-{stage}.mlir").write_text(text, encoding="utf-8")
        except OSError as error:
            raise InputError(f"cannot write the dumps to {self._folder}: {error.strerror}") from error
