"""What every training script promises: the run folder, resuming, wandb, video and errors."""

import importlib
import json
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import asdict

import imageio.v2 as imageio
import pytest
import wandb
from helpers import ROOT, TINY, parse, read, rows, train, weights
from wandb.proto.wandb_internal_pb2 import Record

ONE_OF_EACH = ["reppo_atari_envpool", "reppo_minatar_jax"]
RESULT = "algo env_id seed global_step eval_return eval_returns eval_capped train_seconds compile_seconds sps".split()


def wait_for(condition, process):
    deadline = time.time() + 300
    while not condition():
        assert process.poll() is None and time.time() < deadline, process.communicate()
        time.sleep(0.002)


@pytest.mark.parametrize("script", TINY)
def test_a_lone_copy_survives_kill_9(script, tmp_path, capsys):
    shutil.copy(ROOT / f"{script}.py", tmp_path)
    output, flags = tmp_path / "my runs", [*TINY[script].split(), "--checkpoint-every", "0"]
    command = [sys.executable, f"{script}.py", *flags, "--output-dir", output]
    process = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        wait_for(lambda: any(x.read_bytes().count(b"\n") >= 3 for x in output.glob("*/metrics.jsonl")), process)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(SystemExit, match="Another process"):
            train(script, output)
    finally:
        process.kill()
        process.communicate()
    (folder,) = output.iterdir()
    assert (folder / "checkpoint").exists() and not (folder / "result.json").exists()
    before = (folder / "metrics.jsonl").read_bytes().splitlines()[:2]
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"global_step": 99')

    assert train(script, output) == [folder]
    args, result = parse(script), read(folder, "result")
    assert (folder / "metrics.jsonl").read_bytes().splitlines()[:2] == before  # with their timings: not trained again
    assert [row["global_step"] for row in rows(folder)] == [args.batch_size * (i + 1) for i in range(12)]
    assert set(RESULT) <= set(result) and len(result["eval_returns"]) == args.eval_episodes
    assert set(asdict(args)) <= set(read(folder, "config")) and read(folder, "config")["format"] == 1
    if script.endswith("_jax"):
        (whole,) = train(script, tmp_path / "whole")
        assert weights(folder) == weights(whole) and rows(folder) == rows(whole)

    files = {path: path.read_bytes() for path in folder.iterdir()}
    train(script, output, "--capture-video")
    assert "Already finished" in capsys.readouterr().out and all(path.read_bytes() == x for path, x in files.items())
    with imageio.get_reader(folder / "video.mp4") as video:
        frames = list(video.iter_data())
    assert len(frames) > 3 and (frames[0] != frames[-1]).any()


def test_torch_checkpoint_restores_weights_and_adam(tmp_path):
    import torch

    import reppo_atari_envpool as script

    args, frames = parse("reppo_atari_envpool"), torch.zeros(4, 84, 84, dtype=torch.uint8)
    saved, loaded = (script.init(script.Agent(4), frames, args) for _ in range(2))
    saved.data.valid[:], saved.data.returns[:] = True, 1
    saved.train_step()
    run = script.Run({"algo": "reppo", **asdict(args), "output_dir": str(tmp_path)}, "cpu")
    script.save_checkpoint(run, saved, 7, {"train_seconds": 1.5})
    assert script.load_checkpoint(run, loaded) == (7, {"train_seconds": 1.5})
    assert script.adam_tensors(loaded)["critic.bias.exp_avg"].any()
    torch.testing.assert_close(*((x.agent.state_dict(), script.adam_tensors(x)) for x in (saved, loaded)))


BAD = [
    "--env-id Nothing-v5",
    "--learning-rate nan",
    "--learning-rate 0",
    "--gamma 1.5",
    "--num-envs 0",
    "--num-envs 2.5",
    "--seed -1",
    "--minibatch-size 1e12",
    "--total-timesteps 5",
    "--eval-episodes 0",
    "--num-envs 1e9 --total-timesteps 1e12",
]


def refusal(script, flags, output, capsys):
    with pytest.raises(SystemExit) as stopped:
        train(script, output, flags)
    assert stopped.value.code not in (0, None)
    return f"{stopped.value.code} {capsys.readouterr()}"


@pytest.mark.parametrize("script", TINY)
def test_bad_flags_are_named_and_leave_nothing_behind(script, tmp_path, capsys):
    known = asdict(parse(script))
    for flags in [*BAD, "--m 0", "--m -1", "--m nan", "--m inf"]:
        if flags.split()[0][2:].replace("-", "_") in known:
            assert flags.split()[0] in refusal(script, flags, tmp_path, capsys)
    if "num_envs" in known:
        assert "--minibatch-size 7 does not divide" in refusal(script, "--minibatch-size 7", tmp_path, capsys)
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    assert "--output-dir" in refusal(script, "", tmp_path / "file", capsys)


def test_an_envpool_id_outside_atari_is_refused(tmp_path, capsys):
    assert "--env-id" in refusal("reppo_atari_envpool", "--env-id CartPole-v1", tmp_path, capsys)


@pytest.mark.parametrize("script", [*ONE_OF_EACH, "reppo_gymnasium"])
def test_a_loss_that_is_not_finite_gives_no_result(script, tmp_path, capsys):
    assert "finite" in refusal(script, "--learning-rate 1e30", tmp_path, capsys)
    (folder,) = tmp_path.iterdir()
    assert not (folder / "result.json").exists() and len(rows(folder)) < 12


def history(folder):
    """The rows in a run's offline wandb files, which are in LevelDB's log format."""
    logged = []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data, at, record = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
            record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):  # a whole record, or its last piece
                items, record = Record.FromString(record).history.item, b""
                logged += [{x.key or x.nested_key[0]: json.loads(x.value_json) for x in items}] if items else []
            at += -at % 32768 if -at % 32768 < 7 else 0
    return [{name: x for name, x in row.items() if name[0] != "_" and name != "charts/SPS"} for row in logged]


@pytest.mark.parametrize(
    ("script", "flags"), [(ONE_OF_EACH[0], "--total-timesteps 128"), (ONE_OF_EACH[1], "--num-seeds 2")]
)
def test_track_mirrors_each_run_once(script, flags, tmp_path):
    train(script, tmp_path, f"{flags} --seed 5")  # uploaded afterwards
    for _ in range(2):
        train(script, tmp_path, f"{flags} --seed 5 --track")
    folders = train(script, tmp_path, f"{flags} --track")
    assert len({read(folder, "config")["wandb_id"] for folder in folders}) == len(folders) > 1
    for folder in folders:
        assert history(folder) == rows(folder)


@pytest.mark.parametrize("script", ONE_OF_EACH)
def test_track_that_cannot_start_stops_before_compiling(script, tmp_path, capsys, monkeypatch):
    monkeypatch.delattr(importlib.import_module(script), "train")
    assert "--track" in refusal(script, "--track --wandb-project-name a/b", tmp_path / "a", capsys)

    def no_login(**options):
        raise wandb.errors.UsageError("No API key configured.")

    monkeypatch.setattr(wandb, "init", no_login)
    assert "wandb login" in refusal(script, "--track", tmp_path / "b", capsys)


def test_settings_get_their_own_folder_and_incidental_flags_do_not():
    import reppo_atari_envpool as script

    def name(**flags):
        return script.run_folder(
            {"script": "reppo_atari_envpool", "algo": "reppo", **asdict(script.Args()), **flags}
        ).name

    assert name() == name(track=True, checkpoint_every=1.0, capture_video=True, output_dir="elsewhere")
    assert len({name(), name(m=0.9000001), name(seed=2), name(ent_coef=0.01), name(script="my_fork")}) == 5
    assert name(env_id="../a/b:c").startswith(".._a_b_c__reppo")


def test_importing_a_script_leaves_jax_unstarted():
    """`main` turns off JAX's preallocation of the GPU, which it can do only before the backend starts."""
    scripts = ", ".join(script for script in TINY if script.endswith("_jax"))
    check = f"import {scripts}, jax._src.xla_bridge as bridge; assert not bridge.backends_are_initialized()"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)
