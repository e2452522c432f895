"""The report's statistics against rliable's, and against SciPy's."""

import numpy as np
import pytest
from reporting import estimates
from reporting.runs import Curve
from scipy import stats

library = pytest.importorskip("rliable.library")
metrics = pytest.importorskip("rliable.metrics")

SCORES = np.random.default_rng(1).gamma(4, size=(9, 5)) * [1, 2, 3, 4, 5]  # unequal tasks, so that strata matter
RESAMPLES = 2000


def assert_close_intervals(ours, theirs):
    """Two bootstraps differ by chance, by a few percent of the interval's width."""
    assert ours == pytest.approx(theirs, abs=0.07 * (theirs[1] - theirs[0]))


def test_aggregates_equal_rliables():
    def statistics(scores):
        return np.array(
            [metrics.aggregate_median(scores), metrics.aggregate_iqm(scores), metrics.aggregate_mean(scores)]
        )

    np.random.seed(0)
    points, intervals = library.get_interval_estimates({"x": SCORES}, statistics, reps=RESAMPLES)
    ours = estimates.aggregate(SCORES, 10 * RESAMPLES)
    for i, name in enumerate(["median", "IQM", "mean"]):
        assert ours[name].value == pytest.approx(points["x"][i])
        assert_close_intervals(ours[name][1:], intervals["x"][:, i])


def test_the_probability_of_improvement_equals_rliables():
    x = SCORES[:, :2].round()  # with ties
    y = SCORES[:6, 1::-1].round()
    np.random.seed(0)
    points, intervals = library.get_interval_estimates({"x": (x, y)}, metrics.probability_of_improvement, reps=1000)
    ours = estimates.improvement(list(x.T), list(y.T), 10 * RESAMPLES)
    assert ours.value == pytest.approx(points["x"])
    assert_close_intervals(ours[1:], intervals["x"][:, 0])


def test_profiles_equal_rliables():
    thresholds = np.array([0, 3, 8, 15, 100])
    np.random.seed(0)
    points, intervals = library.create_performance_profile({"x": SCORES}, thresholds, reps=RESAMPLES)
    ours = estimates.profile(list(SCORES.T), thresholds, 10 * RESAMPLES)
    assert ours.value == pytest.approx(points["x"])
    assert np.array([ours.low, ours.high]) == pytest.approx(intervals["x"], abs=1.01 / SCORES.size)  # one run


def test_the_mean_of_one_task_has_the_t_tests_interval():
    returns = SCORES[:3, 0]
    interval = stats.ttest_1samp(returns, popmean=0).confidence_interval()
    assert estimates.mean_with_interval(returns) == pytest.approx((returns.mean(), *interval))
    assert estimates.aggregate(returns[:, None], RESAMPLES)["mean"] == estimates.mean_with_interval(returns)


def test_one_seed_gives_no_interval():
    one = SCORES[:1]
    results = [
        *estimates.aggregate(one, RESAMPLES).values(),
        estimates.mean_with_interval(one[:, 0]),
        estimates.improvement(list(one.T), list(SCORES.T), RESAMPLES),
        estimates.profile(list(one.T), np.array([3.0]), RESAMPLES),
    ]
    assert all(np.isfinite(result.value) and np.isnan([result.low, result.high]).all() for result in results)


def test_a_curve_is_the_mean_and_standard_error_over_the_steps_that_every_seed_covers():
    seeds = [{0: 0, 20: 4}, {0: 1, 10: 6, 20: 5}, {10: 1, 30: 9}]  # alone at step 30, the last would lift the mean
    band = estimates.mean_curve([Curve.from_points(points) for points in seeds])
    at_each_step = [[2, 6, 1], [4, 5, 5]]
    assert list(band.x) == [10, 20]
    assert band.value == pytest.approx([np.mean(values) for values in at_each_step])
    assert band.high - band.value == pytest.approx([*map(stats.sem, at_each_step)])

    alone = estimates.mean_curve([Curve.from_points(seeds[0])])
    assert list(alone.value) == [0, 4] and np.isnan(alone.low).all()
    assert len(estimates.mean_curve([Curve.from_points({0: 0, 1: 1}), Curve.from_points({2: 0, 3: 1})]).x) == 0
