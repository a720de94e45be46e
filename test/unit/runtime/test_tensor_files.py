"""Files of tensors, against the libraries that users write them with."""

import io
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

from scaledmm import InputError
from scaledmm.core.signature import TensorSpec
from scaledmm.formats.dtypes import BF16, BY_NAME, E2M1, E4M3, E5M2, F32, TORCH_DTYPES
from scaledmm.runtime import tensor_files

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


def one_input(path, dtype):
    return tensor_files.read_inputs([path], [TensorSpec("x", dtype, ())])[0]


def test_every_type_crosses_to_and_from_stock_safetensors(tmp_path):
    raw = torch.randint(0, 2, (2, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    tensors = {dtype.name: raw.clone().view(getattr(torch, dtype.name)) for dtype in TORCH_DTYPES}
    safetensors.torch.save_file(tensors, tmp_path / "theirs.safetensors")
    read = tensor_files.read(tmp_path / "theirs.safetensors")
    tensor_files.write(tmp_path / "ours.safetensors", read)
    back = safetensors.torch.load_file(tmp_path / "ours.safetensors")
    for name, tensor in tensors.items():
        assert (read[name].dtype, read[name].shape) == (BY_NAME[name], tensor.shape)
        assert read[name].load().tobytes() == raw.numpy().tobytes()
        assert back[name].dtype == tensor.dtype and torch.equal(back[name].view(torch.uint8), raw)


@pytest.mark.parametrize("array", [VALUES, np.asfortranarray(VALUES), VALUES.astype(">f4"), VALUES[0, 0], VALUES[:0]])
def test_npy_in_any_order(array, tmp_path):
    np.save(tmp_path / "x.npy", array)
    np.testing.assert_array_equal(one_input(tmp_path / "x.npy", F32), np.asarray(array, np.float32), strict=True)


@pytest.mark.parametrize("dtype", [BF16, E4M3, E5M2])
def test_numpy_files_of_ml_dtypes(dtype, tmp_path):
    array = VALUES.astype(getattr(ml_dtypes, dtype.name))
    np.savez_compressed(tmp_path / "x.npz", x=array)
    assert one_input(tmp_path / "x.npz", dtype).tobytes() == array.tobytes()


def test_bfloat16_is_written_as_float32_and_read_back_only_if_exact(tmp_path):
    array = VALUES.astype(ml_dtypes.bfloat16)
    tensor_files.write(tmp_path / "x.npy", {"x": tensor_files.in_memory(BF16, array)})
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), VALUES, strict=True)
    assert one_input(tmp_path / "x.npy", BF16).tobytes() == array.tobytes()
    np.save(tmp_path / "x.npy", VALUES + 0.001)
    with pytest.raises(InputError, match="is float32, but the model takes bfloat16"):
        one_input(tmp_path / "x.npy", BF16)


def test_fp4_saved_with_a_value_to_a_byte_is_not_taken_for_pairs(tmp_path):
    np.save(tmp_path / "x.npy", VALUES[:, :2].astype(ml_dtypes.float4_e2m1fn))
    with pytest.raises(InputError, match="packed"):
        one_input(tmp_path / "x.npy", E2M1)


@pytest.mark.parametrize("save", [np.save, lambda path, array: np.savez(path, x=array)], ids=["npy", "npz"])
def test_nothing_is_unpickled(save, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    save(tmp_path / "x", np.array([Trap()], dtype=object))
    with pytest.raises(InputError, match="never unpickled"):
        tensor_files.read(next(tmp_path.glob("x.*")))
    assert not (tmp_path / "sprung").exists()


def test_a_header_that_claims_terabytes_is_refused_without_allocating(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (2**40,)})
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(InputError, match="its header makes that 4,398,046,511,232"):
        tensor_files.read(tmp_path / "x.npz")


def test_inputs_go_by_name_and_then_in_order(tmp_path):
    specs = [TensorSpec(name, F32, ()) for name in "abc"]
    np.savez(tmp_path / "b.npz", b=VALUES + 1)
    for name, offset in ("first", 0), ("second", 2):
        np.save(tmp_path / name, VALUES + offset)
    paths = [tmp_path / name for name in ("b.npz", "first.npy", "second.npy")]
    assert [array[0, 0] for array in tensor_files.read_inputs(paths, specs)] == [0, 1, 2]
    with pytest.raises(InputError, match=r"takes 'a' .*, but was given 'b'; name each"):
        tensor_files.read_inputs(paths[:1], specs)
    with pytest.raises(InputError, match="'b' is in both"):
        tensor_files.read_inputs(paths[:1] * 2, specs)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.pt", b"PK", "must end in one of"),
        ("x.safetensors", b"", "cut short"),
        ("x.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("x.npy", b"1, 2, 3\n", "not a NumPy array file"),
        ("x.npz", b"PK\3\4", "not an .npz file"),
    ],
)
def test_other_files_are_refused(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        tensor_files.read(tmp_path / name)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_each_version_of_npy_is_read_and_a_second_array_is_not_dropped(version, tmp_path):
    with (tmp_path / "X.NPY").open("wb", buffering=0) as file:
        np.lib.format.write_array(file, VALUES, version)
        np.testing.assert_array_equal(one_input(tmp_path / "X.NPY", F32), VALUES, strict=True)
        np.save(file, VALUES)
    with pytest.raises(InputError, match="but its header makes that"):
        one_input(tmp_path / "X.NPY", F32)
