"""A bundle's `__main__`: unpacks it, and runs its checks. It installs nothing."""

import lzma
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        zipfile.ZipFile(sys.argv[0]).extractall(name)
        wanted, found = Path(name, "python.txt"), f"{sys.version_info.major}.{sys.version_info.minor}"
        if wanted.exists() and wanted.read_text() != found:
            sys.exit(f"the bundle is for Python {wanted.read_text()}; build it again with --python {found}")
        for packed in Path(name).rglob("*.packed"):
            with lzma.open(packed) as source, packed.with_suffix("").open("wb") as file:
                shutil.copyfileobj(source, file, 1 << 24)
        # The script's folder comes first on the path, so the bundle's packages win over the machine's.
        command = [sys.executable, Path(name, "run.py"), *sys.argv[1:]]
        return subprocess.run(command, env=os.environ | {"PYTHONSAFEPATH": ""}).returncode


if __name__ == "__main__":
    sys.exit(main())
