"""SmolLM2's speed against its distance from the original, beside ik_llama.cpp: the figures as JSON, and their chart."""

import hashlib
import json
import platform
import re
from pathlib import Path

import drawing
import ik_llama
import models
import peers
import quality
import speed

RECIPES = ("nvfp4a8:self", "mxfp4a8:self", "mxfp6a8:self", "mxint8a8", "fp8")


def table(arguments):
    """Every engine has an 8-bit head. The peer is timed with and without repacking, and its better speed counts."""
    if arguments.ik_llama is None or arguments.model != "smollm2":
        raise SystemExit("the chart is of smollm2, and needs --ik-llama with a built clone of ikawrakow/ik_llama.cpp")
    folder, points, engines = models.checkpoint("smollm2", arguments.work), [], []
    for recipe in RECIPES if arguments.recipes is None else arguments.recipes:
        engine = peers.Ours(folder, arguments.threads, head="int8", **peers.choices(recipe))
        points.append({"engine": "scaledmm", "type": recipe, **quality.of(engine, folder, arguments.text)})
        engines.append([engine])
    for kind in ik_llama.TYPES:
        forms = [
            ik_llama.IkLlama(folder, kind, arguments, speed.context(arguments), repack) for repack in (False, True)
        ]
        points.append({"engine": "ik_llama.cpp", "type": kind, **_kept_quality(forms[0], kind, folder, arguments)})
        engines.append(forms)
    if not arguments.no_timing:
        best = speed.best([engine for forms in engines for engine in forms], arguments)
        for point, forms in zip(points, engines, strict=True):
            point["decode"], point["prefill"] = (float(max(best[form][i] for form in forms)) for i in range(2))
    figures = {"model": models.SMOLLM2, "processor": _processor(), "threads": arguments.threads, "points": points}
    output = arguments.work / "untimed.json" if arguments.no_timing else arguments.output
    output.with_suffix(".json").write_text(json.dumps(figures, indent=2) + "\n")
    if not arguments.no_timing:
        drawing.draw(output.with_suffix(".json"))
    yield ["Engine", "Type", "Perplexity", "KL", "Same top token", "Decode, tokens/s", "Prefill, tokens/s"]
    for point in points:
        speeds = (f"{point[name]:.0f}" if name in point else "" for name in ("decode", "prefill"))
        distances = f"{point['perplexity']:.2f}", f"{point['kl']:.4f}", f"{point['agreement']:.1%}"
        yield [point["engine"], point["type"], *distances, *speeds]


def _kept_quality(engine, kind, folder, arguments):
    """The default text comes with Python, and changes with it."""
    text = hashlib.sha256(arguments.text.read_bytes()).hexdigest()[:16] if arguments.text else platform.python_version()
    path = arguments.work / f"{folder.name}-ik-{kind}-{text}.json"
    if not path.exists():
        path.write_text(json.dumps(quality.of(engine, folder, arguments.text)))
    return json.loads(path.read_text())


def _processor():
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return named[1] if named else platform.machine()
