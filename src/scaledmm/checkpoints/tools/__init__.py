"""The tools that write quantised checkpoints. Each reads its config into the scheme of every linear."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from scaledmm.checkpoints.tools import compressed_tensors, fbgemm, fp8, gpt_oss, modelopt, quark, torchao
from scaledmm.checkpoints.tools.quantisation import Quantisation
from scaledmm.core.fields import Fields

DIALECTS: dict[str, Callable[[Fields], Quantisation]] = {
    "compressed-tensors": compressed_tensors.read,
    "fbgemm_fp8": fbgemm.read,
    "fp8": fp8.read,
    "modelopt": modelopt.read,
    "mxfp4": gpt_oss.read,
    "quark": quark.read,
    "torchao": torchao.read,
}
_OTHER_METHODS = {"gptq": "GPTQ", "awq": "AWQ"}


def read_quantisation(folder: Path, config: Fields) -> Quantisation | None:
    """None for an ordinary checkpoint. It reads no weight file."""
    inside = _section(config)
    method = inside.get("quant_method", str, default="modelopt" if "quant_algo" in inside.values else "").lower()
    if (beside := folder / "hf_quant_config.json").exists() and method in ("", "modelopt"):
        return modelopt.read_both(Fields.read(beside).child("quantization"), inside)
    if not inside.values:
        return None
    if not method:
        raise inside.invalid("quant_method", "is missing")
    if method not in DIALECTS:
        what = _OTHER_METHODS.get(method, method)
        raise inside.unsupported("quant_method", f"{what} checkpoints", f"it reads {', '.join(DIALECTS)}")
    # DeepSeek-V4 names its experts' format beside the section.
    beside_it = {"expert_dtype": config.values.get("expert_dtype")} if method == "fp8" else {}
    return DIALECTS[method](Fields(beside_it | inside.values, inside.place))


def _section(config: Fields) -> Fields:
    sections = (
        parent.child(key, optional=True)
        for key in ("quantization_config", "compression_config")
        for parent in (config, config.child("text_config", optional=True))
    )
    return next((section for section in sections if section.values), Fields({}, config.place))
