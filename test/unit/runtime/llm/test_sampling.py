"""Choosing a token, against transformers' logits processors."""

import numpy as np
import pytest
import torch
import transformers

import scaledmm
from scaledmm.runtime.llm.sampling import Sampling

TEXT = np.array([1, 2, 1])


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p", "penalty"),
    [
        (1.0, 8, 1.0, 0.0, 1.0),
        (0.5, 4, 1.0, 0.0, 1.0),
        (2.0, 6, 0.7, 0.0, 1.0),
        (2.0, 8, 0.95, 0.5, 1.0),
        (2.0, 8, 1.0, 0.0, 3.0),
    ],
)
def test_sampling_has_transformers_distribution(temperature, top_k, top_p, min_p, penalty):
    logits = torch.tensor([[0.5, 2.0, -1.0, 1.5, 0.0, 1.0, -3.0, 0.25]])
    warpers = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    wanted = warpers(torch.from_numpy(TEXT[None]), logits).softmax(1)[0].numpy()
    sampling, random = Sampling(temperature, top_k, top_p, min_p, penalty), np.random.default_rng(0)
    shares = np.bincount([sampling.choose(logits[0].numpy(), TEXT, random) for _ in range(4000)], minlength=8) / 4000
    assert np.abs(shares - wanted).max() < 0.025
    assert not shares[wanted == 0].any()


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": np.nan},
        {"top_p": 0},
        {"top_k": 1.5},
        {"min_p": 2},
        {"repetition_penalty": 0},
    ],
)
def test_bad_sampling_settings(settings):
    with pytest.raises(scaledmm.InputError, match=next(iter(settings))):
        Sampling(**settings)


def test_logits_that_are_not_finite_give_no_token():
    with pytest.raises(scaledmm.InputError, match="not finite"):
        Sampling().choose(np.array([1.0, np.nan]), TEXT, np.random.default_rng(0))
