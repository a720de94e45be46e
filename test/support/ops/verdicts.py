"""Compiles whole programs one by one, each in a process that may die, and holds every call to eager."""

import multiprocessing
import signal
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch
from support.tosa_tools import in_arms_model
from torch.utils._pytree import tree_map_only

import scaledmm
from scaledmm.importer.exporting import export

RIGHT, REFUSED, WRONG, FAILED, CRASHED, UNTRACED = VERDICTS = (
    "right",
    "refused",
    "wrong",
    "internal error",
    "crash",
    "export fails",
)
_PATIENCE_SECONDS = 600  # a program that takes longer hangs


def judged(programs, tosa=False):
    """Yields each program with its verdict, and a detail. With `tosa`, its TOSA runs in Arm's reference model."""
    worker = None
    for program in programs:
        worker = worker or ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        try:
            yield program, *worker.submit(_in_time, program, tosa).result()
        except BrokenProcessPool:
            worker = None
            yield program, CRASHED, "the process died"
    if worker:
        worker.shutdown()


def _in_time(program, tosa):
    torch.set_num_threads(1)  # the parent's threads are gone, and eager's scatters then apply in order
    signal.alarm(_PATIENCE_SECONDS)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            return verdict(program, tosa)
    except scaledmm.UnsupportedProgramError as error:
        return REFUSED, str(error)
    except Exception as error:
        return FAILED, f"{type(error).__name__}: {error}"
    finally:
        signal.alarm(0)


def verdict(program, tosa):
    try:
        exported = torch.export.export(program.module(), program.inputs(0), dynamic_shapes=program.dynamic_shapes())
    except Exception as error:
        return UNTRACED, str(error).partition("\n")[0]
    graph = exported.module()
    calls = [inputs for inputs in map(program.inputs, range(len(program.shapes))) if _holds(program, graph, inputs)]
    if not calls:
        return UNTRACED, "the exported program differs from its module"
    eager = program.module()
    expected = [[result.clone() for result in eager(*inputs)] for inputs in calls]
    with tempfile.TemporaryDirectory() as folder:
        if tosa:
            model = in_arms_model(export.trace(exported), exported.call_spec.out_spec, Path(folder))
            fault = _difference([model(*inputs) for inputs in calls], expected)
            return (WRONG, fault) if fault else (RIGHT, f"{len(calls)} calls")
        scaledmm.compile(exported).save(folder)
        for threads in 1, 2:
            model, passed = scaledmm.load(folder, threads=threads), [[x.clone() for x in inputs] for inputs in calls]
            try:
                results = [model(*inputs) for inputs in passed]  # all first: a call must not change earlier results
            except scaledmm.InputError as error:
                return REFUSED, str(error)
            if fault := _difference([results, passed], [expected, calls]):
                return WRONG, f"on {threads} threads: {fault}"
    return RIGHT, f"{len(calls)} calls"


def _holds(program, graph, inputs):
    """Whether the exported graph is the module's at these sizes. Its guards may exclude them."""
    try:
        for name, first in program.module().named_buffers():
            setattr(graph, name, first)
        return not _difference(graph(*inputs), program.module()(*inputs))
    except Exception:
        return False


def _comparable(tensor):
    """FP8 takes no tolerance."""
    return tensor.half() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def _difference(got, wanted):
    try:
        torch.testing.assert_close(*tree_map_only(torch.Tensor, _comparable, (got, wanted)), rtol=1e-4, atol=1e-3)
    except AssertionError as error:
        return " ".join(str(error).split())
    return None
