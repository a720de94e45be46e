"""Downloads, from a hub of our own on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import huggingface_hub
import pytest
from support.checkpoints import FIXTURES

import scaledmm
from scaledmm import checkpoints
from scaledmm.checkpoints.files import hub as client
from scaledmm.cli.main import main

NAME = "owner/model"
CONFIG = json.loads((FIXTURES / "modelopt-fp8" / "config.json").read_text())


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Hub(ThreadingHTTPServer):
    """One repository. `outages` holds (method, part of a path) pairs, each of which gives one 503."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.branches, self.sent, self.outages, self.gated = {}, {}, [], [], False

    def push(self, branch="main", config=CONFIG, **files):
        files = {"config.json": json.dumps(config).encode()} | (files or {"model.safetensors": branch.encode()})
        self.branches[branch] = commit = digest(repr(files).encode())
        self.commits[commit] = files
        return commit

    def answer(self, method, path):
        if outage := next((pair for pair in self.outages if pair[0] == method and pair[1] in path), None):
            self.outages.remove(outage)
            return 503, {}, b""
        if NAME not in path:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        _, kind, revision, *file = (path.partition(NAME)[2] or "/revision/main").split("/")
        if (commit := self.branches.get(revision, revision)) not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = self.commits[commit]
        if kind == "revision":
            return 200, {}, json.dumps({"id": NAME, "sha": commit}).encode()
        if kind == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)} for name, data in files.items()
            ]
            return 200, {}, json.dumps(tree).encode()
        if self.gated:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        data = files["/".join(file)]
        self.sent += ["/".join(file)] * (method == "GET")
        return 200, {"X-Repo-Commit": commit, "ETag": digest(data)}, data


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.answer(self.command, urlsplit(self.path).path)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(client._download.retry, "sleep", lambda seconds: None)
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
    huggingface_hub.close_session()


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def test_only_data_and_the_named_shards_are_fetched(hub):
    index = json.dumps({"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}).encode()
    wanted = {"model.safetensors.index.json": index, "a.safetensors": b"a", "b.safetensors": b"b"}
    others = ("own.py", "pytorch_model.bin", "consolidated.safetensors", "original/config.json")
    hub.push(**wanted, **{name: name.encode() for name in others})
    folder = checkpoints.locate(NAME)
    assert sorted(hub.sent) == sorted(path.name for path in folder.iterdir()) == sorted(["config.json", *wanted])


@pytest.mark.parametrize(
    ("named", "fetched"),
    [
        (None, "model.safetensors"),
        ("sub/b.safetensors", "sub/b.safetensors"),
        ("b.safetensors.index.json", "b.safetensors"),
    ],
)
def test_the_weights_that_transformers_would_read_are_fetched(hub, named, fetched):
    files = {f"{name}.safetensors": name.encode() for name in ("model", "a", "b", "sub/b")}
    for index, shard in ("model", "a"), ("b", "b"):
        files[f"{index}.safetensors.index.json"] = json.dumps({"weight_map": {"x": f"{shard}.safetensors"}}).encode()
    hub.push(config=CONFIG | {"transformers_weights": named}, **files)
    checkpoints.locate(NAME)
    assert [name for name in hub.sent if name.endswith(".safetensors")] == [fetched]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"model_type": "vit", "architectures": ["ViTModel"]}, {}, "(?i)vit"),
        ({"quantization_config": {"quant_method": "gptq"}}, {}, "GPTQ"),
        ({"num_key_value_heads": 3}, {}, "num_key_value_heads"),
        ({}, {"quantize": "fp8"}, "quantised already"),
        ({}, {"quantize": "int3"}, "quantize is"),
    ],
)
def test_a_refusal_comes_before_any_weight(hub, changes, options, message):
    hub.push(config=CONFIG | changes)
    with pytest.raises(scaledmm.Error, match=message):
        scaledmm.from_pretrained(NAME, **options)
    assert "model.safetensors" not in hub.sent


def test_revisions(hub, tmp_path, capsys):
    first = hub.push()
    hub.push("other")
    hub.push(**{"model.safetensors": b"newer"})
    assert [weights(checkpoints.locate(NAME, name)) for name in (None, "other", first)] == [b"newer", b"other", b"main"]
    with pytest.raises(scaledmm.InputError, match="has no revision 'v2'"):
        scaledmm.from_pretrained(NAME, revision="v2")
    for command in (["compile", "-o", str(tmp_path / "out")], ["inspect"], ["generate", "--prompt", "x"]):
        assert main([*command, NAME, "--revision", "v2"]) == 2
        assert "has no revision 'v2'" in capsys.readouterr().err
    with pytest.raises(scaledmm.InputError, match="not a hub id"):
        scaledmm.from_pretrained(FIXTURES / "modelopt-fp8", revision="main")


def test_gated_is_told_from_missing(hub):
    hub.push()
    hub.gated = True
    with pytest.raises(scaledmm.InputError, match=r"is gated: ask for access.*HF_TOKEN"):
        scaledmm.from_pretrained(NAME)
    with pytest.raises(scaledmm.InputError, match="no such repository; check the name"):
        scaledmm.from_pretrained("owner/modle")


@pytest.mark.parametrize(
    "outage", [("GET", f"/api/models/{NAME}"), ("GET", "/tree/"), ("GET", "config.json"), ("GET", ".safetensors")]
)
def test_a_passing_503(hub, outage):
    hub.push()
    hub.outages = [outage]
    assert weights(checkpoints.locate(NAME)) == b"main" and not hub.outages


def test_a_lasting_503_matters_only_until_the_files_are_there(hub):
    hub.push()
    lasting = [("GET", f"/api/models/{NAME}")] * 20
    hub.outages = list(lasting)
    with pytest.raises(scaledmm.InputError, match=r"could not be fetched from the hub.*503"):
        checkpoints.locate(NAME)
    hub.outages = []
    folder = checkpoints.locate(NAME)
    hub.outages = lasting
    assert checkpoints.locate(NAME) == folder


@pytest.mark.parametrize("unfetched", ["trainer_state.json", "merges.txt", "hf_quant_config.json"])
def test_offline_the_cache_may_lack_only_files_that_change_no_result(hub, unfetched, monkeypatch):
    hub.push(**{"model.safetensors": b"main", unfetched: b"{}"})
    huggingface_hub.snapshot_download(NAME, ignore_patterns=unfetched)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    if unfetched == "hf_quant_config.json":
        with pytest.raises(scaledmm.InputError, match=unfetched):
            checkpoints.locate(NAME)
    else:
        assert weights(checkpoints.locate(NAME)) == b"main"
