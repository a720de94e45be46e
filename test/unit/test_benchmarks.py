"""The benchmarks' harness, with nothing timed: what it keeps, and how it rewrites the manual."""

import importlib
import runpy
import shlex
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "tools/benchmark"
BLOCK = "<!-- benchmark {} -->\n| old |\n<!-- end -->\n"


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module


def test_each_table_of_the_manual_names_a_benchmark(tool):
    tables = runpy.run_path(FOLDER / "__main__.py")["TABLES"]
    named = {shlex.split(command)[0] for _, command in tool("manual").commands([])}
    assert "layers" in named and named <= tables.keys()


def test_one_table_is_rewritten_with_its_hardware(tool, tmp_path):
    manual, page = tool("manual"), tmp_path / "README.md"
    page.write_text(f"Before\n{BLOCK.format('speed 1b')}Between\n{BLOCK.format('speed 1b --eager')}")
    assert manual.commands(["speed 1b --eager"], tmp_path) == [(page, "speed 1b --eager")]
    with pytest.raises(SystemExit, match="no table's command starts with 'speed 1'"):
        manual.commands(["speed 1"], tmp_path)
    manual.rewrite(page, "speed 1b", [["Engine", "Speed"], ["ours", (1.234, 123.4)]])
    first, second = page.read_text().split("Between\n")
    assert "| Engine | Speed |\n| --- | ---: |\n| ours | 1.23 / 123 |\n\nMeasured on " in first and "(`cpu:" in first
    assert first.startswith("Before\n") and "old" not in first and second == BLOCK.format("speed 1b --eager")


def test_our_files_are_made_again_when_the_source_changes(tool, tmp_path, monkeypatch):
    harness, made = tool("harness"), []

    def ask(version, reuse=False):
        monkeypatch.setattr(harness.cache, "key", lambda options: version)
        for ours in True, False:
            harness.Bench(work=tmp_path, reuse=reuse).kept(f"{ours}", lambda folder: made.append(folder.name), ours)

    ask("first"), ask("first"), ask("second", reuse=True)
    assert made == ["True", "False"]
    ask("second")
    assert made == ["True", "False", "True"]


def test_preparing_calls_nothing(tool):
    assert tool("harness").Bench(prepare=True).turns({"ours": None}, pytest.fail) == {"ours": 1.0}
