"""Published embedding models, classifiers and encoder-decoders, unquantised, against transformers."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import scaledmm

pytestmark = pytest.mark.exhaustive
TEXTS = ["A cat sleeps.", "", "Ünïcode, 漢字 and 🙂  ", "The interest rate rose, and the film was dull. " * 70]


@pytest.mark.parametrize(
    ("name", "longest"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", 256),
        ("sentence-transformers/all-mpnet-base-v2", 384),
        ("intfloat/e5-small-v2", 512),
    ],
)
def test_embeddings(name, longest):
    """Each model's card says that it takes the mean of the tokens, and normalises it."""
    tokenizer, original = transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModel.from_pretrained(name)
    with torch.no_grad():
        given = (tokenizer(text, truncation=True, max_length=longest, return_tensors="pt") for text in TEXTS)
        wanted = F.normalize(torch.cat([original(**each)[0].mean(1) for each in given]))
    torch.testing.assert_close(torch.from_numpy(scaledmm.from_pretrained(name).embed(TEXTS)), wanted, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "inputs", "labels"),
    [
        ("cross-encoder/ms-marco-MiniLM-L6-v2", [("What do cats do?", text) for text in TEXTS], ["LABEL_0"]),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", TEXTS, ["NEGATIVE", "POSITIVE"]),
    ],
    ids=["reranker", "classifier"],
)
def test_logits(name, inputs, labels):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), scaledmm.from_pretrained(name)
    original = transformers.AutoModelForSequenceClassification.from_pretrained(name).requires_grad_(False)
    wanted = torch.cat([original(**tokenizer([each], truncation=True, return_tensors="pt")).logits for each in inputs])
    torch.testing.assert_close(torch.from_numpy(model.classify(inputs)), wanted, atol=1e-4, rtol=0)
    assert model.labels == labels


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("google/flan-t5-small", "AutoModelForSeq2SeqLM"),
        ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq"),
        ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    ],
)
def test_greedy_tokens(name, kind):
    original, model = getattr(transformers, kind).from_pretrained(name), scaledmm.from_pretrained(name)
    if "whisper" in name:
        seconds = torch.arange(64000) / 16000
        sound = (2000 * seconds + 60 * (9 * seconds).sin()).sin() * (7 * seconds).sin().relu()
        given = transformers.AutoFeatureExtractor.from_pretrained(name)(sound, sampling_rate=16000, return_tensors="pt")
    else:
        text = "Translate to German: The house by the river is wonderful, but the garden is far too small."
        given = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    wanted = original.generate(**given, max_new_tokens=24, min_new_tokens=12, return_dict_in_generate=True).sequences
    got = model.generate(**given, max_new_tokens=24, min_new_tokens=12, return_dict_in_generate=True).sequences
    assert torch.equal(got, wanted)
    inputs = {**given, "decoder_input_ids": wanted} if original.config.is_encoder_decoder else {"input_ids": wanted}
    with torch.no_grad():
        torch.testing.assert_close(model(**inputs), original(**inputs).logits, atol=1e-3, rtol=0)
