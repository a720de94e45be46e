"""The tools that write quantised checkpoints. Each reads its config into the scheme of every linear."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from scaledmm.checkpoints.dialects import compressed_tensors, fine_grained, gpt_oss, modelopt
from scaledmm.checkpoints.dialects.quantisation import Quantisation
from scaledmm.core.fields import Fields

DIALECTS: dict[str, Callable[[Fields], Quantisation]] = {
    "compressed-tensors": compressed_tensors.read,
    "modelopt": modelopt.read,
    "fp8": fine_grained.read,
    "mxfp4": gpt_oss.read,
}
_OTHER_METHODS = {"gptq": "GPTQ", "awq": "AWQ"}


def read_quantisation(folder: Path, config: Fields) -> Quantisation | None:
    """None for an ordinary checkpoint."""
    inside = config.child(
        "quantization_config" if "quantization_config" in config.values else "compression_config", True
    )
    method = inside.get("quant_method", str, default=None)
    if (beside := folder / "hf_quant_config.json").exists() and method in (None, "modelopt"):
        modelopt.refuse_extras(inside)
        own = modelopt.read(Fields.read(beside).child("quantization"))
        return Quantisation(own.scheme_of, own.cache or modelopt.cache(inside))
    if not inside.values:
        return None
    method = method or ("modelopt" if "quant_algo" in inside.values else inside.get("quant_method", str))
    if method not in DIALECTS:
        what = _OTHER_METHODS.get(method.lower(), method)
        raise inside.unsupported("quant_method", f"{what} checkpoints", f"it reads {', '.join(DIALECTS)}")
    return DIALECTS[method](inside)
