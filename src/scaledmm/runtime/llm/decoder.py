"""The scheduler of a compiled folder."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Mapping, Sequence

from scaledmm.core.weights import Array
from scaledmm.runtime import Model
from scaledmm.runtime.executable import Executable
from scaledmm.runtime.llm import settings
from scaledmm.runtime.llm.scheduler import Scheduler


class Decoder(Scheduler):
    """Call it with `turn` held."""

    def __init__(self, executable: Executable) -> None:
        super().__init__(functools.partial(_step, executable), settings.of_folder(executable.folder))
        self.executable, self.turn = executable, threading.Lock()

    def _assigned(self, texts: Sequence[Array]) -> list[tuple[int, int, int]]:
        if self.executable.state_is_lost:  # in a forked child
            self.executable.reset()
            self.forget()
        return super()._assigned(texts)

    def save(self, path: str | os.PathLike[str]) -> None:
        Model(self.executable).save(path)


def _step(executable: Executable, inputs: Mapping[str, Array]) -> Array:
    """Format 1 has one sequence, and takes the position of its first token."""
    known = {**inputs, "position": inputs["positions"][:1]}
    logits: Array = executable.run([known[spec.name] for spec in executable.signature().inputs], checked=True)[0]
    return logits
