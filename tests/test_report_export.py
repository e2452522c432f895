"""The export: it stands in for the runs, and merges without loss."""

import csv
import shutil

import pytest
from report_helpers import (
    GYM,
    PPO,
    aggregates,
    contents,
    make_report,
    read_csv,
    write_child,
    write_evaluation,
    write_games,
    write_run,
    write_seeds,
)

FILES = ("scores.csv", "setups.csv", "curves.csv")


@pytest.fixture
def runs(tmp_path):
    """One of each kind of run."""
    root = tmp_path / "runs"
    write_games(root, [[0.1, 0.2], [0.3, 1 / 3]])
    write_games(root, [[0.2, 0.1], [0.5, 0.7]], **PPO)
    parent, _, unfinished = write_seeds(root, [1e-5, None, 3], **GYM, script="-fork", code="12e45678+00123456", a=[1])
    (unfinished / "result.json").unlink()
    write_evaluation(root, parent, 2, eval_policy="sampled")
    write_child(root, parent, 4, exp_name='\'é, "quoted"', env_kwargs="{'size': 3}")
    write_run(root, exp_name="timing", result={"runs_together": 1}).rename(root / "=folder")
    write_run(root, 7)  # a repeat
    return root


def test_a_report_of_an_export_equals_the_report_of_the_runs(runs, tmp_path):
    figures = ["--figures", "MinAtar_training_return"]
    make_report(runs, *figures)
    make_report(runs / "report", "--output-dir", tmp_path / "second", *figures)
    make_report(runs / "report", runs, runs, "--output-dir", tmp_path / "both", *figures)
    assert len(contents(runs / "report")) == 6
    assert contents(runs / "report") == contents(tmp_path / "second") == contents(tmp_path / "both")
    assert not any(str(tmp_path).encode() in content for content in contents(runs / "report").values())
    columns = "method env_id seed eval_return score eval_capped train_seconds folder".split()
    assert list(read_csv(runs / "report/scores.csv")[0])[:8] == columns


def test_portions_merge_into_the_report_of_all(runs, tmp_path):
    folders = sorted(runs.iterdir())
    make_report(runs, "--output-dir", tmp_path / "whole")
    results = tmp_path / "results"
    for portion in folders[:6], folders[4:10], folders[10:]:
        for folder in portion:
            shutil.copytree(folder, tmp_path / "new" / folder.name)
        make_report(tmp_path / "new", results, "--output-dir", results)
        shutil.rmtree(tmp_path / "new")
    assert len(read_csv(results / "scores.csv")) == len(folders)
    assert contents(tmp_path / "whole").items() <= contents(results).items()


def test_an_unfinished_run_gives_way_when_it_ends(tmp_path):
    results = tmp_path / "results"
    _, late = write_seeds(tmp_path / "runs", [1, 2])
    (late / "result.json").rename(tmp_path / "held")
    assert "1 of 2 unfinished" in make_report(tmp_path / "runs", results, "--output-dir", results)
    (tmp_path / "held").rename(late / "result.json")
    assert "nfinished" not in make_report(tmp_path / "runs", results, "--output-dir", results)
    assert [row["eval_return"] for row in read_csv(results / "scores.csv")] == ["1.0", "2.0"]


def test_choosing_methods_drops_none_from_the_export(runs):
    make_report(runs)
    before = contents(runs / "report")
    page = make_report(runs / "report", "--output-dir", runs / "report", "--methods", "PPO-V as Baseline")
    assert list(aggregates(page)) == ["Baseline"]
    assert [(runs / "report" / name).read_bytes() for name in FILES] == [before[name] for name in FILES]


def test_a_merged_export_is_not_overwritten_unread(runs, tmp_path):
    results = tmp_path / "results"
    make_report(runs, results, "--output-dir", results)
    before = contents(results)
    write_run(tmp_path / "new")
    with pytest.raises(SystemExit, match="would be lost"):
        make_report(tmp_path / "new", "--output-dir", results)
    assert contents(results) == before


def test_a_deleted_run_does_not_return_from_the_earlier_report(tmp_path):
    _, unwanted = write_seeds(tmp_path, [1, 2])
    make_report(tmp_path)
    shutil.rmtree(unwanted)
    assert aggregates(make_report(tmp_path))["RePPO m=1.2"][0] == "1"


def test_a_fork_stands_beside_an_export(runs, tmp_path):
    make_report(runs)
    write_games(tmp_path / "mine", [[0.9, 0.9]], script="my_fork", code="0123abcd")
    page = make_report(tmp_path / "mine", runs / "report")
    assert list(aggregates(page)) == ["RePPO m=1.2", "PPO-V", "my_fork m=1.2"]


def test_a_scores_file_with_no_settings_is_named_and_left_out(runs, tmp_path):
    old = tmp_path / "old"
    old.mkdir()
    (old / "scores.csv").write_text("method,env_id,seed,eval_return,score,eval_capped\nPQN,minatar-asterix,1,4,1,0\n")
    page = make_report(runs, old, "--output-dir", old)
    assert "records no settings: scores.csv in old" in page
    assert "PQN" not in page


def resave(path, encoding="utf-8-sig", delimiter=","):
    """As a spreadsheet does: numbers respelled, rows sorted, CRLF, and an empty row at the end."""

    def respell(cell):
        try:
            return f"{float(cell):.14E}"
        except ValueError:
            return cell

    with path.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    rows = sorted([respell(cell) for cell in row] for row in rows)
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=delimiter).writerows([header, *rows, [""] * len(header)])


def test_an_export_survives_a_spreadsheet(runs):
    page = make_report(runs)
    curves = (runs / "report/curves.csv").read_bytes()
    for name in FILES:
        resave(runs / "report" / name)
    assert make_report(runs / "report") == page
    assert (runs / "report/report/curves.csv").read_bytes() == curves


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("scores.csv", lambda path: resave(path, delimiter=";"), "scores.csv lacks the column .* commas"),
        ("scores.csv", lambda path: resave(path, encoding="cp1252"), "scores.csv is not in UTF-8"),
        ("scores.csv", lambda path: path.write_bytes(path.read_bytes()[:-40]), "scores.csv is damaged in line 16"),
        ("scores.csv", lambda path: path.write_bytes(path.read_bytes()[:-4]), "setups.csv lacks"),
        ("setups.csv", lambda path: path.write_bytes(path.read_bytes()[:-40]), "setups.csv is damaged"),
        ("setups.csv", lambda path: path.unlink(), "setups.csv cannot be read"),
        ("curves.csv", lambda path: path.unlink(), "curves.csv cannot be read"),
    ],
)
def test_a_damaged_export_is_named_and_left_as_it_is(runs, name, damage, message):
    make_report(runs)
    damage(runs / "report" / name)
    before = contents(runs / "report")
    with pytest.raises(SystemExit, match=message):
        make_report(runs, runs / "report")
    assert contents(runs / "report") == before
