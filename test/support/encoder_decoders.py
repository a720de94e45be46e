"""Tiny random encoder-decoders, whose answers depend on their sources."""

import torch
import transformers
from support import text_models

_BART = text_models.FAMILIES["bart"] | {"decoder_layers": 2, "forced_eos_token_id": 2}
_T5 = text_models.FAMILIES["t5"] | {"relative_attention_max_distance": 20}
FAMILIES = {
    "bart": _BART | {"scale_embedding": True},
    "t5": _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "whisper": _BART | {"num_mel_bins": 16, "max_source_positions": 40, "max_target_positions": 64},
    "m2m_100": _BART,
    "marian": _BART,
    "mbart": _BART,
    "mt5": _T5 | {"num_hidden_layers": 2, "num_decoder_layers": 2},
    "pegasus": _BART,
}
SOURCES = torch.tensor([[9, 30, 12, 50, 41, 7, 2], [1, 1, 1, 1, 1, 1, 1], [44, 5, 2, 1, 1, 1, 1]])
SOURCES[1, 0] = 2  # a source of one token
_WHISPER = {"lang_to_id": {"<|en|>": 50, "<|fr|>": 51, "<|de|>": 52}, "task_to_id": {"transcribe": 53, "translate": 54}}
_WHISPER |= {"forced_decoder_ids": [[1, None], [2, 53]], "no_timestamps_token_id": 63, "is_multilingual": True}
_WHISPER |= {"decoder_start_token_id": 55, "suppress_tokens": [1, 63], "begin_suppress_tokens": [2], "max_length": 64}


def saved(kind, folder, **defaults):
    """transformers' model, with `defaults` in its generation_config.json."""
    model_class = "AutoModelForSpeechSeq2Seq" if kind == "whisper" else "AutoModelForSeq2SeqLM"
    model = text_models.random_model(kind, model_class, **FAMILIES[kind])
    tokens = {"pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": model.config.decoder_start_token_id}
    defaults = tokens | (_WHISPER if kind == "whisper" else {}) | defaults
    text_models.save(folder, model)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    text_models.write(folder / "generation_config.json", defaults)
    return getattr(transformers, model_class).from_pretrained(folder).requires_grad_(False)


def features(count):
    return 3 * torch.randn(count, 16, 80, generator=torch.Generator().manual_seed(0))
