"""Each test shows the fault that a patch works around. When one fails, upstream has mended it: remove the patch."""

import contextlib
import importlib
import inspect
import io
import logging.handlers
import subprocess
import sys
import types

import pytest
import torch
from torch_mlir.extras.fx_importer import FxImporter
from transformers.models.llama import modeling_llama

from scaledmm import patches
from scaledmm.ir.bindings import mlir, new_context


class Overwrite(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.state = torch.nn.Buffer(torch.zeros(2, 3))

    def forward(self, x):
        self.state.copy_(x)
        return x + 1


def test_export_still_drops_a_copy_into_a_buffer():
    def shape_of_new_state(context):
        with context:
            program = torch.export.export(Overwrite(), (torch.ones(3),)).run_decompositions({})
        return program.graph.output_node().args[0][0].meta["val"].shape

    assert shape_of_new_state(contextlib.nullcontext()) == (3,)
    assert shape_of_new_state(patches.export_keeping_copies()) == (2, 3)


def test_tracing_still_logs_the_error_that_it_raises():
    logger, handler = logging.getLogger("torch._subclasses.fake_tensor"), logging.handlers.BufferingHandler(9)
    logger.addHandler(handler)
    for block in patches.export_failures_hidden(), contextlib.nullcontext():
        assert not handler.buffer
        with block, pytest.raises(RuntimeError), torch._subclasses.FakeTensorMode():
            torch.mm(torch.ones(2, 3), torch.ones(2, 3))
    logger.removeHandler(handler)
    assert handler.buffer


def test_the_serialiser_still_lacks_fp4():
    program = torch.export.export(torch.nn.Identity(), (torch.zeros(2, dtype=torch.float4_e2m1fn_x2),))
    with patches.serialiser_knowing_fp4():
        torch.export.save(program, io.BytesIO())
    with pytest.raises(Exception, match="float4_e2m1fn_x2"):
        torch.export.save(program, io.BytesIO())


def test_the_serialiser_still_lacks_return_types():
    program = torch.export.export(torch.nn.Identity(), (torch.ones(2).topk(1),))
    program.example_inputs = None
    with patches.serialiser_knowing_return_types():
        torch.export.save(program, io.BytesIO())
    with pytest.raises(NotImplementedError, match="No registered serialization name"):
        torch.export.save(program, io.BytesIO())


def test_the_fx_importer_still_names_no_layer():
    program = torch.export.export(torch.nn.Sequential(torch.nn.ReLU()), (torch.ones(1),))
    importer = FxImporter(context=new_context())
    importer.import_stateless_graph(program.graph)
    assert "_cc" in FxImporter.__slots__
    assert 'loc("0"' not in importer.module.operation.get_asm(enable_debug_info=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_torchao_still_insists_on_a_gpu():
    api, workflow = map(importlib.import_module, patches.TORCHAO_CHECKS)
    for config in api.Float8DynamicActivationFloat8WeightConfig, workflow.NVFP4DynamicActivationNVFP4WeightConfig:
        with pytest.raises(AssertionError):
            api.quantize_(torch.nn.Linear(64, 64).bfloat16(), config())


def test_transformers_still_rotates_by_a_global_function():
    assert " = apply_rotary_pos_emb(" in inspect.getsource(modeling_llama.LlamaAttention.forward)


def test_importing_scaledmm_changes_no_filter_and_torchao_still_has_its_notices():
    script = """
import logging, warnings

def filters():
    loggers = logging.root.manager.loggerDict.items()
    return list(warnings.filters), {name: each.filters for name, each in loggers if getattr(each, "filters", None)}

before = filters()
import scaledmm
assert filters() == before
import torchao.quantization
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "is an Enum subclass" in done.stderr, done.stderr


class Loss(torch.nn.Module):
    def forward(self, x, target):
        return torch.nn.functional.nll_loss(x, target, reduction="none")


def test_tracing_still_reduces_a_loss_that_it_should_not():
    def shape(context):
        with context:
            sizes = {1: torch.export.Dim.DYNAMIC}, None
            program = torch.export.export(Loss(), (torch.ones(2, 5), torch.tensor([1, 2])), dynamic_shapes=sizes)
            return program.run_decompositions({}).graph.output_node().args[0][0].meta["val"].shape

    assert (shape(patches.losses_taking_their_schemas()), shape(contextlib.nullcontext())) == ((2,), ())


def test_decomposing_still_lists_the_composite_ops_many_times(monkeypatch):
    listings = []
    monkeypatch.setattr(torch._export.utils, "_materialize_cpp_cia_ops", lambda: listings.append(None))
    with patches.composite_ops_found_once():
        torch._export.utils._collect_all_valid_cia_ops()
    assert len(listings) == 1
    torch._export.utils._collect_all_valid_cia_ops()
    assert len(listings) > 2


def test_tracing_still_works_out_a_size_each_time():
    program = torch.export.export(torch.nn.Identity(), (torch.ones(3),), dynamic_shapes=({0: torch.export.Dim("n")},))
    size = program.graph.find_nodes(op="placeholder")[0].meta["val"].shape[0]
    assert (size * 4).node is not (size * 4).node
    with patches.sizes_remembered():
        results = [size * 4, size * 4, size * 5, size + 4, size - 4, 4 - size, size * size]
    assert results[0].node is results[1].node
    assert [each.node.hint for each in results] == [12, 12, 15, 7, -1, 1, 9]


def test_the_bindings_still_search_for_a_dialect_at_each_op(monkeypatch):
    sought = []
    finder = types.SimpleNamespace(find_spec=lambda name, *_: sought.append(name))
    monkeypatch.setattr(sys, "meta_path", [finder, *sys.meta_path])
    with new_context(), mlir.Location.unknown():
        for block, searches in (patches.dialect_modules_unsought(), 0), (contextlib.nullcontext(), 2):
            with block:
                assert all(mlir.Operation.create(f"scaledmm.{name}").opview for name in "ab")
            assert sought.count("torch_mlir.dialects.scaledmm") == searches
