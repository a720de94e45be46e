"""`/v1/embeddings`, `/v1/rerank` and `/v1/classify`."""

from __future__ import annotations

import asyncio
import base64
import secrets
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from scaledmm.core.weights import Array
from scaledmm.runtime.texts.models import ACTIVATIONS, Classifier, Embedder, TextModel
from scaledmm.runtime.texts.tokens import TooLong
from scaledmm.serving import limits, protocol
from scaledmm.serving.failures import Refusal
from scaledmm.serving.metrics import Metrics

_INPUTS_A_TURN = 64


class Encoding:
    """Requests take turns at the model, so a large one keeps nobody waiting long, and ends if its client leaves."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics, self._thread = metrics, ThreadPoolExecutor(1, "scaledmm-encoding")

    async def embed(self, model: Embedder, body: protocol.Embedding) -> dict[str, Any]:
        if body.dimensions not in (None, model.width):
            raise Refusal(f"this model's embeddings have {model.width} dimensions; leave that out", param="dimensions")
        rows, usage = await self._results(model, protocol.listed(body.input), body)
        encode = _base64 if body.encoding_format == "base64" else np.ndarray.tolist
        data = [{"object": "embedding", "index": index, "embedding": encode(row)} for index, row in enumerate(rows)]
        return {"object": "list", "data": data, "usage": usage}

    async def rerank(self, model: Classifier, body: protocol.Reranking) -> dict[str, Any]:
        texts = [each if isinstance(each, str) else each.text for each in body.documents]
        if len(body.query) * len(texts) > limits.BODY_BYTES:
            message = f"the query counts once for each document, which is past {limits.BODY_BYTES >> 20} MiB"
            raise Refusal(f"{message}; shorten it, or send fewer at a time", 413, "query")
        scores, usage = await self._results(model, [(body.query, text) for text in texts], body)
        results = [
            {"index": index, "relevance_score": float(scores[index, 0])}
            | ({"document": {"text": texts[index]}} if body.return_documents else {})
            for index in np.argsort(-scores[:, 0], kind="stable")[: body.top_n].tolist()
        ]
        return {"id": f"rerank-{secrets.token_hex(12)}", "results": results, "usage": usage}

    async def classify(self, model: Classifier, body: protocol.Classifying) -> dict[str, Any]:
        rows, usage = await self._results(model, protocol.listed(body.input), body)
        data = [
            {"index": index, "label": model.labels[row.argmax()], "probs": row.tolist(), "num_classes": len(row)}
            for index, row in enumerate(rows)
        ]
        return {"object": "list", "data": data, "labels": model.labels, "usage": usage}

    async def _results(
        self, model: TextModel, inputs: Sequence[Any], body: protocol.Reading
    ) -> tuple[Array, dict[str, int]]:
        """Embeddings, or a classifier's scores."""
        try:
            texts = await asyncio.to_thread(model._tokens, inputs, body.prompt_name, None, body.truncate)
        except TooLong as error:
            raise Refusal(str(error), code="context_length_exceeded") from None
        counts = [len(text.ids) for text in texts]
        self._metrics.prompt_tokens.inc(total := sum(counts))
        order, parts = np.argsort(counts), []
        for start in range(0, len(order), _INPUTS_A_TURN):
            group = [texts[index] for index in order[start : start + _INPUTS_A_TURN]]
            parts.append(await asyncio.wrap_future(self._thread.submit(model._results, group)))
        rows = np.concatenate(parts)[np.argsort(order)]
        activation = ACTIVATIONS[model.activation if isinstance(model, Classifier) else "identity"]
        return activation(rows), {"prompt_tokens": total, "total_tokens": total}


def _base64(row: Array) -> str:
    return base64.b64encode(row.astype("<f4").tobytes()).decode()
