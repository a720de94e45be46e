"""Runs a PTX kernel of IREE's, with every thread of the grid as one lane of a NumPy array.

It shows that indexing, decoding and barriers are right. It knows nothing of timing, races, or the width of a
matrix unit's accumulator. An instruction that it does not know is an error.
"""

import functools
import math
import re
from dataclasses import dataclass

import numpy as np
from support.gpu import ptx_instructions as instructions
from support.gpu.ptx_instructions import WARP, bits_of, typed


@dataclass(frozen=True)
class Statement:
    guard: str  # a predicate, perhaps after "!", or nothing
    opcode: tuple[str, ...]
    operands: tuple  # names and numbers; a vector is a tuple of them

    @property
    def collective(self):
        return self.opcode[0] in ("bar", "barrier", "mma", "shfl")


@dataclass(frozen=True)
class Entry:
    parameters: list[str]
    statements: list[Statement]
    labels: dict[str, int]
    max_threads: int
    local_bytes: int


@functools.cache
def parse(ptx, name):
    header, body = re.search(rf"\.entry {re.escape(name)}\((.*?)\n{{(.*?)\n}}", ptx, re.DOTALL).groups()
    statements, labels = [], {}
    for label, text in re.findall(r"([$\w]+):\s|([^\s{};][^;]*);", re.sub(r"//.*", "", body)):
        if label:
            labels[label] = len(statements)
        elif not text.startswith("."):
            guard, opcode, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", text, re.DOTALL).groups()
            operands = tuple(map(_operand, re.findall(r"{[^}]*}|[^,\s]+", rest)))
            statements.append(Statement(guard or "", tuple(opcode.split(".")), operands))
    parameters = re.findall(r"[$\w]+_param_\d+", header)
    threads = math.prod(map(int, re.search(r"\.(?:max|req)ntid ([\d, ]+)", header)[1].split(",")))
    local_bytes = sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", body)))
    return Entry(parameters, statements, labels, threads, local_bytes)


def _operand(text):
    return tuple(re.findall(r"[^{},\s]+", text)) if text.startswith("{") else text


class Memory:
    """Bytes from the address `base` on. Touching one that is not `live`, or out of alignment, is an error."""

    def __init__(self, data, live, base=0):
        self.data, self.live, self.base = data, live, base

    def places(self, addresses, size):
        assert not (addresses % size).any(), "a misaligned access"
        places = (addresses.astype(np.int64) - self.base)[:, None] + np.arange(size)
        inside = (places >= 0).all() and (places < len(self.data)).all()
        assert inside and self.live[places].all(), "an access out of bounds"
        return places


class Machine:
    def __init__(self, entry, grid, block, shared_bytes, arguments, memory):
        self.entry, self.arguments, self.threads = entry, arguments, math.prod(block)
        self.count = math.prod(grid) * self.threads
        self.block, thread = np.divmod(np.arange(self.count, dtype=np.uint64), np.uint64(self.threads))
        self.registers = {"%laneid": thread % np.uint64(WARP)}
        for name, index, sizes in (("tid", thread, block), ("ctaid", self.block, grid)):
            for axis, size in zip("xyz", sizes, strict=True):
                index, self.registers[f"%{name}.{axis}"] = np.divmod(index, np.uint64(size))
                self.registers[f"%n{name}.{axis}"] = np.full(self.count, size, np.uint64)
        self.memories, self.starts = {"global": memory}, {}
        self._add_space("shared", shared_bytes, self.block)
        self._add_space("local", entry.local_bytes, np.arange(self.count))
        self.active = np.ones(self.count, bool)

    def _add_space(self, name, size, owners):
        """Memory of which each block, or each thread, has a copy."""
        stride = size + -size % 16 + 16
        live = np.tile(np.arange(stride) < size, int(owners[-1]) + 1)
        self.memories[name] = Memory(np.full(len(live), 0xFF, np.uint8), live)
        self.starts[name] = owners.astype(np.int64) * stride

    def run(self):
        """Threads run until they meet an instruction that they must execute together, or end."""
        statements, waiting = self.entry.statements, {0: self.active}
        while waiting:
            position = min(waiting, key=lambda at: (statements[at].collective, at))
            here, statement = waiting.pop(position), statements[position]
            self.active = here & self.read(statement.guard, "pred") if statement.guard else here
            if statement.collective:
                self._check_together(statement, waiting)
            moves = {position + 1: here}
            if statement.opcode[0] in ("bra", "ret"):
                moves = {position + 1: here & ~self.active}
                if statement.opcode[0] == "bra":
                    target = self.entry.labels[statement.operands[0]]
                    moves[target] = moves.get(target, False) | self.active
            elif self.active.any():
                with np.errstate(all="ignore"):
                    instructions.execute(self, statement.opcode, statement.operands)
            for target, threads in moves.items():
                if threads.any():
                    waiting[target] = waiting.get(target, False) | threads

    def _check_together(self, statement, elsewhere):
        size = self.threads if statement.opcode[0].startswith("bar") else WARP
        for others in elsewhere.values():
            split = self.active.reshape(-1, size).any(1) & others.reshape(-1, size).any(1)
            assert not split.any(), f"only some threads reach {statement}"

    def read(self, operand, type):
        if operand.startswith("!"):
            return ~self.read(operand[1:], type)
        if operand.startswith("%"):
            return typed(self.registers.get(operand, np.full(self.count, 2**64 - 1, np.uint64)), type)
        return typed(np.full(self.count, _literal(operand) % 2**64, np.uint64), type)

    def write(self, register, values):
        if register != "_":
            self.registers[register] = np.where(self.active, bits_of(values), self.registers.get(register, 0))

    def places(self, space, operand, size):
        """Where each active thread's bytes are, for an operand such as `[%rd1+16]`."""
        base, _, offset = operand.strip("[]").partition("+")
        addresses = self.read(base, "u32" if space in self.starts else "u64").astype(np.int64) + int(offset or 0)
        if space in self.starts:
            addresses = addresses % 2**32 + self.starts[space]
        return self.memories[space].places(addresses[self.active], size)


def _literal(text):
    if text.startswith(("__dynamic_shared_memory", "__local_depot")):
        return 0
    return int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)
