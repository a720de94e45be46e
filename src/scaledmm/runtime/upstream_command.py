"""The command that runs a compiled folder with IREE's own tool."""

from __future__ import annotations

import shlex

from scaledmm.formats.dtypes import BOOL, DType
from scaledmm.runtime import opening
from scaledmm.runtime.artifact import staging
from scaledmm.runtime.artifact.folder import PARAMETER_SCOPE, Folder
from scaledmm.runtime.artifact.manifest import MODULE, WEIGHTS


def command(folder: Folder, function: str) -> str:
    """Runs as it stands, on zeros of the example's shapes. `=@x.bin` in place of `=0` reads an input's bytes."""
    signature = folder.manifest.functions[function].signature
    inputs = zip(signature.inputs, signature.example_shapes(), strict=True)
    return shlex.join(
        [
            "iree-run-module",
            f"--device={opening.driver_name(folder.manifest.target)}",
            f"--module={staging.current(folder.path, MODULE)}",
            f"--parameters={PARAMETER_SCOPE}={staging.current(folder.path, WEIGHTS)}",
            f"--function={function}",
            *(_zeros(spec.dtype, shape) for spec, shape in inputs),
        ]
    )


def _zeros(dtype: DType, shape: tuple[int, ...]) -> str:
    zero = "00" if dtype is BOOL else "0"  # the tool reads booleans as hexadecimal bytes
    return f"--input={'x'.join([*map(str, shape), dtype.storage])}={zero}"
