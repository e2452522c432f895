import re
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import ROOT, read, rows, train

import reppo_gymnasium as script


class Counter(gym.Env):
    """Pays 1 a step, with a Dict observation and actions that start at 5."""

    observation_space = gym.spaces.Dict(count=gym.spaces.Box(0, 9, (1, 1)), kind=gym.spaces.Discrete(2))
    action_space = gym.spaces.Discrete(2, start=5)

    def __init__(self, dies_at):
        self.dies_at = dies_at

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = -1
        return self.step(5)[0], {}

    def step(self, action):
        assert action in (5, 6)
        self.count += 1
        return {"count": np.float32([[self.count % 9]]), "kind": 1}, 1.0, self.count == self.dies_at, False, {}


gym.register("Dies-v0", Counter, kwargs={"dies_at": 3})
gym.register("Limited-v0", Counter, max_episode_steps=3, kwargs={"dies_at": -1})
gym.register("Endless-v0", Counter, kwargs={"dies_at": -1})


@pytest.mark.parametrize(("env_id", "last_return"), [("Dies-v0", 1), ("Limited-v0", 1 + 0.99 * 3)])
def test_reset_step_is_masked_and_a_time_limit_bootstraps(env_id, last_return):
    args, agent = script.Args(env_id=env_id, num_envs=2, num_steps=7), script.Agent(*script.sizes(env_id))
    agent.critic = torch.nn.Linear(3, 2, bias=False)
    agent.critic.weight.data[:] = torch.tensor([1, 0, 0])  # Q is the count
    games = script.Games(args, 0)
    (data, episodes), (later, _) = (script.rollout(agent, games, args) for _ in range(2))
    script.fill_targets(data, args)
    assert data.obs[:, 0, 0].tolist() == [0, 1, 2, 3, 0, 1, 2, 3] and episodes == [(3, 3)] * 4
    assert data.valid[:7, 0].tolist() == [1, 1, 1, 0, 1, 1, 1] and later.valid[:2, 0].tolist() == [0, 1]
    assert data.returns[[2, 6], 0].tolist() == pytest.approx([last_return] * 2)


def test_evaluation_ends_without_a_time_limit(tmp_path):
    result = read(train("reppo_gymnasium", tmp_path, "--env-id Endless-v0")[0], "result")
    assert result["eval_returns"] == [40] * 3 and result["eval_capped"] == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env-id Pendulum-v1", "needs Discrete"),
        ("--env-id no_such_module:Env-v0", "no_such_module"),
        ("--env-id minigrid:MiniGrid-Empty-5x5-v0", "cannot be flattened"),
        ("--env-id Dies-v0 --capture-video", "rgb_array"),
    ],
)
def test_unsuitable_environments(flags, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        train("reppo_gymnasium", tmp_path, flags)
    assert not list(tmp_path.iterdir())


def test_cartpole_improves_and_repeats_exactly(tmp_path):
    flags = "--num-envs 8 --num-steps 128 --minibatch-size 128 --update-epochs 4 --total-timesteps 2e4"
    first, second = (rows(train("reppo_gymnasium", tmp_path / name, flags)[0]) for name in "ab")
    assert first == second and first[-1]["charts/episodic_return"] > 2 * first[0]["charts/episodic_return"]


def test_the_examples_in_the_forking_guide(tmp_path):
    environment, advantage = re.findall(r"```python\n(.*?)```", (ROOT / "docs/forking.md").read_text(), re.S)
    (tmp_path / "my_module.py").write_text(environment)
    command = [
        sys.executable,
        ROOT / "reppo_gymnasium.py",
        "--env-id",
        "my_module:MyEnv-v0",
        "--total-timesteps",
        "2e4",
    ]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert read(next((tmp_path / "runs").iterdir()), "result")["eval_return"] == 1

    names = {"q": torch.randn(6, 4), "logits": torch.randn(6, 4), "actions": torch.arange(6) % 4}
    names |= {"returns": torch.randn(6), "remax_advantage": script.remax_advantage}
    exec(advantage, names)
    assert names["advantages"].shape == names["values"].shape == (6,)
