"""The layouts of MX and NVFP4 scales, each as the order in which its tiles' axes are stored."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Swizzle:
    """Rows split into axes (tile, *rows), columns into (tile, *columns). `order` lists them as they are stored."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]
    order: tuple[int, ...]

    def padded(self, rows: int, columns: int) -> tuple[int, int]:
        return rows + -rows % math.prod(self.rows), columns + -columns % math.prod(self.columns)

    def undo(self, stored: Tensor, rows: int, columns: int) -> Tensor:
        """The logical [rows, columns] matrix."""
        all_rows, all_columns = self.padded(rows, columns)
        axes = (all_rows // math.prod(self.rows), *self.rows, all_columns // math.prod(self.columns), *self.columns)
        tiles = stored.reshape([axes[axis] for axis in self.order])
        logical = tiles.permute([self.order.index(axis) for axis in range(len(axes))])
        return logical.reshape(all_rows, all_columns)[:rows, :columns]


SWIZZLES = {
    0: Swizzle((), (), (0, 1)),
    1: Swizzle((4, 32), (4,), (0, 3, 2, 1, 4)),
    2: Swizzle((2, 16), (2, 4), (0, 3, 5, 2, 4, 1)),
    3: Swizzle((4,), (4,), (2, 0, 1, 3)),
}
