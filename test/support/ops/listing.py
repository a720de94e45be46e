"""The table of ops as the manual shows it."""

import itertools

from scaledmm.lowering.torch.table import SECTIONS
from scaledmm.lowering.tosa.table import ATTRIBUTES


def markdown():
    lines = ["| Kind | Ops | Lowered by | Types | Only with |", "|---|---|---|---|---|"]
    for section, rows in SECTIONS.items():
        for place, (columns, alike) in enumerate(itertools.groupby(rows, _columns)):
            names = dict.fromkeys(f"`{row.names[0].split('.')[1]}`" for row in alike)
            lines.append(f"| {' | '.join(['' if place else section, ' '.join(names), *columns])} |")
    names = (f"`{name.removeprefix('tosa.')}`" for name in sorted(ATTRIBUTES))
    lines.append(f"| In TOSA files | {' '.join(names)} | scaledmm or MLIR | | |")
    return "\n".join(lines)


def _columns(row):
    return "scaledmm" if row.lowering else "torch-mlir", row.types.name, row.condition.text if row.condition else ""
