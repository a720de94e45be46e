"""Tells whether weights have changed, as fast as memory gives them. These hashes do not withstand tampering."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from xxhash import xxh3_128_digest

_CHUNK_BYTES = 2**22  # long enough to be worth waking a thread


def of_buffers(buffers: Sequence[memoryview], threads: int) -> list[bytes]:
    """A digest for each buffer of bytes, which is the same on any number of threads."""
    chunks = [[each[at : at + _CHUNK_BYTES] for at in range(0, len(each), _CHUNK_BYTES)] for each in buffers]
    flat = list(itertools.chain.from_iterable(chunks))
    shares = min(threads, sum(map(len, buffers)) // _CHUNK_BYTES)
    found = iter(_in_shares(flat, shares) if shares > 1 else _digests(flat))
    return [b"".join(itertools.islice(found, len(each))) for each in chunks]


def _digests(chunks: Sequence[memoryview]) -> list[bytes]:
    return list(map(xxh3_128_digest, chunks))


def _in_shares(chunks: Sequence[memoryview], shares: int) -> list[bytes]:
    found, pending = [b""] * len(chunks), list(enumerate(chunks))

    def work() -> None:
        with contextlib.suppress(IndexError):
            while True:
                index, chunk = pending.pop()
                found[index] = xxh3_128_digest(chunk)

    helpers = []
    with contextlib.suppress(RuntimeError):  # a pool takes no work once the main thread has ended
        for _ in range(shares - 1):
            helpers.append(_pool(os.getpid()).submit(work))
    work()
    for helper in helpers:
        helper.result()
    return found


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a fork copies no thread."""
    return ThreadPoolExecutor(os.cpu_count(), "scaledmm-digests")
