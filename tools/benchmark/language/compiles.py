"""The time and the peak memory of a first `from_pretrained`, which compiles, and of a second, which does not."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from language import models, peers
from scaledmm.checkpoints.files.sources import weight_files

_SCRIPT = """
import json, sys, scaledmm
llm = scaledmm.from_pretrained(sys.argv[1], threads=int(sys.argv[3]), **json.loads(sys.argv[2]))
llm.generate([list(range(16))], 1)
"""


def start(bench):
    """A first start and a second. The random models are stored in 4 bits, unless --recipes quantises them."""
    stored = bench.model != "smollm2" and not bench.recipes
    folder = models.checkpoint(bench.model, bench.work, stored, bench.layers)
    size = sum(path.stat().st_size for path in weight_files(folder)) / 1e9
    yield ["Model", "Checkpoint, GB", "First start, s", "Its peak, GB", "Second start, s", "Its peak, GB"]
    for recipe in [] if bench.prepare else bench.recipes or ["" if stored else "mxfp4"]:
        with tempfile.TemporaryDirectory(dir=bench.work) as cache:
            choices = json.dumps(peers.choices(recipe or "None"))
            command = [sys.executable, "-c", _SCRIPT, str(folder), choices, str(bench.threads)]
            figures = [figure for _ in range(2) for figure in _watch(command, cache)]
        name = f"{bench.model}, {f'quantize={recipe}' if recipe else 'stored in 4 bits'}"
        yield [name, f"{size:.2f}", *(f"{figure:.1f}" for figure in figures)]


def _watch(command, cache):
    """Seconds, and the most memory that the process and IREE's compiler held together, mapped files included."""
    began, peak = time.perf_counter(), 0
    process = subprocess.Popen(command, env=os.environ | {"SCALEDMM_CACHE_DIR": cache})
    while process.poll() is None:
        peak = max(peak, _resident(process.pid))
        time.sleep(0.02)
    if process.returncode:
        raise SystemExit(f"{command} failed")
    return time.perf_counter() - began, peak / 1e9


def _resident(pid):
    try:
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:  # it has just ended
        return 0
    return pages * os.sysconf("SC_PAGESIZE") + sum(map(_resident, children))
