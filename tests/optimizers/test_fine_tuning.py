"""`from_torch` on fine-tuning runs: the next steps in JAX against the same steps in live torch."""

import copy

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import optax_ada
from tests.optimizers.support import first_fast

torch = pytest.importorskip("torch")

TOKENS = np.random.default_rng(0).integers(7, size=(40, 2, 16))
SAVED_AT = 20


class Model(torch.nn.Module):
    def __init__(self, tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed = torch.nn.Embedding(7, 4)
        self.body = torch.nn.Linear(4, 4)
        self.head = torch.nn.Linear(4, 7, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(torch.tanh(self.body(self.embed(tokens))))


def to_tree(w):
    return {
        "embed": {"embedding": w["embed.weight"]},
        "body": {"kernel": w["body.weight"].T, "bias": w["body.bias"]},
        "head": {"kernel": np.transpose(w["head.weight"], (1, 0))},
    }


def by_iterating(arrays):
    tree = {}
    for name, array in arrays.items():
        layer, kind = name.split(".")
        kind = "embedding" if layer == "embed" else {"weight": "kernel"}.get(kind, kind)
        tree.setdefault(layer, {})[kind] = array.T if kind == "kernel" else array
    return tree


@jax.default_matmul_precision("highest")  # As torch multiplies. A GPU would use TF32.
def loss(params, batch):
    table = params["embed"]["embedding"]
    hidden = jnp.tanh(table[batch[0]] @ params["body"]["kernel"] + params["body"]["bias"])
    logits = hidden @ (params["head"]["kernel"] if "head" in params else table.T)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.02, amsgrad=True)


def layer_groups(model, **head):
    named = list(model.named_parameters())
    return [{"params": named[3:], "lr": 0.05, **head}, {"params": named[:3]}]


def run(model, optimizer, steps, scheduler=None):
    for tokens, labels in torch.tensor(TOKENS[steps]):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(tokens), labels).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def converted(model, convert=to_tree):
    return convert({name: x.float().numpy().copy() for name, x in model.state_dict().items()})


def assert_continues(model, optimizer, convert=to_tree, scheduler=None, saved=None, **arguments):
    params = converted(model, convert)
    tx, state = optax_ada.from_torch(saved or optimizer.state_dict(), params, convert, **arguments)
    # torch goes first: its steps must not reach into what was ported.
    run(model, optimizer, slice(SAVED_AT, None), scheduler)
    ours = TrainState.create(apply_fn=None, params=params, tx=tx)
    chex.assert_trees_all_equal(ours.opt_state, state)

    def step(ours, batch):
        return ours.apply_gradients(grads=jax.grad(loss)(ours.params, batch)), None

    ours, _ = jax.lax.scan(step, ours, TOKENS[SAVED_AT:])
    chex.assert_trees_all_close(ours.params, converted(model, convert), atol=2e-5)


def begun(model, optimizer, scheduler=None):
    run(model, optimizer, slice(SAVED_AT), scheduler)
    return model, optimizer


def test_groups_with_their_own_settings():
    model = Model()
    groups = layer_groups(model, betas=(0.5, 0.9), eps=1e-3, weight_decay=0.3)
    assert_continues(*begun(model, adamw(groups)))


@pytest.mark.slow
def test_adadelta_groups():
    model = Model()
    assert_continues(*begun(model, torch.optim.Adadelta(layer_groups(model, rho=0.5))))


@pytest.mark.parametrize("convert", [to_tree, by_iterating])
@pytest.mark.parametrize("filtered", first_fast([True, False]))
def test_frozen_layers(convert, filtered):
    model = Model()
    model.body.requires_grad_(False)
    model.head.requires_grad_(False)
    named = {name: p for name, p in model.named_parameters() if p.requires_grad or not filtered}
    assert_continues(*begun(model, adamw(named.values())), convert, names=list(named))


@pytest.mark.slow
def test_a_converter_that_needs_a_frozen_weights_shape():
    def convert(w):
        rows, columns = w["body.weight"].shape
        return to_tree({**w, "body.weight": w["body.weight"].reshape(rows, columns)})

    model = Model()
    model.body.requires_grad_(False)
    _, optimizer = begun(model, adamw(model.named_parameters()))
    with pytest.raises(AttributeError, match=r"weights=model\.state_dict"):
        optax_ada.from_torch(optimizer.state_dict(), converted(model), convert)
    assert_continues(model, optimizer, convert, weights=model.state_dict())


def test_a_layer_thawed_at_step_10_under_a_scheduler():
    model = Model()
    optimizer = adamw(layer_groups(model))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    for thawed, steps in ((False, slice(10)), (True, slice(10, SAVED_AT))):
        model.body.requires_grad_(thawed)
        run(model, optimizer, steps, scheduler)
    schedule = optax.exponential_decay(0.02, 1, 0.95)
    assert_continues(model, optimizer, scheduler=scheduler, learning_rate=schedule)


@pytest.mark.slow
def test_a_schedule_for_each_group():
    model = Model()
    optimizer = adamw(layer_groups(model))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40, eta_min=0.01)
    begun(model, optimizer, scheduler)
    schedules = [optax.cosine_decay_schedule(rate, 40, 0.01 / rate) for rate in (0.05, 0.02)]
    for rate, message in ((schedules[0], "as a list"), (0.01, "their own rates")):
        with pytest.raises(ValueError, match=message):
            optax_ada.from_torch(
                optimizer.state_dict(), converted(model), to_tree, learning_rate=rate
            )
    assert_continues(model, optimizer, scheduler=scheduler, learning_rate=schedules)


@pytest.mark.parametrize("warm_up", [0, 100])
def test_one_schedule_is_not_scaled_to_groups_that_share_a_floor(warm_up):
    model, schedulers = Model(), torch.optim.lr_scheduler
    optimizer = adamw(layer_groups(model))
    scheduler = schedulers.CosineAnnealingLR(optimizer, 2000, eta_min=1e-6)
    schedule = optax.cosine_decay_schedule(0.05, 2000, 1e-6 / 0.05)
    if warm_up:
        rising = schedulers.LinearLR(optimizer, 0.1, total_iters=warm_up)
        scheduler = schedulers.SequentialLR(optimizer, [rising, scheduler], [warm_up])
        schedule = optax.warmup_cosine_decay_schedule(0.005, 0.05, warm_up, 2100, 1e-6)
    begun(model, optimizer, scheduler)
    with pytest.raises(ValueError, match="share a floor such as eta_min"):
        optax_ada.from_torch(
            optimizer.state_dict(), converted(model), to_tree, learning_rate=schedule
        )


def test_a_scheduler_that_ran_ahead_of_skipped_steps():
    model = Model()
    optimizer = adamw(model.named_parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    begun(model, optimizer, scheduler)
    for _ in range(3):
        scheduler.step()
    schedule, skipped = optax.exponential_decay(0.02, 1, 0.95), scheduler.last_epoch - SAVED_AT
    with pytest.raises(
        ValueError, match=rf"ran ahead.*skipped = scheduler.last_epoch - {SAVED_AT}"
    ):
        assert_continues(model, optimizer, learning_rate=schedule)
    assert_continues(
        model, optimizer, scheduler=scheduler, learning_rate=lambda step: schedule(step + skipped)
    )


def test_a_schedule_that_contradicts_the_checkpoint_is_refused():
    model = Model()
    optimizer = adamw(model.named_parameters())
    begun(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5))
    by_epoch = optax.exponential_decay(0.02, 1, 0.5)
    with pytest.raises(
        ValueError, match=r"at step 20, but the checkpoint's rate there is 0\.000625"
    ):
        optax_ada.from_torch(
            optimizer.state_dict(), converted(model), to_tree, learning_rate=by_epoch
        )


def test_reduce_on_plateau_continues_at_its_current_rate():
    model = Model()
    _, optimizer = begun(model, adamw(model.named_parameters()))
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    for metric in (1.0, 2.0):
        plateau.step(metric)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.002)
    assert_continues(model, optimizer)


def tied_to_tree(name):
    def convert(w):
        body = {"kernel": w["body.weight"].T, "bias": w["body.bias"]}
        return {"embed": {"embedding": w[name]}, "body": body}

    return convert


@pytest.mark.parametrize("name", ["embed.weight", "head.weight"])
@pytest.mark.parametrize("with_weights", first_fast([False, True]))
def test_tied_weights_under_either_name(name, with_weights):
    model = Model(tied=True)
    model.body.weight.requires_grad_(False)
    _, optimizer = begun(model, adamw(model.named_parameters()))
    weights = model.state_dict() if with_weights else None
    assert_continues(model, optimizer, tied_to_tree(name), weights=weights)


@pytest.mark.parametrize("convert", [to_tree, by_iterating])
def test_tied_weights_as_two_leaves_are_refused(convert):
    model = Model(tied=True)
    _, optimizer = begun(model, adamw(model.named_parameters()))
    with pytest.raises(ValueError, match="head/kernel is a copy of embed/embedding"):
        optax_ada.from_torch(optimizer.state_dict(), converted(model), convert)


def test_wrong_names_do_not_pass_for_frozen_layers():
    model = Model()
    _, optimizer = begun(model, adamw(model.parameters()))
    with pytest.raises(ValueError, match="check `names`"):
        optax_ada.from_torch(optimizer.state_dict(), converted(model), to_tree)


def test_joining_parameters_that_torch_treats_differently_is_refused():
    def convert(w):
        tables = np.concatenate([w["embed.weight"], w["head.weight"]])
        return [tables, w["body.weight"], w["body.bias"]]

    model = Model()
    _, optimizer = begun(model, adamw(layer_groups(model)))
    with pytest.raises(ValueError, match=r"joins \['embed\.weight', 'head\.weight'\]"):
        optax_ada.from_torch(optimizer.state_dict(), converted(model, convert), convert)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.slow
def test_a_state_dict_keyed_by_name():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model = Model()
    model.body.bias.requires_grad_(False)
    groups = [{**group, "params": [p for _, p in group["params"]]} for group in layer_groups(model)]
    _, optimizer = begun(model, adamw(groups))
    assert_continues(model, optimizer, saved=get_optimizer_state_dict(model, optimizer))


@pytest.mark.slow
def test_bfloat16_tensors():
    def convert(w):
        return optax.tree.cast(to_tree(w), jnp.bfloat16)

    model = Model().bfloat16()
    _, optimizer = begun(model, adamw(model.named_parameters()))
    params = converted(model, convert)
    with pytest.raises(ValueError, match="last=True"):
        optax_ada.from_torch(optimizer.state_dict(), params, convert)
    tx, state = optax_ada.from_torch(optimizer.state_dict(), params, convert, last=True)
    # The oracle is torch from the same checkpoint in float32, where small updates are not lost.
    wide = copy.deepcopy(model).float()
    theirs = adamw(wide.named_parameters())
    theirs.load_state_dict(optimizer.state_dict())
    run(wide, theirs, slice(SAVED_AT, SAVED_AT + 1))
    grads = to_tree({name: p.grad.numpy() for name, p in wide.named_parameters()})
    _, state = tx.update(grads, state, params)
    chex.assert_trees_all_close(state.carry, converted(wide), atol=1e-6)


@pytest.mark.slow
def test_nnx_optimizer_continues_the_run():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Twin(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(7, 4, rngs=rngs)
            self.body = nnx.Linear(4, 4, rngs=rngs)
            self.head = nnx.Linear(4, 7, use_bias=False, rngs=rngs)

    @nnx.jit
    def step(twin, optimizer, batch):
        optimizer.update(twin, nnx.grad(lambda m: loss(nnx.as_pure(nnx.state(m)), batch))(twin))

    model, twin = Model(), Twin(nnx.Rngs(0))
    model.embed.requires_grad_(False)
    _, theirs = begun(model, adamw(layer_groups(model, weight_decay=0.0)))
    nnx.update(twin, jax.tree.map(jnp.asarray, converted(model)))
    tx, _ = optax_ada.from_torch(theirs.state_dict(), nnx.state(twin, nnx.Param), to_tree)
    optimizer = nnx.Optimizer(twin, tx, wrt=nnx.Param)
    for batch in TOKENS[SAVED_AT:]:
        step(twin, optimizer, batch)
    run(model, theirs, slice(SAVED_AT, None))
    chex.assert_trees_all_close(nnx.to_pure_dict(nnx.state(twin)), converted(model), atol=2e-5)
