"""Published checkpoints from text to result, beside the library that each was published for."""

import functools

import numpy as np
import torch
import transformers
from whole_models import samples

import scaledmm
from scaledmm.evaluation.texts import sentences

_NEW_TOKENS = {"max_new_tokens": 32, "min_new_tokens": 32}  # so that both sides do the same work


def _embedder(name, model):
    from sentence_transformers import SentenceTransformer

    def cosine(ours, theirs):
        cosines = torch.cosine_similarity(torch.tensor(ours), torch.tensor(theirs))
        return f"cosine {cosines.mean():.4f}, at least {cosines.min():.4f}"

    return model.embed, SentenceTransformer(name, device="cpu").encode, sentences(64), cosine


def _largest_change(ours, theirs):
    return f"scores within {np.abs(np.ravel(ours) - np.ravel(theirs)).max():.3f}, of a span of {np.ptp(theirs):.1f}"


def _reranker(name, model):
    from sentence_transformers import CrossEncoder

    pairs = [("How is a name bound to an object?", passage) for passage in sentences(64)]
    return model.scores, CrossEncoder(name, device="cpu").predict, pairs, _largest_change


def _classifier(name, model):
    pipeline = transformers.pipeline("text-classification", name, device="cpu", top_k=None)

    def theirs(texts):
        found = ({each["label"]: each["score"] for each in row} for row in pipeline(texts, batch_size=8))
        return [[scores[label] for label in model.labels] for scores in found]

    return model.scores, theirs, sorted(sentences(64), key=len), _largest_change


def _same_tokens(ours, theirs):
    same = [np.cumprod(a == b) for a, b in zip(*(np.asarray(x)[:, -32:] for x in (ours, theirs)), strict=True)]
    return f"the first {np.sum(same, 1).mean():.0f} tokens are the same"


def _generator(kind, prefix, name, model):
    original = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    side = "right" if original.config.is_encoder_decoder else "left"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def generate(model, texts):
        tokens = model.generate(**tokenizer(texts, padding=True, return_tensors="pt"), **_NEW_TOKENS)
        tokenizer.batch_decode(tokens)
        return tokens

    texts = [prefix + text for text in sentences(4)]
    return functools.partial(generate, model), functools.partial(generate, original), texts, _same_tokens


def _transcriber(name, model):
    original = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    sounds = torch.cat([samples.speech(name, pattern) for pattern in ("Front_*.wav", "Rear_*.wav")])
    ours, theirs = (functools.partial(each.generate, language="en", **_NEW_TOKENS) for each in (model, original))
    return ours, theirs, sounds, _same_tokens


# Each gives our call and the library's, their inputs, and what describes the difference between their results.
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": _embedder,
    "sentence-transformers/all-mpnet-base-v2": _embedder,
    "intfloat/e5-small-v2": _embedder,
    "cross-encoder/ms-marco-MiniLM-L6-v2": _reranker,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": _classifier,
    "google/flan-t5-small": functools.partial(_generator, "AutoModelForSeq2SeqLM", "Translate to German: "),
    "openai/whisper-tiny": _transcriber,
    "distilbert/distilgpt2": functools.partial(_generator, "AutoModelForCausalLM", ""),
}


def add_options(parser):
    parser.add_argument("--models", nargs="+", default=[""], help="parts of their names (default: all)")
    parser.add_argument("--recipe", default="mxint8a8")
    parser.add_argument("--threads", nargs="+", type=int, default=[1])


def tasks(bench):
    """Speed over the model's own library in float32, for each number of threads, and the change in its results."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    yield ["", "One input", "A batch", "Beside the original"]
    for name in (name for name in MODELS if any(part in name for part in bench.models)):
        compile = functools.partial(scaledmm.from_pretrained, name, quantize=bench.recipe)
        speeds = []
        for threads in bench.threads:
            *calls, inputs, change = MODELS[name](name, bench.loaded(f"{name} {bench.recipe}", compile, threads))
            for call in calls:  # the first reads the weights and the tokenizer
                call(inputs[:1])
            for some in inputs[:1], inputs:
                ms = bench.race({side: functools.partial(call, some) for side, call in enumerate(calls)}, threads)
                speeds.append(float(ms[1] / ms[0]))
        results = functools.partial(_change, change, calls, inputs)
        found = bench.figures(f"change {name} {bench.recipe}", results)
        yield [name.partition("/")[2], tuple(speeds[::2]), tuple(speeds[1::2]), found]


def _change(describe, calls, inputs):
    return describe(*(call(inputs) for call in calls))
