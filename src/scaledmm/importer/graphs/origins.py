"""Which layer and which line of the user's code an FX node comes from."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from torch.fx import GraphModule, Node

from scaledmm.errors import Origin

_FRAME = re.compile(r'File "(.+)", line (\d+),')
_PACKAGE = str(Path(__file__).parents[2])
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


@contextlib.contextmanager
def folders_hidden(module: GraphModule) -> Iterator[None]:
    """Meanwhile each stack trace holds only the file name and line that a message would give, to be saved so."""
    nodes = [node for each in module.modules() if isinstance(each, GraphModule) for node in each.graph.nodes]
    traces = {node: node.stack_trace for node in nodes if node.stack_trace}
    try:
        for node in traces:
            where = origin_of(node)
            name = PureWindowsPath(where.file).name  # it splits at either slash
            node.stack_trace = f'  File "{name}", line {where.line}, in forward\n' if name else None
        yield
    finally:
        for node, trace in traces.items():
            node.stack_trace = trace
