"""Continuing torch and Optax runs."""

import copy

import chex
import jax
import numpy as np
import optax
import pytest

import optax_ada
from tests.optimizers.support import descend, noisy_gradients

GRADS = {"weight": noisy_gradients(150, 6).reshape(150, 2, 3), "bias": noisy_gradients(150, 2, 1)}
NAMES = list(GRADS)


def to_tree(arrays):
    return {"kernel": np.swapaxes(arrays["weight"], -1, -2), "bias": arrays["bias"]}


def part(steps):
    return to_tree({name: grads[steps] for name, grads in GRADS.items()})


class TorchRun:
    """A torch optimizer after 50 steps, with weight decay on the matrix only."""

    def __init__(self, name="AdamW", gamma=None, **arguments):
        self.torch = torch = pytest.importorskip("torch")
        self.weights = {key: torch.ones(grads.shape[1:]) for key, grads in GRADS.items()}
        groups = [
            {"params": [self.weights[key]], "weight_decay": decay}
            for key, decay in zip(NAMES, (0.1, 0.0), strict=True)
        ]
        usual = {} if name == "Adadelta" else {"amsgrad": True, "betas": (0.8, 0.99)}
        self.optimizer = getattr(torch.optim, name)(groups, lr=0.02, **usual | arguments)
        self.scheduler = gamma and torch.optim.lr_scheduler.ExponentialLR(self.optimizer, gamma)
        self.params = self.run(range(50))
        self.saved = copy.deepcopy(self.optimizer.state_dict())

    def run(self, steps):
        for step in steps:
            for key, weight in self.weights.items():
                weight.grad = self.torch.tensor(GRADS[key][step])
            self.optimizer.step()
            if self.scheduler:
                self.scheduler.step()
        return to_tree({key: weight.numpy().copy() for key, weight in self.weights.items()})

    def port(self, convert=to_tree, names=NAMES, **arguments):
        return optax_ada.from_torch(self.saved, self.params, convert, names=names, **arguments)


@pytest.mark.parametrize("name", ["Adadelta", "Adam", "AdamW"])
@pytest.mark.parametrize("gamma", [None, 0.99])
def test_the_next_100_torch_steps_match(name, gamma):
    run = TorchRun(name, gamma)
    run.saved["state"] = {
        str(key): jax.tree.map(lambda tensor: tensor.numpy(), entry)
        for key, entry in run.saved["state"].items()
    }
    tx, state = run.port(learning_rate=gamma and optax.exponential_decay(0.02, 1, gamma))
    ours, _ = descend(tx, run.params, part(slice(50, None)), state)
    chex.assert_trees_all_close(ours, run.run(range(50, 150)), atol=5e-6)


@pytest.mark.parametrize(
    ("arguments", "change", "message"),
    [
        ({"amsgrad": False}, None, "running maximum"),
        ({"maximize": True}, None, "maximize"),
        ({"gamma": 0.9}, None, "pass its schedule"),
        ({}, lambda saved: saved["param_groups"][0].update(eps=1), "differ in eps"),
        ({}, lambda saved: saved["state"][0].update(step=3), "different numbers of steps"),
        ({}, lambda saved: saved["state"].pop(1), r"no state: \['bias'\]"),
        ({}, lambda saved: saved["state"][0]["exp_avg"].fill_(np.inf), "not finite"),
        ({}, lambda saved: saved["param_groups"][0].pop("decoupled_weight_decay"), "was AdamW"),
    ],
)
def test_a_torch_run_that_cannot_continue_is_refused(arguments, change, message):
    run = TorchRun(**arguments)
    if change:
        change(run.saved)
    with pytest.raises(ValueError, match=message):
        run.port()


def test_a_wrong_mapping_is_refused():
    run = TorchRun()
    with pytest.raises(ValueError, match=r"\['kernel'\] has shape \(2, 3\)"):
        run.port(lambda arrays: {"kernel": arrays["weight"], "bias": arrays["bias"]})
    with pytest.raises(ValueError, match="only rearrange"):
        run.port(lambda arrays: jax.tree.map(lambda x: 2 * x, to_tree(arrays)))
    with pytest.raises(ValueError, match="Need 2 different names"):
        run.port(names=["weight"])


@pytest.mark.parametrize("rate", [0.02, optax.cosine_decay_schedule(0.02, 200)])
@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (optax.adadelta, {"weight_decay": 0.1}),
        (optax.amsgrad, {"b2": 0.99, "eps_root": 1e-3}),
        (optax.amsgrad, {"bias_correction_mu": False, "bias_correction_nu": False}),
    ],
)
def test_the_next_100_optax_steps_match(make, arguments, rate):
    theirs = make(rate, **arguments)
    params, saved = descend(theirs, part(0), part(slice(50)))
    tx, state = optax_ada.from_optax(saved, params, rate, **arguments)
    ours, _ = descend(tx, params, part(slice(50, None)), state)
    expected, _ = descend(theirs, params, part(slice(50, None)), saved)
    chex.assert_trees_all_close(ours, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("theirs", "arguments", "message"),
    [
        (optax.adam(0.1), {}, "found 0"),
        (optax.chain(optax.amsgrad(0.1), optax.ema(0.9)), {}, "nothing else"),
        (optax.amsgrad(0.1), {"convention": "torch"}, "another quantity"),
        (optax.amsgrad(0.1), {"bias_correction_nu": False}, "both bias corrections"),
        (optax.adadelta(0.1), {"learning_rate": optax.constant_schedule(0.1)}, "no step count"),
    ],
)
def test_an_optax_run_that_cannot_continue_is_refused(theirs, arguments, message):
    with pytest.raises(ValueError, match=message):
        optax_ada.from_optax(theirs.init(part(0)), part(0), **{"learning_rate": 0.1} | arguments)
