"""Other libraries' 4-bit matmuls, on one thread. Each maker takes N and K, and returns `for_rows(m) -> call`."""

import ctypes
import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path

import numpy as np

Peer = Callable[[int], Callable[[], object]]
_RNG = np.random.default_rng(0)
_SILENCE = ctypes.CFUNCTYPE(None)(lambda: None)


def matmul_nbits(n: int, k: int) -> Peer:
    """onnxruntime's int4 in blocks of 32, with activations quantised to int8: its fastest setting."""
    import onnx
    import onnxruntime

    weights = {"w": _RNG.integers(0, 256, (n, k // 32, 16), np.uint8), "s": _RNG.random(n * k // 32, np.float32)}
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 17, "com.microsoft": 1]>
        g (float[m, {k}] a) => (float[m, {n}] y) {{
          y = com.microsoft.MatMulNBits<K={k}, N={n}, bits=4, block_size=32, accuracy_level=4>(a, w, s) }}""")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda m: functools.partial(session.run, None, {"a": _RNG.standard_normal((m, k), np.float32)})


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", ctypes.c_size_t), ("mem_buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(importlib.util.find_spec("llama_cpp").origin).parent / "lib" / "libggml-cpu.so"))


def _ggml(name: str, *arguments: object) -> int:
    """Every argument and result that is used here fits a pointer's register."""
    function = getattr(_library(), f"ggml_{name}")
    function.restype = ctypes.c_void_p
    return function(*(ctypes.c_void_p(value) if isinstance(value, int) else value for value in arguments))


def _repacking_buffer_type() -> int:
    registry = _ggml("backend_cpu_reg")
    address = _ggml("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
    extras = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)(address)
    types = extras(_ggml("backend_reg_dev_get", registry, 0))
    return next(type for type in types if not type or b"REPACK" in ctypes.string_at(_ggml("backend_buft_name", type)))


def llama_cpp(n: int, k: int) -> Peer:
    """llama.cpp's MXFP4 with its weight repacked, through ggml. It quantises the activations to int8."""
    float32, mxfp4 = 0, 39
    _ggml("log_set", _SILENCE, None)
    backend = _ggml("backend_cpu_init")
    _ggml("backend_cpu_set_n_threads", backend, 1)
    blocks = _RNG.integers(0, 256, (n * k // 32, 17), np.uint8)
    blocks[:, 0] = 124
    context = _ggml("init", _InitParams(1 << 16, None, True))
    weight = _ggml("new_tensor_2d", context, mxfp4, k, n)
    _ggml("backend_alloc_ctx_tensors_from_buft", context, _repacking_buffer_type())
    _ggml("backend_tensor_set", weight, blocks.ctypes.data, 0, blocks.nbytes)

    def for_rows(m: int) -> Callable[[], object]:
        context, values = _ggml("init", _InitParams(1 << 20, None, True)), _RNG.standard_normal((m, k), np.float32)
        x, graph = _ggml("new_tensor_2d", context, float32, k, m), _ggml("new_graph", context)
        _ggml("build_forward_expand", graph, _ggml("mul_mat", context, weight, x))
        _ggml("backend_alloc_ctx_tensors", context, backend)
        _ggml("backend_tensor_set", x, values.ctypes.data, 0, values.nbytes)
        return functools.partial(_ggml, "backend_graph_compute", backend, graph)

    return for_rows


def installed() -> dict[str, Callable[[int, int], Peer]]:
    peers = {"llama.cpp MXFP4": (llama_cpp, "llama_cpp"), "onnxruntime MatMulNBits": (matmul_nbits, "onnxruntime")}
    return {name: make for name, (make, module) in peers.items() if importlib.util.find_spec(module)}
