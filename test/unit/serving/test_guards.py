"""What the server refuses, and that it goes on afterwards."""

import json
import re
import socket
import threading
import time

import numpy as np
import openai
import pytest
from starlette.testclient import TestClient
from support.language_models import by_byte, calls_of, files_for, noise, parrot, stub
from support.servers import metric, serving

import scaledmm
from scaledmm.cli.main import main
from scaledmm.serving import choices, limits

TOKENIZER = by_byte()
CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "say:Hi"}]}
TOOL = {"type": "function", "function": {"name": "f"}}
DEEP = json.loads('{"a": ' * 600 + "1" + "}" * 600)
DEEP_CALL = {"id": "c", "function": {"name": "f", "arguments": json.dumps(DEEP)}}


@pytest.fixture(scope="module")
def server():
    with serving(parrot(TOKENIZER, context=300)) as server:
        yield server


def schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}


def until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"use_beam_search": True}, "use_beam_search is not implemented"),
        ({"reasoning_effort": "high"}, "no such reasoning_effort"),
        ({"chat_template_kwargs": {"temperature": 1}}, "no option temperature"),
        ({"temperature": -1}, "temperature is -1"),
        ({"temperature": float("nan")}, "finite"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"n": 1000}, "n: "),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logit_bias": {"9999": 1}}, "outside the vocabulary"),
        ({"messages": []}, "at least 1"),
        ({"messages": [{"role": "user\n", "content": ""}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content.0.type"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "UTF-8|unicode"),
        (
            {"messages": [{"role": "user", "content": "a" * 400}]},
            "context length is 300 tokens, and the prompt has 419",
        ),
        ({"messages": [{"role": "user", "content": "a" * 10**6}]}, "has far more"),
        ({"tool_choice": "required"}, "tools does not have"),
        ({"tools": [TOOL], **schema({})}, "cannot call tools"),
        ({"tools": [TOOL], "tool_choice": "required", "continue_final_message": True}, "cannot continue"),
        ({"tools": [{**TOOL, "function": {"name": "f", "parameters": DEEP}}]}, "parameters: .*100 levels"),
        ({"chat_template_kwargs": {"enable_thinking": DEEP}}, "chat_template_kwargs: .*100 levels"),
        ({"messages": [{"role": "assistant", "tool_calls": [DEEP_CALL]}]}, "arguments .*100 levels"),
        (schema({"type": "colour"}), "schema"),
        (schema({"$ref": "other.json"}), "schema"),
        (schema({"description": "a" * limits.SCHEMA_BYTES}), "at most 256 KiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_is_named_before_any_token(server, more, message, stream):
    steps = len(calls_of(server.model))
    reply = server.http.post(CHAT, content=json.dumps(HELLO | more | {"stream": stream}))
    assert reply.status_code == 400 and len(calls_of(server.model)) == steps
    assert re.search(message, reply.json()["error"]["message"])


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (CHAT, b"{", 400),
        (CHAT, b"[" * 10**5, 400),
        (CHAT, b"\xff", 400),
        (CHAT, b" " * (limits.BODY_BYTES + 1), 413),
        (CHAT, iter([b" " * limits.BODY_BYTES, b" "]), 413),
        ("/v1/completions", b'{"prompt": ""}', 400),
        ("/v1/completions", b'{"prompt": [9999]}', 400),
        ("/v1/completions", b'{"prompt": "a", "suffix": "b"}', 400),
        ("/v1/embeddings", b'{"input": "a"}', 404),
        ("/health", b"", 405),
    ],
    ids=lambda value: str(value)[:24] if not hasattr(value, "__next__") else "chunked",
)
def test_any_error_has_the_protocol_s_form(server, path, body, status):
    reply = server.http.post(path, content=body)
    assert reply.status_code == status and reply.json()["error"].keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_windows_saves_it_with_what_changes_no_answer(server, encoding):
    body = json.dumps(HELLO | {"functions": None, "user": "u", "store": False, "stop": None}).encode(encoding)
    assert server.http.post(CHAT, content=body).json()["choices"][0]["message"]["content"] == "Hi"


@pytest.mark.parametrize(
    ("key", "client", "headers", "status"),
    [
        (None, "127.0.0.1", {"Host": "localhost:8000"}, 200),
        (None, "::1", {"Host": "[::1]:8000"}, 200),
        (None, "127.0.0.1", {"Host": "Models.test"}, 200),
        (None, "127.0.0.1", {"Host": "localhost.other.test"}, 403),
        (None, "127.0.0.1", {"Host": "localhost:8000", "Origin": "http://localhost:3000"}, 403),
        (None, "127.0.0.1", {"Host": "localhost", "Origin": "null"}, 403),
        (None, "192.0.2.1", {"Host": "localhost"}, 403),
        ("k", "192.0.2.1", {"Host": "192.0.2.2", "Authorization": "Bearer k"}, 200),
        ("k", "192.0.2.1", {"Host": "other.test", "Authorization": "Bearer k"}, 403),
        ("k", "127.0.0.1", {"Host": "localhost", "Authorization": "Bearer kk"}, 401),
        ("k", "127.0.0.1", {"Host": "localhost"}, 401),
    ],
)
def test_who_is_answered(server, key, client, headers, status):
    """In this process, where a client can have any address."""
    http = TestClient(scaledmm.asgi_app(server.model, api_key=key, allowed_hosts=["models.test"]), client=(client, 1))
    replies = http.post(CHAT, json=HELLO, headers=headers), http.get("/metrics", headers=headers)
    assert {reply.status_code for reply in replies} == {status}
    assert "access-control-allow-origin" not in replies[0].headers
    assert http.get("/health", headers=headers).status_code == (200 if status == 401 else status)


def test_the_command_refuses_before_it_reads_the_model(server, capsys, monkeypatch):
    monkeypatch.setenv("SCALEDMM_API_KEY", "")
    for options, message in (
        (["--host", "0.0.0.0"], "needs an API key"),
        (["--host", ""], "needs an API key"),
        (["--api-key", ""], "not empty"),
        (["--port", str(server.address[1])], "choose another"),
    ):
        assert main(["serve", "missing", *options]) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_until_a_client_leaves_its_row(stream, monkeypatch):
    monkeypatch.setattr(limits, "REQUESTS", 1)
    free = threading.Event()
    llm = stub(lambda _: free.wait(60) and np.arange(260.0), 260, files_for(TOKENIZER), context=10**5, rows=1)
    body = json.dumps({"prompt": "a", "max_tokens": 10**5, "stream": stream})
    with serving(llm) as server:
        with socket.create_connection(server.address) as client:
            head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
            client.sendall((head + body).encode())
            until(lambda: calls_of(llm))
            refused = server.http.post(CHAT, json=HELLO)
            assert (refused.status_code, refused.headers["retry-after"], metric(server, "answers_running")) == (
                429,
                "1",
                1,
            )
        until(lambda: not metric(server, "answers_running"))
        free.set()
        assert server.http.post(CHAT, json=HELLO | {"max_tokens": 1}).status_code == 200 and len(calls_of(llm)) == 2


def test_a_stream_holds_back_neither_its_first_token_nor_its_end(monkeypatch):
    monkeypatch.setattr(choices, "_TICK_SECONDS", 1e12)
    first_came = threading.Event()
    llm = stub(lambda text: (len(text) == 1 or first_came.wait(60)) and np.eye(260)[70], 260, files_for(TOKENIZER))
    body = {"prompt": [1], "max_tokens": 20, "stream": True}
    with serving(llm) as server, server.http.stream("POST", "/v1/completions", json=body, timeout=20) as reply:
        writes = reply.iter_text()
        first = next(writes)
        first_came.set()
        assert (first.count('"text"'), "".join(writes).count('"text"')) == (1, 20)  # one has only the finish reason


def test_a_client_that_stops_reading_loses_its_request(monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_SECONDS", 1)
    llm = stub(lambda _: np.arange(260.0), 260, files_for(TOKENIZER), context=10**6, rows=1)
    body = json.dumps({"prompt": "a", "max_tokens": 10**6 - 1, "stream": True, "logprobs": 20})
    with serving(llm) as server, socket.create_connection(server.address) as client:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        until(lambda: metric(server, 'requests_total{route="/v1/completions"'))
        until(lambda: not metric(server, "answers_running"))


def test_a_failure_harms_no_other_request_and_logs_no_prompt(capfd):
    def predict(text):
        if "secret" in (prompt := TOKENIZER.decode(text)):
            raise RuntimeError(prompt)
        return noise(260)(text) * (np.nan if prompt.startswith("nan") and len(text) > 5 else 1)

    private = "sec" + "ret"
    with serving(stub(predict, 260, files_for(TOKENIZER))) as server:
        complete = server.openai.completions.create
        with pytest.raises(openai.InternalServerError) as raised:
            complete(model="m", prompt=private)
        good = server.model.stream([[1]], 16)
        next(good)
        with pytest.raises(openai.APIError, match="not finite"):
            list(complete(model="m", prompt="nan", stream=True))
        assert len(list(good)) == 15 and complete(model="m", prompt="a").usage.completion_tokens == 16
    logged = capfd.readouterr().err
    assert "RuntimeError" in logged and private not in logged + str(raised.value)
