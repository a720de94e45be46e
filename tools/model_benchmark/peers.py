"""Other ways to speed up the original model. Each takes a module and example inputs, and returns a function."""

import copy
import tempfile
from pathlib import Path

import torch
from recipes import in_bfloat16


def inductor(module, inputs, bfloat16):
    torch.compiler.reset()
    compiled = torch.compile(copy.deepcopy(module).bfloat16() if bfloat16 else module, dynamic=False)

    def run(*given):
        return compiled(*(in_bfloat16(given) if bfloat16 else given))

    run(*inputs)
    return run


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
    names = [each.name for each in session.get_inputs()]
    return lambda *given: torch.from_numpy(
        session.run(None, dict(zip(names, (x.numpy() for x in given), strict=True)))[0]
    )
