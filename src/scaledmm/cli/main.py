"""The `scaledmm` command: finds the subcommand, and turns errors into messages and exit statuses."""

from __future__ import annotations

import argparse
import importlib
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Sequence

import scaledmm
from scaledmm import patches
from scaledmm.core import versions

_COMMANDS = (
    "compile",
    "run",
    "verify",
    "evaluate",
    "inspect",
    "bench",
    "quantize",
    "text.generate",
    "text.chat",
    "text.embed",
    "text.classify",
    "text.serve",
    "targets",
    "check_gpu",
)
_EXIT_STATUSES = """\
exit status:
  0 done, 1 results differ, 2 bad input or usage, 3 unsupported or no such device, 4 the compiler failed,
  5 no time for some checks"""
_INTERRUPTED, _BROKEN_PIPE = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.version:
        found = versions.installed()
        print("\n".join(f"{name} {found.get(name, 'not installed')}" for name in ("scaledmm", *versions.TOOLCHAIN)))
        return 0
    if arguments.command is None:
        parser.print_help(sys.stderr)
        return 2
    return guarded(parser.prog, lambda: arguments.run(arguments))


def guarded(program: str, command: Callable[[], int]) -> int:
    """The exit status of `command`. A failure becomes a short message, never a traceback."""
    try:
        with patches.torchao_notices_hidden():
            warnings.showwarning = lambda message, *_, **__: print(f"{program}: warning: {message}", file=sys.stderr)
            return command()
    except scaledmm.Error as error:
        message, status = str(error), error._exit_status
    except KeyboardInterrupt:
        message, status = "interrupted", _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it once more at exit
        return _BROKEN_PIPE
    except OSError as error:
        message, status = f"{error.filename}: {error.strerror}" if error.filename else str(error), 2
    except ModuleNotFoundError as error:
        message, status = f"this command needs {error.name}; install scaledmm with its extra [all]", 2
    except Exception as error:
        if os.environ.get("SCALEDMM_TRACEBACK"):
            raise
        message, status = f"internal error: {error!r}; SCALEDMM_TRACEBACK=1 shows where", 4
    print(f"{program}: error: {message}", file=sys.stderr)
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scaledmm",
        description="Compiles PyTorch programs with FP8, MXFP8, MXFP4 and NVFP4 matmuls for CPUs and GPUs.",
        epilog=_EXIT_STATUSES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="print the versions of scaledmm and its toolchain")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for path in _COMMANDS:
        module = importlib.import_module(f"scaledmm.cli.{path}")
        description = inspect.getdoc(module) or ""
        command = commands.add_parser(
            path.rpartition(".")[2].replace("_", "-"),
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser
