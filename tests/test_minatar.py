"""The JAX learner, and the MinAtar scripts on real pgx."""

import runpy
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import n_step_mixture, parse, read, rows, train, weights

import pqn_minatar_jax as pqn
import reppo_minatar_jax as reppo
import rnd_minatar_jax as rnd

KEY = jax.random.PRNGKey(0)
ARGS = parse("reppo_minatar_jax")


def assert_close(actual, expected, tolerance=1e-5):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a.ravel(), b.ravel(), atol=tolerance * max(1, abs(b).max()))


def test_every_return_equals_its_definition_with_an_end_at_each_position():
    rng, done = np.random.default_rng(0), np.eye(6, 7, dtype=bool)
    (reward, bonus), (q, logits) = rng.normal(size=(2, 6, 7)), rng.normal(size=(2, 7, 7, 2))
    log_probs = np.asarray(nn.log_softmax(logits))

    def expected(reward, done, value):
        return np.transpose(
            [n_step_mixture(r, d, d, v, 0.99, 0.8) for r, d, v in zip(reward.T, done.T, value.T, strict=True)]
        )

    steps = SimpleNamespace(obs=None, action=np.ones((6, 7), int), log_probs=log_probs[:-1], reward=reward, done=done)
    steps.q = steps.value = q[:-1]
    value = (np.exp(log_probs) * q).sum(-1)
    samples, returns = reppo.make_samples(steps, logits[-1], q[-1], None, ARGS), expected(reward, done, value)
    assert_close(samples[2:], (log_probs[:-1, :, 1], q[:-1, :, 1], returns, returns - value[:-1]))

    assert_close(pqn.make_samples(steps, q[-1], pqn.Args()).returns, expected(reward, done, q.max(-1)))

    both = np.stack([expected(reward, done, q[..., 0]), expected(bonus, done & False, q[..., 1])], -1)
    assert_close(
        rnd.make_samples(steps, bonus, q[-1], rnd.Args(gae_lambda=0.8))[4:], (both, (both - q[:-1]) @ [1, 0.01])
    )


def values_and_gradients(fn, params):
    outputs, pull_back = jax.vjp(fn, params)
    return outputs, pull_back(jnp.cos(jnp.arange(outputs.size)).reshape(outputs.shape))


@pytest.mark.parametrize("channels", [4, 7])
def test_rewritten_convolution_equals_flax(channels):
    obs = jax.random.bernoulli(KEY, 0.3, (5, 10, 10, channels))
    params = {"kernel": jax.random.normal(KEY, (2, 2, channels, 32)), "bias": jnp.linspace(-1, 1, 32)}

    def plain(params):
        return nn.avg_pool(nn.relu(nn.Conv(32, (2, 2)).apply({"params": params}, obs * 1.0)), (2, 2), (2, 2))

    def fast(params):
        return reppo.conv_relu_pool(lambda x: x @ params["kernel"].reshape(-1, 32) + params["bias"], obs)

    assert_close(*(jax.jit(values_and_gradients, static_argnums=0)(fn, params) for fn in (fast, plain)))


def test_pqn_network_equals_flax_layers():
    obs, network = jax.random.bernoulli(KEY, 0.3, (5, 10, 10, 4)), pqn.Network(3)
    params = jax.tree.map(lambda x: x + 0.01 * jax.random.normal(KEY, x.shape), jax.jit(network.init)(KEY, obs))

    def plain(params):
        layer = {name: {"params": x} for name, x in params["params"].items()}
        conv = params["params"]["Dense_0"] | {"kernel": params["params"]["Dense_0"]["kernel"].reshape(3, 3, 4, 16)}
        x = nn.Conv(16, (3, 3), padding="VALID").apply({"params": conv}, obs / 255)
        x = nn.relu(nn.LayerNorm().apply(layer["LayerNorm_0"], x)).reshape(5, -1)
        x = nn.relu(nn.LayerNorm().apply(layer["LayerNorm_1"], nn.Dense(128).apply(layer["Dense_1"], x)))
        return nn.Dense(3).apply(layer["Dense_2"], x)

    both = (
        jax.jit(values_and_gradients, static_argnums=0)(fn, params) for fn in (lambda p: network.apply(p, obs), plain)
    )
    assert_close(*both, 1e-4)


def test_rnd_bonus_falls_on_states_that_it_has_trained_on():
    args, (seen, unseen) = (
        parse("rnd_minatar_jax", "--rnd-learning-rate 3e-3"),
        jax.random.bernoulli(KEY, 0.1, (2, 64, 10, 10, 4)),
    )
    state, done = jax.jit(partial(rnd.init, loaded=None, args=args))(1), jnp.zeros(64, bool)
    bonus = jax.jit(lambda state, obs: rnd.novelty(state.predictor, state.target, obs, done).mean())
    before, train_predictor = bonus(state, seen), jax.jit(rnd.train_predictor, static_argnums=4)
    for _ in range(200):
        state, _ = train_predictor(state, seen.reshape(16, 4, 10, 10, 4), done.reshape(16, 4), KEY, args)
    assert bonus(state, seen) < min(before / 5, bonus(state, unseen) / 1.25)
    assert not rnd.novelty(state.predictor, state.target, seen, ~done).any()


def test_logged_episodes_equal_a_count_by_hand():
    args = replace(ARGS, num_steps=96)
    state = jax.jit(partial(reppo.init, m=1.2, loaded=None, args=ARGS))(1)
    _, data = jax.device_get(jax.jit(reppo.rollout, static_argnums=3)(state.params, state.games, KEY, args))
    metrics = reppo.episode_metrics(data, args)
    episodes = [
        x for r, d in zip(data.reward.T, data.done.T, strict=True) for x in np.split(r, np.flatnonzero(d) + 1)[:-1]
    ]
    assert metrics["charts/episodic_return"] == pytest.approx(np.mean([x.sum() for x in episodes]))
    assert metrics["charts/episodic_length"] == pytest.approx(np.mean([len(x) for x in episodes]))
    assert metrics["charts/episodic_return"] > 0


def test_learning_rate_falls_between_rollouts():
    rate = partial(reppo.learning_rate, args=reppo.Args(anneal_lr=True))
    assert [rate(iteration) for iteration in (0, 1, 75)] == pytest.approx([3e-4, 3e-4 * 75 / 76, 3e-4 / 76])
    assert reppo.learning_rate(50, reppo.Args()) == pytest.approx(3e-4)

    optimizer = reppo.make_optimizer(replace(ARGS, anneal_lr=True))  # 12 iterations of 4 steps
    state, steps = optimizer.init(jnp.zeros(1)), []
    for _ in range(9):  # on a constant gradient, Adam's step is its rate
        step, state = optimizer.update(jnp.ones(1), state)
        steps.append(-step.item())
    assert steps == pytest.approx(np.repeat([12, 11, 10], 4)[:9] / 12 * 3e-4, rel=1e-3)
    assert reppo.iteration_of(state, ARGS) == 2


def test_each_epoch_visits_each_sample_once():
    def loss(counts, index, args):
        return -counts[index].sum(), {}

    batch, sgd = jnp.arange(64).reshape(16, 4), optax.sgd(1.0)
    counts = reppo.train_epochs(loss, sgd, jnp.zeros(64), sgd.init(None), batch, [*jax.random.split(KEY, 3)], ARGS)[0]
    assert (counts == 3).all()


def test_it_learns_and_larger_m_keeps_more_entropy(tmp_path, optimised):
    flags = "--num-envs 64 --num-steps 32 --minibatch-size 256 --learning-rate 2e-3 --total-timesteps 1e5 --m 0.9 3"
    small, large = map(rows, train("reppo_minatar_jax", tmp_path, flags))
    assert small[-1]["charts/episodic_return"] > 4 * small[0]["charts/episodic_return"]
    assert large[-1]["losses/entropy"] > small[-1]["losses/entropy"] + 0.2


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (
            "pqn_minatar_jax",
            "--minibatch-size 32 --total-timesteps 7e4 --learning-rate 5e-4 --gae-lambda 0.65",
        ),
        ("rnd_minatar_jax", "--num-steps 16 --minibatch-size 256 --total-timesteps 5e4 --update-epochs 4"),
    ],
)
def test_the_baselines_learn(script, flags, tmp_path, optimised):
    (folder,) = train(script, tmp_path, f"--num-envs 64 --learning-rate 2e-3 {flags}")
    returns = [row["charts/episodic_return"] for row in rows(folder)]
    assert np.mean(returns[-5:]) > 1.2  # random play scores 0.4


def test_pqns_logged_schedules_and_its_sampled_policy(tmp_path, monkeypatch):
    logged = rows(train("pqn_minatar_jax", tmp_path)[0])
    assert [row["charts/learning_rate"] for row in logged] == pytest.approx(np.arange(12, 0, -1) / 12 * 1e-3, rel=1e-5)
    assert [row["charts/epsilon"] for row in logged[:3]] == pytest.approx([1, 0.05, 0.05])
    monkeypatch.setattr(pqn, "forward", lambda params, obs, args: obs)
    action = pqn.eval_action(
        None, jnp.tile(jnp.arange(3), (20_000, 1)), KEY, pqn.Args(eval_policy="sampled", end_e=0.3)
    )
    np.testing.assert_allclose(np.bincount(action) / 20_000, [0.1, 0.1, 0.8], atol=0.01)


def test_runs_are_independent_and_more_seeds_overwrite_nothing(tmp_path):
    (alone,) = train("reppo_minatar_jax", tmp_path / "a", "--seed 3")
    together = train("reppo_minatar_jax", tmp_path / "b", "--num-seeds 5")
    assert weights(alone) == weights(together[2]) and rows(alone) == rows(together[2])
    assert len({weights(folder) for folder in together}) == 5
    written = (alone / "result.json").stat().st_mtime_ns
    assert len(train("reppo_minatar_jax", tmp_path / "a", "--seed 3 --num-seeds 2 --m 1.2 1.4 1.2")) == 4
    assert (alone / "result.json").stat().st_mtime_ns == written


def test_v_critic_is_the_same_for_every_action():
    obs = jax.random.bernoulli(KEY, 0.1, (8, 10, 10, 4))
    (_, value), _ = jax.jit(reppo.Network(3, v_critic=True).init_with_output)(KEY, obs)
    assert value.shape == (8, 3) and (value == value[:, :1]).all() and value.std() > 0


def test_evaluating_more_often_does_not_change_the_weights(tmp_path):
    (quiet,), (busy,) = (train("reppo_minatar_jax", tmp_path / str(n), f"--eval-every {n}") for n in (0, 1))
    assert weights(quiet) == weights(busy) and all("eval/return" in row for row in rows(busy))


def test_evaluation_ends_for_a_policy_that_never_dies(monkeypatch):
    monkeypatch.setattr(reppo, "eval_action", lambda params, obs, key, args: jnp.zeros(len(obs), int))  # idles
    args = replace(ARGS, env_id="minatar-seaquest", eval_max_steps=500)
    scores, capped, _ = jax.jit(lambda key: reppo.evaluate(SimpleNamespace(params=None, key=key), args))(KEY)
    assert len(scores) == capped == 3


@pytest.mark.parametrize("limit", [7, 130, 300])
def test_evaluation_stops_at_exactly_its_limit(limit, monkeypatch):
    def count_steps(params, games, key, args):
        return games._replace(score=games.score + 1, length=games.length + 1)

    monkeypatch.setattr(reppo, "eval_step", count_steps)
    evaluation = reppo.evaluate(SimpleNamespace(params=None, key=KEY), replace(ARGS, eval_max_steps=limit))
    assert evaluation.returns.tolist() == [limit] * 3


def test_the_alien_that_shoots_is_the_one_that_pgx_picks():
    reppo.make_env("minatar-space_invaders")
    pgx_search = runpy.run_path(find_spec("pgx.minatar.space_invaders").origin)["_nearest_alien"]
    rng = np.random.default_rng(0)
    aliens = rng.random((3000, 10, 10)) < rng.uniform(0, 0.2, (3000, 1, 1))
    aliens = aliens[aliens.any((1, 2))]  # the game refills an empty sky at once
    cannon = rng.integers(10, size=len(aliens))
    ours, theirs = (jax.jit(jax.vmap(search))(cannon, aliens) for search in (reppo.shooting_alien, pgx_search))
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("script", [reppo, pqn, rnd])
@pytest.mark.parametrize("game", ["asterix", "freeway", "seaquest", "space_invaders"])
def test_the_other_games_trace(script, game):
    args = script.Args(env_id=f"minatar-{game}")
    state = jax.eval_shape(lambda: script.init(*[1] * (2 if script is reppo else 1), None, args))
    program, (after, metrics) = jax.make_jaxpr(lambda state: script.update(state, args), return_shape=True)(state)
    assert jax.tree.map(np.shape, after) == jax.tree.map(np.shape, state) and "losses/value_loss" in metrics
    if game == "space_invaders":
        assert "while[" not in str(program)  # a loop of unknown length would make a GPU wait for the host


def test_logged_steps_past_int32(tmp_path, monkeypatch):
    first = 2**31 // 64 - 1
    monkeypatch.setattr(reppo.Run, "rewind_to_checkpoint", lambda run: setattr(run, "iteration", first))
    (folder,) = train("reppo_minatar_jax", tmp_path, f"--total-timesteps {2**31 + 64} --anneal-lr --algo ppo_v")
    assert [row["global_step"] for row in rows(folder)] == [2**31, 2**31 + 64]
    assert read(folder, "result")["global_step"] == 2**31 + 64
