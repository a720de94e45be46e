"""Continue a prompt with a Hugging Face checkpoint, or with a folder compiled from one.

The prompt goes through the chat template, if there is one. Text streams to stdout, and the speed goes to stderr.
The checkpoint's generation_config.json gives the defaults, and --temperature 0 is greedy. Compiles are cached.

Example:
  scaledmm generate HuggingFaceTB/SmolLM2-135M-Instruct --quantize fp8 --prompt "What is a compiler?"
"""

from __future__ import annotations

import argparse
import sys

from scaledmm.cli.text import prompting
from scaledmm.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", metavar="TEXT", required=True, help="the text to answer or to continue")
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    prompting.add_arguments(parser, max_new_tokens=256)


def run(arguments: argparse.Namespace) -> int:
    needs_template = arguments.system is not None or bool(arguments.template_option)
    if arguments.raw and needs_template:
        raise InputError("--system and --template-option go through the chat template, which --raw skips")
    speaker = prompting.Speaker(arguments)
    if needs_template or (speaker.tokenizer.has_chat_template and not arguments.raw):
        speaker.answer(prompt := speaker.encode_chat([{"role": "user", "content": arguments.prompt}]), [])
    else:
        speaker.answer(prompt := speaker.tokenizer.encode(arguments.prompt), [], continues=True)
    print(speaker.speeds(len(prompt)), file=sys.stderr)
    return 0
