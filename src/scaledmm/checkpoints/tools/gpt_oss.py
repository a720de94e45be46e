"""`mxfp4`, as OpenAI publishes gpt-oss. Only the experts' weights are quantised."""

from __future__ import annotations

from scaledmm.checkpoints.tools.patterns import listing
from scaledmm.checkpoints.tools.quantisation import Quantisation
from scaledmm.checkpoints.tools.schemes import Scheme
from scaledmm.core.fields import Fields
from scaledmm.formats.formats import MXFP4

# A layer's experts are stacked, in tensors such as `experts.down_proj_blocks` and `experts.down_proj_scales`.
SCHEME = Scheme(MXFP4, None, elements="blocks", scales="scales")


def read(config: Fields) -> Quantisation:
    is_listed = listing(config, "modules_to_not_convert")

    def scheme_of(name: str) -> Scheme | None:
        return SCHEME if name.endswith(".experts") and not is_listed(name) else None

    return Quantisation(scheme_of)
