"""Element types, under the names that torch, MLIR, NumPy and safetensors give them."""

from __future__ import annotations

import enum
from dataclasses import dataclass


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

    @property
    def largest(self) -> float:
        exponent, mantissa = divmod(self.largest_code, 1 << self.mantissa_bits)
        return (1 + mantissa / (1 << self.mantissa_bits)) * 2.0 ** (exponent - self.bias)


@dataclass(frozen=True, repr=False)
class DType:
    name: str  # torch's attribute name, where torch has the type
    mlir: str  # the element type in the Torch dialect, or in TOSA where torch lacks the type
    numpy: str  # the NumPy type that holds its bits
    safetensors: str
    encoding: Encoding | None = None
    per_byte: int = 1  # values in one stored element, the first in the low bits

    @property
    def low_precision(self) -> bool:
        """Whether this is a float type of at most 8 bits. IREE only ever sees such types as bytes."""
        return self.encoding is not None and self.numpy == "uint8"

    @property
    def storage(self) -> str:
        """The builtin MLIR element type that IREE sees."""
        return "i8" if self.low_precision else self.mlir.removeprefix("s").removeprefix("u")

    def __repr__(self) -> str:
        return self.name


F64 = DType("float64", "f64", "float64", "F64", Encoding(11, 52, 1023, Specials.IEEE))
F32 = DType("float32", "f32", "float32", "F32", Encoding(8, 23, 127, Specials.IEEE))
BF16 = DType("bfloat16", "bf16", "uint16", "BF16", Encoding(8, 7, 127, Specials.IEEE))
F16 = DType("float16", "f16", "float16", "F16", Encoding(5, 10, 15, Specials.IEEE))
E4M3 = DType("float8_e4m3fn", "f8E4M3FN", "uint8", "F8_E4M3", Encoding(4, 3, 7, Specials.ALL_ONES))
E5M2 = DType("float8_e5m2", "f8E5M2", "uint8", "F8_E5M2", Encoding(5, 2, 15, Specials.IEEE))
E4M3FNUZ = DType("float8_e4m3fnuz", "f8E4M3FNUZ", "uint8", "F8_E4M3FNUZ", Encoding(4, 3, 8, Specials.NEGATIVE_ZERO))
E5M2FNUZ = DType("float8_e5m2fnuz", "f8E5M2FNUZ", "uint8", "F8_E5M2FNUZ", Encoding(5, 2, 16, Specials.NEGATIVE_ZERO))
E8M0 = DType("float8_e8m0fnu", "f8E8M0FNU", "uint8", "F8_E8M0", Encoding(8, 0, 127, Specials.ALL_ONES))
E2M1 = DType("float4_e2m1fn_x2", "f4E2M1FN", "uint8", "F4", Encoding(2, 1, 1, Specials.NONE), per_byte=2)
BOOL = DType("bool", "i1", "bool", "BOOL")
U8 = DType("uint8", "ui8", "uint8", "U8")
I8 = DType("int8", "si8", "int8", "I8")
I16 = DType("int16", "si16", "int16", "I16")
I32 = DType("int32", "si32", "int32", "I32")
I64 = DType("int64", "si64", "int64", "I64")

# Only TOSA has these. An FP6 value takes a byte, and an MXINT8 byte i means i / 64.
E2M3 = DType("float6_e2m3fn", "f6E2M3FN", "uint8", "U8", Encoding(2, 3, 1, Specials.NONE))
E3M2 = DType("float6_e3m2fn", "f6E3M2FN", "uint8", "U8", Encoding(3, 2, 3, Specials.NONE))
MXINT8 = DType("mxint8", "i8", "int8", "I8")

FP8 = (E4M3, E5M2, E4M3FNUZ, E5M2FNUZ)
HIGH_PRECISION = (F32, BF16, F16)
TORCH_DTYPES = (F64, *HIGH_PRECISION, *FP8, E8M0, E2M1, BOOL, U8, I8, I16, I32, I64)
BY_NAME = {dtype.name: dtype for dtype in (*TORCH_DTYPES, E2M3, E3M2, MXINT8)}
BY_MLIR = {dtype.mlir: dtype for dtype in BY_NAME.values()}
# The numbers of c10::ScalarType, by which an operator's arguments name a type.
SCALAR_TYPES = {U8: 0, I8: 1, I16: 2, I32: 3, I64: 4, F16: 5, F32: 6, F64: 7, BOOL: 11, BF16: 15}
SCALAR_TYPES |= {E5M2: 23, E4M3: 24, E5M2FNUZ: 25, E4M3FNUZ: 26, E8M0: 44, E2M1: 45}
BY_SCALAR_TYPE = {number: dtype for dtype, number in SCALAR_TYPES.items()}


def name_of(dtype: object) -> str:
    """What torch or NumPy calls one of its types. BY_NAME has the row, if there is one."""
    return str(dtype).removeprefix("torch.")
