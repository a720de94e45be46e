"""The table of what each instruction does, by a pattern of its name."""

import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar

from scaledmm.simulator.amd.assembly import Instruction
from scaledmm.simulator.amd.waves import Waves
from scaledmm.simulator.memory import KernelFaultError

_RULES: list[tuple[re.Pattern[str], Callable[..., None]]] = []
_Function = TypeVar("_Function", bound=Callable[..., None])


def rule(pattern: str) -> Callable[[_Function], _Function]:
    """Registers `function(waves, instruction, *the pattern's groups)`. No name may match two patterns."""

    def register(function: _Function) -> _Function:
        _RULES.append((re.compile(pattern), function))
        return function

    return register


@functools.cache
def _find(name: str) -> tuple[Callable[..., None], tuple[Any, ...]]:
    matches = [(function, found.groups()) for pattern, function in _RULES if (found := pattern.fullmatch(name))]
    if len(matches) != 1:
        raise KernelFaultError(f"the instruction {name} is {'ambiguous' if matches else 'unknown'}")
    return matches[0]


def execute(waves: Waves, instruction: Instruction) -> None:
    function, groups = _find(instruction.name)
    function(waves, instruction, *groups)
    if instruction.unread_modifiers:
        raise KernelFaultError(f"the modifier {min(instruction.unread_modifiers)} is unknown")
