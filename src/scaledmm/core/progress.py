"""Progress bars for a download and a compile, shown only on a terminal."""

from __future__ import annotations

import threading
from typing import Any

import tqdm  # type: ignore[import-untyped]

_FORMAT = "{desc:16} {percentage:3.0f}% |{bar:30}| {elapsed}"


class DownloadBar(tqdm.tqdm):
    """The hub's own bar shows in logs too, and when every file is there already."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": None, "leave": False, "delay": 1})


class Progress:
    def __enter__(self) -> Progress:
        # Left to ask for the size, tqdm draws nothing on a terminal that reports none.
        self._bar = tqdm.tqdm(total=100, bar_format=_FORMAT, leave=False, disable=None, ncols=70, nrows=24)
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
            self._bar.n = percent
            self._bar.set_description_str(name)

    def advance(self, percent: float) -> None:
        self._bar.update(min(percent, 100 - self._bar.n))

    def _tick(self) -> None:
        """Tracing and IREE report nothing as they go, so the clock shows that they are alive."""
        while not self._done.wait(1):
            self._bar.refresh()
