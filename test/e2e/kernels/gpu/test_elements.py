"""Element types that no GPU file has heard of, through both GPU matmuls."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from support.calls import Matmuls, draw
from support.gpu import simulation
from support.gpu.builds import build

from scaledmm import targets
from scaledmm.formats.dtypes import BF16, E2M1, E2M3, E4M3, E8M0, I16, MXINT8, Encoding, Specials
from scaledmm.formats.operands import Operand, Scale
from scaledmm.kernels.gpu import matmul as gpu_matmul
from scaledmm.kernels.gpu.matmul.plan import make_plans
from scaledmm.ops.matmul import Matmul

N, K = 32, 128


# New records that take the place of known ones, with the value of each code.
E3M0 = replace(E2M1, name="e3m0", encoding=Encoding(3, 0, 3, Specials.NONE))
E3M4 = replace(E4M3, name="e3m4", encoding=Encoding(3, 4, 3, Specials.IEEE))
NEW = {E2M1: E3M0, E4M3: E3M4}
NEW_VALUES = {
    "mxfp4": np.outer([1, -1], [0, 0.25, 0.5, 1, 2, 4, 8, 16]).ravel(),
    "mxfp8": np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e3m4).astype(np.float64),
}


def with_new_codes(recipe, elements, scales, random):
    """Fills `elements` with finite codes, but for an infinity and a NaN in FP8, and returns their scaled values."""
    codes, table = elements.view(torch.uint8).numpy(), NEW_VALUES[recipe]
    if recipe == "mxfp4":
        codes[...] = random.integers(0, 256, codes.shape)
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), K)
    else:
        codes[...] = random.choice(np.flatnonzero(np.isfinite(table)), codes.shape)
        if len(codes) == N:
            codes[:2, 5] = 0xF0, 0x71
    return table[codes] * scales.double().numpy().reshape(len(codes), -1).repeat(32, -1)


@pytest.mark.parametrize("target", ["cuda:sm_80", "rocm:gfx950"])
@pytest.mark.always("sm_80")
@np.errstate(invalid="ignore")
def test_a_new_record_is_decoded_from_its_fields(target, tmp_path, monkeypatch):
    def plans_for_new_records(matmul, gpu):
        a, b = (replace(side, element=NEW[side.element]) for side in (matmul.a, matmul.b))
        return make_plans(replace(matmul, a=a, b=b), gpu)

    monkeypatch.setattr(gpu_matmul, "make_plans", plans_for_new_records)
    cases, random = [(recipe, m) for recipe in NEW_VALUES for m in (3, 65)], np.random.default_rng(0)
    calls = [draw(recipe, m, N, K, swizzle=0, result=torch.float32) for recipe, m in cases]
    values = [
        [with_new_codes(recipe, *side, random) for side in ((x.a, *x.scale_a), (x.b, *x.scale_b))]
        for (recipe, _), x in zip(cases, calls, strict=True)
    ]
    module = Matmuls(calls, "")
    made = build(tmp_path, module.export(), target)
    assert all("bf16" in label for label in made.labels())
    results = simulation.run(made.folder, [module.inputs()], target).results[0]
    for case, got, (a, b) in zip(cases, results, values, strict=True):
        finite = np.isfinite(exact := (a[:, None] * b).sum(-1))
        np.testing.assert_array_equal(got[~finite], exact[~finite], str(case))
        assert (abs(got - exact) <= 2.0**-18 * (abs(a) @ abs(b).T))[finite].all(), case


@pytest.mark.parametrize(
    ("element", "scale", "reason"),
    [
        (replace(E2M3, bits=7), E8M0, "is packed"),
        (replace(MXINT8, bits=4), E8M0, "is packed"),
        (replace(E2M1, encoding=Encoding(2, 1, 1, Specials.ALL_ONES)), E8M0, "is packed"),
        (replace(E4M3, encoding=Encoding(6, 1, 31, Specials.NONE)), E8M0, "do not both hold"),
        (replace(MXINT8, step=0.1), E8M0, "do not both hold"),
        (E2M1, replace(E4M3, encoding=Encoding(5, 3, 15, Specials.ALL_ONES)), "with a sign"),
        (E8M0, E8M0, "with a sign"),
        (I16, E8M0, "neither a signed byte"),
    ],
)
def test_a_record_with_no_decoder_is_refused(element, scale, reason):
    matmul = Matmul(Operand(BF16), Operand(element, Scale(scale, 1, 32)), None, N, K, BF16)
    refusal = gpu_matmul.select(matmul, targets.resolve("h100")).reason
    assert refusal.startswith("no decoder takes") and reason in refusal
