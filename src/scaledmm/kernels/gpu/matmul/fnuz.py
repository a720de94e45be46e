"""E4M3 for a unit that has only its fnuz twin, as MI300X's does.

The twin's bias is one more, so a code means half as much there. Only zero's sign and NaN are coded otherwise.
"""

from __future__ import annotations

import numpy as np

from scaledmm.core.weights import Array
from scaledmm.formats.dtypes import E4M3, E4M3FNUZ
from scaledmm.ir.values import Value, select

TWINS = {E4M3: E4M3FNUZ}
GAIN = 2.0  # a value over that of its code in the twin
_MAGNITUDE, _TWINS_NAN = 0x7F, 0x80


def recoded(code: Value) -> Value:
    magnitude = code & _MAGNITUDE
    return select(magnitude.eq(_MAGNITUDE), _TWINS_NAN, select(magnitude.eq(0), 0, code))


def recoded_array(codes: Array) -> Array:
    table = np.arange(256, dtype=np.uint8)
    table[[_TWINS_NAN, _MAGNITUDE, _TWINS_NAN | _MAGNITUDE]] = 0, _TWINS_NAN, _TWINS_NAN
    return table[codes.view(np.uint8)]
