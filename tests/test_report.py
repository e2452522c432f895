"""The command: what it reads, what its page says, and what it refuses."""

import json
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from helpers import AS_FORMAT_1, ROOT, load, train
from report_helpers import (
    GYM,
    PPO,
    aggregates,
    labels,
    make_report,
    read_csv,
    returns,
    table,
    write_child,
    write_evaluation,
    write_games,
    write_run,
    write_seeds,
)

SCORES = np.array([[0.1, 0.5, 0.9], [0.2, 0.6, 1.0], [0.3, 0.7, 1.1], [0.4, 0.8, 4.0]])


def values(cells):
    return [cell.split()[0] for cell in cells]


def test_aggregates_of_known_scores_do_not_depend_on_other_methods(tmp_path):
    write_games(tmp_path, SCORES)
    before = aggregates(make_report(tmp_path))["RePPO m=1.2"]
    assert values(before) == ["4", "0.65", "0.65", "0.8833"]  # seeds, median, IQM, mean

    write_games(tmp_path, 9 * SCORES[:1], **PPO, ent_coef=0.01)
    page = make_report(tmp_path)
    assert aggregates(page) == {"RePPO m=1.2": before, "PPO-V +Ent": ["1", "4.5", "4.5", "4.5"]}
    assert "minatar-breakout (0, 251.15)" in page
    assert returns(page)["RePPO m=1.2"][-1] == "12 of 24"


def test_the_median_of_one_task_is_over_its_seeds(tmp_path):
    write_seeds(tmp_path, [10, 10, 10, 10, 500], **GYM)
    assert values(aggregates(make_report(tmp_path))["RePPO m=1.2"]) == ["5", "10", "10", "108"]


def test_diverged_seeds_stand_beside_the_score_and_lose_comparisons(tmp_path):
    write_seeds(tmp_path, [100, None, 100, None, None], **GYM)
    write_seeds(tmp_path, [50] * 5, **GYM, **PPO)
    write_seeds(tmp_path, [None, None], **GYM, m=3)
    page = make_report(tmp_path)
    assert aggregates(page)["RePPO m=1.2"][0] == "2 (3 of 5 diverged)"
    assert aggregates(page)["RePPO m=3"] == ["0 (2 of 2 diverged)", "none", "none", "none"]
    assert returns(page)["RePPO m=1.2"][0] == "100 (100 to 100), n=2, 3 of 5 diverged"
    assert values(table(page, "probability of improvement")["PPO-V"]) == ["0.4"]
    assert page.count("- Diverged at step 300: ") == 5


def test_a_sparse_metric_keeps_every_point(tmp_path):
    rows = [{"global_step": 4096 * i, "losses/entropy": 1 / i} for i in range(1, 2442)]
    with_return = rows[77::78]
    for row in with_return:
        row["charts/episodic_return"] = 60.0
    write_run(tmp_path, rows=rows, like="pqn_minatar_jax", env_id="minatar-freeway")
    make_report(tmp_path)
    curves = read_csv(tmp_path / "report/curves.csv")
    steps = [int(row["global_step"]) for row in curves if row["charts/episodic_return"]]
    assert len(steps) == 31
    assert steps == [row["global_step"] for row in with_return]
    dense = [int(row["global_step"]) // 4096 for row in curves if row["losses/entropy"]]
    assert (len(dense), dense[0], dense[-1]) == (50, 1, 2441)


def test_runs_below_links_and_in_a_folder_named_wandb_count_once(tmp_path):
    runs = tmp_path / "runs"
    write_run(tmp_path / "elsewhere", seed=1)
    own = write_run(runs / "wandb", seed=2)
    (own / "wandb/files").mkdir(parents=True)
    (own / "wandb/files/config.json").write_text("{}")
    (runs / "link").symlink_to(tmp_path / "elsewhere")
    (runs / "again").symlink_to(tmp_path / "elsewhere")
    (runs / "loop").symlink_to(runs)
    page = make_report(runs)
    assert aggregates(page)["RePPO m=1.2"][0] == "2"
    assert "Left out" not in page

    shutil.rmtree(tmp_path / "elsewhere")
    assert "Unreadable: link (a link to nothing)" in make_report(runs)


def test_small_and_large_returns_keep_their_digits(tmp_path):
    write_run(tmp_path, 1.234e-4, **GYM)
    write_run(tmp_path, 123456.7, **GYM, **PPO)
    page = make_report(tmp_path)
    assert aggregates(page)["RePPO m=1.2"] == ["1", "0.0001234", "0.0001234", "0.0001234"]
    assert returns(page)["RePPO m=1.2"][0] == "0.0001234, n=1"
    assert returns(page)["PPO-V"][0] == "123457, n=1"


def test_the_reference_is_the_scripts_default_or_the_one_named(tmp_path):
    for m, scores in {0.8: [1, 2], 0.9: [3, 5], 1.2: [4, 6]}.items():
        write_seeds(tmp_path, scores, like="reppo_atari_envpool", env_id="Alien-v5", m=m)
    chances = table(make_report(tmp_path), "a run of RePPO m=0.9 beats")
    assert {name: values(cells) for name, cells in chances.items()} == {"RePPO m=0.8": ["1"], "RePPO m=1.2": ["0.25"]}

    page = make_report(tmp_path, "--reference", "RePPO m=1.2")
    assert values(table(page, "a run of RePPO m=1.2 beats")["RePPO m=0.9"]) == ["0.75"]


def test_times_are_of_lone_runs_on_one_task_and_one_device(tmp_path):
    def write_timed(seconds, runs_together=1, **config):
        write_run(tmp_path, result={"train_seconds": seconds, "runs_together": runs_together}, **config)

    write_timed(10, seed=1)
    write_timed(20, seed=2)
    write_timed(999, seed=3, runs_together=10)
    write_timed(999, seed=4, device="NVIDIA H100")
    write_timed(999, seed=5, cores=64)
    write_timed(30, **PPO)
    write_timed(70, env_id="minatar-asterix")
    page = make_report(tmp_path)
    assert "| minatar-asterix on cpu, 2 cores | minatar-breakout on cpu, 2 cores |" in page
    assert table(page, "a lone run") == {"RePPO m=1.2": ["70, n=1", "15 (7.071), n=2"], "PPO-V": ["none", "30, n=1"]}

    write_timed(12, score=200, exp_name="timing")
    with_timing = make_report(tmp_path)
    assert table(with_timing, "a lone run") == {"RePPO m=1.2": ["70, n=1", "12, n=1"]}
    assert returns(with_timing) == returns(page)

    write_timed(1, exp_name="timing", device="NVIDIA H100")
    write_timed(2, exp_name="timing", device="NVIDIA H100", **PPO)
    assert table(make_report(tmp_path), "a lone run") == {
        "RePPO m=1.2": ["70, n=1", "1, n=1"],
        "PPO-V": ["none", "2, n=1"],
    }


def test_table_1_stands_beside_ours(tmp_path):
    craftax = {"like": "reppo_craftax_jax", "env_id": "Craftax-Symbolic-v1"}
    write_seeds(tmp_path, [22.6, 45.2], **craftax)
    write_run(tmp_path, 22.6, **craftax, gamma=0.9)
    write_run(tmp_path, 22.6, **craftax | {"like": "rnd_craftax_jax"}, ent_coef=0.01)
    assert table(make_report(tmp_path), "The percentage of the maximum") == {
        "RePPO m=1.2": ["15 (7.071), n=2", "11.87 (0.16)"],
        "RePPO m=1.2 gamma=0.9": ["10, n=1", "none"],
        "RND +Ent": ["10, n=1", "11.68 (0.30)"],
    }


def test_gaps_and_damage_are_named(tmp_path):
    write_games(tmp_path, SCORES)
    write_games(tmp_path, SCORES[:2, :1], gamma=0.5)
    (write_run(tmp_path, seed=5) / "result.json").unlink()
    (write_run(tmp_path, seed=6) / "result.json").write_text("{")
    write_run(tmp_path, float("nan"), seed=7)
    (write_run(tmp_path, seed=8) / "config.json").write_text("[]")
    write_run(tmp_path, seed=9, format=3)
    (write_run(tmp_path, seed=10) / "metrics.jsonl").unlink()
    with (write_run(tmp_path, 3, seed=11) / "metrics.jsonl").open("a") as torn:
        torn.write('{"global_step": 400, "charts/episodic_return": 1')
    write_run(tmp_path, seed=1, rows=[])
    page = make_report(tmp_path)
    notes = {
        "- Unfinished": 1,
        "- Unreadable result.json": 2,
        "- Unreadable config.json": 2,
        "format 3 is unknown": 1,
        "- Unreadable metrics.jsonl": 1,
        "- Damaged rows": 1,
        "has the same settings and seed": 1,
        "seeds [5, 6, 7, 10, 11]": 2,
        "not in the aggregates: RePPO m=1.2 gamma=0.5": 1,
        "use the first 4 seeds": 1,
    }
    assert {note: page.count(note) for note in notes} == notes
    assert returns(page)["RePPO m=1.2"][1].endswith("n=6, 1 of 9 unfinished, 2 of 9 unreadable")
    (torn_run,) = [row["run"] for row in read_csv(tmp_path / "report/scores.csv") if row["seed"] == "11"]
    assert [row["global_step"] for row in read_csv(tmp_path / "report/curves.csv") if row["run"] == torn_run] == [
        "100",
        "200",
        "300",
    ]


def test_evaluations_of_one_policy_are_one_seed_in_a_section_of_their_own(tmp_path):
    first, second, _ = write_seeds(tmp_path, [10, 20, None], **GYM)
    write_evaluation(tmp_path, first, 1, eval_policy="sampled")
    again = write_evaluation(tmp_path, first, 2, eval_policy="sampled", seed=7)
    write_evaluation(tmp_path, again, 3, seed=8)
    write_evaluation(tmp_path, second, 6, eval_policy="sampled")
    write_evaluation(tmp_path, second, 21, eval_episodes=500)
    page = make_report(tmp_path, "--methods", "RePPO m=1.2 as Ours")
    greedy, sampled = page.split("### With sampled evaluation")
    assert labels(page) == ["RePPO m=1.2", "RePPO m=1.2 (eval_episodes=500)", "RePPO m=1.2 (eval_policy=sampled)"]
    assert {name: cells[0].split()[0] for name, cells in returns(greedy).items()} == {
        "Ours": "15",
        "Ours (eval_episodes=500)": "21,",
    }
    assert returns(sampled) == {"Ours": ["4 (-21.41 to 29.41), n=2, 1 of 3 diverged", "4 of 8"]}
    assert "Training time" not in page


def test_continued_runs_are_told_apart_by_their_parents_method(tmp_path):
    for gamma in 0.99, 0.9:
        for parent in write_seeds(tmp_path / "parents", [1, 2], gamma=gamma):
            write_child(tmp_path / "children", parent, 5, gamma=0.99)
    page = make_report(tmp_path / "children")
    assert {name: cells[0] for name, cells in aggregates(page).items()} == {
        "RePPO m=1.2 from (RePPO m=1.2 gamma=0.9)": "2",
        "RePPO m=1.2 from (RePPO m=1.2)": "2",
    }
    assert "share a parent" not in page

    write_child(tmp_path / "children", parent, 5, gamma=0.99, seed=3)
    assert "Some seeds share a parent" in make_report(tmp_path / "children")


def test_own_tasks_are_aggregated_and_never_pooled(tmp_path):
    for env_id, env_kwargs, env_code, score in [
        ("own:Maze-v0", "{}", "aaaaaaaa", 2),
        ("own:Maze-v0", "{}", "bbbbbbbb", 4),
        ("own:Maze-v0", "{'size': 9}", "bbbbbbbb", 6),
        ("own:Car-v0", "{}", "cccccccc", -120),
    ]:
        write_run(tmp_path, score, **GYM | {"env_id": env_id}, env_kwargs=env_kwargs, code=f"released+{env_code}")
    headings = [line for line in make_report(tmp_path).splitlines() if line.startswith("## ")]
    assert headings == [
        "## own:Car-v0",
        "## own:Maze-v0 code=aaaaaaaa",
        "## own:Maze-v0 code=bbbbbbbb",
        "## own:Maze-v0 {'size': 9}",
    ]
    page = make_report(tmp_path, "--aggregate", "own:Maze-v0", 0, 10, "own:Car-v0", -200, -100)
    assert aggregates(page) == {"RePPO m=1.2": ["1", "0.5", "0.5", "0.5"]}  # of 0.2, 0.4, 0.6 and 0.8


def test_methods_are_chosen_renamed_and_ordered(tmp_path):
    write_run(tmp_path, 1)
    write_run(tmp_path, 2, m=1.4)
    write_run(tmp_path, 3, **PPO, gae_lambda=0.95, ent_coef=0.01)
    write_run(tmp_path, 4, **GYM, m=2)
    page = make_report(tmp_path, "--methods", "PPO-V gae_lambda=0.95 +Ent as PPO", "RePPO m=1.2")
    assert [(name, cells[0]) for name, cells in returns(page).items()] == [("PPO", "3, n=1"), ("RePPO m=1.2", "1, n=1")]
    assert "a run of PPO beats" in page
    assert "CartPole" not in page


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing"], "missing is not a folder"),
        (["--methods", "RePPO"], "matches none of these:\n  RePPO m=1.2\n  PPO-V"),
        (["--methods", "RePPO m=1.2 as A", "PPO-V as A"], "the name 'A' to 2 methods"),
        (["--methods", "PPO-V", "--reference", "RePPO m=1.2"], "--reference 'RePPO m=1.2' matches none"),
        (["--aggregate", "Pong", 0, 1], "--aggregate 'Pong' matches none"),
        (["--aggregate", "minatar-breakout", 1, 1], "LOW below"),
        (["--figures", "scores"], "matches none of these:\n  MinAtar_returns"),
        (["--resamples", 1], "--resamples"),
        (["--width", "nan"], "--width"),
        (["--output-dir", __file__], "cannot be written to"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(tmp_path, words, message):
    write_run(tmp_path)
    write_run(tmp_path, **PPO)
    with pytest.raises(SystemExit, match=message):
        make_report(tmp_path, *words)
    assert not (tmp_path / "report").exists()


def test_no_finished_run(tmp_path):
    (write_run(tmp_path) / "result.json").unlink()
    with pytest.raises(SystemExit, match="Unfinished: .*\nThere is no finished run"):
        make_report(tmp_path)


def test_real_runs_of_both_formats(tmp_path):
    with tarfile.open(ROOT / "tests/data/format_1.tar.xz") as archive:
        for member in archive:
            if member.name.endswith((".json", ".jsonl")):
                (tmp_path / member.name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    gym = "reppo_gymnasium"
    (new,) = train(gym, tmp_path / "runs", f"{AS_FORMAT_1[gym]} --seed 2 --eval-every 256")
    load(gym, new, tmp_path / "runs", "--total-timesteps 0 --eval-policy sampled")

    command = [sys.executable, "-X", "importtime", ROOT / "benchmark/report.py", ".", "--figures", "CartPole*_returns"]
    imports = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stderr.split()
    assert "reporting.page" in imports
    assert not {"torch", "jax", "reppo_gymnasium"} & set(imports)

    scores = read_csv(tmp_path / "report/scores.csv")
    assert [(row["method"], row["seed"]) for row in scores] == [
        ("RePPO m=1.2", "1"),
        ("RND", "1"),
        ("PQN", "1"),
        ("RePPO m=1.2", "1"),
        ("RND", "1"),
        ("conditional", "1"),
        ("RePPO m=0.9", "1"),
        ("PPO-Q", "1"),
        ("RePPO m=1.2", "1"),
        ("RePPO m=1.2", "2"),
        ("RePPO m=1.2 (eval_policy=sampled)", "2"),
    ]
    for row in scores:
        result = json.loads((tmp_path / row["folder"] / "result.json").read_text())
        assert float(row["eval_return"]) == result["eval_return"]
    assert sorted(path.name for path in (tmp_path / "report").glob("*.pdf")) == [
        "CartPole-v1_returns.pdf",
        "CartPole-v1_sampled_returns.pdf",
    ]
