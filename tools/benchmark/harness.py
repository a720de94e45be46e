"""What all benchmarks share: entrants that take turns, the files that are kept between runs, and the machine's name."""

import argparse
import json
import platform
import re
import shutil
import statistics
import time
from pathlib import Path

import numpy as np
import torch

import scaledmm
from scaledmm import targets
from scaledmm.driver import cache
from scaledmm.runtime import workers

_TURN_SECONDS = 0.03  # several times as long as the threads of the entrant before go on spinning


class Bench(argparse.Namespace):
    """A command's options, and what they govern."""

    def turns(self, entrants, measure, count=None):
        """Each entrant's least `measure`, which gives a time or `count` of them, over the rounds.

        They take turns, so that a noisy spell hits them all. While preparing, nothing is run and each time is 1.
        """
        if self.prepare:
            return dict.fromkeys(entrants, np.ones(count) if count else 1.0)
        rounds = [{name: measure(entrant) for name, entrant in entrants.items()} for _ in range(self.rounds)]
        return {name: np.min([each[name] for each in rounds], 0) for name in entrants}

    def race(self, entrants, threads=1):
        """Milliseconds of each entrant's median call, in its best round. An entrant is a call, or a list of them.

        One thread is timed by its CPU time, and more by the wall clock, for which the cores must be idle.
        """
        torch.set_num_threads(threads)
        clock = time.process_time if threads == 1 else time.perf_counter

        def turn(calls):
            times = []
            while sum(times) < _TURN_SECONDS:
                for call in calls if isinstance(calls, list) else [calls]:
                    start = clock()
                    call()
                    times.append(clock() - start)
            return 1e3 * statistics.median(times)

        return self.turns(entrants, turn)

    def kept(self, name, write, ours=True):
        """The folder that `write` filled. Ours is made again when scaledmm changes, and a peer's when it is deleted."""
        folder = self.work / re.sub(r"[^\w.]+", "-", name)
        stamp, version = folder / "made_by", cache.key(None) if ours else ""
        if not (stamp.exists() and (self.reuse or stamp.read_text() == version)):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            write(folder)
            stamp.write_text(version)
        return folder

    def compiled(self, name, compile):
        """The kept folder of the model that `compile` returns."""
        return self.kept(name, lambda folder: compile().save(folder / "model")) / "model"

    def loaded(self, name, compile, threads=1):
        return scaledmm.load(self.compiled(name, compile), threads)

    def figures(self, name, compute, ours=True):
        """Kept figures that do not depend on the clock, such as distances."""
        folder = self.kept(name, lambda folder: (folder / "figures.json").write_text(json.dumps(compute())), ours)
        return json.loads((folder / "figures.json").read_text())


def reading(file):
    """A call that reads a mapped file once, as fast as memory gives it."""
    return np.asarray(np.memmap(file, np.int32, "r", shape=(file.stat().st_size // 4,))).max


def processor():
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = named[1].strip() if named else platform.machine()
    return f"{workers.count(None)} cores of an {name} (`{targets.resolve('cpu').name}`)"
