"""From a tile's sums to the result: the scales that are the same along K, the bias, and the rounding."""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from .decoding import decode


@triton.jit
def finish(total, x, y, out, PLAN: tl.constexpr):
    """The factors meet first, so that a huge one and a tiny one cancel."""
    x_factors = without_lead(outer_factors(x, PLAN.x), PLAN.x.leads and not PLAN.sums_blocks)
    y_factors = without_lead(outer_factors(y, PLAN.y), PLAN.y.leads and not PLAN.sums_blocks)
    if PLAN.gain != 1:
        total *= PLAN.gain
    total *= x_factors[:, None] * y_factors[None, :]
    if x.bias is not None:
        total += tl.load(x.bias + x.row[:, None]).to(tl.float32)
    if y.bias is not None:
        total += tl.load(y.bias + y.row[None, :]).to(tl.float32)
    x_index, y_index = x.at[:, None], y.at[None, :]
    place = y_index.to(tl.int64) * x.rows + x_index if PLAN.transposed else x_index.to(tl.int64) * y.rows + y_index
    tl.store(out + place, total.to(out.dtype.element_ty), mask=(x_index < x.rows) & (y_index < y.rows))


@triton.jit
def outer_factors(side, SIDE: tl.constexpr):
    """For each row, the product of the scales that are the same along K."""
    factors = tl.full(side.row.shape, 1, tl.float32)
    if SIDE.scaling == "RESULT":
        factors *= decode(tl.load(side.scales + side.row), SIDE.scale).to(tl.float32)
    if SIDE.scaling == "SINGLE":
        factors *= decode(tl.load(side.scales), SIDE.scale).to(tl.float32)
    if side.global_scale is not None:
        factors *= tl.load(side.global_scale)
    return factors


@triton.jit
def lead(factors, LEADS: tl.constexpr):
    """The power of two in each, kept from 2^-64 to 1: see `GpuPlan.leads_with_scale`."""
    if LEADS:
        bits = tl.minimum(tl.maximum(factors.to(tl.int32, bitcast=True) & 255 << 23, 63 << 23), 127 << 23)
        found = bits.to(tl.float32, bitcast=True)
    else:
        found = tl.full(factors.shape, 1, tl.float32)
    return found


@triton.jit
def without_lead(factors, LEADS: tl.constexpr):
    if LEADS:
        factors *= ((254 << 23) - lead(factors, LEADS).to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    return factors
