"""Runs the programs of Arm's tosa-tools, which the extra `scaledmm[tosa]` installs."""

from __future__ import annotations

import importlib.util
import os
import shutil
from pathlib import Path

from scaledmm import subprocesses
from scaledmm.errors import CompilerError, InputError

_LONGEST_LOG = 2000  # characters


def find(tool: str) -> str:
    """The program itself comes before the script that pip wraps it in, which is slow to start and hides a crash."""
    package = importlib.util.find_spec("tosa_tools")
    folders = [str(Path(folder, "bin")) for folder in (package and package.submodule_search_locations) or ()]
    path = shutil.which(tool, path=os.pathsep.join([*folders, *os.get_exec_path()]))
    if path is None:
        raise InputError(f".tosa files and Arm's reference model need {tool}; install scaledmm[tosa]")
    return path


def call(tool: str, *arguments: str | Path, text: str = "") -> str:
    """What the tool prints, given `text` as its input."""
    done = subprocesses.run([find(tool), *arguments], text=text)
    if done.returncode:
        raise CompilerError(
            f"{tool} failed ({subprocesses.ending(done)}): {(done.stderr + done.stdout)[:_LONGEST_LOG]}"
        )
    return done.stdout
