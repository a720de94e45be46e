"""Files of the Torch dialect, as torch-mlir's importer writes them and as people do, against eager."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch_mlir import fx

import scaledmm


def compiled(folder, text, **options):
    (folder / "m.mlir").write_text(text)
    return scaledmm.compile(folder / "m.mlir", threads=1, **options)


class Transformer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = torch.nn.Embedding(11, 8), torch.nn.LayerNorm(8)
        self.qkv, self.drop = torch.nn.Linear(8, 24), torch.nn.Dropout()

    def forward(self, ids, memory):
        x = self.norm(self.embedding(ids) + torch.arange(ids.shape[1])[:, None])
        q, k, v = (each.unflatten(-1, (2, 4)).transpose(1, 2) for each in self.qkv(x).chunk(3, -1))
        own = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        crossed = F.scaled_dot_product_attention(own, memory, memory)
        scores = (self.drop(crossed) @ memory.transpose(1, 2)).softmax(-1)
        joined = torch.cat([F.mish(crossed), torch.ones_like(memory)], 1)
        return scores, joined.var(1), F.logsigmoid(x * 100), torch.asinh(x * 1e4), x[:, -1].topk(2).values


class Images(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(2, 4, 3, padding=1), torch.nn.BatchNorm2d(4)

    def forward(self, x):
        x = F.max_pool2d(F.hardswish(self.norm(self.conv(x))), 2)
        larger = F.interpolate(F.group_norm(x, 2), scale_factor=2, mode="bilinear")
        return F.adaptive_avg_pool2d(x, 1).flatten(1).log_softmax(1), F.avg_pool2d(larger, 2, 1), x.tril().std(1)


def _tokens(batch, length, remembered):
    return torch.randint(11, (batch, length)), torch.randn(batch, remembered, 8)


MODELS = {
    "transformer": (Transformer, _tokens, [(2, 3, 5), (1, 1, 2), (3, 7, 7)], [(0, 1), (0, 1)]),
    "images": (Images, lambda batch: (torch.randn(batch, 2, 6, 8),), [(3,), (1,)], [(0,)]),
}


@pytest.mark.parametrize("how", ["static", "dynamic", "dynamic, decomposed by torch-mlir"])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.always("transformer-static")
def test_what_torch_mlir_s_importer_writes(tmp_path, name, how):
    torch.manual_seed(0)
    kind, draw, sizes, axes = MODELS[name]
    module, dynamic = kind().eval(), how != "static"
    shapes = [dict.fromkeys(each, Dim.DYNAMIC) for each in axes] if dynamic else None
    program = torch.export.export(module, draw(*sizes[0]), dynamic_shapes=shapes)
    table = None if "decomposed" in how else {}
    text = str(fx.export_and_import(program, decomposition_table=table, import_symbolic_shape_expressions=dynamic))
    model = compiled(tmp_path, text)
    for each in sizes if dynamic else sizes[:1]:
        inputs = draw(*each)
        torch.testing.assert_close(tuple(model(*inputs)), module(*inputs), atol=1e-4, rtol=1e-4)


BY_HAND = """!v = !torch.vtensor<[?],f32>
!m = !torch.vtensor<[?,?],f32>
!two = !torch.vtensor<[2],f32>
func.func @main(%x: !v, %y: !v, %a: !m, %b: !m, %c: !m, %d: !v, %e: !v, %f: !v, %g: !v) -> (!v, !m, !m, !two, !v, !two, !torch.vtensor<[],f32>, !two)
    attributes {torch.assume_strict_symbolic_shapes} {
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %9 = torch.constant.int 9
  %product = torch.aten.mul.Tensor %x, %y : !v, !v -> !v
  %square = torch.aten.matmul %a, %b : !m, !m -> !m
  %both = torch.prim.ListConstruct %b, %c : (!m, !m) -> !torch.list<vtensor>
  %joined = torch.aten.cat %both, %0 : !torch.list<vtensor>, !torch.int -> !m
  %first = torch.aten.slice.Tensor %d, %0, %0, %2, %1 : !v, !torch.int, !torch.int, !torch.int, !torch.int -> !two
  %written = torch.aten.slice_scatter %x, %e, %0, %0, %2, %1 : !v, !v, !torch.int, !torch.int, !torch.int, !torch.int -> !v
  %third = torch.aten.select.int %f, %0, %2 : !v, !torch.int, !torch.int -> !torch.vtensor<[],f32>
  %rest = torch.aten.slice.Tensor %g, %0, %1, %9, %1 : !v, !torch.int, !torch.int, !torch.int, !torch.int -> !v
  %pair = torch.tensor_static_info_cast %rest : !v to !two
  %count = torch.aten.numel %x : !v -> !torch.int
  %less = torch.aten.neg.int %count : !torch.int -> !torch.int
  %true = torch.constant.bool true
  %looped = torch.prim.Loop %count, %true, init(%pair) {
  ^bb0(%i: !torch.int, %so_far: !two):
    %later = torch.aten.gt.int %i, %0 : !torch.int, !torch.int -> !torch.bool
    %next = torch.prim.If %later -> (!two) {
      %bent = torch.aten.asinh %so_far : !two -> !two
      torch.prim.If.yield %bent : !two
    } else {
      %scaled = torch.aten.mul.Scalar %so_far, %less : !two, !torch.int -> !two
      torch.prim.If.yield %scaled : !two
    }
    torch.prim.Loop.condition %true, iter(%next : !two)
  } : (!torch.int, !torch.bool, !two) -> !two
  return %product, %square, %joined, %first, %written, %looped, %third, %pair : !v, !m, !m, !two, !v, !two, !torch.vtensor<[],f32>, !two
}"""  # noqa: E501


def test_control_flow_and_the_sizes_that_a_file_does_not_guard(tmp_path):
    torch.manual_seed(0)
    model = compiled(tmp_path, BY_HAND)
    x, y, a, b, c, d, e, f, g = good = [torch.randn(shape) for shape in (3, 3, (2, 4), (4, 5), (1, 5), 2, 2, 3, 3)]
    wanted = x * y, a @ b, torch.cat([b, c]), d, torch.cat([e, x[2:]]), (g[1:] * -3).asinh().asinh(), f[2], g[1:]
    torch.testing.assert_close(tuple(model(*good)), wanted)
    misfits = (1, 2, 10), (2, (2, 5), 11), (4, (1, 4), 13), (5, 1, 14), (6, 3, 15), (7, 2, 16), (8, 2, 18)
    for place, shape, line in misfits:
        with pytest.raises(scaledmm.InputError, match=rf"m\.mlir:{line}: .*sizes"):
            model(*good[:place], torch.ones(shape), *good[place + 1 :])


def test_an_expansion_checks_a_computed_size(tmp_path):
    text = """!v = !torch.vtensor<[?],f32>
func.func @main(%x: !v) -> !torch.vtensor<[2,2],f32> {
  %two = torch.constant.int 2
  %false = torch.constant.bool false
  %twice = torch.prim.ListConstruct %x, %x : (!v, !v) -> !torch.list<vtensor>
  %zero = torch.constant.int 0
  %y = torch.aten.cat %twice, %zero : !torch.list<vtensor>, !torch.int -> !v
  %sizes = torch.prim.ListConstruct %two, %two : (!torch.int, !torch.int) -> !torch.list<int>
  %0 = torch.aten.expand %y, %sizes, %false : !v, !torch.list<int>, !torch.bool -> !torch.vtensor<[2,2],f32>
  return %0 : !torch.vtensor<[2,2],f32>
}"""
    model = compiled(tmp_path, text)
    assert model(torch.tensor([3.0])).tolist() == [[3, 3], [3, 3]]
    with pytest.raises(scaledmm.InputError, match=r"m\.mlir:9: .*sizes"):
        model(torch.ones(2))


def test_an_index_of_a_decomposed_op_is_checked(tmp_path):
    text = """!x = !torch.vtensor<[2,2],f32>
!i = !torch.vtensor<[2],si64>
func.func @main(%x: !x, %column: !torch.vtensor<[2,?],si64>) -> !torch.vtensor<[2],f32> {
  %one = torch.constant.int 1
  %at = torch.aten.squeeze.dim %column, %one : !torch.vtensor<[2,?],si64>, !torch.int -> !i
  %0 = torch.operator "torch.aten.take"(%x, %at) : (!x, !i) -> !torch.vtensor<[2],f32>
  return %0 : !torch.vtensor<[2],f32>
}"""
    model, x = compiled(tmp_path, text), torch.tensor([[5.0, 6], [7, 8]])
    assert model(x, torch.tensor([[3], [-3]])).tolist() == [8, 6]
    with pytest.raises(scaledmm.InputError, match=r"m\.mlir:6: .*out of range"):
        model(x, torch.tensor([[0], [4]]))


def test_what_has_no_test_is_refused(tmp_path):
    text = """!t = !torch.vtensor<[2,2],f32>
!v = !torch.vtensor<[2],f32>
func.func @main(%x: !t, %at: !torch.vtensor<[3,1],si64>) -> (!t, !t, !v, !v, !torch.vtensor<[3,1],f32>, !t, !t) {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %one = torch.constant.int 1
  %two = torch.constant.int 2
  %0 = torch.operator "torch.aten.linalg_matrix_exp"(%x) : (!t) -> !t
  %1 = torch.aten.bernoulli %x, %none : !t, !torch.none -> !t
  %2 = torch.aten.mish %x : !t -> !v
  %3 = torch.aten.select.int %x, %one, %two : !t, !torch.int, !torch.int -> !v
  %4 = torch.aten.gather %x, %one, %at, %false : !t, !torch.int, !torch.vtensor<[3,1],si64>, !torch.bool -> !torch.vtensor<[3,1],f32>
  %5 = torch.operator "torch.mylib.mystery"(%x) : (!t) -> !t
  %6 = torch.copy.to_tensor %x : !torch.tensor<[2,2],f32>
  %7 = torch.copy.to_vtensor %6 : !t
  return %0, %1, %2, %3, %4, %5, %7 : !t, !t, !v, !v, !torch.vtensor<[3,1],f32>, !t, !t
}"""  # noqa: E501
    with pytest.raises(scaledmm.UnsupportedProgramError) as caught:
        compiled(tmp_path, text)
    for fault in [
        "8: aten.linalg_matrix_exp is not an op",
        "9: aten.bernoulli.default draws random numbers",
        "10: in PyTorch this aten.mish gives the sizes [2,2]",
        "11: PyTorch refuses these arguments of aten.select.int",
        "12: PyTorch refuses these arguments of aten.gather",
        "13: mylib.mystery is not an op",
        "14: copy.to_tensor has a !torch.tensor",
    ]:
        assert f"m.mlir:{fault}" in str(caught.value)
