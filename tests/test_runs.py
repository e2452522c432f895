"""The bookkeeping that all training scripts share: a run's identity, --load, damage and stopping."""

import errno
import fcntl
import importlib
import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
from helpers import (
    ROOT,
    SMALL,
    contents,
    edited,
    folders,
    interrupted_at,
    load,
    read,
    refusal,
    rows,
    train,
    wait_for,
    weights,
)

GYM, MINATAR = "reppo_gymnasium", "reppo_minatar_jax"
both_frameworks = pytest.mark.parametrize("script", [GYM, MINATAR])


def test_an_edit_trains_a_new_run_and_a_comment_does_not(tmp_path, capsys):
    output = tmp_path / "runs"
    (original,) = train(GYM, output)
    files = contents(original)
    cosmetic = edited(
        GYM,
        tmp_path / "cosmetic",
        ("        nn.Tanh(),\n", "        (nn.Tanh(\n)),  # my note\n\n"),
        ("Shuffled passes of minibatch steps.", "My own words."),
        ('"greedy"', "'greedy'"),
        ("\n", "\r\n"),
    )
    assert train(GYM, output, module=cosmetic) == [original]

    relu = edited(GYM, tmp_path / "relu", ("nn.Tanh()", "nn.ReLU()"))
    capsys.readouterr()
    _, new = train(GYM, output, module=relu)
    (why,) = (line for line in capsys.readouterr().out.splitlines() if "code differs" in line)
    assert "--same-code-as released" in why and weights(new) != weights(original) and contents(original) == files
    assert "nn.ReLU()" in (new / f"{GYM}.py").read_text() and new.name.endswith(read(new, "config")["code"])
    assert train(GYM, output, module=relu) == train(GYM, output) == [original, new]


def test_same_code_as_carries_on_with_an_interrupted_run(tmp_path):
    first = edited(GYM, tmp_path / "first", ("nn.Tanh()", "nn.ReLU()"))
    with interrupted_at(first, 320):
        train(GYM, tmp_path / "runs", "--checkpoint-every 0", first)
    (folder,) = folders(tmp_path / "runs")
    before = (folder / "metrics.jsonl").read_text().splitlines()[:4]
    second = edited(GYM, tmp_path / "second", ("nn.Tanh()", "nn.ReLU()"), ("gumbel_noise", "noises"))
    assert train(GYM, tmp_path / "runs", f"--same-code-as {read(folder, 'config')['code']}", second) == [folder]
    assert (folder / "metrics.jsonl").read_text().splitlines()[:4] == before and len(rows(folder)) == 12
    assert sorted("noises" in path.read_text() for path in folder.glob("*.py")) == [False, True]


def test_an_edit_while_the_script_starts_is_not_taken_for_the_code_that_runs(tmp_path):
    module = edited(GYM, tmp_path)
    (tmp_path / f"{GYM}.py").write_text("print('edited')")
    (folder,) = train(GYM, tmp_path / "runs", module=module)
    assert read(folder, "config")["code"] == "released" and "nn.Tanh" in (folder / f"{GYM}.py").read_text()


def test_a_folder_that_was_moved_aside_is_left_alone(tmp_path, capsys):
    (folder,) = train(GYM, tmp_path)
    backup = folder.rename(f"{folder}.bak")
    assert train(GYM, tmp_path) == [folder, backup] and "code differs" not in capsys.readouterr().out


def test_a_checkpoint_of_another_network_is_named(tmp_path, capsys):
    for script, layer in (GYM, (" 64", " 32")), (MINATAR, ("nn.Dense(64)", "nn.Dense(8)")):
        with interrupted_at(importlib.import_module(script), 320):
            train(script, tmp_path / script, "--checkpoint-every 0")
        narrow = edited(script, tmp_path / "narrow", layer)
        said = refusal(capsys, train, script, tmp_path / script, "--same-code-as released", narrow)
        assert "checkpoint does not fit" in said


def test_a_module_that_a_fork_imports_is_part_of_its_code(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    codes = []
    for text in "WIDTH = 64", "WIDTH = 64  # a comment", "WIDTH = 32":
        (tmp_path / "my_sizes.py").write_text(text)
        importlib.invalidate_caches()
        codes.append(edited(GYM, tmp_path, ("import tyro", "import my_sizes, tyro"), name="fork").script_code())
    assert codes[0] == codes[1] != codes[2]


def test_settings_and_names_get_their_own_folder_and_incidental_flags_do_not(tmp_path):
    def name(flags="", module=None):
        module = module or importlib.import_module("reppo_atari_envpool")
        return module.Run(module.parse_args(flags.split())).folder.name

    assert name() == name("--track --checkpoint-every 1 --capture-video --output-dir elsewhere --eval-policy greedy")
    fork = edited("reppo_atari_envpool", tmp_path, name="my_fork")
    others = [name(flags) for flags in ("--m 0.9000001", "--seed 2", "--ent-coef 0.01", "--eval-policy sampled")]
    assert len({name(), name(module=fork), name("--exp-name a"), name("--exp-name b"), *others}) == 8
    assert name(module=fork).startswith("Alien-v5__my_fork__m=0.9__seed1")
    assert name("--exp-name ../a/b:c*").startswith("Alien-v5__.._a_b_c___m=0.9")


@both_frameworks
def test_load_evaluates_again_in_another_way_or_trains_on(script, tmp_path, capsys):
    settings = "--m 1.4 --seed 3 --eval-episodes 20 --eval-max-steps 300"
    (parent,) = train(script, tmp_path, settings)
    files, returns = contents(parent), read(parent, "result")["eval_returns"]
    again = load(script, parent, tmp_path)
    assert read(again, "result")["eval_returns"] == returns and len(set(returns)) > 1
    assert weights(again) == weights(parent) and rows(again) == [
        {"global_step": 0, "eval/return": pytest.approx(sum(returns) / 20)}
    ]
    sampled = load(script, f"{parent}/", tmp_path, "--total-timesteps 0 --eval-policy sampled --eval-episodes 25")
    assert len(other := read(sampled, "result")["eval_returns"]) == 25 and other[:20] != returns

    module = importlib.import_module(script)
    child = load(script, parent, tmp_path, "--total-timesteps 128 --learning-rate 1e-5 --algo ppo_q")
    assert read(child, "config")["parent"]["m"] == 1.4 and read(child, "result")["global_step"] == 128
    before, after = (module.decode_weights(weights(folder)) for folder in (parent, child))
    layer = (lambda x: x["actor.2.weight"]) if script == GYM else (lambda x: x["params"]["Dense_1"]["kernel"])
    assert 0 < abs(layer(after) - layer(before)).max() < 1e-4 and contents(parent) == files


@pytest.mark.parametrize(
    ("script", "stored_by", "flags", "message"),
    [
        (GYM, GYM, "--env-id Acrobot-v1", "does not fit"),
        (GYM, "reppo_atari_envpool", "", "other environments"),
        ("reppo_atari_envpool", "reppo_atari_envpool", "--env-id Alien-v5", "does not fit"),
        (MINATAR, MINATAR, "--env-id minatar-asterix", "does not fit"),
        (MINATAR, "pqn_minatar_jax", "", "holds pqn on minatar-breakout, which does not fit"),
        (MINATAR, "reppo_craftax_jax", "", "other environments"),
    ],
)
def test_a_folder_that_does_not_fit_is_refused(script, stored_by, flags, message, format_1, tmp_path, capsys):
    (parent,), (unfinished,) = (folders(format_1 / kind / stored_by) for kind in ("finished", "interrupted"))
    assert message in refusal(capsys, load, script, parent, tmp_path, flags)
    assert "--load" in refusal(capsys, load, script, unfinished, tmp_path, flags) and not list(tmp_path.iterdir())


@both_frameworks
@pytest.mark.parametrize("name", ["checkpoint", "config.json", "result.json", "metrics.jsonl"])
def test_a_truncated_file_is_named_and_the_other_runs_go_on(script, name, tmp_path, capsys):
    if name == "result.json":
        train(script, tmp_path)
    else:
        with interrupted_at(importlib.import_module(script), 640):
            train(script, tmp_path, "--checkpoint-every 0")
    (folder,) = folders(tmp_path)
    os.truncate(folder / name, (folder / name).stat().st_size // 2)
    if name == "metrics.jsonl":  # the run itself goes on too, with a gap in its curves
        train(script, tmp_path, "--num-seeds 2")
        assert f"{folder / name} has lost" in capsys.readouterr().err
        assert [row["global_step"] for row in rows(folder)][-3:] == [640, 704, 768] and len(rows(folder)) < 12
    else:
        assert f"{folder / name} cannot be read" in refusal(capsys, train, script, tmp_path, "--num-seeds 2")
        assert len(rows(folders(tmp_path)[1])) == 12
        (folder / name).unlink()  # as the message says
        train(script, tmp_path, "--num-seeds 2")
    assert [read(x, "result")["global_step"] for x in folders(tmp_path)] == [768, 768]


def test_lost_rows_of_a_finished_run_are_named(tmp_path, capsys):
    (folder,) = train(GYM, tmp_path)
    os.truncate(folder / "metrics.jsonl", (folder / "metrics.jsonl").stat().st_size - 10)
    train(GYM, tmp_path)
    assert "metrics.jsonl has lost 1 rows" in capsys.readouterr().err


@contextmanager
def files_limited_to(size):
    """The kernel then cuts writes short, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@both_frameworks
@pytest.mark.parametrize(("method", "name"), [("log", "metrics.jsonl"), ("save_checkpoint", "checkpoint")])
def test_a_full_disk_leaves_whole_rows_and_the_last_checkpoint(script, method, name, tmp_path, capsys, monkeypatch):
    module = importlib.import_module(script)
    original = getattr(module.Run, method)

    def with_little_room(run, *arguments):
        if run.iteration < 5:
            return original(run, *arguments)
        with files_limited_to((run.folder / "metrics.jsonl").stat().st_size + 50):
            return original(run, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(module.Run, method, with_little_room)
        assert f"{name} cannot be written" in refusal(capsys, train, script, tmp_path, "--checkpoint-every 0")
    (folder,) = folders(tmp_path)
    assert len(rows(folder)) == 5 and not list(folder.glob("partial*"))
    assert module.decode_checkpoint((folder / "checkpoint").read_bytes()).iteration == (5 if method == "log" else 4)
    train(script, tmp_path)
    assert len(rows(folder)) == 12


def test_a_video_is_replaced_only_by_a_whole_one(tmp_path, capsys, monkeypatch):
    module = importlib.import_module(GYM)
    (folder,) = train(GYM, tmp_path, "--capture-video")
    files, record = contents(folder), module.record_video
    with files_limited_to(1000):
        assert "video.mp4 cannot be written" in refusal(capsys, train, GYM, tmp_path, "--capture-video")
    assert contents(folder) == files

    def interrupted(*arguments):
        record(*arguments)
        assert (folder / "video.mp4").read_bytes() == files[folder / "video.mp4"]  # what a kill would leave
        raise KeyboardInterrupt

    monkeypatch.setattr(module, "record_video", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(GYM, tmp_path, "--capture-video")
    assert contents(folder) == files


def test_weights_are_saved_before_the_final_evaluation(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.import_module(GYM), "evaluate", lambda *_: 1 / 0)
    monkeypatch.setattr(importlib.import_module(MINATAR).Batch, "evaluate", lambda *_: 1 / 0)
    for script in GYM, MINATAR:
        with pytest.raises(ZeroDivisionError):
            train(script, tmp_path / script)
    monkeypatch.undo()
    for script in GYM, MINATAR:
        (whole,) = train(script, tmp_path / "whole" / script)
        assert weights(folders(tmp_path / script)[0]) == weights(whole)


@pytest.mark.parametrize("script", [GYM, MINATAR, "reppo_atari_envpool"])
def test_a_run_that_diverges_leaves_a_mark_and_no_result(script, tmp_path, capsys):
    for _ in range(2):
        assert "finite" in refusal(capsys, train, script, tmp_path, "--learning-rate 1e30")
    (folder,) = tmp_path.iterdir()
    assert not (folder / "result.json").exists() and read(folder, "diverged")["global_step"] == 64 * (
        len(rows(folder)) + 1
    )


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_with_no_flock(code, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    (folder,) = train(GYM, tmp_path)
    assert len(rows(folder)) == 12


def test_many_seeds_need_few_open_files(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 15, limits[1]))
    try:
        assert len(train(GYM, tmp_path, "--num-seeds 60 --total-timesteps 64 --eval-episodes 1")) == 60
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_lack_of_memory_is_one_line(tmp_path, capsys, monkeypatch):
    module = importlib.import_module(GYM)
    monkeypatch.setattr(module, "update", lambda *_: module.torch.zeros(2**50))
    assert "ran out of memory" in refusal(capsys, train, GYM, tmp_path / "torch")
    monkeypatch.setattr(importlib.import_module(MINATAR), "device_bytes", lambda: 1000)
    assert "One run needs" in refusal(capsys, train, MINATAR, tmp_path / "jax")


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.parametrize(("script", "stop"), [(GYM, signal.SIGINT), (GYM, signal.SIGKILL), (MINATAR, signal.SIGINT)])
def test_runs_train_side_by_side_and_all_stop_with_their_command(script, stop, tmp_path):
    words = [*SMALL.split(), "--total-timesteps", "1e9", "--num-seeds", "3", "--output-dir", tmp_path]
    process = psutil.Popen([sys.executable, ROOT / f"{script}.py", *words], stderr=subprocess.PIPE, text=True)
    family = [process]
    try:
        wait_for(lambda: sum(path.stat().st_size > 0 for path in tmp_path.glob("*/metrics.jsonl")) >= 2, process)
        family += process.children()
        process.send_signal(stop)
        _, errors = process.communicate(timeout=60)  # which waits for the workers too, as they share the pipe
    finally:
        for member in family:
            if member.is_running():
                member.kill()
    assert process.returncode == -stop and "Traceback" not in errors
