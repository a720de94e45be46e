"""Traces each of PyTorch's functions once for each kind of arguments, and copies those nodes for later calls.

All of the module's own Python still runs, so no two layers are taken to be alike. Only PyTorch's and torchao's
functions are taken to do the same again, on tensors of the same types, sizes and strides, and on equal other arguments.
The guards that the first call left hold for the later ones.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.export import ExportedProgram
from torch.fx import Node, Proxy
from torch.fx.experimental import proxy_tensor as proxies
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, is_traceable_wrapper_subclass

from scaledmm.importer.graphs.editing import SYMBOLIC
from scaledmm.importer.graphs.origins import is_library

_OPS = torch._ops.OpOverload, torch._ops.OpOverloadPacket
_NATIVE = types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType
_PLAIN = type(None), type(...), bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format
_AUTOGRAD = torch.autograd.grad, torch.autograd.backward, Tensor.backward
_is_library = functools.cache(is_library)


class _UnrepeatableError(Exception):
    pass


class _Differentiates(BaseException):
    """No `Exception`, which the module could catch."""


@dataclass(frozen=True)
class _Call:
    inputs: list[Node]
    nodes: list[Node]  # those that compute sizes are left out: later calls share them
    results: list[Node]
    # A result with memory of its own is made from its node. Otherwise the call runs again, untraced, to give its views.
    is_new: bool
    requires_grad: bool


class Repeats(TorchFunctionMode):
    """Enter it before any other mode, and then give the export to `around`."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: dict[Hashable, _Call | None] = {}
        self._copies = True

    def around(self, export: Callable[[], ExportedProgram]) -> ExportedProgram:
        """No gradient flows through a copied call. So a module that asks for one is traced again, without copies."""
        with contextlib.suppress(_Differentiates):
            return export()
        self._copies = False
        return export()

    def __torch_function__(self, func: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or not self._copies:
            return func(*args, **kwargs)
        if func in _AUTOGRAD:
            raise _Differentiates
        if not _is_pytorchs(func) or (tracer := _tracer()) is None:
            return func(*args, **kwargs)
        # Export would format the whole stack for each node, where messages need one line, and only inside the module.
        last, tracer.record_stack_traces = tracer.graph._root.prev, False
        try:
            return self._traced(tracer, last, func, args, kwargs)
        finally:
            tracer.record_stack_traces = bool(tracer.module_stack)
            line = _users_line() if last is not tracer.graph._root.prev else None
            for node in _after(last) if line else ():
                node.stack_trace = node.stack_trace or line

    def _traced(self, tracer: Any, last: Node, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        tensors: dict[Node, Tensor] = {}
        try:
            with torch._C.DisableTorchFunction():
                given = _likeness([args, *kwargs.items()], tracer, tensors)
        except _UnrepeatableError:
            return func(*args, **kwargs)
        key = tracer, func, given, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()
        if first := self._calls.get(key):
            with proxies.disable_proxy_modes_tracing():
                result = _like(first) if first.is_new else func(*args, **kwargs)
                _copy(first, tracer, list(tensors), _tensors_of(result))
            return result
        result = func(*args, **kwargs)
        if key not in self._calls:
            self._calls[key] = _recorded(tracer, list(_after(last)), tensors, result)
        return result


def _is_pytorchs(func: Any) -> bool:
    """And is not meant to change its argument."""
    name = getattr(func, "__name__", "")
    if name.endswith("_") and not name.endswith("__"):
        return False
    if isinstance(func, types.FunctionType):
        return func.__module__ in ("torch._tensor", "torch.functional", "torch.nn.functional")
    return isinstance(func, (*_OPS, *_NATIVE))


def _tracer() -> Any:
    """Export's, unless something else has a say in what a call does."""
    mode = proxies.get_proxy_mode()
    if mode is None or not mode.pre_dispatch or torch._C._len_torch_function_stack():
        return None
    if torch._C._is_any_autocast_enabled() or torch._C._are_functorch_transforms_active():
        return None
    return mode.tracer if all(each.is_infra_mode() for each in _get_current_dispatch_mode_stack()) else None


def _likeness(value: Any, tracer: Any, tensors: dict[Node, Tensor]) -> tuple[Any, ...]:
    """Equal for arguments that a function cannot tell apart. It adds each tensor to `tensors`, under its node."""
    if type(value) in _PLAIN:
        return type(value), repr(value)  # which tells 0.0 from -0.0
    if isinstance(value, SYMBOLIC):
        return type(value), value.node._expr
    if type(value) in (tuple, list, torch.Size):
        return type(value), *(_likeness(item, tracer, tensors) for item in value)
    if type(value) is slice:
        return slice, _likeness([value.start, value.stop, value.step], tracer, tensors)
    slot = proxies.get_proxy_slot(value, tracer, None) if isinstance(value, Tensor) else None
    if slot is None or slot.constant is not None or value.layout != torch.strided or value.is_nested:
        raise _UnrepeatableError
    tensors[slot.proxy.node] = value
    sizes = [_size(size) for size in (*value.shape, *value.stride(), value.storage_offset())]
    common = list(tensors).index(slot.proxy.node), value.dtype, value.requires_grad, *sizes
    if type(value) is FakeTensor and value.constant is None and not value.is_complex():
        return value.fake_device, *common
    if type(value).__module__.startswith("torchao.") and is_traceable_wrapper_subclass(value):
        names, settings = value.__tensor_flatten__()
        parts = _likeness([(name, getattr(value, name)) for name in names], tracer, tensors)
        return type(value), repr(settings), parts, *common
    raise _UnrepeatableError


def _size(size: Any) -> Hashable:
    return size if isinstance(size, int) else size.node._expr


def _recorded(tracer: Any, made: list[Node], tensors: Mapping[Node, Tensor], result: Any) -> _Call | None:
    """Nothing for a call that writes to a tensor, reads one that it was not given, or has sizes that depend on data."""
    results, nodes = _tensors_of(result), [node for node in made if not _is_size(node)]
    if not (results and all(type(each) is FakeTensor and each.constant is None for each in results)):
        return None
    slots: list[Any] = [proxies.get_proxy_slot(each, tracer, None) for each in results]
    if not all(slot and slot.constant is None and slot.proxy.node in nodes for slot in slots):
        return None
    known = {*tensors, *nodes}
    for node in nodes:
        is_pure = isinstance(node.target, torch._ops.OpOverload) and not node.target._schema.is_mutable
        if not (is_pure or node.target is operator.getitem):
            return None
        if not all(source in known or _is_size(source) for source in node.all_input_nodes):
            return None
    # Once a check has fixed a size that depends on data, no value shows that it does.
    fixed = list(results[0].fake_mode.shape_env.replacements)
    if free_unbacked_symbols([*fixed, *(node.meta["val"] for node in made if node.meta.get("val") is not None)]):
        return None
    with torch._C.DisableTorchFunction():
        is_new = isinstance(result, Tensor) and result.layout == torch.strided and _size(result.storage_offset()) == 0
        is_new = is_new and not any(torch._C._is_alias_of(result, each) for each in tensors.values())  # type: ignore[attr-defined]
    return _Call(list(tensors), nodes, [slot.proxy.node for slot in slots], is_new, results[0].requires_grad)


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), SYMBOLIC)


def _tensors_of(result: Any) -> list[Any]:
    return list(result) if isinstance(result, (tuple, list)) else [result]


def _like(first: _Call) -> Tensor:
    value = first.results[0].meta["val"]
    made = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
    # A leaf that requires a gradient could not be changed in place.
    return torch._C._functions.DelayedError("", 1)(made.requires_grad_()) if first.requires_grad else made


def _copy(first: _Call, tracer: Any, inputs: Sequence[Node], results: Sequence[Tensor]) -> None:
    copies, values = dict(zip(first.inputs, inputs, strict=True)), dict(zip(first.results, results, strict=True))
    for node in first.nodes:
        args, kwargs = map_arg((node.args, node.kwargs), lambda source: copies.get(source, source))
        name = getattr(node.target, "overloadpacket", node.target).__name__  # type: ignore[union-attr]
        copy = tracer.create_node(node.op, node.target, args, kwargs, tracer.graph._target_to_str(name))
        copy.meta |= {key: node.meta[key] for key in ("tensor_meta",) if key in node.meta}
        copy.meta["val"], copies[node] = proxies.extract_val(values.get(node, node.meta.get("val"))), copy
    for node, result in values.items():
        proxies.track_tensor(result, Proxy(copies[node], tracer), constant=None, tracer=tracer)


def _after(node: Node) -> Iterator[Node]:
    while (node := node.next).op != "root":
        yield node


def _users_line() -> str | None:
    frame: types.FrameType | None = sys._getframe()
    while frame and (frame.f_code.co_name != "forward" or _is_library(frame.f_code.co_filename)):
        frame = frame.f_back
    return f'File "{frame.f_code.co_filename}", line {frame.f_lineno}, in forward' if frame else None
