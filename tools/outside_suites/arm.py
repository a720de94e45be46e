"""The cases of Arm's conformance generator. Arm's verifier holds each result to the specification's bound."""

import json
import tempfile
from pathlib import Path

import numpy as np
from outcomes import RIGHT, WRONG, Outcome, bytes_of, judged
from tosa_tools.tosa_serializer import numpy_utils

import scaledmm
from scaledmm.core.weights import number_type
from scaledmm.formats import dtypes
from scaledmm.importer.tosa import arm_tools, flatbuffers


def function_in(file):
    """Without the module around it."""
    return "\n".join(flatbuffers.as_text(file).strip().splitlines()[1:-1])


def run(cases):
    files = {name: file for file, name in cases}
    functions = {name: function_in(file.with_name(_read(file)["tosa_file"])) for name, file in files.items()}
    return judged(functions, lambda name, model: _verified(files[name], model))


def _read(file):
    return json.loads(file.read_text())


def _with_scales(file):
    """A block-scaled tensor has a second file."""
    scales = file.with_stem(f"{file.stem}_scale")
    return [file, scales] if scales.exists() else [file]


def _loaded(file, spec):
    array = np.load(file)
    if spec.dtype.family == "FP6":
        array = numpy_utils.unpack_6bit_array(array)
    return array.view(number_type(spec.dtype) if spec.dtype == dtypes.BF16 else spec.dtype.numpy)


def _save(file, result, spec, tosa_type):
    """FP4 is packed as Arm packs it already."""
    compute = numpy_utils.TOSA_DTYPE_MAPPING[numpy_utils.ensure_valid_tosa_dtype(tosa_type)]["compute_dtype"]
    stored = {dtypes.E2M1: np.uint8, dtypes.MXINT8: getattr(compute, "dtype", None)}.get(spec.dtype, compute)
    numpy_utils.save_npy(str(file), bytes_of(result).view(stored).reshape(result.shape), tosa_type)


def _verified(file, model):
    description, signature = _read(file), model._signature
    inputs = [each for name in description["ifm_file"] for each in _with_scales(file.with_name(name))]
    results = model(*(_loaded(*pair) for pair in zip(inputs, signature.inputs, strict=True)))
    results = results if isinstance(results, (tuple, list)) else [results]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        arm_tools.call("tosa_reference_model", "--test_desc", file, "--precise_mode=1", "--output_dir", folder)
        exact = [each for name in description["ofm_file"] for each in _with_scales(folder / name)]
        ours = [each.with_stem(f"our-{each.stem}") for each in exact]
        tensors = description["meta"]["compliance"]["tensors"].values()
        for *saved, tensor in zip(ours, results, signature.outputs, tensors, strict=True):
            _save(*saved, tensor["data_type"])
        flags = {"imp": ours, "ref": exact, "bnd": sorted(folder.glob("bounds_*"))}
        listed = [f"--{kind}_result_file={','.join(map(str, files))}" for kind, files in flags.items() if files]
        try:
            arm_tools.call("tosa_verify", "--test_desc", file, "--ofm_name", description["ofm_name"][0], *listed)
        except scaledmm.CompilerError as error:
            return Outcome(WRONG, str(error))
    return Outcome(RIGHT)
