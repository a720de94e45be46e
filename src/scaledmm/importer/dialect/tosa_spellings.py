"""Respells the TOSA of newer builds of MLIR, such as Arm's, for torch-mlir's parser. Every op stays on its line."""

from __future__ import annotations

import re

from scaledmm.formats.dtypes import MXINT8

_CAST = re.compile(
    r'(?P<op>"tosa\.cast"\s*\([^)]*\)\s*)<\{\s*input_unsigned\s*=\s*(?P<flag>\w+)\s*\}>(?P<others>\s*\{)?'
)
_TARGET_WITHOUT_EXTENSIONS = re.compile(r"#tosa\.target_env<[^>]*extensions\s*=\s*\[\s*\]\s*>")  # its own, too
_MXI8 = re.compile(r"mxi8(?<=[x<: ]mxi8)(?=\s*[>,])")
_MXINT8_TENSOR = rf"(?P<type>tensor<[\dx]*{re.escape(MXINT8.tosa)}>)"
_MXINT8_NUMBERS = (
    re.compile(rf"dense<{_MXINT8_TENSOR}\s*:(?P<numbers>[^<>]*)>"),
    re.compile(rf"dense<(?P<numbers>[-\d\s,\[\]]++)>\s*:\s*{_MXINT8_TENSOR}"),
)


def in_older_tosa(text: str) -> str:
    text = _MXI8.sub(MXINT8.tosa, text)
    for literal in _MXINT8_NUMBERS if MXINT8.tosa in text else ():
        text = literal.sub(_as_strings, text)
    return _CAST.sub(_without_property, _TARGET_WITHOUT_EXTENSIONS.sub("unit", text))


def _as_strings(literal: re.Match[str]) -> str:
    """A string for each byte is the one form of such a constant that torch-mlir and Arm's serialiser both take."""
    strings = re.sub(r"(-?\d+)(\s*:\s*i8)?", lambda number: f'"0x{int(number[1]) % 256:02X}"', literal["numbers"])
    return f"dense<{strings}> : {literal['type']}"


def _without_property(cast: re.Match[str]) -> str:
    """`input_unsigned` becomes an attribute. Its default, which Arm's tools add, would spoil checksums."""
    if cast["flag"] == "false":
        return f"{cast['op']}{cast['others'] or ''}"
    return f"{cast['op']}{{input_unsigned = {cast['flag']}" + (f",{cast['others'][:-1]}" if cast["others"] else "}")
