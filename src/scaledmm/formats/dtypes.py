"""Element types. A row says how bits become values, and what torch, MLIR, TOSA, NumPy and safetensors call the type."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass
from typing import Any

import numpy as np


class Specials(enum.Enum):
    """Which codes of a float type are not numbers."""

    IEEE = "the top exponent holds infinities and NaNs"
    ALL_ONES = "the all-ones magnitude is NaN"
    NEGATIVE_ZERO = "the code of negative zero is NaN"
    NONE = "every code is a number"


@dataclass(frozen=True)
class Encoding:
    """The bit fields of a float type."""

    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Specials

    @property
    def magnitude_bits(self) -> int:
        return self.exponent_bits + self.mantissa_bits

    @property
    def largest_code(self) -> int:
        """The code of the largest finite value."""
        reserved = {Specials.IEEE: 1 << self.mantissa_bits, Specials.ALL_ONES: 1}.get(self.specials, 0)
        return (1 << self.magnitude_bits) - 1 - reserved

    def value(self, code: int) -> float:
        """Of a code without its sign, as if the type had no special ones."""
        exponent, mantissa = divmod(code, 1 << self.mantissa_bits)
        return (bool(exponent) + mantissa / (1 << self.mantissa_bits)) * 2.0 ** (max(exponent, 1) - self.bias)


@dataclass(frozen=True, repr=False)
class DType:
    name: str  # torch's attribute name, where torch has the type, and else that of ml_dtypes. `_x2` marks a packed one
    mlir: str  # the element type in the Torch dialect, or in TOSA where torch lacks the type
    numpy: str  # the NumPy type that holds its bits
    safetensors: str
    scalar_type: int | None = None  # its number in c10::ScalarType, by which an operator's arguments name it
    encoding: Encoding | None = None  # of a float
    step: float | None = None  # of a signed byte that is quantised: the byte i means i * step
    family: str = ""  # such as FP8, for the names of recipes
    bits: int = 8  # that a value takes of the stored bytes, the first value in the low bits; 8 unless it is packed
    extension: str = ""  # of TOSA, which lets it cast, reshape and pad a low-precision type
    mx_extension: str = ""  # of TOSA, which lets it be the element of a block-scaled type

    @property
    def low_precision(self) -> bool:
        """Whether this is a float type of at most 8 bits. IREE only ever sees such types as bytes."""
        return self.encoding is not None and self.numpy == "uint8"

    @property
    def tosa(self) -> str:
        """TOSA's integers are signless."""
        return self.mlir.removeprefix("s").removeprefix("u")

    @property
    def torch_name(self) -> str:
        """Of the dtype of a torch tensor that holds it, which is plain bytes if torch lacks the type."""
        return self.numpy if self.scalar_type is None else self.name

    @property
    def in_tosa(self) -> DType:
        """The row of the same values as TOSA stores them. It is another only for packed FP6."""
        return BY_MLIR[self.mlir]

    @property
    def storage(self) -> str:
        """The builtin MLIR element type that IREE sees."""
        return "i8" if self.low_precision or self.step else self.tosa

    @property
    def least(self) -> float:
        """The least positive value of a type with a sign. Every value is a multiple of it."""
        return self.encoding.value(1) if self.encoding else self.step or 1.0

    @property
    def largest(self) -> float:
        """Of a float or a quantised byte. A quantiser leaves -128 out, so that the range is symmetric."""
        return self.encoding.value(self.encoding.largest_code) if self.encoding else 127 * self.least

    @property
    def specials(self) -> Specials:
        return self.encoding.specials if self.encoding else Specials.NONE

    @property
    def saturates(self) -> bool:
        """Whether PyTorch's cast takes a float that is too large to the largest value."""
        return self.family.startswith("FP") and self.specials in (Specials.ALL_ONES, Specials.NONE)

    @property
    def value_bits(self) -> int:
        """Those that a value takes in memory, whatever the type."""
        return self.bits * np.dtype(self.numpy).itemsize

    @property
    def group(self) -> int:
        """How many values fill a whole number of stored elements."""
        return 8 // math.gcd(8, self.bits)

    @property
    def per_byte(self) -> int:
        """Values in one stored element, for code that cannot take a value that lies across two."""
        assert 8 % self.bits == 0, f"a value of {self} may lie across two bytes"
        return self.group

    def stored_size(self, values: Any) -> Any:
        """How many stored elements hold this many values, which are whole groups. It may be an IR value."""
        return values if self.bits == 8 else values // self.group * (self.group * self.bits // 8)

    def __repr__(self) -> str:
        return self.name


def _small(name: str, mlir: str, safetensors: str, number: int | None, encoding: Encoding, **facts: Any) -> DType:
    """A float with a sign, of at most 8 bits."""
    return DType(name, mlir, "uint8", safetensors, number, encoding, family=f"FP{1 + encoding.magnitude_bits}", **facts)


F64 = DType("float64", "f64", "float64", "F64", 7, Encoding(11, 52, 1023, Specials.IEEE))
F32 = DType("float32", "f32", "float32", "F32", 6, Encoding(8, 23, 127, Specials.IEEE))
BF16 = DType("bfloat16", "bf16", "uint16", "BF16", 15, Encoding(8, 7, 127, Specials.IEEE))
F16 = DType("float16", "f16", "float16", "F16", 5, Encoding(5, 10, 15, Specials.IEEE))
E4M3 = _small(
    "float8_e4m3fn", "f8E4M3FN", "F8_E4M3", 24, Encoding(4, 3, 7, Specials.ALL_ONES),
    extension="fp8e4m3", mx_extension="mx_fp8e4m3",
)  # fmt: skip
E5M2 = _small(
    "float8_e5m2", "f8E5M2", "F8_E5M2", 23, Encoding(5, 2, 15, Specials.IEEE),
    extension="fp8e5m2", mx_extension="mx_fp8e5m2",
)  # fmt: skip
E4M3FNUZ = _small("float8_e4m3fnuz", "f8E4M3FNUZ", "F8_E4M3FNUZ", 26, Encoding(4, 3, 8, Specials.NEGATIVE_ZERO))
E5M2FNUZ = _small("float8_e5m2fnuz", "f8E5M2FNUZ", "F8_E5M2FNUZ", 25, Encoding(5, 2, 16, Specials.NEGATIVE_ZERO))
E8M0 = DType("float8_e8m0fnu", "f8E8M0FNU", "uint8", "F8_E8M0", 44, Encoding(8, 0, 127, Specials.ALL_ONES))
E2M1 = _small(
    "float4_e2m1fn_x2", "f4E2M1FN", "F4", 45, Encoding(2, 1, 1, Specials.NONE), bits=4, mx_extension="mx_fp4e2m1"
)
BOOL = DType("bool", "i1", "bool", "BOOL", 11)
U8 = DType("uint8", "ui8", "uint8", "U8", 0)
I8 = DType("int8", "si8", "int8", "I8", 1, step=1.0)
I16 = DType("int16", "si16", "int16", "I16", 2)
I32 = DType("int32", "si32", "int32", "I32", 3)
I64 = DType("int64", "si64", "int64", "I64", 4)

# torch lacks these. In TOSA an FP6 value takes a byte, and in a quantised weight six bits.
E2M3 = _small("float6_e2m3fn", "f6E2M3FN", "U8", None, Encoding(2, 3, 1, Specials.NONE), mx_extension="mx_fp6e2m3")
E3M2 = _small("float6_e3m2fn", "f6E3M2FN", "U8", None, Encoding(3, 2, 3, Specials.NONE), mx_extension="mx_fp6e3m2")
E2M3_PACKED = _small("float6_e2m3fn_x4", "f6E2M3FN", "U8", None, Encoding(2, 3, 1, Specials.NONE), bits=6)
MXINT8 = DType("mxint8", "!tosa.mxint8", "int8", "I8", step=1 / 64, family="INT8", mx_extension="mx_int8")

# Every row above is in these tables.
BY_NAME = {row.name: row for row in list(globals().values()) if isinstance(row, DType)}
BY_MLIR = {dtype.mlir: dtype for dtype in reversed(BY_NAME.values())}  # of two packings of a type, the first
SCALAR_TYPES = {dtype: dtype.scalar_type for dtype in BY_NAME.values() if dtype.scalar_type is not None}
BY_SCALAR_TYPE = {number: dtype for dtype, number in SCALAR_TYPES.items()}
TORCH_DTYPES = tuple(SCALAR_TYPES)
HIGH_PRECISION = (F32, BF16, F16)
FP8 = tuple(dtype for dtype in TORCH_DTYPES if dtype.family == "FP8")


def name_of(dtype: object) -> str:
    """What torch or NumPy calls one of its types. BY_NAME has the row, if there is one."""
    return str(dtype).removeprefix("torch.")
