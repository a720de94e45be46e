"""What checking a program against its module found, in the form that a `.pt2` keeps."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace

from torch.export import ExportedProgram

from scaledmm.core import expressions, records
from scaledmm.core.signature import Region, Signature
from scaledmm.errors import InputError
from scaledmm.importer.exporting.dimension_names import with_symbols

_ATTRIBUTE = "_scaledmm_verdicts"  # of a loaded program. One that is derived from it has none, and is checked anew


@dataclass(frozen=True)
class Verdicts:
    """As in a `Signature`. Each symbol is named after the input and axis that give it: export's names may change."""

    traced: tuple[Region, ...]
    other_branches: tuple[Region, ...]

    @classmethod
    def of(cls, signature: Signature) -> Verdicts:
        placed = with_symbols(signature, _places(signature))
        return cls(placed.traced, placed.other_branches)

    @classmethod
    def read(cls, text: bytes) -> Verdicts:
        verdicts = records.decode(cls, json.loads(text), "its checked sizes", ignore_unknown=True)
        for condition in verdicts._conditions():
            expressions.parse(condition)
        return verdicts

    def text(self) -> str:
        return json.dumps(records.encode(self))

    def applied(self, signature: Signature) -> Signature:
        symbols = {place: symbol for symbol, place in _places(signature).items()}
        if not all(expressions.symbols(condition) <= symbols.keys() for condition in self._conditions()):
            raise InputError("the program's checked sizes do not fit its inputs; save it again with its module")
        return with_symbols(replace(signature, traced=self.traced, other_branches=self.other_branches), symbols)

    def _conditions(self) -> list[str]:
        return [condition for region in (*self.traced, *self.other_branches) for condition in region]


def keep(program: ExportedProgram, verdicts: Verdicts) -> None:
    setattr(program, _ATTRIBUTE, verdicts)


def kept(program: ExportedProgram) -> Verdicts | None:
    return getattr(program, _ATTRIBUTE, None)


def _places(signature: Signature) -> dict[str, str]:
    return {symbol: f"input_{index}_axis_{axis}" for symbol, (index, axis) in signature.sources().items()}
