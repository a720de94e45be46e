"""Classify or score lines of text with a Hugging Face checkpoint, or with a folder compiled from one.

A tab parts a pair, such as a reranker's query and passage. Each line of the input gives one line of stdout: the best
label, a tab and its score, or the score alone if there is one label. Compiles are cached.

Example:
  echo "A fine film." | scaledmm classify distilbert/distilbert-base-uncased-finetuned-sst-2-english
"""

from __future__ import annotations

import argparse
import json
import warnings
from typing import Any

from scaledmm.cli.text import lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    lines.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print an object for each line, with every logit and score")


def run(arguments: argparse.Namespace) -> int:
    from scaledmm.runtime.texts import models, settings

    with lines.opened(arguments) as file:
        model = lines.model(arguments, "classification")

        def classify(group: list[str]) -> Any:
            if len(model.labels) == 1 and any(line.strip() and "\t" not in line for line in group):
                warnings.warn("a line has no tab, so it is scored as one text; a reranker needs a pair", stacklevel=1)
            return model.classify([settings.as_input(line, True) for line in group], **lines.prompt(arguments))

        for logits in lines.results(file, classify):
            for own, scores in zip(logits, models.ACTIVATIONS[model.activation](logits), strict=True):
                label, score = model.labels[own.argmax()], lines.shortest(scores)[own.argmax()]
                if arguments.json:
                    named = (dict(zip(model.labels, lines.shortest(x), strict=True)) for x in (own, scores))
                    print(json.dumps({"label": label, "score": score, "logits": next(named), "scores": next(named)}))
                else:
                    print(*[label] * (len(own) > 1), score, sep="\t")
    return 0
