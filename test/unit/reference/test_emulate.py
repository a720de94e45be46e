from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import torchao_models
from support.calls import E4M3, RECIPES, Matmuls, assert_within_bound, draw
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, quantize_
from torchao.quantization.quantize_.common import KernelPreference

import scaledmm

AUTO = KernelPreference.AUTO


def assert_not_emulated():
    with pytest.raises((RuntimeError, ValueError)):
        draw("mxfp4", 2, 16, 32).run()


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_runs_through_both_ops(recipe):
    call = draw(recipe, 130, 140, 160, bias=torch.bfloat16)
    with scaledmm.emulate():
        for form in ["functional", "aten"] + ["legacy"] * (recipe != "nvfp4_two_level"):
            assert_within_bound(call.run(form), call)


@pytest.mark.parametrize("form", ["functional", "legacy"])
def test_what_pytorch_runs_keeps_its_bits(form):
    call = draw("rowwise", 16, 32, 512, result=torch.float32)
    with scaledmm.emulate():
        emulated = call.run(form)
    assert torch.equal(emulated, call.run(form))
    assert not torch.equal(emulated, call.product().result())


def test_blocks_nest_and_are_undone_after_an_error():
    plain, swizzled = (draw("mxfp8", 128, 128, 128, swizzle=swizzle) for swizzle in (0, 1))
    with pytest.raises(KeyError), scaledmm.emulate(v1_scales="swizzled"):
        with scaledmm.emulate(v1_scales="unswizzled"):
            assert_within_bound(plain.run("legacy"), plain)
        assert_within_bound(swizzled.run("legacy"), swizzled)
        raise KeyError
    assert_not_emulated()


def test_the_older_ops_layout_is_never_guessed():
    short, either = (draw("mxfp8", rows, 128, 128, swizzle=0) for rows in (5, 128))
    with scaledmm.emulate():
        assert_within_bound(short.run("legacy"), short)
        with pytest.raises(scaledmm.UnsupportedProgramError, match="v1_scales"):
            either.run("legacy")


def test_torchaos_own_calls_are_swizzled_where_their_shapes_do_not_tell():
    a, b = (MXTensor.to_mx(torchao_models.activations(128, 128, seed), E4M3, kernel_preference=AUTO) for seed in (0, 1))
    with scaledmm.emulate():
        got = torch.mm(a, b.t())
    torch.testing.assert_close(got, (a.dequantize(torch.float32) @ b.dequantize(torch.float32).t()).bfloat16())


def test_other_threads_are_emulated_too():
    call = draw("nvfp4", 3, 16, 32)
    with scaledmm.emulate(), ThreadPoolExecutor(1) as pool:
        assert_within_bound(pool.submit(call.run).result(), call)


def test_the_older_op_keeps_its_bias_at_k_0():
    call = draw("mxfp8", 2, 4, 0, bias=torch.bfloat16)
    with scaledmm.emulate():
        assert torch.equal(call.run("legacy"), call.bias.expand(2, 4))


def test_an_unknown_layout_is_refused():
    with pytest.raises(scaledmm.InputError, match="'swizzled' or 'unswizzled'"):
        scaledmm.emulate(v1_scales="plain")


@pytest.mark.parametrize("recipe", torchao_models.RECIPES)
def test_torchao_models_run_close_to_their_originals(recipe):
    x = torchao_models.activations(8, 64)
    original = torchao_models.float_mlp(64)(x).float()
    with scaledmm.emulate():
        error = (torchao_models.quantised_mlp(recipe, 64)(x).float() - original).norm() / original.norm()
    assert 0 < error < (0.3 if "fp4" in recipe else 0.08)


def test_an_exported_program_runs_at_other_sizes():
    calls = [draw(recipe, 3, 16, 64, swizzle=swizzle) for recipe in RECIPES for swizzle in RECIPES[recipe].swizzles]
    module = Matmuls(calls)
    with scaledmm.emulate():
        results = module.export(dynamic_m=True).module()(*module.inputs())
    for got, call in zip(results, calls, strict=True):
        assert_within_bound(got, call)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_torchao_s_check_for_a_gpu_is_lifted_only_inside():
    config = Float8DynamicActivationFloat8WeightConfig()
    with scaledmm.emulate():
        quantize_(model := torchao_models.float_mlp(64), config)
    assert model[0].weight.qdata.dtype == torch.float8_e4m3fn
    with pytest.raises(AssertionError, match="requires CUDA"):
        quantize_(torchao_models.float_mlp(64), config)
