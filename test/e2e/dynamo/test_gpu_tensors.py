"""PyTorch's own CUDA tensors under torch.compile, on a stub of CUDA in which none of PyTorch's kernels runs."""

from dataclasses import replace

import pytest
import torch
from support import torchao_models
from support.calls import assert_within_bound, draw
from support.gpu.simulation import Machine

import scaledmm

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="this PyTorch is not built for CUDA")

SCRIPT = """
    import torch
    from support.calls import Matmuls, draw
    from scaledmm.gpu_check.results import moved

    call = draw("mxfp4", 5, 32, 128, result=torch.float32)
    layers = [Matmuls([call])._apply(lambda tensor: moved(tensor, device)) for device in ("cuda:1", "cuda:0")]

    @torch.compile(backend="scaledmm", fullgraph=True)
    def both(first, second):
        return (layers[0](*first)[0] * 2 + torch.ones(32, device="cuda:1")) - 1, layers[1](*second)[0]

    inputs = [[moved(x, device) for x in layers[0].inputs()] for device in ("cuda:1", "cuda:0")]
    later = [moved(x, "cuda:1") for x in layers[0].inputs([call.with_rows(5)])]
    results = [*both(*inputs)]
    note("warm")
    for tensor, new in zip(inputs[0], later):
        tensor.view(torch.uint8).copy_(new.view(torch.uint8))  # still waiting on PyTorch's stream
    results.append(both(*inputs)[0])
    note("done")
    other = draw("mxfp4", 5, 32, 128, result=torch.float32, seed=1).b
    layers[1].layers[0].b.data.view(torch.uint8).copy_(other.view(torch.uint8))
    note("written")
    results.append(both(*inputs)[1])
    note("called")
    result = [(str(tensor.device), tensor.cpu()) for tensor in results], torch.cuda.current_device()
"""


def test_each_matmul_runs_where_its_tensors_are_in_the_order_of_their_stream():
    gpus, call = Machine("cuda:sm_80", "cuda:sm_90", torch_cuda=True), draw("mxfp4", 5, 32, 128, result=torch.float32)
    results, current = gpus.python(SCRIPT)
    devices, (first, second, later, rewritten) = zip(*results, strict=True)
    assert (devices, current) == (("cuda:1", "cuda:0", "cuda:1", "cuda:0"), 0)
    assert_within_bound(second, call)
    assert_within_bound(rewritten, replace(call, b=draw("mxfp4", 5, 32, 128, result=torch.float32, seed=1).b))
    for got, made in (first, call), (later, call.with_rows(5)):
        torch.testing.assert_close(got, made.product().result() * 2)
    assert {device for _, device in gpus.noted("launch", after="warm")} == {"0", "1"}
    for transfer in "upload", "download":
        assert gpus.noted(transfer, after="warm") == gpus.noted(transfer, after="done")
        assert gpus.noted(transfer, after="written") == gpus.noted(transfer, after="called")


@pytest.mark.exhaustive
def test_a_model_that_torchao_quantised_runs_whole_on_an_a100():
    script = """
        import torch
        from support.torchao_models import activations, quantised_mlp

        model = torch.compile(quantised_mlp("mxfp4", 128).cuda(), backend="scaledmm", fullgraph=True, dynamic=True)
        result = [model(activations(rows, 128).cuda()).cpu() for rows in (4, 9)]
    """
    results = Machine("cuda:sm_80", torch_cuda=True).python(script)
    with scaledmm.emulate():
        expected = [
            torchao_models.quantised_mlp("mxfp4", 128)(torchao_models.activations(rows, 128)) for rows in (4, 9)
        ]
    torch.testing.assert_close(results, expected, rtol=2**-7, atol=2**-14)
