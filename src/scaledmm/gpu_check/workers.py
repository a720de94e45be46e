"""Child processes for compiles and checks, so that no crash, hang or fault of a kernel reaches the next one."""

from __future__ import annotations

import multiprocessing
import queue
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from scaledmm.gpu_check.plans import Build
from scaledmm.runtime import workers

_MOST_COMPILES = 16
# Children are forked from a process that has imported torch, but has touched no GPU: a driver does not survive a fork.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["scaledmm.gpu_check.speed"])


class FailedError(Exception):
    pass


class Worker:
    """One child serves until a task fails, since a kernel's fault spoils the GPU's context. Then another starts."""

    def __init__(self) -> None:
        self._child: tuple[Any, Connection] | None = None

    def items(self, task: Callable[[], Iterable[Any] | None], deadline: float) -> Iterator[Any]:
        """What `task` yields there. Raises FailedError, or TimeoutError at the deadline."""
        if self._child is None:
            ours, theirs = _PROCESSES.Pipe()
            process = _PROCESSES.Process(target=_serve, args=(theirs,))
            process.start()
            theirs.close()
            self._child = process, ours
        process, pipe = self._child
        try:
            pipe.send(task)
            while pipe.poll(max(0, deadline - time.monotonic())):
                if (message := pipe.recv()) is None:
                    return
                if isinstance(message, FailedError):
                    raise message
                yield message
            raise TimeoutError
        except (EOFError, ConnectionError):
            process.join()
            self.stop()
            raise FailedError(f"the process ended with status {process.exitcode}") from None
        except BaseException:
            self.stop()
            raise

    def close(self) -> None:
        """Lets an idle child end by itself, and clean up."""
        if self._child:
            self._child[1].close()
            self._child[0].join(5)
        self.stop()

    def stop(self) -> None:
        child, self._child = self._child, None
        if child:
            child[0].kill()
            child[0].join(10)  # a process that hangs in a driver may never end


def _serve(pipe: Connection) -> None:
    while True:
        try:
            for item in pipe.recv()() or ():
                pipe.send(item)
            pipe.send(None)
        except EOFError:
            return
        except Exception as error:
            traceback.print_exc()
            sys.stderr.flush()
            pipe.send(FailedError(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"))


class Compiles:
    """Builds folders in the order given, on all cores but one. Leaving its block ends those that are under way."""

    def __init__(self, root: Path, builds: Mapping[str, Build], seconds: float) -> None:
        self._workers = [Worker() for _ in range(min(max(workers.count(None) - 1, 1), _MOST_COMPILES))]
        self._idle, self._threads = queue.SimpleQueue[Worker](), ThreadPoolExecutor(len(self._workers))
        for worker in self._workers:
            self._idle.put(worker)
        self._seconds = seconds
        self.futures: dict[str, Future[None]] = {
            name: self._threads.submit(self._build, build, root / name) for name, build in builds.items()
        }

    def _build(self, build: Build, folder: Path) -> None:
        folder.mkdir()
        worker = self._idle.get()
        try:
            list(worker.items(partial(build, folder), time.monotonic() + self._seconds))
        except TimeoutError:
            raise FailedError(f"no model after {self._seconds:.0f} s") from None
        finally:
            self._idle.put(worker)

    def __enter__(self) -> Compiles:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        while not all(future.done() for future in self.futures.values()):  # a thread may be starting its child
            for worker in self._workers:
                worker.stop()
            time.sleep(0.05)
        for worker in self._workers:
            worker.close()
