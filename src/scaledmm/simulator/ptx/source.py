"""Reads one kernel out of a PTX module."""

import functools
import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from scaledmm.simulator.memory import KernelFaultError

_TOKEN = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[$\w]+):(?!:)|(?P<statement>[^;]+);)")
_VARIABLE = re.compile(
    r"(?P<extern>\.extern )?\.(?P<space>shared|local|global|const) \.align (?P<alignment>\d+) \.[bus](?P<bits>\d+)\s+"
    r"(?P<name>[$\w]+)(?:\[(?P<count>\d*)\])?(?: = {?(?P<values>[^};]*)}?)?;"
)


Registers = str | list[str]  # one, or a vector


class Address(NamedTuple):
    base: str
    offset: int


class Box(NamedTuple):
    """Of a tensor, for TMA."""

    descriptor: str
    corner: list[str]


@dataclass(frozen=True)
class Statement:
    guard: str | None  # a predicate, perhaps after "!"
    opcode: str
    operands: list  # each a name, a number's text, an Address, or a list of names

    def __str__(self) -> str:
        return f"{self.opcode} {', '.join(map(_shown, self.operands))}".strip()


def _shown(operand: object) -> str:
    if isinstance(operand, Address):
        return f"[{operand.base}+{operand.offset}]" if operand.offset else f"[{operand.base}]"
    if isinstance(operand, Box):
        return f"[{operand.descriptor}, {_shown(operand.corner)}]"
    if isinstance(operand, list):
        return "{" + ", ".join(map(str, operand if len(operand) <= 4 else [operand[0], "...", operand[-1]])) + "}"
    return str(operand)


@dataclass
class Kernel:
    name: str
    parameters: list[str]
    threads: int
    registers: int  # that each thread starts with, or 0 if the assembler chooses
    statements: list[Statement] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    tables: dict[str, list[str]] = field(default_factory=dict)  # the labels that each `brx` chooses among
    register_types: dict[str, str] = field(default_factory=dict)
    variables: dict[str, tuple[str, int]] = field(default_factory=dict)  # each one's state space and address there
    images: dict[str, bytearray] = field(default_factory=dict)  # what each state space holds at first


@functools.lru_cache(256)
def parse(module: str, name: str) -> Kernel:
    module = _without_comments(module)
    header, body = _found(re.search(rf"\.entry {re.escape(name)}\((.*?)\n{{(.*)", module, re.DOTALL)).groups()
    threads = math.prod(int(size) for size in _found(re.search(r"\.(?:max|req)ntid ([\d, ]+)", header))[1].split(","))
    registers = max(map(int, re.findall(r"\.maxnreg (\d+)", header)), default=0)
    kernel = Kernel(name, re.findall(r"[$\w]+_param_\d+", header), threads, registers)
    body = body[: _read_body(kernel, body)]
    outer = re.split(r"\.entry |\.func ", module, maxsplit=1)[0]
    declared = [*_VARIABLE.finditer(outer), *_VARIABLE.finditer(body)]
    for variable in sorted(declared, key=lambda found: bool(found["extern"])):  # dynamic shared memory comes last
        if variable["name"] in body:
            _place(kernel, variable)
    return kernel


def _found(match: re.Match[str] | None) -> re.Match[str]:
    if match is None:
        raise KernelFaultError("the interpreter cannot read this PTX")
    return match


@functools.lru_cache(32)
def _without_comments(module: str) -> str:
    return re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", module, flags=re.MULTILINE)


def _read_body(kernel: Kernel, body: str) -> int:
    """Returns its length. Names that inline assembly declares inside braces get the scope's number."""
    scopes, position, used_bytes = [dict[str, str]()], 0, None
    mentions = Counter(re.findall(r"%\w+", body.partition(".entry ")[0]))
    while scopes:
        token = _found(_TOKEN.match(body, position))
        position, text = token.end(), token["statement"]
        suffix = scopes[-1].get("{", "")
        if token["brace"] == "{":
            labels = re.findall(r"([$\w]+):\s", body[position : body.index("}", position)])
            scopes.append(scopes[-1] | {"{": f"@{position}"} | {label: f"{label}@{position}" for label in labels})
        elif token["brace"]:
            scopes.pop()
        elif token["label"]:
            kernel.labels[scopes[-1].get(token["label"], token["label"])] = len(kernel.statements)
        elif text.startswith(".branchtargets"):
            kernel.tables[next(reversed(kernel.labels))] = re.findall(r"[$\w]+", text)[1:]
        elif text.startswith(".reg"):
            type, names = _found(re.fullmatch(r"\.reg\s*\.(\w+)\s+(.*)", text, re.DOTALL)).groups()
            for name, count in re.findall(r"([%$\w]+)(?:<(\d+)>)?", names):
                for each in [f"{name}{index}" for index in range(int(count))] if count else [name]:
                    kernel.register_types[each + suffix] = type
                    if suffix:
                        scopes[-1][each] = each + suffix
        elif mask := re.fullmatch(r'\.pragma "used_bytes_mask (\w+)"', text):
            used_bytes = int(mask[1], 0)
        elif not text.startswith("."):
            statement = _statement(text, scopes[-1])
            used_bytes = used_bytes or _bytes_that_are_read(statement, mentions)
            kernel.statements += [statement] if used_bytes is None else _used_words(statement, used_bytes)
            used_bytes = None
    return position


def _bytes_that_are_read(load: Statement, mentions: Counter[str]) -> int | None:
    """As `used_bytes_mask`, which old PTX lacks. None unless this is a load whose last word nothing reads."""
    bits = re.fullmatch(r"ld\.global\.nc\.v\d\.b(\d+)", load.opcode)
    if not bits or mentions[load.operands[0][-1]] > 1:
        return None
    size = int(bits[1]) // 8
    return sum((1 << size) - 1 << size * at for at, name in enumerate(load.operands[0]) if mentions[name] > 1)


def _used_words(load: Statement, mask: int) -> list[Statement]:
    """LLVM may widen a load to its alignment, past the end of a buffer, which no GPU minds."""
    parts = _found(re.fullmatch(r"(ld\S*?)(?:\.v\d)?(\.[a-z](\d+))", load.opcode))
    (results, (base, offset)), size = load.operands, int(parts[3]) // 8
    return [
        Statement(load.guard, parts[1] + parts[2], [result, Address(base, offset + index * size)])
        for index, result in enumerate(results if isinstance(results, list) else [results])
        if mask >> index * size & (1 << size) - 1
    ]


def _statement(text: str, renamed: dict[str, str]) -> Statement:
    guard, opcode, rest = _found(re.fullmatch(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", text, re.DOTALL)).groups()
    if renamed:
        guard, rest = (x and re.sub(r"[%$\w]+", lambda name: renamed.get(name[0], name[0]), x) for x in (guard, rest))
    return Statement(guard, opcode, list(map(_operand, re.findall(r"{[^}]*}|\[[^]]*\]|[^,\s]+", rest))))


def _operand(text: str) -> Any:
    if text.startswith("[") and "{" in text:
        descriptor, *corner = re.findall(r"[^][{},\s]+", text)
        return Box(descriptor, corner)
    if text.startswith("["):
        base, _, offset = text.strip("[]").partition("+")
        return Address(base.strip(), int(offset or "0", 0))
    return re.findall(r"[^{},\s]+", text) if text.startswith("{") else text


def _place(kernel: Kernel, variable: re.Match[str]) -> None:
    space = "const" if variable["space"] == "global" else variable["space"]  # only tables of constants are global
    image, size = kernel.images.setdefault(space, bytearray()), int(variable["bits"]) // 8
    image += bytes(-len(image) % int(variable["alignment"]))
    kernel.variables[variable["name"]] = space, len(image)
    values = [int(value) % 256**size for value in re.findall(r"-?\d+", variable["values"] or "")]
    count = 1 if variable["count"] is None else int(variable["count"] or 0)
    image += b"".join(value.to_bytes(size, "little") for value in values).ljust(count * size, b"\0")
