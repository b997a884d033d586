"""Tensors that gain a history by a write, and graphs that a backward pass has partly used up."""

import torch
import torch.nn.functional as F

from parity.kit import CALLS, T, attempt, case, snap


@case(replays=True)
def in_place_residual_gives_a_tensor_its_gradient(compile):
    weight = T(4, 4, grad=True)

    @compile
    def block(x):
        x = x * 2
        x += F.linear(x, weight)
        return x

    return [snap(block(T(2, 3, 4))) for _ in range(CALLS)]


@case()
def gradient_of_an_argument_after_an_in_place_residual(compile):
    weight = T(8, 8, grad=True)

    @compile
    def step(x):
        x += x @ weight
        return torch.autograd.grad(x.sum(), [x])

    return [snap(step(T(2, 16, 8))) for _ in range(CALLS)]


@case(replays=True)
def foreach_write_gives_its_arguments_a_gradient(compile):
    weight = T(grad=True)

    @compile
    def shift(a, b):
        torch._foreach_add_([a, b], [weight, weight])
        return a

    return [
        attempt(lambda: torch.autograd.grad(shift(T(), T()).sum(), weight)) for _ in range(CALLS)
    ]


@case(replays=True)
def head_gets_its_gradient_after_the_trunk_is_used_up(compile):
    @compile
    def step(trunk, head):
        features = trunk.tanh()
        features.sum().backward()
        return (features * head).sum()

    seen = []
    for _ in range(CALLS):
        trunk, head = T(grad=True), T(grad=True)
        step(trunk, head).backward(inputs=[head])
        seen.append(snap(head.grad))
    return seen


@case(replays=True)
def unused_target_becomes_the_used_one(compile):
    grad = compile(lambda a, b: torch.autograd.grad((a * a).sum(), [a, b], allow_unused=True))
    a, b = T(grad=True), T(grad=True)
    return [snap(grad(a, other)) for other in [b] * CALLS + [a] * CALLS]


@case(replays=True)
def write_to_a_sibling_of_a_saved_view_raises(compile):
    @compile
    def step(a, b, w):
        loss = (w * a).sum()
        b.add_(1)
        loss.backward()

    seen, rows = [attempt(step, T(3), T(3), T(3, grad=True)) for _ in range(CALLS)], T()
    return seen + [attempt(step, rows[0], rows[1], T(3, grad=True)) is None]


@case(replays=True)
def composites_give_their_own_operand_a_gradient(compile):
    w, seen = T(4, 4, grad=True), []
    for composite in (
        lambda x: x @ w,
        lambda x: torch.einsum("abi,ij->abj", x, w),
        lambda x: F.conv1d(x, w[:3, :3, None]),
        lambda x: torch.tensordot(x, w, 1),
        lambda x: F.layer_norm(x, (4,), w[0]),
    ):
        for f in map(
            compile,
            (
                lambda x: x.add_(composite(x)),
                lambda x: (x * 2).mul_(composite(x)),
                lambda x: (x[:1].copy_(composite(x)[1:]), x.sum()),
            ),
        ):
            seen += [(attempt(f, x := T(2, 3, 4)), snap(x)) for _ in range(CALLS)]
    return seen


@case(replays=True)
def foreach_writes_lie_within_a_backward_pass(compile):
    seen = []
    for write in (torch._foreach_add_, torch._foreach_mul_, torch._foreach_copy_):

        @compile
        def step(x, w):
            y = x * 2
            write([x, y], [w, w.sin()])
            (x * y).sum().backward()

        for _ in range(CALLS):
            w = T(grad=True)
            seen += [attempt(step, T(), w), snap(w.grad)]
    return seen


@case(replays=True)
def later_passes_reach_what_is_not_used_up(compile):
    @compile
    def step(x, w, b):
        features = (x * w).tanh()
        loss = features.sum() + b.sum()
        loss.backward()
        return loss, features

    seen = []
    for _ in range(CALLS):
        w, b = T(grad=True), T(grad=True)
        loss, features = step(T(), w, b)
        seen += [attempt(torch.autograd.grad, loss, target) for target in (b, features, w)]
    return seen


@case(replays=True)
def later_passes_raise_for_what_is_used_up(compile):
    @compile
    def step(x, w):
        loss = (x * w).square().mean()
        loss.backward()
        return loss

    seen = []
    for _ in range(CALLS):
        w = T(grad=True)
        loss = step(T(), w)
        seen += [attempt(torch.autograd.grad, loss, w), attempt(loss.backward, inputs=[w])]
    return seen


@case(replays=True)
def sibling_is_written_before_it_is_saved(compile):
    @compile
    def f(a, b, w):
        b.add_(1)
        return (w * a).sum()

    seen = []
    for index in range(2 * CALLS):
        w, rows = T(3, grad=True), T() if index >= CALLS else (T(3), T(3))
        seen.append(attempt(torch.autograd.grad, f(rows[0], rows[1], w), w))
    return seen


@case(replays=True)
def write_through_a_view_that_a_step_returned_raises(compile):
    @compile
    def step(w):
        view = w.mT
        view.square().sum().backward()
        return view.detach()

    seen = []
    for _ in range(CALLS):
        w = T(grad=True)
        later = w.sin().sum()
        step(w).add_(1)
        seen.append((w._version, attempt(later.backward) is None))
    return seen


@case(replays=True)
def gradient_that_is_a_view_gains_a_history(compile):
    @compile
    def f(x, w):
        (gradient,) = torch.autograd.grad(x.sum(), x, create_graph=True)
        gradient[0] = w[0]
        return gradient

    seen = []
    for _ in range(CALLS):
        w = T(3, grad=True)
        seen.append(attempt(torch.autograd.grad, f(T(4, 1, grad=True), w).sum(), w))
    return seen


@case(replays=True)
def write_that_nothing_reads_spoils_what_was_saved(compile):
    @compile
    def f(x, w):
        x.neg_()
        y = x + 1
        z = y * w
        y.mul_(w)
        return z

    return [attempt(f(T(), T(grad=True)).sum().backward) is None for _ in range(CALLS)]


@case(replays=True)
def second_pass_adds_to_a_gradient_that_was_saved(compile):
    @compile
    def f(w):
        w.sum().backward()
        y = w.grad * w
        y.sum().backward(retain_graph=True)
        return y

    return [attempt(f(T(grad=True)).sum().backward) is None for _ in range(CALLS)]
