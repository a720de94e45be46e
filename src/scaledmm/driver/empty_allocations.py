"""Keeps a ROCm module from allocating 0 bytes, as it would for an empty tensor.

HIP answers with a null pointer, which IREE's driver takes for an allocation that is still under way: it waits for ever.
Allocations first exist in IREE's HAL dialect, which only IREE can parse, so this edits the text of that stage.
"""

import re

_ALLOCATION = re.compile(r"^(.* = hal\.device\.queue\.alloca<.* : !hal\.buffer)\{(%[^}]+)\}", re.MULTILINE)


def allocate_at_least_a_word(hal: str) -> str:
    def rewrite(allocation: re.Match[str]) -> str:
        word, size = f"%word_{allocation.start()}", f"%nonzero_size_{allocation.start()}"
        return (
            f"{word} = arith.constant 4 : index\n"
            f"{size} = arith.maxui {allocation[2]}, {word} : index\n"
            f"{allocation[1]}{{{size}}}"
        )

    return _ALLOCATION.sub(rewrite, hal)
