import csv
import json
import shutil

import numpy as np
import pytest
import report
from helpers import train
from rliable import metrics

MAXIMA = {"minatar-asterix": 64.95, "minatar-breakout": 251.15, "minatar-freeway": 67.05}
SCORES = np.array([[0.1, 0.5, 0.9], [0.2, 0.6, 1.0], [0.3, 0.7, 1.1], [0.4, 0.8, 4.0]])


def write_run(root, game, seed, score, algo="reppo", script="reppo_minatar_jax", **flags):
    folder = root / "__".join([game, script, algo, *(f"{name}={x}" for name, x in flags.items()), f"seed{seed}"])
    folder.mkdir(parents=True)
    config = {"format": 1, "script": script, "algo": algo, "env_id": game, "seed": seed, "device": "cpu"}
    result = {"algo": algo, "eval_return": score, "eval_returns": [score] * 2, "eval_capped": 1, "train_seconds": 9}
    (folder / "config.json").write_text(json.dumps(config | {"m": None, "ent_coef": 0.0} | flags))
    (folder / "result.json").write_text(json.dumps(result))
    lines = (json.dumps({"global_step": step, "charts/episodic_return": score * step / 3}) for step in (1, 2, 3))
    (folder / "metrics.jsonl").write_text("\n".join(lines))
    return folder


def write_method(root, scores, **flags):
    for seed, row in enumerate(scores):
        for (game, top), score in zip(MAXIMA.items(), row, strict=False):
            write_run(root, game, seed, score * top, **flags)


def page(root):
    report.main(report.Args(root, resamples=200))
    return (root / "report/report.md").read_text().replace("\\", "")


def cells(text, label):
    return next(line for line in text.splitlines() if line.startswith(f"| {label} |")).strip("| ").split(" | ")[1:]


def test_aggregates_of_known_scores_do_not_depend_on_other_methods(tmp_path):
    write_method(tmp_path, SCORES, m=1.2)
    seeds, *aggregates = before = cells(page(tmp_path), "RePPO m=1.2")
    assert seeds == "4" and [x.split()[0] for x in aggregates] == ["0.650", "0.650", "0.883"]  # median, IQM, mean
    low, high = map(float, aggregates[2].strip(")").split("(")[1].split(" to "))
    assert 0.55 < low < 0.7 and 1.1 < high < 1.5  # the outlier drawn never, and twice or thrice

    write_method(tmp_path, 9 * SCORES[:1], algo="ppo_v", ent_coef=0.01)
    text = page(tmp_path)
    assert cells(text, "RePPO m=1.2") == before and cells(text, "PPO-V +Ent") == ["1", "4.500", "4.500", "4.500"]
    assert "251.15" in text and "12 of 24" in text
    first = {path: path.read_bytes() for path in (tmp_path / "report").iterdir()}
    page(tmp_path)
    assert all(path.read_bytes() == content for path, content in first.items()) and len(first) > 5


def test_probability_of_improvement_equals_rliables():
    x, y = np.random.default_rng(0).integers(4, size=(2, 6, 3))
    assert report.improvement(x, y[:4]) == pytest.approx(metrics.probability_of_improvement(x, y[:4]))


def test_gaps_are_named_and_settings_never_pool(tmp_path):
    write_method(tmp_path, SCORES, m=1.2)
    write_method(tmp_path, SCORES[:2], m=1.2, script="my_fork")
    write_method(tmp_path, SCORES[:2, :1], m=1.2, gamma=0.5)
    (write_run(tmp_path, "minatar-asterix", 7, 1, m=1.2) / "result.json").unlink()
    (write_run(tmp_path, "minatar-asterix", 8, 1, m=1.2) / "result.json").write_text("{")
    write_run(tmp_path, "minatar-asterix", 9, float("nan"), m=1.2)
    shutil.copytree(write_run(tmp_path, "minatar-asterix", 10, 1, m=1.2), tmp_path / "z copy")
    text = page(tmp_path)
    counts = [text.count(word) for word in ("- Unfinished", "- Unreadable", "- Left out", "seeds [10]", "so not in")]
    assert counts == [1, 2, 1, 2, 1]
    assert cells(text, "RePPO m=1.2 script=my_fork")[0] == "2"
    assert cells(text, "RePPO m=1.2 script=reppo_minatar_jax")[0] == "4"
    assert len((tmp_path / "report/scores.csv").read_text().splitlines()) == 1 + 12 + 6 + 2 + 1


def test_table_1_sweeps_ablations_and_odd_names(tmp_path):
    for seed, score in enumerate([22.6, 45.2]):
        for m in 0.9, 1.2, 3:
            write_run(tmp_path, "Craftax-Symbolic-v1", seed, score, m=m)
        write_run(tmp_path, "Craftax-Symbolic-v1", seed, score, m=1.2, replace_q=False)
    write_run(tmp_path, "my:Env-v0", 1, -3.0, algo="=a|$\\b$")
    assert "| RePPO m=3 | 15.00 (7.07), n=2 |" in page(tmp_path)
    assert "| =a\\|\\$\\\\b\\$ |" in (tmp_path / "report/report.md").read_text()
    assert list(csv.reader((tmp_path / "report/scores.csv").read_text().splitlines()))[-1][:4] == [
        "'=a|$\\b$",
        "my:Env-v0",
        "1",
        "-3.0",
    ]
    assert {"Craftax_m_sweep_1_scores.png", "Craftax_ablations_scores.png"} <= {
        x.name for x in (tmp_path / "report").iterdir()
    }


def test_real_runs(tmp_path):
    train("reppo_minatar_jax", tmp_path, "--num-seeds 2 --m 1.2 1.4")
    text = page(tmp_path)
    assert cells(text, "RePPO m=1.4")[0] == "2" and "num_envs=4" in text and "Left out" not in text
    assert (tmp_path / "report/MinAtar_main_advantage_spread.png").exists()


def test_no_runs(tmp_path):
    with pytest.raises(SystemExit, match="no finished run"):
        report.main(report.Args(tmp_path / "nothing"))
