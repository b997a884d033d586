"""Follows the guards and the scripts of traces, with stand-ins for what only a call would have."""

import contextlib
import functools
from typing import Any, TypeAlias

from slipstream._graph import Graph, Value
from slipstream._signature import TENSOR_TYPES, Argument, Infeasible, StandIn, Step, Unsaveable

# The identity of a container, and a key, an index or an offset within it.
Place: TypeAlias = tuple[int, object]

_CACHED_FUNCTION = type(functools.cache(int))


class Opaque(StandIn):
    """What could not be built."""


class Objects:
    """What one path through a call has read, built and stored."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.read: set[Place] = set()
        self.shared: set[Place] = set()  # they must hold the same object as another does
        self.distinct: list[Argument] = []
        self.stores: list[tuple[Any, Any, Any]] = []  # a container, a key and what is put there
        # By identity: what the scripts have made, and those of them that lack a field.
        self._new: dict[int, Any] = {}
        self._unfinished: set[int] = set()

    # ---- Guards.

    def follow(self, steps: list[Step], slots: list[Any], lines: list[str]) -> dict[int, Place]:
        """Fills in the slots that lead from stand-ins. Gives the places of the model's slots."""
        places: dict[int, Place] = {}
        for step in steps:
            site = lines[min(step.site, len(lines) - 1)]
            origin = slots[step.origin] if step.origin >= 0 else None
            if id(origin) in self._unfinished or isinstance(step.found or origin, Opaque):
                raise Unsaveable(f"after a branch it reads {step.path}, which it made before", site)
            if step.test == "distinct":
                self._tell_apart([slots[slot] for slot in step.slots])
            elif isinstance(stand_in := step.found or origin, StandIn):
                self._follow_stand_in(step, stand_in, slots, site)
            elif step.test != "signature":
                self._follow_model(step, slots, places, site)
        return places

    def _follow_stand_in(self, step: Step, origin: StandIn, slots: list[Any], site: str) -> None:
        own = origin.follow(step, site) if isinstance(origin, Argument) else origin
        if own is None or (isinstance(own, Value) and not self._test(step, own, site)):
            return
        if step.test == "type":
            slots[step.into] = own
        elif step.test == "not same":
            self._tell_apart([own, slots[step.length]])
        elif step.test == "same":
            other = slots[step.length]
            if isinstance(own, Argument) and isinstance(other, Argument):
                own.become(other)
                self._tell_apart(self.distinct, are_known=True)
            elif own != other:
                raise Infeasible
        elif step.test == "entries" and isinstance(own, Argument):
            listed = [each for pair in own.entries or () for each in pair]
            slots[step.into : step.into + len(listed)] = listed

    def _test(self, step: Step, value: Value, site: str) -> bool:
        """Whether the step is about the value itself, and not about an attribute that it lacks."""
        if step.found is None and step.source != "slot":
            if step.test in ("absent", "inert"):
                return False
            raise Unsaveable(f"after a branch it reads {step.path}", site)
        numbers = int, float, bool
        if step.test == "equals" and not value.is_tensor and type(step.expected) in numbers:
            self._graph.check(value.position, step.expected, site)
        elif step.test in ("equals", "absent") or (
            step.test == "type"
            and step.expected not in (TENSOR_TYPES if value.is_tensor else numbers)
        ):
            raise Infeasible
        return True

    def _tell_apart(self, objects: list[Any], *, are_known: bool = False) -> None:
        stand_ins = [each for each in objects if isinstance(each, StandIn)]
        if len({getattr(each, "original", each) for each in stand_ins}) < len(stand_ins):
            raise Infeasible
        if not are_known:
            new = [each for each in stand_ins if each not in self.distinct]
            self.distinct += [each for each in new if isinstance(each, Argument)]

    def _follow_model(
        self, step: Step, slots: list[Any], places: dict[int, Place], site: str
    ) -> None:
        owner = slots[step.origin] if step.origin >= 0 else None
        if id(owner) in self._new:
            return
        if step.test == "entries" and isinstance(owner, dict):
            for slot in range(step.into + 1, step.into + 2 * step.length, 2):
                places[slot] = id(owner), slots[slot - 1]
                self.read.add(places[slot])
        place = places.get(step.origin) if step.source == "slot" else _place_of(step, owner)
        is_whole = step.source == "slot" and step.test in ("length", "entries", "other")
        for container, key, _ in self.stores:
            if step.test != "inert" and (
                place == (id(container), key) or (is_whole and owner is container)
            ):
                raise Unsaveable(f"after a branch it reads {step.path}, which it has changed", site)
        if place is None or step.test == "inert":
            return
        self.read.add(place)
        if step.test == "type":
            places[step.into] = place
        if step.test == "same" and places.get(step.length, place) != place:
            self.shared |= {place, places[step.length]}

    # ---- Scripts.

    def _store(self, container: Any, key: Any, new: Any) -> None:
        self.stores = [each for each in self.stores if each[0] is not container or each[1] != key]
        if not (isinstance(container, dict) and key in container and container[key] is new):
            self.stores.append((container, key, new))

    def perform(self, action: str, number: int, given: list[Any]) -> Any:
        builds = action == "call" and isinstance(given[0], type)
        subject = given[1:2] if action in ("call", "set through") else given[:1]
        is_older = not builds and any(
            id(each) not in self._new and not isinstance(each, type) for each in subject
        )
        if is_older and action == "instance dict":
            return Opaque() if isinstance(given[0], StandIn) else vars(given[0])
        if is_older and action in ("set item", "set field"):
            if isinstance(given[0], StandIn):
                raise Unsaveable("it stores into one of its arguments")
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
        if action in ("set field", "set through", "advance"):
            self._unfinished.add(id(subject[0]))
        made = _build(action, given)
        return self._new.setdefault(id(made), made) if made is not None else None


def _place_of(step: Step, owner: Any) -> Place | None:
    if step.source == "attribute":
        return id(getattr(owner, "__dict__", None)), step.key
    if step.source == "dict item":
        return id(owner), step.key
    return (id(owner), step.number) if step.source in ("item", "field") else None


def _build(action: str, given: list[Any]) -> Any:
    if action in ("tuple", "list", "dict"):
        return {"tuple": tuple, "list": list, "dict": dict}[action](given)
    if isinstance(given[0], Opaque):
        return Opaque()
    if action == "instance dict":
        return vars(given[0])
    if action == "append":
        return given[0].append(given[1])
    if action == "set item":
        return dict.__setitem__(*given)
    if action == "call":
        with contextlib.suppress(TypeError):  # it wants a real number
            return given[0](*given[1:])
    return Opaque()
