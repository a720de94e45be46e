"""Prompts and streamed text, against transformers."""

import json

import numpy as np
import pytest
import tokenizers
import transformers
from support.checkpoints import edit_json, files_of, save_tokenizer

import scaledmm
from scaledmm.checkpoints.files.tokenizer import text_files
from scaledmm.runtime.llm.text.detokenizer import Detokenizer
from scaledmm.runtime.llm.text.tokenizer import Tokenizer

TEMPLATE = """{{ bos_token }}{{ sep_token }}{{ image_token }}
{% if documents is not none %}{{ documents | tojson(indent=1) }}{% endif %}
{% if tools is not none %}{{ tools | tojson }}{% endif %}
{% for message in messages %}
    {% generation %}<turn>{{ message | tojson }}{{ message.reasoning_content }}{% endgeneration %}{{ eos_token }}
    {% if loop.index == 3 %}{% break %}{% endif %}
{% endfor %}
{% if add_generation_prompt %}<turn>answer{% endif %}{% if enable_thinking is false %} at once{% endif %}"""
HELLO = [{"role": "user", "content": "Hello é"}]
HISTORY = [*HELLO, {"role": "assistant", "content": "Hi", "thinking": "hm", "tool_calls": None}, *HELLO, *HELLO]
TOOLS = [{"type": "function", "function": {"name": "add", "description": "a < b"}}]


def save_by_byte(folder, **config):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    by_byte = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    by_byte.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    by_byte.decoder = tokenizers.decoders.ByteLevel()
    by_byte.add_special_tokens(["<s>", "</s>"])
    by_byte.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>", **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def compiled(folder):
    """As a compile would store it."""
    (scratch := folder / "scratch").mkdir()
    return Tokenizer({name: path.read_bytes() for name, path in text_files(folder, scratch).items()})


def assert_transformers_ids(folder, **extra):
    ours, theirs = compiled(folder), transformers.AutoTokenizer.from_pretrained(folder)
    cases = [
        (HELLO, {}),
        (HISTORY, {"tools": TOOLS}),
        (HELLO, {"documents": [{"text": "x"}], "enable_thinking": False}),
    ]
    for messages, options in cases:
        wanted = theirs.apply_chat_template(messages, add_generation_prompt=True, **options, **extra)
        assert ours.encode_chat(messages, options) == wanted["input_ids"]
    assert ours.encode("a <s>b") == theirs.encode("a <s>b")


@pytest.mark.parametrize("where", ["file", "config", "named", "processor"])
def test_the_chat_template_gives_transformers_ids(where, tmp_path):
    named = [{"name": "tool_use", "template": f"with tools {TEMPLATE}"}, {"name": "default", "template": TEMPLATE}]
    only_here = {"258": {"content": "<turn>", "special": False}}
    template = {"config": TEMPLATE, "named": named}.get(where)
    save_by_byte(tmp_path, chat_template=template, added_tokens_decoder=only_here, sep_token="<|>", image_token="<i>")
    if where == "file":
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    if where == "processor":
        (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert_transformers_ids(tmp_path, **{"chat_template": TEMPLATE} if where == "processor" else {})


def test_a_tokenizer_s_class_decides_about_spaces(tmp_path):
    """Llama 2's tokenizer.json puts a space after each special token, and transformers' class does not."""
    letters = ["<unk>", "<s>", "</s>", "▁", *map(chr, range(33, 127))]
    old = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    old.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    )
    old.add_special_tokens(letters[:3])
    old.save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "chat_template": TEMPLATE}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert_transformers_ids(tmp_path)
    assert old.encode("a <s>b").ids != transformers.AutoTokenizer.from_pretrained(tmp_path).encode("a <s>b")


def test_a_tokenizer_with_code_of_its_own_is_refused(tmp_path):
    save_tokenizer(tmp_path)
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}, "trust_remote_code": True}
    edit_json(tmp_path / "tokenizer_config.json", lambda config: config.update(own))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(scaledmm.InputError, match=r"(?s)cannot load the tokenizer.*without tokenizer\.json"):
        compiled(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("template", "messages", "options", "message"),
    [
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", HELLO, {}, r"chat template failed.*unsafe"),
        ("{{ raise_exception('roles must alternate') }}", HELLO, {}, "roles must alternate"),
        ("{% if %}", HELLO, {}, "chat template failed"),
        (None, HELLO, {}, "no chat template"),
        ("{{ messages }}", HELLO, {"tools": TOOLS}, "takes no tools"),
        (TEMPLATE, HELLO, {"temprature": 1}, r"temprature is no option.*mean temperature\?.*enable_thinking"),
        ("{{ 1 }}", HELLO, {"continue_final_message": True}, "leaves out the last message"),
        (TEMPLATE, HELLO, {"tools": [len]}, "get_json_schema"),
        (TEMPLATE, "Hello", {}, "list of dicts"),
        (TEMPLATE, [], {}, "a list such as"),
        (TEMPLATE, [{"role": "user", "content": "\udcff"}], {}, "not valid UTF-8"),
    ],
)
def test_bad_conversations(template, messages, options, message, tmp_path):
    save_by_byte(tmp_path, chat_template=template)
    with pytest.raises(scaledmm.InputError, match=message):
        Tokenizer(files_of(tmp_path)).encode_chat(messages, options)


@pytest.mark.parametrize("content", ["It is ", [{"type": "text", "text": "It is "}]], ids=["text", "parts"])
@pytest.mark.parametrize("filter", ["string", "trim"])
def test_the_last_message_is_continued_as_by_transformers(filter, content, tmp_path):
    text = "(m.content if m.content is string else m.content[0].text)"
    save_by_byte(tmp_path, chat_template=f"{{% for m in messages %}}[{{{{ {text} | {filter} }}}}]{{% endfor %}}")
    messages, theirs = (
        [*HELLO, {"role": "assistant", "content": content}],
        transformers.AutoTokenizer.from_pretrained(tmp_path),
    )
    wanted = theirs.apply_chat_template(messages, continue_final_message=True, tokenize=False)
    assert Tokenizer(files_of(tmp_path)).render_chat(messages, {"continue_final_message": True}) == wanted


def test_characters_stream_whole_and_special_tokens_stay(tmp_path):
    save_by_byte(tmp_path)
    tokenizer = Tokenizer(files_of(tmp_path))
    detokenizer = tokenizer.detokenizer()
    assert list(filter(None, map(detokenizer.push, tokenizer.encode(" é<s>€")))) == [" ", "é", "<s>", "€"]


BYTES = [f"<0x{byte:02X}>" for byte in "é€\n".encode()]
DECODERS = {
    "bytes": (tokenizers.decoders.ByteLevel(), ["Ã", "©", "â", "Ĥ", "¬", "©â", "Ġa", "ï¿½"]),
    "fallback": (
        tokenizers.decoders.Sequence(
            [
                tokenizers.decoders.Replace("▁", " "),
                tokenizers.decoders.ByteFallback(),
                tokenizers.decoders.Fuse(),
                tokenizers.decoders.Strip(" ", 1),
            ]
        ),
        [*BYTES, "▁", "▁a", "\ufffd"],
    ),
    "metaspace": (tokenizers.decoders.Metaspace(), ["▁", "▁▁", "▁a"]),
    "wordpiece": (tokenizers.decoders.WordPiece(), ["##a", ".", "'", "n't"]),
    "suffix": (tokenizers.decoders.BPEDecoder(), ["a</w>", "</w>"]),
    "none": (None, ["a"]),
}


@pytest.mark.parametrize("kind", DECODERS)
def test_the_pieces_of_any_tokens_add_up_to_their_decoding(kind):
    decoder, names = DECODERS[kind]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({name: i for i, name in enumerate(["b", *names])}, "b"))
    core.add_special_tokens(["<s>"])
    if decoder:
        core.decoder = decoder
    for tokens in np.random.default_rng(0).integers(len(names) + 3, size=(300, 9)).tolist():  # one has no token
        for before in [], [0]:
            detokenizer = Detokenizer(core, before)
            pieces = [core.decode(before), *map(detokenizer.push, tokens), detokenizer.flush()]
            assert "".join(pieces) == core.decode(before + tokens, skip_special_tokens=False)
