"""Runs each test's RUN lines with the scaledmm-opt and filecheck that are installed beside lit."""

import os
import sys
import sysconfig
import tempfile
from pathlib import Path

import lit.formats

config = globals()["config"]
config.name = "scaledmm"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".py"]
config.excludes = ["lit.cfg.py"]
config.test_source_root = str(Path(__file__).parent)
config.test_exec_root = str(Path(tempfile.gettempdir(), f"scaledmm-lit-{os.getuid()}"))
config.environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), config.environment["PATH"]])
config.environment["OMP_NUM_THREADS"] = "1"
config.environment["SCALEDMM_CACHE_DIR"] = str(Path(config.test_exec_root, "cache"))
config.environment["SCALEDMM_CACHE_GB"] = "0"
config.environment["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
config.substitutions.append((r"\bFileCheck\b", "filecheck"))
config.substitutions.append(("%PYTHON", sys.executable))
