"""What a trace's guards ask of its arguments, and where they find the model's tensors."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch

Json: TypeAlias = Any
# The identity of a container, and a key, an index or an offset within it.
Place: TypeAlias = tuple[int, object]

_EXAMPLES = {int: 0, float: 0.0, bool: False}
_LEAF_TYPES = (torch.Tensor, torch.nn.Parameter, str, *_EXAMPLES)


class Unsaveable(Exception):
    """A trace needs something that no file can hold."""

    def __init__(self, what: str, site: int | None = None) -> None:
        super().__init__(what)
        self.site = site


class Step(NamedTuple):
    """One guard. It finds an object from the slot `origin`, tests it, and may keep it in `into`."""

    source: str
    test: str
    origin: int
    into: int
    number: int
    length: int  # or a slot, for a comparison
    site: int
    key: Any
    expected: Any
    path: str
    slots: list[int]


def is_literal(value: object) -> bool:
    if type(value) is int:
        return -(2**63) <= value < 2**63
    return value is None or type(value) in (bool, float, complex, str)


def encoded(literal: object) -> Json:
    if isinstance(literal, complex):
        return {"real": encoded(literal.real), "imaginary": encoded(literal.imag)}
    is_special = isinstance(literal, float) and not math.isfinite(literal)
    return {"float": str(literal)} if is_special else literal


def tree_of_constant(constant: object) -> Json | None:
    if is_literal(constant):
        return {"kind": "literal", "literal": encoded(constant)}
    items = [tree_of_constant(each) for each in constant] if type(constant) is tuple else [None]
    return None if None in items else {"kind": "tuple", "items": items}


@dataclass
class Argument:
    """All that the guards have asked of one argument, or of a part of one."""

    name: str
    site: int = 0
    type: Any = None
    slot: int | None = None
    constant: Json | None = None
    length: int | None = None
    is_absent: bool = False
    parts: dict[object, "Argument"] = field(default_factory=dict)
    entries: list[tuple["Argument", "Argument"]] | None = None

    def tree(self, values: dict[int, int]) -> Json:
        """`values` has the graph's value for each slot that is one of its inputs."""
        return {"name": self.name, "site": self.site} | self._content(values)

    def _content(self, values: dict[int, int]) -> Json:
        if self.is_absent:
            return {"kind": "absent"}
        if self.slot in values:
            return {
                "kind": "value",
                "value": values[self.slot],
                "literal": _EXAMPLES.get(self.type),
            }
        if self.constant is not None:
            return self.constant
        if self.type in (tuple, list) and self.length is not None:
            parts = [
                self.parts.get(at, Argument(f"{self.name}[{at}]")) for at in range(self.length)
            ]
            return {"kind": self.type.__name__, "items": [each.tree(values) for each in parts]}
        if self.type is dict:
            return self._dict(values)
        if self.parts or self.type not in (None, tuple, list, *_LEAF_TYPES):
            raise Unsaveable(
                f"{self.name} is a {self.type.__name__}, and a saved program takes only tensors, "
                "numbers, strings, None, and tuples, lists and dicts of a fixed size",
                self.site,
            )
        return {"kind": "any", "slot": self.slot}

    def _dict(self, values: dict[int, int]) -> Json:
        parts = dict(self.parts)
        if self.entries is not None or self.length == 0:
            listed = {(key.constant or {}).get("literal"): item for key, item in self.entries or ()}
            parts = {key: _better(item, parts.get(key), values) for key, item in listed.items()}
        elif self.length is not None:
            raise Unsaveable(f"it reads the length of {self.name}, but not its keys", self.site)
        if not all(isinstance(key, str) for key in parts):
            raise Unsaveable(f"{self.name} has a key that is no string", self.site)
        return {
            "kind": "open dict" if self.length is None else "dict",
            "keys": list(parts),
            "items": [each.tree(values) for each in parts.values()],
        }


def _better(listed: Argument, looked_up: Argument | None, values: dict[int, int]) -> Argument:
    """A dict's item may have been read both ways, and the file has room for only one."""
    if looked_up is None or looked_up.tree(values)["kind"] == "any":
        return listed
    ways = [each._content(values) for each in (listed, looked_up)]
    if ways[0]["kind"] != "any" and ways[0] != ways[1]:
        raise Unsaveable(f"it reads {looked_up.name} both by its key and in a loop", listed.site)
    return looked_up


class Signature:
    """The guards of one trace. `objects` has what the model's slots now hold."""

    def __init__(self, steps: list[Step], objects: list[Any], is_given: list[bool]) -> None:
        self.objects = objects
        self.paths: dict[int, str] = {}
        self.places: dict[int, Place] = {}  # for each slot of the model's
        self.read: set[Place] = set()
        self.shared: set[Place] = set()  # they must hold the same object as another does
        self.distinct: list[int] = []
        self.keywords: tuple[str, ...] = steps[0].key or ()
        count = steps[0].length + len(self.keywords)
        self._arguments = {slot: Argument(f"argument {slot}") for slot in range(1, count + 1)}
        self._given = list(self._arguments.values())
        for step in steps[1:]:
            if step.test in ("distinct", "not same"):
                slots = step.slots or [step.origin, step.length]
                self.distinct += [slot for slot in slots if is_given[slot]]
            elif step.origin >= 0 and is_given[step.origin]:
                self._follow_argument(step)
            else:
                self._follow_model(step)

    def tree(self, values: dict[int, int]) -> Json:
        items = [each.tree(values) for each in self._given]
        split = len(items) - len(self.keywords)
        keywords = {"kind": "dict", "keys": self.keywords, "items": items[split:]}
        return {
            "kind": "tuple",
            "items": [
                {"kind": "tuple", "name": "the positional arguments", "items": items[:split]},
                keywords | {"name": "the keyword arguments"},
            ],
        }

    def is_tensor(self, slot: int) -> bool:
        found = self._arguments.get(slot)
        return found is not None and found.type in (torch.Tensor, torch.nn.Parameter)

    def _follow_argument(self, step: Step) -> None:
        own = self._arguments[step.origin]
        if step.source in ("item", "dict item"):
            key = step.key if step.source == "dict item" else step.number
            own = own.parts.setdefault(key, Argument(step.path, step.site))
        elif step.source != "slot":
            if own.type in _LEAF_TYPES and step.test in ("absent", "inert"):
                return  # a plain tensor has no attributes of its own
            raise Unsaveable(f"it reads {step.path}, an attribute of an argument", step.site)
        if step.test == "type":
            own.name, own.type, own.slot = step.path, step.expected, step.into
            self._arguments[step.into] = own
        elif step.test == "equals":
            own.name, own.constant = step.path, tree_of_constant(step.expected)
            if own.constant is None:
                raise Unsaveable(f"the argument {step.path} is {step.expected!r}", step.site)
        elif step.test == "same":
            twin = self._arguments[step.length]
            if twin is not own and twin.type not in _LEAF_TYPES:
                raise Unsaveable(f"{step.path} and {twin.name} are one object", step.site)
            own.name, own.type, own.slot = step.path, twin.type, twin.slot
        elif step.test in ("length", "entries"):
            own.length = step.length
        elif step.test == "other":
            raise Unsaveable(f"{step.path} is a {own.type.__name__}", step.site)
        own.is_absent = step.test == "absent"
        own.site = step.site
        if step.test == "entries":
            slots = range(step.into, step.into + 2 * step.length)
            listed = [
                self._arguments.setdefault(at, Argument(step.path, step.site)) for at in slots
            ]
            own.entries = list(zip(listed[::2], listed[1::2], strict=True))

    def _follow_model(self, step: Step) -> None:
        if step.test == "entries" and isinstance(self.objects[step.origin], dict):
            for slot in range(step.into + 1, step.into + 2 * step.length, 2):
                self.places[slot] = id(self.objects[step.origin]), self.objects[slot - 1]
                self.read.add(self.places[slot])
        if step.into >= 0:
            self.paths.setdefault(step.into, step.path)
        place = self.places.get(step.origin) if step.source == "slot" else self._place_of(step)
        if place is None or step.test == "inert":
            return
        self.read.add(place)
        if step.test == "type":
            self.places[step.into] = place
        if step.test == "same" and self.places.get(step.length, place) != place:
            self.shared |= {place, self.places[step.length]}

    def _place_of(self, step: Step) -> Place | None:
        owner = self.objects[step.origin] if step.origin >= 0 else None
        if step.source == "attribute":
            return id(getattr(owner, "__dict__", None)), step.key
        if step.source == "dict item":
            return id(owner), step.key
        return (id(owner), step.number) if step.source in ("item", "field") else None
