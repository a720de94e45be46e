"""Each family's way to reason and to call a tool, whole and a character at a time."""

import contextlib
import itertools

import pytest

from scaledmm.serving.chat import parsers
from scaledmm.serving.chat.tool_calls import SYNTAXES, Call, syntax_of

TOOLS = {"f": {"properties": {"n": {"type": "integer"}, "s": {"anyOf": [{"type": "string"}, {"type": "null"}]}}}}
CALL, JSON = Call("f", {"n": 1, "s": "2"}), '{"n": 1, "s": "2"}'
DSML = (
    '<!DSML!%s>\n<!DSML!invoke name="f">\n<!DSML!parameter name="n" string="false">1</!DSML!parameter>\n'
    '<!DSML!parameter name="s" string="true">2</!DSML!parameter>\n</!DSML!invoke>\n</!DSML!%s>'
)
DEEPSEEK = "<!tool~calls~begin!><!tool~call~begin!>%s<!tool~call~end!><!tool~calls~end!>"
ANSWERS = [
    ("Hermes", f'<think>\nhm\n</think>\n\n<tool_call>\n{{"name": "f", "arguments": {JSON}}}\n</tool_call>'),
    (
        "Qwen3.5",
        "<think>hm</think><tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n<parameter=s>\n2\n</parameter>\n"
        "</function>\n</tool_call>",
    ),
    (
        "GLM",
        "\n<think>hm</think>\n<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>1</arg_value>"
        "<arg_key>s</arg_key><arg_value>2</arg_value></tool_call>",
    ),
    (
        "MiniMax",
        '<minimax:tool_call>\n<invoke name="f">\n<parameter name="n">1</parameter>\n<parameter name="s">2</parameter>\n'
        "</invoke>\n</minimax:tool_call>",
    ),
    ("Mistral", f"[THINK]hm[/THINK][TOOL_CALLS]f[ARGS]{JSON}"),
    ("Mistral", f"[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{JSON}"),
    ("Mistral", f'[TOOL_CALLS][{{"name": "f", "arguments": {JSON}}}]'),
    ("Gemma 4", '<|channel>thought\nhm<channel|><|tool_call>call:f{n:1,s:<|"|>2<|"|>}<tool_call|>'),
    (
        "Kimi",
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{JSON}"
        "<|tool_call_end|><|tool_calls_section_end|>",
    ),
    ("DeepSeek-V3", DEEPSEEK % f"function<!tool~sep!>f\n```json\n{JSON}\n```"),
    ("DeepSeek-V3", DEEPSEEK % f"f<!tool~sep!>{JSON}"),
    ("DeepSeek-V3.2", DSML % (("function_calls",) * 2)),
    ("DeepSeek-V4", DSML % (("tool_calls",) * 2)),
    (
        "gpt-oss",
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>commentary to=functions.f "
        f"<|constrain|>json<|message|>{JSON}",
    ),
    ("gpt-oss", f" to=functions.f<|channel|>commentary json<|message|>{JSON}<|call|>"),
    ("Llama 3", f'{{"name": "f", "parameters": {JSON}}}'),
    ("Llama 3", f'<|python_tag|>{{"name": "f", "parameters": {JSON}}}'),
]


def parts(template, answer, prompt=""):
    syntax = syntax_of(template)

    def read(text):
        with contextlib.suppress(ValueError):
            return [call for call in syntax.read(text, TOOLS) if call.name in TOOLS]
        return []

    def joined(pieces):
        parser = parsers.parser(template, prompt, syntax, read)
        found = [part for piece in [*pieces, None] for part in parser.parts(piece or "", piece is None)]
        for kind, group in itertools.groupby(found, lambda part: None if isinstance(part, Call) else part[0]):
            group = list(group)
            yield from [(kind, "".join(text for _, text in group))] if kind else group

    whole = list(joined([answer]))
    assert list(joined(answer)) == whole
    return whole


@pytest.mark.parametrize(("family", "answer"), ANSWERS, ids=[family for family, _ in ANSWERS])
def test_each_family(family, answer):
    """A template holds the markers that its model writes."""
    answer = answer.replace("!", "\uff5c").replace("~", "\u2581")
    template = answer + "<|start_header_id|>" * (family == "Llama 3")
    assert syntax_of(template) is SYNTAXES[family]
    assert parts(template, answer) == [("reasoning", "hm")] * ("hm" in answer) + [CALL]


@pytest.mark.parametrize(
    ("template", "answer"),
    [
        ("<tool_call></think>", " A <think> tag, or <tool \n"),
        ("<tool_call>", '<tool_call>{"name": "g"}</tool_call>'),
        ("<tool_call>", '<tool_call>{"name": "f", "argu'),
        ("<|start_header_id|>", '{"city": "Paris"} is JSON'),
        ("<|start_header_id|>", 'Call {"name": "f"}'),
        ("<|channel|>", "No header"),
    ],
)
def test_what_is_no_call_is_content(template, answer):
    assert parts(template, answer) == [("content", answer)]


def test_a_prompt_may_open_the_reasoning():
    assert parts("</think>", "hm\n</think>\n\nYes", "<think>\n") == [("reasoning", "hm"), ("content", "Yes")]
    answer = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>Yes"
    assert parts("<|channel|>", answer) == [("reasoning", "hm"), ("content", "Yes")]
