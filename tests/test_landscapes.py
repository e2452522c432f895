import json

import numpy as np
import pytest
from scipy import stats

import landscapes
from landscapes import DISCOUNT, RETRIES, corridor_objectives, expected_remax_gradient, solve


def slopes(theta):
    return (corridor_objectives(theta + 1e-6) - corridor_objectives(theta - 1e-6)) / 2e-6


def test_corridor_dynamic_programming_against_simulation():
    rng, tile, earned = np.random.default_rng(0), np.ones(20_000, int), 0
    for t in range(100):
        earned = earned + 0.99**t * (tile == 15)
        if t == 40:
            share = np.bincount(tile - 1, minlength=15) / len(tile)
            np.testing.assert_allclose(solve(0.7).visits[t] / DISCOUNT[t], share, atol=0.01)
        move = rng.choice([-1, 0, 1], len(tile), p=[0.3 * 0.3, 0.7, 0.3 * 0.7])
        tile = np.where(tile == 15, 15, np.maximum(tile + move, 1))
    assert corridor_objectives(0.7)[0] == pytest.approx(earned.mean(), abs=4 * stats.sem(earned))
    assert solve(0.7).q[0, 0] @ [0.3, 0.7] == pytest.approx(corridor_objectives(0.7)[0])


@pytest.mark.parametrize("theta", [0.1, 0.5, 0.9])
def test_exact_q_remax_only_rescales_the_gradient(theta):
    for m in RETRIES:
        expected = m * (1 - theta) ** (m - 1) * slopes(theta)[0]
        assert expected_remax_gradient(theta, m, 0) == pytest.approx(expected, rel=1e-5, abs=0)


def test_estimates_average_to_their_exact_gradients():
    (plain,), (remax,) = landscapes.sample_estimates([0.7], landscapes.Args())
    assert (abs(plain.mean(1) - slopes(0.7)) < 4 * stats.sem(plain, 1)).all()
    for critic, noise in (0, 0), (1, 0.1):
        exact = [expected_remax_gradient(0.7, m, noise) for m in RETRIES]
        assert (abs(remax[critic].mean(1) - exact) < 4 * stats.sem(remax[critic], 1)).all()


def test_two_action_advantage_is_reppos():
    from reppo_minatar_jax import remax_advantage

    returns, left, right = np.random.default_rng(0).normal(size=(3, 50))
    q, rivals = np.stack([left, right]), np.stack([left, returns])
    expected = remax_advantage(returns, q.T, np.tile([0.7, 0.3], (50, 1)), np.ones(50, int), 1.2)
    np.testing.assert_allclose(landscapes.two_action_advantage(returns, q, rivals, 0.3, 1.2), expected, atol=1e-5)


def test_maxima_and_their_prominence():
    assert landscapes.maxima(np.array([3, 1, 1.2, 1, 5, 2, 4]), 0.5) == [((4,), np.inf), ((6,), 2), ((0,), 2)]
    assert landscapes.maxima(np.array([[5, 0, 0], [0, 2, 0], [1, 0, 4]]), 0.5) == [((0, 0), np.inf), ((2, 2), 2)]
    assert len(landscapes.maxima(np.ones((3, 3)), 0)) == 1


def test_the_command_reproduces_the_talks_trends(tmp_path):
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
