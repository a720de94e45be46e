"""Choosing a token, against transformers' logits processors."""

import numpy as np
import pytest
import torch
import transformers
from support.language_models import stub

import scaledmm
from scaledmm.runtime.llm.processors import Processors
from scaledmm.runtime.llm.sampling import Sampling

TEXT = np.array([1, 2, 1])


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p", "penalty"),
    [
        (1.0, 8, 1.0, 0.0, 1.0),
        (0.5, 4, 1.0, 0.0, 1.0),
        (2.0, 5, 1.0, 0.0, 1.0),  # the fifth and the sixth are equal
        (2.0, 6, 0.7, 0.0, 1.0),
        (2.0, 8, 0.95, 0.5, 1.0),
        (2.0, 8, 1.0, 0.0, 3.0),
    ],
)
def test_sampling_has_transformers_distribution(temperature, top_k, top_p, min_p, penalty):
    logits = torch.tensor([[0.5, 2.0, -1.0, 1.5, 0.25, 1.0, -3.0, 0.25]])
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
    sampling, random = Sampling(temperature, top_k, top_p, min_p), np.random.default_rng(0)
    scores = Processors(repetition_penalty=penalty).applied(logits[0].numpy(), TEXT, len(TEXT), (), False)
    shares = np.bincount([sampling.choose(scores, random) for _ in range(4000)], minlength=8) / 4000
    assert np.abs(shares - wanted).max() < 0.025
    assert not shares[wanted == 0].any()


@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"suppress_tokens": [1]}], ids=str)
def test_logits_that_are_not_finite_give_no_token(options):
    with pytest.raises(scaledmm.InputError, match="not finite"):
        stub(lambda _: [1.0, np.nan], 2).generate([[0]], **options)
