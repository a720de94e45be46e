"""The manual's tables. Each stands between `<!-- benchmark COMMAND -->` and `<!-- end -->`, with its hardware."""

import re
import textwrap
from pathlib import Path

from harness import processor

ROOT = Path(__file__).parents[2]
_BLOCK = re.compile(r"^<!-- benchmark (.*?) -->\n.*?^<!-- end -->$", re.MULTILINE | re.DOTALL)


def cell(value):
    """A float has two decimals below 10, and three digits above. A tuple's items are parted by slashes."""
    if isinstance(value, tuple):
        return " / ".join(map(cell, value))
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}" if isinstance(value, float) else str(value)


def markdown(rows):
    header, *others = rows
    rule = ["---", *["---:"] * (len(header) - 1)]
    return [f"| {' | '.join(map(cell, row))} |" for row in (header, rule, *others)]


def commands(starts, root=ROOT):
    """The pages and commands of the tables whose commands start with one of `starts`, or of all."""
    pages = [root / "README.md", *sorted((root / "docs").glob("*.md"))]
    found = [(page, block[1]) for page in pages for block in _BLOCK.finditer(page.read_text())]
    chosen = {start: [each for each in found if f"{each[1]} ".startswith(f"{start} ")] for start in starts}
    if unknown := [start for start in starts if not chosen[start]]:
        listed = "".join(f"\n  {command}" for _, command in found)
        raise SystemExit(f"no table's command starts with {unknown[0]!r}; the manual has:{listed}")
    return [each for each in found if not starts or any(each in some for some in chosen.values())]


def rewrite(page, command, rows):
    caption = f"Measured on {processor()} by `python tools/benchmark {command}`."
    lines = textwrap.wrap(caption, 120, break_on_hyphens=False)
    text = "\n".join([f"<!-- benchmark {command} -->", *markdown(rows), "", *lines, "<!-- end -->"])
    page.write_text(_BLOCK.sub(lambda block: text if block[1] == command else block[0], page.read_text()))
