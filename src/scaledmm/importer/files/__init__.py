"""`.pt2` files, FP4 included."""

from __future__ import annotations

import contextlib
import copy
import io
import os
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.export import ExportedProgram

from scaledmm import patches
from scaledmm.core.progress import compile_stage
from scaledmm.errors import InputError, UnsupportedProgramError
from scaledmm.importer import branches, tracing
from scaledmm.importer.branches import verdicts
from scaledmm.importer.branches.verdicts import Verdicts
from scaledmm.importer.files.archive import GRAPH, Archive
from scaledmm.importer.files.vetting import UntrustedError
from scaledmm.importer.graphs.origins import folders_hidden
from scaledmm.runtime.artifact import staging
from scaledmm.runtime.artifact.folder import as_path

_EXPORT_IT = "export the model with torch.export.export, and write the result with scaledmm.save_program"
_VERDICTS = "scaledmm_sizes.json"


def save_program(
    program: ExportedProgram, path: str | os.PathLike[str], *, module: torch.nn.Module | None = None
) -> None:
    """`torch.export.save`, for programs with FP4 tensors too. An earlier file stays whole if saving fails.

    A file that holds FP4, or returns one of `torch.return_types`, opens only with `load_program`.

    `module` is the one that was exported. The sizes that export never saw are then checked against it, and the file
    keeps the verdicts, so that its model takes the sizes that the module's own would.
    """
    if not isinstance(program, ExportedProgram):
        raise InputError(f"expected an ExportedProgram, not a {type(program).__name__}; {_EXPORT_IT}")
    if not isinstance(module, torch.nn.Module | None):
        raise InputError(f"module must be the torch.nn.Module that was exported, not a {type(module).__name__}")
    checked = verdicts.kept(program) if module is None else _checked(program, module)
    try:
        with (
            _replacing(as_path(path)) as file,
            patches.serialiser_knowing_fp4(),
            patches.serialiser_knowing_return_types(),
            folders_hidden(program.graph_module),
        ):
            extra_files = {_VERDICTS: checked.text()} if checked else None
            torch.export.save(_without_mixed_aliases(program), file, extra_files=extra_files)
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise UnsupportedProgramError(f"PyTorch cannot save this program: {_first_line(error)}") from error


def load_program(path: str | os.PathLike[str]) -> ExportedProgram:
    """Reads what `save_program` or `torch.export.save` wrote, and runs no code from it."""
    try:
        with as_path(path).open("rb") as file:
            return _load(_opened(file, path), path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error


@compile_stage("checking sizes")
def _checked(program: ExportedProgram, module: torch.nn.Module) -> Verdicts:
    [trace] = tracing.traced([program])
    branches.check_source(trace, program, module, "swizzled")
    return Verdicts.of(branches.settled(trace, program, module, "swizzled"))


def _opened(file: BinaryIO, path: object) -> Archive:
    if file.read(2) != b"PK":
        raise InputError(f"{path} is not a .pt2 file; {_EXPORT_IT}")
    try:
        members = zipfile.ZipFile(file)
        if members.infolist()[0].header_offset:  # what is left of the file ends in an archive nested in it
            raise zipfile.BadZipFile("its index is missing")
    except Exception as error:
        raise _damaged(path, error) from error
    archive = Archive(members)
    if "data.pkl" in archive.names:
        raise InputError(f"{path} was written by torch.save, as a state dict is, and is no program; {_EXPORT_IT}")
    if GRAPH not in archive.names:
        raise InputError(f"{path} holds no exported program; {_EXPORT_IT}")
    return archive


def _load(archive: Archive, path: object) -> ExportedProgram:
    try:
        with (
            patches.serialiser_knowing_fp4(),
            patches.serialiser_knowing_return_types(),
            patches.torchao_notices_hidden(),
        ):
            warnings.simplefilter("ignore", FutureWarning)  # until that block ends
            program = archive.program()
        if (name := f"extra/{_VERDICTS}") in archive.names:
            verdicts.keep(program, Verdicts.read(archive.read(name)))
        return program
    except UntrustedError as error:
        raise InputError(
            f"{path} holds {error}, and reading that could run code. If you trust the file, read it with "
            "torch.export.load and pass the program, or allow a class with torch.serialization.add_safe_globals"
        ) from None
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise _damaged(path, error) from error
    except ModuleNotFoundError as error:
        raise InputError(f"{path} needs the Python package {error.name}; install it") from error
    except Exception as error:
        raise InputError(
            f"PyTorch {torch.__version__} cannot load {path}: {_first_line(error)}. Import the package that defines "
            "any custom op or type in it first, or export it again with this PyTorch"
        ) from error


def _damaged(path: object, error: Exception) -> InputError:
    cause = re.sub("Bad CRC-32 for file (.*)", r"\1 fails its checksum", str(error))
    return InputError(f"{path} is cut short or damaged ({cause}); copy or save it again")


def _without_mixed_aliases(program: ExportedProgram) -> ExportedProgram:
    """PyTorch loads all weights that share a storage with one dtype, such as FP4 and the bytes that it views."""
    first_dtypes: dict[int, torch.dtype] = {}

    def separate(tensor: Any) -> Any:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return tensor
        shared = first_dtypes.setdefault(tensor.untyped_storage().data_ptr(), tensor.dtype) != tensor.dtype
        return copy.deepcopy(tensor) if shared else tensor

    separated = copy.copy(program)
    separated._state_dict = {name: separate(tensor) for name, tensor in program.state_dict.items()}
    separated._constants = {name: separate(tensor) for name, tensor in program.constants.items()}
    return separated


class _LateFailingFile(io.BufferedWriter):
    """Keeps a write's error for later, because PyTorch's archive writer aborts the process when a write fails."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        if self.error is None:
            try:
                super().write(data)
            except OSError as error:
                self.error = error
        return len(data)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    with staging.replacing_file(path) as staged, _LateFailingFile(io.FileIO(staged, "w")) as file:
        yield file
        if file.error:
            raise file.error


def _first_line(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300].rstrip('.')}"
