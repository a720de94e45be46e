"""`fbgemm_fp8`, in which Meta publishes Llama 3.1 405B: a scale a channel, and a bounded one a token."""

from __future__ import annotations

from scaledmm.checkpoints.tools.patterns import is_head, listing
from scaledmm.checkpoints.tools.quantisation import Quantisation
from scaledmm.checkpoints.tools.schemes import Scheme
from scaledmm.core.fields import Fields
from scaledmm.formats.formats import FP8_ROW

_DEFAULT_BOUND = 1200.0  # transformers'
_LEAST_BOUND, _LARGEST_BOUND = 1e-12, 3e38


def read(config: Fields) -> Quantisation:
    bound = config.get("activation_scale_ub", float, default=_DEFAULT_BOUND)
    if not _LEAST_BOUND <= bound <= _LARGEST_BOUND:
        raise config.invalid("activation_scale_ub", f"is {bound}, but must be from {_LEAST_BOUND} to {_LARGEST_BOUND}")
    scheme = Scheme(FP8_ROW, "fbgemm.fp8_row", calibration=float(bound))
    is_listed = listing(config, "modules_to_not_convert")
    return Quantisation(lambda name: None if is_head(name) or is_listed(name) else scheme)
