"""What each training script promises: it survives a kill, opens what earlier releases stored, and refuses bad flags."""

import importlib
import shutil
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pytest
from helpers import (
    AS_FORMAT_1,
    ROOT,
    TINY,
    contents,
    folders,
    killed_afterwards,
    load,
    parse,
    read,
    refusal,
    rows,
    train,
    weights,
)

RESULT = "algo env_id seed global_step eval_return eval_returns eval_capped train_seconds compile_seconds sps".split()


@pytest.fixture(scope="module", params=TINY)
def script(request):
    return request.param


def test_a_lone_copy_survives_kill_9(script, tmp_path, capsys):
    output = tmp_path / "my runs"
    with killed_afterwards(script, [*TINY[script].split(), "--checkpoint-every", 0, "--output-dir", output], tmp_path):
        assert "Another process" in refusal(capsys, train, script, output)
    (folder,) = output.iterdir()
    assert (folder / "checkpoint").exists() and not (folder / "result.json").exists()
    before = (folder / "metrics.jsonl").read_bytes().splitlines()[:2]
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"global_step": 99')

    assert train(script, output) == [folder]
    args, result, config = parse(script), read(folder, "result"), read(folder, "config")
    assert (folder / "metrics.jsonl").read_bytes().splitlines()[:2] == before  # with their timings: not trained again
    assert [row["global_step"] for row in rows(folder)] == [args.batch_size * (i + 1) for i in range(12)]
    assert set(RESULT) <= set(result) and len(result["eval_returns"]) == args.eval_episodes
    assert rows(folder)[-1]["eval/return"] == pytest.approx(result["eval_return"], abs=1e-6)
    assert set(asdict(args)) <= set(config) and (config["format"], config["code"]) == (2, "released")
    assert "--checkpoint-every 0" in config["command"] and config["cores"] >= 1
    assert (folder / f"{script}.py").read_bytes() == (ROOT / f"{script}.py").read_bytes()
    assert rows(folder)[0]["charts/learning_rate"] == pytest.approx(args.learning_rate)
    if script.endswith("_jax"):
        (whole,) = train(script, tmp_path / "whole")
        assert weights(folder) == weights(whole) and rows(folder) == rows(whole)

    files = contents(folder)
    train(script, output, "--capture-video")
    assert "Already finished" in capsys.readouterr().out and files.items() < contents(folder).items()
    with importlib.import_module("imageio.v2").get_reader(folder / "video.mp4") as video:
        frames = list(video.iter_data())
    assert len(frames) > 3 and (frames[0] != frames[-1]).any()


def test_a_finished_run_of_format_1_is_skipped_and_loads(script, format_1, tmp_path, capsys):
    shutil.copytree(format_1 / "finished" / script, tmp_path / "runs")
    (folder,), files = folders(tmp_path / "runs"), contents(tmp_path / "runs")
    assert train(script, tmp_path / "runs", AS_FORMAT_1.get(script, "")) == [folder]
    assert "Already finished" in capsys.readouterr().out
    again = load(script, folder, tmp_path / "again")
    assert read(again, "result")["eval_returns"] == pytest.approx(read(folder, "result")["eval_returns"], abs=1e-5)
    assert read(again, "config")["parent"] == read(folder, "config") and contents(tmp_path / "runs") == files


def test_an_interrupted_run_of_format_1_resumes(script, format_1, tmp_path, monkeypatch):
    module = importlib.import_module(script)
    shutil.copytree(format_1 / "interrupted" / script, tmp_path / "runs")
    (folder,), (unbroken,) = folders(tmp_path / "runs"), folders(format_1 / "finished" / script)
    checkpoint = module.decode_checkpoint((folder / "checkpoint").read_bytes())
    before = (folder / "metrics.jsonl").read_bytes().splitlines()

    saved = []
    monkeypatch.setattr(module.Run, "save_checkpoint", lambda run, state: saved.append(module.to_bytes(state)))
    flags = "" if script.endswith("_jax") else f"{AS_FORMAT_1.get(script, '')} --checkpoint-every 0"
    assert train(script, tmp_path / "runs", flags) == [folder]
    assert (folder / "metrics.jsonl").read_bytes().splitlines()[:9] == before[:9] and len(rows(folder)) == 12

    if script.endswith("_jax"):  # it ends where the release that stored it did
        ours, theirs = (module.named_arrays(module.decode_weights(weights(x))) for x in (folder, unbroken))
        for name in theirs:
            np.testing.assert_allclose(ours[name], theirs[name], atol=2e-5)
        assert read(folder, "result")["eval_returns"] == pytest.approx(read(unbroken, "result")["eval_returns"])
        key_then = module.final_key(module.Parent(tmp_path, read(folder, "config") | {"total_timesteps": 9 * 64}, b""))
        np.testing.assert_array_equal(key_then, checkpoint.state[".key"])
    else:  # it plays new episodes, but one iteration of four steps later it has the stored weights and Adam's count
        later = module.decode_weights(saved[0])
        for name, stored in checkpoint.state["agent"].items():
            np.testing.assert_allclose(later["agent"][name], stored, atol=4 * parse(script).learning_rate)
        adam = later["optimizer"]
        assert (adam["state"][0]["step"] if "state" in adam else adam["actor.bias.step"]) == 10 * 4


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
    "--total-timesteps 0",
    "--eval-episodes 0",
    "--eval-episodes 1e9",
    "--update-epochs 1e9",
    "--num-seeds 2000",
    "--num-envs 1e9 --total-timesteps 1e12",
    "--num-envs 8000 --num-steps 1e5 --total-timesteps 1e12",
    "--tau 0",
    "--m 0",
    "--m -1",
    "--m nan",
    "--m inf",
    "--m",
    "--load nowhere",
    "--same-code-as relased",
]


def test_bad_flags_are_named_and_leave_nothing_behind(script, tmp_path, capsys, monkeypatch):
    monkeypatch.delattr(importlib.import_module(script), "compile_to_fit" if script.endswith("_jax") else "train")
    known = asdict(parse(script))
    bad = [flags for flags in BAD if flags.split()[0][2:].replace("-", "_") in known]
    bad += ["--minibatch-size 7"] * ("num_envs" in known) + ["--minibatch-size 1"] * ("pqn" not in script)
    bad += ["--m 2 --algo ppo_q"] * ("m" in known and "algo" in known)
    for flags in bad:
        assert flags.split()[0] in refusal(capsys, train, script, tmp_path, flags), flags
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    assert "--output-dir" in refusal(capsys, train, script, tmp_path / "file")


def test_flags_as_a_wandb_sweep_spells_them(script):
    args = parse(script, "--learning_rate=1e-3 --total_timesteps=1000000.0 --track=True --capture_video=False")
    assert (args.learning_rate, args.total_timesteps, args.track, args.capture_video) == (1e-3, 10**6, True, False)
    if hasattr(args, "anneal_lr"):
        assert [parse(script, f"--anneal_lr={value}").anneal_lr for value in (False, True)] == [False, True]


def test_scripts_import_without_optional_modules_and_leave_jax_unstarted():
    """`main` turns off JAX's preallocation of the GPU, which it can do only before the backend starts."""
    check = f"""
import sys
sys.modules.update(dict.fromkeys(["fcntl", "wandb", "rliable", "imageio_ffmpeg"]))
import {", ".join(TINY)}, bandits, landscapes, jax._src.xla_bridge as bridge
assert not bridge.backends_are_initialized()
"""
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)
