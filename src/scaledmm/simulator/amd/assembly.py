"""Instructions, read from the disassembler's lines. Where generations name one thing differently, one name is kept."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from scaledmm.simulator.memory import KernelFaultError

VCC, TTMP, M0, NULL, EXEC = 106, 108, 124, 125, 126  # among the scalar registers
ACCUMULATORS = 256  # where a0 lies among the vector registers

_FILES = {"s": ("s", 0), "ttmp": ("s", TTMP), "v": ("v", 0), "a": ("v", ACCUMULATORS)}
_PAIRS = {"vcc": VCC, "exec": EXEC, "flat_scratch": 102}
_NAMED = {"m0": (M0, 1), **{name: (first, 2) for name, first in _PAIRS.items()}}
_NAMED |= {f"{name}_{half}": (first + n, 1) for name, first in _PAIRS.items() for n, half in enumerate(("lo", "hi"))}
_CACHE_HINTS = {"glc", "slc", "dlc", "sc0", "sc1", "nt", "th", "scope"}
_TOKEN = re.compile(r"(,?)\s*((?:[^\s,\[(]|\[[^\]]*\]|\([^)]*\))+)")

_SYNONYMS: dict[str, Any] = {
    r"_(e32|e64|sdwa|dpp)(?=_|$)": "",
    r"^v_dual_": "v_",
    r"^v_s_": "v_",
    r"_(nc|num)(?=_)": "",
    r"^([sv]_add)_co_ci(?=_)": r"\1c_co",
    r"^([sv]_sub)(rev)?_co_ci(?=_)": r"\1b\2_co",
    r"^(s_\w+|v_mad)_co(?=_)": r"\1",
    r"_(and|or)_not1": r"_\1n2",
    r"_(and|or)_not0": r"_\1n1",
    r"^v_ffbh_u32|^v_clz_i32_u32": "v_clz_b32",
    r"^v_ffbl_b32|^v_ctz_i32_b32": "v_ctz_b32",
    r"^v_ffbh_i32": "v_cls_i32",
    r"^s_(flbit_i32|clz_i32)_[bu]": "s_clz_b",
    r"^s_(ff1_i32|ctz_i32)_b": "s_ctz_b",
    r"^v_dot2(c|acc)_": "v_dot2acc_",
    r"^v_cvt_pkrtz": "v_cvt_pk_rtz",
    r"^ds_read": "ds_load",
    r"^ds_write": "ds_store",
    r"^(ds_[a-z]+)_2addr_stride64": r"\g<1>2st64",
    r"^(ds_[a-z]+)_2addr": r"\g<1>2",
    r"_dword(?:x(\d+))?$": lambda found: f"_b{32 * int(found[1] or 1)}",
    r"(?<!f32)_([us]?)(byte|short)(?=_|$)": lambda found: (
        f"_{ {'u': 'u', 's': 'i', '': 'b'}[found[1]] }{8 if found[2] == 'byte' else 16}"
    ),
    r"(_d16(?:_hi)?)(_[bui]\d+)$": r"\2\1",
}


@dataclass(frozen=True)
class Operand:
    file: str | None = None  # "s" or "v", or None for a constant
    first: int = 0
    count: int = 1
    value: int | float = 0
    high: bool = False  # the upper 16 bits
    negated: bool = False
    absolute: bool = False
    sign_extended: bool = False


@functools.cache
def operand(text: str) -> Operand:
    if text in ("off", "null"):
        return Operand()
    if re.fullmatch(r"-?(0x[0-9a-f]+|\d+(\.\d+)?)", text):
        return Operand(value=float(text) if "." in text else int(text, 0))
    parts = re.fullmatch(r"(-|neg\()?(sext\()?(\|)?([^|()]+?)(\.[lh])?\|?\)?", text)
    negated, extended, absolute, core, half = parts.groups() if parts else [""] * 5
    flags: dict[str, Any] = {
        "high": half == ".h",
        "negated": bool(negated),
        "absolute": bool(absolute),
        "sign_extended": bool(extended),
    }
    if core in _NAMED:
        return Operand("s", *_NAMED[core], **flags)
    if found := re.fullmatch(r"(s|ttmp|v|a)\[?(\d+)(?::(\d+)\])?", core):
        (file, start), first = _FILES[found[1]], int(found[2])
        return Operand(file, start + first, int(found[3] or first) - first + 1, **flags)
    if re.match(r"-?\d", core) and core != text:
        return Operand(value=operand(core).value, **flags)
    raise KernelFaultError(f"the operand {text} is unknown")


@functools.cache
def _usual_name(mnemonic: str) -> str:
    for pattern, replacement in _SYNONYMS.items():
        mnemonic = re.sub(pattern, replacement, mnemonic)
    return mnemonic


def _modifier_value(text: str) -> Any:
    if text.startswith("["):
        return [int(item) for item in text[1:-1].split(",")]
    return int(text, 0) if re.match(r"-?\d", text) else text or True


class Instruction:
    def __init__(self, text: str, words: Sequence[int] = ()) -> None:
        self.text, self.words = text.strip(), words
        mnemonic, _, self._rest = self.text.partition(" ")
        self.name = "v_dual" if "::" in text else _usual_name(mnemonic)
        self.unread_modifiers = set[str]()  # a rule that leaves one unread does not know what the instruction does

    def __str__(self) -> str:
        return self.text

    @functools.cached_property
    def _parsed(self) -> tuple[list[Operand], dict[str, Any]]:
        operands, modifiers = list[Operand](), {}
        for comma, token in _TOKEN.findall(self._rest):
            if comma or not operands:
                operands.append(operand(token))
            else:
                name, _, value = token.partition(":")
                modifiers[name] = _modifier_value(value)
        self.unread_modifiers = modifiers.keys() - _CACHE_HINTS
        return operands, modifiers

    @functools.cached_property
    def operands(self) -> list[Operand]:
        return self._parsed[0]

    @functools.cached_property
    def has_modifiers(self) -> bool:
        return bool(self._parsed[1])

    def modifier(self, name: str, default: Any = None) -> Any:
        found = self._parsed[1].get(name, default)
        self.unread_modifiers.discard(name)
        return found

    @functools.cached_property
    def halves(self) -> list["Instruction"]:
        """The two instructions that RDNA issues as one."""
        return [Instruction(text) for text in self.text.split("::")]
