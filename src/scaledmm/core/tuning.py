"""The tiles that the GPU check found fastest, as it writes them and as a compile reads them."""

from __future__ import annotations

import os
from dataclasses import astuple, dataclass
from pathlib import Path

from scaledmm.core import documents, records
from scaledmm.errors import InputError


@dataclass(frozen=True)
class Tile:
    """A block of threads computes X by Y results. X counts rows of B with few rows or a decoded B, and else of A."""

    x: int
    y: int
    depth: int  # along K: bytes, or values if B is decoded
    warps: int
    stages: int  # steps along K that are in flight at once

    def __str__(self) -> str:
        return f"tiles of {self.x} x {self.y} x {self.depth}, {self.warps} warps, {self.stages} stages"


@dataclass(frozen=True)
class Tuned:
    target: str
    recipe: str  # as `inspect` names it
    m: int
    n: int
    k: int
    tile: Tile


@dataclass(frozen=True)
class Table:
    tiles: tuple[Tuned, ...]


def read_tuning(path: str | os.PathLike[str], target: str) -> tuple[Tuned, ...]:
    """The rows for this target."""
    table = records.decode(Table, documents.read_json(Path(path)), f"{path} is not a table from the GPU check")
    for row in table.tiles:
        if min(row.m, row.n, row.k, *astuple(row.tile)) < 1:
            raise InputError(f"{path} has a size below 1 in a row for {row.recipe}; mend or remove that row")
    if not (own := tuple(row for row in table.tiles if row.target == target)):
        others = ", ".join(sorted({row.target for row in table.tiles})) or "no target"
        raise InputError(f"{path} has tiles for {others}, and none for {target}; run the GPU check there, or omit it")
    return own
