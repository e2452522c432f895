"""Every loss against a plain reference that shares no code with it."""

import importlib
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from helpers import parse, plain_ppo_loss

SETTINGS = [{}, {"clip_vloss": False, "norm_adv": False, "ent_coef": 0.1, "vf_coef": 0.3, "clip_coef": 0.3}]


def minibatch(seed, critics=()):
    """Ratios and values fall on both sides of both clipping limits."""
    rng = np.random.default_rng(seed)
    logits, action = rng.normal(size=(200, 5)), rng.integers(5, size=200)
    log_prob = logits[np.arange(200), action] - np.log(np.exp(logits).sum(1))
    value, returns, change = rng.normal(size=(3, 200, *critics))
    stored = {"action": action, "log_prob": log_prob + 0.3 * rng.normal(size=200), "value": value + 0.3 * change}
    return logits, value, stored | {"returns": returns, "advantage": rng.normal(1, 2, size=200)}


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize(("script", "critics"), [("reppo_minatar_jax", ()), ("rnd_minatar_jax", (2,))])
def test_ppo_loss_in_jax(script, critics, settings):
    module, args = importlib.import_module(script), replace(parse(script), **settings)
    logits, value, stored = minibatch(0, critics)
    loss = jax.jit(lambda *inputs: module.ppo_loss(*inputs, args))
    total, parts = jax.device_get(loss(logits, value, module.Samples(obs=None, **stored)))
    expected_total, expected_parts = plain_ppo_loss(logits, value, *stored.values(), args)
    assert total == pytest.approx(expected_total, abs=1e-5) and parts == pytest.approx(expected_parts, abs=1e-5)
    assert 0.2 < parts["losses/clipfrac"] < 0.8


@pytest.mark.parametrize("settings", SETTINGS)
def test_ppo_loss_in_torch_over_the_valid_samples(settings):
    import reppo_atari_envpool as module

    args = replace(parse("reppo_atari_envpool"), **settings)
    logits, value, stored = minibatch(1)
    valid = np.arange(200) % 7 > 0
    q = np.where(np.arange(5) == stored["action"][:, None], value[:, None], 99)
    tensors = {name: torch.tensor(x).float() if x.dtype == float else torch.tensor(x) for name, x in stored.items()}
    samples = module.Samples(obs=None, valid=torch.tensor(valid), **tensors)
    total, parts = module.ppo_loss(torch.tensor(logits).float(), torch.tensor(q).float(), samples, args)
    expected_total, expected_parts = plain_ppo_loss(*(x[valid] for x in (logits, value, *stored.values())), args)
    assert total.item() == pytest.approx(expected_total, abs=1e-5)
    assert {name: x.item() for name, x in parts.items()} == pytest.approx(expected_parts, abs=1e-5)


def test_explained_variance():
    import reppo_atari_envpool
    import reppo_minatar_jax

    returns, value = np.float32([1, 2, 3, 6, 50]), np.float32([2, 2, 4, 6, -50])
    expected = 1 - 0.25 / 3.5  # without the last sample
    assert reppo_minatar_jax.explained_variance(value[:4], returns[:4]) == pytest.approx(expected)
    samples = reppo_atari_envpool.Samples(*[None] * 7)
    samples = samples._replace(returns=torch.tensor(returns), value=torch.tensor(value), valid=torch.arange(5) < 4)
    assert reppo_atari_envpool.explained_variance(samples) == pytest.approx(expected)


def test_pqn_loss(monkeypatch):
    import pqn_minatar_jax as pqn

    monkeypatch.setattr(pqn, "forward", lambda params, obs, args: obs)
    samples = pqn.Samples(obs=np.float32([[1, 2], [3, 5]]), action=np.array([1, 0]), returns=np.float32([0, 7]))
    loss, parts = pqn.loss_fn(None, samples, pqn.Args())
    assert loss == (4 + 16) / 2 / 2 and parts["losses/q_values"] == 2.5


@pytest.fixture
def sac(monkeypatch):
    """The visitation script with tables for networks, a policy that always takes action 1, and a fixed minibatch."""
    import visitation_minigrid_jax as script

    rng = np.random.default_rng(0)
    obs, next_obs, visited = rng.integers(4, size=(3, 50, 3))
    steps = script.Transition(obs, rng.integers(7, size=50), next_obs, rng.random(50) < 0.3, None, None)
    batch = script.Minibatch(steps=steps, visited=visited, weight=rng.exponential(size=50))
    actor, critic, target = rng.normal(size=(3, 4, 7))
    model = 9 * rng.normal(size=(3, 14))  # so uneven that some bonuses reach the cap
    monkeypatch.setattr(script, "sample_minibatch", lambda *_: batch)
    monkeypatch.setattr(script, "q_value", lambda table, obs, action, _: table[obs[:, 1], action])
    monkeypatch.setattr(script, "sample_action", lambda table, obs, *_: (0 * obs[:, 1] + 1, table[obs[:, 1], 1]))
    params = {"actor": actor, "critic": critic, "visitation": model}
    return script, batch, script.State(params, None, target, None, None, None)


@pytest.mark.parametrize("algo", ["marginal", "sac"])
def test_visitation_critic_loss(sac, algo):
    script, batch, state = sac
    args, model = script.Args(algo=algo, reward_coef=2, bonus_coef=0.1, ent_coef=0.3), state.params["visitation"]
    probs, errors, bonuses = np.exp(model) / np.exp(model).sum(1, keepdims=True), [], []
    for obs, action, next_obs, terminated, (_, x, y) in zip(*batch.steps[:4], batch.visited, strict=True):
        bonuses.append(min(-np.log(probs[1, x] * probs[2, y] * 14**2), np.log(1000 * 14**2)) * (algo != "sac"))
        future = state.target_critic[next_obs[1], 1] - 0.3 * state.params["actor"][next_obs[1], 1]
        target = 0.1 * bonuses[-1] + (2 if terminated else 0.98 * future)
        errors.append((state.params["critic"][obs[1], action] - target) ** 2)
    loss, parts = script.critic_loss(state.params["critic"], state, jax.random.PRNGKey(0), args)
    assert loss == pytest.approx(np.mean(errors), rel=1e-4)
    assert parts["charts/bonus"] == pytest.approx(np.mean(bonuses), rel=1e-4)
    assert algo == "sac" or 0 < bonuses.count(np.log(1000 * 14**2)) < 50


def test_visitation_actor_gradient(sac):
    script, batch, state = sac
    place, actor = batch.steps.obs[:, 1], jax.numpy.asarray(state.params["actor"])
    soft_value = state.params["critic"][place, 1] - 0.3 * state.params["actor"][place, 1]
    expected = np.zeros((4, 7))
    np.add.at(expected[:, 1], place, -batch.weight * (soft_value - soft_value.mean()) / 50)
    gradient, _ = jax.grad(script.actor_loss, has_aux=True)(
        actor, state, jax.random.PRNGKey(0), script.Args(ent_coef=0.3)
    )
    np.testing.assert_allclose(gradient, expected, atol=1e-5)
