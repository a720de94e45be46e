"""Tiny random embedding models and classifiers, and what transformers gives for each text alone."""

import json

import torch
import transformers

from scaledmm.checkpoints.choices import Choices
from scaledmm.checkpoints.tasks import texts

WORDS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *(f"w{index}" for index in range(5, 64))]
TEXTS = ["w5 w9 w20", "w7", " ".join(WORDS[5:45]), "", "w30 W31 w32 unknown w8", " ".join(WORDS[:8:-1] * 2)]
PAIRS = [("w5 w6", "w9 w20 w21"), (TEXTS[2], TEXTS[5]), ("w7", "w8")]
LONGEST = 48
_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 1}
_SIZES |= {"vocab_size": len(WORDS), "max_position_embeddings": 64}
_TOKENS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_DECODER = {"num_key_value_heads": 1, "head_dim": 32}
_BART = {"encoder_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_start_token_id": 2}
_BART |= {"encoder_ffn_dim": 96, "decoder_ffn_dim": 96}
FAMILIES = {
    "albert": {"embedding_size": 32},
    "bart": _BART,
    "bert": {},
    "deberta": {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "pooler_hidden_size": 64},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_buckets": 16}
    | {"share_att_key": True, "norm_rel_ebd": "layer_norm", "position_biased_input": False, "pooler_hidden_size": 64},
    "distilbert": {"hidden_dim": 96},
    "electra": {"embedding_size": 32},
    "fnet": {},
    "gemma3_text": _DECODER | {"use_bidirectional_attention": True, "sliding_window": 8},
    "gpt2": {"pad_token_id": None},
    "modernbert": {"num_hidden_layers": 2, "local_attention": 8, "cls_token_id": 0, "sep_token_id": 2},
    "mpnet": {},
    "qwen3": _DECODER,
    "roberta": {},
    "t5": {"d_kv": 32, "d_ff": 96, "num_decoder_layers": 1, "decoder_start_token_id": 1},
    "xlm-roberta": {},
}


def random_model(kind, model_class="AutoModel", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SIZES | _TOKENS | FAMILIES.get(kind, {}) | settings)
    model = getattr(transformers, model_class).from_config(config).eval().requires_grad_(False)
    for name, tensor in model.named_parameters():
        tensor.normal_(float("norm" in name.lower() and name.endswith("weight")), 0.15)
    return model


def save(folder, model, **settings):
    """With a vocab.txt and no tokenizer.json, as older checkpoints are."""
    model.save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    names = ["input_ids", *["token_type_ids"] * (model.config.model_type == "bert"), "attention_mask"]
    config = {"tokenizer_class": "BertTokenizer", "do_lower_case": False, "model_max_length": LONGEST}
    write(folder / "tokenizer_config.json", config | {"model_input_names": names} | settings)
    if model.config.model_type == "modernbert":  # transformers reads its tokenizer only from a tokenizer.json
        transformers.BertTokenizer.from_pretrained(folder).save_pretrained(folder)
    return folder


def write(path, document):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(document))


def add_modules(folder, *modules, first=""):
    """Each is the name of a class of sentence-transformers, and its config."""
    listed = [{"idx": 0, "path": first, "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate(modules, 1):
        listed.append({"idx": index, "path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if config is not None:
            write(folder / f"{index}_{kind}" / "config.json", config)
    write(folder / "modules.json", listed)
    return folder


def alone(model, folder, inputs, **options):
    """The first output of the model for each input, with no padding."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = model.encoder if type(model).__name__ == "T5Model" else model
    return [model(**tokenizer([each], truncation=True, return_tensors="pt", **options))[0][0] for each in inputs]


def in_eager(folder, task, **options):
    """The runtime's model, on the module that a compile would export."""
    choices = Choices.of(**options)
    return texts.quantised(texts.original(task, folder, choices), choices).in_eager()


def assert_close(got, wanted, tolerance=2e-5):
    wanted = torch.stack(wanted) if isinstance(wanted, list) else torch.as_tensor(wanted)
    torch.testing.assert_close(torch.from_numpy(got), wanted, atol=tolerance, rtol=0)
