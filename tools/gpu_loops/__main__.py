"""Holds the main loop of each GPU kernel to that of Triton's tutorial for the same target. It needs no GPU.

    python tools/gpu_loops h100 mi355x --triton CLONE

It counts what is in the machine code, and times nothing. Without a clone of Triton it shows scaledmm's kernels alone.
"""

import argparse
from pathlib import Path

import loops
import own
import tutorials

from scaledmm import targets
from scaledmm.targets.gpu import BY_NAME

COLUMNS = "Target", "Kernel", "Instructions for each matrix instruction", "KiB of shared memory", "Warps", "Spilled"


def cells(found: list[loops.Loop]) -> list[str]:
    """Each of the form `ours / the tutorial's`."""
    rows = [(f"{x.instructions / x.matrix:.1f} ({x.shape})", x.shared_kib, x.warps, x.spilled_bytes) for x in found]
    return [" / ".join(map(str, column)) for column in zip(*rows, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="+", metavar="TARGET")
    parser.add_argument("--triton", type=Path, metavar="CLONE", help="a clone of the installed version of Triton")
    parser.add_argument("--kernels", nargs="+", choices=own.KERNELS, default=list(own.KERNELS), metavar="KERNEL")
    parser.add_argument("--instructions", action="store_true", help="also list what each loop is made of")
    arguments = parser.parse_args()
    if arguments.triton and not (arguments.triton / tutorials.FOLDER).is_dir():
        parser.error(f"{arguments.triton} has no {tutorials.FOLDER}; name the root of a clone of Triton")
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    for gpu in (BY_NAME[targets.resolve(name).name] for name in arguments.targets):
        for name in arguments.kernels:
            if (ours := own.main_loop(name, gpu)) is None:
                continue
            peer = arguments.triton and tutorials.main_loop(arguments.triton, name, gpu)
            found = [ours, *[peer] * bool(peer)]
            print("|", " | ".join([gpu.arch, name, *cells(found)]), "|", flush=True)
            for loop in found if arguments.instructions else ():
                print("   ", *(f"{count} {opcode}," for opcode, count in loop.opcodes.most_common(12)))


if __name__ == "__main__":
    main()
