"""SmolLM2's speed against its distance from the original, beside ik_llama.cpp: the figures as JSON, and their chart."""

import json

from harness import processor

from language import distances, drawing, ik_llama, models, peers, speeds

RECIPES = ("nvfp4a8:self", "mxfp4a8:self", "mxfp6a8:self", "mxint8a8", "fp8")


def chart(bench):
    """Every engine has an 8-bit head. The peer is timed with and without repacking, and its better speed counts."""
    if bench.ik_llama is None or bench.model != "smollm2":
        raise SystemExit("the chart is of smollm2, and needs --ik-llama with a built clone of ikawrakow/ik_llama.cpp")
    folder, points, engines = models.checkpoint("smollm2", bench.work), [], []
    for recipe in RECIPES if bench.recipes is None else bench.recipes:
        engine = peers.Ours(bench, folder, head="int8", **peers.choices(recipe))
        points.append({"engine": "scaledmm", "type": recipe, **distances.of(bench, engine, folder)})
        engines.append([engine])
    for kind in ik_llama.TYPES:
        forms = [ik_llama.IkLlama(folder, kind, bench, speeds.context(bench), repack) for repack in (False, True)]
        points.append({"engine": "ik_llama.cpp", "type": kind, **distances.of(bench, forms[0], folder)})
        engines.append(forms)
    best = speeds.best([engine for forms in engines for engine in forms], bench)
    for point, forms in zip(points, engines, strict=True):
        point["decode"], point["prefill"] = (float(max(best[form][i] for form in forms)) for i in range(2))
    figures = {"model": models.SMOLLM2, "processor": processor(), "threads": bench.threads, "points": points}
    if not bench.prepare:
        bench.output.with_suffix(".json").write_text(json.dumps(figures, indent=2) + "\n")
        drawing.draw(bench.output.with_suffix(".json"))
    yield ["Engine", "Type", "Perplexity", "KL", "Same top token", "Decode, tokens/s", "Prefill, tokens/s"]
    for point in points:
        figures = f"{point['perplexity']:.2f}", f"{point['kl']:.4f}", f"{point['agreement']:.1%}"
        yield [point["engine"], point["type"], *figures, point["decode"], point["prefill"]]
