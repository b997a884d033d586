"""What some jobs compile, as a user would rewrite it for JAX. Each has its job's name."""

import jax
import jax.numpy as jnp
from jax import Array


def reaction(u: Array, v: Array) -> tuple[Array, Array]:
    def laplacian(a: Array) -> Array:
        return sum(jnp.roll(a, shift, axis) for axis in (0, 1) for shift in (1, -1)) - 4 * a

    rate = u * v * v
    return (
        u + 0.16 * laplacian(u) - rate + 0.035 * (1 - u),
        v + 0.08 * laplacian(v) + rate - 0.1 * v,
    )


def gravity(x: Array, v: Array) -> tuple[Array, Array]:
    offset = x[None] - x[:, None]
    v = v + 1e-3 * (offset * ((offset**2).sum(-1, keepdims=True) + 0.01) ** -1.5).sum(1)
    return x + 1e-3 * v, v


def sample_gradients(weights: dict[str, Array], batch: Array) -> list[Array]:
    def loss(weights: dict[str, Array], x: Array) -> Array:
        for layer in (0, 2, 4):
            x = (
                weights[f"{layer}.weight"] @ (jnp.tanh(x) if layer else x)
                + weights[f"{layer}.bias"]
            )
        return (x**2).mean()

    each = jax.vmap(jax.grad(loss), (None, 0))(weights, batch)
    return [each[f"{layer}.{name}"] for layer in (0, 2, 4) for name in ("weight", "bias")]
