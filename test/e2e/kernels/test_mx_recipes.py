"""The recipes of MXINT8 and MXFP6: in eager, compiled, and as TOSA."""

import re

import pytest
import torch
from support.checkpoints import error
from support.cpu_kernels import kernels_of
from support.mx_layers import RECIPES, Each, Experts, linear, weight_of

import scaledmm
from scaledmm.cli.main import main
from scaledmm.formats.formats import MXFP6, MXINT8
from scaledmm.importer.custom_ops.experts import experts
from scaledmm.quantisation.conversions import CONVERSIONS

N, K = 40, 300  # both end in part of a block


@pytest.mark.parametrize("format", [MXINT8, MXFP6], ids=lambda format: format.element.name)
def test_what_the_bytes_mean_in_eager(format):
    elements, scales, values = weight_of(format, 2, N, K)
    x, ends = torch.randn(5, K), torch.tensor([2, 5], dtype=torch.int32)
    assert elements[0].nbytes * 8 == N * K * {MXINT8: 8, MXFP6: 6}[format]
    got = experts(x, elements, ends, scales, None, None, 1, 32, None, None, None, format.named_element)
    assert error(got, torch.cat([x[:2].double() @ values[0].T, x[2:].double() @ values[1].T])) < 1e-7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"element": "int4"}, "must be None or one of"),
        ({"element": "mxint8"}, "must be a tensor of int8"),
        ({"scales": None}, "and have scales"),
        ({"element": "float6_e2m3fn"}, "225 bytes, which are not 300"),
    ],
)
def test_a_weight_that_is_not_of_its_element(change, message):
    layer = linear("mxfp6", N, K)
    for name, value in change.items():
        setattr(layer, name, value)
    with pytest.raises(scaledmm.InvalidProgramError, match=message):
        layer(torch.ones(1, K))


@pytest.mark.parametrize("kernels", ["tuned", "portable"])
@pytest.mark.parametrize("recipes", [("mxint8", "mxfp6a8"), ("mxfp6", "mxint8a8")], ids="-".join)
@pytest.mark.always("mxint8-mxfp6a8-tuned")
def test_compiled_linears_and_experts(recipes, kernels):
    module = Each([linear(recipes[0], N, K), Experts(recipes[1], N, K)])
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    model = scaledmm.compile(module, (torch.randn(4, K),), dynamic_shapes=shapes, kernels=kernels, threads=1)
    for x in torch.randn(1, K), torch.randn(19, K):
        assert max(map(error, model(x), module(x))) < 1e-6
    assert kernels == "portable" or all(re.search(r" int\d+, fused quantiser", name) for name in kernels_of(model))


@pytest.mark.parametrize("tosa_op", ["matmul_t_block_scaled", "matmul_t"])
@pytest.mark.always("block_scaled")
def test_as_tosa(tosa_op, tmp_path):
    module, x = Each(linear(recipe, 8, 44) for recipe in RECIPES), torch.randn(1, 44)
    path, emitted = tmp_path / "model.pt2", tmp_path / "model.mlir"
    scaledmm.save_program(torch.export.export(module, (x,)), path)
    assert main(["compile", str(path), "--emit", "tosa", "--tosa-op", tosa_op, "-o", str(emitted)]) == 0
    if tosa_op == "matmul_t_block_scaled":
        assert [emitted.read_text().count(f'"tosa.{op}"') for op in ("cast_to_block_scaled", tosa_op)] == [2, 2]
    report = scaledmm.verify(module, (x,), tosa=tosa_op if tosa_op == "matmul_t" else True)
    assert report.ok, report
    model = scaledmm.compile(emitted, threads=1)
    assert max(map(error, model(x), module(x))) < 1e-6
    assert len(kernels_of(model)) == 4 and all("fused quantiser" in kernel for kernel in kernels_of(model))


def test_tosas_rule_replaces_only_those_of_mx_activations():
    changed = {name: row.for_tosa.rule for name, row in CONVERSIONS.items() if row.for_tosa != row}
    assert changed == {"mxfp8": "tosa.float8_e4m3fn", "mxfp4": "tosa.float4_e2m1fn_x2"}
