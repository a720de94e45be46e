"""A saved model away from the compiler: the light install, IREE's own tool, `scaledmm run`, and memory."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from support import calls, folders

import scaledmm
from scaledmm.cli.main import main
from scaledmm.runtime.artifact import folder
from scaledmm.runtime.executable import Executable
from scaledmm.targets import cpu

LIGHT = ("dacite", "iree-base-runtime", "ml-dtypes", "numpy")
CALL = calls.draw("mxfp4", 5, 32, 64, result=torch.float32)
MODULE = calls.Matmuls([CALL])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("deployed") / 'it\'s a "модель" = 1'
    scaledmm.compile(MODULE.export(dynamic_m=True)).save(path)
    return path


def save_inputs(model, call, path):
    names = [spec.name for spec in scaledmm.load(model)._signature.inputs]
    safetensors.torch.save_file(dict(zip(names, MODULE.inputs([call]), strict=True)), path)
    return path


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def link_light_packages(site):
    """What `pip install --no-deps scaledmm` and the runtime's packages put in an environment."""
    (site / "iree").mkdir(parents=True)
    (site / "scaledmm").symlink_to(Path(scaledmm.__file__).parent)
    for package in map(importlib.metadata.distribution, LIGHT):
        for top in {Path(*file.parts[: 2 if file.parts[0] == "iree" else 1]) for file in package.files} - {Path("..")}:
            (site / top).symlink_to(package.locate_file(top))


def test_the_light_install_runs_a_model_and_explains_that_it_cannot_compile(model, tmp_path):
    link_light_packages(tmp_path / "site")
    call = CALL.with_rows(130)
    script = """
import importlib.util, sys
assert not any(map(importlib.util.find_spec, ["torch", "torch_mlir", "iree.compiler", "safetensors", "sympy"]))
from scaledmm.cli.main import main
assert main(["run", sys.argv[1], "--input", sys.argv[2], "-o", "y.npy"]) == main(["inspect", sys.argv[1]]) == 0
open("m.pt2", "w").close()
assert main(["compile", "m.pt2", "-o", "out"]) == 2
"""
    command = [sys.executable, "-S", "-c", script, model, save_inputs(model, call, tmp_path / "x.safetensors")]
    done = subprocess.run(command, cwd=tmp_path, env={"PYTHONPATH": "site"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.fullmatch(r"scaledmm: error: [^\n]*install[^\n]*\n", done.stderr)
    calls.assert_within_bound(torch.from_numpy(np.load(tmp_path / "y.npy")), call)


@pytest.mark.skipif("avx2" not in cpu.host_features(), reason="needs an x86-64 CPU with AVX2")
def test_the_light_install_calls_functions_that_share_state(tmp_path):
    link_light_packages(tmp_path / "site")
    stored = Path(__file__).parents[2] / "fixtures" / "format_3"
    eager = safetensors.torch.load_file(stored / "expected.safetensors")
    np.save(tmp_path / "x.npy", eager["x"].view(torch.uint16).numpy())
    script = """
import numpy, scaledmm, sys
functions, x = scaledmm.load(sys.argv[1]).functions, numpy.load("x.npy")
functions["encode"](x)
numpy.save("y.npy", functions["decode"](x)[0])
"""
    command = [sys.executable, "-S", "-c", script, stored / "model"]
    subprocess.run(command, cwd=tmp_path, env={"PYTHONPATH": "site"}, check=True)
    torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / "y.npy")), eager["decoded"])


@pytest.mark.skipif("avx2" not in cpu.host_features(), reason="needs an x86-64 CPU with AVX2")
@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("embedder", lambda model: model.embed(["w5"])),
        ("embedder", lambda model: scaledmm.asgi_app(model)),
        ("t5", lambda model: list(model.chat([{"role": "user", "content": "w5"}]))),
    ],
    ids=["embed", "serve", "chat"],
)
def test_a_tokenizers_of_another_interface_is_refused_with_the_cure(name, use, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    model = scaledmm.load(Path(__file__).parents[2] / "fixtures" / "format_3" / "tasks" / name)
    with pytest.raises(scaledmm.InputError, match=r"tokenizers 1\.0\.1; install 'tokenizers<1'"):
        use(model)


def test_the_command_that_inspect_prints_runs_the_model_with_irees_own_tool(model, tmp_path, capsys):
    assert main(["inspect", str(model)]) == 0
    command = re.search(r"iree-run-module .*", capsys.readouterr().out)[0]
    environment = {**os.environ, "PATH": sysconfig.get_path("scripts")}
    subprocess.run(command, shell=True, check=True, env=environment, capture_output=True)
    call = CALL.with_rows(int(re.search(r"--input=(\d+)", command)[1]))
    for index, tensor in enumerate(MODULE.inputs([call])):
        (tmp_path / f"{index}.bin").write_bytes(tensor.view(torch.uint8).numpy().tobytes())
        command = re.sub(r"(--input=\w+)=0", rf"\1=@{index}.bin", command, count=1)
    subprocess.run(f"{command} --output=@y.npy", shell=True, check=True, env=environment, cwd=tmp_path)
    calls.assert_within_bound(torch.from_numpy(np.load(tmp_path / "y.npy")), call)


@pytest.mark.parametrize("name", ["y.safetensors", "y.npz"])
def test_run_names_its_results(name, model, tmp_path):
    given = save_inputs(model, CALL, tmp_path / "x.safetensors")
    assert main(["run", str(model), "--input", str(given), "-o", str(tmp_path / name), "--check-weights"]) == 0
    results = dict((np.load if name.endswith("npz") else safetensors.torch.load_file)(tmp_path / name))
    assert list(results) == ["output_0"]
    calls.assert_within_bound(torch.as_tensor(results["output_0"]), CALL)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere --input x.safetensors -o y.npy", "nowhere does not exist"),
        (". --input x.safetensors -o y.npy", "has no manifest.json"),
        ("m --input missing.npy -o y.npy", "cannot read missing.npy"),
        ("m -o y.npy", "but was given nothing"),
        ("m --input x.safetensors -o y.txt", "must end in one of"),
        ("m --input x.safetensors -o x.safetensors", "is an input or a part of the model"),
        ("m --input x.safetensors -o m/weights.safetensors", "is an input or a part of the model"),
        ("m --input x.safetensors -o x.safetensors/y.npy", "cannot write"),
        ("m --input x.safetensors -o y.npy --threads 0", "threads is 0"),
    ],
)
def test_run_explains_bad_usage_and_changes_nothing(arguments, message, model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_inputs(shutil.copytree(model, tmp_path / "m"), CALL, "x.safetensors")
    before = folders.contents(tmp_path)
    assert main(["run", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert folders.contents(tmp_path) == before


def test_scales_that_are_too_short_for_the_rows_are_refused_and_the_model_lives_on(model):
    loaded = scaledmm.load(model)
    with pytest.raises(scaledmm.InputError, match="scale"):
        loaded(MODULE.inputs([CALL.with_rows(130)])[0], *MODULE.inputs([CALL])[1:])
    calls.assert_within_bound(loaded(*MODULE.inputs([CALL]))[0], CALL)


def test_a_model_survives_its_folder_and_can_be_saved_from_memory(model, tmp_path):
    loaded = scaledmm.load(shutil.copytree(model, tmp_path / "first"))
    shutil.rmtree(tmp_path / "first")
    calls.assert_within_bound(loaded(*MODULE.inputs([CALL]))[0], CALL)
    loaded.save(tmp_path / "second")
    assert folders.contents(tmp_path / "second") == folders.contents(model)


def test_a_model_that_outlives_pythons_modules_ends_quietly(model):
    script = "import sys, scaledmm; model = scaledmm.load(sys.argv[1]); sys.kept = list(sys.modules.values())"
    done = subprocess.run([sys.executable, "-c", script, model], capture_output=True, text=True, check=True)
    assert "Exception" not in done.stderr


def test_a_sandbox_without_proc_is_named(model, monkeypatch):
    monkeypatch.setattr(folder.Folder, "weights_path", "/dev/fd/absent")
    with pytest.raises(scaledmm.DeviceError, match="mount /proc"):
        scaledmm.load(model)


def test_a_cpu_that_lacks_a_feature_is_refused_at_load(model, monkeypatch):
    *present, absent = sorted(scaledmm.load(model)._executable.folder.manifest.target.features)
    monkeypatch.setattr("scaledmm.targets.cpu.host_features", lambda: frozenset(present))
    with pytest.raises(scaledmm.DeviceError, match=f"CPU lacks {absent};"):
        scaledmm.load(model)


def test_a_module_that_another_iree_refuses_names_both_versions(tmp_path, monkeypatch):
    monkeypatch.setattr("scaledmm.targets.cpu.host_features", lambda: folders.TARGET.features)
    folders.edit_manifest(folders.write(tmp_path), lambda m: m["versions"].update({"iree-base-runtime": "2.0.0"}))
    with pytest.raises(scaledmm.InputError, match=r"compiled for IREE 2\.0\.0.*install iree-base-runtime==2\.0\.0"):
        scaledmm.load(tmp_path)


@pytest.mark.parametrize("threads", [1, 2])
def test_calls_do_not_grow_memory(model, threads, monkeypatch):
    monkeypatch.setattr("scaledmm.runtime.workers._SHORT_SECONDS", 0)  # or both cases would run on this thread
    loaded, inputs = scaledmm.load(model, threads), MODULE.inputs([CALL])
    count = 100_000 if threads == 1 else 20_000
    for _ in range(1000):
        loaded(*inputs)
    before = resident_bytes()
    for _ in range(count):
        loaded(*inputs)
    assert resident_bytes() - before < 16 * count  # the smallest leak is 32 bytes a call


def test_weights_are_mapped_not_copied(tmp_path):
    table = torch.nn.Embedding.from_pretrained(torch.arange(2.0**24).reshape(-1, 64))
    scaledmm.compile(table, (torch.tensor([0]),)).save(tmp_path)
    before = resident_bytes()
    loaded = scaledmm.load(tmp_path)
    assert torch.equal(loaded(torch.tensor([200_000])), table.weight[200_000:200_001])
    assert resident_bytes() - before < table.weight.nbytes / 4


def test_iree_holds_no_python_object_for_the_weights(model):
    """It would free one without the GIL, on a worker that is still cleaning up after a freed model's last call."""
    executable = Executable(folder.read(model), threads=2)
    references = sys.getrefcount(executable.folder.contents["weights.safetensors"])
    result = executable.run(MODULE.inputs([CALL]))[0]
    references -= sys.getrefcount(executable.folder.contents["weights.safetensors"])
    assert references == 0
    calls.assert_within_bound(result, CALL)


@pytest.mark.parametrize("change", ["other bytes", "other bytes and the old time", "cut short"])
def test_weights_that_are_overwritten_in_place_stop_a_loaded_model(change, model, tmp_path):
    weights = shutil.copytree(model, tmp_path / "model") / "weights.safetensors"
    loaded, whole = scaledmm.load(weights.parent, threads=1), weights.read_bytes()
    for name in "weights.safetensors", "module.vmfb":  # neither changes what runs
        (weights.parent / name).write_bytes(whole)
    calls.assert_within_bound(loaded(*MODULE.inputs())[0], CALL)
    times = weights.stat()
    time.sleep(0.02)  # a file's times move in ticks
    weights.write_bytes(whole[:100] if change == "cut short" else whole[:-1] + bytes([whole[-1] ^ 1]))
    if "old time" in change:
        os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
    for use in lambda: loaded(*MODULE.inputs()), lambda: loaded.save(tmp_path / "copy"):
        with pytest.raises(scaledmm.InputError, match="overwritten after the model was loaded"):
            use()
