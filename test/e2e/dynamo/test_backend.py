import pytest
import torch
import torch.nn.functional as F
from support import torchao_models
from support.calls import E4M3, RECIPES, Matmuls, assert_within_bound, draw

import scaledmm
from scaledmm.dynamo import coverage
from scaledmm.importer import fusion


def compiled(function, **arguments):
    return torch.compile(function, backend="scaledmm", fullgraph=True, **arguments)


class Functional(torch.nn.Module):
    def forward(self, a, b, scale_a, scale_b):
        recipe, swizzle = F.ScalingType.TensorWise, F.SwizzleType.NO_SWIZZLE
        return F.scaled_mm(a, b, scale_a, recipe, scale_b, recipe, swizzle, swizzle, output_dtype=torch.bfloat16)


class Aten(torch.nn.Module):
    def forward(self, a, b, scale_a, scale_b):
        return torch.ops.aten._scaled_mm_v2(a, b, [scale_a], [0], [0], [scale_b], [0], [0], None, torch.bfloat16)


@pytest.mark.parametrize("module", [Functional(), Aten()], ids=["functional", "aten"])
def test_both_forms_agree_with_eager_under_export_and_compile(module, builds):
    args = torch.ones(15, 16).to(E4M3), torch.ones(32, 16).to(E4M3).t(), torch.ones(1), torch.ones(1)
    for function in (module, scaledmm.compile(module, args), compiled(module)):
        assert torch.equal(function(*args), torch.full((15, 32), 16, dtype=torch.bfloat16))
    assert len(builds) == 1


def test_every_recipe_and_no_recompile_for_each_size(builds):
    calls = [draw(recipe, 300, 48, 160, bias=torch.bfloat16) for recipe in RECIPES]
    module = Matmuls(calls, form=["functional", "aten", "legacy"] * 2 + ["legacy", "aten", "functional"])
    function = compiled(module, dynamic=True)
    for rows in (300, 130, 520):
        taller = [call.with_rows(rows) for call in calls]
        for got, call in zip(function(*module.inputs(taller)), taller, strict=True):
            assert_within_bound(got, call)
    assert len(builds) == 1


def test_another_n_or_k_gets_its_own_kernel():
    function = compiled(Functional(), dynamic=True)
    for call in (draw("tensorwise", 3, 16, 32), draw("tensorwise", 5, 48, 64)):
        assert_within_bound(function(call.a, call.b.t(), *call.scale_a, *call.scale_b), call)


@pytest.mark.parametrize("recipe", torchao_models.RECIPES)
@pytest.mark.always("mxfp4", "fp8_per_row")
def test_torchao_models_are_one_piece_with_fused_quantisers(recipe, builds, monkeypatch):
    fused, fuse = [], fusion._fuse
    monkeypatch.setattr(fusion, "_fuse", lambda *args: fused.append(fuse(*args)))
    model = torchao_models.quantised_mlp(recipe, 64)
    function = compiled(model, dynamic=True)
    for rows in (3, 9):
        x = torchao_models.activations(2 * rows, 64).reshape(2, rows, 64)
        with scaledmm.emulate():
            torch.testing.assert_close(function(x), model(x), rtol=2**-7, atol=1e-6)
    assert (len(builds), len(fused)) == (1, 2)


class Interrupted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (draw("tensorwise", 1, 32, 32, seed=seed) for seed in (0, 1))
        self.register_buffer("calls", torch.zeros(()))

    def matmul(self, x, call):
        return torch._scaled_mm(x.to(E4M3), call.b.t(), *call.scale_a, *call.scale_b, out_dtype=torch.float32)

    def forward(self, x):
        self.calls += 1
        y = self.matmul(x, self.first)
        ordered, _ = y.relu().sort(-1)
        z = self.matmul(ordered, self.second).t() * self.calls
        return z, z.clone(), y[0], x.t(), x.shape[0] * 2


def test_other_ops_stay_in_pytorch_and_the_log_names_them(builds, log):
    module, eager = Interrupted(), Interrupted()
    function = compiled(module, dynamic=True)
    for rows in (3, 5):
        x = torchao_models.activations(rows, 32).float()
        results = function(x)
        torch.testing.assert_close(results, eager(x), check_stride=True, rtol=1e-4, atol=1e-4)
    assert "aten.sort.default (1) stays in PyTorch" in log.getvalue()
    assert len(builds) == 2 and module.calls == 2
    assert results[3].data_ptr() == x.data_ptr()


def around(y):
    """The operations that go to IREE, but for those that only torchao's quantisers use."""
    positive, (left, right) = y.abs() + 1, y.split(8, -1)
    rows = torch.stack([left, right]).permute(1, 0, 2).flatten(1)
    return (
        F.rms_norm(y, (16,)) + F.gelu(y) + F.gelu(y, approximate="tanh") * F.silu(y) - y.sigmoid() * y.tanh(),
        positive.sqrt() + positive.log2() + positive.reciprocal() + (-positive).exp() + y.clamp(-1, 1).exp2(),
        y.sum(-1) + y.mean(-1) + y.amin(-1) + (1 - y[:, 3]).floor() + y.amax(0).sum(),
        torch.cat([torch.maximum(left, right), torch.minimum(left, right), torch.ones_like(left)], -1),
        F.pad(rows.masked_fill((rows > 0) & (rows != 1), 0.5), (1, 2)) + torch.full((19,), 2.0) / y.shape[0],
        torch.where(y <= y[:1].expand_as(y), y, y.new_zeros(1)).t()[2:] * 2,
    )


def test_the_ops_around_a_matmul_are_compiled_with_it(builds, log):
    module = Matmuls([draw("rowwise", 3, 16, 32, result=torch.float32)])
    function = compiled(lambda *inputs: around(*module(*inputs)), dynamic=True)
    for rows in (3, 5):
        inputs = module.inputs([module.calls[0].with_rows(rows)])
        torch.testing.assert_close(function(*inputs), around(*module(*inputs)), rtol=1e-4, atol=1e-4, check_stride=True)
    assert len(builds) == 1 and "PyTorch" not in log.getvalue()


def test_results_share_no_memory_that_eagers_do_not():
    def twice(*args):
        y = Functional()(*args)
        return y, y.clone(), y[1:].clone()

    call = draw("tensorwise", 3, 16, 32)
    y, copy, part = compiled(twice)(call.a, call.b.t(), *call.scale_a, *call.scale_b)
    y.zero_()
    assert_within_bound(copy, call)
    copy.zero_()
    assert part.any()


def test_a_piece_that_iree_refuses_keeps_only_its_matmuls(monkeypatch, log):
    monkeypatch.setattr(coverage, "_OPS", coverage._OPS | {"special_bessel_j0"})
    call = draw("tensorwise", 3, 16, 32)
    args = call.a, call.b.t(), *call.scale_a, *call.scale_b

    def function(*args):
        return torch.special.bessel_j0(Functional()(*args).float())

    torch.testing.assert_close(compiled(function)(*args), function(*args))
    assert "the ops around the matmuls stay in PyTorch" in log.getvalue() and "bessel" in log.getvalue()


def test_a_graph_without_a_matmul_is_left_alone(builds):
    assert compiled(lambda x: x.relu() + 1)(torch.tensor([-1.0, 2])).tolist() == [1, 3]
    assert not builds


def test_gradients_beside_a_matmul_are_right():
    call = draw("tensorwise", 3, 16, 32)
    args, gain = (call.a, call.b.t(), *call.scale_a, *call.scale_b), torch.ones(16, requires_grad=True)
    compiled(lambda *args: (Functional()(*args).float() * gain).sum())(*args).backward()
    torch.testing.assert_close(gain.grad, Functional()(*args).float().sum(0))


def test_gradients_through_a_matmul_are_refused():
    module = Matmuls([draw("rowwise", 3, 16, 32, bias=torch.bfloat16)])
    module.layers[0].bias.requires_grad_()
    function = compiled(module)
    with pytest.raises(scaledmm.UnsupportedProgramError, match=r"no derivative.*torch\.no_grad"):
        function(*module.inputs())
    with torch.no_grad():
        assert_within_bound(*function(*module.inputs()), *module.calls)


def test_an_invalid_call_is_refused_with_its_line():
    call = draw("tensorwise", 3, 16, 32)
    with pytest.raises(scaledmm.InvalidProgramError, match=r"test_backend\.py:\d+"):
        compiled(Functional())(call.a, call.b.t(), torch.ones(2), torch.ones(1))


def test_options():
    module = Matmuls([draw("mxfp8", 128, 128, 128, swizzle=0)], form="legacy")
    options = {"kernels": "portable", "v1_scales": "unswizzled", "threads": 1}
    assert_within_bound(*compiled(module, options=options)(*module.inputs()), *module.calls)
    with pytest.raises(Exception, match="unknown option 'kernel'; the scaledmm back end takes target"):
        compiled(module, options={"kernel": "portable"})(*module.inputs())


def test_attention_before_a_matmul_with_a_dynamic_batch_and_length():
    call = draw("tensorwise", 1, 16, 64)

    def block(ids, x):
        batch, tokens = ids.shape
        heads = x.view(batch, tokens, 2, 32).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads).view(batch, 2, tokens, 32)
        rows = mixed.transpose(1, 2).reshape(batch * tokens, 64).to(E4M3)
        return torch._scaled_mm(rows, call.b.t(), *call.scale_a, *call.scale_b, out_dtype=torch.float32)

    function = compiled(block, dynamic=True)
    for batch, tokens in ((3, 5), (4, 7)):
        # In bfloat16, a last place of attention would decide some roundings to FP8.
        x = torchao_models.activations(batch * tokens, 64).float()
        args = torch.zeros(batch, tokens), x.view(batch, tokens, 64)
        torch.testing.assert_close(function(*args), block(*args), rtol=1e-4, atol=1e-4)
