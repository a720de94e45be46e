"""Seeded random programs of 3 to 10 steps, as Python source, rich in views, constants and writes in place.

Inputs hold small whole numbers, so most values are exact, and a comparison or an index cannot flip on a rounding.
"""

import random
import textwrap
import warnings
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

_SIZES = (2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 37, 40, 70)
_MOST_ELEMENTS, _LARGEST = 360_000, 2_000


@dataclass(frozen=True)
class Step:
    line: str
    exact: tuple = ()  # the variables that must hold no rounded value


@dataclass(frozen=True)
class Program:
    seed: int
    shapes: tuple  # for each call, those of the inputs x, y and i; the first call's are the example's
    buffer: tuple  # the shape of `self.state`
    steps: tuple = ()
    results: tuple = ()

    @property
    def source(self):
        lines = [*(step.line for step in self.steps), f"return {', '.join(self.results)},"]
        return "def forward(self, x, y, i):\n" + textwrap.indent("\n".join(lines), "    ")

    def __str__(self):
        return f"# seed {self.seed}, state {self.buffer}, calls {self.shapes}\n{self.source}"

    def module(self):
        scope = {"torch": torch, "F": F}
        exec(self.source, scope)
        module = type("Composed", (torch.nn.Module,), {"forward": scope["forward"]})()
        for name in "state", "weight":
            module.register_buffer(name, self._numbers(self.buffer, len(name)).float())
        module.register_buffer("count", torch.tensor(1))
        return module

    def inputs(self, call):
        x, y, i = (self._numbers(shape, 10 + 3 * call + place) for place, shape in enumerate(self.shapes[call]))
        return x.float(), y.float(), i.abs()

    def dynamic_shapes(self):
        return tuple(
            {axis: torch.export.Dim.AUTO for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1}
            for shapes in zip(*self.shapes, strict=True)
        )

    def _numbers(self, shape, salt):
        return torch.randint(-9, 10, shape, generator=torch.Generator().manual_seed(self.seed * 100 + salt))


def draw(seed):
    chance = random.Random(seed)
    program = _empty(seed, chance)
    values, count = _run(program), chance.randint(3, 10)
    while len(program.steps) < count:
        kind = chance.choices(list(_KINDS), list(_KINDS.values()))[0]
        try:
            longer = replace(program, steps=(*program.steps, _Writer(chance, values, chained=seed % 2).step(kind)))
            with warnings.catch_warnings(action="error"):
                program, values = longer, _run(longer)
        except (RuntimeError, IndexError, ValueError, TypeError, ArithmeticError, Warning):
            continue
    return _with_results(program)


def _with_results(program):
    """It returns what no later step computes from. At an even seed, also what is written to and then read."""
    lines, results = [step.line for step in program.steps], []
    for name in filter(str.isidentifier, (line.partition(" = ")[0] for line in lines)):
        written = [line.startswith(name) for line in lines if name in line]
        results += [name] * (written[-1] or (program.seed % 2 == 0 and any(written[1:])))
    if not results or any(line.startswith("self.state") for line in lines):
        results.append(("self.state + 0", "self.state.sum(0)", "self.state")[program.seed % 3])
    results += ["self.count * 1"] * any("self.count" in line for line in lines)
    return replace(program, results=tuple(results))


def _empty(seed, chance):
    sizes = [chance.choice(_SIZES[: chance.choice((6, 10, 14))]) for _ in range(4)]
    dynamic = [chance.random() < 0.4 for _ in sizes] if chance.random() < 0.75 else [False] * 4
    x = chance.choice([(0, 1), (0, 1), (0, 1, 2), (0, 1, 1), (0, 0)])
    y = chance.choice([x, x[1:], x[::-1], (1, 2)])
    calls = []
    for call in range(4):
        others = (1, *_SIZES) if call == 3 else _SIZES
        own = [chance.choice(others) if call and varies else size for size, varies in zip(sizes, dynamic, strict=True)]
        calls.append((tuple(own[axis] for axis in x), tuple(own[axis] for axis in y), (own[3],)))
    return Program(seed, tuple(calls), (chance.choice((sizes[0], 8)), sizes[x[-1]]))


def _run(program):
    """The variables after the first call. Raises if eager refuses any call, or its result would be ill-defined."""
    module, first = replace(program, results=("x",)).module(), None
    for call in range(len(program.shapes)):
        inputs = program.inputs(call)
        scope = dict(zip("xyi", inputs, strict=True))
        fixed = [(tensor, tensor._version) for tensor in (*inputs, module.weight)]
        for step in program.steps:
            if not all(_is_exact(eval(name, {"self": module}, scope)) for name in step.exact):
                raise ValueError("a rounding could change the result")
            exec(step.line, {"torch": torch, "F": F, "self": module}, scope)
            for value in (*scope.values(), module.state):
                if value.numel() > _MOST_ELEMENTS or value.dim() > 5 or not (value.float().abs() < _LARGEST).all():
                    raise ValueError("a value is too large")
        if any(tensor._version != version for tensor, version in fixed):
            raise ValueError("an input is written to")
        first = first or scope | {"self.state": module.state, "self.weight": module.weight}
    return first


def _is_exact(value):
    return bool((value.double() * 4).frac().eq(0).all())


class _Writer:
    """Each method writes one kind of step. It need not be valid: eager decides."""

    def __init__(self, chance, values, chained):
        self._chance, self._values, self._chained, self._exact = chance, values, chained, []
        self._any = lambda *choices: chance.choice(choices)
        self._name = f"v{sum(name.startswith('v') for name in values)}"

    def step(self, kind):
        line = kind(self)
        writes = kind in (_Writer.write, _Writer.change_state)
        return Step(line if writes else f"{self._name} = {line}", tuple(self._exact))

    def _variable(self, exact=False):
        """Mostly a late one. In a chain, which IREE fuses most, a step starts from the last."""
        made = [name for name in self._values if name.startswith("v")]
        pool = self._any(made[-1:], made[-1:], made[-2:], made, list(self._values)) or ["x", "x", "y", "self.state"]
        name = made[-1] if made and self._chained else self._chance.choice(pool)
        self._chained = False
        self._exact += [name] * exact
        return name

    def _axis(self, name):
        return self._chance.randrange(max(1, self._values[name].dim()))

    def _at(self, axis, index):
        return f"[{':, ' * axis}{index}]"

    def _indices(self, v, axis):
        size = f"{v}.shape[{axis}]"
        return self._any(
            f"i % {size}",
            f"i % {size}",
            f"(i * 3 + 1) % {size}",
            f"torch.arange({size}).flip(0)",
            f"torch.arange(0, {size}, 2)",
            f"torch.zeros({self._any('3', 'x.shape[0]')}, dtype=torch.long)",
            "torch.tensor([1, 0, 1])",
            f"(i % {size}){self._any('.int()', '[:2]', '[:, None]', '[0]', ' - 1')}",
            f"(torch.arange(2) + self.count) % {size}",
        )

    def _indices_like(self, v, axis):
        self._exact.append(v)
        return self._any(
            f"({v} > 0).long()",
            f"{v}.long() % {v}.shape[{axis}]",
            f"torch.zeros_like({v}, dtype=torch.long)",
            f"{v}.argmax({axis}, keepdim=True)",
            f"{v}.argsort(dim={axis}, stable=True)",
        )

    def view(self):
        v = self._variable()
        a, b = self._axis(v), self._axis(v)
        return v + self._any(
            self._at(a, self._any("1:", ":-1", "1:-1", ":2", "-2:", "2:5", f": {v}.shape[{a}] // 2")),
            self._at(a, self._any("::2", "1::2", "::3", "1:-1:2")),
            self._at(a, self._any("0", "-1", "1")),
            self._any("[1:, ::2]", "[..., 0]", "[::2, 1]", "[0, 1:]", "[:, None, 1:]"),
            f".transpose({a}, {b})",
            f".permute({self._chance.sample(range(self._values[v].dim()), self._values[v].dim())})",
            self._any(f".unsqueeze({a})", ".unsqueeze(-1)", f".squeeze({a})"),
            f".unsqueeze(0).expand({self._any('3', 'x.shape[0]', 'i.shape[0]')}, *{v}.shape)",
            f".unsqueeze(-1).expand(*{v}.shape, {self._any('2', '16', 'x.shape[1]')})",
            self._any(".flatten()", ".flatten(0, 1)", ".flatten(-2)", f".reshape(-1, {v}.shape[0])"),
            self._any(f".unflatten({a}, (2, -1))", f".reshape({v}.shape[::-1])", f".chunk(2, {a})[1]"),
            self._any(".diagonal()", f".unfold({a}, 2, {self._any(1, 2)})", ".contiguous()", ".clone()"),
            self._any(f".narrow({a}, 1, 1)", f".split(2, {a})[-1]", f".unbind({a})[1]", self._at(a, "2:2"), ".mT"),
        )

    def move(self):
        v, w = self._variable(), self._variable()
        a = self._axis(v)
        return self._any(
            f"torch.cat([{v}, {w}], {a})",
            f"torch.cat([{v}{self._at(a, '1:')}, {v}{self._at(a, ':1')} * 2, {v}], {a})",
            f"torch.stack([{v}, {w}], {self._any(a, -1)})",
            f"{v}.flip({a})",
            f"{v}.roll({self._any(1, -2)}, {a})",
            f"{v}.repeat({[self._any(1, 2) for _ in range(self._values[v].dim())]})",
            f"{v}.repeat_interleave(2, {a})",
            f"F.pad({v}, {self._any((1, 2), (0, 1, 2, 0), (1, -1))}, value={self._any(0, 3)})",
            f"F.pad({v}, (1, 1), mode={self._any('reflect', 'replicate', 'circular')!r})",
            f"{v}.{self._any('tril', 'triu')}({self._any(0, 1)})",
        )

    def gather(self):
        v = self._variable()
        a = self._axis(v)
        return self._any(
            lambda: f"{v}{self._at(a, self._indices(v, a))}",
            lambda: f"{v}{self._at(a, self._indices(v, a))}",
            lambda: f"{v}[i % {v}.shape[0], (i + 1) % {v}.shape[1]]",
            lambda: f"{v}.index_select({a}, {self._indices(v, a)})",
            lambda: f"{v}.gather({a}, {self._indices_like(v, a)})",
            lambda: f"F.embedding({self._variable(exact=True)}.long() % {v}.shape[0], {v})",
        )()

    def scatter(self):
        v = self._variable()
        a, source = self._axis(v), self._any(v, v, f"{v} * 2", f"torch.ones_like({v})", self._variable())
        rows = self._indices(v, a)
        return self._any(
            lambda: f"{v}.{self._any('scatter', 'scatter_add')}({a}, {self._indices_like(v, a)}, {source})",
            lambda: f"{v}.scatter_reduce({a}, {self._indices_like(v, a)}, {source}, {self._any('amax', 'sum')!r})",
            lambda: f"{v}.{self._any('index_add', 'index_copy')}({a}, {rows}, {source})",
            lambda: f"{v}.index_add({a}, {rows}, {v}.index_select({a}, {rows}))",
            lambda: f"torch.zeros_like({v}).scatter_add({a}, {self._indices_like(v, a)}, {source})",
            lambda: f"{v}.index_fill({a}, {rows}, 2)",
        )()

    def constant(self):
        v = self._variable()
        size = f"{v}.shape[{self._axis(v)}]"
        return self._any(
            f"torch.{self._any('ones', 'zeros')}_like({v})",
            f"torch.full_like({v}, {self._any(2, -3)})",
            f"torch.ones({v}.shape[:2], dtype=torch.{self._any('float32', 'int64', 'bool')})",
            f"torch.full(({size}, {self._any('3', 'x.shape[1]')}), {self._any('0.5', '2', size)})",
            f"torch.arange({size}){self._any('', '.float()', '[:, None]')}",
            f"torch.eye({size})",
            f"{v}.flatten()[0].expand({v}.shape)",
        )

    def reduce(self):
        v = self._variable()
        a = self._axis(v)
        axes = self._any(f"{a}", f"{a}", f"{a}, keepdim=True", "-1", "(0, -1)", "")
        name = self._any("sum", "sum", "sum", "mean", "amax", "amin", "argmax", "any", "all", "var", "logsumexp")
        if name in ("mean", "var", "logsumexp"):
            return f"{v}.float().{name}({axes})"
        self._exact += [v] * (name in ("argmax", "any", "all"))
        return f"{v}.{name}({axes})"

    def along(self):
        v = self._variable(exact=True)
        a = self._axis(v)
        return self._any(
            f"{v}.cumsum({a})",
            f"{v}.cumsum({a})",
            f"{v}.sign().{self._any('cumprod', 'prod')}({a})",
            f"{v}.{self._any('max', 'min')}({a})[{self._any(0, 1)}]",
            f"{v}.sort(dim={a}, stable=True, descending={self._any(True, False)})[{self._any(0, 1)}]",
            f"{v}.topk(2, {a})[0]",
            f"{v}.float().{self._any('softmax', 'log_softmax', 'logcumsumexp')}({a})",
        )

    def elementwise(self):
        v, w = self._variable(), self._variable()
        return self._any(
            f"{v} {self._any('+', '-', '*')} {w}",
            f"{v} {self._any('+', '-', '*')} {w}",
            f"{v} {self._any('* 2', '+ 1', '- 3', '/ 2', f'+ {w}.shape[0]')}",
            f"torch.{self._any('maximum', 'minimum')}({v}, {w})",
            f"{v}.{self._any('abs()', 'relu()', 'neg()', 'clamp(-2, 3)', 'float().tanh()', 'float().sigmoid()')}",
        )

    def decide(self):
        v, w = self._variable(exact=True), self._variable(exact=True)
        return self._any(
            f"{v} {self._any('>', '==', '<=')} {self._any('0', w)}",
            f"torch.where({v} > 0, {w}, {self._any('-1', v)})",
            f"{v}.masked_fill({w} < 0, 4)",
            f"{v} {self._any('%', '//')} 3",
            f"{v}.{self._any('long', 'int', 'float', 'bool', 'double', 'half', 'bfloat16')}()",
            f"{v}.abs().to(torch.{self._any('uint8', 'int16', 'float8_e4m3fn')}){self._any('', '.float()')}",
            f"{v}.float().view(torch.{self._any('int32', 'int16', 'uint8')}) % 64",
            f"{v} {self._any('&', '|', '^')} {w}",
        )

    def product(self):
        v, w = (f"{self._variable(exact=True)}.float()" for _ in range(2))
        return self._any(f"{v} @ {w}", f"{v} @ {w}.mT", f"{v}.mT @ {v}", f"F.linear({v}, self.weight)")

    def layer(self):
        v, w = f"{self._variable(exact=True)}.float()", self._variable(exact=True)
        return self._any(
            f"F.layer_norm({v}, {v}.shape[-1:], eps=0.5)",
            f"F.conv1d({v}, self.weight[:2, :2].expand({v}.shape[-2], 2, 2).transpose(0, 1), padding=1)",
            f"F.{self._any('avg', 'max')}_pool1d({v}, 2)",
            f"F.interpolate({v}, scale_factor=2)",
            f"F.scaled_dot_product_attention({v} / 8, {v} / 8, {v}, is_causal={self._any(True, False)})",
            f"F.cross_entropy({v}, {w}.long() % {v}.shape[1])",
            f"F.one_hot({w}.long() % 5, 5)",
        )

    def write(self, v=None):
        v = v or self._variable()
        a, b = self._axis(v), self._axis(v)
        pairs = ("1:", ":-1"), (":-1", "1:"), ("0", "-1"), ("::2", "::2"), (":2", "-2:"), ("1::2", ":-1:2"), ("1", "0")
        to, source = (v + self._at(a, part) for part in self._any(*pairs))
        rows = self._indices(v, a)
        return self._any(
            lambda: f"{to} = {source}.clone()",
            lambda: f"{to} {self._any('=', '+=')} {source}{self._any(' * 2', ' + 1', '.flip(-1)', '.cumsum(0)')}",
            lambda: f"{to} = {self._any('0', '5', self._variable() + '.clone()', f'{v}.amax()')}",
            lambda: f"{v}[0] = {v}[0].t().clone()",
            lambda: f"{v}.copy_({v}{self._any(f'.transpose({a}, {b}).clone()', f'.flip({a})', f'.roll(1, {a})')})",
            lambda: f"{self._any(v, to)}.{self._any('mul_(2)', 'add_(1)', 'zero_()', 'clamp_(min=0)')}",
            lambda: f"{v}.add_({self._variable()}.clone())",
            lambda: f"{v}{self._at(a, rows)} = {self._any('3', f'{v}{self._at(a, rows)}.flip({a})')}",
            lambda: f"{v}.{self._any('index_copy_', 'index_add_')}({a}, {rows}, {v}.index_select({a}, {rows}) + 1)",
            lambda: f"{v}[{self._indices_like(v, a)} > 0] = 7" if self._values[v].dim() else f"{v}.fill_(7)",
            lambda: f"{v}{self._any('[1:, ::2]', '[0, 1:]', '.mT[0]', '.diagonal()[:]', '.view(-1)[1::3]')} += 2",
            lambda: f"{v}.index_put_(({self._indices(v, 0)},), {v}[0].clone(), accumulate=True)",
            lambda: f"{v}.scatter_add_({a}, {self._indices_like(v, a)}, {v}.clone())",
        )()

    def change_state(self):
        v, rows = self._variable(), self._indices("self.state", 0)
        return self._any(
            lambda: self.write("self.state"),
            lambda: self.write("self.state"),
            lambda: f"self.state.{self._any('copy_', 'add_')}({v}{self._any('.clone()', '.amax()', '.sum(0)')})",
            lambda: f"self.state.index_copy_(0, {rows}, {v}[({rows}) % {v}.shape[0]])",
            lambda: "self.count.add_(1)",
            lambda: f"self.state[: {v}.shape[0]] = {v}.clone()",
        )()


_KINDS = {
    _Writer.view: 22,
    _Writer.move: 8,
    _Writer.gather: 11,
    _Writer.scatter: 7,
    _Writer.constant: 8,
    _Writer.reduce: 10,
    _Writer.along: 6,
    _Writer.elementwise: 12,
    _Writer.decide: 6,
    _Writer.product: 4,
    _Writer.layer: 6,
    _Writer.write: 30,
    _Writer.change_state: 7,
}
