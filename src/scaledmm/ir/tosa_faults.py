"""The diagnostics of the upstream TOSA passes, in the user's terms. Their locations are readable only as text."""

from __future__ import annotations

import re

from scaledmm.errors import Diagnostic, Origin
from scaledmm.ir.bindings import mlir

_LAYER = re.compile(r'loc\("(?P<layer>[^"]*)"(?!:)')
_LINE = re.compile(r'(?P<file>[^"(<>]+)"?:(?P<line>\d+):\d+')
_LONGEST = 200  # characters; a message may quote a whole constant


def fault(location: str, message: str) -> Diagnostic:
    layer, line = _LAYER.match(location), _LINE.search(location)
    where = Origin(layer["layer"] if layer else "", line["file"] if line else "", int(line["line"]) if line else 0)
    return Diagnostic(where, message.partition("\n")[0].partition(", did you mean")[0][:_LONGEST])


def faults(error: mlir.MLIRError, preface: str = "") -> list[Diagnostic]:
    return [fault(str(found.location), preface + found.message) for found in error.error_diagnostics]
