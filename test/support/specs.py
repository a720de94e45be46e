"""Calls given by dtypes and shapes alone, as in fixtures/calls.json, and the Torch dialect text of one.

A size of None is dynamic, and a shape of None is unranked. A spec without recipes is a call of the older op.
"""

import json
from pathlib import Path

from scaledmm import targets, verifiers
from scaledmm.core.options import Options
from scaledmm.importer.dialect import legacy, mlir_text

RECORDED = json.loads((Path(__file__).parents[1] / "fixtures" / "calls.json").read_text())

# Each dtype's element type in the Torch dialect, and its ScalarType.
_DTYPES = {
    "uint8": ("ui8", 0),
    "int32": ("si32", 3),
    "float16": ("f16", 5),
    "float32": ("f32", 6),
    "float64": ("f64", 7),
    "bfloat16": ("bf16", 15),
    "float8_e5m2": ("f8E5M2", 23),
    "float8_e4m3fn": ("f8E4M3FN", 24),
    "float8_e5m2fnuz": ("f8E5M2FNUZ", 25),
    "float8_e4m3fnuz": ("f8E4M3FNUZ", 26),
    "float8_e8m0fnu": ("f8E8M0FNU", 44),
    "float4_e2m1fn_x2": ("f4E2M1FN", 45),
    None: ("unk", None),
}


def tensor(dtype, *shape):
    return {"dtype": dtype, "shape": list(shape)}


def recorded(name, **changes):
    return next(spec for spec in RECORDED if spec["name"] == name) | changes


def _type(tensor):
    shape = tensor["shape"]
    sizes = "*" if shape is None else f"[{','.join('?' if size is None else str(size) for size in shape)}]"
    return f"!torch.vtensor<{sizes},{_DTYPES[tensor['dtype']][0]}>"


def _result(spec):
    a, b = spec["a"]["shape"] or [None], spec["b"]["shape"] or [None]
    return spec.get("result") or tensor(spec["out_dtype"] or spec["a"]["dtype"], a[0], b[-1])


def function(spec, name="main"):
    """A function that makes the call. Its arguments are the call's tensors, in the op's order."""
    arguments, body = [], {}

    def define(name, text, type):
        body[name] = f"  %{name} = {text}"
        return f"%{name}", type

    def operand(key, value):
        if value is None:
            return define("none", "torch.constant.none", "!torch.none")
        if isinstance(value, bool):
            return define(str(value).lower(), f"torch.constant.bool {str(value).lower()}", "!torch.bool")
        if isinstance(value, (int, str)):
            number = _DTYPES[value][1] if isinstance(value, str) else value
            return define(f"int{number}", f"torch.constant.int {number}", "!torch.int")
        if isinstance(value, dict):
            arguments.append(f"%{key}: {_type(value)}")
            return f"%{key}", _type(value)
        items = [operand(f"{key}{level}", item) for level, item in enumerate(value)]
        type = f"!torch.list<{'vtensor' if key.startswith('scale') else 'int'}>"
        names, types = (", ".join(item[part] for item in items) for part in (0, 1))
        key = key if key.startswith("scale") else "_".join(["ints", *map(str, value)])
        return define(key, f"torch.prim.ListConstruct {names} : ({types}) -> {type}".replace("  ", " "), type)

    if "recipe_a" in spec:
        op, keys = "_scaled_mm_v2", "a b scale_a recipe_a swizzle_a scale_b recipe_b swizzle_b bias out_dtype"
        keys += " contraction_dim"
    else:
        op, keys = "_scaled_mm", "a b scale_a scale_b bias scale_result out_dtype"
    operands = [operand(key, spec.get(key)) for key in keys.split()]
    operands.append(operand("fast_accum", spec.get("fast_accum", False)))
    names, types = (", ".join(item[part] for item in operands) for part in (0, 1))
    result = _type(_result(spec))
    attributes = f" {{scaledmm.example_shapes = {spec['examples']}}}" if "examples" in spec else ""
    return "\n".join(
        [
            f"func.func @{name}({', '.join(arguments)}) -> {result} {{",
            *body.values(),
            f"  %0 = torch.aten.{op} {names}{attributes} : {types} -> {result}",
            f"  return %0 : {result}",
            "}\n",
        ]
    )


def judged(specs, v1_scales="swizzled"):
    """The verifier's Call for each spec, whatever its verdict."""
    text = "".join(function(spec, f"call_{index}") for index, spec in enumerate(specs))
    program = mlir_text.parse(text, "specs.mlir")
    with program.editing():
        legacy.upgrade_legacy_calls(program, Options(targets.resolve("cpu"), v1_scales=v1_scales))
        return [finding.call for finding in verifiers.examine(program)]


def rules_of(call):
    """The rules and cases that a call's reason names, such as {"R9"}."""
    return {line.partition(":")[0] for line in call.reason.splitlines()}
