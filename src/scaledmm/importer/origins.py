"""Which layer and which line of the user's code an FX node comes from."""

from __future__ import annotations

import re
from pathlib import Path

from torch.fx import Node

from scaledmm.errors import Origin

_FRAME = re.compile(r'File "(.+)", line (\d+),')
_PACKAGE = str(Path(__file__).parents[1])
_LIBRARIES = re.compile(r"[/\\](site|dist)-packages[/\\]torch(ao)?[/\\]|^<")


def is_library(file: str) -> bool:
    return file.startswith(_PACKAGE) or _LIBRARIES.search(file) is not None


def origin_of(node: Node) -> Origin:
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    layer = modules[-1][0] if modules else ""
    for file, line in reversed(_FRAME.findall(node.meta.get("stack_trace") or "")):
        if not is_library(file):
            return Origin(layer, file, int(line))
    return Origin(layer)
