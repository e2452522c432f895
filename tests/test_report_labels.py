"""What tells one method from another, and what each is called."""

import ast
import json

import pytest
from helpers import ROOT
from report_helpers import GYM, PPO, aggregates, labels, make_report, read_csv, write_evaluation, write_run
from reporting.released import INCIDENTAL_FLAGS, SCRIPTS, find_original

EIGHT_FLAGS = {
    "total_timesteps": 3000,
    "learning_rate": 1e-3,
    "num_envs": 8,
    "num_steps": 32,
    "minibatch_size": 64,
    "update_epochs": 2,
    "gamma": 0.95,
    "clip_coef": 0.3,
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_reports_defaults_are_the_scripts(name):
    """If this fails after a change to a script's flags, make the same change in benchmark/reporting/released.py."""
    body = ast.parse((ROOT / f"{name}.py").read_bytes()).body
    constants = {ast.unparse(node.targets[0]): node.value for node in body if isinstance(node, ast.Assign)}
    (args,) = [node for node in body if isinstance(node, ast.ClassDef) and node.name == "Args"]
    defaults = {node.target.id: ast.literal_eval(node.value) for node in args.body if isinstance(node, ast.AnnAssign)}
    if isinstance(defaults.get("m"), tuple):
        (defaults["m"],) = defaults["m"]

    def settings(flags):
        others = (*INCIDENTAL_FLAGS, "env_id", "env_kwargs", "seed", "load", "eval_every")
        return {flag: value for flag, value in flags.items() if flag not in others}

    assert ast.literal_eval(constants["INCIDENTAL_FLAGS"]) == INCIDENTAL_FLAGS
    assert settings(defaults) == SCRIPTS[name].defaults
    assert settings(ast.literal_eval(constants["ADDED_FLAGS"])) == SCRIPTS[name].added_flags
    libraries = ast.literal_eval(constants["LIBRARIES"])
    assert find_original("my_fork", settings(defaults) | {"my_flag": 1}, libraries) == name


def test_the_bonus_is_in_the_label_however_many_flags_changed(tmp_path):
    write_run(tmp_path, **EIGHT_FLAGS)
    write_run(tmp_path, **EIGHT_FLAGS, ent_coef=0.05)
    page = make_report(tmp_path)
    assert labels(page) == ["RePPO m=1.2", "RePPO m=1.2 ent_coef=0.05"]
    assert "All methods have clip_coef=0.3, gamma=0.95, learning_rate=0.001," in page


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ([{"script": "my_ppo", "code": "0123abcd", "m": 1.4, "gamma": 0.9}], ["my_ppo m=1.4 gamma=0.9"]),
        ([{"script": "my_ppo", "code": "0123abcd", **PPO}], ["my_ppo algo=ppo_v"]),
        ([{"script": "my_copy"}], ["my_copy m=1.2"]),
        ([{"script": "fork", "code": "0123abcd", "exp_name": "relu"}], ["relu m=1.2"]),
        ([{"code": "0123abcd"}], ["RePPO m=1.2 code=0123abcd"]),
        (
            [{"script": "fork", "code": "0123abcd"}, {"script": "fork", "code": "4567abcd"}],
            ["fork m=1.2 code=0123abcd", "fork m=1.2 code=4567abcd"],
        ),
        (
            [{"script": "fork", "sizes": [8, 8], "same": 1}, {"script": "fork", "sizes": [8], "same": 1}],
            ["fork m=1.2 sizes=[8,8]", "fork m=1.2 sizes=[8]"],
        ),
        (
            [{"script": "a", "exp_name": "x"}, {"script": "b", "exp_name": "x"}],
            ["x m=1.2 script=a", "x m=1.2 script=b"],
        ),
        ([{"max_grad_norm": 1e30, "vf_coef": 2.0}], ["RePPO m=1.2 max_grad_norm=1e+30 vf_coef=2"]),
        ([{"eval_policy": "sampled"}], ["RePPO m=1.2 eval_policy=sampled"]),
        ([{"learning_rate": 2e-3, "anneal_lr": True, "clip_vloss": False, "gamma": 0.997}], ["RePPO m=1.2 tuned"]),
        ([{"learning_rate": 2e-3, "anneal_lr": True}], ["RePPO m=1.2 anneal_lr=True learning_rate=0.002"]),
    ],
)
def test_labels_beside_plain_reppo(tmp_path, others, expected):
    write_run(tmp_path)
    for config in others:
        write_run(tmp_path, **config)
    assert labels(make_report(tmp_path)) == ["RePPO m=1.2", *expected]


def test_an_experiment_cannot_take_another_methods_label(tmp_path):
    write_run(tmp_path)
    write_run(tmp_path, exp_name="RePPO m=1.2", m=None)
    assert len(aggregates(make_report(tmp_path))) == 2


def test_an_evaluation_on_another_task_says_where_it_was_trained(tmp_path):
    parent = write_run(tmp_path / "parents", **GYM)
    write_evaluation(tmp_path / "runs", parent, 5, env_id="CartPole-v0")
    assert labels(make_report(tmp_path / "runs")) == ["RePPO m=1.2 (trained_on=CartPole-v1)"]


def test_incidental_flags_and_formats_do_not_split_a_method(tmp_path):
    write_run(tmp_path, seed=1, m=1)
    write_run(tmp_path, seed=2, m=1.0, eval_every=1000, track=True, num_seeds=5, same_code_as="released", cores=8)
    old = write_run(tmp_path, seed=3, m=1.0, format=1) / "config.json"
    added = ("exp_name", "code", "load", "parent", "eval_policy", "command", "cores")
    old.write_text(json.dumps({key: value for key, value in json.loads(old.read_text()).items() if key not in added}))
    assert {name: cells[0] for name, cells in aggregates(make_report(tmp_path)).items()} == {"RePPO m=1": "3"}


def test_a_users_text_stays_text(tmp_path):
    write_run(tmp_path, -3.0, **GYM | {"env_id": "@my:Env-v0"}, exp_name="=a|$\\b$ <i>*é*")
    make_report(tmp_path)
    page = (tmp_path / "report/report.md").read_text(encoding="utf-8")
    assert r"| =a\|\$\\b\$ \<i\>\*é\* m=1.2 |" in page
    (row,) = read_csv(tmp_path / "report/scores.csv")
    assert list(row.values())[:4] == ["'=a|$\\b$ <i>*é* m=1.2", "'@my:Env-v0", "1", "-3.0"]


def test_a_setting_that_all_share_is_said_once_though_a_nickname_holds_it(tmp_path):
    table_4 = {"num_steps": 32, "minibatch_size": 128, "update_epochs": 2, "learning_rate": 5e-4, "gae_lambda": 0.65}
    write_run(tmp_path, num_envs=128)
    write_run(tmp_path, like="pqn_minatar_jax", num_envs=128, **table_4)
    page = make_report(tmp_path)
    assert labels(page) == ["RePPO m=1.2", "PQN Table-4"] and "All methods have num_envs=128." in page
