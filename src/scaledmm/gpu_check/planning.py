"""Lists the checks for a target, the most telling first, with the way to compile the model of each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from scaledmm.core.options import Options
from scaledmm.core.tuning import Tuned
from scaledmm.driver import pipeline
from scaledmm.errors import InputError
from scaledmm.gpu_check import building, cases, correctness, plans, report, speed
from scaledmm.gpu_check.calls import FP4, RECIPES
from scaledmm.gpu_check.matmuls import Matmuls
from scaledmm.gpu_check.plans import Build, Check
from scaledmm.gpu_check.workloads import LLAMA_1B, SMALL_LLAMA, Attention, Matmul
from scaledmm.ir import dialect
from scaledmm.kernels.gpu.matmul.plan import make_plans
from scaledmm.kernels.gpu.matmul.tiles import choices
from scaledmm.ops.matmul import recipe_name
from scaledmm.targets import Target
from scaledmm.targets.gpu import BY_NAME

_SUM_LENGTHS = (128, 1024, 8192)
_SMALL = 1024  # below this size, the other workloads shrink too


def plan(
    target: Target, size: int, parts: Sequence[str], texts: Sequence[str] | None
) -> tuple[list[Check], dict[str, Build]]:
    """`size` is N and K of the timed matmuls, their largest M, and the tokens of attention."""
    if target.name not in BY_NAME:
        raise InputError(f"{target.name} is no GPU; name one that `scaledmm targets` lists, or leave the target out")
    if size < 64 or size % 32:
        raise InputError(f"the size is {size}; it must be a multiple of 32, from 64 up")
    planner = _Planner(Options(target), size)
    checks = plans.chosen([check for part in dict.fromkeys(parts) for check in getattr(planner, part)()], parts, texts)
    return checks, {check.folder: planner.builds[check.folder] for check in checks}


def _export(module: Callable[[], Matmuls], dynamic_m: bool = False) -> object:
    return module().export(dynamic_m)


class _Planner:
    """Each method that is named after a part yields its checks."""

    def __init__(self, options: Options, size: int) -> None:
        self._options, self._size = options, size
        self._timed = replace(options, trusts_scales=True)  # so that the kernels are a model's, whose weights are known
        self._prompt = 70 if size >= _SMALL else 5
        self.builds: dict[str, Build] = {}

    def _folder(self, build: Callable[..., None], *arguments: object) -> str:
        name = f"model-{len(self.builds)}"
        self.builds[name] = partial(build, *arguments)
        return name

    def correctness(self) -> Iterator[Check]:
        """Each has a model of its own, so that one kernel's fault hides no other's result."""
        options, check = self._options, partial(Check, "correctness", report.RESULTS)
        small = self._folder(building.checkpoint, SMALL_LLAMA, self._prompt, options)
        yield check(str(SMALL_LLAMA), small, correctness.checkpoint)
        yield from self._every_recipe("tuned") if options.target.backend != "vulkan" else ()
        for case in Attention(4, 2, min(300, self._size), causal=True), Attention(2, 2, 33, causal=False):
            folder = self._folder(building.program, case.export, options)
            yield check(str(case), folder, partial(correctness.attention, case=case))
        for recipe in "fp8", "mxfp8", "nvfp4", "mxint8a8":
            yield check(f"a layer in {recipe}", self._folder(building.layer, recipe, options), correctness.layer)
        dynamic = self._folder(building.program, partial(_export, cases.dynamic_rows, dynamic_m=True), options)
        for rows in correctness.dynamic_rows, correctness.threads, correctness.device_tensors:
            yield check(rows.__name__.replace("_", " "), dynamic, rows)
        lengths = [k for k in _SUM_LENGTHS if k <= self._size] or [self._size]
        sums = self._folder(building.program, partial(_export, partial(cases.long_sums, lengths)), options)
        yield Check("correctness", report.ACCUMULATOR, "sums", sums, partial(correctness.accumulator, lengths=lengths))
        yield from self._every_recipe("portable")

    def _every_recipe(self, kernels: str) -> Iterator[Check]:
        for index, call in enumerate(cases.every_recipe().calls):
            export = partial(_export, partial(cases.one_recipe, index))
            folder = self._folder(building.program, export, replace(self._options, kernels=kernels))
            title = f"{call.recipe}, {len(call.a)} x {len(call.b)} x {call.k}, {kernels}"
            yield Check("correctness", report.RESULTS, title, folder, partial(correctness.recipe, index=index))

    def speed(self) -> Iterator[Check]:
        size, is_full = self._size, self._size >= _SMALL
        llama, heads, prompt, tokens = (LLAMA_1B, 32, 512, 128) if is_full else (SMALL_LLAMA, 2, 1, 1)
        folder = self._folder(building.checkpoint, llama, self._prompt, self._options)
        decoding = partial(speed.tokens, workload=llama, prompt=prompt, count=tokens)
        yield Check("speed", report.TIMES, f"{llama}, decoding", folder, decoding)
        if is_full:
            yield Check("speed", report.RESULTS, str(llama), folder, correctness.checkpoint)
        yield from (self._timing("speed", workload) for workload in self._most_telling())
        for causal in True, False:
            case = Attention(heads, heads, size, causal)
            folder = self._folder(building.program, case.export, self._options)
            yield Check("speed", report.TIMES, str(case), folder, partial(speed.attention, workload=case))

    def _most_telling(self) -> list[Matmul]:
        size = self._size
        fp8 = [Matmul(recipe, size, size, fast) for recipe in ("tensorwise", "rowwise") for fast in (False, True)]
        return [*fp8, Matmul("nvfp4", 1, size), Matmul("mxfp4", 1, size)]

    def _matmuls(self) -> list[Matmul]:
        return [Matmul(recipe, m, self._size) for m in (self._size, 16) for recipe in RECIPES]

    def recipes(self) -> Iterator[Check]:
        one_row = [Matmul(recipe, 1, self._size) for recipe in RECIPES if RECIPES[recipe].element == FP4]
        workloads = [each for each in (*self._matmuls(), *one_row) if each not in self._most_telling()]
        return (self._timing("recipes", workload) for workload in workloads)

    def _timing(self, part: str, workload: Matmul) -> Check:
        folder = self._folder(building.program, workload.export, self._timed)
        return Check(part, report.TIMES, str(workload), folder, partial(speed.matmul, workload=workload))

    def tiles(self) -> Iterator[Check]:
        """A model for each tile that suits a workload."""
        target, gpu = self._options.target, BY_NAME[self._options.target.name]
        for workload in self._matmuls() if gpu.units else ():
            with (described := pipeline.read(workload.export(), self._timed)).editing():
                pipeline.describe(described, self._timed)
                (matmul,) = map(dialect.description_of, dialect.described_operations(described))
            rows = partial(speed.matmul, workload=workload, with_peers=False)
            for few_rows, plan in make_plans(matmul, gpu).items():
                for tile in choices(plan, gpu, few_rows):
                    tuned = Tuned(target.name, recipe_name(matmul), workload.m, workload.size, workload.size, tile)
                    options = replace(self._timed, target=replace(target, tuning=(tuned,)))
                    folder = self._folder(building.program, workload.export, options)
                    yield Check("tiles", report.TILES, str(workload), folder, rows, tuned)
