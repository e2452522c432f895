"""What the figures show, and that their text fits."""

from itertools import pairwise

import matplotlib.style
import pytest
from matplotlib.colors import to_hex
from report_helpers import GYM, PPO, contents, make_report, write_evaluation, write_games, write_run, write_seeds
from reporting.figures import STYLE
from reporting.folders import read_folders
from reporting.page import build_page
from reporting.plots import Plot
from reporting.suites import assign_styles, group_suites


@pytest.fixture(autouse=True)
def style():
    with matplotlib.style.context(STYLE):
        yield


def plots(root):
    suites = group_suites(read_folders(root, []), {}, [])
    assign_styles(suites)
    return {block.name: block.draw for block in build_page(suites, None, 100, []) if isinstance(block, Plot)}


def legend(figure):
    (box,) = figure.legends
    return {text.get_text(): to_hex(key.get_color()) for text, key in zip(box.texts, box.legend_handles, strict=True)}


def rows(figure):
    axes = figure.axes[0]
    ticks = axes.collections[1]
    names = [label.get_text() for label in axes.get_yticklabels()]
    return dict(zip(names, map(to_hex, ticks.get_facecolors()), strict=True))


def test_a_method_has_one_colour_and_its_failures_in_every_figure(tmp_path):
    write_seeds(tmp_path, [1, 2], **GYM, m=1.1)
    for parent in write_seeds(tmp_path, [3, 4], **GYM, m=1.6) + write_seeds(tmp_path, [5, 7, None], **GYM, **PPO)[:2]:
        write_evaluation(tmp_path, parent, 1, eval_policy="sampled")
    draw = plots(tmp_path)
    colours = legend(draw["CartPole-v1_training_return"](5.5))
    assert list(colours) == ["RePPO m=1.1", "RePPO m=1.6", "PPO-V (1 of 3 diverged)"]
    assert len(set(colours.values())) == 3
    assert rows(draw["CartPole-v1_returns"](5.5)) == rows(draw["CartPole-v1_aggregates"](5.5)) == colours
    assert legend(draw["CartPole-v1_profiles"](5.5)) == colours
    assert list(rows(draw["CartPole-v1_sampled_returns"](5.5)).items()) == list(colours.items())[1:]

    effect = draw["CartPole-v1_effect_of_m"](5.5)
    baseline, sweep = effect.axes[2].lines
    assert (list(baseline.get_ydata()), to_hex(baseline.get_color())) == ([6, 6], colours["PPO-V (1 of 3 diverged)"])
    assert sweep.get_xydata().tolist() == [[1.1, 1.5], [1.6, 3.5]]


def test_a_view_does_not_change_with_the_number_of_methods(tmp_path):
    for m in 0.9, 1.2, 3:
        write_run(tmp_path, m=m)
    write_run(tmp_path, replace_q=False)
    for others in 1, 12:
        for i in range(others):
            write_run(tmp_path, **PPO, gamma=i / 100)
        draw = plots(tmp_path)
        main = list(legend(draw["MinAtar_training_return"](5.5)))
        assert main[0] == "RePPO m=1.2" and len(main) == 1 + others
        assert list(legend(draw["MinAtar_m_sweep_1_training_return"](5.5))) == [f"RePPO m={m}" for m in (0.9, 1.2, 3)]
        assert list(legend(draw["MinAtar_ablations_training_return"](5.5))) == [main[0], f"{main[0]} replace_q=False"]


def test_a_lone_final_evaluation_does_not_flatten_the_curve(tmp_path):
    write_run(tmp_path, seed=1, rows=[{"global_step": step, "eval/return": step} for step in (1, 2, 3)])
    write_run(tmp_path, seed=2, rows=[{"global_step": 3, "eval/return": 99}])
    figure = plots(tmp_path)["MinAtar_evaluation_return"](5.5)
    assert list(figure.axes[0].lines[0].get_ydata()) == [1, 2, 3]
    assert "standard error" in figure.get_suptitle()


@pytest.mark.parametrize("width", [3.25, 5.5])
@pytest.mark.filterwarnings("error")
def test_long_and_odd_names_fit_inside_every_figure(tmp_path, width):
    lone = {"result": {"runs_together": 1}}
    for m in 1.2, 1.4:
        write_games(tmp_path, [[0.1, 0.2, 0.3], [0.3, 0.4, 0.5]], m=m, exp_name="_$\\frac$ " + "W" * 40, **lone)
    write_games(tmp_path, [[0.2, 0.3, 0.1]], **PPO, learning_rate=1e-3, num_envs=8, gamma=0.5, vf_coef=2, **lone)
    draw = plots(tmp_path)
    assert len(draw) == 7
    for name in draw:
        figure = draw[name](width)
        figure.get_layout_engine().execute(figure)
        drawn = figure.get_tightbbox()
        assert min(drawn.x0, drawn.y0) >= 0 and drawn.x1 <= width and drawn.y1 <= figure.get_figheight(), name
        for box in figure.legends:
            assert box.get_window_extent().y1 <= min(axes.get_tightbbox().y0 for axes in figure.axes), name
            assert any(text.get_text().startswith("_$\\frac$") for text in box.texts), name


def test_large_ticks_do_not_touch_in_narrow_panels(tmp_path):
    for game, scores in {"Alien": [4000, 5000], "Hero": [15e3, 19e3], "Qbert": [9000, 9900], "Zaxxon": [1, 9]}.items():
        write_seeds(tmp_path, scores, like="ppo_q_atari_envpool", env_id=f"{game}-v5")
    figure = plots(tmp_path)["Atari_returns"](5)
    figure.draw_without_rendering()
    for axes in figure.axes:
        boxes = [label.get_window_extent() for label in axes.get_xticklabels()]
        assert len(boxes) >= 2 and all(left.x1 < right.x0 for left, right in pairwise(boxes))


def test_a_second_report_leaves_only_its_own_figures(tmp_path):
    output = tmp_path / "output"
    write_run(tmp_path / "first")
    write_run(tmp_path / "second", None, **GYM)
    make_report(tmp_path / "first", "--output-dir", output, "--figures", "*_returns")
    assert (output / "MinAtar_returns.pdf").read_bytes().startswith(b"%PDF")
    (output / "mine.png").write_bytes(b"")
    make_report(tmp_path / "second", "--output-dir", output, "--figures", "*")
    figures = {name for name in contents(output) if name.endswith((".png", ".pdf"))}
    assert figures == {"mine.png", "CartPole-v1_returns.png", "CartPole-v1_returns.pdf"}


def test_tasks_with_like_names_get_files_of_their_own(tmp_path):
    for env_id in "a:B-v0", "a/b-v0", "../" + "c" * 300:
        write_run(tmp_path, **GYM | {"env_id": env_id})
    names = [name for name in plots(tmp_path) if name.endswith("_returns")]
    assert names == ["c" * 99 + "_returns", "a_b-v0_returns", "a_B-v0+_returns"]
