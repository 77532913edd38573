"""What is the run in the user's own loop doing?"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from optax_ada.dynamics._exponents.growth import LEAST_STEPS
from optax_ada.dynamics._motion import rules
from optax_ada.dynamics._motion.evidence import Evidence
from optax_ada.dynamics._motion.sketch import sketch
from optax_ada.dynamics._vectors import flattened, floats_of
from optax_ada.sweeps._shared import whole_number

# About this many weights are followed, but at least a few of each array.
_SAMPLES, _LEAST_PER_ARRAY = 512, 4
# This keeps the state under 1 MB, even in float64.
_LONGEST_WINDOW = 8192
_HEADER, _NO_LOSS = 3, -np.inf


class MonitorState(NamedTuple):
    """The sampled weights, and their last moves. Step `t` is kept in row `t % window`.

    Checkpoints fix these names and shapes. So `norms` holds a header, and then the last losses in
    order. The header is minus the weights' norm, their type's precision and the share of them that
    is sampled. Version 0.2 kept each step's norm there, which the first sign tells apart.
    """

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


def monitor(window: int = 256) -> optax.GradientTransformationExtraArgs:
    """An Optax transformation that passes updates through, and keeps a record for `regime`.

    It follows a fixed random sample of about 512 weights, with some from every array, so that its
    cost does not grow with the arrays. Motion that is confined to a few weights of a large array
    can escape it. Put it last in the chain. If `update` gets no `params`, it adds up the updates
    instead, which is slower. Give `update` the loss as `value=loss`, and `regime` also reports
    on that.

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
    window = whole_number("window", window, LEAST_STEPS, _LONGEST_WINDOW)

    def init(params: optax.Params) -> MonitorState:
        weights = floats_of(params)[0]
        # Optax's `tree_map_params` calls this with a tree that has no leaves.
        if jax.tree.leaves(params) and not sum(map(jnp.size, weights)):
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
        updates: optax.Updates,
        state: MonitorState,
        params: optax.Params | None = None,
        *,
        value: ArrayLike | None = None,
        **unused: object,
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
        precision = max((float(jnp.finfo(jnp.result_type(x)).eps) for x in arrays), default=0)
        share = sum(_counts(arrays)) / max(sum(map(jnp.size, arrays)), 1)
        header = jnp.array([jnp.copysign(norm, -1), precision, share], real)
        losses = jnp.where(jnp.signbit(state.norms[0]), state.norms[_HEADER + 1 :], _NO_LOSS)
        return _after(norm, updates), MonitorState(
            # Once the window is full only the row matters, and so the count cannot overflow.
            jnp.where(state.steps_seen < window, row, window + row) + 1,
            sample,
            jnp.where(state.first_norm > 0, state.first_norm, norm),
            state.moves.at[row].set(sketch((sample - state.sample) * emphasis)),
            jnp.concatenate([header, losses, _recorded(value, real)]),
        )

    return optax.GradientTransformationExtraArgs(init, update)


def regime(opt_state: optax.OptState) -> Regime:
    """The regime of the last steps that the `monitor` in an optimizer's state has seen.

    The rules are those of `diagnose`. With no tangent it never says "chaotic": a chaotic run is
    "oscillating". It is not told of batches, and says "noisy" where the moves look like random
    draws. If `update` got `value=loss`, the reason says whether the loss fell or rose, and a last
    loss that is not finite is "diverged". Call it outside `jax.jit`.

    Args:
        opt_state: Any pytree with one monitor's state in it, such as an `nnx.Optimizer`.

    Example:
        >>> from optax_ada import dynamics
        >>> dynamics.regime(dynamics.monitor().init(1.0)).reason
        'has seen 0 steps, and needs 32'
    """
    state = _find(opt_state)
    seen, window = int(state.steps_seen), len(state.norms)
    numbers = np.asarray(state.norms, float)
    if not np.signbit(numbers[0]):
        # This is a state of version 0.2, or a new one.
        numbers = np.array([numbers[(seen - 1) % window], 0, 0])
    (norm, precision, share), losses = abs(numbers[:_HEADER]), numbers[_HEADER:]
    losses = losses[losses != _NO_LOSS]
    if not np.isfinite(state.sample).all():
        return Regime("diverged", 0, "the weights are not finite")
    if np.isnan(losses[-1:]).any():
        return Regime("diverged", 0, "the loss is not finite")
    if seen < LEAST_STEPS or not state.sample.size:
        return Regime("undetermined", 0, f"has seen {seen} steps, and needs {LEAST_STEPS}")
    moves = np.asarray(state.moves)[None, np.arange(max(seen - window, 0), seen) % window]
    # A norm overflows long before the weights do.
    norms = np.minimum([[norm], [state.first_norm]], np.finfo(moves.dtype).max ** 0.5)
    precision = max(float(precision), float(np.finfo(moves.dtype).eps))
    evidence = Evidence(moves, norms[0], norms[1], np.array([False]), precision)
    (place,), (period,) = rules.judge(evidence)
    reason = rules.REASONS[place] + _remark(losses, sampled=share < 1)
    return Regime(rules.REGIMES[place], int(period), reason)


def _recorded(value: ArrayLike | None, dtype: np.dtype) -> jax.Array:
    """The loss as it is stored: NaN if it is not finite."""
    if value is None:
        return jnp.full(1, _NO_LOSS, dtype)
    loss = jnp.ravel(jnp.asarray(value, dtype))
    if loss.size != 1:
        raise ValueError(f"value must be the loss, a scalar; got the shape {jnp.shape(value)}.")
    return jnp.where(jnp.isfinite(loss), loss, jnp.nan)


def _remark(losses: np.ndarray, sampled: bool) -> str:
    """What the loss did, from its mean in the window's first quarter to that in the last."""
    if not losses.size:
        return "; only a sample of the weights was seen, and no loss" if sampled else ""
    finite = losses[np.isfinite(losses)]
    quarter = max(len(finite) // 4, 1)
    first, last = (float(f"{part.mean():.4g}") for part in (finite[:quarter], finite[-quarter:]))
    change = f"{'fell' if last < first else 'rose'} from {first:g} to"
    gaps = ", and at times was not finite" if len(finite) < len(losses) else ""
    return f"; the loss {'stayed at' if first == last else change} {last:g}{gaps}"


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
    generator, samples = np.random.RandomState(0), [jnp.zeros(0)]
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
    counts = np.array(_counts(arrays), int)
    factors = np.sqrt([jnp.size(array) for array in arrays] / np.maximum(counts, 1))
    places = counts * np.array([1 + jnp.iscomplexobj(array) for array in arrays], int)
    return np.repeat(factors, places).astype(dtype)


def _after(norm: jax.Array, updates: optax.Updates) -> optax.Updates:
    """The same updates, made to wait for `norm`.

    Unless it knows that the sample is taken first, XLA copies the weights before it changes them.
    """
    floats, rebuild = floats_of(updates)
    return rebuild([jnp.where(norm < 0, 0, update) for update in floats])
