"""The ASGI app: a model's routes, behind the gate."""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from scaledmm.core import versions
from scaledmm.errors import InputError
from scaledmm.runtime.llm.language_model import LanguageModel
from scaledmm.runtime.texts.models import Classifier, Embedder
from scaledmm.serving import protocol
from scaledmm.serving.access import Access
from scaledmm.serving.chat.control_tokens import ControlTokens
from scaledmm.serving.chat.reply import Chat
from scaledmm.serving.choices import Decoding
from scaledmm.serving.completions import Completion
from scaledmm.serving.encoders import Encoding
from scaledmm.serving.failures import Refusal, json_response
from scaledmm.serving.gate import HEALTH, Gate
from scaledmm.serving.metrics import Metrics
from scaledmm.serving.replies import Reply


class _Route(NamedTuple):
    body: type[protocol.Body]
    answer: Callable[[Any], Awaitable[Response]]


def asgi_app(
    model: Any, name: str | Iterable[str] = "model", *, api_key: str | None = None, allowed_hosts: Iterable[str] = ()
) -> FastAPI:
    """An app that serves a language model, an embedding model, a classifier or a reranker in OpenAI's protocol.

    Args:
        model: What `from_pretrained` or `load` returned.
        name: What requests call the model. Of several names, the first is the one that replies give.
        api_key: The bearer token that clients must send. Without one, only this machine is answered.
        allowed_hosts: The names, other than localhost, by which clients reach the server.
    """
    versions.require_tokenizers()
    names, metrics = [name] if isinstance(name, str) else list(name), Metrics()
    routes = _routes(model, names[0], metrics)
    card = {"id": names[0], "object": "model", "created": int(time.time()), "owned_by": "scaledmm"}
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Gate, access=Access(api_key, allowed_hosts), metrics=metrics)

    def check_name(given: str | None) -> None:
        if given and given not in names:
            message = f"the model {given!r:.80} is not served here; ask for {names[0]!r}"
            raise Refusal(message, 404, "model", "model_not_found")

    async def post(route: _Route, request: Request) -> Response:
        body = await asyncio.to_thread(route.body.read, request.state.body)
        check_name(body.model)
        return await route.answer(body)

    for path, route in routes.items():
        app.add_api_route(path, functools.partial(post, route), methods=["POST"], name=path)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{given:path}")
    async def one_model(given: str) -> Response:
        check_name(given)
        return json_response(card)

    @app.get(HEALTH)
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def counts() -> Response:
        return metrics.response()

    @app.exception_handler(HTTPException)
    async def no_route(_: Request, error: HTTPException) -> Response:
        return Refusal(f"{error.detail}; this model takes POST at {', '.join(routes)}", error.status_code).response()

    return app


def _routes(model: Any, name: str, metrics: Metrics) -> dict[str, _Route]:
    if isinstance(model, LanguageModel):
        decoder = model._decoder
        if decoder.settings.source and decoder.settings.source.features:
            raise InputError("a model that listens to sound cannot be served; call its generate in Python")
        decoding, controls = Decoding(decoder, metrics), ControlTokens(decoder.tokenizer)

        async def generate(make: Callable[[Any], Reply], body: protocol.Generating) -> Response:
            return await (await asyncio.to_thread(make, body)).response(decoding, name)

        chat, completion = functools.partial(Chat, decoder, controls), functools.partial(Completion, decoder)
        return {
            "/v1/chat/completions": _Route(protocol.Chatting, functools.partial(generate, chat)),
            "/v1/completions": _Route(protocol.Completing, functools.partial(generate, completion)),
        }

    async def encode(method: Callable[..., Awaitable[dict[str, Any]]], body: protocol.Reading) -> Response:
        return await asyncio.to_thread(json_response, await method(model, body) | {"model": name})

    encoding = Encoding(metrics)
    if isinstance(model, Embedder):
        return {"/v1/embeddings": _Route(protocol.Embedding, functools.partial(encode, encoding.embed))}
    if isinstance(model, Classifier):
        reranking = _Route(protocol.Reranking, functools.partial(encode, encoding.rerank))
        routes = dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), reranking) if len(model.labels) == 1 else {}
        return routes | {"/v1/classify": _Route(protocol.Classifying, functools.partial(encode, encoding.classify))}
    raise InputError("only a model that was compiled from a checkpoint can be served; call any other in Python")
