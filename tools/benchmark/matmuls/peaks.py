"""Each recipe's linear beside what bounds it: memory for one row, and the instruction that sums products for many."""

import functools

import torch
from matmuls import tables
from matmuls.tables import SIDE, Subject

import scaledmm
from scaledmm import targets
from scaledmm.core.options import Options
from scaledmm.driver import pipeline
from scaledmm.formats import dtypes
from scaledmm.formats.operands import Operand
from scaledmm.formats.rules import RULES
from scaledmm.ir import control, vectors
from scaledmm.ir.bindings import mlir, new_context, within
from scaledmm.ir.dispatch import dispatch
from scaledmm.ir.program import Program
from scaledmm.ir.types import F32, I32, tensor
from scaledmm.kernels.cpu import isa
from scaledmm.kernels.cpu.matmul import make_plan
from scaledmm.kernels.cpu.matmul.engines import Integers
from scaledmm.ops.matmul import Matmul
from scaledmm.quantisation.conversions import CONVERSIONS

RECIPES = ("mxint8a8", "mxfp6a8", "mxfp4a8", "nvfp4a8", "mxfp4", "nvfp4", "fp8", "mxfp8")
ROWS, _SUMS, _STEPS = 256, 12, 2_000_000


def add_options(parser):
    tables.add_options(parser)
    parser.add_argument("--recipes", nargs="+", default=RECIPES, help="values of `quantize` that round both operands")


def peaks(bench):
    """The time of one row over reading the weight, and the share of the core's peak that 8 and 256 rows reach."""
    target = targets.resolve(bench.target)
    yield ["Recipe", "Sums in", "One row / reading the weight", "Share of the peak, 8 rows", f"{ROWS} rows"]
    for recipe in bench.recipes:
        engine, subject = _engine(recipe, target), _linear(bench, recipe)
        folder = bench.kept(f"peak {target.name} {_instructions(engine)}", functools.partial(_build, engine, target))
        peak = functools.partial(scaledmm.load(folder / "model", threads=1), torch.zeros(16, dtype=torch.int32))
        ms = bench.race({"read": subject.reads, "peak": peak, **{m: subject.calls(m) for m in (1, 8, ROWS)}})
        products = _SUMS * _STEPS * engine.isa.lanes * engine.depth / ms["peak"]
        yield [recipe, engine.name, ms[1] / ms["read"], *(f"{m * SIDE**2 / ms[m] / products:.0%}" for m in (8, ROWS))]


def _linear(bench, recipe):
    def compile():
        torch.manual_seed(0)
        layer = scaledmm.quantize(torch.nn.Sequential(torch.nn.Linear(SIDE, SIDE, bias=False)), recipe)
        program = torch.export.export(layer, (torch.randn(32, SIDE),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
        return scaledmm.compile(program, target=bench.target)

    return Subject(bench, f"quantised {recipe}", compile, lambda m: (torch.randn(m, SIDE),))


def _engine(recipe, target):
    format, rule = CONVERSIONS[recipe].format, RULES[CONVERSIONS[recipe].rule]
    a, b = Operand(rule.element, rule.scale), Operand(format.element, format.scale, constant=True)
    return make_plan(Matmul(a, b, None, SIDE, SIDE, dtypes.F32), isa.best_for(target)).engine


def _instructions(engine):
    return engine.name + " widened" * (isinstance(engine, Integers) and engine.row.at_once)


def _build(engine, target, folder):
    """A loop of nothing but the engine's sums of products, in registers."""

    def kernel(source, result):
        word = source.load(0, engine.isa.lanes)

        def step(_, a, *sums):
            stepped = []
            for total in sums:
                a = vectors.assembly("", "=v,0", [a], a.type)  # so that no product can be reused
                stepped.append(engine.dot(total, word, a))
            return [a, *stepped]

        zero = word if isinstance(engine, Integers) else word.bitcast(F32)
        starts = [vectors.assembly("", "=v,0", [zero], zero.type) for _ in range(_SUMS)]
        for index, total in enumerate(control.loop(0, _STEPS, 1, step, [word, *starts])[1:]):
            result.store(index * engine.isa.lanes, total)

    def main(source):
        return dispatch("peak", [1], [], [source], [([_SUMS * engine.isa.lanes], I32)], kernel)

    with within(new_context()):
        program = Program(mlir.Module.create())
        with mlir.InsertionPoint(program.module.body):
            control.function("main", [tensor((16,), I32)], main, public=True)
    pipeline.build(program, Options(target), folder / "model")
