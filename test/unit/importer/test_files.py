import io
import resource
import subprocess
import sys
import zipfile

import pytest
import torch
from support import torchao_models
from support.calls import FP4, Matmuls, assert_within_bound, draw

import scaledmm
from scaledmm import InputError, load_program, save_program


@pytest.fixture(scope="module")
def module():
    return Matmuls([draw("mxfp4", 3, 64, 64, bias=torch.bfloat16), draw("nvfp4_two_level", 3, 16, 32)])


@pytest.fixture(scope="module")
def program(module):
    return module.export(dynamic_m=True)


@pytest.fixture
def path(program, tmp_path):
    save_program(program, tmp_path / "m.pt2")
    return tmp_path / "m.pt2"


def test_a_program_with_fp4_comes_back_the_same(module, program, path):
    loaded = load_program(path)
    assert [node.target for node in loaded.graph.nodes] == [node.target for node in program.graph.nodes]
    assert loaded.example_inputs[0][0].dtype == FP4
    with scaledmm.emulate():
        for got, call in zip(loaded.module()(*module.inputs()), module.calls, strict=True):
            assert_within_bound(got, call)


def test_pytorch_still_cannot_save_fp4(program, path):
    with pytest.raises(KeyError, match="float4"):
        torch.export.save(program, io.BytesIO())


def test_torchao_programs_load_in_a_fresh_process(tmp_path):
    x, expected = torchao_models.activations(4, 32), {}
    for recipe in ("fp8_per_row", "mxfp4", "nvfp4"):
        program = torchao_models.exported_mlp(recipe, 4, 32)
        for name, each in ((f"{recipe}_lowered.pt2", program.run_decompositions({})), (f"{recipe}.pt2", program)):
            save_program(each, tmp_path / name)
            with scaledmm.emulate():
                expected[name] = torchao_models.quantised_mlp(recipe, 32)(x)
    torch.save((x, expected), tmp_path / "expected.pt")
    script = """if True:
        import scaledmm, torch
        x, expected = torch.load("expected.pt")
        with scaledmm.emulate():
            for name, y in expected.items():
                assert torch.equal(scaledmm.load_program(name).module()(x), y), name
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


class Aliases(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("raw", torch.arange(24, dtype=torch.uint8).reshape(4, 6))
        self.register_buffer("packed", self.raw.view(FP4))
        self.register_buffer("columns", torch.arange(24.0).reshape(4, 6)[1:, ::2])

    def forward(self, x):
        return x + self.raw + self.packed.view(torch.uint8) + self.columns.sum()


@pytest.mark.filterwarnings("ignore:No complete tensor")
def test_weights_that_view_other_tensors_keep_their_types_and_values(tmp_path):
    module, x = Aliases(), torch.ones(4, 6)
    save_program(torch.export.export(module, (x,)), tmp_path / "m.pt2")
    loaded = load_program(tmp_path / "m.pt2")
    assert [loaded.state_dict[name].dtype for name in ("raw", "packed")] == [torch.uint8, FP4]
    assert torch.equal(loaded.module()(x), module(x))


def flip_a_weight(path):
    with zipfile.ZipFile(path) as archive:
        weight = max((archive.read(name) for name in archive.namelist() if "/weight_" in name), key=len)
    path.write_bytes(path.read_bytes().replace(weight, bytes([weight[0] ^ 1]) + weight[1:]))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "No such file.*check the path"),
        (lambda path: path.write_bytes(b""), "not a .pt2 file.*save_program"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "cut short.*again"),
        (flip_a_weight, "damaged.*checksum"),
        (lambda path: torch.save({"weight": torch.ones(2)}, path), "state dict.*torch.export.export"),
    ],
)
def test_a_bad_file_is_refused_with_cause_and_cure(path, spoil, message):
    spoil(path)
    with pytest.raises(InputError, match=message):
        load_program(path)


def test_a_failed_save_leaves_the_earlier_file(program, path):
    earlier = path.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(InputError, match=r"cannot write .*m\.pt2: File too large"):
            save_program(program, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [each.read_bytes() for each in path.parent.iterdir()] == [earlier]


def test_bad_arguments_to_save_are_refused(module, program, tmp_path):
    with pytest.raises(InputError, match="not a Matmuls"):
        save_program(module, tmp_path / "m.pt2")
    with pytest.raises(InputError, match="is a folder"):
        save_program(program, tmp_path)
