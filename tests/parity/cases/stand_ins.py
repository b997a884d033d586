"""What works on a callable also works on the compiled one that stands in for it."""

import asyncio
import copy
import functools
import inspect

import torch

from parity.kit import T, attempt, case

MANY = 24


def many(fn, *args):
    return [attempt(fn, *args) for _ in range(MANY)]


class Scale:
    def __init__(self):
        self.factor = 2.0

    def __call__(self, x):
        return x * self.factor

    def times(self, x, shift=1.0):
        return x * self.factor + shift


@case()
def compiled_module_is_exported(compile):
    model, x = compile(torch.nn.Linear(3, 2)), T()
    return [torch.export.export(model, (x,)).module()(x)]


@case(replays=True)
def optimiser_step_is_compiled_before_its_scheduler(compile):
    weight = T(grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    optimizer.step = compile(optimizer.step)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 8)
    for _ in range(MANY):
        weight.grad = T()
        optimizer.step()
        schedule.step()
    return [weight]


@case(replays=True)
def bound_method_is_kept_on_another_class(compile):
    class Service:
        predict = compile(torch.nn.Linear(3, 2).forward)

    return many(Service().predict, T())


@case(replays=True)
def only_functions_bind_on_a_class(compile):
    class Service:
        factor = 3.0
        method = compile(Scale().times)
        partial = compile(functools.partial(lambda *args: args[-1] * len(args)))
        builtin = compile(torch.sin)
        instance = compile(Scale())
        function = compile(Scale.times)

    def caller(service, x):
        return service.method(x), service.builtin(x), service.instance(x), service.function(x)

    x = T()
    return [
        caller(Service(), x),
        attempt(Service().partial, x),
        *many(compile(caller), Service(), x),
    ]


@case(replays=True)
def function_has_its_code_and_defaults(compile):
    def plain(x, scale=2.0, *, shift=1.0):
        return x * scale + shift + len(seen)

    seen, f = [], compile(plain)
    facts = [f.__code__ is plain.__code__, f.__defaults__, f.__kwdefaults__, len(f.__closure__)]
    facts += [f.__globals__ is globals(), inspect.getfullargspec(f).args, many(f, T())]
    f.__defaults__, f.__kwdefaults__ = (3.0,), {"shift": 5.0}
    return [*facts, many(f, T()), many(compile(lambda x: x * f.__defaults__[0]), T())]


@case(replays=True)
def method_has_its_function_and_its_object(compile):
    scale, other = Scale(), Scale()
    other.factor, f = 5.0, compile(scale.times)
    facts = [f.__self__ is scale, f.__func__.__name__, str(inspect.signature(f))]
    return [*facts, many(f.__func__.__get__(other), T()), many(copy.deepcopy(f), T())]


@case(replays=True)
def other_callables_keep_their_state(compile):
    scale, partial = compile(Scale()), compile(functools.partial(torch.add, alpha=2))
    seen = [scale.factor, many(scale, T()), partial.func is torch.add, partial.keywords]
    scale.factor = 4.0
    cached = compile(functools.lru_cache(4)(lambda n: n))
    cached(1)
    cached.cache_clear()
    return [*seen, many(scale, T()), scale.times(T()), cached.cache_info().currsize]


@case()
def each_kind_of_function_is_still_one(compile):
    async def coroutine(x):
        return x + 1

    def generator(x):
        yield x

    async def stream(x):
        yield x

    class Holder:
        method = coroutine

    asks = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    kinds = [compile(each) for each in (coroutine, generator, stream, Holder().method, Scale())]
    return [[ask(each) for ask in asks for each in kinds], asyncio.run(kinds[0](T()))]


@case()
def other_compilers_take_it(compile):
    model, x = compile(torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.ReLU())), T()
    made = torch.fx.symbolic_trace(model), torch.jit.script(model), torch.jit.trace(model, x)
    return [each(x) for each in made]


@case()
def wrapper_of_a_method_is_no_method(compile):
    method = compile(Scale().times)
    return [
        hasattr(functools.wraps(method)(lambda x: x), name) for name in ("__func__", "__self__")
    ]
