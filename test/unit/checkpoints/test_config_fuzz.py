"""Damaged configs are read, or refused with one of our errors. SCALEDMM_FUZZ_CASES makes the run longer."""

import contextlib
import copy
import json
import os
import random

import pytest
from support.checkpoints import edited, files_of, save_tokenizer

import scaledmm
from scaledmm.checkpoints.models.assembly import assemble
from scaledmm.runtime.llm.text.tokenizer import Tokenizer

CASES = int(os.environ.get("SCALEDMM_FUZZ_CASES", "60"))
VALUES = [None, True, False, 0, -1, 1, 3, 2**40, 10**30, 0.5, float("nan"), float("inf"), "", "x", "re:(", "*[", "\0"]
VALUES += [[], [[]], [None], [1, "a"], ["re:("], ["(?P<"], {}, {"": None}, {"type": []}, "{% if %}", "\ud800"]


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, (dict, list)):
            yield from places(child)


def damaged(text, chance):
    if chance.random() < 0.1:
        cut = chance.randrange(len(text))
        return text[:cut] + chance.randbytes(chance.randrange(3)) + text[cut + chance.randrange(9) :]
    document = json.loads(text)
    parent, key = chance.choice(list(places(document)))
    if chance.random() < 0.2:
        del parent[key]
    else:
        parent[key] = copy.deepcopy(chance.choice(VALUES))
    return json.dumps(document).encode()


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("compressed-tensors-nvfp4", "config.json"),
        ("compressed-tensors-fp8_block", "config.json"),
        ("transformers-fp8_finegrained", "config.json"),
        ("modelopt-nvfp4", "hf_quant_config.json"),
        ("quark-llama-mxfp4", "config.json"),
        ("torchao-qwen3-fp8_row", "config.json"),
        ("modelopt-llama-mixed", "hf_quant_config.json"),
        ("modelopt-fp8", "tokenizer_config.json"),
    ],
)
def test_damage_never_gives_another_exception(name, file, tmp_path):
    save_tokenizer(edited(name, tmp_path))
    text, chance, accepted = (tmp_path / file).read_bytes(), random.Random(name), 0
    for _ in range(CASES):
        (tmp_path / file).write_bytes(damaged(text, chance))
        with contextlib.suppress(scaledmm.InputError, scaledmm.UnsupportedProgramError):
            Tokenizer(files_of(tmp_path)).encode_chat([{"role": "user", "content": "w5"}], {})
            assemble(tmp_path, None, None)
            accepted += 1
    assert 0 < accepted < CASES
