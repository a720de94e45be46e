"""A repacked weight is used for as long as it is right, and no longer."""

import ctypes
import gc
import weakref
from dataclasses import replace

import numpy as np
import torch
from support import torchao_models
from support.calls import Matmuls, assert_within_bound, draw

from scaledmm.dynamo import modules

CALLS = [replace(draw("rowwise", 3, 16, 32), b=draw("rowwise", 3, 16, 32, seed=seed).b) for seed in range(6)]


def fresh(call):
    return Matmuls([replace(call, b=call.b.clone())])


def check(function, call, times=1):
    for _ in range(times):
        assert_within_bound(*function(call.a, *call.scale_a), call)


def test_weights_are_packed_once_and_again_after_each_change(builds, iree_runs):
    module = fresh(CALLS[0])
    function, layer = torch.compile(module, backend="scaledmm"), module.layers[0]
    check(function, CALLS[0], times=3)
    assert len(builds) == 1
    layer.b.copy_(CALLS[1].b)
    check(function, CALLS[1], times=3)
    layer.b = CALLS[2].b.clone()
    check(function, CALLS[2], times=3)
    layer.b.data = CALLS[3].b.clone()
    check(function, CALLS[3], times=3)
    assert (len(builds), len(iree_runs)) == (4, 1)


def test_a_new_tensor_at_an_old_address_is_new():
    module, memory = fresh(CALLS[0]), bytearray(16 * 32)
    function = torch.compile(module, backend="scaledmm")
    for call in CALLS[:2]:
        module.layers[0].b.data = CALLS[5].b.clone()
        memory[:] = call.b.view(torch.uint8).numpy().tobytes()
        module.layers[0].b.data = torch.frombuffer(memory, dtype=call.b.dtype).view(16, 32)
        check(function, call, times=2)


def test_a_weight_that_changes_at_each_call_becomes_an_argument(builds):
    module = fresh(CALLS[0])
    function = torch.compile(module, backend="scaledmm")
    for call in CALLS:
        module.layers[0].b.copy_(call.b)
        check(function, call)
    assert len(builds) == 2


def test_a_tensor_without_a_version_counter_is_packed_and_its_writes_are_seen(builds, log):
    with torch.inference_mode():
        module = fresh(CALLS[0])
        function = torch.compile(module, backend="scaledmm")
        for call in CALLS[:2]:
            module.layers[0].b.copy_(call.b)
            check(function, call, times=2)
    assert len(builds) == 2 and "as arguments" not in log.getvalue()


def test_a_write_that_pytorch_knows_nothing_of_is_seen(tmp_path, builds):
    module, file = fresh(CALLS[0]), np.memmap(tmp_path / "b", np.uint8, "w+", shape=(16, 32))
    function, b = torch.compile(module, backend="scaledmm"), module.layers[0].b
    b.set_(torch.from_file(str(file.filename), True, 16 * 32, dtype=torch.uint8).view(b.dtype).view(16, 32))
    array, address = b.view(torch.uint8).numpy(), b.data_ptr()
    writes = [
        lambda codes: np.copyto(file, codes),
        lambda codes: np.copyto(array, codes),
        lambda codes: ctypes.memmove(address, codes.tobytes(), codes.size),
        lambda codes: b.data.view(torch.uint8).copy_(torch.from_numpy(codes)),
    ]
    for write, call in zip(writes, CALLS, strict=False):
        write(call.b.view(torch.uint8).numpy())
        check(function, call, times=2)
    assert len(builds) == len(writes)


def test_a_write_to_the_last_value_of_a_scale_a_bias_or_a_strided_weight_is_seen():
    wide, scale, bias = torch.ones(16, 64).to(torch.float8_e4m3fn), torch.ones(1, 16), torch.zeros(16).bfloat16()
    b, a = wide[:, 32:].t(), torch.arange(64.0).view(2, 32).div(16).to(wide.dtype)

    def layer(a):
        return torch._scaled_mm(a, b, torch.ones(2, 1), scale, bias, out_dtype=torch.bfloat16)

    function = torch.compile(layer, backend="scaledmm")
    function(a)
    for tensor in scale, bias, b:
        tensor.data[(-1,) * tensor.dim()] = 8.0
        wanted = (a.float() @ b.float() * scale + bias).bfloat16()
        torch.testing.assert_close([function(a), function(a)], [wanted, wanted])


def test_layers_that_share_a_graph_each_keep_their_own_weights(builds):
    functions = [torch.compile(fresh(call), backend="scaledmm") for call in CALLS[:3]]
    for _ in range(2):
        for function, call in zip(functions, CALLS, strict=False):
            check(function, call)
    builds.clear()
    for function, call in zip(functions, CALLS, strict=False):
        check(function, call)
    assert not builds


def test_a_packed_copy_goes_with_its_weight(monkeypatch):
    packed, compile_graph = weakref.WeakSet(), modules.compile_graph

    def recording(*args):
        executable = compile_graph(*args)
        packed.add(executable)
        return executable

    monkeypatch.setattr(modules, "compile_graph", recording)
    module = fresh(CALLS[0])
    function = torch.compile(module, backend="scaledmm")
    check(function, CALLS[0])
    gc.collect()
    assert len(packed) == 1
    module.layers[0].b.data = CALLS[1].b
    gc.collect()
    assert not packed


def test_loading_a_state_dict_into_a_torchao_model_or_writing_inside_its_tensor_is_seen():
    model = torchao_models.quantised_mlp("fp8_per_row", 32)[:1]
    other = torchao_models.float_mlp(32)[:1]
    other[0].weight.neg_()
    x, function = torchao_models.activations(4, 32), torch.compile(model, backend="scaledmm")
    before = [function(x), function(x)]
    model.load_state_dict(torchao_models.quantise(other, "fp8_per_row", x).state_dict())
    torch.testing.assert_close(function(x), other(x))
    assert not torch.allclose(before[0], other(x))
    function(x)
    model[0].weight.scale.data.mul_(2)
    torch.testing.assert_close(function(x), model(x))


def test_the_disk_cache_outlives_dynamo_and_is_keyed_by_the_kernels(iree_runs):
    for options in ({}, {}, {"kernels": "portable"}):
        torch.compiler.reset()
        check(torch.compile(fresh(CALLS[0]), backend="scaledmm", options=options), CALLS[0])
    assert len(iree_runs) == 2


class ThroughData(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(parameter.grad)


def test_a_step_of_an_optimiser_that_moves_no_version_counter_is_seen(builds):
    call, module = CALLS[0], fresh(CALLS[0])
    module.gain, unrelated = (torch.nn.Parameter(torch.ones(16)) for _ in range(2))
    module.gain.grad = unrelated.grad = torch.ones(16)

    def scaled(a, scale):
        return module(a, scale)[0].float() * module.gain

    function = torch.compile(scaled, backend="scaledmm")
    optimisers = [torch.optim.AdamW([module.gain], lr=0.25, fused=True), ThroughData([module.gain])]
    with torch.no_grad():
        for optimiser in [*optimisers, torch.optim.SGD([unrelated], fused=True), None]:
            for _ in range(2):
                torch.testing.assert_close(
                    function(call.a, *call.scale_a), scaled(call.a, *call.scale_a), rtol=0.01, atol=0
                )
            if optimiser:
                optimiser.step()
    assert len(builds) == 3
