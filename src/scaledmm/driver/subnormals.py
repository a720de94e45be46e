"""Keeps subnormals on a CPU. IREE's runtime turns their flushing on, so each kernel turns it off while it runs.

Most kernels first exist once IREE has formed its dispatches, which only IREE can parse, so this edits their text.
"""

import re

from scaledmm.core.target import Target
from scaledmm.kernels.cpu import isa

_KERNEL = re.compile(
    r"^(?P<head>(?P<indent> +)func\.func @.*\{\n)(?P<body>(?:.*\n)*?)(?P<end>(?P=indent)  return\b)", re.MULTILINE
)


def keep_subnormals(executables: str, target: Target) -> str:
    control = isa.best_for(target).control

    def write(value: str) -> str:
        return f'llvm.inline_asm has_side_effects "{control.write}", "=r,0,~{{memory}}" {value} : (i64) -> i64\n'

    first = (
        f'%float_control = llvm.inline_asm has_side_effects "{control.read}", "=r,~{{memory}}" : () -> i64\n'
        f"%other_bits = arith.constant {~control.flush} : i64\n"
        f"%unflushed = arith.andi %float_control, %other_bits : i64\n{write('%unflushed')}"
    )
    return _KERNEL.sub(lambda at: at["head"] + first + at["body"] + write("%float_control") + at["end"], executables)
