"""Compiles many cases as one module, and holds each to eager."""

import tempfile
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import torch
from support.tosa_tools import in_arms_model
from torch.export import Dim
from torch.utils import _pytree as pytree

import scaledmm
from scaledmm import targets
from scaledmm.core.options import Options
from scaledmm.driver import pipeline
from scaledmm.exporter.torch_conversion import is_converted
from scaledmm.importer.exporting import export
from scaledmm.ir.program import origin
from scaledmm.ir.torch_calls import TorchCall
from scaledmm.lowering.torch.table import row_of

RIGHT, REFUSED, WRONG, FAILED, UNTRACED = VERDICTS = "right", "refused", "wrong", "failed", "export fails"


@dataclass
class Outcome:
    verdict: str
    detail: str = ""
    rows: list = field(default_factory=list)  # the first name of each row that the case reached
    sizes: int = 0  # at how many sizes it ran


class _Layer(torch.nn.Module):
    """A case that cannot be traced is reported, and spoils no other."""

    def __init__(self, case, report):
        super().__init__()
        self.case, self.report = case, report

    def forward(self, inputs):
        try:
            return pytree.tree_leaves(self.case.function(*inputs))
        except Exception as error:
            self.report(self.case.name, Outcome(UNTRACED, str(error).partition("\n")[0][:200]))
            return []


class _Cases(torch.nn.ModuleList):
    def forward(self, inputs):
        return [layer(own) for layer, own in zip(self, inputs, strict=True)]


def outcomes(cases, functional=False, tosa=False):
    """By name. A failure that names no case raises. `functional` skips the second trace, as a checkpoint does.

    With `tosa`, the module is written as TOSA, and runs in Arm's reference model.
    """
    found = {}
    module, inputs = (
        _Cases(_Layer(case, found.__setitem__) for case in cases),
        [pytree.tree_map(torch.clone, case.inputs) for case in cases],
    )
    axes = ([_dynamic_axes(case) for case in cases],)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        exported = torch.export.export(module, (inputs,), dynamic_shapes=axes if any(inputs) else None)
    options = Options(targets.resolve("cpu"), "tuned")
    trace = None if found else export.trace(exported, functional)
    program = trace and pipeline.read(trace, options, is_converted if tosa else None)
    faults, model = program.refusals if program else (), None
    if tosa and program and not faults:
        try:
            model = in_arms_model(trace, exported.call_spec.out_spec)
        except scaledmm.UnsupportedProgramError as error:
            if not (faults := [fault for fault in error._diagnostics if fault.origin.layer]):
                raise
    for fault in faults:
        found[cases[int(fault.origin.layer.partition(".")[0] or 0)].name] = Outcome(REFUSED, fault.message)
    if found:
        rest = [case for case in cases if case.name not in found]
        return found | (outcomes(rest, functional, tosa) if rest else {})
    rows = _rows_by_layer(program)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*table of ops")
        model = model or _compiled(program, options, folder)
        warnings.simplefilter("ignore")
        found = _compared(model, program.functions["main"].signature, cases)
    for index, case in enumerate(cases):
        found[case.name].rows = sorted(rows.get(str(index), set()) | rows.get("", set()))  # export gives sizes no layer
    return found


def _compiled(program, options, folder):
    pipeline.build(program, options, Path(folder))
    return scaledmm.load(folder, threads=1)


def _dynamic_axes(case):
    return tuple(
        {
            axis: Dim.AUTO
            for axis in range(x.dim())
            if any(other[i].shape[axis] != x.shape[axis] for other in case.resized)
        }
        for i, x in enumerate(case.inputs)
    )


def _rows_by_layer(program):
    rows = {}
    with program.editing():
        for operation in program.operations():
            if operation.name.startswith("torch.") and (row := row_of(TorchCall.of(operation))):
                layer = origin(operation).layer.partition(".")[0]
                rows.setdefault(layer if layer.isdigit() else "", set()).add(row.names[0])
    return rows


def _compared(model, signature, cases):
    found = {case.name: Outcome(RIGHT) for case in cases}
    for turn in range(1 + max(len(case.resized) for case in cases)):
        inputs = [case.inputs for case in cases]
        for index, case in enumerate(cases):
            if 0 < turn <= len(case.resized):
                inputs[index] = case.resized[turn - 1]
                inputs[index] = inputs[index] if _accepts(signature, inputs) else case.inputs
        copies = pytree.tree_map(torch.clone, inputs)
        for case, given, passed, results in zip(cases, inputs, copies, model(copies), strict=True):
            if turn == 0 or given is not case.inputs:
                found[case.name].sizes += 1
                if fault := _fault(case, given, passed, results):
                    found[case.name] = Outcome(WRONG, f"at {[tuple(x.shape) for x in given]}: {fault}")
    return found


def _accepts(signature, inputs):
    """Export's own guards may exclude a size."""
    try:
        signature.bind([x.shape for x in pytree.tree_leaves(inputs)])
    except scaledmm.InputError:
        return False
    return True


def _fault(case, inputs, passed, results):
    if any(difference(after, before, exact=True) for before, after in zip(inputs, passed, strict=True)):
        return "an input was changed"
    expected = pytree.tree_leaves(case.function(*map(torch.clone, inputs)))
    if case.ties and results[1].shape == expected[1].shape and _names_the_same(inputs[0], results[1], *expected):
        expected[1] = results[1]
    if "/edges/" in case.name:
        # Eager's vectorised kernels give NaN where a step overflows, as in fmod(1e30, 1e-30). Its others do not.
        exact = pytree.tree_leaves(case.function(*(x.double() if x.is_floating_point() else x for x in inputs)))
        expected = [_or_exact(*each) for each in zip(results, expected, exact, strict=True)]
    faults = [difference(got, wanted) for got, wanted in zip(results, expected, strict=True)]
    if any(faults) and any(x.dtype == torch.bfloat16 for x in inputs):
        # Some of eager's own kernels round at every step.
        wide = pytree.tree_leaves(case.function(*(x.float() if x.dtype == torch.bfloat16 else x for x in inputs)))
        faults = [
            fault and difference(got, wanted.to(got.dtype)) and fault
            for fault, got, wanted in zip(faults, results, wide, strict=True)
        ]
    return next(filter(None, faults), None)


def _or_exact(got, eager, exact):
    comparable = got.shape == eager.shape and eager.is_floating_point()
    return torch.where(eager.isnan() & ~got.isnan(), exact.to(eager.dtype), eager) if comparable else eager


def _names_the_same(x, own, values, eagers):
    """Whether, along an axis where eager's indices name its values, ours do too, and none of them twice."""

    def names_values(index, axis):
        kept = index if index.dim() == x.dim() else index.unsqueeze(axis)
        rest = [size for other, size in enumerate(x.shape) if other != axis]
        if rest != [size for other, size in enumerate(kept.shape) if other != axis]:
            return False
        valid = ((kept >= 0) & (kept < x.shape[axis])).all() and (kept.sort(axis)[0].diff(dim=axis) > 0).all()
        return valid and not difference(x.gather(axis, kept).reshape(values.shape), values, exact=True)

    return any(names_values(eagers, axis) and names_values(own, axis) for axis in range(x.dim()))


def difference(got, wanted, exact=False):
    """None if they agree: integers exactly, and floats within e * (|value| + the typical size), as in `verify`."""
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"{got.dtype} {tuple(got.shape)}, not {wanted.dtype} {tuple(wanted.shape)}"
    agree = got == wanted
    if got.is_floating_point():
        agree |= got.isnan() & wanted.isnan()
        if not exact and wanted.isfinite().any():
            e = 2.0**-40 if got.dtype == torch.float64 else max(2 * torch.finfo(got.dtype).eps, 2.0**-16)
            sizes = wanted.double().abs()
            typical = sizes[sizes < 1e6].square().mean().sqrt().nan_to_num(0)
            agree |= wanted.isfinite() & ((got.double() - wanted.double()).abs() <= e * (sizes + typical))
    if agree.all():
        return None
    return f"{(~agree).sum()} of {agree.numel()} differ: {got[~agree][:3].tolist()}, not {wanted[~agree][:3].tolist()}"
