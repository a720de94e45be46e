"""The scheduler of a compiled folder, which also makes its requests."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from scaledmm.core import versions
from scaledmm.core.signature import MAIN
from scaledmm.core.weights import Array
from scaledmm.errors import InputError, needing
from scaledmm.runtime import Model
from scaledmm.runtime.executable import Executable
from scaledmm.runtime.llm import sampling, settings
from scaledmm.runtime.llm.continuation import Continuation, Decode
from scaledmm.runtime.llm.generation import Generation
from scaledmm.runtime.llm.scheduler import Scheduler

if TYPE_CHECKING:
    from scaledmm.runtime.llm.text.detokenizer import Detokenizer
    from scaledmm.runtime.llm.text.grammars import Constraint, Vocabulary
    from scaledmm.runtime.llm.text.tokenizer import Tokenizer

_INPUTS = ("input_ids", "positions", "sequences", "wanted", "lengths")  # in order, since TOSA does not name them
_CPU_PROMPT_TOKENS = 64  # these take as long as a few decoded tokens, and still fill the matmuls' tiles


class Decoder(Scheduler):
    def __init__(self, executable: Executable) -> None:
        manifest = executable.folder.manifest
        step = functools.partial(_step if MAIN in manifest.functions else _fixed_steps, executable)
        prompt_tokens = _CPU_PROMPT_TOKENS if manifest.target.backend == "cpu" else None
        super().__init__(step, settings.of_folder(executable.folder), prompt_tokens)
        self.executable = executable

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        versions.require_tokenizers()
        with needing("text", "it"):
            from scaledmm.runtime.llm.text.tokenizer import Tokenizer
        return Tokenizer(self.executable.folder.contents)

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        with needing("json_schema", "it"):
            from scaledmm.runtime.llm.text.grammars import Vocabulary
        stop_tokens = [*self.tokenizer.stop_tokens, *self.settings.stop_tokens]
        return Vocabulary(self.tokenizer.core, self.settings.vocabulary, stop_tokens)

    def generation(self, given: Mapping[str, Any], limit: int | None, for_text: bool = False) -> Generation:
        """`limit` is the most new tokens if nobody sets that.

        Text also ends at the tokenizer's stop token, and, as in vLLM, not at the `max_length` that many checkpoints
        saved by accident.
        """
        stop_tokens = [*self.settings.stop_tokens, *(self.tokenizer.stop_tokens if for_text else ())]
        defaults = {"eos_token_id": stop_tokens, **self.settings.defaults}
        if for_text:
            defaults.pop("max_length", None)
        if limit is not None and "max_length" not in defaults:
            defaults.setdefault("max_new_tokens", limit)
        generation = Generation.of(given, defaults)
        generation.processors.check(self.settings.vocabulary)
        return generation

    def continuation(
        self,
        prompt: Array,
        generation: Generation,
        number: int = 0,
        decode: Decode | None = None,
        constraint: Constraint | None = None,
        kind: type[Continuation] = Continuation,
    ) -> Continuation:
        """`decode` and `constraint` stand in for the checkpoint's tokenizer and the generation's schema."""
        self.check(prompt)
        if generation.max_new_tokens != 0 and len(prompt) == self.settings.context:
            raise InputError(f"the prompt fills the model's context of {self.settings.context} tokens; shorten it")
        if generation.json_schema is not None:
            constraint = self.vocabulary.of_schema(generation.json_schema)
        decode = decode or (self.tokenizer.decode if generation.stop_strings else str)
        return kind(prompt, generation, self.settings.context, number, decode, constraint)

    def detokenizer(self, continued: Sequence[int] = ()) -> Detokenizer:
        return self.tokenizer.detokenizer(continued)

    def check(self, prompt: Array) -> None:
        context, vocabulary = self.settings.context, self.settings.vocabulary
        if not len(prompt):
            raise InputError("the prompt has no tokens; give it some text")
        if len(prompt) > context:
            raise InputError(f"the prompt has {len(prompt)} tokens, past the model's context of {context}; shorten it")
        if (outside := prompt[(prompt < 0) | (prompt >= vocabulary)]).size:
            raise InputError(f"the prompt holds {outside[0]}, outside the vocabulary of {vocabulary} tokens")

    def _step(self) -> None:
        if self.executable.state_is_lost:  # in a forked child
            self.executable.reset()
            self.forget()
        super()._step()

    def _best(self, inputs: Mapping[str, Array]) -> Array:
        if MAIN not in self.executable.folder.manifest.functions:
            return super()._best(inputs)
        found = _step(self.executable, inputs, greedy=True)
        return found if found.ndim == 1 else sampling.best(found)

    def save(self, path: str | os.PathLike[str]) -> None:
        Model(self.executable).save(path)


def _step(executable: Executable, inputs: Mapping[str, Array], greedy: bool = False) -> Array:
    """Format 1 has one sequence, and takes the position of its first token."""
    known = {**inputs, "position": inputs["positions"][:1]}
    tensors = [known[spec.name] for spec in executable.signature().inputs]
    found: Array = executable.run(tensors, checked=True, greedy=greedy)[0]
    return found


def _fixed_steps(executable: Executable, inputs: Mapping[str, Array]) -> Array:
    """The same step, as calls of static functions. Each call gives the logits of one of its tokens."""
    specs, total = executable.signature(settings.PREFILL).inputs, len(inputs["positions"])
    chunk, start, found = int(specs[0].shape[0] or 1), 0, {}
    while start < total:
        wanted = [int(index) for index in inputs["wanted"] if start <= index < start + chunk]
        function, stop = settings.PREFILL, start + chunk
        if stop > total or len(wanted) > 1:
            function, stop = settings.DECODE, start + 1
        chosen = next((index for index in wanted if index < stop), start)
        given = {name: values[start:stop] for name, values in inputs.items()} | {"wanted": np.array([chosen - start])}
        logits = executable.run([given[name] for name in _INPUTS[: len(specs)]], function=function)[0]
        if chosen in wanted:
            found[chosen] = logits
        start = stop
    return np.concatenate([found[int(index)] for index in inputs["wanted"]])
