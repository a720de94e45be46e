"""Has a language model's forms for next tokens record their commands on a GPU, and leave running them to the runtime.

The runtime hands a command buffer to the form's `recorder` and calls the form, which fills it. The commands name their
buffers, which the command buffer keeps alive, so it can run any number of times: `runtime/replays.py` makes it a graph.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from scaledmm.core.signature import SETTLE, UNCHECKED, Function, recorder
from scaledmm.driver.hal_text import FUNCTION, GRID, Writer, in_each_function

FLAGS = ("--iree-hal-indirect-command-buffers=false",)  # IREE makes no graph of one whose buffers are bound later
_SLOT, _COMMANDS = "@scaledmm_commands", "!hal.command_buffer"
_MUTABLE = re.compile(r"^  util\.global \w+ mutable (@\S+) : (\S+)", re.MULTILINE)
_GLOBAL = re.compile(r"util\.global\.(?:load|store %\S+,) (@\S+)")
_NEEDS_THE_HOST = re.compile(
    r"hal\.buffer\.(load|store)|util\.call|\bscf\.|\^bb|hal\.device\.queue\.(?!(de)?alloca<|barrier<|execute<)"
)
_CREATE = re.compile(r" *(%\S+) = hal\.command_buffer\.create ")
_QUEUED = re.compile(r"hal\.device\.queue\.(?:execute|dealloca)(<.* signal\(%[^)]+\)).*")
_COMMAND = re.compile(r" *hal\.command_buffer\.(\w+)<(%\S+) ")
_LENGTH = re.compile(r"(%[^\s,()\]]+)[\])] (?:pattern|flags)\(")


def record(hal: str, functions: Mapping[str, Function]) -> str:
    """Edits each such form that gives the same commands for the same shapes.

    A form does not if the host reads a result or branches, or if its state moves to a new buffer on some call.
    """
    mutable = dict(_MUTABLE.findall(hal))
    fences = [name for name, type in mutable.items() if type == "!hal.fence"]
    forms = {f"{name}$async": name for name, function in functions.items() if function.made_for in UNCHECKED}
    recorders: list[str] = []

    def edit(name: str, text: str) -> str:
        moving = set(_GLOBAL.findall(text)) & mutable.keys() - set(fences)
        if name not in forms or moving or _NEEDS_THE_HOST.search(text):
            return text
        recorders.append(recorder(forms[name]))
        return _recording(text)

    hal = in_each_function(hal, edit)
    end = max(found.end() for found in FUNCTION.finditer(hal))
    return hal[:end] + _entry_points(recorders, fences) + hal[end:]


def _recording(function: str) -> str:
    """The commands form one chain, as on a stream. In a graph, IREE starts a new chain at a barrier after nothing."""
    writer, lines, barrier = Writer(function), list[str](), ""
    for line in function.splitlines(keepends=True):
        command = _COMMAND.match(line)
        if created := _CREATE.match(line):
            line = f"    {created[1]} = util.global.load {_SLOT} : {_COMMANDS}\n"
            barrier = "" if any(_SLOT in each for each in lines) else _barrier(created[1])  # after the uploads
        elif command and command[1] in ("execution_barrier", "finalize"):
            continue
        elif command:
            sizes = GRID.search(line) or _LENGTH.search(line)
            assert sizes, line
            nonempty = writer.none_is_zero(sizes.groups())
            barrier = f"    scf.if {nonempty} {{\n{_barrier(command[2])}    }}\n" if nonempty else _barrier(command[2])
        lines += writer.take(), _QUEUED.sub(r'hal.device.queue.barrier\1 flags("None")', line)
        if not line.rstrip().endswith(("[", ",", "]")):  # a dispatch has a line for each binding
            lines.append(barrier)
            barrier = ""
    return "".join(lines)


def _barrier(commands: str) -> str:
    stages = 'source("Dispatch|Transfer|CommandRetire") target("CommandIssue|Dispatch|Transfer")'
    return f'    hal.command_buffer.execution_barrier<{commands} : {_COMMANDS}> {stages} flags("None")\n'


def _entry_points(recorders: list[str], fences: list[str]) -> str:
    """`SETTLE` waits until earlier calls have written the state, which they may do after they return."""
    writer = Writer("")
    forever = writer.value("arith.constant -1 : i32")
    for name in fences:
        fence = writer.value(f"util.global.load {name} : !hal.fence")
        status = writer.value(f'hal.fence.await until([{fence}]) timeout_millis({forever}) flags("None") : i32')
        writer.write(f'util.status.check_ok {status}, "an earlier call failed"')
    keep = f"(%commands: {_COMMANDS}) {{\n    util.global.store %commands, {_SLOT} : {_COMMANDS}\n"
    heads = [*(f'"{name}"{keep}' for name in recorders), f"{SETTLE}() {{\n{writer.take()}"]
    functions = "".join(f"  util.func public @{head}    util.return\n  }}\n" for head in heads)
    return f"  util.global private mutable {_SLOT} : {_COMMANDS}\n{functions}"
