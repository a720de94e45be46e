"""Embeddings, reranking and classifying over HTTP, against transformers."""

import openai
import pytest
import torch
import transformers
from support.servers import serving
from support.text_models import LONGEST, TEXTS, alone, in_eager, random_model, save

CLASSIFIER = "AutoModelForSequenceClassification"


def test_embeddings(tmp_path):
    model, texts = random_model("bert"), TEXTS * 12  # more than one turn
    wanted = torch.stack([states.mean(0) for states in alone(model, save(tmp_path, model), TEXTS)]).repeat(12, 1)
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path)(texts, truncation=True).input_ids
    with serving(in_eager(tmp_path, "embedding")) as server:
        create = server.openai.embeddings.create
        for reply in create(model="m", input=texts), create(model="m", input=ids, encoding_format="float"):
            torch.testing.assert_close(torch.tensor([each.embedding for each in reply.data]), wanted)
            assert reply.usage.prompt_tokens == sum(map(len, ids))
        for options, message in (
            ({"input": "w5", "dimensions": 8}, "have 64 dimensions"),
            ({"input": texts, "extra_body": {"truncate": False}}, f"input 5 has .* past the model's {LONGEST}"),
            ({"input": [[5, 99], [5]]}, "input 0 holds the token 99, outside the vocabulary"),
            ({"input": []}, "input"),
        ):
            with pytest.raises(openai.BadRequestError, match=message):
                create(model="m", **options)
        with pytest.raises(openai.NotFoundError, match="takes POST at /v1/embeddings"):
            server.openai.completions.create(model="m", prompt="w5")


def test_reranking(tmp_path):
    model, texts = random_model("bert", CLASSIFIER, num_labels=1), TEXTS[:3]
    wanted = torch.cat(alone(model, save(tmp_path, model), [("w5 w6", text) for text in texts])).sigmoid().topk(2)
    with serving(in_eager(tmp_path, "classification")) as server:
        body = {"query": "w5 w6", "documents": [{"text": texts[0]}, *texts[1:]], "top_n": 2}
        results = server.http.post("/v1/rerank", json=body).json()["results"]
        repeated = server.http.post("/v1/rerank", json={"query": " " * 10**4, "documents": ["w5"] * 2000})
        assert repeated.status_code == 413
    assert [(each["index"], each["document"]["text"]) for each in results] == [(i, texts[i]) for i in wanted.indices]
    torch.testing.assert_close(torch.tensor([each["relevance_score"] for each in results]), wanted.values)


def test_classifying(tmp_path):
    model = random_model("bert", CLASSIFIER, num_labels=3)
    wanted = torch.stack(alone(model, save(tmp_path, model), TEXTS)).softmax(1)
    with serving(in_eager(tmp_path, "classification")) as server:
        data = server.http.post("/v1/classify", json={"input": TEXTS}).json()["data"]
        assert server.http.post("/v1/rerank", json={}).status_code == 404
    assert [each["label"] for each in data] == [f"LABEL_{index}" for index in wanted.argmax(1)]
    torch.testing.assert_close(torch.tensor([each["probs"] for each in data]), wanted)
