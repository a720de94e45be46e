"""Signatures of exported programs and parsed modules, and the sizes that they accept."""

import pytest
import torch
from support import folders
from torch.export import Dim

import scaledmm
from scaledmm.core import expressions
from scaledmm.core.signature import Signature, TensorSpec
from scaledmm.formats.dtypes import E2M1, F32, I32
from scaledmm.importer.dialect import entry_point, mlir_text
from scaledmm.importer.exporting import signatures


class Forward(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, others, *rest, key=None):
        return self.function(x, others, *rest) if key is None else self.function(x, others, *rest, key)


def signature_of(exported):
    return signatures.from_exported(exported.run_decompositions({}), exported)


def accepts(signature, *shapes):
    try:
        signature.bind(shapes)
    except scaledmm.InputError:
        return False
    return True


@pytest.mark.parametrize(
    ("text", "value"),
    [("512 * ((m + 127) // 128)", 1024), ("max(1, m % 7) ** 2", 16), ("m > 2 and not m == 130", False), ("-m", -130)],
)
def test_expressions_are_evaluated(text, value):
    assert expressions.evaluate(text, {"m": 130}) == value
    assert expressions.symbols(text) == {"m"}


@pytest.mark.parametrize(
    "text", ["print(m)", "m.real", "[m]", "'m' * 9", "9 ** 9 ** 9", "m // 0", "n", "(", "-" * 4000 + "1"]
)
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match=r"expression|no value"):
        expressions.evaluate(text, {"m": 1})


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(5, 16, 1), (512,)], r"input 'a' has shape \[5, 16, 1\], but must have rank 2"),
        ([(5, 8), (512,)], r"a.shape\[1\] is 8, but the model was compiled for 16"),
        ([(129, 16), (512,)], r"scale.shape\[0\] is 512, but the model needs .*a.shape\[0\] \+ 127.* = 1024"),
        ([(4097, 16), (16896,)], r"a.shape\[0\] is 4097, but must be from 0 to 4096"),
    ],
)
def test_a_wrong_size_is_explained(shapes, message):
    with pytest.raises(scaledmm.InputError, match=message):
        folders.SIGNATURE.bind(shapes)


def test_a_symbol_is_solved_from_a_derived_size():
    signature = Signature.flat([TensorSpec("x", F32, ("2*n + 1",)), TensorSpec("y", F32, ("4*n",))], [])
    assert signature.bind([(7,), (12,)]) == {"n": 3}
    assert not accepts(signature, (8,), (12,))
    assert not accepts(signature, (7,), (16,))


def test_sizes_of_0_and_1_are_accepted_unless_the_export_excludes_them():
    module, args = Forward(lambda x, y: x + y), (torch.ones(8), torch.ones(8))
    free, bounded = Dim("free"), Dim("bounded", min=4, max=9)
    for dim, expected in (Dim.DYNAMIC, range(12)), (free, range(12)), (bounded, range(4, 10)):
        signature = signature_of(torch.export.export(module, args, dynamic_shapes=({0: dim}, {0: dim})))
        assert [n for n in range(12) if accepts(signature, (n,), (n,))] == list(expected)
        assert not accepts(signature, (5,), (6,))


@pytest.mark.parametrize("route", ["plain", "strict", "saved"])
def test_guards_hold_however_the_program_arrives(route, tmp_path):
    def branch(x, others, rest, key):
        taken = x.shape[0] % 4 == 0 and others["y"].shape[0] < rest.shape[0] and key.shape[0] % 2 == 1
        return x + (1 if taken else 2), others["y"] + 1, rest + 1, key + 1

    args, kwargs = (torch.ones(8), {"y": torch.ones(3)}, torch.ones(6)), {"key": torch.ones(5)}
    sizes = torch.export.ShapesCollection()
    for tensor in args[0], args[1]["y"], args[2], kwargs["key"]:
        sizes[tensor] = {0: Dim.AUTO}
    exported = torch.export.export(Forward(branch), args, kwargs, dynamic_shapes=sizes, strict=route == "strict")
    if route == "saved":
        scaledmm.save_program(exported, tmp_path / "m.pt2")
        exported = scaledmm.load_program(tmp_path / "m.pt2")
    signature = signature_of(exported)
    assert signature.example_shapes() == [(8,), (3,), (6,), (5,)]
    assert accepts(signature, (12,), (4,), (9,), (7,))
    assert not accepts(signature, (12,), (9,), (9,), (7,))
    assert not accepts(signature, (12,), (4,), (9,), (8,))
    with pytest.raises(scaledmm.InputError, match=r"x.shape\[0\] is 10, but .* exported for x.shape\[0\] % 4 == 0"):
        signature.bind([(10,), (4,), (9,), (7,)])
    assert accepts(signature.without_guards(signature.guards), (10,), (9,), (9,), (8,))


@pytest.mark.parametrize(
    ("function", "others", "shapes", "message"),
    [
        (lambda x, n: x * n, 3, (None, Dim.DYNAMIC), "neither a tensor nor a constant"),
        (lambda x, y: x + y.real, torch.ones(2, dtype=torch.complex64), None, "complex64"),
    ],
)
def test_what_a_module_cannot_take_is_refused(function, others, shapes, message):
    exported = torch.export.export(Forward(function), (torch.ones(2), others), dynamic_shapes=shapes)
    with pytest.raises(scaledmm.UnsupportedProgramError, match=message):
        signature_of(exported)


def parsed(type):
    program = mlir_text.parse(f"func.func @main(%a: {type}) -> {type} {{ return %a : {type} }}", "m.mlir")
    with program.editing():
        return entry_point.signature_of(program.definitions()["main"])


@pytest.mark.parametrize(
    ("type", "dtype", "shape"),
    [
        ("tensor<?x32xf4E2M1FN>", E2M1, (None, 16)),
        ("!torch.vtensor<[?,32],f4E2M1FN>", E2M1, (None, 32)),
        ("tensor<i32>", I32, ()),
    ],
)
def test_a_parsed_function_gives_stored_shapes(type, dtype, shape):
    assert parsed(type).inputs == (TensorSpec("input_0", dtype, shape),)


@pytest.mark.parametrize("type", ["tensor<3xf4E2M1FN>", "tensor<*xf32>", "!torch.int", "tensor<2xi7>"])
def test_a_parsed_function_must_take_whole_tensors(type):
    with pytest.raises(scaledmm.UnsupportedProgramError, match="input_0 is"):
        parsed(type)
