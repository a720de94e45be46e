"""Runs a module that was compiled for a GPU, with no GPU.

IREE's real drivers call the stand-ins in `drivers/`, which hand each launch to an interpreter of its machine code:
`ptx/` or `amd/`. `machine.py` joins them. Nothing here shares code with the kernels that it checks.
"""
