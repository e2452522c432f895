"""The torch learner, and both Atari scripts on real envpool."""

import copy
from dataclasses import replace

import envpool
import numpy as np
import pytest
import torch
from helpers import n_step_mixture, read, refusal, rows, train, weights
from torch import nn

import ppo_q_atari_envpool as ppo
import reppo_atari_envpool as reppo

ARGS = reppo.Args(env_id="Breakout-v5", num_envs=3, num_steps=128, minibatch_size=96)


class Recorder:
    """Envpool, with a note of each action sent."""

    def __init__(self, envs):
        self.recv, self.envs, self.actions = envs.recv, envs, []

    def send(self, action):
        self.actions.append(action)
        self.envs.send(action)


@pytest.fixture(autouse=True, scope="module")
def float32_on_any_cpu():
    with pytest.MonkeyPatch.context() as patch:
        for module in reppo, ppo:
            hardware = module.choose_hardware()._replace(has_bfloat16=False, num_pools=2)
            patch.setattr(module, "choose_hardware", lambda hardware=hardware: hardware)
        yield


def play(args, rollouts=1):
    """The agent, its rollouts end to end, and the games that ended."""
    torch.manual_seed(0)
    agent, steps = reppo.make_agent(args), reppo.empty_rollout(args)
    pools = reppo.make_pools(agent, 0, args)
    for pool in pools:
        pool.envs = Recorder(pool.envs)
    games, stored = [], []
    for _ in range(rollouts):
        games += reppo.rollout(pools, steps, args)
        stored.append(copy.deepcopy(steps))
    data = reppo.Rollout(*map(torch.cat, zip(*stored, strict=True)))
    np.testing.assert_array_equal(data.action, np.hstack([pool.envs.actions for pool in pools]))
    return agent, data, games


@pytest.fixture(scope="module")
def played():
    agent, steps, _ = play(ARGS)
    return agent, steps


def first(samples, count):
    return reppo.Samples(*(field[:count] for field in samples))


def loss_of(agent, samples, args=ARGS):
    return reppo.ppo_loss(*agent(samples.obs), samples, args)


@pytest.mark.parametrize(("env_id", "limit"), [("Breakout-v5", 27_000), ("Alien-v5", 150)])
def test_rollout_equals_a_plain_pool_with_whole_game_scores(env_id, limit, monkeypatch):
    make = reppo.make_envs
    monkeypatch.setattr(reppo, "make_envs", lambda *a, **options: make(*a, **options, max_episode_steps=limit))
    monkeypatch.setattr(reppo, "make_agent", lambda args: Table(envpool.make_spec(env_id).action_space.n))
    args = replace(ARGS, env_id=env_id, num_steps=32)
    _, data, games = play(args, rollouts=11)

    options = {"episodic_life": True, "repeat_action_probability": 0.1, "max_episode_steps": limit}
    envs = envpool.make(env_id, "gymnasium", num_envs=3, seed=reppo.env_seeds(args.seed, 0, 3), **options)  # unclipped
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
    agent, steps = played

    def loss_and_gradient(steps):
        loss, parts = loss_of(agent, reppo.make_samples(steps, ARGS))
        return parts, torch.autograd.grad(loss, list(agent.parameters()))

    spoiled, reset, expected = copy.deepcopy(steps), ~steps.valid, loss_and_gradient(steps)
    assert reset.sum() > 5
    spoiled.obs[reset], spoiled.action[reset], spoiled.reward[reset], spoiled.q[:-1][reset] = 99, 1, 50.0, -30.0
    torch.testing.assert_close(loss_and_gradient(spoiled), expected, rtol=0, atol=0)
    spoiled.reward[0, 0] = 50.0
    assert loss_and_gradient(spoiled)[0]["losses/value_loss"] != expected[0]["losses/value_loss"]


@pytest.mark.parametrize("truncation", [False, True])
def test_lambda_returns_with_an_end_at_each_position(truncation):
    reward, value = torch.randn(2, 7, 7, generator=torch.Generator().manual_seed(0))
    done = torch.eye(6, 7, dtype=torch.bool)
    data = reppo.Rollout(*[None] * 8)._replace(reward=reward[:-1], done=done, terminated=done & (not truncation))
    returns = reppo.lambda_returns(data, value, ARGS)
    for e in range(7):
        column = (x[:, e].numpy() for x in (reward[:-1], data.terminated, done, value))
        np.testing.assert_allclose(returns[:, e], n_step_mixture(*column, 0.99, 0.95), atol=1e-5)


@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 1e-5), (True, 2e-2)])
def test_first_layer_is_the_nature_convolution(bfloat16, tolerance):
    torch.manual_seed(0)
    obs, plain, layer = (
        torch.randint(256, (3, 4, 84, 84), dtype=torch.uint8),
        nn.Conv2d(4, 32, 8, 4),
        reppo.FirstLayer(),
    )
    layer.load_state_dict({"weight": nn.functional.pixel_unshuffle(plain.weight, 4), "bias": plain.bias})
    with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
        fast = layer(obs)
    assert (fast.dtype == torch.bfloat16) == bfloat16
    torch.testing.assert_close(fast.float(), plain(obs / 255), atol=tolerance, rtol=0)


def make_learner(agent):
    return reppo.Learner(copy.deepcopy(agent), reppo.make_samples(reppo.empty_rollout(ARGS), ARGS), ARGS)


def test_warmed_up_steps_equal_plain_adam_and_a_checkpoint_restores_them(played):
    agent, steps = played
    learner, samples = make_learner(agent), reppo.make_samples(steps, ARGS)
    torch.testing.assert_close(learner.agent.state_dict(), agent.state_dict(), atol=0, rtol=0)
    for field, value in zip(learner.samples, samples, strict=True):
        field.copy_(value)
    learner.indices[:] = torch.arange(96)
    plain = copy.deepcopy(agent).to(memory_format=torch.contiguous_format)
    adam = torch.optim.Adam(plain.parameters(), ARGS.learning_rate, eps=1e-5)
    for _ in range(3):
        learner.step()
        adam.zero_grad()
        loss_of(plain, first(samples, 96))[0].backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        adam.step()
    torch.testing.assert_close(learner.agent.state_dict(), plain.state_dict(), atol=5e-5, rtol=0)

    state = {"agent": learner.agent.state_dict(), "optimizer": learner.adam_state()}
    saved = reppo.decode_checkpoint(reppo.encode_checkpoint(reppo.Checkpoint(state, 7, {"train_seconds": 1.5})))
    resumed = make_learner(agent)
    resumed.load_adam_state(saved.state["optimizer"])
    assert saved[1:] == (7, {"train_seconds": 1.5}) and resumed.adam_state()["critic.bias.exp_avg"].any()
    torch.testing.assert_close({"agent": saved.state["agent"], "optimizer": resumed.adam_state()}, state)


class Table(nn.Module):
    """An agent for a task with one state."""

    def __init__(self, num_actions=4):
        super().__init__()
        self.outputs = nn.Parameter(torch.zeros(2, num_actions))

    def forward(self, obs):
        return self.outputs[:, None].repeat(1, len(obs), 1).unbind()


def noisy_bandit_policy(script, **flags):
    torch.manual_seed(0)
    args = script.Args(env_id="Breakout-v5", num_envs=64, num_steps=4, learning_rate=0.02, anneal_lr=False, **flags)
    agent, steps = Table(), script.empty_rollout(args)._replace(obs=torch.zeros(4, 64))
    learner = script.Learner(agent, script.make_samples(steps, args), args)
    steps.valid[:] = steps.done[:] = steps.terminated[:] = True
    for iteration in range(1, 41):
        for t in range(args.num_steps):
            steps.action[t], steps.log_probs[t], steps.q[t] = script.act(agent, steps.obs[t])
        steps.reward[:] = (steps.action == 2) + 0.3 * torch.randn_like(steps.reward)
        losses = script.update(learner, steps, iteration, args)
    return agent.outputs.detach(), losses["losses/entropy"]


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
    reppo.make_pools(reppo.Agent(4), 1, replace(ARGS, num_envs=4, minibatch_size=4))
    assert len(used) == len(set(used)) == 2 * (4 + 3) + 4

    starts = np.sort([reppo.env_seeds(seed, 0, 1)[0] for seed in range(10_000)])
    assert np.diff(starts).min() > 8 + 128 * reppo.Args().num_iterations


@pytest.mark.parametrize("episodes", [1, 11])
def test_evaluation_plays_exactly_the_games_asked_for_and_ends(episodes):
    idle = reppo.Agent(4)
    idle.actor.bias.data[0] = 100
    scores, capped, _ = reppo.evaluate(idle, replace(ARGS, eval_episodes=episodes, eval_max_steps=20))
    assert len(scores) == capped == episodes


def test_evaluation_serves_after_each_lost_life_as_training_does():
    idle = reppo.Agent(4)
    idle.actor.bias.data[0] = 100
    assert reppo.evaluate(idle, replace(ARGS, eval_episodes=16, eval_max_steps=400)).capped == 0


def test_a_sampled_evaluation_draws_from_the_policy_and_leaves_torchs_generator_alone():
    logits, state = torch.tensor([0.1, 0.6, 0.3]).log().repeat(20_000, 1), torch.get_rng_state()
    greedy, sampled = (
        reppo.eval_action(logits, np.random.default_rng(0), replace(ARGS, eval_policy=x)) for x in ("greedy", "sampled")
    )
    np.testing.assert_allclose(np.bincount(sampled) / 20_000, [0.1, 0.6, 0.3], atol=0.01)
    assert (greedy == 1).all() and torch.equal(state, torch.get_rng_state())


def test_an_envpool_id_outside_atari_is_refused(tmp_path, capsys):
    assert "--env-id" in refusal(capsys, train, "reppo_atari_envpool", tmp_path, "--env-id CartPole-v1")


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


def test_before_any_step_the_stored_samples_are_the_networks_own(played):
    agent, steps = played
    samples = first(reppo.make_samples(steps, ARGS), 96)
    _, parts = loss_of(agent, samples)
    error = (samples.value - samples.returns)[samples.valid]
    torch.testing.assert_close(parts["losses/value_loss"], (error**2).mean() / 2, atol=1e-5, rtol=1e-3)
    assert parts["losses/approx_kl"] < 1e-6 and parts["losses/clipfrac"] == 0
