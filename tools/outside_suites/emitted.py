"""What ExecuTorch's Arm back end emits for MX layers, as `../executorch_cases.py` writes it.

A result must equal that of Arm's reference model. Eager ExecuTorch rounds each scale of the activations up, where that
model sometimes need not, so the distance from eager is printed beside the model's own.
"""

import ml_dtypes
import numpy as np
from arm import function_in
from outcomes import RIGHT, WRONG, Outcome, bytes_of, judged
from safetensors.numpy import load_file

from scaledmm.exporter import reference_model

EAGER = "eager.safetensors"


def run(cases):
    files = {name: file for file, name in cases}
    functions = {name: function_in(file.with_name("model.tosa")) for name, file in files.items()}
    return judged(functions, lambda name, model: _compared(name, load_file(files[name]), functions[name], model))


def _distance(found, wanted):
    found, wanted = (np.asarray(each, np.float64).ravel() for each in (found, wanted))
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def _compared(name, tensors, function, model):
    x, eager = tensors["input_0"], tensors["output_0"]
    ours = bytes_of(model(x)).view(eager.dtype)
    arms = reference_model.run(function, [x], 1)[0].view(eager.dtype)
    apart = _distance(ours, arms)
    print(f"  {name}: {apart:.1e} from Arm's model, {_distance(ours, eager):.1e} from eager", end="; ")
    print(f"that model is {_distance(arms, eager):.1e} from eager")
    return Outcome(
        RIGHT if apart <= max(1e-6, float(ml_dtypes.finfo(eager.dtype).eps)) else WRONG, "not as in Arm's model"
    )
