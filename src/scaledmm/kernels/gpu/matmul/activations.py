"""Brings A into the form that the unit takes, in one launch with the norm or the activation that makes it.

Where the unit needs A decoded, that is done here once, and not by each block of the matmul.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from scaledmm.formats.dtypes import DType
from scaledmm.formats.layouts import Layout, round_up
from scaledmm.formats.operands import Operand, Scale
from scaledmm.formats.packing import pack
from scaledmm.formats.rules import Method, rule_of
from scaledmm.ir import control, tensors, vectors
from scaledmm.ir.dispatch import Buffer
from scaledmm.ir.types import I32
from scaledmm.ir.values import Value, as_value, select
from scaledmm.kernels import codecs
from scaledmm.kernels.gpu import rows
from scaledmm.kernels.gpu.matmul import fnuz, operands
from scaledmm.kernels.gpu.matmul.decoders import narrowed
from scaledmm.kernels.gpu.matmul.operands import DeviceOperand, storage
from scaledmm.kernels.gpu.matmul.plan import GpuPlan, ScalePlacement
from scaledmm.kernels.gpu.rows.reading import Row
from scaledmm.kernels.kernel import Rows, Site
from scaledmm.kernels.quantise import rules
from scaledmm.kernels.rows.tracing import identity
from scaledmm.ops.matmul import Role
from scaledmm.targets.gpu import Gpu

_RUN = 4  # values for each thread, so that the longest block of 128 fits in a warp


@dataclass(frozen=True)
class _Form:
    """Of A, from what it is given as to what the unit takes."""

    given: Operand
    k: int
    padded_k: int
    decoded: DType | None
    folded: bool  # whether the scales multiply the decoded elements
    interleaved: bool
    shift: float  # which divides the scales that are folded
    block: int | None  # the values that the kernel reads one scale for, which may be part of one of A's blocks
    recoded: bool
    scale_layout: Layout

    @property
    def operand(self) -> Operand:
        element = fnuz.TWINS[self.given.element] if self.recoded else self.given.element
        return Operand(self.decoded or element, None if self.folded else self.given.scale)

    def column(self, place: Value) -> Value:
        """The one whose value is stored at this place of a row."""
        return place // 8 * 8 + place % 8 // 2 + place % 2 * 4 if self.interleaved else place


def prepared(plan: GpuPlan, gpu: Gpu, site: Site, arguments: Mapping[Role, Value]) -> DeviceOperand:
    """Linears that read the same A in the same form share it."""
    a = replace(plan.matmul.a, global_scale=False, constant=False)
    form = _Form(
        a,
        plan.matmul.k,
        plan.padded_k,
        decoded=plan.decoded,
        folded=plan.scaling(a) is ScalePlacement.ELEMENTS,
        interleaved=plan.interleaved,
        shift=plan.shift,
        block=plan.block,
        recoded=plan.recodes(a),
        scale_layout=plan.scale_layout,
    )
    given = [arguments[role] for role in (Role.A, Role.A_SCALE, Role.A_CALIBRATION) if role in arguments]
    if (key := (form, *(identity(site, value) for value in given))) not in site.built:
        if a.quantiser:
            site.built[key] = _Quantiser(form, gpu, site).launch(*given)
        elif a.scale is None and a.element == plan.decoded:
            site.built[key] = _copied(form, gpu, site, *given)
        else:
            site.built[key] = _converted(plan, form, *given)
    found: DeviceOperand = site.built[key]
    return found


def _copied(form: _Form, gpu: Gpu, site: Site, x: Value) -> DeviceOperand:
    def body(work: rows.Work, result: Buffer) -> None:
        def copy(place: Value) -> None:
            column = form.column(place)
            found = work.read(0, column.min(form.k - 1)).bitcast(result.element)
            result.store(work.row.index * form.padded_k + place, select(column < form.k, found, 0))

        work.each(form.padded_k, copy)

    job = rows.Job("activations", form, body, form.padded_k, [], [([tensors.dim(x, 0), form.padded_k], x.type.element)])
    is_ready = form.k == form.padded_k and not form.interleaved
    return DeviceOperand(form.operand, (rows.launch(site, gpu, [x], job, only_if_fused=is_ready) or [x])[0], None)


def _converted(plan: GpuPlan, form: _Form, elements: Value, scales: Value | None = None) -> DeviceOperand:
    """From an A that is quantised already."""
    a, count, decoded = form.given, tensors.dim(elements, 0), form.decoded
    if decoded is None:
        return operands.arrange(plan, a, elements, scales)

    def element(row: Value, place: Value) -> Value:
        column = form.column(place).min(form.k - 1)
        value = codecs.decoded_at(elements, row, column, a.element)
        if form.folded and a.scale and a.scale.block_k and scales is not None:
            offset = a.scale.offset(row, column // a.scale.block_k, as_value(count), form.k)
            value *= codecs.decode(tensors.extract(scales, offset), a.scale.dtype) * (1 / form.shift)
        return narrowed(select(form.column(place) < form.k, value, 0.0), decoded).bitcast(storage(decoded))

    kept = None if form.folded else operands.arrange_scales(plan, a, scales, count)
    return DeviceOperand(form.operand, tensors.generate([count, form.padded_k], storage(decoded), element), kept)


@dataclass(frozen=True)
class _Quantiser:
    form: _Form
    gpu: Gpu
    site: Site

    @property
    def scale(self) -> Scale:
        assert self.form.given.scale is not None
        return self.form.given.scale

    @property
    def span(self) -> int:
        """The values for which one scale is stored."""
        return (self.scale.block_k and self.form.block) or self.form.padded_k

    @property
    def is_static(self) -> bool:
        assert self.form.given.quantiser is not None
        return rule_of(self.form.given.quantiser).method is Method.STATIC

    def launch(self, x: Value, calibration: Value | None = None) -> DeviceOperand:
        form, scale, count = self.form, self.scale, tensors.dim(x, 0)
        inputs = {} if calibration is None else {"calibration": calibration}
        # With few rows, each block can afford to look at all of them for a tensor's largest value.
        if operands.is_single(scale) and not self.is_static and self.site.rows.given(count) is Rows.MANY:
            x, inputs["maxima"] = self._with_maxima_of_rows(x)
        element = form.operand.element
        outputs = {"elements": ([count, element.stored_size(form.padded_k)], storage(element))}
        if not form.folded:
            shape = operands.stored_shape(
                form.scale_layout, count if scale.block_rows else 1, form.padded_k // self.span
            )
            outputs["scales"] = shape, storage(scale.dtype)

        def body(work: rows.Work, *buffers: Buffer) -> None:
            self._quantise(work, dict(zip([*inputs, *outputs], buffers, strict=True)))

        whole_rows = scale.block_k is None and not self.is_static
        given = [*inputs.values()], [*outputs.values()]
        job = rows.Job("quantise", (form, [*inputs]), body, form.padded_k // _RUN, *given, whole_rows=whole_rows)
        elements, *scales = rows.launch(self.site, self.gpu, [x], job)
        return DeviceOperand(form.operand, elements, scales[0] if scales else None)

    def _with_maxima_of_rows(self, x: Value) -> list[Value]:
        def body(work: rows.Work, copy: Buffer, maxima: Buffer) -> None:
            work.each(self.form.k, lambda at: copy.store(work.row.index * self.form.k + at, work.read(0, at)))
            largest = work.block.across_threads(self._largest_share(work, work.row), Value.max)
            work.each(1, lambda _: maxima.store(work.row.index, largest))

        outputs = [(tensors.sizes(x), x.type.element), (tensors.sizes(x)[:1], I32)]
        job = rows.Job("maxima", self.form, body, self.form.k, [], outputs, whole_rows=True)
        return rows.launch(self.site, self.gpu, [x], job)

    def _value(self, work: rows.Work, column: Value, row: Row | None = None) -> Value:
        assert self.form.given.quantiser is not None
        return codecs.decode(work.read(0, column, row), self.form.given.quantiser.source)

    def _largest_share(self, work: rows.Work, row: Row) -> Value:
        return row.fold(self.form.k, as_value(0, I32), Value.max, lambda x: rules.magnitude(self._value(work, x, row)))

    def _largest_along_k(self, work: rows.Work, maxima: Buffer | None) -> Value:
        def of_row(index: Value, most: Value) -> list[Value]:
            return [most.max(self._largest_share(work, work.other_row(index)))]

        block, zero = work.block, as_value(0, I32)
        if self.is_static:
            return zero
        if self.scale.block_rows:
            share = self._largest_share(work, work.row)
        elif maxima is None:
            (share,) = control.loop(0, work.rows, 1, of_row, [zero])
        else:
            (share,) = control.loop(
                block.thread(), work.rows, block.threads, lambda i, x: [x.max(maxima.item(i))], [zero]
            )
        return block.across_threads(share, Value.max)

    def _quantise(self, work: rows.Work, buffers: Mapping[str, Buffer]) -> None:
        form, scale, quantiser, row = self.form, self.scale, self.form.given.quantiser, work.row.index
        element = form.operand.element
        assert quantiser is not None
        calibration = buffers["calibration"].item(0) if "calibration" in buffers else None
        scale_of: Callable[[Value], tuple[Value, Value]] = functools.partial(
            rules.block_scale, quantiser, calibration=calibration
        )
        of_row = None if scale.block_k else scale_of(self._largest_along_k(work, buffers.get("maxima")))
        block = scale.block_k or form.padded_k

        def quantise(run: Value) -> None:
            # 1. Read. The padding repeats the last value, which changes no block's largest.
            first = run * _RUN
            columns = [form.column(first + i) for i in range(_RUN)]
            values = [self._value(work, column.min(form.k - 1)) for column in columns]
            # 2. Find the scale, with the lanes that hold the rest of the block.
            largest = functools.reduce(Value.max, map(rules.magnitude, values))
            stored, factor = of_row or scale_of(work.block.across_lanes(largest, block // _RUN, Value.max))
            # 3. Round, and store.
            codes = [rules.element_code(quantiser, value, factor) for value in values]
            made = [select(x < form.k, self._for_unit(code, stored), 0) for x, code in zip(columns, codes, strict=True)]
            made = pack(made, element) if element.group > 1 else made
            place, inside = row * form.padded_k + first, first < form.padded_k
            at = element.stored_size(place)
            control.when(inside, lambda: buffers["elements"].store(at, vectors.from_lanes(made)))
            if "scales" in buffers:
                stored = select(first < form.k, stored, 0)
                is_first = (first % self.span).eq(0) if scale.block_rows else (row + first).eq(0)
                own = form.scale_layout.offset(row, first // self.span, work.rows, form.padded_k // self.span)
                control.when(inside & is_first, lambda: buffers["scales"].store(own, stored))

        work.each(round_up(form.padded_k // _RUN, self.gpu.lanes), quantise)  # an exchange needs whole warps

    def _for_unit(self, code: Value, stored_scale: Value) -> Value:
        if self.form.decoded is None:
            return fnuz.recoded(code) if self.form.recoded else code
        value = codecs.decode(code, self.form.given.element)
        if self.form.folded:
            value *= codecs.decode(stored_scale, self.scale.dtype) * (1 / self.form.shift)
        return narrowed(value, self.form.decoded)
