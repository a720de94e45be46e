"""Show each matmul and attention of a program with its kernel, without compiling; or describe a compiled model.

The exit status is 2 if a call is invalid, and otherwise 3 if one is unsupported.

Example:
  scaledmm inspect mlp.pt2 --target h100
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scaledmm.cli import common, compile
from scaledmm.core.options import STAGES
from scaledmm.core.signature import MAIN, recorder
from scaledmm.core.tables import aligned
from scaledmm.errors import InvalidProgramError, Origin, UnsupportedProgramError
from scaledmm.ops import registry

if TYPE_CHECKING:
    from scaledmm.driver.stopped import Stopped

Report = dict[str, Any]
_KEYS = {op.name: op.name for op in registry.OPS} | {registry.MATMUL.name: "calls"}  # of each op's rows in a report
_NO_COLUMNS = ("op", "file", "line", "reason", "sum_error")
_REFUSALS = {"invalid": InvalidProgramError, "unsupported": UnsupportedProgramError}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_source(parser, "a .pt2, .mlir or .tosa file, a checkpoint, or a folder that compile wrote")
    common.add_options(parser)
    parser.add_argument(
        "--resources", action="store_true", help="compile, and show each GPU kernel's grid, registers and the like"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    stopped = common.stopped(arguments)
    compiled = not stopped and common.is_compiled(arguments)
    report = _of_model(arguments) if compiled else _of_source(arguments, stopped)
    verdicts = {call.get("verdict") for rows in _tables(report) for call in rows}
    status = next((error._exit_status for verdict, error in _REFUSALS.items() if verdict in verdicts), 0)
    if arguments.resources and not status:
        report["resources"] = _resources(arguments, compiled)
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        print("\n".join(_model_lines(report) if compiled else _source_lines(report)))
    return status


def _resources(arguments: argparse.Namespace, compiled: bool) -> list[Report]:
    from scaledmm.driver import resources
    from scaledmm.runtime.artifact import folder

    with tempfile.TemporaryDirectory(prefix="scaledmm-") as scratch:
        if not compiled:
            compile.to_folder(arguments, Path(scratch))
        opened = folder.read(Path(arguments.source if compiled else scratch))
        return [dataclasses.asdict(each) for each in resources.of_kernels(opened)]


def _of_source(arguments: argparse.Namespace, stopped: Stopped | None) -> Report:
    from scaledmm.driver import inspection

    options = common.options(arguments, stopped)
    if stopped and stopped.stage != STAGES[0]:
        return {"target": options.target.name, **_by_op(inspection.rows_after(stopped))}
    source = Path(arguments.source) if stopped else common.source(arguments)
    skipped = _skipped(getattr(source, "generation", None))
    return {"target": options.target.name, **_by_op(inspection.rows(source, options)), **skipped}


def _of_model(arguments: argparse.Namespace) -> Report:
    from scaledmm.runtime import upstream_command
    from scaledmm.runtime.artifact import folder
    from scaledmm.runtime.artifact.manifest import MODULE
    from scaledmm.runtime.llm import settings

    opened = folder.read(Path(arguments.source))
    manifest, module = opened.manifest, opened.contents[MODULE]
    functions = {
        name: {
            "inputs": [f"{spec.name}: {spec}" for spec in signature.inputs],
            "outputs": [f"{spec.name}: {spec}" for spec in signature.outputs],
            "conditions": signature.conditions(),
            "forms": manifest.forms(name),
            "graphs": [form for form in manifest.forms(name).values() if recorder(form).encode() in module],
            "command": upstream_command.command(opened, name),
        }
        for name, signature in manifest.signatures().items()
    }
    return {
        "target": manifest.target.name,
        "features": list(manifest.target.features),
        **(functions[manifest.function()] if MAIN in functions or len(functions) == 1 else {}),
        "functions": functions,
        "state": [f"{spec.name}: {spec}" for spec in manifest.state],
        "files": {name: file.size for name, file in manifest.files.items()},
        "versions": manifest.versions,
        **_by_op(manifest.calls),
        **_skipped(settings.of_folder(opened) if settings.is_language_model(opened) else None),
    }


def _skipped(generation: Any) -> Report:
    return {"skipped": generation.skipped} if generation else {}


def _by_op(rows: Iterable[Report]) -> dict[str, list[Report]]:
    """The first folders name no op, and hold only matmuls."""
    tables: dict[str, list[Report]] = {"calls": []}
    for row in rows:
        name: str = row.get("op", registry.MATMUL.name)
        tables.setdefault(_KEYS.get(name, name), []).append(row)
    return tables


def _tables(report: Report) -> list[list[Report]]:
    return [report[key] for key in _KEYS.values() if report.get(key)]


def _source_lines(report: Report) -> list[str]:
    reasons = [
        f"{str(Origin(call['layer'], call['file'], call['line'])) or 'a call'}: {line}"
        for rows in _tables(report)
        for call in rows
        for line in call["reason"].splitlines()
    ]
    return [f"target  {report['target']}", "", *_op_lines(report), *([""] if reasons else []), *reasons]


def _model_lines(report: Report) -> list[str]:
    facts = [("target", [report["target"]]), ("needs", [" ".join(report["features"])])]
    for name, function in report["functions"].items():
        ways = dict.fromkeys(function["graphs"], ", launched as one graph")
        forms = [f"{form} for {use}{ways.get(form, '')}" for use, form in function["forms"].items() if form != name]
        facts += [("function", [name]), ("inputs", function["inputs"]), ("outputs", function["outputs"])]
        facts += [("where", function["conditions"]), ("forms", forms)]
    facts += [
        ("state", report["state"]),
        ("files", [f"{name}, {size:,} bytes" for name, size in report["files"].items()]),
        ("made by", [", ".join(f"{name} {version}" for name, version in report["versions"].items())]),
    ]
    rows = [("" if i else label, text) for label, texts in facts for i, text in enumerate(texts) if text]
    commands = [function["command"] for function in report["functions"].values()]
    return [*aligned(rows), "", *_op_lines(report), "", "To run it with IREE alone:", *commands]


def _op_lines(report: Report) -> list[str]:
    lines = [] if report["calls"] else ["", "There is no matmul for scaledmm's kernels."]
    for rows in _tables(report):
        columns = [column for column in rows[0] if column not in _NO_COLUMNS]
        columns += ["sum_error"] * any(row.get("sum_error") for row in rows)
        header = [column.upper() if len(column) == 1 else column for column in columns]
        title = [] if rows is report["calls"] else [rows[0]["op"].replace("_", " ").capitalize() + ":"]
        lines += ["", *title, *aligned([header, *([_cell(row, column) for column in columns] for row in rows)])]
    if kernels := report.get("resources"):
        columns = ["kernel", "grid", "threads", "registers", "shared_bytes", "spilled_bytes"]
        lines += ["", "Kernels:", *aligned([columns, *([_cell(row, x) for x in columns] for row in kernels)])]
    for what, count in report.get("skipped", {}).items():
        lines += ["", f"Skipped {count} of the checkpoint's tensors: {what}."]
    return lines[1:]


def _cell(call: Report, column: str) -> str:
    if column == "layer" and not call.get("layer") and call.get("file"):
        return f"{Path(call['file']).name}:{call['line']}"
    value = call.get(column)
    if column == "sum_error":
        return f"2^{math.log2(value):.0f}" if value else "-"
    return "?" if value is None else str(value) or "-"
