"""`.tosa` files, the specification's own serial form, which Arm's translator reads and writes.

That form drops every attribute that is not TOSA's, but keeps the text of each op's location. So scaledmm's own
attributes, by which a matmul comes back with its tuned kernel, travel there.
"""

from __future__ import annotations

import contextlib
import re
import tempfile
from pathlib import Path

from scaledmm.core import documents
from scaledmm.errors import CompilerError, InputError, UnsupportedProgramError
from scaledmm.importer.dialect import mlir_text
from scaledmm.importer.tosa import arm_tools
from scaledmm.ir import tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.program import Program
from scaledmm.ir.values import attribute

SUFFIX = ".tosa"
_IDENTIFIER = b"TOSA"  # follows the four bytes of the root's offset
_OURS = "scaledmm."
_CARRIER = re.compile(r"loc\(fused<(?P<attributes>\{.*\})>\[unknown\]\)", re.DOTALL)


def is_named_so(file: Path) -> bool:
    return file.suffix.lower() == SUFFIX


def is_flatbuffer(start: bytes) -> bool:
    return start[4:8] == _IDENTIFIER


def as_text(file: Path, *flags: str) -> str:
    """In generic form. It goes through a file, since the translator prints a note on what an older one wrote."""
    with documents.open_file(file) as opened:
        if not is_flatbuffer(opened.read(8)):
            raise InputError(f"{file} is not serialised TOSA; if it is MLIR text, name it {file.stem}.mlir")
    with tempfile.TemporaryDirectory(prefix="scaledmm-") as folder:
        text = Path(folder, "graph.mlir")
        try:
            arm_tools.call(
                "tosa-translate", "--deserialize", "--mlir-print-op-generic", *flags, file.absolute(), "-o", text
            )
        except CompilerError as error:
            cause = "it is damaged, or of a version of TOSA that tosa-tools does not read"
            raise InputError(f"cannot read {file}: {cause}; write it again.\n{error}") from None
        return text.read_text(encoding="utf-8")


def read(file: Path) -> Program:
    """An op has no line in such a file, so messages give its number instead."""
    program = mlir_text.parse(as_text(file, "--mlir-print-debuginfo"), str(file))
    with program.editing():
        for number, operation in enumerate(tosa.operations(program), 1):
            if carried := _carried(operation.location):
                for owner, holder in _holders(operation, program).items():
                    for item in carried.get(owner, ()):
                        if item.name.startswith(_OURS):
                            holder.attributes[item.name] = item.attr
            operation.location = mlir.Location.file(str(file), number, 0)
    return program


def write(text: str, file: Path) -> None:
    program = mlir_text.parse(text, str(file))
    if len(names := list(program.definitions())) > 1:
        raise UnsupportedProgramError(
            f"a {SUFFIX} file holds one function, not {len(names)}; give --function, or name an .mlir file"
        )
    with program.editing():
        unknown = mlir.Location.unknown()
        for number, operation in enumerate(tosa.operations(program)):
            holders = _holders(operation, program) if number == 0 else {"op": operation}
            carried = {owner: found for owner, holder in holders.items() if (found := _ours(holder))}
            operation.location = mlir.Location.fused([unknown], attribute(carried)) if carried else unknown
        text = program.text(generic=True, locations=True)
    arm_tools.call("tosa-translate", "--serialize", "-o", file, text=text)


def _holders(operation: mlir.Operation, program: Program) -> dict[str, mlir.Operation]:
    """The function and the module have no location in the file, so the first op carries their attributes too."""
    return {"op": operation, "function": program.at_top("func.func")[0], "module": program.module.operation}


def _ours(operation: mlir.Operation) -> dict[str, mlir.Attribute]:
    return {name: operation.attributes[name] for name in operation.attributes if name.startswith(_OURS)}


def _carried(place: mlir.Location) -> dict[str, mlir.DictAttr]:
    """The translator gives the text of a location back as a name. Other writers put anything there."""
    if isinstance(place, mlir.NameLoc) and (match := _CARRIER.fullmatch(place.name_str)):
        with contextlib.suppress(mlir.MLIRError):
            found = mlir.Attribute.parse(match["attributes"])
            return {item.name: item.attr for item in found if isinstance(item.attr, mlir.DictAttr)}
    return {}
