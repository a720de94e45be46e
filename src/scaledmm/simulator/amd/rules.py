"""The table of what each instruction does, by a pattern of its name."""

import functools
import re

from scaledmm.simulator.memory import KernelFaultError

_RULES = []


def rule(pattern):
    """Registers `function(waves, instruction, *the pattern's groups)`. No name may match two patterns."""

    def register(function):
        _RULES.append((re.compile(pattern), function))
        return function

    return register


@functools.cache
def _find(name):
    matches = [(function, found.groups()) for pattern, function in _RULES if (found := pattern.fullmatch(name))]
    if len(matches) != 1:
        raise KernelFaultError(f"the instruction {name} is {'ambiguous' if matches else 'unknown'}")
    return matches[0]


def execute(waves, instruction):
    function, groups = _find(instruction.name)
    function(waves, instruction, *groups)
    if instruction.unread_modifiers:
        raise KernelFaultError(f"the modifier {min(instruction.unread_modifiers)} is unknown")
