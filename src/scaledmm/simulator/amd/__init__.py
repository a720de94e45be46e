"""An interpreter of AMD code objects, for CDNA 2 to 4 and RDNA 3 and 4. LLVM's disassembler decodes them.

All waves of a launch run side by side, as NumPy arrays. An unknown instruction, operand or modifier is a
`KernelFaultError`, and so is a stray access or a race. The wait states that some pairs of instructions need between
them (`s_nop`) are not modelled.

To add an instruction, add a row to `operations.py` or `conversions.py` if each lane computes a function of its own
operands, and otherwise a rule beside its kin.
"""

from scaledmm.simulator.amd import control, lanes, matrix, scalar, transfers, vector  # noqa: F401 (they register rules)
from scaledmm.simulator.amd.dispatch import launch

__all__ = ["launch"]
