"""How a compiled model is called, and which sizes it accepts."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from scaledmm.core import expressions
from scaledmm.errors import InputError
from scaledmm.formats.dtypes import DType

MAIN = "main"  # the function of a program that has no name for it
FEW_ROWS = 64  # up to this M, a GPU takes longer to read B than to multiply, and has kernels of its own
Size = int | str  # a number, or an expression of symbols
Purpose = Literal["any call", "few rows", "few tokens", "one token"]
UNCHECKED: tuple[Purpose, ...] = ("few tokens", "one token")
SETTLE = "scaledmm_settle"  # the function that waits for the state, in a module whose forms record their commands
Region = tuple[str, ...]  # the sizes that meet all of these conditions
_UNNAMED = re.compile(r"[su]\d+")  # export's own symbols
_ASSUMED = re.compile(r"\w+ >= [012]")  # export traces as if sizes were at least 2, yet its programs take 0 and 1


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: DType
    shape: tuple[Size | None, ...]  # as stored: an FP4 pair is one element. None: any size

    def __str__(self) -> str:
        return f"{self.dtype.name}[{', '.join('?' if size is None else str(size) for size in self.shape)}]"


@dataclass(frozen=True)
class Tree:
    """An argument or a result. Its `tensor` leaves, in order, are the module's inputs or outputs."""

    kind: Literal["tensor", "constant", "size", "tuple", "list", "dict", "record"]
    value: bool | int | float | str | None = None  # a constant, a size's expression, or a record's `module:class`
    children: tuple[Tree, ...] = ()
    keys: tuple[int | str, ...] = ()  # of a dict or a record, one for each child

    def walk(self) -> Iterator[Tree]:
        yield self
        for child in self.children:
            yield from child.walk()


TENSOR = Tree("tensor")
RETURN_TYPES = "torch.return_types"  # the module of the records that ops such as `topk` return


@dataclass(frozen=True)
class Range:
    lower: int = 0
    upper: int | None = None

    def __contains__(self, size: int) -> bool:
        return self.lower <= size and (self.upper is None or size <= self.upper)

    def __str__(self) -> str:
        return f"at least {self.lower}" if self.upper is None else f"from {self.lower} to {self.upper}"


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]  # the function's arguments
    outputs: tuple[TensorSpec, ...]  # its results
    arguments: Tree  # a dict of the original's parameters, in order
    positional: int  # how many of them may be passed by position
    result: Tree
    ranges: dict[str, Range] = field(default_factory=dict)  # by symbol
    guards: tuple[str, ...] = ()  # conditions on the symbols that the program was traced under
    example: dict[str, int] = field(default_factory=dict)  # the symbols' values in the exported call
    stateful: bool = False  # whether a call changes buffers that later calls read
    traced: tuple[Region, ...] = ()  # where it is known to be the original's, and so may run. If empty, everywhere
    other_branches: tuple[Region, ...] = ()  # outside `traced`, where the original is known to give other results

    @classmethod
    def flat(cls, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> Signature:
        """Of a function that takes tensors, and returns one or a tuple of them."""
        result = TENSOR if len(outputs) == 1 else Tree("tuple", children=(TENSOR,) * len(outputs))
        arguments = Tree("dict", children=(TENSOR,) * len(inputs), keys=tuple(spec.name for spec in inputs))
        return cls(tuple(inputs), tuple(outputs), arguments, len(inputs), result)

    def with_outputs(self, extra: Sequence[TensorSpec]) -> Signature:
        """`extra` follows the outputs, and a call gives `(the original result, tuple of extras)`."""
        result = Tree("tuple", children=(self.result, Tree("tuple", children=(TENSOR,) * len(extra))))
        return replace(self, outputs=(*self.outputs, *extra), result=result)

    def with_range(self, symbol: str, lower: int = 0, upper: int | None = None) -> Signature:
        return replace(self, ranges={**self.ranges, symbol: Range(lower, upper)})

    def without_guards(self, dropped: Iterable[str]) -> Signature:
        dropped = set(dropped)
        return replace(self, guards=tuple(guard for guard in self.guards if guard not in dropped))

    def bind(self, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        """The symbols' values for inputs of these shapes. Raises InputError if the model does not take them."""
        for spec, shape in zip(self.inputs, shapes, strict=True):
            if len(shape) != len(spec.shape):
                raise InputError(
                    f"input {spec.name!r} has shape {list(shape)}, but must have rank {len(spec.shape)}: {spec}"
                )
        sources = self.sources()
        values: dict[str, int] = {}
        try:
            for symbol, (index, axis) in sources.items():
                values[symbol] = _solve(str(self.inputs[index].shape[axis]), symbol, values, shapes[index][axis])
            self._check(shapes, values)
        except ValueError as error:
            raise InputError(f"the model does not take inputs of shapes {[list(s) for s in shapes]}: {error}") from None
        return values

    def is_traced(self, values: Mapping[str, int]) -> bool:
        return not self.traced or any(contains(region, values) for region in self.traced)

    def sources(self) -> dict[str, tuple[int, int]]:
        """For each symbol, the input and axis that give its value once the symbols before it are known."""
        axes = [(size, (i, axis)) for i, spec in enumerate(self.inputs) for axis, size in enumerate(spec.shape)]
        symbolic = [(size, place) for size, place in axes if isinstance(size, str)]
        found: dict[str, tuple[int, int]] = {}
        for size, place in sorted(symbolic, key=lambda axis: (not axis[0].isidentifier(), len(axis[0]))):
            unknown = expressions.symbols(size) - found.keys()
            if len(unknown) == 1:
                found[unknown.pop()] = place
        return found

    def spelled(self, expression: Size) -> str:
        """The expression in the caller's terms: `x.shape[0]` for a symbol."""
        places = self.sources().items()
        direct = {
            s: f"{self.inputs[i].name}.shape[{axis}]" for s, (i, axis) in places if self.inputs[i].shape[axis] == s
        }
        return expressions.renamed(expression, direct)

    def given(self, symbols: Iterable[str], values: Mapping[str, int]) -> str:
        """Such as `x.shape[0] is 1`."""
        return ", ".join(f"{self.spelled(symbol)} is {values[symbol]}" for symbol in sorted(symbols))

    def conditions(self) -> list[str]:
        """What a call's sizes must meet, beyond the shapes of the inputs."""
        ranges = [f"{symbol} is {allowed}" for symbol, allowed in self.ranges.items() if allowed != Range()]
        if len(self.traced) > 1:
            traced = [" or ".join(f"({' and '.join(region)})" for region in self.traced)]
        else:
            limits = {f"{s} {side}" for s, r in self.ranges.items() for side in (f">= {r.lower}", f"<= {r.upper}")}
            traced = [condition for region in self.traced for condition in region if condition not in limits]
        return list(dict.fromkeys([*ranges, *self.guards, *traced]))

    def example_sizes(self) -> dict[str, int]:
        """The symbols' values in the exported call. A size that nothing is known of is 1."""
        return {s: self.example.get(s, max(1, self.ranges.get(s, Range()).lower)) for s in self.sources()}

    def example_shapes(self) -> list[tuple[int, ...]]:
        values = self.example_sizes()
        return [tuple(1 if s is None else expressions.evaluate(s, values) for s in spec.shape) for spec in self.inputs]

    def _check(self, shapes: Sequence[Sequence[int]], values: dict[str, int]) -> None:
        for spec, shape in zip(self.inputs, shapes, strict=True):
            for axis, (size, given) in enumerate(zip(spec.shape, shape, strict=True)):
                if size is not None and (needed := expressions.evaluate(size, values)) != given:
                    why = (
                        f"was compiled for {size}"
                        if isinstance(size, int)
                        else f"needs {self.spelled(size)} = {needed}{_names(size)}"
                    )
                    suggestion = "; export with dynamic_shapes to let a size vary" if isinstance(size, int) else ""
                    raise InputError(f"{spec.name}.shape[{axis}] is {given}, but the model {why}{suggestion}")
        again = "pass such a size, or export the model again for this one"
        for symbol, value in values.items():
            if value not in (allowed := self.ranges.get(symbol, Range())):
                raise InputError(f"{self.spelled(symbol)} is {value}, but must be {allowed}{_names(symbol)}; {again}")
        for guard in self.guards:
            if not expressions.evaluate(guard, values):
                sizes, wanted = self.given(expressions.symbols(guard), values), self.spelled(guard) + _names(guard)
                raise InputError(f"{sizes}, but the model was exported for {wanted}; {again}")
        if any(contains(region, values) for region in self.other_branches) and not self.is_traced(values):
            raise InputError(
                f"{self.given(values, values)}{_names(' '.join(values))}, and there the original takes another branch "
                "than the one that was exported, or fails; export it again with an example of this size"
            )


@dataclass(frozen=True)
class Function:
    """A public function of a module. Users call those made for any call, and the runtime picks among their forms.

    A form for few rows has the GPU kernels for those. One for few tokens has them too, and checks no value. Nor does
    one for one token, which takes only dynamic sizes of 1.
    """

    signature: Signature
    made_for: Purpose = "any call"
    form_of: str | None = None  # the function that it is a faster copy of
    chooses: bool = False  # whether it has one more result: the likeliest token of each row of its logits


def recorder(form: str) -> str:
    """A module has a function of this name if the form only records its commands. It takes the command buffer."""
    return f"scaledmm_record_{form}_into"


def contains(region: Region, values: Mapping[str, int]) -> bool:
    try:
        return all(expressions.evaluate(condition, values) for condition in region)
    except ValueError:  # such as a remainder by a size of 0
        return False


def with_small_sizes(traced: Region) -> Region:
    """The sizes that an exported program takes, from those that it was traced for."""
    return tuple(condition for condition in traced if not _ASSUMED.fullmatch(condition))


def _names(expression: str) -> str:
    """The names that the user gave to the dimensions in an expression."""
    names = [repr(symbol) for symbol in sorted(expressions.symbols(expression)) if not _UNNAMED.fullmatch(symbol)]
    return f" (dimension {', '.join(names)})" if names else ""


def _solve(expression: str, symbol: str, known: dict[str, int], size: int) -> int:
    """Export derives a size from a symbol as `a * symbol + b`. The caller checks that the answer is exact."""
    offset, at_one = (expressions.evaluate(expression, {**known, symbol: value}) for value in (0, 1))
    return int((size - offset) // (at_one - offset)) if at_one != offset else 0
