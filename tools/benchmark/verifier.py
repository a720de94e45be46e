"""The verifier, on programs of 100 to 10,000 calls."""

import functools

from scaledmm import verifiers
from scaledmm.importer.dialect import mlir_text

COUNTS = (100, 1_000, 10_000)
INTS, SCALES = "!torch.list<int>", "!torch.list<vtensor>"


def program_text(count):
    """MXFP4 calls in one function. Each has lists of its own, as after an import, and an M of its own."""
    arguments, lines = [], []
    b, scale_b = "!torch.vtensor<[128,64],f4E2M1FN>", "!torch.vtensor<[64,8],f8E8M0FNU>"
    for i in range(1, count + 1):
        a, scale_a = f"!torch.vtensor<[{i},128],f4E2M1FN>", f"!torch.vtensor<[{i},8],f8E8M0FNU>"
        arguments.append(f"%a{i}: {a}, %scale{i}: {scale_a}")
        for side, scale, type in ("a", f"%scale{i}", scale_a), ("b", "%scale", scale_b):
            lines += [
                f"%scales_{side}{i} = torch.prim.ListConstruct {scale} : ({type}) -> {SCALES}",
                f"%recipe_{side}{i} = torch.prim.ListConstruct %mx : (!torch.int) -> {INTS}",
                f"%swizzle_{side}{i} = torch.prim.ListConstruct %plain : (!torch.int) -> {INTS}",
            ]
        sides = ", ".join(f"%{part}_{side}{i}" for side in "ab" for part in ("scales", "recipe", "swizzle"))
        lines += [
            f"%dims{i} = torch.prim.ListConstruct : () -> {INTS}",
            f"%y{i} = torch.aten._scaled_mm_v2 %a{i}, %b, {sides}, %none, %bf16, %dims{i}, %false : {a}, {b}, "
            f"{SCALES}, {INTS}, {INTS}, {SCALES}, {INTS}, {INTS}, !torch.none, !torch.int, {INTS}, !torch.bool "
            f"-> !torch.vtensor<[{i},64],bf16>",
        ]
    constants = {"mx": "int 3", "plain": "int 0", "bf16": "int 15", "none": "none", "false": "bool false"}
    header = f"func.func @main(%b: {b}, %scale: {scale_b}, {', '.join(arguments)}) {{"
    return "\n".join([header, *(f"%{n} = torch.constant.{c}" for n, c in constants.items()), *lines, "return", "}"])


def verify(program, count):
    with program.editing():
        assert [call.verdict for call in verifiers.verify(program)] == ["valid"] * count


def verifier(bench):
    """The verifier's time, after parsing."""
    yield ["Calls", "Seconds", "Milliseconds a call"]
    for count in COUNTS:
        program = mlir_text.parse(program_text(count), "benchmark.mlir")
        ms = bench.race({count: functools.partial(verify, program, count)})[count]
        yield [f"{count:,}", ms / 1e3, ms / count]
