"""The table of instructions. A rule's pattern must match the whole opcode, so no modifier passes unread."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

from scaledmm.simulator.memory import KernelFaultError

# Who must reach an instruction before any of them executes it.
THREAD, WARP, WARPGROUP, BLOCK = 1, 32, 128, 1024
INTEGER = r"(?P<type>[bus](?:16|32|64))"
FLOAT = r"(?P<type>f64|(?:f32|f16|bf16)(?:x2)?)"
SHARED = r"shared(?:::cta)?"


@dataclass(frozen=True)
class Rule:
    pattern: str
    execute: Callable  # takes the threads, the operands, and the pattern's named groups
    together: int


_RULES = []


def rule(pattern, together=THREAD):
    def add(execute):
        _RULES.append(Rule(pattern, execute, together))
        return execute

    return add


def one_of(name, choices):
    return f"(?P<{name}>{'|'.join(choices)})"


def flag(name):
    return rf"(?P<{name}>\.{name})?"


@functools.cache
def find(opcode):
    """The rule, with the opcode's parts bound to it. An unknown instruction faults only if a thread executes it."""
    for each in _RULES:
        if found := re.fullmatch(each.pattern, opcode):
            return Rule(opcode, functools.partial(each.execute, **found.groupdict()), each.together)
    return Rule(opcode, _unknown, THREAD)


def _unknown(*_):
    raise KernelFaultError("the interpreter does not know this instruction")
