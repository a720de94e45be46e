"""The scheduler of a compiled folder."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Mapping, Sequence

import numpy as np

from scaledmm.core.signature import MAIN
from scaledmm.core.weights import Array
from scaledmm.runtime import Model
from scaledmm.runtime.executable import Executable
from scaledmm.runtime.llm import settings
from scaledmm.runtime.llm.scheduler import Scheduler

_INPUTS = ("input_ids", "positions", "sequences", "wanted", "lengths")  # in order, since TOSA does not name them


class Decoder(Scheduler):
    """Call it with `turn` held."""

    def __init__(self, executable: Executable) -> None:
        step = _step if MAIN in executable.folder.manifest.functions else _fixed_steps
        super().__init__(functools.partial(step, executable), settings.of_folder(executable.folder))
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
