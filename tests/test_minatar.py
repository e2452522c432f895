"""The JAX learner, and the MinAtar scripts on real pgx."""

from dataclasses import replace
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

    data, value = reppo.Transition(None, None, log_probs[:-1], q[:-1], reward, done), (np.exp(log_probs) * q).sum(-1)
    returns = expected(reward, done, value)
    assert_close(
        reppo.targets(data, (logits[-1], q[-1]), None, replace(ARGS, algo="ppo_q")), (returns, returns - value[:-1])
    )

    data = pqn.Transition(None, None, q[:-1].max(-1), reward, done)
    assert_close(pqn.targets(data, q[-1], pqn.Args()), expected(reward, done, q.max(-1)))

    data = rnd.Transition(None, None, None, q[:-1], reward, done)
    both = np.stack([expected(reward, done, q[..., 0]), expected(bonus, done & False, q[..., 1])], -1)
    assert_close(rnd.targets(data, bonus, q[-1], rnd.Args(gae_lambda=0.8)), (both, (both - q[:-1]) @ [1, 0.01]))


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
    state, done = rnd.one_run(rnd.over_runs(rnd.init, args)(seed=np.array([1])), 0), jnp.zeros(64, bool)
    bonus = jax.jit(lambda state, obs: rnd.novelty(state.predictor, state.target, obs, done).mean())
    before, distil = bonus(state, seen), jax.jit(rnd.distil, static_argnums=4)
    for _ in range(200):
        predictor, opt_state, _ = distil(state, seen.reshape(16, 4, 10, 10, 4), done.reshape(16, 4), KEY, args)
        state = state._replace(predictor=predictor, predictor_opt_state=opt_state)
    assert bonus(state, seen) < min(before / 5, bonus(state, unseen) / 1.25)
    assert not rnd.novelty(state.predictor, state.target, seen, ~done).any()


def test_logged_episodes_equal_a_count_by_hand():
    args = replace(ARGS, num_steps=100)
    state = reppo.one_run(reppo.over_runs(reppo.init, ARGS)(seed=np.array([1]), m=np.array([1.2])), 0)
    _, data, _, metrics = jax.device_get(jax.jit(reppo.rollout, static_argnums=3)(state.params, state.games, KEY, args))
    episodes = [
        x for r, d in zip(data.reward.T, data.done.T, strict=True) for x in np.split(r, np.flatnonzero(d) + 1)[:-1]
    ]
    assert metrics["charts/episodic_return"] == pytest.approx(np.mean([x.sum() for x in episodes]))
    assert metrics["charts/episodic_length"] == pytest.approx(np.mean([len(x) for x in episodes]))
    assert metrics["charts/episodic_return"] > 0


def test_learning_rate_falls_between_rollouts():
    rate = reppo.learning_rate(reppo.Args(anneal_lr=True))
    assert [rate(count) for count in (0, 383, 384, 76 * 384 - 1)] == pytest.approx(
        [3e-4, 3e-4, 3e-4 * 75 / 76, 3e-4 / 76]
    )
    assert reppo.learning_rate(reppo.Args())(20_000) == 3e-4


def test_each_epoch_visits_each_sample_once():
    def loss(counts, index, args):
        return -counts[index].sum(), {}

    batch, sgd = jnp.arange(64).reshape(16, 4), optax.sgd(1.0)
    counts = reppo.descend(loss, sgd, jnp.zeros(64), sgd.init(None), batch, jax.random.split(KEY, 3), ARGS)[0]
    assert (counts == 3).all()


def test_it_learns_and_larger_m_keeps_more_entropy(tmp_path):
    flags = "--num-envs 64 --num-steps 32 --minibatch-size 256 --learning-rate 2e-3 --total-timesteps 1e5 --m 0.9 3"
    small, large = map(rows, train("reppo_minatar_jax", tmp_path, flags))
    assert small[-1]["charts/episodic_return"] > 4 * small[0]["charts/episodic_return"]
    assert large[-1]["losses/entropy"] > small[-1]["losses/entropy"] + 0.2


def test_runs_are_independent_and_more_seeds_overwrite_nothing(tmp_path):
    (alone,) = train("reppo_minatar_jax", tmp_path / "a", "--seed 3")
    together = train("reppo_minatar_jax", tmp_path / "b", "--num-seeds 5")
    assert weights(alone) == weights(together[2]) and rows(alone) == rows(together[2])
    assert len({weights(folder) for folder in together}) == 5
    written = (alone / "result.json").stat().st_mtime_ns
    assert len(train("reppo_minatar_jax", tmp_path / "a", "--seed 3 --num-seeds 2 --m 1.2 1.4 1.2")) == 4
    assert (alone / "result.json").stat().st_mtime_ns == written


def test_a_gpu_style_batch_trains_resumes_and_survives_one_bad_run(tmp_path, monkeypatch):
    alone = train("reppo_minatar_jax", tmp_path / "alone", "--num-seeds 2")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(reppo, "fast_dtype", lambda: jnp.float32)
    flags, log = "--num-seeds 2 --m 1.2 1e-30 --checkpoint-every 0", reppo.Run.log

    def interrupt(run, row):
        log(run, row)
        if row["global_step"] == 320:
            raise KeyboardInterrupt

    init = reppo.over_runs

    def poisoned(fn, args):
        if fn is not reppo.init:
            return init(fn, args)
        return lambda seed, m: init(fn, args)(seed=seed, m=np.where(m < 1, np.nan, m))

    monkeypatch.setattr(reppo, "over_runs", poisoned)
    with monkeypatch.context() as patch:
        patch.setattr(reppo.Run, "log", interrupt)
        patch.setattr(reppo.fcntl, "flock", lambda *_: None)  # the interrupted runs stay open in this process
        with pytest.raises(KeyboardInterrupt):
            train("reppo_minatar_jax", tmp_path / "batch", flags)
    with pytest.raises(SystemExit, match="2 of 4 runs have no result"):
        train("reppo_minatar_jax", tmp_path / "batch", flags)
    finished = sorted(path.parent for path in tmp_path.glob("batch/*/result.json"))
    for single, batched in zip(alone, finished, strict=True):
        assert read(batched, "result")["runs_together"] == 2
        assert rows(batched) == [pytest.approx(row, abs=1e-3) for row in rows(single)]


def test_bfloat16_trunk_stays_close_to_float32(monkeypatch):
    obs, network = jax.random.bernoulli(KEY, 0.1, (8, 10, 10, 4)), reppo.Network(3, v_critic=True)
    params = jax.jit(network.init)(KEY, obs)
    exact = network.apply(params, obs)
    monkeypatch.setattr(reppo, "fast_dtype", lambda: jnp.bfloat16)
    logits, value = network.apply(params, obs)
    assert logits.dtype == value.dtype == jnp.float32 and (value == value[:, :1]).all()
    assert_close((logits, value), exact, 5e-3)


def test_evaluating_more_often_does_not_change_the_weights(tmp_path):
    (quiet,), (busy,) = (train("reppo_minatar_jax", tmp_path / str(n), f"--eval-every {n}") for n in (0, 1))
    assert weights(quiet) == weights(busy) and all("eval/return" in row for row in rows(busy))


def test_evaluation_ends_for_a_policy_that_never_dies(monkeypatch):
    monkeypatch.setattr(reppo, "greedy", lambda params, obs, args: jnp.zeros(len(obs), int))  # idles at the surface
    args = replace(ARGS, env_id="minatar-seaquest", eval_max_steps=500)
    scores, capped, _ = jax.jit(lambda key: reppo.evaluate(SimpleNamespace(params=None, key=key), args))(KEY)
    assert len(scores) == capped == 3


@pytest.mark.parametrize("script", [reppo, pqn, rnd])
@pytest.mark.parametrize("game", ["asterix", "freeway", "seaquest", "space_invaders"])
def test_the_other_games_trace(script, game):
    args = script.Args(env_id=f"minatar-{game}")
    state = jax.eval_shape(lambda: script.init(*[1] * len(script.SWEPT), args))
    after, metrics = jax.eval_shape(lambda state: script.update(state, args), state)
    assert jax.tree.map(np.shape, after) == jax.tree.map(np.shape, state) and "losses/value_loss" in metrics


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--num-seeds 1e6", "Lower --num-seeds"), ("--m", "--m needs"), ("--algo ppo_q --m 2", "for --algo reppo")],
)
def test_bad_sweeps(flags, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        train("reppo_minatar_jax", tmp_path, flags)
    assert not list(tmp_path.iterdir())


def test_logged_steps_past_int32(tmp_path, monkeypatch):
    first = 2**31 // 64 - 1
    checkpoint = {"iteration": first, "seconds": {"train_seconds": 1.0, "compile_seconds": 0.0}}
    monkeypatch.setattr(reppo, "load_checkpoint", lambda run: checkpoint)
    monkeypatch.setattr(reppo, "restore", lambda fresh, checkpoints: fresh)
    (folder,) = train("reppo_minatar_jax", tmp_path, f"--total-timesteps {2**31 + 64} --no-anneal-lr --algo ppo_v")
    assert [row["global_step"] for row in rows(folder)] == [2**31, 2**31 + 64]
