"""--track, on real wandb in offline mode. What only a server can show is checked against a stand-in for one."""

import importlib
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from helpers import ROOT, SMALL, TINY, folders, interrupted_at, killed_afterwards, read, refusal, rows, train

wandb = pytest.importorskip("wandb")
GYM, MINATAR = "reppo_gymnasium", "reppo_minatar_jax"


@pytest.fixture(autouse=True)
def own_wandb_service():
    """A command that a test starts must not find this process's service in its environment."""
    yield
    wandb.teardown()


def records(path):
    """The records of an offline wandb file, which is in LevelDB's log format. Fails on one that is cut short."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record, found = path.read_bytes(), 7, b"", []
    while at < len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or its last piece
            found.append(Record.FromString(record))
            record = b""
        at += -at % 32768 if -at % 32768 < 7 else 0
    assert not record and found[-1].WhichOneof("record_type")
    return found


def to_sync(folder):
    """What `wandb sync` would send from a run's folder: each wandb run's description, and its rows."""
    sent = []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        found = records(path)
        logged = [{x.key or x.nested_key[0]: json.loads(x.value_json) for x in r.history.item} for r in found]
        logged = [{k: x for k, x in row.items() if k[0] != "_" and k != "charts/SPS"} for row in logged if row]
        sent.append((next(record.run for record in found if record.HasField("run")), logged))
    return sent


@pytest.mark.parametrize("script", [GYM, MINATAR])
def test_each_run_is_mirrored_once_and_seeds_share_a_group(script, tmp_path):
    train(script, tmp_path)  # uploaded afterwards
    for _ in range(2):
        train(script, tmp_path, "--num-seeds 3 --track")
    train(script, tmp_path, "--m 2 --track")
    train(script, tmp_path, "--exp-name 'my idea' --track")
    described = []
    for folder in folders(tmp_path):
        ((run, logged),) = to_sync(folder)
        assert logged == rows(folder)
        described.append(run)
    groups = [run.run_group for run in described]
    assert groups[0] == "my idea" and groups[1] == groups[2] == groups[3] != groups[4]
    assert len({run.run_id for run in described}) == 5


def test_a_killed_offline_run_syncs_each_step_once(tmp_path):
    flags = "--track --checkpoint-every 0"
    with killed_afterwards(GYM, [*TINY[GYM].split(), *flags.split(), "--output-dir", "runs"], tmp_path):
        assert len(list(tmp_path.glob("runs/*/wandb/offline-run-*"))) == 1
    (folder,) = train(GYM, tmp_path / "runs", flags)
    ((run, logged),) = to_sync(folder)
    assert logged == rows(folder) and len(logged) == 12 and run.run_id == read(folder, "config")["wandb_id"]


def test_a_second_project_gets_the_run_too(tmp_path):
    for project in "first", "second":
        (folder,) = train(GYM, tmp_path, f"--track --wandb-project-name {project}")
    assert {run.project: logged for run, logged in to_sync(folder)} == {"first": rows(folder), "second": rows(folder)}


def test_the_sweep_file_under_an_agent(tmp_path, monkeypatch):
    """An agent fills in the file's command with --name=value words, and passes the trial's id in variables."""
    sweep = importlib.import_module("yaml").safe_load((ROOT / "benchmark/sweep_m.yaml").read_text())
    values = {name: x.get("value") or x["values"][-1] for name, x in sweep["parameters"].items()}
    macros = {"${env}": [], "${interpreter}": [sys.executable], "${program}": [ROOT / sweep["program"]]}
    macros["${args}"] = [f"--{name}={value}" for name, value in values.items()]
    command = [word for entry in sweep["command"] for word in macros.get(entry, [entry])]
    command += [*SMALL.split(), "--anneal_lr=False"]
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep1")
    monkeypatch.setenv("WANDB_PROJECT", "swept")
    for trial in "trial1", "trial2":  # the second has the same values
        monkeypatch.setenv("WANDB_RUN_ID", trial)
        subprocess.run(command, cwd=tmp_path, check=True)
    (folder,) = folders(tmp_path / "runs")
    sent = [(run.project, run.sweep_id, run.run_id, logged) for run, logged in to_sync(folder)]
    assert sent == [("swept", "sweep1", trial, rows(folder)) for trial in ("trial1", "trial2")]
    assert read(folder, "config")["m"] == values["m"] and sweep["metric"]["name"] in rows(folder)[-1]
    assert {row["charts/learning_rate"] for row in rows(folder)} == {2e-3}


def test_several_runs_are_refused_under_an_agent(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep1")
    assert "--num-seeds" in refusal(capsys, train, MINATAR, tmp_path, "--track --num_seeds=2")
    assert not list(tmp_path.iterdir())


class Server:
    """wandb online, as its manual describes it: a resumed run goes on from its last step, and a deleted id is spent."""

    def __init__(self):
        self.runs, self.deleted = {}, set()

    def init(self, id, resume, dir, **_):
        if id in self.deleted:
            raise wandb.errors.CommError("Run initialization has timed out")
        assert resume == "allow"
        steps = self.runs.setdefault(id, [])
        return SimpleNamespace(
            id=id,
            dir=dir,
            step=steps[-1][0] + 1 if steps else 0,
            log=lambda row, step, commit: steps.append((step, row["global_step"])),
            define_metric=lambda *_, **__: None,
            finish=lambda exit_code: None,
        )


@pytest.mark.parametrize("deleted", [False, True])
def test_resuming_online_sends_each_step_once_even_after_a_deletion(deleted, tmp_path, monkeypatch):
    server, module = Server(), importlib.import_module(GYM)
    monkeypatch.setattr(wandb, "init", server.init)
    monkeypatch.setattr(module.Run, "checkpoint_due", lambda run: run.iteration == 2)
    with interrupted_at(module, 448):
        train(GYM, tmp_path, "--track")
    if deleted:
        server.deleted, server.runs = set(server.runs), {}
    for _ in range(2):
        train(GYM, tmp_path, "--track")
    assert list(server.runs.values()) == [[(i, 64 * (i + 1)) for i in range(12)]]


@pytest.mark.parametrize("script", ["reppo_atari_envpool", MINATAR])
def test_track_that_cannot_start_stops_before_compiling(script, tmp_path, capsys, monkeypatch):
    monkeypatch.delattr(importlib.import_module(script), "compile_to_fit" if script == MINATAR else "train")
    assert "--track" in refusal(capsys, train, script, tmp_path / "a", "--track --wandb-project-name a/b")

    def no_login(**options):
        raise wandb.errors.UsageError("No API key configured.")

    monkeypatch.setattr(wandb, "init", no_login)
    assert "wandb login" in refusal(capsys, train, script, tmp_path / "b", "--track")
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in refusal(capsys, train, script, tmp_path / "c", "--track")
