"""What is the run in the user's own loop doing?"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec

from optax_ada.dynamics._motion import regimes
from optax_ada.dynamics._motion.sketch import sketch
from optax_ada.dynamics._vectors import flattened, floats_of
from optax_ada.sweeps import whole_number

# About this many weights are followed, but at least a few of each array.
_SAMPLES, _LEAST_PER_ARRAY = 512, 4
# This keeps the state under 1 MB, even in float64.
_LONGEST_WINDOW = 8192


class MonitorState(NamedTuple):
    """The sampled weights, and their last moves. Step `t` is kept in row `t % window`."""

    steps_seen: jax.Array
    sample: jax.Array
    first_norm: jax.Array
    moves: jax.Array
    norms: jax.Array


class Regime(NamedTuple):
    """What `regime` found: a regime as from `diagnose`, its period or 0, and the reason.

    Example:
        >>> from optax_ada import dynamics
        >>> dynamics.regime(dynamics.monitor().init(1.0)).regime
        'undetermined'
    """

    regime: str
    period: int
    reason: str


def monitor(window: int = 256) -> optax.GradientTransformation:
    """An Optax transformation that passes updates through, and keeps a record for `regime`.

    It follows a fixed random sample of about 512 weights, with some from every array, so that its
    cost does not grow with the arrays. Motion that is confined to a few weights of a large array
    can escape it. Put it last in the chain. If `update` gets no `params`, it adds up the updates
    instead, which is slower.

    Args:
        window: The number of recent steps to keep, from 32 to 8192.

    Example:
        >>> import jax, jax.numpy as jnp, optax
        >>> from optax_ada import dynamics
        >>> tx = optax.chain(optax.sgd(3.0), dynamics.monitor(window=64))
        >>> @jax.jit
        ... def step(w, state):
        ...     updates, state = tx.update(jax.grad(lambda w: jnp.sqrt(1 + w * w))(w), state, w)
        ...     return optax.apply_updates(w, updates), state
        >>> w, state = 0.5, tx.init(0.5)
        >>> for _ in range(200):
        ...     w, state = step(w, state)
        >>> dynamics.regime(state)
        Regime(regime='periodic', period=2, reason='repeats')
    """
    window = whole_number("window", window, regimes.LEAST_STEPS, _LONGEST_WINDOW)

    def init(params: optax.Params) -> MonitorState:
        weights = floats_of(params)[0]
        if not sum(map(jnp.size, weights)):
            raise ValueError("monitor needs params with floating-point arrays.")
        real = np.finfo(jnp.result_type(jnp.float32, *weights)).dtype
        sample = flattened(_sampled(weights), real)
        return MonitorState(
            steps_seen=jnp.zeros((), jnp.int32),
            sample=sample,
            first_norm=jnp.linalg.norm(sample * _emphasis(weights, real)),
            moves=jnp.zeros((window, sketch(sample).size), real),
            norms=jnp.zeros(window, real),
        )

    def update(
        updates: optax.Updates, state: MonitorState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, MonitorState]:
        # Prefer the weights: to sample the updates, XLA has to store them whole.
        arrays, real = floats_of(updates if params is None else params)[0], state.sample.dtype
        sample = flattened(_sampled(arrays), real)
        if sample.shape != state.sample.shape:
            raise ValueError("monitor's state was made for params of other shapes.")
        if params is None:
            sample += state.sample
        emphasis, row = _emphasis(arrays, real), state.steps_seen % window
        norm = jnp.linalg.norm(sample * emphasis)
        return _after(norm, updates), MonitorState(
            # Once the window is full only the row matters, and so the count cannot overflow.
            jnp.where(state.steps_seen < window, row, window + row) + 1,
            sample,
            state.first_norm,
            state.moves.at[row].set(sketch((sample - state.sample) * emphasis)),
            state.norms.at[row].set(norm),
        )

    return optax.GradientTransformation(init, update)


def regime(opt_state: optax.OptState) -> Regime:
    """The regime of the last steps that the `monitor` in an optimizer's state has seen.

    The rules are those of `diagnose`. With no tangent it never says "chaotic": a chaotic run is
    "oscillating". It is not told of batches, and says "noisy" where the moves look like random
    draws. Call it outside `jax.jit`.

    Args:
        opt_state: Any pytree with one monitor's state in it, such as an `nnx.Optimizer`.

    Example:
        >>> from optax_ada import dynamics
        >>> dynamics.regime(dynamics.monitor().init(1.0)).reason
        'has seen 0 steps, and needs 32'
    """
    state = _find(opt_state)
    seen, window = int(state.steps_seen), len(state.norms)
    rows = np.arange(max(seen - window, 0), seen) % window
    moves, norms = np.asarray(state.moves)[None, rows], np.asarray(state.norms)[None, rows]
    diverged = np.array([not np.isfinite(state.sample).all()])
    if seen < regimes.LEAST_STEPS:
        if diverged:
            return Regime(regimes.DIVERGED.regime, 0, regimes.DIVERGED.reason)
        return Regime("undetermined", 0, f"has seen {seen} steps, and needs {regimes.LEAST_STEPS}")
    steps = regimes.Steps(moves, norms, np.array([state.first_norm]), diverged, (moves.dtype,))
    verdicts = regimes.judge(regimes.gather(steps))
    rule = regimes.RULES[verdicts.rule[0]]
    return Regime(rule.regime, int(verdicts.period[0]), rule.reason)


def _find(opt_state: optax.OptState) -> MonitorState:
    """The one monitor's state, on the host."""

    def is_monitor(node: object) -> bool:
        return isinstance(node, MonitorState)

    found = list(filter(is_monitor, jax.tree.leaves(opt_state, is_leaf=is_monitor)))
    if len(found) != 1:
        raise ValueError(
            f"regime needs an optimizer's state with one monitor in it; found {len(found)}. Make "
            "the optimizer as optax.chain(..., dynamics.monitor())."
        )
    # NNX wraps each array in a variable, whose only leaf it is.
    arrays = jax.tree.leaves(found[0])
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        raise TypeError("regime returns text, so call it outside jax.jit.")
    state = MonitorState(*jax.device_get(arrays))
    if state.steps_seen.ndim:
        raise ValueError(
            f"This state holds a batch of runs, of shape {state.steps_seen.shape}. Pick one, as "
            "with jax.tree.map(lambda leaf: leaf[0], opt_state)."
        )
    return state


def _counts(arrays: list[jax.Array]) -> list[int]:
    """How many entries of each array are in the sample."""
    sizes = [jnp.size(array) for array in arrays]
    if sum(sizes) <= _SAMPLES:
        return sizes
    return [min(size, max(_SAMPLES // len(sizes), _LEAST_PER_ARRAY)) for size in sizes]


def _sampled(arrays: list[jax.Array]) -> list[jax.Array]:
    generator, samples = np.random.RandomState(0), []
    for array, count in zip(map(jnp.atleast_1d, arrays), _counts(arrays), strict=True):
        # One entry from each of `count` equal stretches.
        edges = np.linspace(0, array.size, count + 1).astype(np.int64)
        chosen = edges[:-1] + (np.diff(edges) * generator.random_sample(count)).astype(np.int64)
        # Indexing each axis, with no reshape, lets each device read only its own shard.
        entries = array.at[np.unravel_index(chosen, array.shape)]
        sharding = jax.typeof(array).sharding
        replicated = sharding.update(spec=PartitionSpec()) if any(sharding.spec) else None
        samples.append(entries.get(mode="promise_in_bounds", out_sharding=replicated))
    return samples


def _emphasis(arrays: list[jax.Array], dtype: np.dtype) -> np.ndarray:
    """Factors that give the sample of each array about the length of the whole array."""
    counts = np.array(_counts(arrays))
    factors = np.sqrt([jnp.size(array) for array in arrays] / np.maximum(counts, 1))
    places = counts * [1 + jnp.iscomplexobj(array) for array in arrays]
    return np.repeat(factors, places).astype(dtype)


def _after(norm: jax.Array, updates: optax.Updates) -> optax.Updates:
    """The same updates, made to wait for `norm`.

    Unless it knows that the sample is taken first, XLA copies the weights before it changes them.
    """
    floats, rebuild = floats_of(updates)
    return rebuild([jnp.where(norm < 0, 0, update) for update in floats])
