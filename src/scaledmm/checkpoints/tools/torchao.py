"""torchao, as transformers saves it in safetensors. Each object in its config is a `_type` with its `_data`."""

from __future__ import annotations

from scaledmm.checkpoints.tools.patterns import is_head, listing
from scaledmm.checkpoints.tools.quantisation import Quantisation
from scaledmm.checkpoints.tools.schemes import Scheme
from scaledmm.core.fields import Fields
from scaledmm.formats.formats import FP8_ROW

_ROWS = Scheme(FP8_ROW, "torchao.fp8_row", elements="_weight_qdata", scales="_weight_scale")
_SCHEMES = {"Float8DynamicActivationFloat8WeightConfig": _ROWS, "Float8WeightOnlyConfig": _ROWS.weight_only}


def read(config: Fields) -> Quantisation:
    config.refuse({"include_input_output_embeddings": "quantised embeddings"})
    scheme = _scheme(config.child("quant_type").child("default"))
    key = "modules_to_not_convert"
    is_listed = listing(config, key)

    def scheme_of(name: str) -> Scheme | None:
        """transformers leaves the head as it is, unless it is given a list of its own."""
        skipped = is_head(name) if config.values.get(key) is None else is_listed(name)
        return None if skipped else scheme

    return Quantisation(scheme_of)


def _scheme(config: Fields) -> Scheme:
    if (scheme := _SCHEMES.get(config.get("_type", str))) is None:
        raise config.unsupported("_type", "this torchao config from a checkpoint", f"it reads {', '.join(_SCHEMES)}")
    settings = config.child("_data")
    settings.refuse(dict.fromkeys(("activation_value_lb", "activation_value_ub"), "torchao's bounds on activations"))
    for key in ("weight_dtype", "activation_dtype"):
        settings.child(key, optional=True).choice("_data", ("float8_e4m3fn",), "FP8 in another type than e4m3")
    settings.child("packing_format", optional=True).choice("_data", ("plain",), "sparse storage")
    # torchao's default is a scale a row for weights alone, and a scale a tensor with activations.
    granularities = settings.items("granularity", dict, default=[{"_type": "PerTensor" if scheme.rule else "PerRow"}])
    if not granularities or any(found.get("_type") != "PerRow" for found in granularities):
        raise settings.unsupported("granularity", "torchao's FP8 from a checkpoint in another granularity than PerRow")
    return scheme
