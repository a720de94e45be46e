"""Draws the chart of a JSON file that `chart` wrote: python tools/benchmark/language/drawing.py FILE"""

import json
import sys
from pathlib import Path

# The background is left clear. Each colour has a contrast of at least 4 to both white and GitHub's dark page.
_INK = "#757c85"
_STYLES = {"scaledmm": {"color": "#2678e0", "marker": "o"}, "ik_llama.cpp": {"color": "#c9600f", "marker": "s"}}
_LEGENDS = {"scaledmm": "scaledmm (* calibrated)", "ik_llama.cpp": "ik_llama.cpp, with an importance matrix"}
_PANELS = {"decode": "Decode, tokens a second", "prefill": "Prefill, tokens a second"}
_PLACES = (7, 0, "left"), (-7, 0, "right"), (0, 11, "center"), (0, -12, "center"), (6, 10, "left"), (6, -11, "left")


def draw(file, suffix=".svg"):
    import matplotlib
    from matplotlib.figure import Figure

    figures = json.loads(file.read_text())
    colours = dict.fromkeys(("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _INK)
    with matplotlib.rc_context(colours | {"font.size": 10, "svg.fonttype": "none", "svg.hashsalt": "scaledmm"}):
        figure = Figure((9, 4), layout="constrained")
        panels = dict(zip(_PANELS, figure.subplots(1, 2), strict=True))
        for name, axes in panels.items():
            _plot(axes, figures["points"], name)
        figure.suptitle(f"{figures['model'].rpartition('/')[2]} on {figures['threads']} threads: up and left is better")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
        figure.draw_without_rendering()
        for name, axes in panels.items():
            _label(axes, figures["points"], name)
        figure.savefig(file.with_suffix(suffix), transparent=True, metadata={"Date": None})


def _plot(axes, points, speed):
    for engine, style in _STYLES.items():
        own = [point for point in points if point["engine"] == engine]
        axes.scatter([each["kl"] for each in own], [each[speed] for each in own], label=_LEGENDS[engine], **style)
    distances = [point["kl"] for point in points]
    axes.set(xscale="log", xlim=(min(distances) / 2, max(distances) * 3), xlabel="KL from the original")
    axes.set(ylim=(0, 1.15 * max(point[speed] for point in points)), ylabel=_PANELS[speed])
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color=_INK, alpha=0.2)


def _label(axes, points, speed):
    """Each name takes the place around its point where it covers the fewest other points and names."""
    from matplotlib.transforms import Bbox

    centres = [axes.transData.transform((point["kl"], point[speed])) for point in points]
    taken = [Bbox([centre - 4, centre + 4]) for centre in centres]
    for point in points:
        name, colour = point["type"].replace(":self", "*"), _STYLES[point["engine"]]["color"]
        style = {"textcoords": "offset points", "va": "center", "color": colour, "in_layout": False}
        tries = [axes.annotate(name, (point["kl"], point[speed]), (x, y), ha=side, **style) for x, y, side in _PLACES]
        boxes = {label: label.get_window_extent() for label in tries}
        best = min(tries, key=lambda label: boxes[label].count_overlaps(taken) + (boxes[label].x0 < axes.bbox.x0))
        taken.append(boxes[best])
        for label in set(tries) - {best}:
            label.remove()


if __name__ == "__main__":
    draw(Path(sys.argv[1]))
