"""The child process of `Machine.python`. A file brings the script and its value, and takes back the outcome."""

import os
import pickle
import sys
from pathlib import Path

import scaledmm


def note(word):
    """Marks this moment in the stub driver's log."""
    with Path(os.environ["STUB_LOG"]).open("a") as log:
        print(word, file=log)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[2]))  # for `support`
    file = Path(sys.argv[1])
    script, value = pickle.loads(file.read_bytes())
    names, error = {"__name__": "script", "scaledmm": scaledmm, "note": note, "value": value}, None
    try:
        exec(script, names)
    except scaledmm.Error as raised:
        error = raised
    file.write_bytes(pickle.dumps((names.get("result"), error)))
