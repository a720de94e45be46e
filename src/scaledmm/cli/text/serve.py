"""Serve a Hugging Face checkpoint, or a folder compiled from one, in OpenAI's protocol.

A language model answers chat completions and completions, an embedding model embeddings, and a reranker reranking.
The server listens only on this machine, unless it is given --host and an API key.

Example:
  scaledmm serve HuggingFaceTB/SmolLM2-135M-Instruct --quantize mxint8a8
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from scaledmm.cli import common
from scaledmm.errors import needing

_KEY_VARIABLE = "SCALEDMM_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    common.add_model(parser)
    add("--host", default="127.0.0.1", help="the address to listen on; any other needs a key (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 takes any that is free (default: %(default)s)")
    add(
        "--api-key",
        metavar="KEY",
        help=f"what clients must send; other users can see it here, but not in {_KEY_VARIABLE}",
    )
    add("--allow-host", metavar="NAME", action="append", default=[], help="a host name by which clients reach it")
    add("--name", help="what requests call the model (default: its hub id, or its folder's name)")


def run(arguments: argparse.Namespace) -> int:
    from scaledmm import checkpoints
    from scaledmm.runtime.loading import model_of

    with needing("serving", "scaledmm[serve]"):
        from scaledmm.serving import access, app, listening

    key = os.environ.get(_KEY_VARIABLE) or None if arguments.api_key is None else arguments.api_key
    hosts = [arguments.host, *arguments.allow_host]
    access.Access(key, hosts)  # a bad key shows before the compile
    choices = checkpoints.Choices.of(**common.choices(arguments))
    source = Path(arguments.source)
    name = arguments.name or (Path(os.path.abspath(source)).name if source.exists() else arguments.source)  # noqa: PTH100 (keeps a link's name)
    with listening.bound(arguments.host, arguments.port, key is not None) as listener:
        where = arguments.threads, arguments.device, arguments.revision
        executable = checkpoints.executable(arguments.source, arguments.target, choices, *where)
        executable.open()
        served = app.asgi_app(model_of(executable), [name, arguments.source], api_key=key, allowed_hosts=hosts)
        listener.listen()
        print(f"serving {name} at {listening.url(listener)}", file=sys.stderr, flush=True)
        listening.serve(served, listener)
    return 0
