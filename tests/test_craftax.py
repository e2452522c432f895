"""What is particular to the Craftax scripts, on real craftax. Classic stands in wherever a step must compile."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from helpers import parse

import reppo_craftax_jax as reppo
import rnd_craftax_jax as rnd

KEY = jax.random.PRNGKey(0)
ARGS = parse("reppo_craftax_jax")


@pytest.fixture(scope="module")
def state():
    return jax.jit(partial(reppo.init, m=1.2, loaded=None, args=ARGS))(1)


@pytest.fixture(scope="module")
def played(state):
    """A long rollout, with the environment's own observation, world and achievements around each step."""
    args, step_games, seen = replace(ARGS, num_steps=512, total_timesteps=2048), reppo.step_games, []

    def spy(games, action, key, args):
        after, reward, done = step_games(games, action, key, args)
        obs = jax.vmap(reppo.make_env(args.env_id).get_obs)(games.env)
        jax.debug.callback(lambda *x: seen.append(x), obs, games.env.map, after.env.achievements, ordered=True)
        return after, reward, done

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reppo, "step_games", spy)
        _, data = jax.jit(reppo.rollout, static_argnums=3)(state.params, state.games, KEY, args)
        jax.effects_barrier()
    data = jax.device_get(data)
    return data, reppo.episode_metrics(data, args), *map(np.array, zip(*seen, strict=True))


def test_stored_observations_equal_the_environments(played):
    data, _, obs, _, _ = played
    np.testing.assert_array_equal(jax.vmap(reppo.unpack)(data.obs), obs)
    assert sum(x.nbytes for x in data.obs) < obs.nbytes / 20


def test_full_craftax_observations_are_stored_without_loss():
    args = reppo.Args()
    obs = jax.vmap(reppo.make_env(args.env_id).reset)(jax.random.split(KEY, 2))[0]
    np.testing.assert_array_equal(reppo.unpack(reppo.pack(obs, args)), obs)
    assert reppo.pack(obs, args).reals.shape == (2, 51)


def test_episode_metrics_equal_an_independent_sum(played):
    data, metrics, _, _, achievements = played
    columns = zip(data.reward.T, data.done.T, strict=True)
    episodes = [x for reward, done in columns for x in np.split(reward, np.flatnonzero(done) + 1)[:-1]]
    assert len(episodes) > 6
    assert metrics["charts/episodic_return"] == pytest.approx(np.mean([x.sum() for x in episodes]), abs=1e-4)
    assert metrics["charts/episodic_length"] == pytest.approx(np.mean([len(x) for x in episodes]))
    assert metrics["charts/percent_of_max"] == pytest.approx(metrics["charts/episodic_return"] / 22 * 100)
    rates = [x for name, x in metrics.items() if name.startswith("charts_achievements/")]
    np.testing.assert_allclose(np.sort(rates), np.sort(100 * achievements[data.done].mean(0)), atol=1e-3)
    assert metrics["charts_achievements/collect_wood"] == pytest.approx(100 * achievements[data.done][:, 0].mean())


def test_no_world_is_played_twice(played):
    data, metrics, _, maps, _ = played
    starts = [*maps[0], *maps[1:][data.done[:-1]]]
    assert len({world.tobytes() for world in starts}) == len(starts) > 10 and metrics["charts/worlds_reused"] == 0


@pytest.mark.parametrize("used", [0, 3])
def test_environments_that_end_together_get_different_worlds(state, used):
    fresh, done = jax.tree.map(lambda x: jax.numpy.array(x[::-1]), state.games), np.array([True, False, True, True])
    games = reppo.restart(state.games, jax.numpy.array(done), fresh, used)
    np.testing.assert_array_equal(games.env.map[done], fresh.env.map[(used + np.arange(3)) % 4])
    np.testing.assert_array_equal(games.env.map[1], state.games.env.map[1])
    assert len({np.asarray(x).tobytes() for x in games.env.map[done]}) == 3


def test_evaluation_stops_counting_at_an_episodes_end(state):
    args = replace(ARGS, eval_max_steps=2000, eval_episodes=4)
    scores, capped, metrics = jax.device_get(jax.jit(reppo.evaluate, static_argnums=1)(state, args))
    points = sum(x for name, x in metrics.items() if name.startswith("eval_achievements/")) / 100
    assert capped == 0 and scores.mean() == pytest.approx(points - 0.9, abs=1e-3)  # death costs 9 health × 0.1


@pytest.mark.parametrize("script", [reppo, rnd])
def test_step_counts_past_int32(script):
    args = script.Args(total_timesteps=10**10)
    halfway = jax.numpy.int32(args.num_iterations // 2)  # as compiled code holds it
    assert jax.jit(partial(script.learning_rate, args=args))(halfway) == pytest.approx(1e-4, rel=1e-4)
    due = [i for i in range(1, 2**16 + 2) if script.evaluation_due(i, replace(args, eval_every=2**31))]
    assert due == [2**15, 2**16]


def test_v_critic_is_the_same_for_every_action(state):
    obs = reppo.observe(state.games, ARGS)
    network, rng = reppo.make_network(replace(ARGS, algo="ppo_v")), np.random.default_rng(0)
    params = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32), jax.eval_shape(network.init, KEY, obs))
    _, value = jax.jit(network.apply)(params, obs)
    assert value.shape == (4, 17) and (value == value[:, :1]).all() and value.std() > 0
