"""The whole paths through a call. A branch may have cut one into several traces, which it joins."""

import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple, TypeAlias

import torch

from slipstream import _core
from slipstream._graph import Graph, Part, Value
from slipstream._objects import Objects, Opaque
from slipstream._signature import Argument, Infeasible, StandIn, Step, Unsaveable

_MOST_ATTEMPTS = 1024
_OBSTACLES = {
    "real call": "it makes a call that only Python can make",
    "loop": "it has a loop whose count changes, or is very long",
    "backward": "it runs a backward pass",
    "too long": "it has more than 20,000 operators and checks",
}
_NO_LINE = "in code that has no Python source"

_Links: TypeAlias = list[tuple[int, int]]
_Operand: TypeAlias = tuple[str, int, Any]
_Script: TypeAlias = list[tuple[str, int, list[_Operand]]]
# The code of a callee if it is in one, and the code and the unit of a junction if it is at one.
_Anchor: TypeAlias = tuple[CodeType | None, CodeType | None, int]
_START: _Anchor = None, None, 0


class _Recorded(NamedTuple):
    positional: int
    keywords: tuple[str, ...] | None
    guards: object
    work: tuple[Any, ...]  # or else an obstacle, and its place


class Weight(NamedTuple):
    key: object  # its place, or else its identity
    name: str
    tensor: torch.Tensor


def _line(place: tuple[CodeType, int] | None) -> str:
    if place is None:
        return _NO_LINE
    code, line = place
    source = linecache.getline(code.co_filename, line).strip()
    return f"{code.co_filename}:{line}, in {code.co_qualname}" + (f"\n  {source}" if source else "")


class _Traces(dict[_Anchor, list[_Recorded]]):
    def __init__(self, compiled: _core.Compiled) -> None:
        self._compiled = compiled
        self.target: object = None

    def __missing__(self, anchor: _Anchor) -> list[_Recorded]:
        self.target, found = _core.export_traces(self._compiled, *anchor)
        return self.setdefault(anchor, [_Recorded(*each) for each in found])


def paths_of(compiled: _core.Compiled) -> Iterator["Path"]:
    """Those that the model's present state admits."""
    traces, attempts = _Traces(compiled), 0
    for first in traces[_START]:
        pending: list[tuple[int, ...]] = [()]
        dead_ends: list[str | None] = []  # for each path, its last cut if it ends there
        while pending:
            path = Path(traces, pending.pop())
            try:
                if (attempts := attempts + 1) > _MOST_ATTEMPTS:
                    raise Unsaveable(f"its branches make more than {_MOST_ATTEMPTS:,} paths")
                path.walk(first)
                dead_ends.append(None)
                yield path
            except Infeasible:
                dead_ends.append(path.cut)
            except Unsaveable as error:
                raise Unsaveable(str(error), error.site or path.line) from None
            pending += path.other_choices
        if all(dead_ends):
            raise Unsaveable("it has no trace for what it does from here on", dead_ends[0])


class Path:
    """At each cut it takes the trace that `choices` names, or the first once those run out."""

    def __init__(self, traces: _Traces, choices: tuple[int, ...]) -> None:
        self._traces, self._choices = traces, choices
        self._chosen: tuple[int, ...] = ()
        self.other_choices: list[tuple[int, ...]] = []
        self.graph = Graph()
        self.objects = Objects(self.graph)
        self.arguments: list[Argument] = []
        self.keywords: tuple[str, ...] = ()
        self.result: object = None
        self.line = _NO_LINE  # about where it has come to
        self.cut: str | None = None  # the line of the last one
        self.weights: dict[object, tuple[Weight, int]] = {}  # by key, each with its value
        self._found: dict[int, Weight] = {}  # by identity
        self._numbers: list[Argument] = []

    def walk(self, first: _Recorded) -> None:
        self.keywords = first.keywords or ()
        count = first.positional + len(self.keywords)
        self.arguments = [Argument(f"argument {slot}") for slot in range(1, count + 1)]
        self.result = self._call(
            None, first, dict(enumerate([self._traces.target, *self.arguments]))
        )
        for number in self._numbers:  # another trace may have fixed it
            if number.constant is not None and number.original.value is not None:
                node = {"check": number.original.value, "equals": number.constant["literal"]}
                self.graph.nodes.insert(0, node | {"site": number.site})

    def value_of(self, held: object) -> Value | None:
        if isinstance(held, Argument) and (position := held.original.value) is not None:
            return Value(position, self.graph.values[position] != "number")
        if id(held) in self._found and self._found[id(held)].key in self.weights:
            return Value(self.weights[self._found[id(held)].key][1], True)
        return held if isinstance(held, Value) else None

    def _choose(
        self, anchor: _Anchor, slots: dict[int, object], positional: int, keywords: object
    ) -> _Recorded:
        self.cut = self.line
        fitting = [
            each
            for each in self._traces[anchor]
            if (each.positional, each.keywords) == (positional, keywords)
            and _core.walk_guards(each.guards, slots, StandIn)
        ]
        depth = len(self._chosen)
        if depth >= len(self._choices):
            self.other_choices += [(*self._chosen, other) for other in range(1, len(fitting))]
        self._chosen += (self._choices[depth] if depth < len(self._choices) else 0,)
        if self._chosen[-1] >= len(fitting):
            raise Infeasible
        return fitting[self._chosen[-1]]

    def _call(self, callee: CodeType | None, trace: _Recorded, slots: dict[int, object]) -> object:
        """From junction to junction, until the frame returns."""
        frame: dict[int, object] = {}
        passed = set()
        while True:
            result, junction = self._follow(trace, slots)
            if junction is None:
                return result
            code, unit, size, assigned, cleared = junction
            if (code, unit) in passed:
                raise Unsaveable(_OBSTACLES["loop"])
            passed.add((code, unit))
            frame |= dict(zip(assigned, result[1:], strict=True))
            frame = {at: each for at, each in frame.items() if at < size and at not in cleared}
            slots = {0: result[0]} | {1 + at: each for at, each in frame.items()}
            trace = self._choose((callee, code, unit), slots, size, None)

    def _call_part(self, given: list[Any], keywords: tuple[str, ...] | None) -> object:
        function = given[0].__func__ if isinstance(given[0], MethodType) else given[0]
        code = function.__code__ if isinstance(function, FunctionType) else None
        if code is None or not self._traces[code, None, 0]:
            raise Unsaveable(_OBSTACLES["real call"])
        slots, positional = dict(enumerate(given)), len(given) - 1 - len(keywords or ())
        return self._call(code, self._choose((code, None, 0), slots, positional, keywords), slots)

    def _follow(self, trace: _Recorded, slots: dict[int, object]) -> tuple[Any, Any]:
        """Gives the trace's result, and the junction at which it ends if it does not return."""
        if isinstance(trace.work[0], str):
            if not _core.walk_guards(trace.guards, slots, StandIn):
                raise Infeasible
            raise Unsaveable(_OBSTACLES[trace.work[0]], _line(trace.work[1]))
        graph, epochs, barriers, script, result, junction, places = trace.work
        run = _Run(self, graph, [_line(each) for each in places] or [self.line])
        later = iter(epochs)
        run.enter(next(later), slots)
        for first_node, site, commit, call in barriers:
            run.part.copy_nodes(first_node)
            self.line = run.lines[site]
            run.perform(commit)
            if call is not None:
                operands, keywords, held = call
                run.held[held] = self._call_part([run.load(each) for each in operands], keywords)
                run.enter(next(later), {})
        run.part.copy_nodes()
        self.line = run.lines[-1]
        run.perform(script)
        return run.load(result), junction

    def note_tensor(self, tensor: torch.Tensor, place: object, name: str) -> None:
        if place is not None or id(tensor) not in self._found:
            self._found[id(tensor)] = Weight(place or id(tensor), name, tensor)

    def take(self, part: Part, own: int, source: object) -> None:
        """Makes an object an input of a trace's graph."""
        if earlier := self.value_of(source):
            part.join(own, earlier.position, self.line)
        elif isinstance(source, Argument):
            source.original.value = part.position_of(own)
            self._numbers += (
                [source] if self.graph.values[source.original.value] == "number" else []
            )
        elif isinstance(source, torch.Tensor):
            weight = self._found[id(source)]
            self.weights[weight.key] = weight, part.position_of(own)
        else:  # the model's numbers cannot change in a file
            part.fix(own, len(source) if isinstance(source, list) else source, self.line)


class _Run:
    """The objects that one recorded trace holds."""

    def __init__(self, path: Path, graph: tuple[Any, ...], lines: list[str]) -> None:
        nodes, values, older, inputs, self._made, self._numbers = graph
        self._inputs: dict[int, int] = dict(inputs)  # the held object of each that is yet to come
        self._path, self.lines = path, lines
        self.part = Part(path.graph, nodes, values, older, lines)
        self.held: dict[int, Any] = {}
        self._temporaries: list[Any] = []

    def enter(self, epoch: tuple[object, _Links, _Links, _Links], slots: dict[int, object]) -> None:
        guards, given, taken, numbers = epoch
        slots = slots | {slot: self.held[held] for held, slot in given}
        if (walked := _core.walk_guards(guards, slots, StandIn)) is None:
            raise Infeasible
        steps, objects = [Step(*each) for each in walked[0]], walked[1]
        places = self._path.objects.follow(steps, objects, self.lines)
        names = {step.into: step.path for step in reversed(steps)}
        for held, slot in taken:
            self.held[held] = objects[slot]
            if isinstance(objects[slot], torch.Tensor):
                self._path.note_tensor(objects[slot], places.get(slot), names.get(slot, "weight"))
        for own in [own for own, held in self._inputs.items() if held in self.held]:
            self._path.take(self.part, own, self.held[self._inputs.pop(own)])
        for number, slot in numbers:
            self._path.take(self.part, self._numbers[number], objects[slot])

    def load(self, operand: _Operand) -> Any:
        kind, index, constant = operand
        if kind in ("tensor", "number"):
            own = (self._made if kind == "tensor" else self._numbers)[index]
            return Value(self.part.position_of(own), kind == "tensor")
        if kind in ("held", "temporary"):
            return self.held[index] if kind == "held" else self._temporaries[index]
        return Opaque() if kind == "null" else constant

    def perform(self, script: _Script) -> None:
        self._temporaries = []
        for action, number, operands in script:
            given = [self.load(each) for each in operands]
            if action == "keep":
                self.held[number] = given[0]
            made = None if action == "keep" else self._path.objects.perform(action, number, given)
            self._temporaries.append(made)
