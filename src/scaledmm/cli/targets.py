"""List the targets, with the matrix instruction that each GPU uses for each recipe.

Each GPU's line says how far its modules have been tested.
A bf16 instruction means that the kernel decodes the operands to bfloat16.

Example:
  scaledmm targets
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator

from scaledmm.core.tables import aligned
from scaledmm.formats import dtypes, formats, recipes
from scaledmm.formats.operands import Operand
from scaledmm.formats.rules import RULES
from scaledmm.ops.matmul import Matmul
from scaledmm.targets import cpu, gpu

_SIZE = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


def run(arguments: argparse.Namespace) -> int:
    usable = [name for name, target in cpu.TARGETS.items() if target.features <= cpu.host_features()]
    print("cpu, cuda and rocm stand for this machine's own device.\n")
    print("\n".join(aligned([(name, "runs on this host" if name in usable else "") for name in cpu.TARGETS])))
    for row in gpu.GPUS:
        products = f" ({', '.join(row.products)})" if row.products else ""
        print(f"\n{row.target.name}{products}: {gpu.EVIDENCE[row.evidence]}")
        for kernel, names in _recipes_by_kernel(row).items():
            print(f"  {kernel}: {names}")
    return 0


def _recipes_by_kernel(row: gpu.Gpu) -> dict[str, str]:
    from scaledmm.kernels.gpu.matmul.labels import unit_names
    from scaledmm.kernels.gpu.matmul.plan import make_plans

    if not row.units:
        return {"the portable lowering": "every recipe"}
    found: dict[str, dict[str, None]] = {}
    for name, a, b in _operands():
        plans = make_plans(Matmul(a, b, None, _SIZE, _SIZE, dtypes.BF16), row)
        found.setdefault(unit_names(plans.values()), {})[name] = None
    return {kernel: ", ".join(_merged(list(names))) for kernel, names in found.items()}


def _operands() -> Iterator[tuple[str, Operand, Operand]]:
    for element in (dtypes.E4M3, dtypes.E2M1, dtypes.E4M3FNUZ):
        for recipe in recipes.RECIPES:
            if element in recipe.elements:
                a, b = recipe.operands(element, element)
                yield recipes.pair_name(a, b) + " fnuz" * (element == dtypes.E4M3FNUZ), a, b
    int8 = RULES[formats.INT8_ACTIVATIONS]
    mx = [Operand(format.element, format.scale) for format in (formats.MXINT8, formats.MXFP6)]
    yield from ((recipes.pair_name(operand, operand), operand, operand) for operand in mx)
    yield "int8 activations", Operand(int8.element, int8.scale), mx[0]


def _merged(names: list[str]) -> list[str]:
    """One word for the fnuz recipes, if they are all here."""
    fnuz = [name for name, _, _ in _operands() if name.endswith("fnuz")]
    return [*(name for name in names if name not in fnuz), "all fnuz"] if set(fnuz) <= set(names) else names
