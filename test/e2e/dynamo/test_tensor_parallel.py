import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "examples" / "tensor_parallel.py"


@pytest.mark.exhaustive
def test_two_gloo_processes_equal_one():
    """They also fill one cache at the same time, with the same entry."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    loopback = socket.if_indextoname(1)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": loopback, "WORLD_SIZE": "2"}
    processes = [
        subprocess.Popen(
            [sys.executable, EXAMPLE],
            env=os.environ | shared | {"RANK": rank, "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in "01"
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert re.search(r"all_reduce.* stays in PyTorch: it is a collective", outputs[0])
    assert "IREE runs 1 piece" in outputs[0] and "around the matmuls" not in outputs[0]
    # Each process rounds its part to bfloat16, and the sum is rounded once more.
    assert float(re.search(r"relative error (\S+)", outputs[0])[1]) < 2**-8
