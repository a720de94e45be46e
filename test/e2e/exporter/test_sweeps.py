"""A slice of the op sweep and of the composed programs, as TOSA in Arm's reference model.

tools/op_sweep.py and tools/program_sweep.py run more with --tosa.
"""

import pytest
import torch
import torch.nn.functional as F
from support.ops import cases, programs, sweep, verdicts

from scaledmm.exporter import rows

# Some rows of each file of rules, by the kind of their samples.
ROWS = {
    "edges": "round atan erfc isinf sort argmin",
    "integer": "bitwise_right_shift pow prod max.reduction_with_dim scatter_add",
    "bfloat16": "nn.functional.linear nn.functional.conv1d logcumsumexp index_add",
    "dynamic": "slice slice_scatter constant_pad_nd gather index_put mean cumsum bmm",
}


def assert_right(chosen):
    found = sweep.outcomes(chosen, functional=True, tosa=True)
    assert not {name: (o.verdict, o.detail) for name, o in found.items() if o.verdict != sweep.RIGHT}


@pytest.mark.parametrize("kind", ROWS)
def test_some_rows(kind):
    assert_right([cases.draw(name, kind, 1, tosa=True)[0] for name in ROWS[kind].split()])


def test_pools_and_convolutions():
    x = torch.randn(1, 4, 7, 9, generator=torch.Generator().manual_seed(0))
    wider = ((torch.cat([x, x[..., :3]], 3),),)
    functions = {
        "a divisor": (lambda x: F.avg_pool2d(x, 2, divisor_override=3), ()),
        "padded, in 1-d": (lambda x: F.avg_pool1d(x[0], 3, stride=2, padding=1), ()),
        "padded": (lambda x: [F.avg_pool2d(x, 3, 2, 1, count_include_pad=counts) for counts in (True, False)], ()),
        "cropped": (lambda x: F.max_pool2d(x[0] - 9, (2, 3), (2, 5), (0, 1)), ()),
        "depthwise": (lambda x: F.conv2d(x, x[0, :, :2, :6].reshape(8, 1, 2, 3), stride=2, padding=1, groups=4), wider),
        "grouped": (lambda x: F.conv2d(x, x[0, :, :2, :6].reshape(4, 2, 2, 3), x[0, :, 0, 0], 3, 0, 2, 2), ()),
    }
    assert_right([cases.Case(name, function, (x,), resized) for name, (function, resized) in functions.items()])


def test_a_wrong_rule_and_a_refusal_are_told_apart(monkeypatch):
    monkeypatch.setitem(rows._RULES, "ceil", rows._RULES["floor"])
    functions = {"ceil": torch.ceil, "bits": lambda x: x.view(torch.int32), "floor": torch.floor}
    chosen = [cases.Case(name, function, (torch.tensor([0.5]),)) for name, function in functions.items()]
    found = {name: each.verdict for name, each in sweep.outcomes(chosen, functional=True, tosa=True).items()}
    assert found == {"ceil": sweep.WRONG, "bits": sweep.REFUSED, "floor": sweep.RIGHT}


def test_random_programs():
    found = verdicts.judged(map(programs.draw, range(3)), tosa=True)
    assert not [f"{program}\n{verdict}: {detail}" for program, verdict, detail in found if verdict != verdicts.RIGHT]
