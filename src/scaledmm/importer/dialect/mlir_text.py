"""Reads MLIR text that anyone wrote: the Torch dialect or TOSA, in custom or generic syntax."""

from __future__ import annotations

import re
import sys
from pathlib import Path

from scaledmm import subprocesses
from scaledmm.core.options import STAGES
from scaledmm.errors import InputError
from scaledmm.importer.dialect.call_sites import ARGUMENTS, EXAMPLE_SHAPES, V1_SWIZZLE
from scaledmm.importer.dialect.tosa_spellings import in_older_tosa
from scaledmm.ir import blobs
from scaledmm.ir.bindings import mlir, new_context, within
from scaledmm.ir.program import Program, before, operands, origin, replace
from scaledmm.ir.torch_ops import OPAQUE
from scaledmm.ir.torch_types import TorchTensor
from scaledmm.ir.values import emit
from scaledmm.runtime.artifact.safetensors import map_file

_UNNAMED = "-"  # the file that the parser's locations are in
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_DICTIONARY = rf'\{{(?:{_STRING}|[^{{}}"]|\{{(?:{_STRING}|[^{{}}"])*+\}})*+\}}'  # nested up to once
_COMMENTS = re.compile(rf"({_STRING})|//[^\n]*")
_CALLS = re.compile(
    rf"""torch\.operator\s*{_STRING}
    | (?P<generic>"torch\.aten\._scaled_mm(?:_v2)?")(?=\s*\()
    | {_STRING}
    | (?P<name>torch\.aten\._scaled_mm(?:_v2)?)(?P<operands>\s+%[^:{{]*)(?P<attributes>{_DICTIONARY}\s*)?
      :(?P<types>[^%]*?)->""",
    re.VERBOSE,
)
# The names of weights and state. `torch.operator` has an attribute `name` of its own.
_NAMED = re.compile(r'(?P<op>"scaledmm\.(?:weight|state|state\.load|state\.store)"\([^)]*\) \{)name\b')
_OPAQUE_NAMED = re.compile(rf'{OPAQUE}\s+(?P<op>"scaledmm\.[a-z.]+"\s*\([^)]*\)\s*\{{\s*)scaledmm\.name\b')
_TENSOR, _INT_LIST = r"v?tensor(<.*>)?", r"list<int>"
_OPERAND_TYPES = {
    **dict.fromkeys(("recipe_a", "recipe_b", "swizzle_a", "swizzle_b", "contraction_dim"), _INT_LIST),
    **dict.fromkeys(("bias", "scale_result"), rf"none|{_TENSOR}|optional<{_TENSOR}>"),
    "out_dtype": r"none|int|optional<int>",
    "use_fast_accum": r"bool",
}
_SHAPE = r"\[(\d+(, \d+)*)?\]"
_OWN_ATTRIBUTES = {EXAMPLE_SHAPES: rf"\[{_SHAPE}(, {_SHAPE}){{3}}\]", V1_SWIZZLE: r"[01] : i64"}


def read(file: Path) -> Program:
    """The resources that scaledmm wrote, after the module or beside it, become weights without being parsed."""
    contents = map_file(file)
    start = contents.find(blobs.OPENING)
    text = decoded(contents[:] if start < 0 else contents[:start], str(file))
    program, beside = parse(text, str(file)), blobs.beside(file)
    if start >= 0:
        program.weights = blobs.read_section(contents, start, file)
    elif "dense_resource<" in text and "dialect_resources" not in text and beside.exists():
        program.weights = blobs.read_section(map_file(beside), 0, beside)
    return program


def parse(text: str, filename: str) -> Program:
    """Raises InputError, naming `filename` and the line, if the text is not well-formed IR."""
    text = in_older_tosa(_with_opaque_calls(_OPAQUE_NAMED.sub(r"\g<op>name", text)))
    with within(new_context()):
        try:
            module = mlir.Module.parse(text)
        except mlir.MLIRError as error:
            module = _parse_as_iree(text)
            if module is None:
                raise InputError(_explain(error, filename)) from None
        program = Program(module)
        _name_the_file(program, filename)
        for operation in program.operations(OPAQUE):
            if operation.attributes["name"].value in ARGUMENTS:
                _restore(operation)
    return program


def decoded(data: bytes, filename: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{filename} is not UTF-8 text; if it is MLIR bytecode, print it as text first") from error


def printed(program: Program, generic: bool = False, locations: bool = False) -> str:
    """As `Program.text`, which falls back to the generic form once the upstream verifier dislikes a scaled matmul."""
    has_calls = bool(program.operations(*ARGUMENTS))
    asm = program.module.operation.get_asm(
        print_generic_op_form=generic, enable_debug_info=locations, assume_verified=has_calls
    )
    return str(asm).rstrip("\n") + "\n"


def of_stage(program: Program, stage: str, locations: bool = False) -> str:
    """The first is for `torch-mlir-opt`, so what that would refuse is a `torch.operator`. The last is for IREE."""
    text = printed(program, stage == STAGES[-1], locations)
    if stage != STAGES[0]:
        return text
    text = _NAMED.sub(rf"{OPAQUE} \g<op>scaledmm.name", text)
    try:
        program.module.operation.verify()
    except mlir.MLIRError:
        return _with_opaque_calls(text)
    return text


def _with_opaque_calls(text: str) -> str:
    """Spells each scaled matmul as a `torch.operator`, on the lines where it stood.

    The parser always runs torch-mlir's verifier for these ops, which refuses valid calls and stops at the first.
    """
    if "_scaled_mm" not in text:
        return text

    def opaque(match: re.Match[str]) -> str:
        if match["name"]:
            return f'{OPAQUE} "{match["name"]}"({match["operands"]}){match["attributes"] or ""}: ({match["types"]}) ->'
        return f"{OPAQUE} {match[0]}" if match["generic"] else match[0]

    return _CALLS.sub(opaque, _COMMENTS.sub(lambda match: match[1] or "", text))


def _restore(operation: mlir.Operation) -> None:
    name = operation.attributes["name"].value
    if (fault := _signature_fault(name, operation)) is not None:
        raise InputError(f"{origin(operation)}: {name} {fault}")
    attributes = {key: operation.attributes[key] for key in operation.attributes if key != "name"}
    with before(operation):
        replace(operation, [emit(name, operands(operation), operation.result.type, **attributes)])


def _signature_fault(name: str, operation: mlir.Operation) -> str | None:
    arguments = ARGUMENTS[name]
    if len(operation.operands) != len(arguments):
        return f"takes {len(arguments)} operands ({', '.join(arguments)}), but it has {len(operation.operands)}"
    if len(operation.results) != 1 or TorchTensor.of(operation.result.type) is None:
        return "must have one result, a tensor"
    scales = rf"list<{_TENSOR}>" if "recipe_a" in arguments else _TENSOR
    patterns = _OPERAND_TYPES | {"self": _TENSOR, "mat2": _TENSOR, "scale_a": scales, "scale_b": scales}
    for argument, operand in zip(arguments, operation.operands, strict=True):
        if not re.fullmatch(rf"!torch\.({patterns[argument]})", str(operand.type)):
            return f"cannot take a {operand.type} as {argument}"
    for key, pattern in _OWN_ATTRIBUTES.items():
        if key in operation.attributes and not re.fullmatch(pattern, str(operation.attributes[key])):
            return f"has a malformed {key}; leave it out"
    return None


def _name_the_file(program: Program, filename: str) -> None:
    for operation in program.operations():
        place = operation.location
        if isinstance(place, mlir.FileLineColLoc) and place.filename in (_UNNAMED, "<stdin>"):
            operation.location = mlir.Location.file(filename, place.start_line, place.start_col)


def _parse_as_iree(text: str) -> mlir.Module | None:
    """Custom syntax changes between builds of MLIR. IREE's build may know this one, and can print it generically."""
    flags = ["--mlir-print-op-generic", "--mlir-print-debuginfo", "--allow-unregistered-dialect"]
    command = [sys.executable, "-m", "iree.compiler.tools.scripts.iree_opt", *flags]
    printed = subprocesses.run(command, text=text)
    try:
        return mlir.Module.parse(in_older_tosa(printed.stdout)) if printed.returncode == 0 else None
    except mlir.MLIRError:
        return None


def _explain(error: mlir.MLIRError, filename: str) -> str:
    lines = []
    for diagnostic in error.error_diagnostics:
        line = re.fullmatch(rf'loc\("{_UNNAMED}"(:\d+):\d+\)', str(diagnostic.location))
        lines.append(f"{filename}{line[1] if line else ''}: {diagnostic.message}")
    return "\n".join(lines) or f"{filename}: this is not MLIR"
