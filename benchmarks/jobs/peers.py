"""What a job may be given as `compile`.

ONNX Runtime and OpenVINO take the place of the `forward` of a Transformers model, in float32. The
library's code around it runs as in eager. The time that they take to export and load is left out.
JAX runs the jobs that rewrites.py has, and its compiling is counted.
"""

import functools
import importlib
import inspect
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kit import Fn, untimed

Session = Callable[[dict[str, Any]], list[Any]]


class Unsupported(Exception):
    """The peer cannot run this job without a rewrite."""


def inductor(target: Any) -> Any:
    """Compiles a module's forward, so that methods such as `generate` reach it."""
    if not isinstance(target, nn.Module):
        return torch.compile(target)
    inner = target.get_base_model() if hasattr(target, "get_base_model") else target
    inner.forward = torch.compile(inner.forward)
    return target


def load_onnxruntime(path: Path) -> Session:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)


def load_openvino(path: Path) -> Session:
    os.environ["CI"] = "true"  # or else importing it may send usage statistics
    import openvino

    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda feeds: list(request.infer(feeds, share_inputs=True).values())


def export(model: nn.Module, inputs: dict[str, Tensor], load: Callable[[Path], Session]) -> Fn:
    """A function of such inputs, whatever their batch size and their length or resolution."""
    examples = {name: torch.cat([each, each]) for name, each in inputs.items()}
    free = torch.export.Dim.AUTO
    dims = {
        name: dict.fromkeys({0, each.dim() - 1, max(each.dim() - 2, 0)}, free)
        for name, each in inputs.items()
    }
    shown = model(**examples)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(model, (), path, kwargs=examples, dynamic_shapes=dims, verbose=False)
        session = load(path)

    def run(tensors: dict[str, Tensor]) -> Any:
        results = session({name: each.numpy() for name, each in tensors.items()})
        return type(shown)(**dict(zip(shown, map(torch.from_numpy, results), strict=True)))

    return run


def exported(load: Callable[[Path], Session], target: Any) -> Any:
    from transformers import PreTrainedModel

    parts = target.modules() if isinstance(target, nn.Module) else ()
    model = next((each for each in parts if isinstance(each, PreTrainedModel)), None)
    if model is None or model.can_generate():
        raise Unsupported
    original, run = model.forward, None
    names = inspect.signature(original).parameters

    @functools.wraps(original)
    def forward(*args: Tensor, **kwargs: Any) -> Any:
        nonlocal run
        given = kwargs | ({model.main_input_name: args[0]} if args else {})
        tensors = {name: given[name] for name in names if isinstance(given.get(name), Tensor)}
        if run is None:
            with untimed(), torch.inference_mode(False), torch.no_grad():
                del model.forward
                run = export(model, tensors, load)
                model.forward = forward
        return run(tensors)

    model.forward = forward
    return target


def rewritten_for_jax(target: Any) -> Fn:
    """Its results stay JAX's arrays, and each tensor that it is given is converted once."""
    # JAX starts a thread for each core that it may use.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: torch.get_num_threads()])
    with untimed():
        import jax

        import rewrites

        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        jax.devices()
    rewrite = getattr(rewrites, getattr(target, "__qualname__", "").partition(".")[0], None)
    if rewrite is None:
        raise Unsupported
    compiled = jax.jit(rewrite)
    convert = functools.cache(lambda tensor: jax.device_put(tensor.numpy()))

    def run(*args: Any) -> Any:
        args = jax.tree.map(lambda x: convert(x) if isinstance(x, Tensor) else x, args)
        return jax.block_until_ready(compiled(*args))

    return run


COMPILERS: dict[str, Callable[[], Fn]] = {
    "eager": lambda: lambda target: target,
    "slipstream": lambda: importlib.import_module("slipstream").compile,
    "inductor": lambda: inductor,
    "jax": lambda: rewritten_for_jax,
    "onnxruntime": lambda: functools.partial(exported, load_onnxruntime),
    "openvino": lambda: functools.partial(exported, load_openvino),
}
