"""Keeps a module from asking a GPU's driver for what it would refuse.

IREE hands work to the driver on a thread of its own, which keeps the first refusal for ever: every later call fails.
"""

from __future__ import annotations

import re

from scaledmm.driver.hal_text import GRID, Writer, constant, in_each_function

_SIZE = re.compile(r"(?<=: !hal\.buffer\{)%[^}]+")
_MOST_BLOCKS = 65535  # of a CUDA grid, along its second and third axes
_OUT_OF_RANGE = 11


def keep_within_limits(hal: str, backend: str) -> str:
    def edit(_: str, function: str) -> str:
        writer, lines = Writer(function), list[str]()
        for line in function.splitlines(keepends=True):
            if "= hal.device.queue.alloca<" in line:
                line = _SIZE.sub(lambda size: _at_least_a_word(writer, size[0]), line)
            elif "hal.command_buffer.dispatch<" in line:
                line = GRID.sub(lambda grid: _launchable(writer, grid.groups(), backend), line)
            lines += writer.take(), line
        return "".join(lines)

    return in_each_function(hal, edit)


def _at_least_a_word(writer: Writer, size: str) -> str:
    return size if constant(size) else writer.value(f"arith.maxui {size}, {writer.index(4)} : index")


def _launchable(writer: Writer, grid: tuple[str, ...], backend: str) -> str:
    """IREE skips a launch only if its grid is 0 along every axis."""
    for count in grid[1:] if backend == "cuda" else ():
        if (known := constant(count)) is None or known > _MOST_BLOCKS:
            too_many = writer.value(f"arith.cmpi ugt, {count}, {writer.index(_MOST_BLOCKS)} : index")
            refused, fine = (writer.value(f"arith.constant {code} : i32") for code in (_OUT_OF_RANGE, 0))
            status = writer.value(f"arith.select {too_many}, {refused}, {fine} : i32")
            writer.write(f'util.status.check_ok {status}, "the inputs are too large for one launch, so split the call"')
    if nonempty := writer.none_is_zero(grid):
        zero = writer.index(0)
        grid = tuple(writer.value(f"arith.select {nonempty}, {count}, {zero} : index") for count in grid)
    return ", ".join(grid)
