"""The closed table of TOSA's ops. Tests hold each to Arm's reference model."""

from __future__ import annotations

from collections.abc import Iterator

from scaledmm.ir import tosa
from scaledmm.ir.bindings import mlir
from scaledmm.ir.types import Type

# The ops, by the attributes that they may have.
_OPS = {
    "": """abs add bitwise_and bitwise_not bitwise_or bitwise_xor ceil clz concat_shape cond_if cos equal erf exp floor
        gather greater greater_equal identity intdiv log logical_and logical_left_shift logical_not logical_or
        logical_right_shift logical_xor matmul matmul_t mul negate pad pow reciprocal reshape rsqrt scatter select
        row_gather sigmoid sin slice sub table tanh tile while_loop yield
        add_shape sub_shape mul_shape div_floor_shape div_ceil_shape mod_shape max_shape min_shape""",
    "acc_type": "avg_pool2d_adaptive",
    "acc_type kernel stride pad": "avg_pool2d",
    "axis": "concat dim reduce_all reduce_any reduce_product reduce_sum reverse",
    "axis nan_mode": "argmax reduce_max reduce_min",
    "block_size": """cast_from_block_scaled cast_to_block_scaled conv2d_block_scaled matmul_t_block_scaled
        reshape_block_scaled row_gather_block_scaled""",
    "input_unsigned": "cast",
    "kernel stride pad nan_mode": "max_pool2d",
    "min_val max_val nan_mode": "clamp",
    "mode": "resize",
    "nan_mode": "maximum minimum max_pool2d_adaptive",
    "pad stride dilation acc_type local_bound": "conv2d conv3d depthwise_conv2d",
    "name": "variable_read variable_write",
    "perms": "transpose",
    "round": "arithmetic_right_shift",
    "scale32 rounding_mode per_channel input_unsigned output_unsigned": "rescale",
    "sym_name type var_shape initial_value": "variable",
    "values": "const const_shape",
}
ATTRIBUTES = {f"tosa.{name}": frozenset(known.split()) for known, names in _OPS.items() for name in names.split()}


def faults(operation: mlir.Operation) -> Iterator[str]:
    """Why a TOSA op of a file is refused."""
    name = operation.name
    if name not in ATTRIBUTES:
        yield f"{name} is not an op that scaledmm compiles; write it with other ops"
        return
    for key in operation.attributes:
        # By MLIR's rules, an attribute with another dialect's prefix does not change what an op means.
        if key not in ATTRIBUTES[name] and ("." not in key or key.startswith("tosa.")):
            yield f"{name} has the attribute {key}, which scaledmm does not know; remove it if it changes no result"
        elif key == "input_unsigned" and not isinstance(operation.attributes[key], mlir.BoolAttr):
            yield f"the {key} of {name} must be true or false"
    for type in (Type.of(value.type) for value in (*operation.operands, *operation.results)):
        if type.container and not (tosa.dtype_of(type) or tosa.block_element(type) or type.scalar in ("i4", "i48")):
            yield f"{name} cannot take or give {type.element} elements; use TOSA's own integers and floats"
