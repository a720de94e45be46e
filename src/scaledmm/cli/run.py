"""Run a compiled model on inputs from a file.

Inputs go by the exported program's input names, and results by output_0, output_1 and so on. An .npy file holds
one input, so give one for each, in order. This command needs neither torch nor a compiler.

Example:
  scaledmm run mlp --input x.safetensors -o y.safetensors
"""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path

from scaledmm.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=Path, help="a folder that `scaledmm compile` wrote")
    parser.add_argument(
        "--input", metavar="IN", type=Path, action="append", default=[], help="a .safetensors, .npz or .npy file"
    )
    parser.add_argument(
        "-o", "--output", metavar="OUT", type=Path, required=True, help="the .safetensors, .npz or .npy file to write"
    )
    parser.add_argument("--function", metavar="NAME", help="the function to call (default: main, or the only one)")
    parser.add_argument("--threads", metavar="N", type=int, help="how many CPU threads to use (default: all cores)")
    parser.add_argument("--device", metavar="N", help="the index of the GPU to run on (default: 0)")
    parser.add_argument("--interpret", action="store_true", help="run a GPU's code in an interpreter, with no GPU")
    parser.add_argument("--check-weights", action="store_true", help="first read every weight and compare its hash")


def run(arguments: argparse.Namespace) -> int:
    from scaledmm import runtime
    from scaledmm.runtime import tensor_files

    output = arguments.output
    tensor_files.check_suffix(output)
    if arguments.interpret and arguments.device is not None:
        raise InputError("--interpret uses no GPU; leave --device out")
    opened = {"check_weights": arguments.check_weights, "device": arguments.device, "load": not arguments.interpret}
    executable = runtime.open_executable(arguments.model, arguments.threads, **opened)
    signature = executable.signature(arguments.function)
    inputs = tensor_files.read_inputs(arguments.input, signature.inputs)
    sources = [*arguments.input, *(arguments.model / name for name in executable.folder.contents)]
    if output.exists() and any(map(output.samefile, sources)):
        raise InputError(f"{output} is an input or a part of the model; write the results to another file")
    if output.is_file() and output.stat().st_size and not _holds_results(output):
        raise InputError(f"{output} holds something other than results, and is kept; give -o another file")
    if arguments.interpret:
        from scaledmm.simulator.calls import interpret

        (arrays,) = interpret(executable.folder, [inputs], arguments.function)
        print(f"Interpreted for {executable.folder.manifest.target.name}, with no GPU.", file=sys.stderr)
    else:
        arrays = executable.run(inputs, function=arguments.function)
    results = zip(signature.outputs, arrays, strict=True)
    tensor_files.write(output, {spec.name: tensor_files.in_memory(spec.dtype, array) for spec, array in results})
    return 0


def _holds_results(path: Path) -> bool:
    """The one array of an .npy file has no name, and so counts as a result."""
    from scaledmm.runtime import tensor_files

    try:
        return all(re.fullmatch(r"(output_\d+)?", name) for name in tensor_files.read(path))
    except InputError:
        return False
