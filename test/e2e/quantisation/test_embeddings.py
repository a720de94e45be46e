"""Quantised embeddings give the rows that their codes mean, and a tied one is stored once."""

import numpy as np
import pytest
import torch
from support.cpu_kernels import ISAS, forced
from support.gpu import simulation
from support.gpu.builds import build
from support.operands import draw_arguments
from support.tosa_tools import run_reference_model, validate
from torch.export import Dim

import scaledmm
from scaledmm.cli.main import main
from scaledmm.formats import formats
from scaledmm.formats.dtypes import BF16, F32
from scaledmm.formats.operands import Operand
from scaledmm.ops.matmul import Matmul, Role
from scaledmm.quantisation import layers
from scaledmm.quantisation.embeddings import Embedding
from scaledmm.quantisation.lazy import torch_dtype
from scaledmm.runtime.artifact import folder
from scaledmm.targets import cpu

EVERY = [row for row in vars(formats).values() if isinstance(row, formats.Format)]
N, K = 136, 288  # N ends in part of a panel and of a block of 128, and so does K
IDS = torch.tensor([[0, 135, 31], [32, 129, 7]])
_BUFFERS = {Role.B: "weight", Role.B_SCALE: "scales", Role.B_GLOBAL: "global_scale"}


def drawn(format, k=K):
    """A weight's tensors, and its values in float64."""
    b = Operand(format.element, format.scale, format.global_scale) if format else Operand(BF16)
    matmul = Matmul(Operand(F32), b, k, N, k, F32)
    (a, *stored), product, _ = draw_arguments(matmul, k, N)
    tensors = {}
    for (role, argument), array in zip(list(matmul.arguments.items())[1:], stored, strict=True):
        tensors[_BUFFERS[role]] = torch.from_numpy(array.view(np.uint8)).view(torch_dtype(argument.dtype))
    if format:
        tensors["scales"] = tensors["scales"].reshape(format.scale.grid(N, k))
    return tensors, torch.from_numpy(np.linalg.solve(a.astype(np.float64), product).T)


def holding(module, tensors):
    for name, tensor in tensors.items():
        delattr(module, name)
        module.register_buffer(name, tensor)
    return module


class Each(torch.nn.ModuleList):
    def forward(self, *inputs):
        return [layer(*inputs) for layer in self]


def lookups(k=K, rows=EVERY):
    found = [(format, *drawn(format, k)) for format in rows]
    modules = [holding(Embedding(format, torch.float32), tensors) for format, tensors, _ in found]
    return Each(modules), [values for *_, values in found]


def assert_rows(results, tables, ids):
    for got, table in zip(results, tables, strict=True):
        noise = 1e-10 * table.abs().max().item()  # of solving for the values
        torch.testing.assert_close(torch.as_tensor(got).double(), table[ids], rtol=2**-23, atol=noise)


@pytest.mark.parametrize("k", [K, 40])
def test_eager_takes_ids_of_any_shape(k):
    module, tables = lookups(k)
    for ids in IDS, IDS[0].int(), IDS[0, 1], IDS[None], IDS[:, :0]:
        assert_rows(module(ids), tables, ids)
    for layer in module:
        with pytest.raises(IndexError):
            layer(torch.tensor([N]))
        wide, layer.dtype = layer(IDS), torch.bfloat16
        assert torch.equal(layer(IDS), wide.bfloat16())


@pytest.mark.parametrize("rows", [[formats.NVFP4], EVERY], ids=["nvfp4", "every"])
@pytest.mark.always("nvfp4")
def test_compiled_with_dynamic_sizes_and_checked_ids(rows):
    module, tables = lookups(40, rows)
    model = scaledmm.compile(module, (IDS,), dynamic_shapes=(({0: Dim("batch"), 1: Dim("length")},),))
    for ids in IDS, torch.arange(N)[None]:
        assert_rows(model(ids), tables, ids)
    for bad in N, -1:
        with pytest.raises(scaledmm.Error, match=f"an index of embedding is out of range for axis 0 of size {N}"):
            model(torch.tensor([[0, bad]]))


@pytest.mark.exhaustive
def test_on_an_amd_gpu(tmp_path):
    module, tables = lookups(40)
    made = build(tmp_path, torch.export.export(module, (IDS,)), "rocm:gfx942")
    assert_rows(simulation.run(made.folder, [(IDS,)], "rocm:gfx942").results[0], tables, IDS)


@pytest.mark.exhaustive
def test_on_vulkan(vulkan):
    module, tables = lookups(40, [formats.NVFP4, formats.MXFP6, formats.MXINT8])
    assert_rows(scaledmm.compile(module, (IDS,), target="vulkan")(IDS), tables, IDS)


def test_as_tosa_in_the_reference_model(tmp_path):
    module, tables = lookups(40)
    scaledmm.save_program(torch.export.export(module, (IDS,)), tmp_path / "model.pt2")
    assert main(["compile", str(tmp_path / "model.pt2"), "--emit", "tosa", "-o", str(tmp_path / "model.mlir")]) == 0
    validate(text := (tmp_path / "model.mlir").read_text())
    results = run_reference_model(text, [IDS.numpy()], len(tables))
    assert_rows([result.view(np.float32).reshape(*IDS.shape, 40) for result in results], tables, IDS)


class Tied(torch.nn.Module):
    def __init__(self, format, rule=None, k=K):
        super().__init__()
        tensors, self.table = drawn(format, k)
        self.nbytes = sum(tensor.nbytes for tensor in tensors.values())
        self.embedding = holding(Embedding(format, torch.float32), tensors)
        if rule in (None, formats.INT8_ACTIVATIONS):
            self.head = holding(
                layers.WeightOnlyLinear(*(format.scale, rule, format.named_element) if format else ()), tensors
            )
        else:
            scales = layers.scales_for_call(format, tensors["scales"])
            self.head = holding(layers.ScaledLinear(format, rule), tensors | {"scales": scales})

    def forward(self, ids, x):
        return self.embedding(ids), self.head(x[:, : self.table.shape[1]])


class Plain(torch.nn.Module):
    """As transformers ties them."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(N, K), torch.nn.Linear(K, N, bias=False)
        self.head.weight = self.embedding.weight
        self.table, self.nbytes = self.head.weight.detach().double(), self.head.weight.nbytes

    def forward(self, ids, x):
        return self.embedding(ids), self.head(x.float())


X = torch.randn(2, K, generator=torch.Generator().manual_seed(0)).bfloat16()


def assert_tied(module, saved, results):
    """Of what is larger than a table of a byte's values, the folder holds just what the heads alone would."""
    assert_rows([rows for rows, _ in results], [pair.table for pair in module], IDS)
    stored = sum(weight.nbytes for weight in folder.read(saved).weights.tensors.values() if weight.nbytes > 1024)
    padding = 1.2  # N fills 136 of 160 columns on a CPU, and K 288 of 320 on a GPU
    assert 0.98 < stored / sum(pair.nbytes for pair in module) < padding


def test_a_tied_weight_is_stored_once_on_this_cpu(tmp_path):
    module = Each([Tied(None), Tied(formats.INT8_ROW), Tied(formats.NVFP4, formats.INT8_ACTIVATIONS)])
    (model := scaledmm.compile(module, (IDS, X))).save(tmp_path)
    assert_tied(module, tmp_path, model(IDS, X))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ISAS)
def test_every_format_is_read_from_the_panels_of_every_instruction_set(name, tmp_path):
    by_rows = [row for row in EVERY if row.scale.block_rows == 1]
    quantised = [Tied(formats.FP8_ROW, "compressed-tensors.fp8_row"), Tied(formats.NVFP4, formats.INT8_ACTIVATIONS)]
    module = Each([Plain(), Tied(None), *quantised, Tied(formats.MXFP6, formats.INT8_ACTIVATIONS), *map(Tied, by_rows)])
    is_native = cpu.host_features().issuperset(ISAS[name].needs.split())
    with forced(name if is_native else f"{name} emulated") as target:
        model = scaledmm.compile(module, (IDS, X), target=target)
    model.save(tmp_path)
    assert_tied(module, tmp_path, model(IDS, X))


@pytest.mark.exhaustive
def test_a_tied_weight_is_stored_once_on_a_gpu(tmp_path):
    """The first is padded for its kernel. The second is read as it is, but through a transpose."""
    module = Each([Tied(formats.MXFP4), Tied(formats.FP8_ROW, "compressed-tensors.fp8_row", 256)])
    with scaledmm.emulate():
        made = build(tmp_path, torch.export.export(module, (IDS, X)), "cuda:sm_80")
    assert_tied(module, made.folder, simulation.run(made.folder, [(IDS, X)], "cuda:sm_80").results[0])


def test_a_changed_copy_of_a_weight_is_not_tied():
    class Doubled(Plain):
        def forward(self, ids, x):
            return torch.nn.functional.embedding(ids, self.head.weight * 2), self.head(x.float())

    module = Doubled()
    assert_rows(scaledmm.compile(module, (IDS, X))(IDS, X)[:1], [module.table * 2], IDS)
