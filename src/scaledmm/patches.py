"""Every change that scaledmm makes to another package's private parts. Each lasts only for its block.

Each has a test that fails once the package no longer needs it.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import threading
import types
import warnings
from collections.abc import Iterator
from typing import Any

_FP4_CODE = 1004  # in place of a number of PyTorch's own, and far from any that it will assign
_TABLES_LOCK = threading.RLock()
# Where torchao's configs insist on a GPU that has the recipe, by module. They need none to quantise.
TORCHAO_CHECKS = {
    "torchao.quantization.quant_api": "_check_hardware_support",
    "torchao.prototype.mx_formats.inference_workflow": "is_sm_at_least_100",
}
MXFP8_TRAINING = "torchao.prototype.moe_training.mxfp8_linear"


def _replaced(owner: object, name: str, value: object) -> contextlib.AbstractContextManager[object]:
    from unittest import mock  # it imports asyncio, which a command's start can do without

    return mock.patch.object(owner, name, value)


def export_keeping_copies() -> contextlib.AbstractContextManager[object]:
    """Export would replace a copy into a buffer by its source, and lose the copy's cast and its broadcast."""
    from torch.export import exported_program

    return _replaced(exported_program, "_remove_unnecessary_copy_op_pass", lambda *given: given)


@contextlib.contextmanager
def composite_ops_found_once() -> Iterator[None]:
    """Most of a small program's `run_decompositions` goes on two things that change no result.

    It lists the composite ops again for each namespace, and builds the annotations of a function for each of them.
    """
    import torch
    from torch._export import utils

    class Unsubscripted:
        def __getitem__(self, _: object) -> object:
            return self

        def __instancecheck__(self, given: object) -> bool:
            return callable(given)

    listing = functools.cache(utils._materialize_cpp_cia_ops)
    with _TABLES_LOCK, _replaced(utils, "_materialize_cpp_cia_ops", listing), contextlib.ExitStack() as undo:
        if hasattr(torch._ops, "Callable"):
            undo.enter_context(_replaced(torch._ops, "Callable", Unsubscripted()))
        yield


@contextlib.contextmanager
def sizes_remembered() -> Iterator[None]:
    """Tracing works out the same strides and bounds for every tensor, in sympy, and adds a node for each step.

    Operands are told apart by identity, so a result is traced to the same sizes as it would be without this.
    """
    from torch.fx.experimental.proxy_tensor import get_proxy_mode
    from torch.fx.experimental.sym_node import SymNode

    thread, results, is_inner = threading.get_ident(), dict[object, Any](), False

    def remembered(method: Any) -> Any:
        def call(first: Any, second: Any) -> Any:
            nonlocal is_inner  # a traced operation calls itself again, untraced, for a result that must be new
            pair = first, second
            if threading.get_ident() != thread or is_inner:
                return method(*pair)
            if not all(type(each) is SymNode and each._hint is not None and each.pytype is int for each in pair):
                return method(*pair)
            operands = (id(each) if each.constant is None else str(each.constant) for each in pair)
            if (key := (method, get_proxy_mode(), first.shape_env, *operands)) not in results:
                is_inner = True
                try:
                    results[key] = method(*pair), pair  # the pair is held, or its identities could be used again
                finally:
                    is_inner = False
            return results[key][0]

        return call

    with _TABLES_LOCK, contextlib.ExitStack() as undo:
        for name in "add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge", "sym_max":
            undo.enter_context(_replaced(SymNode, name, remembered(getattr(SymNode, name))))
        yield


@contextlib.contextmanager
def losses_taking_their_schemas() -> Iterator[None]:
    """With dynamic sizes, tracing gives these ops' arguments to functions that expect those of `torch.nn.functional`.

    Two then fail, and `nll_loss` takes the number of its reduction for `size_average`.
    """
    import torch
    from torch._decomp import decomposition_table
    from torch._refs.nn import functional

    def taking_schema(op: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
            given["reduction"] = ("none", "mean", "sum")[given.get("reduction", 1)]
            first, *rest = given
            return getattr(functional, op._opname)(given[first], **{name: given[name] for name in rest})

        return call

    ops = [
        getattr(torch.ops.aten, name).default for name in ("nll_loss", "hinge_embedding_loss", "margin_ranking_loss")
    ]
    with _TABLES_LOCK:
        originals = {op: decomposition_table[op] for op in ops}
        decomposition_table.update({op: taking_schema(op) for op in ops})
        try:
            yield
        finally:
            decomposition_table.update(originals)


@contextlib.contextmanager
def serialiser_knowing_fp4() -> Iterator[None]:
    """The dtype tables of `torch.export.save` and `load` lack FP4."""
    import torch
    from torch._export.serde import serialize

    with _TABLES_LOCK, contextlib.ExitStack() as undo:
        fp4 = torch.float4_e2m1fn_x2
        tables: tuple[Any, Any] = serialize._TORCH_TO_SERIALIZE_DTYPE, serialize._SERIALIZE_TO_TORCH_DTYPE
        for table, key, value in zip(tables, (fp4, _FP4_CODE), (_FP4_CODE, fp4), strict=True):
            if key not in table:
                table[key] = value
                undo.callback(table.pop, key)
        yield


@contextlib.contextmanager
def serialiser_knowing_return_types() -> Iterator[None]:
    """What ops such as `topk` return has no name under which `torch.export.save` and `load` know it."""
    import torch
    from torch.utils import _pytree as pytree

    with _TABLES_LOCK, contextlib.ExitStack() as undo:
        definitions, kinds = pytree.SUPPORTED_SERIALIZED_TYPES, pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE
        for kind in torch.return_types.all_return_types:
            if (known := definitions[kind]).serialized_type_name == pytree.NO_SERIALIZED_TYPE_NAME_FOUND:
                name = f"{kind.__module__}.{kind.__qualname__}"
                definitions[kind], kinds[name] = known._replace(serialized_type_name=name), kind
                undo.callback(definitions.__setitem__, kind, known)
                undo.callback(kinds.pop, name, None)
        yield


@contextlib.contextmanager
def dialect_modules_unsought() -> Iterator[None]:
    """MLIR's bindings search for a dialect's Python module at each of its ops, again and again if it has none.

    Of blocks that overlap, in any threads, the first restores the setting.
    """
    from torch_mlir._mlir_libs._mlir import globals as settings

    prefixes, settings.dialect_search_modules = settings.dialect_search_modules, []
    try:
        yield
    finally:
        if prefixes:
            settings.dialect_search_modules = prefixes


def importer_locating_by(importer: Any, cache: object) -> contextlib.AbstractContextManager[object]:
    """torch-mlir's FX importer names no layer in a location, and has no hook for one."""
    return _replaced(importer, "_cc", cache)


@contextlib.contextmanager
def torchao_without_a_gpu() -> Iterator[None]:
    """Applies to those of torchao's modules that have been imported."""
    with contextlib.ExitStack() as undo:
        for module, check in TORCHAO_CHECKS.items():
            if hasattr(sys.modules.get(module), check):
                undo.enter_context(_replaced(sys.modules[module], check, lambda *_: True))
        if training := sys.modules.get(MXFP8_TRAINING):
            # It has no option for its own plain quantiser, and names the kernels that stand for it on a GPU.
            for choices in "MXFP8Dim0CastKernelChoice", "MXFP8Dim1CastKernelChoice":
                plain = dict.fromkeys(("TORCH", "TRITON", "CUDA"), getattr(training, choices).TORCH)
                undo.enter_context(_replaced(training, choices, types.SimpleNamespace(**plain)))
        yield


@contextlib.contextmanager
def _unlogged(logger_name: str, text: str) -> Iterator[None]:
    def is_shown(record: logging.LogRecord) -> bool:
        return text not in record.getMessage()

    logger = logging.getLogger(logger_name)
    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


@contextlib.contextmanager
def torchao_notices_hidden() -> Iterator[None]:
    """Whoever imports torchao gets notices about its enums and, once, about a docstring."""
    with _unlogged("torch.utils._pytree", "is an Enum subclass"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*invalid escape sequence", SyntaxWarning, r".*\btorchao\b")
        yield


def export_failures_hidden() -> contextlib.AbstractContextManager[None]:
    """Before tracing raises an op's error, it logs the same error with a long traceback."""
    return _unlogged("torch._subclasses.fake_tensor", "failed while attempting to run meta")


@contextlib.contextmanager
def rotation_replaced(model: object, replacement: Any) -> Iterator[None]:
    """transformers has no hook for the rotation of queries and keys. Other threads keep the model's own."""
    home = sys.modules[type(model).__module__]
    original, thread = home.apply_rotary_pos_emb, threading.get_ident()

    def rotate(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    with _replaced(home, "apply_rotary_pos_emb", rotate):
        yield
