"""What lit cannot show of `scaledmm-opt`: its failures and their exit statuses."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.specs import function, recorded

from scaledmm.cli import opt

VALID, INVALID, UNSUPPORTED = (function(recorded(name)) for name in ("tensorwise", "k_mismatch", "bias_int32"))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(text, *flags):
        monkeypatch.chdir(tmp_path)
        (tmp_path / "in.mlir").write_text(text)
        return opt.main(["in.mlir", *flags]), *capsys.readouterr()

    return run


def expecting(comment, text=INVALID):
    return text.replace("  %0 = ", f"  // {comment}\n  %0 = ")


def test_every_pass_has_a_lit_test():
    files = (Path(__file__).parents[2] / "lit").rglob("*.mlir")
    flags = {word for file in files for line in re.findall("RUN:.*", file.read_text()) for word in line.split()}
    assert [entry.name for entry in opt.PASSES if f"--{entry.name}" not in flags] == []


def test_the_passes_do_not_import_torch():
    code = "import sys, scaledmm.cli.opt, scaledmm.driver.passes; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.parametrize(("text", "status", "rule"), [(INVALID, 2, "R3"), (UNSUPPORTED, 3, "U5")])
def test_a_faulty_part_has_its_line_in_the_file_and_the_others_still_run(run, text, status, rule):
    whole = f"{VALID}// -----\n{text}// -----\n{VALID}"
    line = [number for number, content in enumerate(whole.splitlines(), 1) if "_scaled_mm" in content][1]
    found, output, errors = run(whole, "--describe-calls", "--split-input-file")
    assert (found, output.count('"scaledmm.matmul"')) == (status, 2)
    assert errors.startswith(f"in.mlir:{line}: error: {rule}: ")


@pytest.mark.parametrize(
    "text",
    [
        expecting("expected-error @+1 {{R3: the contracted}}"),
        expecting("expected-error-re @below {{{{[0-9]+}} against 32}}"),
        INVALID.replace("\n  return", " // expected-error {{R3}}\n  return"),
        INVALID.replace("\n  return", "\n  // expected-error @above {{R3}}\n  return"),
    ],
)
def test_an_expected_error_passes(run, text):
    assert run(text, "--verify-calls", "--verify-diagnostics") == (0, "", "")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (INVALID, "unexpected error: R3"),
        (expecting("expected-error @+2 {{R3}}"), "unexpected error: R3"),
        (expecting("expected-error @+1 {{R4}}"), 'expected error "R4" was not produced'),
        (expecting("expected-warning @+1 {{R3}}"), 'expected warning "R3" was not produced'),
        (expecting("expected-error @+1 {{R3}}", VALID), 'expected error "R3" was not produced'),
    ],
)
def test_any_other_error_or_none_fails(run, text, complaint):
    status, _, errors = run(text, "--verify-calls", "--verify-diagnostics")
    assert status == 1
    assert complaint in errors


def test_a_failure_leaves_the_output_file_alone(run, tmp_path):
    assert run(VALID, "--describe-calls", "-o", "out.mlir") == (0, "", "")
    assert run(INVALID, "--describe-calls", "-o", "out.mlir")[0] == 2
    assert '"scaledmm.matmul"' in (tmp_path / "out.mlir").read_text()


def test_a_missing_file_is_bad_input(capsys):
    assert opt.main(["missing.mlir"]) == 2
    assert "missing.mlir: No such file" in capsys.readouterr().err
