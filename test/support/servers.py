"""A real server on a free port of this machine, on a thread."""

import contextlib
import subprocess
import threading
from types import SimpleNamespace

import httpx2
import openai
import uvicorn

import scaledmm
from scaledmm.serving import listening


@contextlib.contextmanager
def serving(model, **options):
    """Gives the official client as `openai`, and a plain one as `http`."""
    server = uvicorn.Server(uvicorn.Config(scaledmm.asgi_app(model, "m", **options), log_level="warning", ws="none"))
    with listening.bound("127.0.0.1", 0, has_key=False) as listener:
        listener.listen()
        url = listening.url(listener)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with httpx2.Client(base_url=url.removesuffix("/v1"), trust_env=False, timeout=120) as http:
                client = openai.OpenAI(
                    base_url=url, api_key=options.get("api_key", "none"), http_client=http, max_retries=0
                )
                yield SimpleNamespace(openai=client, http=http, model=model, address=listener.getsockname())
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def started(command):
    """A `scaledmm serve` command's process, and its address."""
    with subprocess.Popen([*command, "--port", "0"], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, next(line for line in process.stderr if line.startswith("serving ")).split()[-1]
        finally:
            process.kill()


def metric(server, name):
    lines = server.http.get("/metrics").text.splitlines()
    return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(f"scaledmm_{name}"))
