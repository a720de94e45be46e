"""Language models whose steps are a Python function, so that a test of generating needs no compile."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tokenizers
import transformers

from scaledmm.core import records
from scaledmm.core.signature import MAIN
from scaledmm.runtime.llm.language_model import LanguageModel
from scaledmm.runtime.llm.settings import FILE, Settings

CHATML = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }} <tool_call></tool_call><|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | replace('/fast', '') }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{{ '<think>' if enable_thinking }}{% endif %}"
    "{# </think> #}"
)


class Steps:
    """Stands in for a compiled folder's executable. `predict` gives the logits after all that a row's cache holds."""

    state_is_lost = False

    def __init__(self, predict, settings, files):
        self.predict, self.cache, self.calls = predict, np.full((settings.rows, settings.context), -1), []
        manifest = SimpleNamespace(functions={MAIN: None}, target=SimpleNamespace(backend="cpu"))
        contents = {**files, FILE: json.dumps(records.encode(settings)).encode()}
        self.folder = SimpleNamespace(manifest=manifest, contents=contents, path=Path("model"))

    def signature(self):
        return SimpleNamespace(
            inputs=[SimpleNamespace(name=x) for x in ("input_ids", "positions", "sequences", "wanted")]
        )

    def run(self, inputs, checked, greedy=False):
        ids, positions, sequences, wanted = inputs
        assert (np.diff(sequences) >= 0).all()
        self.cache[sequences, positions] = ids
        self.calls.append(sequences.tolist())
        return [np.array([self.predict(self.cache[sequences[i], : positions[i] + 1]) for i in wanted], np.float32)]


def stub(predict, vocabulary, files=(), context=60, stop_tokens=(), pad_token=None, **settings):
    settings = Settings(context, vocabulary, stop_tokens, pad_token, **{"rows": 2} | settings)
    return LanguageModel(Steps(predict, settings, dict(files)))


def calls_of(llm):
    """The cache row of each token of each step so far."""
    return llm._decoder.executable.calls


def by_byte(template=CHATML, special=("<|im_start|>", "<|im_end|>"), plain=("<tool_call>", "</tool_call>")):
    """A token for each byte, and then the added ones. The last special one ends an answer."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(list(special))
    core.add_tokens(list(plain))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, eos_token=special[-1])


def files_for(tokenizer):
    config = {"chat_template": tokenizer.chat_template, **tokenizer.special_tokens_map}
    return {
        "tokenizer.json": tokenizer.backend_tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(config).encode(),
    }


def noise(vocabulary):
    """Logits that depend on every token of the text."""
    return lambda text: np.random.default_rng(text).standard_normal(vocabulary) * 3


def parrot(tokenizer, **settings):
    """Its answer to `say:TEXT` is TEXT, with each `^` as `<`. After any other message it writes noise."""
    core, size = tokenizer.backend_tokenizer, len(tokenizer)

    def predict(text):
        prompt, found, _ = core.decode(text.tolist(), False).rpartition("assistant\n")
        if not found or "say:" not in prompt:
            return noise(size)(text)
        said = prompt.rpartition("say:")[2].partition("<|im_end|>")[0].replace("^", "<")
        wanted, start = core.encode(f"{said}<|im_end|>").ids, len(core.encode(prompt + found).ids)
        return np.eye(size)[wanted[len(text) - start]] * 30

    return stub(predict, size, files_for(tokenizer), **{"context": 2000} | settings)
