"""`sweeps.tune` beside Optuna's TPE and median pruning, on two threads over a jitted loop."""

import contextlib
import functools
import threading
import time
from statistics import median

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optuna
from scipy import stats
from sklearn import datasets

import optax_ada
from benchmarks import models
from benchmarks.timing import duration, row, speedup, table
from optax_ada import sweeps

STEPS, STRETCH, BATCH = 810, 30, 32
TRIALS = 8, 32, 256
# The search was developed on lower seeds.
FIRST_SEED = 1000
# Each is searched on a log scale. The moments' decays are one minus the last two.
RANGES = {"learning_rate": (1e-5, 1), "decay": (1e-6, 1e-1), "r1": (1e-2, 1), "r2": (1e-4, 1e-1)}


def optimizer(learning_rate, decay, r1, r2):
    return optax_ada.amsgrad(learning_rate, 1 - r1, 1 - r2, convention="torch", weight_decay=decay)


def split(inputs, labels):
    order = np.random.RandomState(0).permutation(len(labels))
    inputs, labels, rows = np.float32(inputs)[order], np.int32(labels)[order], len(labels) * 7 // 9
    return (inputs[:rows], labels[:rows]), (inputs[rows:], labels[rows:])


def digits():
    images, labels = datasets.load_digits(return_X_y=True)
    return split(images / 16, labels)


def clusters():
    shape = {"n_features": 30, "n_informative": 12, "n_classes": 6, "flip_y": 0}
    inputs, labels = datasets.make_classification(1800, random_state=0, **shape)
    return split(inputs / inputs.std(), labels)


def dense(widths, activation=jax.nn.relu):
    def logits(params, x):
        for weights, bias in params[:-1]:
            x = activation(x @ weights + bias)
        return x @ params[-1][0] + params[-1][1]

    return logits, models.dense(widths, 1).params


def convolutional():
    module = models.Convolutional(features=(8,))
    params = jax.jit(module.init)(jax.random.key(0), np.zeros((1, 8, 8, 1), np.float32))
    return lambda params, x: module.apply(params, x.reshape(-1, 8, 8, 1)), params


# The last number is how many seeds are run. It is odd, so that a median is one of the runs.
PROBLEMS = {
    "digits, 64-32-10": (digits, functools.partial(dense, (64, 32, 10)), 7),
    "clusters, 30-24-24-6": (clusters, functools.partial(dense, (30, 24, 24, 6), jnp.tanh), 7),
    "digits, CNN": (digits, convolutional, 5),
}


class Problem:
    def __init__(self, data, network):
        (self.train, held_out), (logits, self.params) = data(), network()

        def loss(params, batch):
            errors = optax.softmax_cross_entropy_with_integer_labels(
                logits(params, batch[0]), batch[1]
            )
            return errors.mean()

        self.loss, self.held_out = loss, functools.partial(loss, batch=held_out)
        self.system = sweeps.training(
            loss,
            self.params,
            optimizer,
            data=self.train,
            batch_size=BATCH,
            observe={"held_out": self.held_out},
        )
        self.stretch = jax.jit(self._stretch)
        self.first = jax.device_put((self.params, optimizer(1, 1, 1, 1).init(self.params)))

    def _stretch(self, state, start, point):
        """The steps between two of Optuna's reports, on the batches that `training` uses."""
        tx, train = optimizer(*point), jax.tree.map(jnp.asarray, self.train)

        def step(state, t):
            rows = sweeps.batch_indices(len(train[1]), BATCH, t)
            grads = jax.grad(self.loss)(state[0], (train[0][rows], train[1][rows]))
            updates, moments = tx.update(grads, state[1], state[0])
            return (optax.apply_updates(state[0], updates), moments), None

        state = jax.lax.scan(step, state, start + jnp.arange(STRETCH))[0]
        return state, self.held_out(state[0])

    def with_optuna(self, seed, updates, threads=2):
        """Searches until it has taken so many `updates`."""
        history, lock = History(), threading.Lock()

        def objective(trial):
            point = np.float32(
                [trial.suggest_float(name, *ends, log=True) for name, ends in RANGES.items()]
            )
            state = self.first
            for done in range(0, STEPS, STRETCH):
                state, score = self.stretch(state, done, point)
                score = float(score)
                with lock:
                    finished = done + STRETCH == STEPS
                    history.note(history.updates + STRETCH, score if finished else np.inf)
                if history.updates >= updates:
                    trial.study.stop()
                trial.report(score, done + STRETCH)
                if not np.isfinite(score) or (not finished and trial.should_prune()):
                    raise optuna.TrialPruned
            return score

        optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed)).optimize(
            objective, n_jobs=threads
        )
        return history

    def with_tune(self, seed, trials):
        history = History()

        def note(so_far):
            history.note(so_far["steps"].sum(), so_far["score"][so_far["steps"] == STEPS].min())

        space = {name: stats.loguniform(*ends) for name, ends in RANGES.items()}
        options = {"steps": STEPS, "trials": trials, "seed": seed, "progress": False}
        with contextlib.redirect_stdout(None):
            sweeps.tune(self.system, space, callback=note, **options)
        return history


class History:
    """The best loss of a finished trial so far, by the time and by the updates of all trials."""

    def __init__(self):
        self.began, self.updates, self.best = time.perf_counter(), 0, np.inf
        self.rows = []

    def note(self, updates, loss):
        self.updates, self.best = updates, np.fmin(self.best, loss)
        self.rows.append((time.perf_counter() - self.began, updates, self.best))

    def after(self, seconds=np.inf, updates=np.inf):
        reached = (loss for at, taken, loss in self.rows if at <= seconds and taken <= updates)
        return min(reached, default=np.inf)

    def seconds_until(self, goal):
        return next((at for at, _, loss in self.rows if loss <= goal), np.inf)


def from_cold(data, network):
    """A new problem, so that the next search traces and compiles."""
    problem = Problem(data, network)
    jax.clear_caches()
    return problem


def against_optuna():
    """Both search with their defaults. All figures are medians over the seeds."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    results = {}
    for name, (data, network, seeds) in PROBLEMS.items():
        ours, theirs = {trials: [] for trials in TRIALS}, []
        for seed in range(FIRST_SEED, FIRST_SEED + seeds):
            problem = from_cold(data, network)
            for trials in sorted(TRIALS, reverse=True):
                ours[trials].append(problem.with_tune(seed, trials))
            updates = ours[max(TRIALS)][-1].updates
            theirs.append(from_cold(data, network).with_optuna(seed, updates))
        results[name] = ours, theirs

    columns = "`tune`: loss", "after", "Optuna by then", "Optuna: loss", "after", "Sooner"
    table("Held-out loss against time from the first call, compiling included", "Problem", *columns)
    for name, (ours, theirs) in results.items():
        rivals = {"ours": ours[max(TRIALS)], "optuna": theirs}
        best = {key: median(each.best for each in own) for key, own in rivals.items()}
        ends = {key: median(each.rows[-1][0] for each in own) for key, own in rivals.items()}
        # The goal is the worse of the two final losses, so that both reach it.
        goal = max(best.values())
        times = {key: median(h.seconds_until(goal) for h in own) for key, own in rivals.items()}
        row(
            name,
            f"{best['ours']:.4f}",
            duration(ends["ours"]),
            f"{median(each.after(seconds=ends['ours']) for each in theirs):.4f}",
            f"{best['optuna']:.4f}",
            duration(ends["optuna"]),
            speedup(times, "ours", "optuna", 2),
        )

    columns = (f"{who}, {trials} trials" for trials in TRIALS for who in ("`tune`", "Optuna"))
    table(
        "Held-out loss where Optuna gets as many training steps as `tune` took", "Problem", *columns
    )
    for name, (ours, theirs) in results.items():
        cells = []
        for own in ours.values():
            matched = (h.after(updates=mine.updates) for mine, h in zip(own, theirs, strict=True))
            cells += median(each.best for each in own), median(matched)
        row(name, *(f"{loss:.4f}" for loss in cells))
