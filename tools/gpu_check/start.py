"""Step two of the GPU check, as the bundle's `__main__`: unpacks it, and measures. It installs nothing.

python check.zip [--parts correctness speed tiles] [-o REPORT.md]
"""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        zipfile.ZipFile(sys.argv[0]).extractall(name)
        for wheel in Path(name).glob("*.whl"):
            if f"-cp{sys.version_info.major}{sys.version_info.minor}-" not in wheel.name:
                sys.exit(f"{wheel.name} is for another Python; build the bundle again with --python")
            zipfile.ZipFile(wheel).extractall(name)
        # The script's folder comes first on the path, so the bundle's packages win over the machine's.
        command = [sys.executable, Path(name, "run.py"), *sys.argv[1:]]
        return subprocess.run(command, env=os.environ | {"PYTHONSAFEPATH": ""}).returncode


if __name__ == "__main__":
    sys.exit(main())
