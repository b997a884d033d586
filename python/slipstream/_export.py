"""From the traces of a compiled callable to the JSON of a saved program, and its tensors."""

import contextlib
import dataclasses
import functools
import linecache
from collections.abc import Mapping
from types import CodeType
from typing import Any

import torch

from slipstream._signature import (
    Json,
    Place,
    Signature,
    Step,
    Unsaveable,
    encoded,
    is_literal,
)

_OBSTACLES = {
    "real call": "it makes a call that only Python can make",
    "cut": (
        "it is cut at a loop or a branch. A loop must have the same count in each call, and "
        "fullgraph=True keeps a branch whole"
    ),
    "backward": "it runs a backward pass",
    "too long": "it has more than 20,000 operators and checks",
}
_CACHED_FUNCTION = type(functools.cache(int))
_NO_LINE = "in code that has no Python source"


@dataclasses.dataclass(frozen=True)
class _Value:
    """Stands for a tensor or a number of the graph, while a trace's result is built."""

    position: int
    is_tensor: bool


class _Opaque:
    """Stands for what could not be built, or is known only in a call."""


@dataclasses.dataclass
class _Unread(_Opaque):
    """Stands for a tensor among the arguments that no operator reads."""

    slot: int


def _leaves(tree: Json) -> list[Json]:
    if "items" in tree:
        return [leaf for item in tree["items"] for leaf in _leaves(item)]
    return [] if tree["kind"] == "absent" else [tree]


def _line(place: tuple[CodeType, int] | None) -> str:
    if place is None:
        return _NO_LINE
    code, line = place
    source = linecache.getline(code.co_filename, line).strip()
    return f"{code.co_filename}:{line}, in {code.co_qualname}" + (f"\n  {source}" if source else "")


def span_of(tensor: torch.Tensor) -> int:
    """The elements from its first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def _overlap(*tensors: torch.Tensor) -> bool:
    ends = [each.data_ptr() + span_of(each) * each.element_size() for each in tensors]
    return max(each.data_ptr() for each in tensors) < min(ends)


class Program:
    """What the traces of one file share."""

    def __init__(self) -> None:
        self.weights: list[tuple[str, torch.Tensor]] = []
        self.written: set[int] = set()  # weights
        self.sites: dict[str, int] = {}
        self.weight_at: dict[object, int] = {}  # by its place, or else by its identity

    def add_weight(self, key: object, name: str, tensor: torch.Tensor) -> int:
        if key not in self.weight_at:
            self.weight_at[key] = len(self.weights)
            self.weights.append((name, tensor))
        return self.weight_at[key]

    def json_of(self, exported: list[tuple[Any, ...]]) -> list[Json]:
        """Takes what `_core.export_traces` gives. One that needs Python raises ValueError."""
        for each in exported:
            if isinstance(each[0], str):
                raise ValueError(f"cannot save a trace: {_OBSTACLES[each[0]]}\n{_line(each[1])}")
        traces = [_Trace(self, *each) for each in exported]
        read = {place for trace in traces for place in trace.signature.read}
        shared = {place for trace in traces for place in trace.signature.shared}
        for trace in traces:
            try:
                trace.finish(read, shared)
            except Unsaveable as error:
                line = trace.line_at(len(trace.lines) if error.site is None else error.site)
                raise ValueError(f"cannot save a trace: {error}\n{line}") from None
        self._check_sharing()
        return [trace.json for trace in traces]

    def _check_sharing(self) -> None:
        """Each weight gets memory of its own, so a write to one would not reach another."""
        for written in self.written:
            name, tensor = self.weights[written]
            for index, (other_name, other) in enumerate(self.weights):
                if index != written and _overlap(tensor, other):
                    raise ValueError(
                        f"cannot save a trace: it writes to {name}, "
                        f"which shares memory with {other_name}"
                    )


class _Trace:
    def __init__(
        self,
        program: Program,
        guards: tuple[list[tuple[Any, ...]], list[Any], list[bool]],
        graph: tuple[list[Json], list[Json], dict[int, int], dict[int, int], dict[int, int]],
        taken: list[tuple[int, int]],
        numbers: list[tuple[int, int]],
        scripts: list[list[tuple[str, int, list[tuple[str, int, Any]]]]],
        result: tuple[str, int, Any],
        lines: list[tuple[CodeType, int] | None],
    ) -> None:
        self.program, self.lines, self._scripts, self._result = program, lines, scripts, result
        steps, objects, is_given = guards
        self._nodes, values, inputs, self._made, self._numbers = graph
        try:
            self.signature = Signature([Step(*each) for each in steps], objects, is_given)
        except Unsaveable as error:
            raise ValueError(
                f"cannot save a trace: {error}\n{self.line_at(error.site or 0)}"
            ) from None
        self.json: Json = {"values": values, "weights": [], "updates": []}
        self._inputs = {slot: inputs[held] for held, slot in taken if held in inputs}
        self._held: dict[int, Any] = {}
        self._temporaries: list[Any] = []
        self._new: dict[int, Any] = {}  # what the scripts have made, by identity
        for held, slot in taken:
            known = _Opaque() if is_given[slot] else objects[slot]
            if is_given[slot] and self.signature.is_tensor(slot):
                known = _Unread(slot)
            self._held[held] = _Value(inputs[held], True) if held in inputs else known
            if held in inputs and not is_given[slot]:
                self._add_weight(slot, inputs[held])
        self._fixed: dict[int, object] = {}  # the model's numbers, which a file cannot change
        for number, slot in numbers:
            if not is_given[slot]:
                found = objects[slot]
                self._fixed[self._numbers[number]] = len(found) if type(found) is list else found
            else:
                self._inputs[slot] = self._numbers[number]

    def line_at(self, site: int) -> str:
        return _line(self.lines[min(site, len(self.lines) - 1)] if self.lines else None)

    def finish(self, read: set[Place], shared: set[Place]) -> None:
        self._read, self._shared = read, shared
        for value in self.json["values"]:
            if value != "number" and not value["dtype"]:
                raise Unsaveable("it has a tensor that is not an ordinary one on the CPU")
            if value != "number":
                del value["written"]
        nodes = [self._fixing(position, number) for position, number in self._fixed.items()]
        self.json["nodes"] = nodes + [self._node(each) for each in self._nodes]
        self.json["arguments"] = self._with_lines(self.signature.tree(self._inputs))
        self._leaf_slots = [leaf.pop("slot", None) for leaf in _leaves(self.json["arguments"])]
        distinct = {self._inputs[slot] for slot in self.signature.distinct if slot in self._inputs}
        self.json["distinct"] = sorted(distinct) if len(distinct) > 1 else []
        for script in self._scripts:
            self._temporaries = []
            for action, number, operands in script:
                self._temporaries.append(self._perform(action, number, operands))
        self.json["result"] = self._tree(self._load(self._result))

    def _add_weight(self, slot: int, value: int) -> None:
        tensor = self.signature.objects[slot]
        key = self.signature.places.get(slot, id(tensor))
        weight = self.program.add_weight(key, self.signature.paths.get(slot, "weight"), tensor)
        if self.json["values"][value]["written"]:
            self.program.written.add(weight)
        self.json["weights"].append({"weight": weight, "value": value})

    def _site(self, site: int) -> int:
        return self.program.sites.setdefault(self.line_at(site), len(self.program.sites))

    def _with_lines(self, tree: Json) -> Json:
        if "items" in tree:
            tree = tree | {"items": [self._with_lines(each) for each in tree["items"]]}
        is_number = tree["kind"] == "value" and self.json["values"][tree["value"]] == "number"
        if is_number and tree["literal"] is None:
            raise Unsaveable(f"the length of {tree['name']} changes", tree["site"])
        return tree | {"site": self._site(tree.get("site", 0))}

    # ---- The graph.

    def _fixing(self, position: int, number: object) -> Json:
        operands = [encoded(number)] * 2
        return {"compute": "max", "operands": operands, "result": position, "site": self._site(0)}

    def _node(self, node: Json) -> Json:
        if objection := node.pop("objection", None):
            raise Unsaveable(f"the operator {node['call']} {objection}", node["site"])
        for name in {"operands", "equals"} & node.keys():
            node[name] = self._operand(node[name], node["site"])
        return node | {"site": self._site(node["site"])}

    def _operand(self, operand: Any, site: int) -> Json:
        if isinstance(operand, list):
            return [self._operand(each, site) for each in operand]
        if isinstance(operand, dict):
            return {key: encoded(each) for key, each in operand.items()}
        if isinstance(operand, torch.Tensor):
            return {"weight": self.program.add_weight(id(operand), "constant", operand)}
        if operand is ...:
            raise Unsaveable("an operator is given a generator, or another device", site)
        return encoded(operand)

    # ---- The scripts, which build the result and make the stores.

    def _load(self, operand: tuple[str, int, Any]) -> Any:
        kind, index, constant = operand
        if kind in ("tensor", "number"):
            return _Value(
                (self._made if kind == "tensor" else self._numbers)[index], kind == "tensor"
            )
        if kind in ("held", "temporary"):
            return self._held[index] if kind == "held" else self._temporaries[index]
        return constant

    def _perform(self, action: str, number: int, operands: list[tuple[str, int, Any]]) -> Any:
        given = [self._load(each) for each in operands]
        subject = given[1:2] if action in ("call", "set through") else given[:1]
        is_older = any(id(each) not in self._new and not isinstance(each, type) for each in subject)
        if action == "keep":
            self._held[number] = given[0]
            return None
        if is_older and action == "instance dict":
            return _Opaque() if isinstance(given[0], _Opaque | _Value) else vars(given[0])
        if is_older and action in ("set item", "set field"):
            self._store(given[0], given[1] if action == "set item" else number, given[-1])
            return None
        is_of_set = action == "call" and (given[0] is set.add or given[0] is set.discard)
        if is_older and is_of_set and (given[2] in given[1]) == (given[0] is set.add):
            return None  # it changes nothing, as when a module's buffer is assigned
        if is_older and isinstance(subject[0], _CACHED_FUNCTION):
            return None  # its entries and counts, which no saved trace could tell
        if is_older and action in ("call", "append", "set through", "advance"):
            raise Unsaveable(
                f"it changes a {type(subject[0]).__name__} that is older than the call"
            )
        made = self._build(action, given)
        return self._new.setdefault(id(made), made)

    @staticmethod
    def _build(action: str, given: list[Any]) -> Any:
        if action in ("tuple", "list", "dict"):
            return {"tuple": tuple, "list": list, "dict": dict}[action](given)
        if isinstance(given[0], _Opaque):
            return _Opaque()
        if action == "instance dict":
            return vars(given[0])
        if action == "append":
            return given[0].append(given[1])
        if action == "set item":
            return dict.__setitem__(*given)
        if action == "call":
            with contextlib.suppress(TypeError):  # it wants a real number
                return given[0](*given[1:])
        return _Opaque()

    def _store(self, container: Any, key: Any, new: Any) -> None:
        place = id(container), key
        if isinstance(container, _Opaque | _Value):
            raise Unsaveable("it stores into one of its arguments")
        if place not in self._read:
            return  # no saved trace could tell
        is_indexed = isinstance(container, tuple | list)
        old = container[key] if is_indexed else _item(container, key)
        weight = self.program.weight_at.get(place)
        if (
            isinstance(new, _Value)
            and new.is_tensor
            and weight is not None
            and place not in self._shared
        ):
            self.json["updates"].append({"weight": weight, "value": new.position})
        elif type(new) in (tuple, list) and type(old) is type(new) and len(old) == len(new):
            for index, item in enumerate(new):
                self._store(old, index, item)
        elif not (old is new or (is_literal(new) and type(old) is type(new) and old == new)):
            raise Unsaveable(f"it changes {key!r}, and a saved program's state is only tensors")

    def _tree(self, result: Any) -> Json:
        if isinstance(result, _Value):
            return {"kind": "value", "value": result.position}
        if isinstance(result, _Unread) and result.slot in self._leaf_slots:
            return {"kind": "any", "leaf": self._leaf_slots.index(result.slot)}
        if is_literal(result):
            return {"kind": "literal", "literal": encoded(result)}
        if isinstance(result, tuple | list):
            kind = "list" if isinstance(result, list) else "tuple"
            return {"kind": kind, "items": [self._tree(each) for each in result]}
        if dataclasses.is_dataclass(result) and not isinstance(result, Mapping):
            result = getattr(result, "__dict__", None)
        if isinstance(result, Mapping) and all(type(key) is str for key in result):
            items = [self._tree(each) for each in result.values()]
            return {"kind": "dict", "keys": list(result), "items": items}
        what = "an object" if isinstance(result, _Opaque) else f"a {type(result).__name__}"
        raise Unsaveable(
            f"it returns {what}, and a saved program gives only tensors, numbers, strings, None, "
            "and tuples, lists and dicts of those"
        )


def _item(container: Any, key: Any) -> Any:
    return container.get(key, _Opaque()) if isinstance(container, dict) else _Opaque()
