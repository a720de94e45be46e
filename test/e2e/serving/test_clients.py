"""A compiled checkpoint behind the command, under other projects' clients and engines, and under a long mixed load."""

import json
import random
import re
import runpy
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx2
import openai
import pytest
import torch
import transformers
from support import servers
from support.checkpoints import random_model
from support.language_models import by_byte

import scaledmm

pytestmark = pytest.mark.exhaustive
TOKENIZER = by_byte()
MISSING = "it is in the extra `exhaustive`"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("serving"), random_model("llama", vocab_size=260, num_hidden_layers=1)
    model.save_pretrained(folder / "checkpoint")
    TOKENIZER.save_pretrained(folder / "checkpoint")
    scaledmm.from_pretrained(folder / "checkpoint").save(folder / "m")
    command = [Path(sys.executable).with_name("scaledmm"), "serve", folder / "m", "--threads", "1"]
    with servers.started(command) as (_, url):
        yield SimpleNamespace(url=url, original=model, checkpoint=folder / "checkpoint", compiled=folder / "m")


def greedy(model, text, count):
    prompt = torch.tensor([TOKENIZER.encode(text)])
    config = transformers.GenerationConfig(max_new_tokens=count, eos_token_id=TOKENIZER.eos_token_id)
    return TOKENIZER.decode(model.generate(prompt, config)[0, prompt.shape[1] :]).removesuffix(TOKENIZER.eos_token)


def test_lm_eval_scores_and_generates(served, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    lm_eval, datasets = (pytest.importorskip(name, reason=MISSING) for name in ("lm_eval", "datasets"))
    questions = [{"question": f"{a} and {a} make", "sum": f"{2 * a}", "choices": ["4", "six"]} for a in range(4)]
    data = {"custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(questions)}, "test_split": "test"}
    data |= {"doc_to_text": "question", "metric_list": [{"metric": "acc"}]}
    tasks = [
        data | {"task": "choose", "output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
        data
        | {"task": "write", "output_type": "generate_until", "doc_to_target": "sum"}
        | {"metric_list": [{"metric": "exact_match"}], "generation_kwargs": {"until": ["e"], "max_gen_toks": 9}},
    ]
    options = {"model": "m", "base_url": f"{served.url}/completions", "tokenizer": str(served.checkpoint)}
    samples = lm_eval.simple_evaluate("local-completions", options | {"num_concurrent": 2}, tasks, bootstrap_iters=0)
    for sample in samples["samples"]["choose"]:
        for (context, choice), (score, _) in zip(sample["arguments"], sample["filtered_resps"], strict=True):
            ids = torch.tensor(TOKENIZER.encode(context + choice))
            scores = served.original(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])
            assert score == pytest.approx(scores[-len(choice) :].sum().item(), abs=1e-3)
    written = [sample["filtered_resps"][0] for sample in samples["samples"]["write"]]
    assert written == [greedy(served.original, each["question"], 9).partition("e")[0] for each in questions]


def test_the_example_for_ray_serve(served, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    ray, serve = (pytest.importorskip(name, reason=MISSING) for name in ("ray", "ray.serve"))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    build = runpy.run_path(str(Path(__file__).parents[3] / "examples/ray_serve.py"))["build"]
    with ray.init("local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1"):
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(build({"folder": str(served.compiled)}))
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
        for text in "one", "two", "three":
            chunks = client.completions.create(model="model", prompt=text, max_tokens=9, stream=True)
            assert "".join(chunk.choices[0].text for chunk in chunks) == greedy(served.original, text, 9)
        serve.shutdown()


def mixed_load(url, answers, count):
    """Eight clients. `answers` has the greedy text of 8 tokens after each of some prompts. Gives the resident bytes."""
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes", "no"]}}}

    def one(number):
        draw, path = random.Random(number), "/v1/completions"
        prompt, kind = draw.choice(list(answers)), draw.choice(["whole", "streamed", "leaves", "bad", "held"])
        body = {"prompt": prompt, "max_tokens": 8, "temperature": 0}
        if kind == "whole":
            assert http.post(path, json=body).json()["choices"][0]["text"] == answers[prompt]
        elif kind == "streamed":
            *events, _ = re.findall("^data: (.*)", http.post(path, json=body | {"stream": True}).text, re.MULTILINE)
            assert "".join(json.loads(event)["choices"][0]["text"] for event in events) == answers[prompt]
        elif kind == "leaves":
            with http.stream("POST", path, json=body | {"stream": True, "max_tokens": 500, "temperature": 1}) as reply:
                next(reply.iter_lines())
        elif kind == "bad":
            bad = draw.choice([json.dumps(body)[:-3], json.dumps(body | {"prompt": "a b" * 10**4}), '{"prompt": [-1]}'])
            assert http.post(path, content=bad).status_code == 400
        else:
            body = {"messages": [{"role": "user", "content": f"{number} <|im_end|>"}], "response_format": schema}
            (choice,) = http.post("/v1/chat/completions", json=body).json()["choices"]
            assert choice["message"]["content"] in ('"yes"', '"no"')

    with httpx2.Client(base_url=url.removesuffix("/v1"), timeout=300) as http, ThreadPoolExecutor(8) as pool:
        list(pool.map(one, range(count)))
        return float(re.findall(r"^process_resident_memory_bytes (.*)", http.get("/metrics").text, re.MULTILINE)[0])


def test_no_good_request_fails_among_bad_ones_and_memory_stays_flat(served):
    answers = {text: greedy(served.original, text, 8) for text in ("a", "Hello there", "long " * 40)}
    before = mixed_load(served.url, answers, 400)
    assert mixed_load(served.url, answers, 1600) < before + (8 << 20)
