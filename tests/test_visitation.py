from functools import partial
from typing import get_args

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import parse, read, rows, train

import visitation_minigrid_jax as script

KEY = jax.random.PRNGKey(0)


@pytest.mark.parametrize("env_id", get_args(script.Room))
def test_step_equals_minigrid(env_id):
    rooms, env, rng = script.make_rooms(env_id), script.make_minigrid(env_id), np.random.default_rng(0)
    if env_id in gym.registry:
        env = gym.make(env_id, max_steps=rooms.time_limit).unwrapped
    step, goals = jax.jit(partial(script.step_game, rooms=rooms)), 0
    for episode in range(12):
        layout, done = episode % len(rooms.start), False
        env.reset(seed=layout)
        game = script.Game(layout, rooms.start[layout], 0)
        if episode % 2 and not rooms.walls[layout][*(near := abs(rooms.goal[layout] - [1, 0]))]:
            env.agent_pos, game = tuple(near + 1), game._replace(obs=np.array([game.obs[0], *near, *game.obs[3:]]))
        while not done:
            action = rng.choice(7, p=[0.15, 0.15, 0.5, 0.05, 0.05, 0.05, 0.05])
            (game, at_goal), (_, reward, terminated, truncated, _) = step(game, action), env.step(action)
            assert game.obs.tolist()[:3] == [env.agent_dir, env.agent_pos[0] - 1, env.agent_pos[1] - 1]
            assert at_goal == terminated == (reward > 0) and (int(game.time) == rooms.time_limit) == truncated
            done, goals = terminated or truncated, goals + terminated
    assert goals > 0


@pytest.mark.parametrize("env_id", get_args(script.Room)[1:])
def test_observation_determines_the_layout(env_id):
    rooms = script.make_rooms(env_id)
    assert rooms.is_possible[np.arange(len(rooms.is_possible)), rooms.start].all()
    layouts = [(walls.tobytes(), goal.tobytes()) for walls, goal in zip(rooms.walls, rooms.goal, strict=True)]
    codes = list(map(tuple, rooms.start[:, 3:]))
    assert len(set(layouts)) == len(set(codes)) == len(set(zip(layouts, codes, strict=True))) > 30


@pytest.mark.parametrize("horizon", [1, 3, 10])
def test_visitation_target_equals_the_exact_discounted_distribution(horizon):
    """A chain 0 -> 1 -> ... -> 6, whose end absorbs, stored as a truncated, a whole and an unfinished episode."""
    gamma, moves = 0.8, np.eye(7)[[1, 2, 3, 4, 5, 6, 6]]
    exact = (1 - gamma) * moves @ np.linalg.inv(np.eye(7) - gamma * moves)
    obs = jnp.array([0, 1, 2, 0, 1, 2, 3, 4, 5, 0, 1])
    buffer = script.Transition(obs[:, None], None, obs[:, None] + 1, obs == 5, (obs == 5).at[2].set(True), None)

    def bootstrap(obs, key):  # exact, except at the goal, where it must not be asked
        return jax.random.categorical(key, jnp.log(jnp.array(exact).at[6].set(jnp.eye(7)[0]))[obs])

    index, args = jnp.repeat(jnp.arange(11), 20_000), script.Args(gamma=gamma, horizon=horizon)
    drawn = np.asarray(script.future_state(buffer, index, bootstrap, KEY, args)).reshape(11, -1)
    np.testing.assert_allclose([np.bincount(x, minlength=7) / 20_000 for x in drawn], exact[obs], atol=0.012)


def test_marginal_model_weights_states_by_their_discount():
    args = script.Args(algo="marginal", buffer_size=2, minibatch_size=4000, gamma=0.5)
    buffer = script.Transition(
        jnp.array([[0, 1, 1], [0, 2, 2]]), jnp.zeros(2, int), None, None, None, jnp.array([0, 2])
    )
    state = script.State(None, None, None, buffer, None, None)
    gradient = jax.grad(script.visitation_loss, has_aux=True)(jnp.zeros((3, 14)), state, KEY, args)[0]
    assert (1 / 14 - gradient[1, 1:3]).tolist() == pytest.approx([0.8, 0.2], abs=0.02)


def test_evaluation_of_the_shortest_path(monkeypatch):
    def shortest(actor, obs, key, args):
        return jnp.where((obs[:, 0] == 0) & (obs[:, 1] == 13), 1, 2), None

    monkeypatch.setattr(script, "sample_action", shortest)
    state = script.State({"actor": None}, None, None, None, None, KEY)
    returns, missed, metrics = script.evaluate(state, parse("visitation_minigrid_jax"))
    assert returns.tolist() == pytest.approx([0.98**26] * 3) and missed == 0
    weight = 0.98 ** np.arange(200)
    share = np.array([*weight[:13], weight[13:15].sum(), *weight[15:27], weight[27:].sum()]) / weight.sum()
    assert metrics["eval/visitation_entropy"] == pytest.approx(-share @ np.log(share), rel=1e-4)


@pytest.mark.parametrize(("algo", "room"), [("marginal", "FourRooms"), ("sac", "SimpleCrossingS9N1")])
def test_other_algorithms_train_and_draw_their_visits(algo, room, tmp_path):
    flags = f"--algo {algo} --env-id MiniGrid-{room}-v0 --reward-coef 0 --total-timesteps 128"
    (folder,) = train("visitation_minigrid_jax", tmp_path, flags)
    assert read(folder, "result")["algo"] == algo and (folder / "visits.png").read_bytes().startswith(b"\x89PNG")
    assert ("losses/visitation_loss" in rows(folder)[-1]) == (algo != "sac")
