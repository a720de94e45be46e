"""torch-mlir's and LLVM's tests of the scaled matmuls and the block-scaled ops. Many are invalid on purpose."""

import contextlib
import io
import re
import runpy
from unittest import mock

from outcomes import RIGHT, V1_SCALES, WRONG, Outcome, failure, judged

import scaledmm

_FUNCTION = re.compile(r"^func\.func @(?P<name>[\w.$]+).*?^\}(\s*\{-#.*?#-\})?", re.DOTALL | re.MULTILINE)
_OURS = re.compile(r"scaled_mm|block_scaled")


def functions_in(file):
    """By name and place, since LLVM's tests repeat names."""
    text = re.sub(r"//.*", "", file.read_text())
    found = [match for match in _FUNCTION.finditer(text) if _OURS.search(match[0])]
    return {f"{match['name']}#{number}": match[0] for number, match in enumerate(found)}


def run_functions(cases):
    functions = functions_in(cases[0][0])
    return judged({name: functions[name] for _, name in cases})


def importer_tests_in(file):
    return re.findall(r"^def (test_\w*scaled_mm\w*)", file.read_text(), re.MULTILINE)


def run_importer_tests(cases):
    """Runs the file, which is Python. Each module that it imports is verified, and its IR is compiled."""
    from torch_mlir import fx

    chosen, modules, printed, original = {name for _, name in cases}, {}, {}, fx.export_and_import

    def recording(module, *args, func_name, **settings):
        if func_name in chosen:
            modules[func_name] = module, args
            imported = original(module, *args, func_name=func_name, **settings)
            printed[f"{func_name} (its IR)"] = str(imported.body.operations[0])

    with mock.patch.object(fx, "export_and_import", recording), contextlib.redirect_stdout(io.StringIO()):
        runpy.run_path(str(cases[0][0]))
    return {name: _verified(*call) for name, call in modules.items()} | judged(printed)


def _verified(module, args):
    try:
        report = scaledmm.verify(module, args, v1_scales=V1_SCALES)
    except Exception as error:
        return failure(error)
    return Outcome(RIGHT if report.ok else WRONG, str(report))
