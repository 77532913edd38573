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
        ({}, lambda saved: saved["state"].clear(), "never been stepped"),
        ({}, lambda saved: saved.pop("param_groups"), "Need a torch optimizer's state_dict"),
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
    with pytest.raises(ValueError, match="casts to float16"):
        run.port(lambda arrays: optax.tree.cast(to_tree(arrays), np.float16))
    with pytest.raises(ValueError, match="Need 2 different names"):
        run.port(names=["weight"])


@pytest.mark.parametrize("rate", [0.02, optax.cosine_decay_schedule(0.02, 200)])
@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (optax.adadelta, {"weight_decay": 0.1}),
        (optax.adadelta, {"weight_decay": optax.linear_schedule(0.5, 0.0, 150)}),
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


@pytest.mark.parametrize("make", [optax.adadelta, optax.amsgrad])
@pytest.mark.slow
def test_an_optax_run_continues_with_packed_state(make):
    theirs = make(0.1)
    params, saved = descend(theirs, part(0), part(slice(50)))
    tx, state = optax_ada.from_optax(saved, params, 0.1, state_dtype="packed")
    start = jax.tree.map(np.zeros_like, params)
    ours, expected = (
        descend(*each, part(slice(50, 60)), state)[0]["kernel"]
        for *each, state in ((tx, start, state), (theirs, start, saved))
    )
    assert state.inner_state.words["kernel"].dtype == np.uint32
    assert np.linalg.norm(ours - expected) < 0.08 * np.linalg.norm(expected)


def test_an_optax_run_continues_with_16_bit_weights():
    theirs, grads = optax.amsgrad(1e-3), optax.tree.cast(part(slice(None)), "bfloat16")
    params = jax.tree.map(lambda x: 4 * np.ones_like(x[0]), grads)
    _, saved = descend(theirs, params, grads)
    with pytest.raises(ValueError, match="last=True"):
        optax_ada.from_optax(saved, params, 1e-3)
    tx, _ = optax_ada.from_optax(saved, params, 1e-3, last=True)
    wide_params, wide_grads = optax.tree.cast((params, grads), "float32")
    expected, _ = descend(
        theirs, wide_params, wide_grads, optax.tree.cast_like(saved, theirs.init(wide_params))
    )
    for each in (tx, optax_ada.compensated(tx)):
        chex.assert_trees_all_close(descend(each, params, grads)[1].carry, expected, atol=2e-5)


def test_init_continues_an_optax_run_in_a_chain():
    theirs = optax.amsgrad(0.02)
    params, saved = descend(theirs, part(0), part(slice(50)))
    tx, _ = optax_ada.from_optax(saved, params, 0.02)
    ours, _ = descend(optax.chain(optax.identity(), tx), params, part(slice(50, None)))
    expected, _ = descend(theirs, params, part(slice(50, None)), saved)
    chex.assert_trees_all_close(ours, expected, atol=1e-5)
    with pytest.raises(ValueError, match="give it that run's params"):
        tx.init({"other": params["bias"]})


@pytest.mark.slow
def test_an_nnx_optimizer_of_optax_continues_as_one_of_ours():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    @jax.default_matmul_precision("highest")  # TF32 on a GPU would magnify the last bits.
    def train(model, optimizer):
        for _ in range(3):
            optimizer.update(model, nnx.grad(lambda m: (m(GRADS["bias"]) ** 2).mean())(model))

    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    theirs = nnx.Optimizer(model, optax.amsgrad(0.1), wrt=nnx.Param)
    train(model, theirs)
    twin = nnx.clone(model)
    tx, _ = optax_ada.from_optax(theirs.opt_state, nnx.state(twin, nnx.Param), 0.1)
    train(twin, nnx.Optimizer(twin, tx, wrt=nnx.Param))
    train(model, theirs)
    np.testing.assert_allclose(twin.kernel[...], model.kernel[...], atol=1e-5)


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
