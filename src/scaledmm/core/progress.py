"""Progress bars for a download and a compile, shown only on a terminal."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import tqdm  # type: ignore[import-untyped]

from scaledmm.core.garbage import full_collections_deferred

_DELAY = 1  # in seconds: quick work shows no bar
_FORMAT = "{desc:16} {percentage:3.0f}% |{bar:30}| {elapsed}"


class DownloadBar(tqdm.tqdm):
    """The hub's own bar shows in logs too, and when every file is there already."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": None, "leave": False, "delay": _DELAY})


class Progress:
    def __init__(self, format: str = _FORMAT) -> None:
        self._format = format

    def __enter__(self) -> Progress:
        # Left to ask for the size, tqdm draws nothing on a terminal that reports none.
        looks = {"bar_format": self._format, "ncols": 70, "nrows": 24, "leave": False}
        self._bar = tqdm.tqdm(total=100, disable=None, delay=_DELAY, miniters=0, mininterval=0, **looks)
        self._done = threading.Event()
        self._clock = threading.Thread(target=self._tick, daemon=True)
        self._clock.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._clock.join()
        self._bar.close()

    def stage(self, name: str, percent: float) -> None:
        if self._bar.n <= percent:
            self._bar.set_description_str(name, refresh=False)
            self._bar.update(percent - self._bar.n)

    def advance(self, percent: float) -> None:
        """The clock draws it."""
        self._bar.n = min(self._bar.n + percent, 100)

    def _tick(self) -> None:
        """Tracing and IREE report nothing as they go, so the clock shows that they are alive."""
        while not self._done.wait(0.5):
            self._bar.update(0)


_OF_COMPILE = ContextVar[Progress | None]("progress", default=None)
_COMPILE_STAGES = {
    "loading": 0,
    "tracing": 10,
    "lowering": 30,
    "checking sizes": 45,
    "writing weights": 55,
    "compiling": 85,
}
WEIGHTS_PERCENT = 29  # with the rounding of its parts, it stays short of the next stage


@contextlib.contextmanager
def compile_stage(name: str) -> Iterator[Progress]:
    """A part of a compile. The outermost such block owns the bar, which the others move on."""
    with contextlib.ExitStack() as stack:
        if (progress := _OF_COMPILE.get()) is None:
            stack.enter_context(full_collections_deferred())
            progress = stack.enter_context(Progress())
            stack.callback(_OF_COMPILE.reset, _OF_COMPILE.set(progress))
        progress.stage(name, _COMPILE_STAGES[name])
        yield progress
