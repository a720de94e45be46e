"""One record for each op that has kernels. Every stage and every command asks here, and names no op itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from scaledmm.core.lazy import LazyFunction
from scaledmm.ops import grouped_matmul, matmul
from scaledmm.ops.attention import Attention
from scaledmm.ops.batched_matmul import BatchedMatmul
from scaledmm.ops.cached_attention import CachedAttention
from scaledmm.ops.convolution import Convolution
from scaledmm.ops.description import Description
from scaledmm.ops.normalisation import Normalisation
from scaledmm.ops.recurrences import CausalConvolution, DeltaRule


@dataclass(frozen=True, eq=False)
class Op:
    name: str  # stored in manifests
    description: type[Description]
    torch_ops: tuple[str, ...]  # those that always yield it, without their overloads
    kernels: Mapping[str, LazyFunction]  # by back end: (description, target) -> Kernel | NoKernel
    portable: LazyFunction | None  # (description) -> the Kernel that serves every target; None: the table of ops does
    bind: LazyFunction  # (Binding) -> the result of a call of its kernel
    verifier: LazyFunction | None = None  # (program) -> a Finding for each call, if PyTorch has rules for them
    reference: LazyFunction | None = None  # (node, constant nodes) -> how `verify` checks the node, if it is this op
    recogniser: LazyFunction | None = None  # (TorchCall) -> its description, if an ordinary ATen call is this op

    @property
    def ir_name(self) -> str:
        return f"scaledmm.{self.name}"


_GPUS = ("cuda", "rocm")
MATMUL = Op(
    "matmul",
    matmul.Matmul,
    (matmul.V1, matmul.V2),
    {
        "cpu": LazyFunction("kernels.cpu.matmul:select"),
        **dict.fromkeys(_GPUS, LazyFunction("kernels.gpu.matmul:select")),
    },
    portable=LazyFunction("kernels.portable.matmul:portable_kernel"),
    bind=LazyFunction("lowering.binding.matmul:bind"),
    verifier=LazyFunction("verifiers.matmuls:examine"),
    reference=LazyFunction("comparison.matmuls:reference_of"),
)
GROUPED_MATMUL = Op(
    "grouped_matmul",
    grouped_matmul.GroupedMatmul,
    (grouped_matmul.V1, grouped_matmul.V2, grouped_matmul.UNSCALED, grouped_matmul.EXPERTS),
    {
        "cpu": LazyFunction("kernels.cpu.grouped_matmul:select"),
        **dict.fromkeys(_GPUS, LazyFunction("kernels.gpu.grouped_matmul:select")),
    },
    portable=LazyFunction("kernels.portable.grouped_matmul:portable_kernel"),
    bind=LazyFunction("lowering.binding.grouped_matmul:bind"),
    verifier=LazyFunction("verifiers.grouped_matmuls:examine"),
    reference=LazyFunction("comparison.grouped_matmuls:reference_of"),
)
CACHED_ATTENTION = Op(
    "cached_attention",
    CachedAttention,
    ("scaledmm.attend",),
    {
        "cpu": LazyFunction("kernels.cpu.cached_attention:kernel_for"),
        **dict.fromkeys(_GPUS, LazyFunction("kernels.gpu.attention.cached:select_kernel")),
    },
    portable=LazyFunction("kernels.portable.cached_attention:portable_kernel"),
    bind=LazyFunction("lowering.binding.cached:bind"),
    reference=LazyFunction("comparison.cached:attention_reference"),
)
CAUSAL_CONVOLUTION = Op(
    "causal_convolution",
    CausalConvolution,
    ("scaledmm.causal_convolution",),
    {"cpu": LazyFunction("kernels.cpu.recurrences:convolution_kernel")},
    portable=LazyFunction("kernels.portable.recurrences:convolution_kernel"),
    bind=LazyFunction("lowering.binding.cached:bind"),
    reference=LazyFunction("comparison.cached:convolution_reference"),
)
DELTA_RULE = Op(
    "delta_rule",
    DeltaRule,
    ("scaledmm.delta_rule",),
    {"cpu": LazyFunction("kernels.cpu.recurrences:delta_rule_kernel")},
    portable=LazyFunction("kernels.portable.recurrences:delta_rule_kernel"),
    bind=LazyFunction("lowering.binding.cached:bind"),
    reference=LazyFunction("comparison.cached:delta_rule_reference"),
)
CACHED = (CACHED_ATTENTION, CAUSAL_CONVOLUTION, DELTA_RULE)
ATTENTION = Op(
    "attention",
    Attention,
    (),
    {
        "cpu": LazyFunction("kernels.cpu.attention:select"),
        **dict.fromkeys(_GPUS, LazyFunction("kernels.gpu.attention:select")),
    },
    portable=None,
    bind=LazyFunction("lowering.binding.layers:bind_attention"),
    reference=LazyFunction("comparison.layers:of_attention"),
    recogniser=LazyFunction("lowering.describing.layers:attention"),
)
CONVOLUTION = Op(
    "convolution",
    Convolution,
    (),
    {"cpu": LazyFunction("kernels.cpu.convolution:select")},
    portable=None,
    bind=LazyFunction("lowering.binding.layers:bind_convolution"),
    reference=LazyFunction("comparison.layers:of_convolution"),
    recogniser=LazyFunction("lowering.describing.layers:convolution"),
)
BATCHED_MATMUL = Op(
    "batched_matmul",
    BatchedMatmul,
    (),
    {"cpu": LazyFunction("kernels.cpu.batched_matmul:select")},
    portable=None,
    bind=LazyFunction("lowering.binding.layers:bind_batched_matmul"),
    recogniser=LazyFunction("lowering.describing.layers:batched_matmul"),
)
NORMALISATION = Op(
    "normalisation",
    Normalisation,
    (),
    {"cpu": LazyFunction("kernels.cpu.normalisation:kernel_for")},
    portable=None,
    bind=LazyFunction("lowering.binding.layers:bind"),
    recogniser=LazyFunction("lowering.describing.layers:normalisation"),
)
OPS = (MATMUL, GROUPED_MATMUL, *CACHED, ATTENTION, CONVOLUTION, BATCHED_MATMUL, NORMALISATION)

BY_IR_NAME = {op.ir_name: op for op in OPS}
_BY_DESCRIPTION = {op.description: op for op in OPS}
BY_TORCH_OP = {name: op for op in OPS for name in op.torch_ops}


def of_description(description: Description) -> Op:
    return _BY_DESCRIPTION[type(description)]


def of_target(target: object) -> Op | None:
    """The op that the target of an FX node always yields, if there is one."""
    return BY_TORCH_OP.get(str(getattr(target, "overloadpacket", "")))
