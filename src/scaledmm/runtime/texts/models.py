"""What `from_pretrained` and `load` return for an embedding model, a classifier or a reranker."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from scaledmm.core.weights import Array
from scaledmm.errors import InputError
from scaledmm.runtime.artifact.folder import Folder, as_path
from scaledmm.runtime.artifact.safetensors import Contents
from scaledmm.runtime.executable import Executable
from scaledmm.runtime.texts import batches
from scaledmm.runtime.texts.settings import Settings
from scaledmm.runtime.texts.tokens import BadInput, Input, Reader, Tokens, TooLong


class TextModel:
    """It may be called from several threads.

    Attributes:
        max_length: The most tokens of one input, with its prompt and its special tokens.
        prompts: The checkpoint's prompts, by name.
    """

    def __init__(
        self,
        settings: Settings,
        files: Mapping[str, Contents],
        run: Callable[[Mapping[str, Array]], Array],
        compiled: Folder | None = None,
    ) -> None:
        """`run` takes a padded batch. An original that runs in eager has no `compiled` folder."""
        self._settings, self._reader, self._run, self._folder = settings, Reader(files, settings), run, compiled
        self.max_length, self.prompts = settings.longest, dict(settings.prompts)
        limits = batches.ON_A_GPU if compiled and compiled.manifest.target.backend != "cpu" else batches.ON_A_CPU
        self._limits = dataclasses.replace(limits, padding=0) if settings.pad_token is None else limits

    def count_tokens(
        self, inputs: Iterable[Input], *, prompt_name: str | None = None, prompt: str | None = None
    ) -> list[int]:
        """Of each input, with its prompt and its special tokens, before it is cut to `max_length`."""
        return [len(text.ids) for text in self._reader.read(inputs, self._prompt(prompt_name, prompt), cut=False)]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a folder, tokenizer included, for `scaledmm.load` and the commands."""
        assert self._folder is not None
        self._folder.copy_to(as_path(path))

    def __repr__(self) -> str:
        return f"<scaledmm {self._settings.task} model: width {self._settings.width}, at most {self.max_length} tokens>"

    def _tokens(
        self, inputs: Iterable[Input], prompt_name: str | None, prompt: str | None, truncate: bool
    ) -> list[Tokens]:
        texts = self._reader.read(inputs, self._prompt(prompt_name, prompt), truncate)
        for index, text in enumerate(texts):
            self._check(index, text)
        return texts

    def _results(self, texts: Sequence[Tokens]) -> Array:
        results = np.empty((len(texts), self._settings.width), np.float32)
        for rows in batches.by_length([len(text.ids) for text in texts], self._limits):
            results[rows] = self._run(batches.padded([texts[row] for row in rows], self._settings.pad_token or 0))
        return results

    def _check(self, index: int, text: Tokens) -> None:
        count, vocabulary = len(text.ids), self._settings.vocabulary
        if not count:
            raise BadInput(index, "is empty, and this model's tokenizer adds no token; leave it out")
        if count > self.max_length:
            raise TooLong(index, f"has {count} tokens, past the model's {self.max_length}; shorten it")
        for token in min(text.ids), max(text.ids):
            if not 0 <= token < vocabulary:
                raise BadInput(index, f"holds the token {token}, outside the vocabulary of {vocabulary}")

    def _prompt(self, name: Any, prompt: Any) -> str:
        if prompt is not None:
            if name is not None or not isinstance(prompt, str):
                raise InputError("give either prompt, which is a text, or prompt_name")
            return prompt
        name = self._settings.default_prompt if name is None else name
        if name is not None and name not in list(self.prompts):
            known = f"name one of {', '.join(self.prompts)}, or" if self.prompts else "it names none, so"
            raise InputError(f"the model has no prompt {name!r}; {known} give the prompt's own text")
        return self.prompts.get(name, "")


class Embedder(TextModel):
    """`width` is the size of an embedding."""

    @property
    def width(self) -> int:
        return self._settings.width

    def embed(
        self,
        texts: Iterable[Input],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate: bool = True,
    ) -> Array:
        """The float32 embeddings [texts, width], pooled and normalised as the checkpoint says.

        Args:
            texts: Each is a string, or else a list of token ids with their special tokens and no padding.
            prompt_name: Which of `prompts` goes before each string. By default, the checkpoint's choice, if it has one.
            prompt: Another text to put there.
            truncate: Whether a string is cut to `max_length` tokens, or refused for having more.
        """
        return self._results(self._tokens(texts, prompt_name, prompt, truncate))


class Classifier(TextModel):
    """A sequence classifier, or a reranker, which has one label."""

    @property
    def labels(self) -> list[str]:
        return list(self._settings.labels)

    @property
    def activation(self) -> str:
        """What the model's own library applies to the logits: "identity", "sigmoid", "softmax" or "tanh"."""
        return self._settings.activation

    def classify(
        self,
        inputs: Iterable[Input],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate: bool = True,
    ) -> Array:
        """The float32 logits [inputs, labels]. An input may be a pair of texts. The options are those of `embed`."""
        if isinstance(inputs, tuple) and len(inputs) == 2 and all(isinstance(each, str) for each in inputs):
            raise InputError("a tuple of two texts may be one input or two; give [(a, b)] for a pair, or else [a, b]")
        return self._results(self._tokens(inputs, prompt_name, prompt, truncate))

    def scores(self, inputs: Iterable[Input], **options: Any) -> Array:
        """As `classify`, with `activation` applied."""
        return ACTIVATIONS[self.activation](self.classify(inputs, **options))


def _softmax(logits: Array) -> Array:
    shares: Array = np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))
    return shares


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "identity": np.asarray,
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "softmax": _softmax,
    "tanh": np.tanh,
}
BY_TASK: dict[str, type[Embedder | Classifier]] = {"embedding": Embedder, "classification": Classifier}


def of_executable(executable: Executable, settings: Settings) -> Embedder | Classifier:
    def run(arrays: Mapping[str, Array]) -> Array:
        rows: Array = executable.run([arrays[spec.name] for spec in executable.signature().inputs])[0]
        return rows

    return BY_TASK[settings.task](settings, executable.folder.contents, run, executable.folder)
