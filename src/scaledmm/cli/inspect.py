"""Show each matmul of a program, with its verdict and kernel, without compiling; or describe a compiled model.

The exit status is 2 if a call is invalid, and otherwise 3 if one is unsupported.

Example:
  scaledmm inspect mlp.pt2 --target h100
"""

from __future__ import annotations

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from scaledmm.cli import common
from scaledmm.errors import InvalidProgramError, Origin, UnsupportedProgramError
from scaledmm.tables import aligned

Report = dict[str, Any]
_COLUMNS = ("layer", "recipe", "m", "n", "k", "layout", "verdict", "kernel")
_REFUSALS = {"invalid": InvalidProgramError, "unsupported": UnsupportedProgramError}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_source(parser, "a .pt2 file, an .mlir file, a checkpoint, or a compiled folder")
    common.add_options(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    compiled = common.is_compiled(arguments)
    report = _of_model(arguments) if compiled else _of_source(arguments)
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        print("\n".join(_model_lines(report) if compiled else _source_lines(report)))
    verdicts = {call.get("verdict") for call in report["calls"]}
    return next((error._exit_status for verdict, error in _REFUSALS.items() if verdict in verdicts), 0)


def _of_source(arguments: argparse.Namespace) -> Report:
    from scaledmm import inspection

    options = common.options(arguments)
    calls = inspection.calls_and_kernels(common.source(arguments), options)
    rows = [dataclasses.asdict(call) | {"kernel": kernel} for call, kernel in calls]
    return {"target": options.target.name, "calls": rows}


def _of_model(arguments: argparse.Namespace) -> Report:
    from scaledmm.runtime import folder, stock

    opened = folder.read(Path(arguments.source))
    manifest = opened.manifest
    return {
        "target": manifest.target.name,
        "features": list(manifest.target.features),
        "inputs": [f"{spec.name}: {spec}" for spec in manifest.signature.inputs],
        "outputs": [f"{spec.name}: {spec}" for spec in manifest.signature.outputs],
        "conditions": manifest.signature.conditions(),
        "files": {name: file.size for name, file in manifest.files.items()},
        "versions": manifest.versions,
        "calls": list(manifest.calls),
        "command": stock.command(opened),
    }


def _source_lines(report: Report) -> list[str]:
    calls = report["calls"]
    reasons = [
        f"{str(Origin(call['layer'], call['file'], call['line'])) or 'a call'}: {line}"
        for call in calls
        for line in call["reason"].splitlines()
    ]
    return [f"target  {report['target']}", "", *_call_lines(calls), *([""] if reasons else []), *reasons]


def _model_lines(report: Report) -> list[str]:
    facts = {
        "target": [report["target"]],
        "needs": [" ".join(report["features"])],
        "inputs": report["inputs"],
        "outputs": report["outputs"],
        "where": report["conditions"],
        "files": [f"{name}, {size:,} bytes" for name, size in report["files"].items()],
        "made by": [", ".join(f"{name} {version}" for name, version in report["versions"].items())],
    }
    rows = [("" if i else label, text) for label, texts in facts.items() for i, text in enumerate(texts) if text]
    return [*aligned(rows), "", *_call_lines(report["calls"]), "", "To run it with IREE alone:", report["command"]]


def _call_lines(calls: list[Report]) -> list[str]:
    if not calls:
        return ["There is no matmul for scaledmm's kernels."]
    columns = [column for column in _COLUMNS if column in calls[0]]
    header = [column.upper() if len(column) == 1 else column for column in columns]
    return aligned([header, *([_cell(call, column) for column in columns] for call in calls)])


def _cell(call: Report, column: str) -> str:
    if column == "layer" and not call.get("layer") and call.get("file"):
        return f"{Path(call['file']).name}:{call['line']}"
    value = call.get(column)
    return "?" if value is None else str(value) or "-"
