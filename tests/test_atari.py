"""The torch learner, and both Atari scripts on real envpool."""

import copy
from dataclasses import replace
from functools import partial

import envpool
import numpy as np
import pytest
import torch
from helpers import n_step_mixture, read, rows, train, weights
from torch import nn
from tqdm import tqdm

import ppo_q_atari_envpool as ppo
import reppo_atari_envpool as reppo

CPU, BAR = torch.device("cpu"), tqdm(disable=True)
FRAMES = torch.zeros(4, 84, 84, dtype=torch.uint8)
ARGS = reppo.Args(env_id="Breakout-v5", num_envs=3, num_steps=128, minibatch_size=96)


class Recorder:
    """Envpool, with a note of each action sent."""

    def __init__(self, envs):
        self.recv, self.envs, self.actions = envs.recv, envs, []

    def send(self, action):
        self.actions.append(action)
        self.envs.send(action)


def play(args, rollouts=1):
    torch.manual_seed(0)
    agent = reppo.Agent(envpool.make_spec(args.env_id).action_space.n)
    state, pools = reppo.init(agent, FRAMES, args), reppo.make_pools(agent, args, 0, CPU)
    for pool in pools:
        pool.envs = Recorder(pool.envs)
    games, stored = [], []
    for _ in range(rollouts):
        games += reppo.rollout(pools, state.data, args, BAR)
        stored.append([x[:-1].clone() for x in state.data])
    data = reppo.Rollout(*map(torch.cat, zip(*stored, strict=True)))
    np.testing.assert_array_equal(data.action, np.hstack([pool.envs.actions for pool in pools]))
    return state, data, games


@pytest.fixture(scope="module")
def played():
    return play(ARGS)[0]


def first_samples(data, count):
    return reppo.Rollout(*(x.flatten(0, 1)[:count] for x in data))


@pytest.mark.parametrize(("env_id", "limit"), [("Breakout-v5", 27_000), ("Alien-v5", 150)])
def test_rollout_equals_a_plain_pool_with_whole_game_scores(env_id, limit, monkeypatch):
    make = reppo.make_envs
    monkeypatch.setattr(reppo, "make_envs", lambda *a, **options: make(*a, **options, max_episode_steps=limit))
    args = replace(ARGS, env_id=env_id, num_steps=32)
    _, data, games = play(args, rollouts=11)

    options = {"episodic_life": True, "repeat_action_probability": 0.1, "max_episode_steps": limit}
    envs = envpool.make(env_id, "gymnasium", num_envs=3, seed=reppo.env_seeds(args, 0, 3), **options)  # unclipped
    obs, done, score, expected = envs.reset()[0], np.zeros(3, bool), np.zeros(3), []
    for t, action in enumerate(data.action.numpy()):
        np.testing.assert_array_equal(data.obs[t], obs)
        np.testing.assert_array_equal(data.valid[t], ~done)
        obs, reward, terminated, truncated, info = envs.step(action)
        done, score = terminated | truncated, score + reward
        np.testing.assert_array_equal(data.reward[t], np.sign(reward))
        np.testing.assert_array_equal([data.terminated[t], data.done[t]], [terminated, done])
        for i in np.flatnonzero((info["lives"] == 0) | truncated):
            expected.append(score[i])
            score[i] = 0
    assert [score for score, _ in games] == expected and len(expected) >= 3
    if env_id == "Alien-v5":
        assert (data.done & ~data.terminated).any() and sum(expected) > data.reward.sum()
    else:
        assert data.done.sum() > 4 * len(games)  # lost lives end episodes, not games


def test_reset_step_has_no_effect_on_the_loss(played):
    def loss_and_gradient(data):
        reppo.fill_targets(data, ARGS)
        loss, parts = reppo.loss_fn(played.agent, first_samples(data, ARGS.batch_size), ARGS)
        return parts, torch.autograd.grad(loss, list(played.agent.parameters()))

    spoiled, reset = copy.deepcopy(played.data), ~played.data.valid
    reset[-1] = False
    assert reset.sum() > 5
    spoiled.obs[reset], spoiled.action[reset], spoiled.reward[reset], spoiled.q[reset] = 99, 1, 50.0, -30.0
    torch.testing.assert_close(loss_and_gradient(spoiled), loss_and_gradient(played.data), rtol=0, atol=0)
    spoiled.reward[0, 0] = 50.0
    assert loss_and_gradient(spoiled)[0][1] != loss_and_gradient(played.data)[0][1]


@pytest.mark.parametrize("truncation", [False, True])
def test_lambda_returns_with_an_end_at_each_position(truncation):
    reward, value = torch.randn(2, 7, 7, generator=torch.Generator().manual_seed(0))
    done = torch.eye(7, dtype=torch.bool)
    data = reppo.Rollout(*[None] * 10)._replace(reward=reward, done=done, terminated=done & (not truncation))
    returns = reppo.lambda_returns(data, value, ARGS)
    for e in range(7):
        column = (x[:, e].numpy() for x in (reward[:-1], data.terminated, done, value))
        np.testing.assert_allclose(returns[:, e], n_step_mixture(*column, 0.99, 0.95), atol=1e-5)


def test_first_layer_is_the_nature_convolution():
    obs, kernel = torch.randint(255, (3, 4, 84, 84), dtype=torch.uint8), torch.randn(32, 4, 8, 8)
    fast = nn.functional.conv2d(reppo.patches(obs) / 255, nn.functional.pixel_unshuffle(kernel, 4))
    torch.testing.assert_close(fast, nn.functional.conv2d(obs / 255, kernel, stride=4), atol=1e-4, rtol=1e-4)


def test_warmed_up_steps_equal_plain_adam(played):
    reppo.fill_targets(played.data, ARGS)
    plain = copy.deepcopy(played.agent).to(memory_format=torch.contiguous_format)
    state = reppo.init(copy.deepcopy(played.agent), FRAMES, ARGS)
    for field, value in zip(state.data, played.data, strict=True):
        field.copy_(value)
    state.samples[:] = torch.arange(96)
    adam = torch.optim.Adam(plain.parameters(), ARGS.learning_rate, eps=1e-5)
    for _ in range(3):
        state.train_step()
        adam.zero_grad()
        reppo.loss_fn(plain, first_samples(played.data, 96), ARGS)[0].backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        adam.step()
    torch.testing.assert_close(state.agent.state_dict(), plain.state_dict(), atol=5e-5, rtol=0)


NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def test_compiled_step_equals_the_eager_loss(played, device, monkeypatch):
    if device == "cpu":  # shows that the step traces as one graph, in bfloat16
        trace = partial(torch.compile, fullgraph=True, backend="aot_eager")
        monkeypatch.setattr(torch, "compile", lambda disable: trace)
    reppo.fill_targets(played.data, ARGS)
    agent = copy.deepcopy(played.agent).to(device)
    agent.mixed_precision = True
    state = reppo.init(agent, FRAMES.to(device), ARGS)
    torch.testing.assert_close(agent.state_dict(), played.agent.state_dict(), check_device=False, atol=0, rtol=0)
    for field, value in zip(state.data, played.data, strict=True):
        field.copy_(value)
    state.samples[:] = torch.arange(96)
    for _ in range(3):
        eager = reppo.loss_fn(agent, first_samples(state.data, 96), ARGS)[1]
        torch.testing.assert_close(state.train_step()[:4], eager, atol=2e-3, rtol=0.03)


class Table(nn.Module):
    """An agent for a task with one state."""

    def __init__(self):
        super().__init__()
        self.outputs = nn.Parameter(torch.zeros(2, 4))

    def forward(self, obs):
        return self.outputs[:, None].repeat(1, len(obs), 1).unbind()


def noisy_bandit_policy(script, **flags):
    torch.manual_seed(0)
    args = script.Args(num_envs=64, num_steps=4, learning_rate=0.02, anneal_lr=False, **flags)
    state = script.init(Table(), torch.zeros(1), args)
    data = state.data
    data.valid[:] = data.done[:] = data.terminated[:] = True
    for iteration in range(40):
        for t in range(args.num_steps):
            data.action[t], data.log_probs[t], data.q[t] = script.act(state.agent, data.obs[t])
        data.reward[:] = (data.action == 2) + 0.3 * torch.randn_like(data.reward)
        losses = script.update(state, iteration, args, BAR)
    return state.agent.outputs.detach(), losses["losses/entropy"]


def test_update_finds_the_best_action_and_larger_m_keeps_more_entropy():
    outputs, entropy = zip(*(noisy_bandit_policy(reppo, m=m) for m in (0.9, 1.4, 3.0)), strict=True)
    for logits, q in (outputs[0], noisy_bandit_policy(ppo)[0]):
        assert logits.softmax(0)[2] > 0.9 and abs(q[2] - 1) < 0.1
    assert entropy[0] < entropy[1] < entropy[2]


def test_v_critic_is_the_same_for_every_action():
    obs = torch.randint(255, (2, 4, 84, 84), dtype=torch.uint8)
    assert ppo.Agent(6, "ppo_v")(obs)[1].std(1).max() == 0 < ppo.Agent(6, "ppo_q")(obs)[1].std(1).min()


def test_runs_resumes_and_evaluation_share_no_emulator_seed(tmp_path, monkeypatch):
    used, make = [], envpool.make
    monkeypatch.setattr(envpool, "make", lambda *a, **options: used.extend(options["seed"]) or make(*a, **options))
    for seed in 1, 2:
        train("reppo_atari_envpool", tmp_path, f"--seed {seed} --total-timesteps 64")
    reppo.make_pools(reppo.Agent(4), replace(ARGS, num_envs=4), 1, CPU)
    assert len(used) == len(set(used)) == 2 * (4 + 3) + 4

    starts = np.sort([reppo.env_seeds(reppo.Args(seed=seed), 0, 1)[0] for seed in range(10_000)])
    assert np.diff(starts).min() > 8 + 128 * reppo.Args().num_iterations


@pytest.mark.parametrize("episodes", [1, 11])
def test_evaluation_plays_exactly_the_games_asked_for_and_ends(episodes):
    idle = reppo.Agent(4)
    idle.actor.bias.data[0] = 100
    scores, capped = reppo.evaluate(idle, replace(ARGS, eval_episodes=episodes, eval_max_steps=20))
    assert len(scores) == capped == episodes


def test_evaluation_serves_after_each_lost_life_as_training_does():
    idle = reppo.Agent(4)
    idle.actor.bias.data[0] = 100
    capped = reppo.evaluate(idle, replace(ARGS, eval_episodes=6, eval_max_steps=300))[1]
    assert capped < 6  # unserved, each game would wait for FIRE for ever; a sticky action still swallows some serves


def test_one_seed_gives_the_same_metrics_however_often_it_is_evaluated(tmp_path):
    (quiet,) = train("reppo_atari_envpool", tmp_path / "a", "--total-timesteps 256")
    (busy,) = train("reppo_atari_envpool", tmp_path / "b", "--total-timesteps 256 --eval-every 100")
    assert [row["global_step"] for row in rows(busy) if "eval/return" in row] == [128, 256]
    assert [row | {"eval/return": 0} for row in rows(busy)] == [row | {"eval/return": 0} for row in rows(quiet)]
    assert (
        weights(busy) == weights(quiet)
        and read(busy, "result")["eval_returns"] == read(quiet, "result")["eval_returns"]
    )


@pytest.mark.parametrize("game", "Amidar BattleZone Frostbite Hero MsPacman Qbert Surround WizardOfWor Zaxxon".split())
def test_the_papers_other_games(game, tmp_path):
    flags = f"--env-id {game}-v5 --algo ppo_v --num-envs 2 --total-timesteps 32 --eval-episodes 1 --eval-max-steps 5"
    (folder,) = train("ppo_q_atari_envpool", tmp_path, flags)
    agent = ppo.Agent(envpool.make_spec(f"{game}-v5").action_space.n, "ppo_v")
    agent.load_state_dict(torch.load(folder / "weights.pt", weights_only=True))
    assert read(folder, "result")["global_step"] == 32


def test_loss_is_the_weighted_sum_of_its_logged_parts(played):
    reppo.fill_targets(played.data, ARGS)
    batch, args = first_samples(played.data, 96), replace(ARGS, ent_coef=0.1, vf_coef=0.3, clip_vloss=False)
    loss, (policy, value, entropy, _) = reppo.loss_fn(played.agent, batch, args)
    error = (batch.q[torch.arange(96), batch.action] - batch.returns)[batch.valid]
    torch.testing.assert_close(value, (error**2).mean() / 2, atol=1e-5, rtol=1e-3)
    torch.testing.assert_close(loss, policy + 0.3 * value - 0.1 * entropy)
