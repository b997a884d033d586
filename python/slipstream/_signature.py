"""What guards ask of a saved program's arguments."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch

Json: TypeAlias = Any

_EXAMPLES = {int: 0, float: 0.0, bool: False}
TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter)
_LEAF_TYPES = (*TENSOR_TYPES, str, *_EXAMPLES)


class Unsaveable(Exception):
    """A trace needs something that no file can hold."""

    def __init__(self, what: str, site: str | None = None) -> None:
        super().__init__(what)
        self.site = site


class Infeasible(Exception):
    """No call could pass all the guards so far."""


class StandIn:
    """Takes the place of an object that is known only in a call."""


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
    found: StandIn | None  # in a real object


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


@dataclass(eq=False)
class Argument(StandIn):
    """All that the guards have asked of one argument, or of a part of one."""

    name: str
    site: str = ""
    type: Any = None
    twin: "Argument | None" = None  # it must be that very object
    value: int | None = None  # of the graph
    constant: Json | None = None
    length: int | None = None
    is_absent: bool | None = None
    parts: dict[object, "Argument"] = field(default_factory=dict)
    entries: list[tuple["Argument", "Argument"]] | None = None

    @property
    def original(self) -> "Argument":
        return self.twin.original if self.twin else self

    def follow(self, step: Step, site: str) -> "Argument | None":
        """Gives the part that the step looks at, and notes what it asks of that alone."""
        own = self
        if step.found is None and step.source in ("item", "dict item"):
            key = step.key if step.source == "dict item" else step.number
            own = self.parts.setdefault(key, Argument(step.path))
        elif step.found is None and step.source != "slot":
            if self.type in _LEAF_TYPES and step.test in ("absent", "inert"):
                return None  # a plain tensor has no attributes of its own
            raise Unsaveable(f"it reads {step.path}, an attribute of an argument", site)
        if step.test == "type":
            own._learn(type=step.expected)
        elif step.test == "equals":
            if (constant := tree_of_constant(step.expected)) is None:
                raise Unsaveable(f"the argument {step.path} is {step.expected!r}", site)
            own._learn(type=type(step.expected), constant=constant)
        elif step.test in ("length", "entries"):
            own._learn(length=step.length)
        elif step.test == "other":
            raise Unsaveable(f"{step.path} is a {own.type.__name__}", site)
        if step.test != "inert":
            own._learn(is_absent=step.test == "absent")
        if step.test in ("type", "equals", "same"):
            own.name = step.path
        if step.test == "entries" and own.entries is None:
            own.entries = [
                (Argument(step.path, site), Argument(step.path, site)) for _ in range(step.length)
            ]
        own.site = site
        return own

    def become(self, twin: "Argument") -> None:
        own, twin = self.original, twin.original
        if own is twin:
            return
        if twin.type not in _LEAF_TYPES:
            raise Unsaveable(f"{self.name} and {twin.name} are one object", self.site)
        if own.value is not None or own.constant is not None:
            raise Infeasible  # an earlier part of the call has taken it for another
        own._learn(type=twin.type)
        own.twin = twin

    def _learn(self, **facts: object) -> None:
        for name, fact in facts.items():
            if getattr(self, name) is not None and repr(getattr(self, name)) != repr(fact):
                raise Infeasible
            setattr(self, name, fact)

    def tree(self) -> Json:
        return {"name": self.name, "site": self.site} | self._content()

    def _content(self) -> Json:
        if self.is_absent:
            return {"kind": "absent"}
        if self.original.value is not None:
            return {
                "kind": "value",
                "value": self.original.value,
                "literal": _EXAMPLES.get(self.type),
            }
        if self.constant is not None:
            return self.constant
        if self.type in (tuple, list) and self.length is not None:
            parts = [
                self.parts.get(at, Argument(f"{self.name}[{at}]")) for at in range(self.length)
            ]
            return {"kind": self.type.__name__, "items": [each.tree() for each in parts]}
        if self.type is dict:
            return self._dict()
        if self.parts or self.type not in (None, tuple, list, *_LEAF_TYPES):
            raise Unsaveable(
                f"{self.name} is a {self.type.__name__}, and a saved program takes only tensors, "
                "numbers, strings, None, and tuples, lists and dicts of a fixed size",
                self.site,
            )
        return {"kind": "any", "argument": self}

    def _dict(self) -> Json:
        parts = dict(self.parts)
        if self.entries is not None or self.length == 0:
            listed = {(key.constant or {}).get("literal"): item for key, item in self.entries or ()}
            parts = {key: _better(item, parts.get(key)) for key, item in listed.items()}
        elif self.length is not None:
            raise Unsaveable(f"it reads the length of {self.name}, but not its keys", self.site)
        if not all(isinstance(key, str) for key in parts):
            raise Unsaveable(f"{self.name} has a key that is no string", self.site)
        return {
            "kind": "open dict" if self.length is None else "dict",
            "keys": list(parts),
            "items": [each.tree() for each in parts.values()],
        }


def _better(listed: Argument, looked_up: Argument | None) -> Argument:
    """A dict's item may have been read both ways, and the file has room for only one."""
    if looked_up is None or looked_up.tree()["kind"] == "any":
        return listed
    ways = [each._content() for each in (listed, looked_up)]
    if ways[0]["kind"] != "any" and ways[0] != ways[1]:
        raise Unsaveable(f"it reads {looked_up.name} both by its key and in a loop", listed.site)
    return looked_up
