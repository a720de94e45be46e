"""What a real GPU's driver asks of the runtime, on stubs that keep its rules. They have only versioned names."""

import functools

import pytest
import torch
from support.calls import Matmuls, draw
from support.gpu.builds import assert_all_within_bound, build, exported
from support.gpu.simulation import Machine, as_array

import scaledmm

MODULE = Matmuls([draw("rowwise", 3, 32, 64, result=torch.float32)])
# The model's, and one that cannot run it.
GPUS = {"cuda": ("cuda:sm_80", "cuda:sm_75"), "rocm": ("rocm:gfx942", "rocm:gfx90a")}
vendors = pytest.mark.parametrize("vendor", GPUS)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The value that the scripts here take: a model's folder, and its inputs."""

    @functools.cache
    def for_vendor(vendor):
        folder = build(tmp_path_factory.mktemp(vendor), exported(MODULE), GPUS[vendor][0]).folder
        return folder, [as_array(tensor) for tensor in MODULE.inputs()]

    return for_vendor


def assert_right(*results):
    for result in results:
        assert_all_within_bound(result, MODULE.calls)


@vendors
def test_any_thread_may_load_call_and_free(saved, vendor):
    script = """
        from concurrent.futures import ThreadPoolExecutor

        def on_a_new_thread(function, *arguments):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(function, *arguments).result()

        held = [on_a_new_thread(scaledmm.load, value[0])]
        with ThreadPoolExecutor(3) as pool:
            result = list(pool.map(lambda _: held[0](*value[1]), range(3)))
        held += on_a_new_thread(lambda: held[0](value[1][0], held[0].to_device(value[1][1])))
        result.append([on_a_new_thread(lambda: held[1].to_host())])
        note("dropping")
        on_a_new_thread(held.clear)
        note("dropped")
    """
    machine = Machine(GPUS[vendor][0])
    assert_right(*machine.python(script, saved(vendor)))
    if vendor == "cuda":  # IREE's HIP driver frees later, on a thread of its own, and keeps results' memory for reuse
        assert len(machine.noted("free", after="dropping")) >= len(machine.noted("free", after="dropped")) + 2


def test_a_refused_call_frees_its_buffers(tmp_path):
    table, indices = torch.nn.Embedding(9, 8).requires_grad_(False), torch.arange(5)
    folder = build(tmp_path, torch.export.export(table, (indices,)), "cuda:sm_80").folder
    script = """
        model = scaledmm.load(value[0])
        try:
            model(value[1] + 5)
        except scaledmm.InputError:
            result = model(value[1])
    """
    machine = Machine("cuda:sm_80")
    torch.testing.assert_close(torch.tensor(machine.python(script, (folder, indices.numpy()))), table(indices))
    made, freed = (machine.noted(event).count([str(indices.nbytes), "0"]) for event in ("allocate", "free"))
    assert made == freed >= 2


@vendors
def test_a_user_chooses_the_device(saved, vendor):
    script = """
        models = [scaledmm.load(value[0], device=device) for device in (2, "cuda:1")]
        result = [model(*value[1]) for model in (*models, models[0])]
    """
    right, wrong = GPUS[vendor]
    machine = Machine(wrong, right, right)
    assert_right(*machine.python(script, saved(vendor)))
    launches = [device for _, device in machine.noted("launch")]
    assert launches == [device for device in "212" for _ in range(len(launches) // 3)]
    with pytest.raises(scaledmm.DeviceError, match=f"the GPU is .*{wrong.partition(':')[2]}.*choose another device"):
        machine.python("scaledmm.load(value[0])", saved(vendor))
    with pytest.raises(scaledmm.DeviceError, match=r"as device 3, but .* shows 3 GPU\(s\), numbered from 0"):
        machine.python("scaledmm.load(value[0], device=3)", saved(vendor))


@vendors
def test_the_device_that_is_checked_is_the_one_opened_under_mpi(saved, vendor):
    machine = Machine(*GPUS[vendor])
    machine.environment["OMPI_COMM_WORLD_LOCAL_RANK"] = "1"
    assert_right(machine.python("result = scaledmm.load(value[0])(*value[1])", saved(vendor)))
    assert {device for _, device in machine.noted("launch")} == {"0"}


@vendors
def test_later_calls_pin_and_unmap_nothing(saved, vendor):
    script = """
        import numpy as np
        model = scaledmm.load(value[0])
        model(*value[1])
        note("warm")
        large = np.random.default_rng(0).integers(0, 2**31, 5_000_001, np.int32)  # more than is staged at once
        assert np.array_equal(model.to_device(large).to_host(), large)
        result = [model(*value[1]) for _ in range(2)]
    """
    machine = Machine(GPUS[vendor][0])
    assert_right(*machine.python(script, saved(vendor)))
    assert machine.noted("pin") and machine.noted("download", after="warm")
    for event in "pin", "pin_write_combined", "unmap":
        assert not machine.noted(event, after="warm")


def test_a_driver_that_is_too_old_is_named(saved):
    script = "result = scaledmm.load(value[0])(*value[1])"
    assert_right(Machine("cuda:sm_80", driver_version=11030).python(script, saved("cuda")))
    with pytest.raises(scaledmm.DeviceError, match=r"driver 465 or later \(CUDA 11.3\), but .* only CUDA 11.2; update"):
        Machine("cuda:sm_80", driver_version=11020).python(script, saved("cuda"))


@pytest.mark.parametrize(
    ("target", "device", "message"),
    [
        ("cpu", 0, "device 0 is a GPU, but the target is a CPU"),
        ("a100", -1, "device is -1; it must be a GPU's index"),
        ("a100", "cpu", "device is 'cpu'; it must be a GPU's index"),
        ("a100", True, "device is True; it must be a GPU's index"),
    ],
)
def test_a_wrong_device_is_refused_before_compiling(target, device, message):
    with pytest.raises(scaledmm.InputError, match=message):
        scaledmm.compile("absent.pt2", target=target, device=device)
