import errno
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import stats
from tqdm import tqdm

import bandits

SMALL = bandits.Args(num_rounds=60, num_runs=32, num_steps=20, num_arms=4)


def run(flags, folder):
    bandits.main(bandits.parse_args(["--output-dir", str(folder), *flags.split()]))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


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
    q, logits = np.random.default_rng(0).normal(size=(2, 6))
    expected = jax.jit(jax.grad(lambda x: bandits.remax_objective(q, jax.nn.softmax(x), m)))(logits)
    gradient = jax.jit(bandits.remax_gradient, static_argnums=2)(q, jax.nn.softmax(logits), m)
    np.testing.assert_allclose(gradient, expected, atol=1e-5)


@pytest.mark.parametrize("m", [0.5, 1, 1.5, 2, 3])
def test_fast_gradient_equals_the_plain_one(m):
    rng = np.random.default_rng(0)
    q = rng.normal(size=(4, 3, 6))
    q[0] = q[0].round()  # ties
    probs = rng.dirichlet(np.ones(6), 3)[None]  # one policy for each run, shared by its samples
    fast = jax.jit(bandits.fast_remax_gradient, static_argnums=2)(q.T, probs.T, m)
    plain = jax.jit(bandits.remax_gradient, static_argnums=2)(q, probs, m)
    np.testing.assert_allclose(fast.T, plain, atol=1e-5)


def test_fast_gradient_is_finite_when_a_probability_underflows():
    gradient = bandits.fast_remax_gradient(jax.numpy.arange(3.0), jax.numpy.array([0, 1e-37, 1]), bandits.MIN_M)
    assert np.isfinite(gradient).all()


def test_optima_equal_their_closed_forms():
    binary, scaled, fixed = (bandits.STUDIES[name](SMALL).numbers for name in ("binary", "scaled", "fixed"))
    assert binary["1"] == {"p": 1, "value": 0.75} and binary["2"] == pytest.approx({"p": 0.75, "value": 0.8125})
    for m in 3, 4, 5:
        assert binary[str(m)]["p"] == pytest.approx(1 / (1 + 3 ** (-1 / (m - 1))), abs=1e-3)
    expected = [(a - 2) / (3 * a - 4) if a > 2 else 0 for a in scaled["alpha"]]
    assert scaled["remax"] == pytest.approx(expected, abs=1e-3) and scaled["softmax"] == pytest.approx(0.269, abs=1e-3)
    assert all(optimum == {"p": 1, "value": 1} for optimum in fixed.values())


@pytest.mark.parametrize(("family", "posterior"), [("beta", stats.beta(3, 2)), ("gaussian", stats.norm(0.5, 0.5))])
def test_posterior_after_three_pulls_that_paid_two(family, posterior):
    family = bandits.FAMILIES[family]
    history = bandits.History(pulls=np.array([3.0]), total=np.array([2.0]))
    assert family.posterior_mean(history) == pytest.approx(posterior.mean())
    samples = family.sample_posterior(np.random.default_rng(0), history, (5000,))
    assert stats.kstest(samples, posterior.cdf).pvalue > 0.01


def test_algorithm_3_reaches_figure_1s_optimum():
    worlds = np.float32([[0, 0, 0, 1], [1, 1, 1, 0]])[:, :, None]
    logits = bandits.improve_policy(np.zeros((2, 1)), np.broadcast_to(worlds, (300, 2, 4, 1)), 2.0, 0.05)
    assert jax.nn.softmax(logits[:, 0])[1] == pytest.approx(0.75, abs=1e-3)


def test_remax_always_optimises_on_samples_of_the_current_posterior():
    method = bandits.ReMax(2.0, SMALL)
    family = bandits.Beta()
    checked = []

    def checking(family, rng, history, args):
        arm = method(family, rng, history, args)
        checked.append(abs(method.samples.mean((0, 2)).T - family.posterior_mean(history)).max())
        return arm

    bandits.cumulative_regret(family, checking, SMALL, tqdm(disable=True))
    assert len(checked) == 60 and max(checked) < 0.075  # one missed update moves a mean by up to 1/6


def test_all_methods_face_the_same_bandits():
    def first_arm(draws):
        return lambda family, rng, history, args: 0 * rng.integers(9, size=(draws, args.num_runs))[0]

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


@pytest.mark.parametrize(
    "flags",
    [
        "--m 0",
        "--m",
        "--m nan",
        "--m 1e9",
        "--m 2 101",
        "--m 21 --num-arms 2",
        "--m 1e-9",
        "--num-arms 1",
        "--num-runs 1",
        "--num-runs 1e9",
        "--num-rounds 1e6",
        "--num-steps 1e6",
        "--num-samples 2.5",
        "--output-dir /dev/null/x",
    ],
)
def test_bad_flags_are_named(flags, tmp_path, capsys):
    with pytest.raises(SystemExit) as stopped:
        run(flags, tmp_path)
    assert stopped.value.code and flags.split()[0] in f"{stopped.value.code} {capsys.readouterr()}"
    assert not contents(tmp_path)


@pytest.mark.parametrize("num_arms", [2, 100])
def test_the_policy_still_learns_at_both_limits_on_m(num_arms):
    values = np.linspace(0, 1, num_arms, dtype=np.float32)
    samples = values[None, :, None, None]  # one step on one sample, in one run
    for m in bandits.MIN_M, bandits.MAX_M_PER_ARM * num_arms:
        args = bandits.Args(m=(m,), num_arms=num_arms)
        logits = bandits.improve_policy(np.zeros((num_arms, 1)), samples, m, args.learning_rate)
        assert logits[-1, 0] > 0.9 * args.learning_rate  # Adam's full step, which its epsilon would shrink


def test_no_regret_is_reported_from_a_policy_that_is_not_finite(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(bandits, "improve_policy", lambda logits, *_: logits.at[0, -1].set(np.nan))
    with pytest.raises(SystemExit, match="--m 2 is not finite"):
        bandits.main(replace(SMALL, study="posterior", m=(2.0,), output_dir=str(tmp_path)))
    assert not contents(tmp_path) and not capsys.readouterr().out


def test_flags_work_as_a_sweep_spells_them():
    args = bandits.parse_args(["--num_arms=20", "--num_rounds=1e2", "--m=1.5", "--track=True"])
    assert args == bandits.Args(num_arms=20, num_rounds=100, m=(1.5,), track=True)
    assert bandits.parse_args(["--track"]).track
    assert not bandits.parse_args(["--track=False"]).track
    with pytest.raises(SystemExit, match="--track must be"):
        bandits.parse_args(["--track=maybe"])


@pytest.mark.parametrize("damaged", [b"", b'{"binary": {"1"', b"[]", b"\xff\x00\x80", b'{"binary": NaN}'])
def test_a_damaged_summary_is_named_before_any_work(damaged, tmp_path, monkeypatch):
    monkeypatch.setitem(bandits.STUDIES, "binary", lambda args: pytest.fail("the study ran"))
    (tmp_path / "summary.json").write_bytes(damaged)
    with pytest.raises(SystemExit, match="summary.json cannot be read.*Delete it"):
        run("", tmp_path)
    assert contents(tmp_path) == {"summary.json": damaged}


def test_a_full_disk_replaces_neither_the_figure_nor_the_summary(tmp_path, monkeypatch):
    earlier = {"fixed.png": b"an earlier figure", "summary.json": b'{"fixed": 1}'}
    for name, data in earlier.items():
        (tmp_path / name).write_bytes(data)
    written = []

    def room_for_one_file(descriptor):
        written.append(descriptor)
        if len(written) > 1:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", room_for_one_file)
    with pytest.raises(SystemExit, match="summary.json cannot be written.*No space left"):
        run("--study fixed", tmp_path)
    assert contents(tmp_path) == earlier


def test_both_studies_need_neither_fcntl_nor_wandb(tmp_path):
    code = """
import sys
sys.modules.update(fcntl=None, wandb=None)
import bandits, landscapes
bandits.main(bandits.Args(study="fixed", output_dir=sys.argv[1]))
bandits.main(bandits.Args(study="fixed", output_dir=sys.argv[1], track=True))
"""
    root = Path(bandits.__file__).parent
    done = subprocess.run([sys.executable, "-c", code, tmp_path], cwd=root, capture_output=True, text=True)
    assert set(contents(tmp_path)) == {"fixed.png", "summary.json"}
    assert done.returncode == 1 and "--track needs wandb" in done.stderr and "Traceback" not in done.stderr
