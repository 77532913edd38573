"""`sweeps.tune` beside Optuna's TPE with Hyperband, on two threads over a jitted loop."""

import contextlib
import functools
import statistics
import time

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

STEPS, REPORTS, BATCH, SEEDS = 810, 27, 32, 9
OPTUNA_TRIALS = 200
OUR_TRIALS = 128, 192, 256, 384, 512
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


# The search was tuned on the first and the third only. The last number is the target.
PROBLEMS = {
    "digits, 64-32-10": (digits, functools.partial(dense, (64, 32, 10)), 3),
    "clusters, 30-24-24-6": (clusters, functools.partial(dense, (30, 24, 24, 6), jnp.tanh), 3),
    "digits, 64-128-10": (digits, functools.partial(dense, (64, 128, 10)), 2),
    "digits, CNN": (digits, convolutional, 2),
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

        state = jax.lax.scan(step, state, start + jnp.arange(STEPS // REPORTS))[0]
        return state, self.held_out(state[0])

    def with_optuna(self, seed):
        def objective(trial):
            point = np.float32(
                [trial.suggest_float(name, *ends, log=True) for name, ends in RANGES.items()]
            )
            state = self.first
            for report in range(REPORTS):
                state, score = self.stretch(state, report * (STEPS // REPORTS), point)
                trial.report(float(score), report + 1)
                if not np.isfinite(score) or trial.should_prune():
                    raise optuna.TrialPruned
            return float(score)

        study = optuna.create_study(
            study_name=str(seed),
            sampler=optuna.samplers.TPESampler(seed=seed),
            pruner=optuna.pruners.HyperbandPruner(1, REPORTS),
        )
        study.optimize(objective, OPTUNA_TRIALS, n_jobs=2)
        return study.best_value

    def with_tune(self, trials, seed):
        space = {name: stats.loguniform(*ends) for name, ends in RANGES.items()}
        with contextlib.redirect_stdout(None):
            return sweeps.tune(
                self.system, space, steps=STEPS, trials=trials, seed=seed, progress=False
            ).score


def timed(search, seed):
    start = time.perf_counter()
    return search(seed), time.perf_counter() - start


def medians(search):
    return map(statistics.median, zip(*(timed(search, seed) for seed in range(SEEDS)), strict=True))


def against_optuna():
    """Finds the fewest trials with which `tune` reaches Optuna's median loss, and times those."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    columns = (
        "Optuna: loss",
        "time",
        "`tune`: trials",
        "loss",
        "time",
        "Sooner",
        "First call",
        "Sooner",
    )
    table(f"Tuning four hyper-parameters over {STEPS} steps", "Problem", *columns)
    for name, (data, network, target) in PROBLEMS.items():
        problem = Problem(data, network)
        first = {"optuna": timed(problem.with_optuna, SEEDS)[1]}
        goal, theirs = medians(problem.with_optuna)
        for trials in OUR_TRIALS:
            problem.with_tune(trials, SEEDS)
            score, ours = medians(functools.partial(problem.with_tune, trials))
            if score <= goal:
                break
        jax.clear_caches()
        first["ours"] = timed(functools.partial(Problem(data, network).with_tune, trials), SEEDS)[1]
        sooner = speedup({"ours": ours, "optuna": theirs}, "ours", "optuna", target)
        row(
            name,
            f"{goal:.4f}",
            duration(theirs),
            trials,
            f"{score:.4f}",
            duration(ours),
            sooner if score <= goal else "not reached",
            duration(first["ours"]),
            speedup(first, "ours", "optuna"),
        )
