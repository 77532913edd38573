"""How does an optimizer respond to a small change in the gradient, or in the weights?

With its second moments held still, an optimizer is a linear filter for each weight. We measure
that filter by differentiating `update`, so no optimizer's formula is repeated here.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from optax_ada import _jaxpr
from optax_ada._optimizers import (
    CompensatedState,
    ScaleByAdaDeltaState,
    ScaleByAmsgradState,
    unpacked,
)
from optax_ada.dynamics._curvature import hessian
from optax_ada.dynamics._curvature.hessian import Loss, Vector
from optax_ada.dynamics._vectors import finite_or_zero, floats_of

_Step: TypeAlias = Callable[[Vector, Vector, optax.OptState], tuple[Vector, optax.OptState]]
"""Takes gradients, weights and a state. Returns updates and a state."""

# These change their rule from step to step, or with the size of the weights.
_UNMODELLED = (
    optax.FactoredState,
    optax.LookaheadState,
    optax.MultiStepsState,
    optax.ScaleByLBFGSState,
    optax.contrib.ScheduleFreeState,
)
# An update shows only the product of the rate and the moments' scale. For these states we know
# how to take the scale out, and so can tell the rate.
_AVERAGES = (
    optax.EmaState,
    optax.ScaleByAdamState,
    optax.ScaleByAmsgradState,
    optax.ScaleByRmsState,
    optax.ScaleByRssState,
)
_ADADELTAS = optax.ScaleByAdaDeltaState, ScaleByAdaDeltaState
_KNOWN = *_AVERAGES, *_ADADELTAS, ScaleByAmsgradState, optax.TraceState
_ROOTS = frozenset({"sqrt", "rsqrt", "pow"})
# A second moment so large that adding epsilon to its root changes nothing.
_LARGE = 2.0**40
# Gradients and weights times this are too small to change a second moment or to be clipped.
_SMALL = 1e-12
# The relative error above which a response is not that of a filter with one momentum.
_MISFIT = 1e-2


class Response(NamedTuple):
    """How far each weight moves against a unit input.

    Attributes:
        steady: For a gradient that stays the same.
        alternating: For a gradient that changes its sign at each step.
        decay: For a displacement of the weight that changes its sign at each step.
        rate: The optimizer's learning rate, or NaN if its state is of an unknown type.
        valid: Whether these describe the optimizer.
    """

    steady: Vector
    alternating: Vector
    decay: Vector
    rate: jax.Array
    valid: jax.Array


def measure(
    loss_fn: Loss, params: optax.Params, tx: optax.GradientTransformation, state: optax.OptState
) -> Response | None:
    """The response of the update that `tx` is about to make, or None if it is no such filter."""
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(
            f"tx must be an Optax transformation; got a {type(tx).__name__}. For an nnx.Optimizer, "
            "pass optimizer.tx and optimizer.opt_state."
        )
    initial = jax.eval_shape(tx.init, params)
    if any(_holds(initial, kind) for kind in _UNMODELLED):
        return None
    state = _in_full_precision(unpacked(_shaped_as(initial, state)))
    structure = jax.tree.structure(params)
    value, grads = jax.value_and_grad(loss_fn)(params)
    weights, gradient = (
        [hessian.widened(leaf) for leaf in jax.tree.leaves(tree)] for tree in (params, grads)
    )
    gradient = [leaf.conj() for leaf in gradient]

    def step(gradient: Vector, weights: Vector, state: optax.OptState) -> tuple[Vector, object]:
        grads, params = (jax.tree.unflatten(structure, leaves) for leaves in (gradient, weights))
        updates, state = optax.with_extra_args_support(tx).update(
            grads, state, params, value=value, grad=grads, value_fn=loss_fn
        )
        return jax.tree.leaves(updates), _in_full_precision(state)

    zeros, ones = optax.tree.zeros_like(weights), optax.tree.ones_like(weights)
    held = _with_roots_held(step, gradient, weights, state)
    state = _with_gradient_counted(step, gradient, weights, state)
    to_gradient = _impulse_response(held, state, ones, zeros)
    to_weights = _impulse_response(held, state, zeros, ones)
    steady, alternating = _total(to_gradient, 1), _total(to_gradient, -1)

    # Each weight must respond to its own gradient alone, however large the weights are.
    mixed = hessian.scattered_like(weights)
    nearby = optax.tree.scale(_SMALL, (gradient, weights))
    _, moved = jax.jvp(lambda g: step(g, nearby[1], state)[0], (nearby[0],), (mixed,))
    _, alone = jax.jvp(lambda g: step(g, zeros, state)[0], (zeros,), (ones,))
    separate = _agree(
        [finite_or_zero(a).real * m for a, m in zip(alone, mixed, strict=True)],
        list(map(finite_or_zero, moved)),
    )
    one_momentum = _agree(
        [r[3] for r in to_gradient],
        [r[2] * _momentum(r) for r in to_gradient],
        scale=[r[0] for r in to_gradient],
    )
    fresh = _in_full_precision(unpacked(tx.init(params)))
    is_known = _has_only_known_moments(step, state, fresh, weights)
    rate = jnp.where(is_known, _learning_rate(step, state, weights), jnp.nan)
    valid = separate & one_momentum & (optax.tree.sum(alternating) > 0)
    return Response(steady, alternating, _total(to_weights, -1), rate, valid)


def _shaped_as(initial: optax.OptState, state: optax.OptState) -> optax.OptState:
    """The state's arrays in the containers of `initial`. NNX keeps them in its own."""
    expected, structure = jax.tree.flatten(initial)
    leaves = list(map(jnp.asarray, jax.tree.leaves(state)))
    if [leaf.shape for leaf in leaves] != [leaf.shape for leaf in expected]:
        raise ValueError("opt_state does not fit: it must come from tx.init(params) or tx.update.")
    return jax.tree.unflatten(structure, leaves)


def _in_full_precision(state: optax.OptState) -> optax.OptState:
    """The state with nothing rounded to 16 bits, which would blur the momentum."""

    def plain(node: optax.OptState) -> optax.OptState:
        if isinstance(node, CompensatedState):
            return CompensatedState(_in_full_precision(node.inner_state), None)
        return node

    state = jax.tree.map(plain, state, is_leaf=lambda node: isinstance(node, CompensatedState))
    floats, rebuild = floats_of(state)
    return rebuild([hessian.widened(jnp.asarray(leaf)) for leaf in floats])


def _with_gradient_counted(
    step: _Step, gradient: Vector, weights: Vector, state: optax.OptState
) -> optax.OptState:
    """Takes the moments from after this step, and leaves step counts and schedules as they are."""
    zeros = optax.tree.zeros_like(weights)
    old, rebuild = floats_of(state)
    real, idle = (
        floats_of(step(g, w, state)[1])[0] for g, w in ((gradient, weights), (zeros,) * 2)
    )
    return rebuild([jnp.where(r == i, o, r) for o, r, i in zip(old, real, idle, strict=True)])


def _with_roots_held(
    step: _Step, gradient: Vector, weights: Vector, state: optax.OptState
) -> _Step:
    """`step`, with each root fixed at its value in the real update, which has these arguments.

    That holds the second moments still, exactly, wherever the state keeps them. The real update
    runs beside the given one, as the first of a pair.
    """

    def hold(equation: _jaxpr.Equation, arrays: list[jax.Array]) -> Vector | None:
        if equation.primitive.name not in _ROOTS:
            return None
        (own,) = _jaxpr.bind(equation, list(map(jax.lax.stop_gradient, arrays)))
        real = jax.lax.all_gather(own, "pair")[0]
        # The norm of a zero gradient stays 0, so that clipping remains inactive.
        return [jnp.where(own == 0, own, real)]

    def held(*given: Vector | optax.OptState) -> tuple[Vector, optax.OptState]:
        pair = jax.tree.map(lambda *both: jnp.stack(both), (gradient, weights, state), given)
        results = jax.vmap(_jaxpr.rewritten(step, hold), axis_name="pair")(*pair)
        return jax.tree.map(lambda both: both[1], results)

    return held


def _impulse_response(
    step: _Step, state: optax.OptState, gradient: Vector, weights: Vector
) -> Vector:
    """Minus the first four updates after a small impulse, along a new first axis.

    The derivative is taken where gradient and weights are 0. There no second moment responds.
    """
    moments, rebuild = floats_of(state)
    zeros = optax.tree.zeros_like(weights)

    def update(inputs: tuple[Vector, Vector], moments: Vector) -> tuple[Vector, Vector]:
        updates, new = step(*inputs, rebuild(moments))
        return updates, optax.tree.cast_like(floats_of(new)[0], moments)

    def respond(carried: Vector, on: jax.Array) -> tuple[Vector, Vector]:
        impulse = jax.tree.map(lambda leaf: jnp.where(on, leaf, 0), (gradient, weights))
        _, (updates, carried) = jax.jvp(update, ((zeros, zeros), moments), (impulse, carried))
        # Optax's Adam has no finite derivative for a weight that never had a gradient.
        return carried, [-finite_or_zero(leaf).real for leaf in updates]

    return jax.lax.scan(respond, optax.tree.zeros_like(moments), jnp.arange(4) == 0)[1]


def _momentum(response: jax.Array) -> jax.Array:
    """The factor by which an impulse response falls at each step, after its first."""
    return finite_or_zero(response[2] / response[1])


def _total(responses: Vector, sign: int) -> Vector:
    """Sums each response as a geometric series, with alternating signs if `sign` is -1."""
    return [r[0] + sign * r[1] / (1 - sign * _momentum(r)) for r in responses]


def _agree(left: Vector, right: Vector, scale: Vector | None = None) -> jax.Array:
    size = functools.partial(optax.tree.norm, ord=1)
    return size(optax.tree.sub(left, right)) <= _MISFIT * size(scale or left)


def _holds(state: optax.OptState, kind: type) -> bool:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return any(isinstance(node, kind) for node in nodes)


def _learning_rate(step: _Step, state: optax.OptState, weights: Vector) -> jax.Array:
    """The gain for a steady gradient that is left when the moments' known effect is divided out.

    It only splits the ratio into a sharpness and a threshold. Of several rates, it is the largest.
    """
    zeros, ones = optax.tree.zeros_like(weights), optax.tree.ones_like(weights)
    heavy_ball = _holds(state, optax.TraceState)

    def gains(level: jax.Array) -> jax.Array:
        preset = _with_moments_at(state, level)
        decayed = step(zeros, zeros, preset)[1]
        preset = jax.tree.map(_undo_decay, preset, decayed, is_leaf=_is_known)
        responses = _impulse_response(step, preset, ones, zeros)
        steady = _total(responses, 1)
        if heavy_ball:  # It sums the gradients, where Adam averages them.
            steady = [s * (1 - _momentum(r)) for s, r in zip(steady, responses, strict=True)]
        return jnp.stack([jnp.max(leaf, initial=0) for leaf in steady])

    gain, quartered = jax.lax.map(gains, jnp.array([_LARGE, 4 * _LARGE], jnp.float32))
    # The gain falls with the root of the second moment for Adam, and not at all for SGD.
    roots = jnp.round(jnp.log2(gain / quartered))
    return finite_or_zero(gain * _LARGE ** (roots / 2)).max()


def _is_known(node: object) -> bool:
    return isinstance(node, _KNOWN)


def _has_only_known_moments(
    step: _Step, state: optax.OptState, fresh: optax.OptState, weights: Vector
) -> jax.Array:
    """Whether the update reads no record of past gradients from a state of an unknown type."""
    zeros, ones = optax.tree.zeros_like(weights), optax.tree.ones_like(weights)

    def spoiled(old: optax.OptState, real: optax.OptState, idle: optax.OptState) -> optax.OptState:
        if _is_known(old) or not floats_of(old)[0]:
            return old
        return jnp.where((real == idle) | jnp.isnan(idle), old, jnp.nan)

    # Whatever a gradient changes in such a state becomes NaN, which spreads to all that read it.
    real, idle = (step(gradient, weights, fresh)[1] for gradient in (ones, zeros))
    state = jax.tree.map(spoiled, state, real, idle, is_leaf=_is_known)
    return ~jnp.isnan(optax.tree.sum(step(ones, weights, state)[0]))


def _with_moments_at(state: optax.OptState, level: jax.Array) -> optax.OptState:
    """Sets second moments to `level`, AdaDelta's ratio to 1, and bias corrections to 1."""

    def filled(node: optax.OptState, value: jax.Array | float) -> optax.OptState:
        floats, rebuild = floats_of(node)
        return rebuild(optax.tree.full_like(floats, value))

    def preset(node: optax.OptState) -> optax.OptState:
        if isinstance(node, _AVERAGES):
            # A large count ends Optax's bias correction.
            return filled(optax.tree.full_like(node, 2**30), level)
        if isinstance(node, ScaleByAmsgradState):
            # Our count also drives the schedules, so we lower the mean logs instead. They have an
            # effect from a count of 1.
            ended = jnp.full_like(node.mean_log_b1, -1e4)
            count = jnp.maximum(node.count, 1)
            return filled(node, level)._replace(count=count, mean_log_b1=ended, mean_log_b2=ended)
        return filled(node, 0) if isinstance(node, _ADADELTAS) else node

    return jax.tree.map(preset, state, is_leaf=_is_known)


def _undo_decay(before: optax.OptState, after: optax.OptState) -> optax.OptState:
    """An average decays before it is used, so this starts it that much higher."""
    if not isinstance(before, _AVERAGES):
        return before
    floats, rebuild = floats_of(before)
    pairs = zip(floats, floats_of(after)[0], strict=True)
    return rebuild([b * finite_or_zero(b / a) for b, a in pairs])
