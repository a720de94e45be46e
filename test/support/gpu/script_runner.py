"""The child process of `Machine.python`. A file brings the script and its value, and takes back the outcome."""

import contextlib
import ctypes
import os
import pickle
import sys
from pathlib import Path

import scaledmm


def note(word):
    """Marks this moment in the stub driver's log."""
    with Path(os.environ["STUB_LOG"]).open("a") as log:
        print(word, file=log)


def allocated():
    """The stub's count of the bytes that are allocated, which it holds to 2 GiB."""
    return ctypes.c_size_t.from_address((1 << 37) + 8)


@contextlib.contextmanager
def leaving_free(size):
    """As if another process took the rest of the GPU's memory."""
    taken = (2 << 30) - size - allocated().value
    allocated().value += taken
    try:
        yield
    finally:
        allocated().value -= taken


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[2]))  # for `support`
    file = Path(sys.argv[1])
    script, value = pickle.loads(file.read_bytes())
    names, error = {"__name__": "script", "scaledmm": scaledmm, "note": note, "value": value}, None
    names |= {"allocated": allocated, "leaving_free": leaving_free}
    try:
        exec(script, names)
    except scaledmm.Error as raised:
        error = raised
    file.write_bytes(pickle.dumps((names.get("result"), error)))
