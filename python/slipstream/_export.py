"""From the paths through a compiled callable to the JSON of a saved program, and its tensors."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from slipstream import _core
from slipstream._graph import Value
from slipstream._objects import Opaque, Place
from slipstream._paths import Path, paths_of
from slipstream._signature import (
    TENSOR_TYPES,
    Argument,
    Json,
    StandIn,
    Unsaveable,
    encoded,
    is_literal,
)


def _leaves(tree: Json) -> list[Json]:
    if "items" in tree:
        return [leaf for item in tree["items"] for leaf in _leaves(item)]
    return [] if tree["kind"] == "absent" else [tree]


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

    def json_of(self, compiled: _core.Compiled) -> list[Json]:
        """The traces. One that needs Python raises ValueError."""
        try:
            traces = [_Trace(self, path) for path in paths_of(compiled)]
            read = {place for trace in traces for place in trace.path.objects.read}
            shared = {place for trace in traces for place in trace.path.objects.shared}
            for trace in traces:
                try:
                    trace.finish(read, shared)
                except Unsaveable as error:
                    raise Unsaveable(str(error), error.site or trace.path.line) from None
        except Unsaveable as error:
            raise ValueError(f"cannot save a trace: {error}\n{error.site}") from None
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
    def __init__(self, program: Program, path: Path) -> None:
        self.program, self.path = program, path
        self.json: Json = {"values": path.graph.values, "weights": [], "updates": []}
        for weight, value in path.weights.values():
            index = program.add_weight(*weight)
            if path.graph.values[value]["storage"] in path.graph.written:
                program.written.add(index)
            self.json["weights"].append({"weight": index, "value": value})

    def finish(self, read: set[Place], shared: set[Place]) -> None:
        self._read, self._shared = read, shared
        self.json["nodes"] = [self._node(each) for each in self.path.graph.nodes]
        self.json["arguments"] = self._with_lines(self._arguments())
        self._unread = [leaf.pop("argument", None) for leaf in _leaves(self.json["arguments"])]
        distinct = {each.original.value for each in self.path.objects.distinct}
        positions = sorted(
            each for each in distinct if each is not None and self.json["values"][each] != "number"
        )
        self.json["distinct"] = positions if len(positions) > 1 else []
        for store in self.path.objects.stores:
            self._store(*store)
        self.json["result"] = self._tree(self.path.result)

    def _site(self, line: str | None) -> int:
        return self.program.sites.setdefault(line or self.path.line, len(self.program.sites))

    def _arguments(self) -> Json:
        items = [each.tree() for each in self.path.arguments]
        split = len(items) - len(self.path.keywords)
        keywords = {"kind": "dict", "keys": self.path.keywords, "items": items[split:]}
        return {
            "kind": "tuple",
            "items": [
                {"kind": "tuple", "name": "the positional arguments", "items": items[:split]},
                keywords | {"name": "the keyword arguments"},
            ],
        }

    def _with_lines(self, tree: Json) -> Json:
        if "items" in tree:
            tree = tree | {"items": [self._with_lines(each) for each in tree["items"]]}
        is_number = tree["kind"] == "value" and self.json["values"][tree["value"]] == "number"
        if is_number and tree["literal"] is None:
            raise Unsaveable(f"the length of {tree['name']} changes", tree["site"])
        return tree | {"site": self._site(tree.get("site"))}

    def _node(self, node: Json) -> Json:
        operands = {"operands": self._operand(node["operands"])} if "operands" in node else {}
        return node | operands | {"site": self._site(node["site"])}

    def _operand(self, operand: Any) -> Json:
        if isinstance(operand, list):
            return [self._operand(each) for each in operand]
        if isinstance(operand, torch.Tensor):
            return {"weight": self.program.add_weight(id(operand), "constant", operand)}
        return operand

    def _store(self, container: Any, key: Any, new: Any) -> None:
        place = id(container), key
        if place not in self._read:
            return  # no saved trace could tell
        is_indexed = isinstance(container, tuple | list)
        old = container[key] if is_indexed else _item(container, key)
        weight, value = self.program.weight_at.get(place), self.path.value_of(new)
        if value and value.is_tensor and weight is not None and place not in self._shared:
            self.json["updates"].append({"weight": weight, "value": self._last(new, value)})
        elif type(new) in (tuple, list) and type(old) is type(new) and len(old) == len(new):
            for index, item in enumerate(new):
                self._store(old, index, item)
        elif not (old is new or (is_literal(new) and type(old) is type(new) and old == new)):
            raise Unsaveable(f"it changes {key!r}, and a saved program's state is only tensors")

    def _last(self, held: object, value: Value) -> int:
        """An argument or a weight stays the input that it is."""
        return self.path.graph.latest(value.position) if held is value else value.position

    def _tree(self, result: Any) -> Json:
        if value := self.path.value_of(result):
            return {"kind": "value", "value": self._last(result, value)}
        if isinstance(result, Argument) and result.constant is not None:
            return result.constant
        if isinstance(result, Argument) and result.type in TENSOR_TYPES and result in self._unread:
            return {"kind": "any", "leaf": self._unread.index(result)}
        if is_literal(result):
            return {"kind": "literal", "literal": encoded(result)}
        if isinstance(result, tuple | list):
            kind = "list" if isinstance(result, list) else "tuple"
            return {"kind": kind, "items": [self._tree(each) for each in result]}
        if dataclasses.is_dataclass(result) and not isinstance(result, Mapping | StandIn):
            result = getattr(result, "__dict__", None)
        if isinstance(result, Mapping) and all(type(key) is str for key in result):
            items = [self._tree(each) for each in result.values()]
            return {"kind": "dict", "keys": list(result), "items": items}
        what = "an object" if isinstance(result, StandIn) else f"a {type(result).__name__}"
        raise Unsaveable(
            f"it returns {what}, and a saved program gives only tensors, numbers, strings, None, "
            "and tuples, lists and dicts of those"
        )


def _item(container: Any, key: Any) -> Any:
    return container.get(key, Opaque()) if isinstance(container, dict) else Opaque()
