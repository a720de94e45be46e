"""Keeps the bodies of CPU kernels from the passes that IREE runs on the host's code.

Those change nothing in a body, yet each walks and verifies it, and the bodies are most of a module. So a body gives way
to one op that uses all that it uses, and takes that op's place again where the compile stops halfway. IREE has by then
rewritten how the kernel gets its arguments, and only IREE can parse the result, so this works on text.
"""

from __future__ import annotations

import re

_KERNEL = re.compile(
    r'^      "func\.func"\(\).*sym_name = "(?P<name>\w+)".*\n      \^bb0\((?P<arguments>.*)\):\n'
    r'(?P<bindings>(?:        %\d+ = "(?:arith\.constant|stream\.binding\.subspan)".*\n)*'
    r'        %\d+ = "stream\.binding\.subspan".*\n)'
    r"(?P<body>(?:        .*\n)+?)"
    r'(?=        "func\.return"\(\) : \(\) -> \(\)\n      \}\) \{translation_info = .*no_pipeline)',
    re.MULTILINE,
)
_ARGUMENT, _DEFINITION = re.compile(r"(%arg\d+): ([^,]+)"), re.compile(r"(%\d+) = .* -> (.*)")
_ALIAS = re.compile(r"^(#\w+) = (.*)\n", re.MULTILINE)
_STRING_OR_NAME = re.compile(r'"(?:[^"\\\n]|\\.)*"|%\w+|#(?:map|set)\d*\b')
_USE = re.compile(r"%use_(\d+)")
_MARK = "scaledmm.body"
_STAND_IN = re.compile(rf"^.* util\.optimization_barrier \{{{_MARK} = (\d+) : i64\}} (.*?) : .*\n", re.MULTILINE)


class KernelBodies:
    def __init__(self, generic: str, file: str) -> None:
        """`rest` is the module without them. Each of its lines keeps the number that it has in `file`."""
        self._file, self._aliases = file, dict(_ALIAS.findall(generic, 0, generic.find('"builtin.module"')))
        self._lines: dict[str, int] = {}  # where each body first stands. Equal ones share it, so IREE still merges them
        self._kernels: dict[str, int] = {}  # that line, by the kernel's name
        self.rest = _KERNEL.sub(self._taken_out, generic)

    def _taken_out(self, kernel: re.Match[str]) -> str:
        body = kernel["body"].replace('"stream.dispatch.workgroup.id"', '"hal.interface.workgroup.id"')
        if '"stream.' in body or '"func.' in body:  # these are for the passes to see
            return kernel[0]
        outside = dict(_ARGUMENT.findall(kernel["arguments"]) + _DEFINITION.findall(kernel["bindings"]))
        uses: dict[str, str] = {}
        own: dict[str, str] = {}

        def renamed(found: re.Match[str]) -> str:
            if (name := found[0]) in outside:
                return uses.setdefault(name, f"%use_{len(uses)}")
            return own.setdefault(name, f"%body_{len(own)}") if name[0] == "%" else self._aliases.get(name, name)

        body, here = _STRING_OR_NAME.sub(renamed, body), kernel.string.count("\n", 0, kernel.start("body")) + 1
        line = self._kernels[kernel["name"]] = self._lines.setdefault(body, here)
        types = ", ".join(map(outside.__getitem__, uses))
        stand_in = f'"util.optimization_barrier"({", ".join(uses)}) {{{_MARK} = {line}}} : ({types}) -> ({types})'
        return kernel.string[kernel.start() : kernel.start("body")] + stand_in + "\n" * body.count("\n")

    def put_back(self, halfway: str) -> str:
        """IREE drops a kernel that nothing launches. One that it has kept must not be left empty."""
        found = {int(each[1]) for each in _STAND_IN.finditer(halfway)}
        for name, line in self._kernels.items():
            assert line in found or f"@{name}(" not in halfway, f"IREE has lost the body of {name}"
        bodies = {line: body for body, line in self._lines.items()}
        return _STAND_IN.sub(lambda at: self._located(bodies[int(at[1])], int(at[1]), at[2].split(", ")), halfway)

    def _located(self, body: str, first_line: int, uses: list[str]) -> str:
        """Indented further than the kernel's `return`."""
        lines = enumerate(_USE.sub(lambda use: uses[int(use[1])], body).splitlines(), first_line)
        return "".join(
            f"    {line}\n" if line.endswith(("{", ":")) else f'    {line} loc("{self._file}":{number}:1)\n'
            for number, line in lines
        )
