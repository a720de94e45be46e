"""What checking a program against its module found, in the form that a `.pt2` keeps."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch.export import ExportedProgram

from scaledmm.core import expressions, records
from scaledmm.core.signature import Region, Signature
from scaledmm.errors import InputError

_ATTRIBUTE = "_scaledmm_verdicts"  # of a loaded program. One that is derived from it has none, and is checked anew


@dataclass(frozen=True)
class Verdicts:
    """As in a `Signature`. Each symbol is named after the input and axis that give it: export's names may change."""

    traced: tuple[Region, ...]
    other_branches: tuple[Region, ...]

    @classmethod
    def of(cls, signature: Signature) -> Verdicts:
        return cls(signature.traced, signature.other_branches)._renamed(_places(signature))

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
        own = self._renamed(symbols)
        return replace(signature, traced=own.traced, other_branches=own.other_branches)

    def _conditions(self) -> list[str]:
        return [condition for region in (*self.traced, *self.other_branches) for condition in region]

    def _renamed(self, names: Mapping[str, str]) -> Verdicts:
        def renamed(regions: tuple[Region, ...]) -> tuple[Region, ...]:
            return tuple(tuple(expressions.renamed(condition, names) for condition in region) for region in regions)

        return Verdicts(renamed(self.traced), renamed(self.other_branches))


def keep(program: ExportedProgram, verdicts: Verdicts) -> None:
    setattr(program, _ATTRIBUTE, verdicts)


def kept(program: ExportedProgram) -> Verdicts | None:
    return getattr(program, _ATTRIBUTE, None)


def _places(signature: Signature) -> dict[str, str]:
    return {symbol: f"input_{index}_axis_{axis}" for symbol, (index, axis) in signature.sources().items()}
