import json

import numpy as np
import pytest
import tyro
from scipy import stats

import landscapes
from landscapes import DISCOUNTS, M_VALUES, corridor_objectives, corridor_slope, expected_remax_gradient, solve_corridor


def test_corridor_dynamic_programming_against_simulation():
    rng, tile, earned = np.random.default_rng(0), np.ones(20_000, int), 0
    for t in range(100):
        earned = earned + 0.99**t * (tile == 15)
        if t == 40:
            share = np.bincount(tile - 1, minlength=15) / len(tile)
            np.testing.assert_allclose(solve_corridor(0.7).visits[t] / DISCOUNTS[t], share, atol=0.01)
        move = rng.choice([-1, 0, 1], len(tile), p=[0.3 * 0.3, 0.7, 0.3 * 0.7])
        tile = np.where(tile == 15, 15, np.maximum(tile + move, 1))
    assert corridor_objectives(0.7)["none"] == pytest.approx(earned.mean(), abs=4 * stats.sem(earned))
    assert solve_corridor(0.7).q[0, 0] @ [0.3, 0.7] == pytest.approx(corridor_objectives(0.7)["none"])


@pytest.mark.parametrize("theta", [0.1, 0.5, 0.9])
def test_exact_q_remax_only_rescales_the_gradient(theta):
    for m in M_VALUES:
        expected = m * (1 - theta) ** (m - 1) * corridor_slope(theta, "none")
        assert expected_remax_gradient(theta, m, 0) == pytest.approx(expected, rel=1e-5, abs=0)


@pytest.mark.usefixtures("optimised")
def test_estimates_average_to_their_exact_gradients():
    estimates = landscapes.sample_estimates([0.7], landscapes.Args())
    for bonus in landscapes.BONUSES:
        (plain,) = estimates[bonus]
        assert abs(plain.mean() - corridor_slope(0.7, bonus)) < 4 * stats.sem(plain)
    for critic, noise in ("exact", 0), ("uncertain", 0.1):
        (remax,) = estimates[critic]
        exact = [expected_remax_gradient(0.7, m, noise) for m in M_VALUES]
        assert (abs(remax.mean(1) - exact) < 4 * stats.sem(remax, 1)).all()


def test_two_action_advantage_is_reppos():
    from reppo_minatar_jax import remax_advantage

    returns, left, right = np.random.default_rng(0).normal(size=(3, 50))
    q, rivals = np.stack([left, right]), np.stack([left, returns])
    expected = remax_advantage(returns, q.T, np.tile([0.7, 0.3], (50, 1)), np.ones(50, int), 1.2)
    np.testing.assert_allclose(landscapes.two_action_advantage(returns, q, rivals, 0.3, 1.2), expected, atol=1e-5)


def test_maxima_and_their_prominence():
    assert landscapes.find_peaks(np.array([3, 1, 1.2, 1, 5, 2, 4]), 0.5) == [((4,), np.inf), ((6,), 2), ((0,), 2)]
    assert landscapes.find_peaks(np.array([[5, 0, 0], [0, 2, 0], [1, 0, 4]]), 0.5) == [((0, 0), np.inf), ((2, 2), 2)]
    assert len(landscapes.find_peaks(np.ones((3, 3)), 0)) == 1


def test_efficiency_is_the_least_chance_of_the_right_sign_and_zero_fails():
    estimates = np.array([[1, 2, 3, -1], [-1, -2, 0, 0]])
    assert landscapes.efficiency(estimates, slope=np.array([1, -1])) == 0.5
    assert landscapes.efficiency(estimates, slope=np.array([-1, -1])) == 0.25


def test_attraction_looks_only_as_far_as_the_bonuss_maximum():
    chances = np.array([0.1, 0.5, 0.9, 0.8, 0.4, 0.2])
    peak_at = np.eye(6)
    assert landscapes.attraction(chances, objective=peak_at[2], bonus=peak_at[1]) == 0.5
    assert landscapes.attraction(chances, objective=peak_at[3], bonus=peak_at[2]) == 0.4


@pytest.mark.usefixtures("optimised")
def test_the_command_reproduces_the_talks_trends(tmp_path, monkeypatch):
    monkeypatch.setattr(landscapes, "GAINS", landscapes.GAINS[1::3])  # still with both maxima and the saddle
    landscapes.main(landscapes.Args(num_estimates=200, output_dir=str(tmp_path)))
    hill, corridor = json.loads((tmp_path / "summary.json").read_text()).values()
    assert [len(hill["smoothing"][sigma]["maxima"]) for sigma in ("0.01", "5")] == [2, 1]
    assert np.allclose(hill["continuation"]["fixed"], 0, atol=0.3)
    assert np.allclose(hill["continuation"]["annealed"], -0.9, atol=0.3)
    small, large = hill["bonuses"]["action_0.01"], hill["bonuses"]["action_0.5"]
    assert large["pseudoconcave"] and not small["pseudoconcave"] and large["epsilon"] > small["epsilon"] + 3
    efficiency = {name: found["efficiency"] for name, found in corridor["bonuses"].items()}
    assert efficiency["none"] == 0 < efficiency["action"] < efficiency["state"]
    assert corridor["remax"]["uncertain"]["3"]["maxima"][0]["theta"] == pytest.approx(0.9, abs=0.02)
    assert len(list(tmp_path.glob("*.png"))) == 4


@pytest.mark.parametrize("flags", ["--num-rollouts 0", "--num-estimates 1e9", "--seed -1", "--output-dir /dev/null/x"])
def test_bad_flags_are_named(flags, capsys):
    with pytest.raises(SystemExit) as stopped:
        landscapes.main(tyro.cli(landscapes.Args, args=flags.split()))
    assert stopped.value.code and flags.split()[0] in f"{stopped.value.code} {capsys.readouterr()}"


def test_flags_work_as_a_sweep_spells_them():
    assert tyro.cli(landscapes.Args, args=["--num_rollouts=1e3"]) == landscapes.Args(num_rollouts=1000)


def test_a_damaged_summary_is_named_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setitem(landscapes.STUDIES, "hill", lambda args: pytest.fail("the study ran"))
    (tmp_path / "summary.json").write_text('{"hill": {"flags"')
    with pytest.raises(SystemExit, match="summary.json cannot be read.*Delete it"):
        landscapes.main(landscapes.Args(output_dir=str(tmp_path)))
