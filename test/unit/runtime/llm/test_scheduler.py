"""The scheduler, over a step whose logits are a checksum of all that its cache holds for the token."""

import numpy as np
import pytest

from scaledmm.runtime.llm.scheduler import Scheduler
from scaledmm.runtime.llm.settings import Settings


class Summing:
    def __init__(self):
        self.cache, self.sizes, self.failing = np.full((3, 100), -1), [], False

    def __call__(self, inputs):
        ids, positions, sequences = (inputs[name] for name in ("input_ids", "positions", "sequences"))
        assert (np.diff(sequences) >= 0).all()
        self.cache[sequences, positions] = ids
        self.sizes.append(len(ids))
        if self.failing:
            raise KeyboardInterrupt
        return np.array([checksum(self.cache[sequences[i], : positions[i] + 1]) for i in inputs["wanted"]])


def checksum(text):
    return [float(text @ np.arange(1, len(text) + 1))]


def computed(scheduler, *texts):
    """The size of each step."""
    scheduler._logits.sizes.clear()
    assert scheduler.next_logits(texts).tolist() == list(map(checksum, texts))
    return scheduler._logits.sizes


def new(**settings):
    return Scheduler(Summing(), Settings(100, 1, (), None, **{"rows": 3, "chunk": 32} | settings))


A, B, C = np.random.default_rng(0).integers(1000, size=(3, 100))


def test_texts_of_different_lengths_share_their_steps():
    scheduler = new()
    assert computed(scheduler, A[:50], B[:3], C[:20]) == [32, 32, 9]
    assert computed(scheduler, C[:21], A[:51], B[:4]) == [3]
    assert computed(scheduler, B[:5], A[:52]) == [2]


def test_only_what_follows_the_common_prefix_is_computed():
    scheduler = new()
    computed(scheduler, A[:60])
    assert computed(scheduler, A[:70]) == [10]
    assert computed(scheduler, A[:70]) == [1]
    assert computed(scheduler, np.append(A[:60], B[:5])) == [5]


def test_no_prefix_is_evicted_while_a_row_is_free():
    scheduler, texts = new(), [np.append(A[:20], other[:30]) for other in (A[20:], B, C)]
    assert [sum(computed(scheduler, text)) for text in texts * 2] == [50, 50, 50, 1, 1, 1]
    assert computed(scheduler, np.append(A[:20], B[50:55])) == [5]  # in the row that has been idle longest
    assert [sum(computed(scheduler, text)) for text in texts[::-1]] == [1, 1, 30]


def test_a_conversation_is_not_evicted_for_its_first_token():
    scheduler = new()
    computed(scheduler, A[:60])
    computed(scheduler, np.append(A[:1], B[:9]))
    assert computed(scheduler, A[:61]) == [1]


@pytest.mark.parametrize(
    ("rewind", "kept", "steps"), [(10, 50, [1]), (10, 49, [32, 18]), (0, 60, [1]), (0, 59, [32, 28])]
)
def test_windows_and_recurrent_state_go_back_only_so_far(rewind, kept, steps):
    scheduler = new(rewind=rewind, rows=1)
    computed(scheduler, A[:60])
    assert computed(scheduler, np.append(A[:kept], B[0])) == steps


def test_a_text_is_computed_again_when_it_passes_the_switch():
    scheduler = new(switch=21)
    assert [computed(scheduler, A[:length])[0] for length in (20, 21, 22, 23)] == [20, 1, 22, 1]


@pytest.mark.parametrize(("rewind", "steps"), [(None, [20]), (0, [32, 28])])
def test_an_interrupted_step_is_not_trusted(rewind, steps):
    scheduler = new(rewind=rewind, rows=1)
    computed(scheduler, A[:40])
    scheduler._logits.failing = True
    with pytest.raises(KeyboardInterrupt):
        scheduler.next_logits([np.append(A[:40], B[:20])])
    scheduler._logits.failing = False
    assert computed(scheduler, A[:60]) == steps
