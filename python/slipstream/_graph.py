"""The graph of one saved trace, which may be joined from those of several recorded ones."""

import dataclasses
from typing import Any

import torch

from slipstream._signature import Infeasible, Json, StandIn, Unsaveable, encoded


@dataclasses.dataclass(frozen=True)
class Value(StandIn):
    """A tensor or a number of the graph."""

    position: int
    is_tensor: bool


class Graph:
    """As in the file, but a site is still a text, and a constant tensor is still itself."""

    def __init__(self) -> None:
        self.values: list[Json] = []
        self.nodes: list[Json] = []
        self.written: set[int] = set()  # storages
        self.storages = 0
        self.newer: dict[int, int] = {}  # for a tensor that has been written in place

    def latest(self, position: int) -> int:
        """No value is used once its tensor has a newer one."""
        while position in self.newer:
            position = self.newer[position]
        return position

    def add(self, value: Json) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def check(self, number: int, expected: object, site: str) -> None:
        self.nodes.append({"check": number, "equals": encoded(expected), "site": site})


class Part:
    """Copies one recorded graph into a saved one. The positions that it is given are its own."""

    def __init__(
        self,
        graph: Graph,
        nodes: list[Json],
        values: list[Json],
        older: dict[int, int],
        lines: list[str],
    ) -> None:
        self._graph, self._nodes, self._values, self._lines = graph, nodes, values, lines
        self._older = older
        self._positions: dict[int, int] = {}
        self._storages: dict[int, int] = {}
        self._copied = 0

    def position_of(self, own: int) -> int:
        if own not in self._positions:
            value = self._values[own]
            if value != "number":
                if not value["dtype"]:
                    raise Unsaveable("it has a tensor that is not an ordinary one on the CPU")
                if value["storage"] not in self._storages:
                    self._storages[value["storage"]] = self._graph.storages
                    self._graph.storages += 1
                value = value | {"storage": self._storages[value["storage"]]}
                if value.pop("written"):
                    self._graph.written.add(value["storage"])
            self._positions[own] = self._graph.add(value)
        return self._positions[own]

    def join(self, own: int, earlier: int, site: str) -> None:
        """Makes an input of this graph a value that the saved one has already."""
        wanted, given = self._values[own], self._graph.values[earlier]
        if "number" in (wanted, given):
            if wanted != given:
                raise Infeasible
            self._positions[own] = earlier
            return
        is_same = all(wanted[key] == given[key] for key in ("dynamic", "sizes", "strides"))
        if (
            (wanted["dtype"], len(wanted["sizes"])) != (given["dtype"], len(given["sizes"]))
            or not (is_same or wanted["dynamic"] or given["dynamic"])
            or self._storages.setdefault(wanted["storage"], given["storage"]) != given["storage"]
        ):
            raise Infeasible
        if wanted["written"]:
            self._graph.written.add(given["storage"])
        if is_same:
            self._positions[own] = earlier
            return
        # The result of a call that is not derived is checked against its own type.
        call = {
            "call": "alias",
            "operands": [{"value": self._graph.latest(earlier)}],
            "derivable": False,
        }
        self._graph.nodes.append(call | {"results": [self.position_of(own)], "site": site})

    def fix(self, own: int, number: object, site: str) -> None:
        result, operands = self.position_of(own), [encoded(number)] * 2
        self._graph.nodes.append(
            {"compute": "max", "operands": operands, "result": result, "site": site}
        )

    def copy_nodes(self, end: int | None = None) -> None:
        for given in self._nodes[self._copied : end]:
            node = given | {"site": self._lines[min(given["site"], len(self._lines) - 1)]}
            if objection := node.pop("objection", None):
                raise Unsaveable(f"the operator {node['call']} {objection}", node["site"])
            for name in {"operands", "equals"} & node.keys():
                node[name] = self._operand(node[name], node["site"])
            for name in {"check", "result", "results"} & node.keys():
                node[name] = self._results(node[name])
            self._graph.nodes.append(node)
            self._copied += 1

    def _results(self, own: Any) -> Json:
        if isinstance(own, list):
            return [self._results(each) for each in own]
        if own in self._older:
            self._graph.newer[self._graph.latest(self.position_of(self._older[own]))] = (
                self.position_of(own)
            )
        return None if own is None else self.position_of(own)

    def _operand(self, operand: Any, site: str) -> Json:
        if isinstance(operand, list):
            return [self._operand(each, site) for each in operand]
        if isinstance(operand, dict) and "value" in operand:
            return {"value": self._graph.latest(self.position_of(operand["value"]))}
        if isinstance(operand, dict):
            return {key: encoded(each) for key, each in operand.items()}
        if operand is ...:
            raise Unsaveable("an operator is given a generator, or another device", site)
        return operand if isinstance(operand, torch.Tensor) else encoded(operand)
