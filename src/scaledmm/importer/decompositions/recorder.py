"""Runs a rule on a node's fake tensors, and writes the ops that it calls into the graph."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from scaledmm.importer.decompositions.sizes import Sizes
from scaledmm.importer.graphs.editing import SYMBOLIC, Inserter, aten, replace_uses
from scaledmm.importer.graphs.trace import Constant, Trace

# The sizes of these ops' results depend on comparisons. Other ops compare sizes only to check them, or for strides.
_SIZED_BY_COMPARISONS = (aten.slice, aten.squeeze, aten.split, aten.chunk, aten.diagonal)


class Recorder(TorchDispatchMode):
    """The signature is settled by now, so a rule must hold at every size: it may not branch on a dynamic one."""

    def __init__(self, trace: Trace, node: Node, sizes: Sizes) -> None:
        super().__init__()
        self._trace, self._node, self._sizes, self._insert = trace, node, sizes, Inserter(node)
        values = [source.meta["val"] for source in node.all_input_nodes]
        self._mode = detect_fake_mode([*values, node.meta.get("val")]) or FakeTensorMode()
        # By identity. Holding each tensor keeps its identity from being used again.
        self._nodes = {id(value): (value, source) for value, source in zip(values, node.all_input_nodes, strict=True)}
        self._shared = set(self._nodes)  # the tensors whose memory another may see
        self._guards = contextlib.ExitStack()
        self._strict = False

    def replace(self, rule: Callable[..., Any], guard_free: bool) -> bool:
        """Gives the node's users the rule's results, unless it declines. `guard_free` vouches for its branches."""
        args, kwargs = map_arg((self._node.args, self._node.kwargs), lambda source: source.meta["val"])
        # In inference mode an op arrives whole, even one that is written in terms of others.
        with torch.inference_mode(), self._mode, enable_python_dispatcher(), self._guards, self:
            self._set_strict(not guard_free)
            result = rule(*args, **kwargs)
            if result is NotImplemented:
                return False
            self._set_strict(False)
            whole = not isinstance(self._node.meta.get("val"), (list, tuple))
            pairs = [(self._node, result)] if whole else [(user, result[user.args[1]]) for user in self._node.users]
            pairs = [(old, _conformed(value, old.meta.get("val"))) for old, value in pairs if old.users]
        inputs = set(self._node.all_input_nodes)
        for old, value in pairs:
            new = self._argument(value)
            if isinstance(new, Node) and isinstance(value, Tensor) and new not in inputs and new.op != "placeholder":
                new.meta["val"] = old.meta["val"]  # later ops were traced with its strides
            replace_uses(old, new)
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op._schema.is_mutable:
            return self._in_place(op, args, kwargs or {})
        if op is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
            return self._constant(args[0])
        if op is aten.detach.default:  # which PyTorch applies to each new tensor
            value = op(*args)
            self._nodes[id(value)] = value, self._argument(args[0])
            return value
        with self._strictly(self._strict and op.overloadpacket in _SIZED_BY_COMPARISONS):
            value = op(*args, **(kwargs or {}))
        if op._schema.returns and not isinstance(
            value[0] if isinstance(value, (list, tuple)) and value else value, Tensor
        ):
            return value
        node = self._insert.traced(op, *map_aggregate((args, kwargs or {}), self._argument), value)
        if op.is_view:
            self._shared.update(map(id, [args[0], *(value if isinstance(value, (list, tuple)) else [value])]))
        if isinstance(value, Tensor):
            self._nodes[id(value)] = value, node
        for index, item in enumerate(value if isinstance(value, (list, tuple)) else ()):
            self._nodes[id(item)] = item, self._insert.traced(operator.getitem, (node, index), {}, item)
        return value

    def _in_place(self, op: Any, args: Any, kwargs: Any) -> Tensor:
        if id(args[0]) in self._shared or not op._opname.endswith("_"):
            raise NotImplementedError(f"its decomposition writes to shared memory with {op}")
        name = op._opname.replace("__i", "__") if op._opname.startswith("__i") else op._opname[:-1]
        functional = getattr(getattr(aten, name), op._overloadname)
        with self:
            value = functional(*args, **kwargs).to(args[0].dtype)
        self._nodes[id(args[0])] = args[0], self._nodes[id(value)][1]
        return args[0]

    def _constant(self, tensor: Tensor) -> Tensor:
        graph = self._trace.graph
        with graph.inserting_before(next(iter(graph.nodes))):
            node = graph.placeholder(f"{self._node.name}_constant")
        with _disable_current_modes():
            value = node.meta["val"] = self._mode.from_tensor(tensor, static_shapes=True)
        self._trace.constants[node] = Constant(f"/{node.name}", tensor.detach)
        self._nodes[id(value)] = value, node
        return value

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._nodes[id(value)][1]
        return self._sizes.node_for(value, self._insert) if isinstance(value, SYMBOLIC) else value

    def _set_strict(self, strict: bool) -> None:
        self._guards.close()
        self._strict, sizes = strict, self._mode.shape_env
        if sizes is not None:
            self._guards.enter_context(sizes.error_on_new_guards() if strict else sizes.suppress_guards())

    @contextlib.contextmanager
    def _strictly(self, strict: bool) -> Iterator[None]:
        before = self._strict
        self._set_strict(strict)
        try:
            yield
        finally:
            self._set_strict(before)


def _conformed(value: Any, wanted: Any) -> Any:
    """PyTorch's rules stray from their ops in the types, and the shapes, of some results."""
    if not isinstance(wanted, Tensor):
        return value
    if value.shape != wanted.shape:
        value = value.reshape(wanted.shape)
    return value if value.dtype == wanted.dtype else value.to(wanted.dtype)
