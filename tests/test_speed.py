import importlib
from pathlib import Path

import pytest
import speed
from helpers import SMALL, TINY


def test_speed_reports_a_real_command(capsys):
    speed.main(["reppo_atari_envpool.py", *SMALL.split(), "--num-envs", "2", "--total-timesteps", "128"])
    row = dict(zip(speed.COLUMNS, capsys.readouterr().out.splitlines()[2].strip("| ").split(" | "), strict=True))
    assert 0 < float(row["start-up s"]) < float(row["whole s"]) and float(row["RAM GB"]) > 0.1
    assert "% of" in row["of bare emulator"]


@pytest.mark.parametrize("has_gpu", [False, True])
def test_each_devices_commands_parse_and_cover_lone_and_batched_runs(has_gpu, monkeypatch):
    monkeypatch.setattr(speed, "has_gpu", lambda: has_gpu)
    commands = [(Path(script).stem, flags) for script, *flags in speed.choose_commands([])]
    parsed = [importlib.import_module(script).parse_args(flags) for script, flags in commands if script in TINY]
    assert all(args.num_iterations >= 2 for args in parsed)
    assert {getattr(args, "num_seeds", 1) > 1 for args in parsed if "minatar" in args.env_id} == {False, True}


def test_a_failed_command_is_shown_and_stops_no_other(tmp_path, capsys, monkeypatch):
    (tmp_path / "bad.py").write_text("raise SystemExit('no luck')")
    (tmp_path / "good.py").touch()
    monkeypatch.setattr(speed, "choose_commands", lambda _: [[str(tmp_path / x)] for x in ("bad.py", "good.py")])
    with pytest.raises(SystemExit, match="no luck"):
        speed.main([])
    assert "good.py" in capsys.readouterr().out
