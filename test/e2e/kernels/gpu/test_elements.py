"""Every element type that TOSA has, through each generator of GPU kernels."""

import numpy as np
import pytest
from support.gpu import simulation
from support.gpu.builds import build
from support.tosa_tools import NUMPY

ONLY_IN_TOSA = ("f6E2M3FN", "f6E3M2FN", "!tosa.mxint8")
N, K = 32, 128


def operand(element, rows, random):
    """Its elements and scales as bytes, and their exact values. Every code occurs."""
    codes = random.permutation(rows * K).reshape(1, rows, K) % (64 if element.startswith("f6") else 256)
    codes, scales = codes.astype(np.uint8), random.integers(123, 131, (1, rows, K // 32), np.uint8)
    values = codes.view(NUMPY[element]).astype(np.float64) * (2.0 ** (scales - 127.0)).repeat(32, -1)
    return ([codes.view(np.int8), scales], values / 64) if "int8" in element else ([codes, scales], values)


def matmuls(cases):
    parameters, lines, results = [], [], [f"tensor<1x{m}x{N}xf32>" for _, m in cases]
    for i, (element, m) in enumerate(cases):
        types = [f"tensor<1x{rows}x{rest}>" for rows in (m, N) for rest in (f"{K}x{element}", f"{K // 32}xf8E8M0FNU")]
        names = [f"%{name}{i}" for name in "asbt"]
        parameters += map("{}: {}".format, names, types)
        lines.append(
            f'%y{i} = "tosa.matmul_t_block_scaled"({", ".join(names)}) {{block_size = #tosa.block_size<BLOCK_SIZE_32>}}'
            f" : ({', '.join(types)}) -> {results[i]}"
        )
    lines.append(f"return {', '.join(f'%y{i}' for i in range(len(cases)))} : {', '.join(results)}")
    return "\n".join([f"func.func @main({', '.join(parameters)}) -> ({', '.join(results)}) {{", *lines, "}"])


@pytest.mark.parametrize("target", ["cuda:sm_80", "cuda:sm_90", "cuda:sm_100", "rocm:gfx950", "rocm:gfx1201"])
@pytest.mark.always("sm_80")
def test_fp6_and_mxint8_with_few_rows_and_many(target, tmp_path):
    cases, random = [(element, m) for element in ONLY_IN_TOSA for m in (3, 65)], np.random.default_rng(0)
    (tmp_path / "m.mlir").write_text(matmuls(cases))
    made = build(tmp_path, tmp_path / "m.mlir", target)
    assert all("bf16" in label for label in made.labels())
    pairs = [(operand(element, m, random), operand(element, N, random)) for element, m in cases]
    inputs = [array for pair in pairs for arrays, _ in pair for array in arrays]
    results = simulation.Machine(target).python("result = scaledmm.load(value[0])(*value[1])", (made.folder, inputs))
    for case, got, ((_, a), (_, b)) in zip(cases, results, pairs, strict=True):
        assert (abs(got - a @ b.mT) <= 2.0**-18 * (abs(a) @ abs(b).mT)).all(), case
