"""Counts the FP8 and FP4 checkpoints whose configs scaledmm accepts, and says why it refuses the others.

    python tools/count_checkpoints.py FOLDER

FOLDER holds each checkpoint's NAME_config.json, and its NAME_hf_quant_config.json if it has one, as the folder
model_configs of github.com/ai-dynamo/aiconfigurator does. Each model is built at full size, without weights.
"""

from __future__ import annotations

import argparse
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import scaledmm
from scaledmm.checkpoints.models.screening import check_config

FILES = ("config.json", "hf_quant_config.json")
_FLOATS = re.compile(r'fp8|fp4|"type": "float"', re.IGNORECASE)


def quantised(folder: Path) -> Iterator[tuple[str, dict[str, Path]]]:
    """Each one's name, and its files by their usual names."""
    for path in sorted(set(folder.glob(f"*_{FILES[0]}")) - set(folder.glob(f"*_{FILES[1]}"))):
        name = path.name.removesuffix(f"_{FILES[0]}")
        files = {file: own for file in FILES if (own := folder / f"{name}_{file}").exists()}
        configs = [json.loads(file.read_bytes()) for file in files.values()]
        parts = [*configs, configs[0].get("text_config", {})]
        if _FLOATS.search(
            json.dumps([part.get(key) for part in parts for key in ("quantization_config", "quantization")])
        ):
            yield name, files


def refusal(files: dict[str, Path]) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        for name, path in files.items():
            shutil.copyfile(path, Path(folder, name))
        try:
            check_config(Path(folder), None)
        except scaledmm.Error as error:
            return str(error).replace(f"{folder}/", "")
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    if not (checkpoints := dict(quantised(parser.parse_args().folder))):
        parser.error("the folder holds no NAME_config.json of an FP8 or FP4 checkpoint")
    accepted = 0
    for name, files in checkpoints.items():
        accepted += (reason := refusal(files)) is None
        print(f"{name}: {reason or 'accepted'}", flush=True)
    print(f"{accepted} of {len(checkpoints)} accepted ({accepted / len(checkpoints):.0%})")


if __name__ == "__main__":
    main()
