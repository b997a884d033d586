"""Learns which tensors a call changes, so that the changes can be undone."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode


class Snapshot(TorchDispatchMode):
    """While it is entered, it saves each older tensor that is written, and each leaf's `grad`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._made: set[int] = set()  # the addresses of storages
        self._older: dict[int, torch.UntypedStorage] = {}  # held, so no address is used again
        self._written: dict[int, tuple[torch.Tensor, torch.Tensor, int | None]] = {}
        self._gradients: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}

    def __torch_dispatch__(
        self,
        op: Any,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> Any:
        given = dict(zip((each.name for each in op._schema.arguments), args, strict=False))
        given |= kwargs or {}
        for argument in op._schema.arguments:
            # The normalisations do not declare that they write to their statistics.
            writes = argument.is_write or argument.name.startswith("running_")
            for tensor in _tensors_in(given.get(argument.name)):
                self._meet(tensor, writes)
        result = op(*args, **(kwargs or {}))
        self._made |= {_address(tensor) for tensor in _tensors_in(result)} - self._older.keys()
        return result

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        """At its end, all that has been saved is as it was, and so is the random stream."""
        try:
            with torch.random.fork_rng():
                yield
        finally:
            for tensor, values, version in reversed(self._written.values()):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(values)
                if version is not None:  # so that a graph that has saved it can still be used
                    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))
            for tensor, gradient in self._gradients.values():
                tensor.grad = gradient

    def _meet(self, tensor: torch.Tensor, writes: bool) -> None:
        if _address(tensor) in self._made:
            return
        self._older[_address(tensor)] = tensor.untyped_storage()
        if writes and id(tensor) not in self._written:
            version = None if tensor.is_inference() else tensor._version
            self._written[id(tensor)] = tensor, tensor.detach().clone(), version
        if tensor.is_leaf and tensor.requires_grad:
            self._gradients.setdefault(id(tensor), (tensor, tensor.grad))


def _tensors_in(tree: object) -> list[torch.Tensor]:
    leaves = pytree.tree_leaves(tree)
    return [
        each for each in leaves if isinstance(each, torch.Tensor) and each.layout == torch.strided
    ]


def _address(tensor: torch.Tensor) -> int:
    address: int = tensor.untyped_storage()._cdata
    return address
