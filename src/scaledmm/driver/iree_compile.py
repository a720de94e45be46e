"""Has IREE compile a program, and words its failures in the user's terms."""

from __future__ import annotations

import errno
import importlib.util
import re
from pathlib import Path

from scaledmm import subprocesses
from scaledmm.core.options import Options
from scaledmm.driver import recordings
from scaledmm.driver.driver_limits import keep_within_limits
from scaledmm.driver.kernel_bodies import KernelBodies
from scaledmm.driver.subnormals import keep_subnormals
from scaledmm.errors import CompilerError, Diagnostic, Error, InputError, Origin, UnsupportedProgramError
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program, origin
from scaledmm.kernels.gpu import device

_INPUT, _HALFWAY, _OUTPUT = "input.mlir", "halfway.mlir", "module.vmfb"
_FLAGS = (
    "--iree-input-type=torch",
    "--iree-input-demote-f64-to-f32=false",
    "--iree-opt-const-eval=false",  # it would fold with the compiler's arithmetic, not with eager's
    "--mlir-print-op-on-diagnostic=false",
    "--mlir-print-debuginfo",  # so that a failure in the second run still names a line of the input
)
# IREE may blame a constant for an op that it left unconverted. Only the IR at that point shows the op.
_SHOWING_THE_FAILURE = "--mlir-print-ir-after-failure", "--mlir-print-local-scope"
# IREE would give each weight the lines of all of them.
_ON_GLOBALS = re.compile(r'"util\.global(?:\.load)?"\(.*')
_ERROR = re.compile(rf"^(?:{_INPUT}:(?P<line>\d+):\d+: |.*?: )?error: (?P<message>.*)", re.MULTILINE | re.IGNORECASE)
_CRASHED_KERNEL = re.compile(r"on function '@\"?(?P<name>[^'\"]+)")
_UNCONVERTED = re.compile(rf'= "?torch\.(?:aten|prims)\..* loc\(.*?"{_INPUT}":(?P<line>\d+)')


def compile_module(program: Program, options: Options, scratch: Path, text: str | None = None) -> Path:
    """Compiles `program` in the folder `scratch`, and returns the path of the module. `text` is its generic form."""
    text, backend = text or program.text(generic=True), options.target.backend
    bodies = KernelBodies(text, _INPUT)  # only a CPU's compile stops early enough to put them back
    _write(scratch / _INPUT, _ON_GLOBALS.sub(r"\g<0> loc(unknown)", bodies.rest if backend == "cpu" else text))
    flags = [*_FLAGS, *options.target.iree_flags, *device.compiler_flags(options)]
    flags += [f"--verify={options.verify_passes:d}"]
    records = options.decode_entry and backend in ("cuda", "rocm")
    flags += recordings.FLAGS if records else ()
    kinds = ("intermediates", "binaries")  # PTX counts as a binary
    dump = [f"--iree-hal-dump-executable-{kind}-to={options.dump_dir.resolve()}" for kind in kinds if options.dump_dir]

    def run(source: str, *last: str) -> None:
        done = subprocesses.run([_compiler(), source, *flags, *last, *dump], cwd=scratch)
        if done.returncode:
            raise _failure(program, text, scratch, [source, *flags, *last], done)

    def for_the_driver(hal: str) -> str:
        return keep_within_limits(recordings.record(hal, program.functions) if records else hal, backend)

    # Each edit needs IR that exists only after one of IREE's phases.
    phase, edit = {
        "cpu": ("executable-configurations", lambda ir: keep_subnormals(bodies.put_back(ir), options.target)),
        "cuda": ("hal", for_the_driver),
        "rocm": ("hal", for_the_driver),
    }.get(backend, (None, None))
    if edit is None:
        run(_INPUT, "-o", _OUTPUT)
    else:
        run(_INPUT, "-o", _HALFWAY, f"--compile-to={phase}")
        _write(scratch / _HALFWAY, edit((scratch / _HALFWAY).read_text(encoding="utf-8")))
        run(_HALFWAY, "-o", _OUTPUT, f"--compile-from={phase}")
    return scratch / _OUTPUT


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise _no_space(path.parent) if error.errno == errno.ENOSPC else error from None


def _no_space(scratch: Path) -> Error:
    return InputError(f"no space is left in {scratch.parent} to compile in; free some, or set TMPDIR")


def _compiler() -> Path:
    """The binary itself: its Python wrapper would stand between us and a signal."""
    package = importlib.util.find_spec("iree.compiler")
    if package is None or package.origin is None:
        raise InputError("IREE's compiler is not installed; install scaledmm with its dependencies to compile")
    return Path(package.origin).parent / "_mlir_libs" / "iree-compile"


def _failure(program: Program, text: str, scratch: Path, flags: list[str], done: subprocesses.Finished) -> Error:
    log = done.stderr
    if "No space left on device" in log:
        return _no_space(scratch)
    error = _ERROR.search(log)
    unsupported = error is not None and "failed to legalize operation 'torch." in error["message"]
    blamed = error
    if error and unsupported and "'torch.constant" in error["message"]:
        blamed = _UNCONVERTED.search(subprocesses.run([_compiler(), *flags, *_SHOWING_THE_FAILURE], cwd=scratch).stderr)
    line = int(blamed["line"]) if blamed and blamed["line"] else _line_of_crash(log, flags, scratch)
    operation = None if line is None else _operation_at(program, text, line)
    where = Origin() if operation is None else origin(operation)
    if unsupported and operation is not None:
        name = operation.name.removeprefix("torch.")
        suggestion = "rewrite it with other ops, or use torch.compile, which leaves such ops to PyTorch"
        return UnsupportedProgramError(
            Diagnostic(where, f"IREE cannot compile {name} with these arguments; {suggestion}")
        )
    reproducer = subprocesses.keep_reproducer(done, ["iree-compile", *flags], [scratch / flags[0]])
    cause = f"failed: {error['message'][:300]}" if error else f"crashed ({subprocesses.ending(done)})"
    return CompilerError(str(Diagnostic(where, f"IREE's compiler {cause}; {reproducer} reproduces it")), reproducer)


def _line_of_crash(log: str, flags: list[str], scratch: Path) -> int | None:
    """LLVM names only the kernel that it died on. IREE's earlier stages, run again, show where that is launched."""
    kernel = _CRASHED_KERNEL.search(log)
    if kernel is None:
        return None
    earlier = [*flags[1 : flags.index("-o")], *_SHOWING_THE_FAILURE, "--compile-to=flow"]
    flow = subprocesses.run([_compiler(), _INPUT, *earlier], cwd=scratch).stdout
    launch = re.search(rf'flow\.dispatch .*::@"?{re.escape(kernel["name"])}\b.*?"{_INPUT}":(\d+)', flow)
    return int(launch[1]) if launch else None


def _operation_at(program: Program, text: str, line: int) -> mlir.Operation | None:
    """Reading the text back gives the same operations in the same order, each located at its line."""
    try:
        printed = Program(mlir.Module.parse(text, program.module.context))
    except mlir.MLIRError:
        return None
    pairs = zip(program.operations(in_kernels=True), printed.operations(in_kernels=True), strict=True)
    return next((operation for operation, copy in pairs if origin(copy).line == line), None)
