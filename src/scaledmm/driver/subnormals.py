"""Keeps subnormals on a CPU. IREE's runtime turns their flushing on, so each kernel turns it off while it runs.

Most kernels first exist once IREE has formed its dispatches, which only IREE can parse, so this edits their text.
"""

import re

from scaledmm.core.target import Target

_KERNEL = re.compile(
    r"^(?P<indent> +)func\.func @.*\{\n(?P<body>(?:.*\n)*?)(?P<end>(?P=indent)  return\b)", re.MULTILINE
)


def _on_the_stack(*instructions: str) -> str:
    """MXCSR moves only through memory. The function's own values may lie in the 128 bytes below the stack."""
    return "; ".join(["leaq -136(%rsp), %rsp", *instructions, "leaq 136(%rsp), %rsp"])


# Assembly that clears the bits which flush and gives the old control register, and assembly that restores that.
_X86 = (
    _on_the_stack("stmxcsr (%rsp)", "movl (%rsp), ${0:k}", "andl $$~0x8040, (%rsp)", "ldmxcsr (%rsp)"),
    _on_the_stack("movq $0, (%rsp)", "ldmxcsr (%rsp)"),
)
_ARM = "mrs $0, fpcr; and x9, $0, ~(1 << 24); msr fpcr, x9", "msr fpcr, $0"


def keep_subnormals(executables: str, target: Target) -> str:
    (clear, restore), clobbered = (_ARM, "x9") if "neon" in target.features else (_X86, "flags")
    assembly = "llvm.inline_asm has_side_effects"
    first = f'%float_control = {assembly} "{clear}", "=r,~{{{clobbered}}},~{{memory}}" : () -> i64\n'
    last = f'{assembly} "{restore}", "r,~{{memory}}" %float_control : (i64) -> ()\n'

    def rewrite(kernel: re.Match[str]) -> str:
        return kernel[0].partition("\n")[0] + "\n" + first + kernel["body"] + last + kernel["end"]

    return _KERNEL.sub(rewrite, executables)
