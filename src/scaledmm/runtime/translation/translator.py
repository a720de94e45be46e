"""The scheduler of an encoder-decoder. A request's source is encoded into the row that the request gets."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from scaledmm.core.weights import Array
from scaledmm.errors import InputError
from scaledmm.runtime.executable import Executable
from scaledmm.runtime.llm import settings
from scaledmm.runtime.llm.continuation import Continuation, Decode
from scaledmm.runtime.llm.decoder import Decoder
from scaledmm.runtime.llm.generation import Generation
from scaledmm.runtime.llm.requests import Scoring
from scaledmm.runtime.llm.scheduler import Inputs
from scaledmm.runtime.translation.speech import UNKNOWN

if TYPE_CHECKING:
    from scaledmm.runtime.llm.text.detokenizer import Detokenizer
    from scaledmm.runtime.llm.text.grammars import Constraint


class _Detecting(Continuation):
    """The logits after its first token choose its second, which is the language of the speech."""

    languages: Sequence[int] = ()

    def detect(self, languages: Sequence[int]) -> None:
        self.languages, self._later = sorted(set(languages)), (self.first_wanted, self.wants_only_the_best)
        self.text, self.first_wanted, self.wants_only_the_best = self._buffer[:1], 0, False

    def _take(self, results: Array, only_the_best: bool) -> None:
        if not self.languages:
            super()._take(results, only_the_best)
            return
        self._buffer[1], self.languages = self.languages[int(results[0, self.languages].argmax())], ()
        self.text, (self.first_wanted, self.wants_only_the_best) = self._buffer[: self.prompt_length], self._later


class Translator(Decoder):
    def __init__(self, executable: Executable) -> None:
        super().__init__(executable)
        assert self.settings.source is not None
        self.source = self.settings.source
        self._encoded: dict[int, Array | None] = {}  # the source that each row holds

    def forget(self) -> None:
        super().forget()
        self._encoded.clear()

    def continuation(
        self,
        prompt: Array,
        generation: Generation,
        number: int = 0,
        decode: Decode | None = None,
        constraint: Constraint | None = None,
        kind: type[Continuation] = _Detecting,
        start: Sequence[int] = (),
    ) -> Continuation:
        """`prompt` is the source. `start` is what the decoder gets after its first token."""
        source, given = self._checked(prompt), np.array([self.source.start, *start], np.int64)
        detects = self.source.speech is not None and UNKNOWN in start[:1]
        given[1 : 1 + detects] = 0
        request = super().continuation(given, generation, number, decode, constraint, kind)
        if self.source.speech and detects and isinstance(request, _Detecting):
            request.detect(list(self.source.speech.languages.values()))
        request.source = source
        return request

    def logits_from(self, source: Array, text: Array) -> Array:
        self.check(text)
        request = Scoring(text, 0, self.settings.vocabulary)
        request.source = self._checked(source)
        return self._scored([request])

    def detokenizer(self, continued: Sequence[int] = ()) -> Detokenizer:
        """The answer does not continue its source, and its special tokens only frame it."""
        return self.tokenizer.detokenizer(keeps_special=False)

    def _checked(self, source: Array) -> Array:
        """A copy, since it is read only when its turn comes."""
        if features := self.source.features:
            if source.shape != features or source.dtype.kind != "f":
                raise InputError(
                    f"this model takes the features of 30 seconds of sound, floats of shape {list(features)}, and not "
                    f"{source.dtype} {list(source.shape)}; cut the sound so, and give it to its feature extractor"
                )
            if not np.isfinite(source).all():
                raise InputError("the features hold a NaN or an infinity; check the sound that they were made of")
            return source.astype(np.float32)
        if len(source) > self.source.longest:
            raise InputError(f"the source has {len(source)} tokens, past the model's {self.source.longest}; shorten it")
        self.check(source)
        return source.astype(np.int64)

    def _admit(self) -> None:
        """What a row holds of a text is of use only after the same source."""
        super()._admit()
        for request, row in self._running.items():
            if self._encoded.get(row) is not request.source:
                self._rows.empty(row)

    def _run(self, pieces: Sequence[Any], step: Callable[[Inputs], Array]) -> Array:
        ends = np.zeros(self.settings.rows, np.int64)
        for row, request, *_ in pieces:
            if self._encoded.get(row) is not request.source:
                self._encoded[row] = None
                self.executable.run([request.source, np.array([row])], function=settings.ENCODE)
                self._encoded[row] = request.source
            ends[row] = (self.source.longest if self.source.features else len(request.source)) - 1
        return super()._run(pieces, lambda inputs: step({**inputs, "source_ends": ends[inputs["sequences"]]}))


def decoder_of(executable: Executable) -> Decoder:
    return (Translator if settings.of_folder(executable.folder).source else Decoder)(executable)
