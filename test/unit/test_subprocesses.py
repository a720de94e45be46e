"""A child process lives no longer than its parent."""

import os
import select
import subprocess
import sys


def test_a_killed_parent_leaves_no_child_running(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    script = "from scaledmm import subprocesses; subprocesses.run(['sh', '-c', 'exec sleep 60 > pipe'])"
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) as parent, (tmp_path / "pipe").open() as pipe:
        parent.kill()
        assert select.select([pipe], [], [], 50)[0], "the child still holds the pipe open"
