"""One record for each op that has kernels. Each layer that serves these ops has one table, keyed by these records."""

from __future__ import annotations

from dataclasses import dataclass

from scaledmm.ops import grouped_matmul, matmul
from scaledmm.ops.attention import Attention
from scaledmm.ops.batched_matmul import BatchedMatmul
from scaledmm.ops.cached import ATTENDING
from scaledmm.ops.cached_attention import CachedAttention
from scaledmm.ops.convolution import Convolution, MaxPooling, QuantisedConvolution
from scaledmm.ops.description import Description
from scaledmm.ops.normalisation import Normalisation
from scaledmm.ops.recurrences import CausalConvolution, DeltaRule
from scaledmm.ops.sparse import IndexScores, Recall


@dataclass(frozen=True, eq=False)
class Op:
    name: str  # stored in manifests
    description: type[Description]
    torch_ops: tuple[str, ...] = ()  # those that always yield it, without their overloads

    @property
    def ir_name(self) -> str:
        return f"scaledmm.{self.name}"


MATMUL = Op("matmul", matmul.Matmul, (matmul.V1, matmul.V2))
GROUPED_MATMUL = Op(
    "grouped_matmul",
    grouped_matmul.GroupedMatmul,
    (grouped_matmul.V1, grouped_matmul.V2, grouped_matmul.UNSCALED, grouped_matmul.EXPERTS),
)
CACHED_ATTENTION = Op("cached_attention", CachedAttention, ATTENDING)
CAUSAL_CONVOLUTION = Op("causal_convolution", CausalConvolution, ("scaledmm.causal_convolution",))
DELTA_RULE = Op("delta_rule", DeltaRule, ("scaledmm.delta_rule",))
RECALL = Op("recall", Recall, ("scaledmm.recall",))
INDEX_SCORES = Op("index_scores", IndexScores, ("scaledmm.index_scores",))
CACHED = (CACHED_ATTENTION, CAUSAL_CONVOLUTION, DELTA_RULE, RECALL, INDEX_SCORES)
ATTENTION = Op("attention", Attention)
CONVOLUTION = Op("convolution", Convolution)
QUANTISED_CONVOLUTION = Op("quantised_convolution", QuantisedConvolution)
MAX_POOLING = Op("max_pooling", MaxPooling)
WINDOWED = (CONVOLUTION, QUANTISED_CONVOLUTION, MAX_POOLING)
BATCHED_MATMUL = Op("batched_matmul", BatchedMatmul)
NORMALISATION = Op("normalisation", Normalisation)
OPS = (MATMUL, GROUPED_MATMUL, *CACHED, ATTENTION, *WINDOWED, BATCHED_MATMUL, NORMALISATION)

BY_IR_NAME = {op.ir_name: op for op in OPS}
_BY_DESCRIPTION = {op.description: op for op in OPS}
BY_TORCH_OP = {name: op for op in OPS for name in op.torch_ops}


def of_description(description: Description) -> Op:
    return _BY_DESCRIPTION[type(description)]


def of_target(target: object) -> Op | None:
    """The op that the target of an FX node always yields, if there is one."""
    return BY_TORCH_OP.get(str(getattr(target, "overloadpacket", "")))
