"""Refuses a module that carries state from call to call anywhere but in its buffers.

A compiled model repeats the exported call. So whatever that call changed must make no difference to later ones, as a
table that is built once makes none. Where something changed, the module runs in eager on a few inputs in a row. Each
call must give, and leave behind, what it does as the first.
"""

from __future__ import annotations

import contextlib
import random
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from scaledmm.errors import Error, InputError, UnsupportedProgramError
from scaledmm.importer.exporting import export, originals, samples, signatures, snapshots, writes
from scaledmm.importer.exporting.snapshots import Snapshot
from scaledmm.importer.graphs.editing import aten

_RANDOM = "the state of Python's or NumPy's random numbers"
_NAMED = 4  # paths in a message


class FrozenStateError(UnsupportedProgramError):
    """Export succeeded, and its program is not the module."""


def exported(
    module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> ExportedProgram:
    """Leaves the module as it was, which export does not."""
    with snapshots.kept(module) as before, _watched(module) as changed, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
        program = export.export(module, args, kwargs, dynamic_shapes)
        changed += before.written()
    written = _written(program)
    kept = (name for name, kind in written.items() if kind is not InputKind.CONSTANT_TENSOR)
    carried = [name for name in kept if f"self.{name}" not in changed]
    sets_data = any(node.target is aten._has_compatible_shallow_copy_type.default for node in program.graph.nodes)
    if changed or before.opaque or sets_data or len(carried) < len(written):
        _check_calls(module, program, carried, changed, before.opaque)
    return program


@contextlib.contextmanager
def _watched(module: torch.nn.Module) -> Iterator[list[str]]:
    """The paths that a call in this block changes. Export undoes some changes, so they are noted as the call ends."""
    changed: list[str] = []
    starts: list[tuple[Snapshot, object]] = []

    def start(*_: object) -> None:
        starts.append((Snapshot(module, values=False), _random_state()))

    def end(*_: object) -> None:
        snapshot, random_state = starts.pop()
        changed.extend([*snapshot.changed(), *[_RANDOM] * (random_state != _random_state())])

    if isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
        yield changed
    else:
        with module.register_forward_pre_hook(start, prepend=True), module.register_forward_hook(end):
            yield changed


def _random_state() -> object:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), rest


def _written(program: ExportedProgram) -> dict[str, InputKind]:
    """The module's tensors that the graph may write to, perhaps through a view."""
    specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs if spec.target}
    bases = [views[-1] for _, views in writes.in_place(program.graph_module)]
    roots = [specs[node.name] for node in bases if node.graph is program.graph and node.name in specs]
    return {str(spec.target): spec.kind for spec in roots}


def _check_calls(
    module: torch.nn.Module, program: ExportedProgram, carried: Sequence[str], changed: list[str], opaque: list[str]
) -> None:
    """`carried` are the tensors that the compiled model does change. Each call gets them anew."""

    def call(inputs: Sequence[Tensor]) -> list[Any] | None:
        state = {name: tensor.detach().clone() for name, tensor in first_values.items()}
        with torch.random.fork_rng(devices=[]), contextlib.suppress(Exception):  # the module's own: it shows nothing
            return [*originals.called(module, program, inputs, state, "swizzled"), *state.values()]
        return None

    stored = {**program.state_dict, **program.constants}
    first_values = {name: stored[name] for name in carried}
    example = originals.example_tensors(program)
    trials = [list(map(vary, example)) for vary in samples.variations()]
    with snapshots.kept(module, buffers=True) as before:
        firsts = []
        for inputs in [*trials, *_at_other_sizes(program)]:
            if (results := call(inputs)) is not None:
                results = [result.clone() if isinstance(result, Tensor) else result for result in results]
                firsts.append((inputs, results, Snapshot(module) if any(inputs is each for each in trials) else None))
                changed = changed or before.changed()
            before.restore()
        if changed and not firsts:
            _refuse(changed)
        resized = False  # a table may then have grown, and stay so
        for inputs, expected, left in _in_turn(firsts):
            results, resized = call(inputs), resized or left is None
            if results is not None and not samples.are_close(results, expected):
                _refuse(changed or opaque or ["something that it holds"])
            if results is not None and left and not resized and (paths := left.differences(Snapshot(module))):
                _refuse(paths)


def _in_turn(calls: list[Any]) -> list[Any]:
    """Each call, with the first after it."""
    return [call for other in calls for call in (other, calls[0])]


def _at_other_sizes(program: ExportedProgram) -> Iterator[list[Tensor]]:
    """The example with larger and with smaller dynamic sizes, where the program takes those."""
    with contextlib.suppress(Error):
        signature = signatures.from_exported(program)
        for step in (1, -1) if signature.example else ():
            with contextlib.suppress(InputError):
                sizes = {symbol: size + step for symbol, size in signature.example.items()}
                signature.bind(samples.shapes(signature, sizes))
                yield samples.example_at(sizes, signature, program)


def _refuse(paths: Sequence[str]) -> NoReturn:
    names = list(dict.fromkeys(paths))
    listed = ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
    raise FrozenStateError(
        f"a call of the module changes {listed}, and later calls may depend on that. A compiled model keeps only its "
        "buffers between calls, and would repeat the first call. Keep such state in a buffer (register_buffer) and "
        "write to it in place, as with copy_, and not through .data; pass it in and return it; or use torch.compile"
    )
