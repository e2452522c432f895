"""The inline kernels of every RePPO script, against oracles that share no code with them."""

import importlib
import itertools

import jax
import numpy as np
import pytest
import torch
from helpers import ROOT

SCRIPTS = sorted(path.stem for path in ROOT.glob("reppo_*.py"))
REAL_M = [0.5, 0.8, 0.9, 1.0, 1.2, 2.5, 7.0]


class Kernel:
    """NumPy in, float32 inside, NumPy out."""

    def __init__(self, script):
        self.module, self.is_jax = importlib.import_module(script), script.endswith("_jax")

    def call(self, name, *arrays, m):
        arrays = [x.astype(np.float32) if x.dtype == np.float64 else x for x in map(np.array, arrays)]
        fn = getattr(self.module, name)
        return np.asarray(jax.jit(fn)(*arrays, m) if self.is_jax else fn(*map(torch.from_numpy, arrays), m))

    def ei(self, returns, q, probs, m):
        return self.call("expected_improvement", returns, q, probs, m=m)

    def advantage(self, returns, q, probs, action, m):
        return self.call("remax_advantage", returns, q, probs, action, m=m)


@pytest.fixture(params=SCRIPTS)
def kernel(request):
    return Kernel(request.param)


def problem(actions, seed=0, ties=False, rows=16):
    rng = np.random.default_rng(seed)
    q = rng.integers(3, size=(rows, actions)).astype(float) if ties else rng.normal(size=(rows, actions))
    return 1 + rng.normal(size=(rows, 3)), q, rng.dirichlet(np.ones(actions), rows)


def equation_10(returns, q, probs, m):
    """The paper's sorted, telescoping form, in float64."""
    result = np.zeros(returns.shape)
    for b, n in np.ndindex(returns.shape):
        order = np.argsort(-q[b])
        gain = np.maximum(returns[b, n] - q[b, order], 0)
        missed = np.array([max(probs[b, order[j:]].sum(), 1e-8) for j in range(1, len(order))])
        result[b, n] = gain[0] + (np.diff(gain) * missed ** (m - 1)).sum()
    return result


@pytest.mark.parametrize("m", [2, 3, 6])
def test_monte_carlo(kernel, m):
    returns, q, probs = problem(6)
    rng, closed = np.random.default_rng(1), kernel.ei(returns, q, probs, m)
    for b in range(len(q)):
        best = rng.choice(q[b], size=(20_000, m - 1), p=probs[b]).max(1)
        gains = np.maximum(returns[b] - best[:, None], 0)
        assert (abs(closed[b] - gains.mean(0)) < 4.5 * gains.std(0) / np.sqrt(len(gains)) + 1e-3).all()


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("m", [2, 3, 4])
def test_enumeration(kernel, m, ties):
    returns, q, probs = problem(6, ties=ties)
    exact = sum(
        probs[:, draws].prod(1)[:, None] * np.maximum(returns - q[:, draws].max(1)[:, None], 0)
        for draws in map(list, itertools.product(range(6), repeat=m - 1))
    )
    np.testing.assert_allclose(kernel.ei(returns, q, probs, m), exact, atol=1e-5)


@pytest.mark.parametrize("m", REAL_M)
def test_gradient_identity_of_proposition_2(kernel, m):
    _, q, probs = problem(6)
    logits = torch.tensor(np.log(probs), requires_grad=True)
    best_first, order = torch.tensor(q).sort(descending=True)
    missed = 1 - logits.softmax(-1).gather(1, order).cumsum(-1)[:, :-1]
    (best_first.diff() * missed**m).sum().backward()  # Eq. 4, less its constant
    ei = kernel.ei(q, q, probs, m)
    np.testing.assert_allclose(m * probs * (ei - (probs * ei).sum(1, keepdims=True)), logits.grad, atol=2e-5)


@pytest.mark.parametrize("actions", [2, 3, 18, 43])
@pytest.mark.parametrize("ties", [False, True])
def test_any_size_order_and_offset(kernel, actions, ties):
    for seed, m in enumerate(REAL_M):
        returns, q, probs = problem(actions, seed, ties)
        expected, order = equation_10(returns, q, probs, m), np.random.default_rng(seed).permutation(actions)
        for inputs in (returns, q, probs), (returns, q[:, order], probs[:, order]), (returns + 3, q + 3, probs):
            np.testing.assert_allclose(kernel.ei(*inputs, m), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("gap", [5, 12, 17, 30, 200])
def test_near_deterministic_policy_in_float32(kernel, gap):
    returns, q, probs = problem(6)
    probs[np.arange(16), np.arange(16) % 6] *= np.exp(gap)
    probs /= probs.sum(1, keepdims=True)
    for m in 0.5, 0.8, 0.9:
        expected = equation_10(returns, q, probs, m)
        np.testing.assert_allclose(kernel.ei(returns, q, probs, m), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("m", REAL_M)
def test_advantage_replaces_only_the_rival(kernel, m):
    returns, q, probs = problem(6)
    returns, action, rivals = returns[:, 0], np.arange(16) % 6, q.copy()
    rivals[np.arange(16), action] = returns
    baseline = (probs * equation_10(q, rivals, probs, m)).sum(1)
    expected = equation_10(returns[:, None], rivals, probs, m)[:, 0] - baseline
    np.testing.assert_allclose(kernel.advantage(returns, q, probs, action, m), expected, atol=2e-5)
    if m == 1:
        correction = probs[np.arange(16), action] * np.maximum(rivals.min(1) - q[np.arange(16), action], 0)
        np.testing.assert_allclose(expected, returns - (probs * q).sum(1) - correction, atol=1e-9)


def test_torch_and_jax_agree():
    returns, q, probs = problem(18)
    for m in REAL_M:
        inputs = returns[:, 0], q, probs, np.arange(16), m
        both = (Kernel(script).advantage(*inputs) for script in ("reppo_atari_envpool", "reppo_minatar_jax"))
        np.testing.assert_allclose(*both, atol=1e-5)


def test_ablations():
    advantage = Kernel("reppo_minatar_jax").module.remax_advantage
    returns, q, probs = problem(6)
    inputs = returns[:, 0], q, probs, np.arange(16) % 6, 1.2
    bare = equation_10(returns[:, :1], q, probs, 1.2)[:, 0]
    np.testing.assert_allclose(advantage(*inputs, use_baseline=False, replace_q=False), bare, atol=1e-5)
    baseline = (probs * equation_10(q, q, probs, 1.2)).sum(1)
    np.testing.assert_allclose(advantage(*inputs, replace_q=False), bare - baseline, atol=1e-5)
