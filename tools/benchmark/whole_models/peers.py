"""Other ways to speed up the original model. Each gives a function of tensors, for a number of threads."""

import copy
import sys

import torch
from whole_models.recipes import in_bfloat16


def inductor(bench, name, workload, threads):
    torch.compiler.reset()
    compiled = torch.compile(copy.deepcopy(workload.model).bfloat16(), dynamic=False)
    return lambda *given: compiled(*in_bfloat16(given))


def onnxruntime(bench, name, workload, threads):
    """Static int8 for convolutions, and dynamic int8 for transformers, as its manual advises."""
    import onnxruntime
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        samples = map(_feed, workload.calibration)

        def get_next(self):
            return next(self.samples, None)

    def write(folder):
        files = _onnx(bench, name, workload), folder / "model.onnx"
        if workload.convolutional:
            quantization.quantize_static(
                *files, Reader(), per_channel=True, activation_type=quantization.QuantType.QUInt8
            )
        else:
            quantization.quantize_dynamic(*files, op_types_to_quantize=["MatMul"])

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow the next entrant
    session = onnxruntime.InferenceSession(bench.kept(f"{name} onnxruntime", write, ours=False) / "model.onnx", options)
    return lambda *given: torch.from_numpy(session.run(None, _feed(given))[0])


def openvino(bench, name, workload, threads):
    """NNCF's static int8, with its preset for transformers. What stays in floats is bfloat16 where the CPU has it."""
    sys.modules["openvino_telemetry"] = None  # a benchmark reports to nobody
    import openvino

    core = openvino.Core()

    def write(folder):
        import nncf

        model, samples = core.read_model(_onnx(bench, name, workload)), nncf.Dataset(workload.calibration, _feed)
        kind = None if workload.convolutional else nncf.ModelType.TRANSFORMER
        model = nncf.quantize(model, samples, model_type=kind, subset_size=len(workload.calibration))
        openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)

    file = bench.kept(f"{name} openvino", write, ours=False) / "model.xml"
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    request = core.compile_model(file, "CPU", settings).create_infer_request()
    return lambda *given: torch.from_numpy(request.infer(_feed(given), share_inputs=True)[0])


def _feed(inputs):
    return {f"input_{index}": x.numpy() for index, x in enumerate(inputs)}


def _onnx(bench, name, workload):
    """The original, with the sizes that are dynamic in ours. This needs onnx and onnxscript."""

    def write(folder):
        options = {"dynamic_shapes": workload.dynamic_shapes, "input_names": list(_feed(workload.example))}
        exported = torch.onnx.export(workload.model, workload.example, verbose=False, **options).model_proto
        del exported.graph.value_info[:]  # the quantiser transposes some weights, and leaves their shapes here
        (folder / "model.onnx").write_bytes(exported.SerializeToString())

    return bench.kept(f"{name} onnx", write, ours=False) / "model.onnx"


PEERS = {
    "onnxruntime": ("onnxruntime int8", onnxruntime),
    "openvino": ("OpenVINO int8", openvino),
    "inductor": ("Inductor", inductor),
}
