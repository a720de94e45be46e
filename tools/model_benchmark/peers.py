"""Other ways to speed up the original model. Each takes a module and its inputs, and returns a call."""

import copy
import functools
import tempfile
from pathlib import Path

import torch
from recipes import in_bfloat16


def inductor(module, inputs, bfloat16):
    torch.compiler.reset()
    if bfloat16:
        module, inputs = copy.deepcopy(module).bfloat16(), in_bfloat16(inputs)
    call = functools.partial(torch.compile(module, dynamic=False), *inputs)
    call()
    return call


def onnxruntime_int8(module, inputs):
    """Its dynamic quantisation of the matmuls. This needs onnx, onnxscript and onnxruntime."""
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or it would slow the next entrant
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "int8.onnx")
        exported = torch.onnx.export(module, inputs, verbose=False).model_proto
        del exported.graph.value_info[:]  # the quantiser transposes some weights, and leaves their shapes here
        quantize_dynamic(exported, file, op_types_to_quantize=["MatMul"])
        session = onnxruntime.InferenceSession(file, options)
    feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: torch.from_numpy(session.run(None, feed)[0])
