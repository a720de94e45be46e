"""The table of instructions. A rule's pattern must match the whole opcode, so no modifier passes unread."""

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

from scaledmm.simulator.memory import Array, KernelFaultError
from scaledmm.simulator.races.order import AT_ONCE, Queue

# Who must reach an instruction before any of them executes it.
THREAD, WARP, WARPGROUP = 1, 32, 128
INTEGER = r"(?P<type>[bus](?:16|32|64))"
FLOAT = r"(?P<type>f64|(?:f32|f16|bf16)(?:x2)?)"
SHARED = r"shared(?:::cta)?"


@dataclass(frozen=True)
class Rule:
    pattern: str
    execute: Callable  # takes the threads, the operands, and the pattern's named groups
    together: int = THREAD
    queue: Queue = AT_ONCE  # that its accesses to shared memory and its results belong to
    waits: bool = False  # whether it returns the threads that must stay at it

    @property
    def priority(self) -> tuple[bool, int]:
        """Lower ones run first, so that threads which have parted meet again."""
        return self.waits, self.together


_RULES: list[Rule] = []
_Function = TypeVar("_Function", bound=Callable[..., Array | None])


def rule(
    pattern: str, together: int = THREAD, queue: Queue = AT_ONCE, waits: bool = False
) -> Callable[[_Function], _Function]:
    def add(execute: _Function) -> _Function:
        _RULES.append(Rule(pattern, execute, together, queue, waits))
        return execute

    return add


def one_of(name: str, choices: Iterable[str]) -> str:
    return f"(?P<{name}>{'|'.join(choices)})"


def flag(name: str) -> str:
    return rf"(?P<{name}>\.{name})?"


@functools.cache
def find(opcode: str) -> Rule:
    """The rule, with the opcode's parts bound to it. An unknown instruction faults only if a thread executes it."""
    for each in _RULES:
        if found := re.fullmatch(each.pattern, opcode):
            return replace(each, execute=functools.partial(each.execute, **found.groupdict()))
    return Rule(opcode, _unknown)


def _unknown(*_: object) -> None:
    raise KernelFaultError("the interpreter does not know this instruction")
