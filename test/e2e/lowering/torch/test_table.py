"""Every row of the table of ops is held to eager, and so is a seeded part of the ops that decompose into rows.

tools/op_sweep.py runs all the samples.
"""

import random
from pathlib import Path

import pytest
import torch
from support.ops import cases, listing, sweep
from support.ops.own_samples import OWN

from scaledmm.importer import rewriting
from scaledmm.lowering.torch.table import ROWS, SECTIONS

ORDINARY = """pad.circular pad.reflect pad.replicate interpolate.bilinear interpolate.nearest interpolate.bicubic
    avg_pool2d max_pool2d adaptive_avg_pool1d unfold cross_entropy instance_norm prelu conv_transpose1d embedding_bag"""


def drawn(names, kind, count=1):
    return [case for name in names for entry in cases.entries(name) for case in cases.draw(entry, kind, count)]


def assert_right(outcomes):
    assert not {name: (o.verdict, o.detail) for name, o in outcomes.items() if o.verdict != sweep.RIGHT}


@pytest.mark.parametrize("section", SECTIONS)
def test_the_samples_of_each_row_reach_it_and_are_right(section, monkeypatch):
    kept = [each for each in rewriting.IMPORT if each.name != "skip-views"]  # an MLIR file keeps its copies too
    monkeypatch.setattr(rewriting, "IMPORT", kept)
    names = dict.fromkeys(name for row in SECTIONS[section] for name in row.samples)
    own = [case for name in names if name in OWN for case in own_cases(name)]
    outcomes = sweep.outcomes(own, functional="assignment" not in names) if own else {}
    if theirs := [first_with_elements(name) for name in names if name not in OWN]:
        outcomes |= sweep.outcomes(theirs, functional=True)
    assert_right(outcomes)
    reached = {name for outcome in outcomes.values() for name in outcome.rows}
    assert not [row.names[0] for row in SECTIONS[section] if row.names[0] not in reached]


def own_cases(name):
    """Each function once, at dynamic sizes."""
    return {case.name.rpartition("/")[2]: case for case in reversed(cases.draw(name, "dynamic", None))}.values()


def first_with_elements(name):
    entry = cases.entries(name)[0]
    every = cases.draw(entry, "float32", 12) or cases.draw(entry, "integer", 12)
    return max(every, key=lambda case: min([x.numel() for x in case.inputs], default=0))


@pytest.mark.parametrize("kind", cases.KINDS)
@pytest.mark.always("bfloat16", "dynamic", "edges", "big integers")
def test_a_seeded_part_of_the_other_ops(kind):
    names = random.Random(kind).sample(cases.reach(), len(cases.reach()))
    chosen = []
    while len(chosen) < 12:
        chosen += cases.draw(names.pop(), kind, 1)
    assert_right({name: each for name, each in sweep.outcomes(chosen).items() if each.verdict != sweep.UNTRACED})


def test_ordinary_ops():
    names = [f"nn.functional.{name}" for name in ORDINARY.split()] + [
        "argsort",
        "topk",
        "histc",
        "searchsorted",
        "unfold",
    ]
    assert_right(sweep.outcomes([first_with_elements(name) for name in names]))


def test_the_sweep_sees_a_small_fault():
    x = torch.tensor([1.0, 2.0, torch.nan])
    assert sweep.difference(x, x) is None
    for wrong in x * 1.001, x.nan_to_num(), x.double(), x[:2]:
        assert sweep.difference(wrong, x)


def test_each_op_has_one_row():
    names = [name for row in ROWS for name in row.names]
    assert len(names) == len(set(names))


def test_the_manual_lists_the_table():
    page = (Path(__file__).parents[4] / "docs" / "ops.md").read_text()
    assert listing.markdown() in page, "paste in what `tools/op_sweep.py --table` prints"
