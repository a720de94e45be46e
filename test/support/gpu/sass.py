"""Finds, in NVIDIA's machine code, writes to the registers that a `wgmma` in flight has yet to read its A from."""

import re

_LINE = re.compile(r"^(?:(\.L\w+):|\s+/\*[0-9a-f]+\*/\s+(@\S+ )?\s*(\S+?)(?: +(.*?))? *;)", re.MULTILINE)
_A_IN_REGISTERS = re.compile(r"R\d+, R(\d+), gdesc")
_A_REGISTERS = 4


def register_races(sass):
    """Each such write, with its `wgmma`. It follows every path from one to the wait that completes it."""
    code, labels, races = [], {}, []
    for label, *instruction in _LINE.findall(sass):
        if label:
            labels[label] = len(code)
        else:
            code.append(instruction)
    for start, (_, opcode, operands) in enumerate(code):
        if "GMMA" in opcode and (first := _A_IN_REGISTERS.match(operands)):
            read = set(range(int(first[1]), int(first[1]) + _A_REGISTERS))
            writes = (code[at][1:] for at in sorted(_in_flight(code, labels, start)))
            races += [f"{' '.join(write)} under {opcode} {operands}" for write in writes if read & _written(*write)]
    return races


def _in_flight(code, labels, start):
    """The instructions that may run before the one at `start` is complete. `gsb0` on a `wgmma` ends its group."""
    seen, paths = set(), [(start, 0)]
    while paths:
        at, groups = state = paths.pop()
        if state in seen or at == len(code):
            continue
        guard, opcode, operands = code[at]
        if opcode.startswith("WARPGROUP.DEPBAR") and not guard and groups > int(operands.split()[-1], 0):
            continue
        seen.add(state)
        groups = min(groups + ("GMMA" in opcode and "gsb0" in operands), 8)
        jumps = opcode.startswith(("BRA", "BRX"))
        paths += [(labels[label], groups) for label in re.findall(r"\.L\w+", operands) if jumps]
        if guard or not (opcode == "EXIT" or (opcode == "BRA" and "," not in operands)):
            paths.append((at + 1, groups))
    return {at for at, _ in seen}


def _written(opcode, operands):
    """A result comes first, or after a predicate."""
    found = re.match(r"(?:U?P\w+, )?R(\d+)", operands)
    if not found or opcode.startswith(("ISETP", "FSETP", "HSETP", "BRX", "BAR", "WARPSYNC", "RET", "R2P")):
        return set()
    if shape := re.search(r"GMMA\.64x(\d+)", opcode):
        count = int(shape[1]) // 2
    elif matrices := re.fullmatch(r"LDSM\S*\.([24])", opcode):
        count = int(matrices[1])
    else:
        count = 4 if ".128" in opcode else 2 if re.search(r"\.64|\.WIDE|^CS2R$", opcode) else 1
    return set(range(int(found[1]), int(found[1]) + count))
