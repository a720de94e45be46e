"""Finds the matmuls whose E8M0 scales a GPU must not multiply into the elements, since a product may not fit."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from scaledmm.core.options import Options
from scaledmm.core.weights import Weight
from scaledmm.errors import InputError
from scaledmm.formats.dtypes import E8M0
from scaledmm.formats.operands import Operand
from scaledmm.formats.packing import unpacked_array
from scaledmm.ir import dialect
from scaledmm.ir.program import Program
from scaledmm.kernels.codecs import NAN_SCALE
from scaledmm.kernels.exact import BIAS
from scaledmm.kernels.gpu.matmul.plan import ScalePlacement, make_plans, refusal
from scaledmm.ops import registry
from scaledmm.ops.grouped_matmul import GroupedMatmul
from scaledmm.ops.matmul import SIDES, Matmul, Role
from scaledmm.targets.gpu import BY_NAME

# Any element times the least is a normal bfloat16. The largest is low, so that it lifts no activation's underflow far.
_LEAST, _LARGEST = BIAS - 100, BIAS + 16


def mark_extreme_scales(program: Program, options: Options) -> None:
    gpu = BY_NAME.get(options.target.name)
    if gpu is None or not gpu.units or options.kernels != "tuned" or options.trusts_scales:
        return
    for operation in program.operations(dialect.MATMUL, registry.GROUPED_MATMUL.ir_name):
        description, arguments = dialect.description_of(operation), dialect.arguments_of(operation)
        is_grouped = isinstance(description, GroupedMatmul)
        matmul = description.each if is_grouped else description
        plans = {} if refusal(matmul) else make_plans(matmul, gpu)
        if description.is_empty or not any(plan.e8m0_sides(ScalePlacement.ELEMENTS) for plan in plans.values()):
            continue
        weights = {role: program.weights[name] for role, x in arguments.items() if (name := dialect.weight_name(x))}
        if may_be_extreme(matmul, weights):
            marked = replace(description.matmul if is_grouped else description, extreme_scales=True)
            marked = replace(description, matmul=marked) if is_grouped else marked
            operation.attributes[dialect.DESCRIPTION] = dialect.tag(marked)[dialect.DESCRIPTION]


def may_be_extreme(matmul: Matmul, weights: Mapping[Role, Weight]) -> bool:
    """What a quantiser makes of A is as large as its input, and fits beside an MX weight: see `GpuPlan.shift`."""
    is_mx = [side.scale is not None and side.scale.dtype == E8M0 for side in (matmul.a, matmul.b)]
    for operand, (elements, scales, _), has_e8m0 in zip((matmul.a, matmul.b), SIDES, is_mx, strict=True):
        if not has_e8m0 or (elements is Role.A and operand.quantiser and all(is_mx)):
            continue
        # A grouped matmul has no M here, and the scales of its A lie where the offsets say.
        is_static = (matmul.m if elements is Role.A else matmul.n) and not matmul.dynamic_k
        if not (is_static and elements in weights and scales in weights):
            return True
        with contextlib.suppress(InputError):  # `inspect` takes weights without data, and a compile refuses them later
            if not _is_ordinary(operand, weights[elements], weights[scales], matmul.k):
                return True
    return False


def _is_ordinary(operand: Operand, elements: Weight, scales: Weight, k: int) -> bool:
    """Of one matrix, or a stack. Tools give the least scale to a block of zeros, which does no harm."""
    scale, element, (rows, width) = operand.scale, operand.element, elements.shape[-2:]
    assert scale is not None and scale.block_k is not None
    offsets = scale.offset(np.arange(rows)[:, None], np.arange(scale.grid(1, k)[1]), rows, k)
    codes = scales.load().reshape(-1, scale.size(rows, k))[:, offsets]
    if np.dtype(element.numpy).itemsize > 1 or ((codes > _LARGEST) & (codes != NAN_SCALE)).any():
        return False
    if not (tiny := codes < _LEAST).any():
        return True
    magnitude = (1 << element.encoding.magnitude_bits) - 1 if element.encoding else 0xFF
    unpacked = unpacked_array(elements.load().view(np.uint8).reshape(-1, rows, width), element)
    bits = np.bitwise_or.reduceat(unpacked, np.arange(0, k, scale.block_k), axis=2)
    return not (bits[tiny] & magnitude).any()
