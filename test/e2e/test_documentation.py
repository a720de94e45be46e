"""The examples of the manual run, and its links lead somewhere."""

import contextlib
import io
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import openai
import pytest
import transformers
from support import encoder_decoders, servers, text_models
from support.checkpoints import random_model

from scaledmm.cli.main import main

ROOT = Path(__file__).parents[2]
README, *_ = PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVED_AT = "http://127.0.0.1:8000/v1"
OF_OTHER_TASKS = ("embedding.md", "encoder-decoders.md")
SETTING_UP = ("python3 -m venv ", "pip install ", "test/run", "pytest ", ".ci/run")  # what runs these tests
# What torchao prints when the example imports it: about its enums and, on a first import, about a docstring.
TORCHAO_NOTICES = re.compile(r".*is an Enum subclass.*\n|.*torchao.*SyntaxWarning.*\n.*\n")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page, language="sh"):
    lines = "".join(blocks(page, language)).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines if not line.startswith(SETTING_UP)]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def readme_run(tmp_path_factory):
    """The README's Python in a process of its own, and the files that it leaves, which other pages use."""
    folder = tmp_path_factory.mktemp("readme")
    (folder / "example.py").write_text("\n".join(blocks(README, "python")))
    return folder, subprocess.run([sys.executable, "example.py"], cwd=folder, capture_output=True, text=True)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """One random layer with the real tokenizer. A folder of a hub id's name takes its place."""
    folder = tmp_path_factory.mktemp("hub")
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)
    tokenizer.save_pretrained(folder / CHECKPOINT)
    random_model("llama", num_hidden_layers=1, vocab_size=len(tokenizer)).save_pretrained(folder / CHECKPOINT)
    return folder / Path(CHECKPOINT).parent


def test_the_readme_s_example_prints_what_it_shows_and_no_warning(readme_run):
    def words(text):
        """The kernel and the target depend on the machine."""
        return re.sub(r"[\w-]+ \w+, fused|cpu:[\w-]+", "", text).split()

    _, done = readme_run
    assert (done.returncode, TORCHAO_NOTICES.sub("", done.stderr)) == (0, "")
    assert words(done.stdout) == words(blocks(README, "text")[0])
    assert blocks(README, "python")[0] in (ROOT / "examples/quickstart.py").read_text()


def test_the_readme_shows_the_example_that_embeds():
    assert (ROOT / "examples/embed_sentences.py").read_text().endswith(blocks(README, "py")[0])


@pytest.mark.exhaustive
def test_the_example_that_embeds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cat, kitten, rates = runpy.run_path(ROOT / "examples/embed_sentences.py")["embeddings"]
    assert cat @ kitten > 0.5 > 0.2 > cat @ rates


@pytest.mark.exhaustive
def test_the_readme_s_checkpoint_is_calibrated_evaluated_and_served(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    Path(checkpoint.name).symlink_to(checkpoint)
    *steps, serve = commands(README, "bash")
    assert [main(command[1:]) for command in steps] == [0, 0, 0]
    with servers.started(serve) as (_, url):
        assert [model.id for model in openai.OpenAI(base_url=url, api_key="none").models.list()] == ["smol"]


def stand_in_for_other_tasks():
    """Tiny models, in folders of the names that the pages on other tasks use."""
    embedder = text_models.save(Path("sentence-transformers/all-MiniLM-L6-v2"), text_models.random_model("bert"))
    text_models.add_modules(embedder, ("Pooling", {}))
    reranker = text_models.random_model("bert", "AutoModelForSequenceClassification", num_labels=1)
    text_models.save(Path("cross-encoder/ms-marco-MiniLM-L6-v2"), reranker)
    encoder_decoders.saved("t5", Path("google/flan-t5-small"))


def with_examples():
    """Those of the slowest pages are left to the exhaustive run, where other tests do the same."""
    for page in (page for page in PAGES if blocks(page, "python") or commands(page)):
        is_slow = page.name in ("tosa-state.md", "evaluating.md", "performance.md", "interpreting.md", *OF_OTHER_TASKS)
        yield pytest.param(page, id=page.name, marks=[pytest.mark.exhaustive] * is_slow)


@pytest.mark.parametrize("page", list(with_examples()))
def test_the_examples_of_a_page_run_in_order(page, readme_run, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(readme_run[0], tmp_path, dirs_exist_ok=True))
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))  # for the chat command
    Path(checkpoint.name).symlink_to(checkpoint)
    if page.name in OF_OTHER_TASKS:
        stand_in_for_other_tasks()
    source = "" if page == README else "\n".join(blocks(page, "python"))
    with contextlib.ExitStack() as stack:
        if page.name == "serving.md":
            source = source.replace(SERVED_AT, stack.enter_context(servers.started(commands(page)[0]))[1])
        Path("example.py").write_text(source)
        runpy.run_path("example.py", run_name="example")
    for command in (command for command in commands(page) if command[1] != "serve"):
        assert (main(command[1:]) if command[0] == "scaledmm" else subprocess.run(command).returncode) == 0, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"


def test_the_architecture_shows_real_ir(tmp_path, monkeypatch):
    page = ROOT / "docs/architecture.md"
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text(*blocks(page, "python"))
    runpy.run_path("example.py")
    assert main(commands(page)[0][1:]) == 0
    for shown, dump in zip(blocks(page, "mlir"), sorted(Path("stages").glob("?-*.mlir")), strict=True):
        for piece in re.split(r"[…\n]", shown):
            assert piece.strip() in dump.read_text(), dump.name
