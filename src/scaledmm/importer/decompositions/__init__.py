"""Rewrites each op of a graph that has no row in the table of ops into ops that have one."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Node
from torch_mlir.extras.fx_importer import _get_mlir_op_name_for_schema

from scaledmm.errors import Diagnostic, Error
from scaledmm.formats import dtypes
from scaledmm.importer.decompositions import (  # noqa: F401
    elementwise,
    flex_attention,
    indexing,
    layers,
    reductions,
    shapes,
    windows,
)
from scaledmm.importer.decompositions.recorder import Recorder
from scaledmm.importer.decompositions.rules import RefusedError, own_rule, rules_for
from scaledmm.importer.decompositions.sizes import Sizes, spell_in_aten
from scaledmm.importer.graphs.editing import aten, has_kernels, mutates, named_arguments
from scaledmm.importer.graphs.origins import origin_of
from scaledmm.importer.graphs.trace import Trace
from scaledmm.ir.bindings import new_context
from scaledmm.ir.torch_calls import TensorType, TorchCall

IsCore = Callable[[TorchCall], object]
_HANDLED_ELSEWHERE = (aten._assert_async.default, aten._assert_async.msg)
_SUGGESTION = "write it with other ops, or use torch.compile, which leaves such ops to PyTorch"


def decompose(trace: Trace, is_core: IsCore) -> list[Diagnostic]:
    """Returns a fault for each op that could not be rewritten. Those stay in the graph."""
    sizes, faults = Sizes(), []
    _erase_unused(list(trace.graph.nodes))
    for node in list(trace.graph.nodes):
        name, where = _name(node), origin_of(node)
        try:
            _expand(trace, node, is_core, sizes, ())
        except RefusedError as reason:
            faults.append(Diagnostic(where, f"{name} {reason}; {reason.suggestion or _SUGGESTION}"))
    _erase_unused(list(trace.graph.nodes))
    return list(dict.fromkeys(faults))


def is_known_to_torch_mlir(call: TorchCall) -> bool:
    return bool(_context().is_registered_operation(f"torch.{call.name}")) or call.name == "aten.sym_size.int"


_context = functools.cache(new_context)


def _expand(trace: Trace, node: Node, is_core: IsCore, sizes: Sizes, callers: tuple[Any, ...]) -> None:
    if node._erased:
        return
    if node.op == "get_attr":  # a graph that a higher-order op calls
        node.meta["val"] = operator.attrgetter(str(node.target))(trace.graph.owning_module)
    if node.op == "call_function" and not _is_exempt(node):
        if not isinstance(node.target, torch._ops.OpOverload) and not own_rule(node.target):
            spell_in_aten(node, sizes)
            return
        call = _call(node)
        if not is_core(call) or _has_nothing_to_compute(call):
            for made in _replace(trace, node, call, sizes, callers):
                _expand(trace, made, is_core, sizes, (*callers, node.target))
            return
    sizes.learn(node)


def _is_exempt(node: Node) -> bool:
    return _is_own(node) or node.target is operator.getitem or node.target in _HANDLED_ELSEWHERE


def _has_nothing_to_compute(call: TorchCall) -> bool:
    """IREE fails on many ops with an empty result, or with nothing but empty operands."""
    results = [result for result in call.results if isinstance(result, TensorType)]
    if call.name == "aten.full" or not results or any(tensor.dtype in (None, dtypes.E2M1) for tensor in results):
        return False
    if all(0 in tensor.shape for tensor in results):
        return True
    return bool(call.inputs) and all(0 in tensor.shape for tensor in call.inputs)


def _replace(trace: Trace, node: Node, call: TorchCall, sizes: Sizes, callers: tuple[Any, ...]) -> list[Node]:
    """Puts what the first rule that applies does in the place of `node`. Returns the new nodes."""
    if dtype := next(_foreign_types(node), None):
        raise RefusedError(f"handles a {dtype} tensor, which scaledmm lacks", "keep it out of the model")
    if callers.count(node.target) > 1:
        raise RefusedError("is not an op that scaledmm compiles")
    made: list[Node] = []
    failures = []
    for rule, guard_free in rules_for(node, _has_nothing_to_compute(call)):
        recorder, last = Recorder(trace, node, sizes), node.prev
        try:
            replaced = recorder.replace(rule, guard_free)
        except (RefusedError, Error):
            raise
        except Exception as error:
            failures.append(error)
            while node.prev is not last and node.prev.op != "placeholder":
                trace.graph.erase_node(node.prev)
            continue
        while (last := last.next) is not node:
            made.append(last)
        if replaced:
            _erase_unused([*made, *node.users])
            trace.graph.erase_node(node)
            return made
    if any(tensor.dtype == dtypes.E2M1 for tensor in call.tensors):
        raise RefusedError(f"cannot compute on {dtypes.E2M1} here", "view the tensor as uint8 and work on its bits")
    if failures:
        raise _refusal(call, failures[0]) from failures[0]
    raise RefusedError("is not an op that scaledmm compiles" + (f": it needs {call.name}" if callers else ""))


def _refusal(call: TorchCall, error: Exception) -> RefusedError:
    if any(None in tensor.shape for tensor in call.tensors):
        return RefusedError("cannot be compiled with these dynamic sizes", "make the axes that it works on static")
    return RefusedError(f"cannot be compiled with these arguments ({str(error).partition(chr(10))[0][:200]})")


def _foreign_types(node: Node) -> Iterator[str]:
    for value in torch.utils._pytree.tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)]):
        if isinstance(value, torch.Tensor) and (name := dtypes.name_of(value.dtype)) not in dtypes.BY_NAME:
            yield name


def _erase_unused(nodes: list[Node]) -> None:
    for node in reversed(nodes):
        is_check = getattr(node.target, "_opname", "").startswith(("_assert_scalar", "_assert_async"))
        is_computed = node.op in ("call_function", "get_attr")
        if is_computed and not (node.users or node._erased or is_check or mutates(node) or _is_own(node)):
            node.graph.erase_node(node)


def _is_own(node: Node) -> bool:
    return has_kernels(node) or getattr(node.target, "namespace", "") == "scaledmm"


def _name(node: Node) -> str:
    return str(node.target).removesuffix(".default") if hasattr(node.target, "_schema") else node.name


def _call(node: Node) -> TorchCall:
    value = node.meta.get("val")
    results = value if isinstance(value, (list, tuple)) else [value]
    if not isinstance(node.target, torch._ops.OpOverload):
        return TorchCall(str(node.target), _plain(node.args), _plain(results))
    arguments = [_plain(argument) for argument in named_arguments(node).values()]
    name = _get_mlir_op_name_for_schema(node.target._schema).removeprefix("torch.")
    return TorchCall(name, arguments, list(map(_plain, results)))


def _plain(given: Any) -> Any:
    if isinstance(given, (list, tuple)):
        return list(map(_plain, given))
    value = given.meta.get("val") if isinstance(given, Node) else given
    if isinstance(value, torch.Tensor):
        shape = tuple(size if isinstance(size, int) else None for size in value.shape)
        return TensorType(shape, dtypes.BY_NAME.get(dtypes.name_of(value.dtype)))
    if not isinstance(given, Node):
        return value
    return float if isinstance(value, (float, torch.SymFloat)) else ...
