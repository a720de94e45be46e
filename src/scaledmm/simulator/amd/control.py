"""Branches, barriers, and the instructions that only affect timing."""

import numpy as np

from scaledmm.simulator.amd.assembly import VCC, Instruction, Operand
from scaledmm.simulator.amd.rules import rule
from scaledmm.simulator.amd.waves import Waves
from scaledmm.simulator.memory import KernelFaultError

_CONDITIONS = {
    "scc": lambda waves: waves.scc,
    "vcc": lambda waves: waves.read_mask(Operand("s", VCC, waves.width // 32)).any(1, keepdims=True),
    "exec": lambda waves: waves.active.any(1, keepdims=True),
}


@rule(r"s_(?:nop|sleep|wait_alu|waitcnt_depctr|delay_alu|clause|setprio|set_inst_prefetch_distance)|v_nop")
@rule(r"(?:buffer|global)_(?:gl[01]_inv|inv|invl2|wb|wbl2|wbinvl1_vol)")
def no_effect(waves: Waves, instruction: Instruction) -> None:
    pass


@rule(r"s_sendmsg")
def send_message(waves: Waves, instruction: Instruction) -> None:
    if "MSG_DEALLOC_VGPRS" not in instruction.text:
        raise KernelFaultError("the message is unknown")


@rule(r"s_endpgm")
def end(waves: Waves, instruction: Instruction) -> None:
    waves.ended |= waves.running
    waves.jump(waves.next_address)


@rule(r"s_barrier(?:_(signal|wait))?")
def barrier(waves: Waves, instruction: Instruction, half: str | None) -> None:
    """It waits for no memory operation. RDNA 4 has it in two halves."""
    if half and instruction.text.split()[-1] not in ("-1", "0xffff"):
        raise KernelFaultError("only the workgroup's own barrier is known")
    if half != "wait":
        waves.barrier.arrive(waves.running[:, 0])
    if half != "signal":
        waves.waiting |= waves.running
        waves.jump(waves.next_address)


@rule(r"s_branch|s_cbranch_(scc|vcc|exec)(0|1|z|nz)")
def branch(waves: Waves, instruction: Instruction, condition: str | None, wanted: str | None) -> None:
    taken = True if condition is None else _CONDITIONS[condition](waves) == (wanted in ("1", "nz"))
    words = (instruction.operands[0].value + 2**15) % 2**16 - 2**15
    waves.jump(np.where(taken, waves.next_address + 4 * words, waves.next_address))


@rule(r"s_(get|set|swap)pc_b64")
def program_counter(waves: Waves, instruction: Instruction, action: str) -> None:
    if action != "get":
        waves.jump(waves.read(instruction.operands[-1], "i64"))
    if action != "set":
        waves.write(instruction.operands[0], np.full((1, 1), waves.next_address))
