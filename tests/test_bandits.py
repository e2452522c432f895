import json
from dataclasses import replace

import jax
import numpy as np
import pytest
import tyro
from matplotlib.figure import Figure
from scipy import stats
from tqdm import tqdm

import bandits

SMALL = bandits.Args(num_rounds=60, num_runs=32, num_steps=20, num_arms=4)


@pytest.mark.parametrize("m", [1, 2, 5])
@pytest.mark.parametrize("q", [[0.3, -1, 2, 0.5], [1, 0, 1, 0]])
def test_objective_against_monte_carlo(q, m):
    probs = [0.1, 0.4, 0.2, 0.3]
    best = np.random.default_rng(0).choice(q, size=(100_000, m), p=probs).max(1)
    assert bandits.remax_objective(q, probs, m) == pytest.approx(best.mean(), abs=4 * stats.sem(best))


@pytest.mark.parametrize("m", [0.3, 1.5, 2.7])
def test_objective_at_real_m_equals_equation_4(m):
    rng = np.random.default_rng(0)
    q, probs = -np.sort(rng.normal(size=(5, 7))), rng.dirichlet(np.ones(7), 5)
    expected = q[:, 0] + (np.diff(q) * (1 - probs.cumsum(1)[:, :-1]) ** m).sum(1)
    order = rng.permutation(7)
    np.testing.assert_allclose(bandits.remax_objective(q[:, order], probs[:, order], m), expected, atol=1e-5)


@pytest.mark.parametrize("m", [0.5, 1, 1.5, 2, 3])
def test_gradient_equals_the_derivative_of_the_objective(m):
    q, logits = jax.random.normal(jax.random.PRNGKey(0), (2, 6))
    expected = jax.grad(lambda x: bandits.remax_objective(q, jax.nn.softmax(x), m))(logits)
    np.testing.assert_allclose(bandits.remax_gradient(q, jax.nn.softmax(logits), m), expected, atol=1e-5)


def test_optima_equal_their_closed_forms():
    binary, scaled, fixed = (bandits.STUDIES[name](Figure(), SMALL) for name in ("binary", "scaled", "fixed"))
    assert binary["1"] == {"p": 1, "value": 0.75} and binary["2"] == pytest.approx({"p": 0.75, "value": 0.8125})
    for m in 3, 4, 5:
        assert binary[str(m)]["p"] == pytest.approx(1 / (1 + 3 ** (-1 / (m - 1))), abs=1e-3)
    expected = [(a - 2) / (3 * a - 4) if a > 2 else 0 for a in scaled["alpha"]]
    assert scaled["remax"] == pytest.approx(expected, abs=1e-3) and scaled["softmax"] == pytest.approx(0.269, abs=1e-3)
    assert all(optimum == {"p": 1, "value": 1} for optimum in fixed.values())


@pytest.mark.parametrize(("family", "posterior"), [("beta", stats.beta(3, 2)), ("gaussian", stats.norm(0.5, 0.5))])
def test_posterior_after_three_pulls_that_paid_two(family, posterior):
    family, pulls, total = bandits.FAMILIES[family], np.array([3.0]), np.array([2.0])
    assert family.mean(pulls, total) == pytest.approx(posterior.mean())
    assert stats.kstest(family.sample(np.random.default_rng(0), pulls, total, 5000)[:, 0], posterior.cdf).pvalue > 0.01


def test_algorithm_3_reaches_figure_1s_optimum():
    worlds = np.float32([[0, 0, 0, 1], [1, 1, 1, 0]])[:, :, None]
    logits = bandits.improve_policy(np.zeros((2, 1)), np.broadcast_to(worlds, (300, 2, 4, 1)), 2.0, 0.05)
    assert jax.nn.softmax(logits[:, 0])[1] == pytest.approx(0.75, abs=1e-3)


def test_remax_always_optimises_on_samples_of_the_current_posterior():
    method, family, checked = bandits.ReMax(2.0), bandits.Beta(), []

    def checking(family, rng, pulls, total, args):
        arm = method(family, rng, pulls, total, args)
        checked.append(abs(method.samples.mean((0, 2)).T - family.mean(pulls, total)).max())
        return arm

    bandits.cumulative_regret(family, checking, SMALL, tqdm(disable=True))
    assert len(checked) == 60 and max(checked) < 0.075  # one missed update moves a mean by up to 1/6


def test_all_methods_face_the_same_bandits():
    def first_arm(draws):
        return lambda family, rng, pulls, total, args: 0 * rng.integers(9, size=(draws, len(pulls)))[0]

    regrets = (bandits.cumulative_regret(bandits.Beta(), first_arm(n), SMALL, tqdm(disable=True)) for n in (1, 5))
    np.testing.assert_array_equal(*regrets)


def test_command_repeats_exactly_and_one_study_keeps_the_others(tmp_path):
    bandits.main(replace(SMALL, output_dir=str(tmp_path)))
    first = json.loads((tmp_path / "summary.json").read_text())
    bandits.main(replace(SMALL, output_dir=str(tmp_path), study="posterior", track=True))
    second = json.loads((tmp_path / "summary.json").read_text())
    assert first | {"flags": 0} == second | {"flags": 0} and len(list(tmp_path.glob("*.png"))) == 4
    assert list(tmp_path.glob("wandb/offline-run-*/files/media/images/figures/posterior*"))
    for regret in first["regret"].values():
        assert list(regret) == ["softmax", "ucb", "thompson", "remax_2", "remax_3"]
        assert regret["remax_2"]["mean"] < 1.5 * regret["thompson"]["mean"]


@pytest.mark.parametrize("flags", ["--m 0", "--m", "--num-arms 1", "--num-runs 1e9", "--output-dir /dev/null/x"])
def test_bad_flags_are_named(flags, capsys):
    with pytest.raises(SystemExit) as stopped:
        bandits.main(tyro.cli(bandits.Args, args=flags.split()))
    assert stopped.value.code and flags.split()[0] in f"{stopped.value.code} {capsys.readouterr()}"
