"""`stability`, `eigenpairs` and a zoom of `explore`, beside what a user would write by hand."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from scipy.sparse.linalg import LinearOperator, eigsh

import optax_ada
from benchmarks.timing import duration, race, row, speedup, table
from optax_ada import dynamics, plot, sweeps

PRODUCTS, PAIRS, STEPS = 24, 5, 1000


def network(widths, rows=128):
    """A loss and its weights."""
    random = np.random.default_rng(0)
    x, y = (jnp.float32(random.normal(size=(rows, width))) for width in (widths[0], widths[-1]))
    params = [jnp.float32(random.normal(size=s) / s[0] ** 0.5) for s in itertools.pairwise(widths)]

    def loss(params):
        return jnp.mean((functools.reduce(lambda h, w: jnp.tanh(h @ w), params, x) - y) ** 2)

    return loss, params


def stability_by_hand(loss, tx, params, state):
    """Power iteration with as many products, for one optimizer whose state the user knows."""
    grads, product = jax.linearize(jax.grad(loss), params)
    peaks = optax.tree.get(tx.update(grads, state, params)[1], "nu_max")

    def top(roots):
        def iterate(vector, _):
            scaled = jax.tree.map(jnp.multiply, roots, vector)
            image = jax.tree.map(jnp.multiply, roots, product(scaled))
            length = optax.tree.norm(image)
            return optax.tree.scale(1 / length, image), length

        return jax.lax.scan(iterate, grads, length=PRODUCTS)[1][-1]

    return top(optax.tree.ones_like(params)), top([(v**0.5 + 1e-8) ** -0.5 for v in peaks])


def scipy_eigenpairs(loss, params):
    flat, unravel = ravel_pytree(params)
    gradient = jax.grad(lambda flat: loss(unravel(flat)))
    product = jax.jit(lambda flat, vector: jax.jvp(gradient, (flat,), (vector,))[1])
    hessian = LinearOperator((flat.size,) * 2, lambda v: np.array(product(flat, v)), dtype="f4")
    return functools.partial(eigsh, hessian, PAIRS, which="LA", tol=1e-5)


def zooms(f, ranges):
    """Two calls that each draw a new view: `explore`, and a vmap of a scan drawn by matplotlib."""
    ours, theirs = (FigureCanvasAgg(Figure((8, 4.5))).figure.subplots() for _ in range(2))
    plot.explore(sweeps.iterated_map(f, 0.3), ranges, steps=STEPS, transient=STEPS // 2, ax=ours)
    rows, columns = ours.images[0].get_array().shape
    (low, high), *up = ranges.values()
    shifts = itertools.count(1e-4, 1e-4)

    @jax.jit
    @jax.vmap
    def orbits(*point):
        last, orbit = jax.lax.scan(lambda x, _: (f(x, *point), x), 0.3, length=STEPS)
        return last if up else orbit[STEPS // 2 :]

    def explored():
        ours.set_xlim(low + next(shifts), high)
        ours.figure.canvas.draw()

    def by_hand():
        x = np.linspace(low + next(shifts), high, columns)
        if up:
            points = (axis.ravel() for axis in np.meshgrid(x, np.linspace(*up[0], rows)))
            image = orbits(*points).reshape(rows, columns)
        else:
            y = np.asarray(orbits(x))
            image = np.histogram2d(y.ravel(), x.repeat(y.shape[1]), (rows, columns))[0]
        picture = theirs.imshow(image, aspect="auto", interpolation="nearest")
        theirs.figure.canvas.draw()
        picture.remove()

    return explored, by_hand


def compare(call, size, peer, ours, theirs):
    times = race({"ours": ours, "peer": theirs}, rounds=5, settle=False)
    row(call, size, duration(times["ours"]), peer, speedup(times, "ours", "peer"))


def curvature_and_zoom():
    table("Curvature, and zooming", "Call", "On", "Time", "Peer", "vs peer")
    tx = optax_ada.amsgrad(1e-3)
    for widths in ((64, 32, 10), (784, 256, 10)):
        (loss, params), name = network(widths), "-".join(map(str, widths))
        calls = (
            lambda params, state, loss=loss: dynamics.stability(loss, params, tx, state),
            functools.partial(stability_by_hand, loss, tx),
        )
        rivals = (functools.partial(jax.jit(call), params, tx.init(params)) for call in calls)
        compare("`stability`", name, "jitted power iteration", *rivals)
        pairs = jax.jit(functools.partial(dynamics.eigenpairs, loss, count=PAIRS))
        rivals = functools.partial(pairs, params), scipy_eigenpairs(loss, params)
        compare(f"`eigenpairs`, {PAIRS} pairs", name, "SciPy's `eigsh`", *rivals)
    for name, f, ranges in (
        ("a diagram", lambda x, r: r * x * (1 - x), {"r": (2.8, 4)}),
        ("a map", lambda x, r, b: r * x * (1 - x) + b, {"r": (2.8, 4), "b": (0, 0.05)}),
    ):
        compare("a zoom of `explore`", f"{name}, {STEPS} steps", "`vmap`", *zooms(f, ranges))
