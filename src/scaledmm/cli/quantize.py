"""Quantise a checkpoint, and write it in the compressed-tensors format.

transformers and vLLM read that format, and so does every command here. The folder must be new or empty.

Example:
  scaledmm quantize HuggingFaceTB/SmolLM2-135M-Instruct --quantize nvfp4a16 --calibration self -o smollm2-nvfp4
"""

from __future__ import annotations

import argparse
from pathlib import Path

from scaledmm.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="CHECKPOINT", help="the folder or the hub id of an ordinary checkpoint")
    parser.add_argument(
        "--quantize", metavar="RECIPE", required=True, help="fp8, mxfp8, mxfp4, nvfp4, mxfp4a16 or nvfp4a16"
    )
    common.add_task(parser)
    common.add_rounding(parser)
    common.add_revision(parser)
    parser.add_argument("-o", "--output", metavar="FOLDER", type=Path, required=True, help="the folder to write")


def run(arguments: argparse.Namespace) -> int:
    from scaledmm import checkpoints

    checkpoints.quantize_to(arguments.source, arguments.output, arguments.revision, **common.choices(arguments))
    return 0
