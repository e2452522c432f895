"""The Gymnasium script on environments as people write them."""

import json
import os
import random
import re
import shlex
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from helpers import ROOT, SMALL, contents, edited, folders, load, read, refusal, rows, train, weights

import reppo_gymnasium as script

GYM = "reppo_gymnasium"
DEFAULT_SIZES = "--num-envs 8 --num-steps 128 --minibatch-size 128 --update-epochs 4 --eval-max-steps 500"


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
    args = script.Args(
        env_id=env_id, num_envs=2, num_steps=7, minibatch_size=7, normalize_obs=False, normalize_reward=False
    )
    agent = script.make_agent(args)
    agent.critic = torch.nn.Linear(3, 2, bias=False)
    agent.critic.weight.data[:] = torch.tensor([1, 0, 0])  # Q is the count
    games = script.Games(1, 0, args)
    (steps, episodes), (later, _) = (script.rollout(agent, games, args) for _ in range(2))
    returns = script.make_samples(steps, 1.2, args).returns.view(7, 2)
    assert steps.obs[:, 0, 0].tolist() == [0, 1, 2, 3, 0, 1, 2] and episodes == [(3, 3)] * 4
    assert steps.valid[:, 0].tolist() == [1, 1, 1, 0, 1, 1, 1] and later.valid[:2, 0].tolist() == [0, 1]
    assert returns[[2, 6], 0].tolist() == pytest.approx([last_return] * 2)


def test_evaluation_ends_without_a_time_limit(tmp_path):
    result = read(train("reppo_gymnasium", tmp_path, "--env-id Endless-v0")[0], "result")
    assert result["eval_returns"] == [40] * 3 and result["eval_capped"] == 3


def test_running_statistics_equal_numpys():
    batches = [np.random.default_rng(size).normal([5, -1e6], [1e-3, 300], (size, 2)) for size in (1, 7, 100)]
    statistics = script.RunningStatistics(2)
    for batch in batches:
        statistics.add(torch.from_numpy(batch))
    np.testing.assert_allclose(statistics.mean, np.vstack(batches).mean(0), rtol=1e-6)
    np.testing.assert_allclose(statistics.std, np.vstack(batches).std(0), rtol=1e-6)
    np.testing.assert_array_equal(statistics.largest, abs(np.vstack(batches)).max(0))


def rescaled_cartpole(obs_unit, reward_unit):
    env = gym.make("CartPole-v1")
    env = gym.wrappers.TransformObservation(env, lambda x: np.float32(obs_unit) * x, Box(-np.inf, np.inf, (4,)))
    return gym.wrappers.TransformReward(env, lambda reward: reward_unit * reward)


gym.register("Rescaled-v0", rescaled_cartpole)


def test_units_do_not_matter_and_returns_are_logged_in_the_tasks_own(tmp_path):
    """Powers of two change no rounding, so the runs must agree exactly."""
    (plain,) = train(GYM, tmp_path / "plain")
    for obs_unit, reward_unit in ([2**20, 1, 2**-30, 8], 2**20), (2**-40, 2**-40):
        keywords = json.dumps({"obs_unit": obs_unit, "reward_unit": reward_unit})
        (scaled,) = train(GYM, tmp_path / str(reward_unit), f"--env-id Rescaled-v0 --env-kwargs '{keywords}'")
        for ours, theirs in zip(rows(scaled), rows(plain), strict=True):
            assert ours == {name: x * reward_unit if name.endswith("return") else x for name, x in theirs.items()}


class Cue(gym.Env):
    """One of three cues is shown, and naming it earns 1. The best return is 10."""

    observation_space = Box(0, 1, (3,))
    action_space = Discrete(3)

    def draw(self):
        return int(self.np_random.integers(3))

    def show(self):
        return np.eye(3, dtype=np.float32)[self.cue]

    def info(self):
        return {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue = 0, self.draw()
        return self.show(), self.info()

    def step(self, action):
        assert self.action_space.contains(action) and type(action) is self.action_space.dtype.type
        reward = float(action - self.action_space.start == self.cue)
        self.t, self.cue = self.t + 1, self.draw()
        return self.show(), reward, self.t == 10, False, self.info()


class Pascals(Cue):
    observation_space = Box(0, 2e5, (2,), np.float64)

    def show(self):
        return np.array([101_325.0 + 5 * self.cue, 0.1])


class NoisyPicture(Cue):
    observation_space = Dict(picture=Box(0, 255, (16, 16, 3), np.uint8), cue=Discrete(3))

    def show(self):
        return {"picture": self.np_random.integers(100, 140, (16, 16, 3), dtype=np.uint8), "cue": self.cue}


class CueInThePicture(Cue):
    observation_space = Tuple([Box(0, 255, (9, 9), np.uint8), Dict(noise=Box(-1e4, 1e4, (1,)), bits=MultiBinary(2))])

    def show(self):
        picture = np.uint8(200 * (np.arange(81).reshape(9, 9) // 27 == self.cue))
        return picture, {"noise": np.float32(self.np_random.uniform(-1e4, 1e4, 1)), "bits": np.int8([0, 1])}


class ShiftedActions(Cue):
    action_space = Discrete(3, start=2, dtype=np.int32)


class AnyInfo(Cue):
    def info(self):
        return {"moves": np.arange(2 + self.cue), "note": [None, {"a": 1}, "text"][self.cue], "illegal": self.t}


class MaskInInfo(Cue):
    def legal(self):
        return [(action != (self.cue + 1) % 3) and self.t < 10 for action in range(3)]  # none at the end

    def info(self):
        return {"action_mask": np.int8(self.legal())}

    def step(self, action):
        assert self.legal()[action], "illegal action"
        return super().step(action)


class MaskByMethod(MaskInInfo):
    action_masks = MaskInInfo.legal
    info = Cue.info


class GlobalRandom(Cue):
    def draw(self):
        return (np.random.randint(3) + random.randrange(3) + int(torch.randint(3, ()))) % 3


class OneClient(Cue):
    metadata = {"render_modes": ["rgb_array"]}
    clients = 0

    def __init__(self, render_mode=None):
        assert OneClient.clients == 0, "the simulator already has a client"
        OneClient.clients = 1

    def render(self):
        return np.full((16, 16, 3), 100 * self.cue, np.uint8)

    def close(self):
        OneClient.clients = 0


class NoRenderModes(Cue):
    metadata = {"render_modes": None}


class ShortMask(Cue):
    def info(self):
        return {"action_mask": [1, 1]}


class Ragged(Cue):
    observation_space = gym.spaces.Sequence(Discrete(3))


class Aliased(gym.Env):
    """Tiles that look alike, with the controls swapped on the second. Only a stochastic policy gets out."""

    observation_space, action_space = Discrete(1), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.tile = 0
        return 0, {}

    def step(self, action):
        self.tile = max(0, self.tile + (1 if action != (self.tile == 1) else -1))
        return 0, float(self.tile == 3), self.tile == 3, False, {}


for task in Aliased, MaskByMethod, *Cue.__subclasses__():
    gym.register(f"{task.__name__}-v0", task, disable_env_checker=True)


@pytest.mark.parametrize(
    ("task", "flags"),
    [
        ("Pascals", ""),
        ("NoisyPicture", "--total-timesteps 2e4 --eval-episodes 50"),
        ("CueInThePicture", ""),
        ("ShiftedActions", "--algo ppo_q"),
        ("AnyInfo", "--algo ppo_v"),
        ("MaskInInfo", "--m 1"),
        ("MaskByMethod", "--m 0.9"),
    ],
)
def test_it_learns_and_its_saved_weights_score_the_same(task, flags, tmp_path):
    (folder,) = train(GYM, tmp_path, f"--env-id {task}-v0 {DEFAULT_SIZES} --total-timesteps 12e3 {flags}")
    assert read(folder, "result")["eval_return"] == read(load(GYM, folder, tmp_path), "result")["eval_return"] == 10


@pytest.mark.parametrize("m", [0.9, 1, 1.4])
def test_with_a_mask_the_advantage_is_that_of_the_legal_actions_alone(m):
    torch.manual_seed(0)
    q, logits, returns = torch.randn(300, 6), 3 * torch.randn(300, 6), 2 * torch.randn(300)
    action = torch.randint(6, (300,))
    illegal = (torch.rand(300, 6) < 0.6).scatter(1, action[:, None], False)
    probs = logits.masked_fill(illegal, -1e9).softmax(-1)
    masked = script.remax_advantage(returns, q, probs, action, m, illegal)
    for i, legal in enumerate(~illegal):
        place = legal[: action[i]].sum()
        reduced = script.remax_advantage(returns[[i]], q[[i]][:, legal], probs[[i]][:, legal], place[None], m)
        assert masked[i].item() == pytest.approx(reduced.item(), abs=2e-5)
    without_mask = script.remax_advantage(returns, q, probs, action, m)
    assert (~illegal).sum(1).min() == 1 and (masked - without_mask).abs().max() > 1e-3


@pytest.mark.parametrize(("brightest", "unit", "is_centred"), [(255, 255, False), (1, 1, False), (2, 1, True)])
def test_a_picture_keeps_its_zero_and_a_grid_of_codes_is_centred(brightest, unit, is_centred):
    pixel, number = torch.tensor([0.0, brightest]), torch.tensor([300.0, 304.0])
    obs = torch.stack([pixel, number], 1)
    scale = script.ObservationScale(2)
    scale.update(obs, is_pixel=torch.tensor([True, False]))
    assert scale(obs).T.tolist() == [((pixel - is_centred * pixel.mean()) / unit).tolist(), [-1, 1]]


def test_minigrid_as_it_comes(tmp_path):
    flags = f"--env-id minigrid:MiniGrid-Empty-5x5-v0 {DEFAULT_SIZES} --total-timesteps 1e4"
    (folder,) = train(GYM, tmp_path, flags)
    assert read(folder, "result")["eval_return"] > 0.9 and read(folder, "config")["code"] == "released"


def test_global_generators_repeat_however_often_it_is_evaluated(tmp_path):
    quiet, other_seed = train(GYM, tmp_path / "a", "--env-id GlobalRandom-v0 --num-seeds 2")
    (busy,) = train(GYM, tmp_path / "b", "--env-id GlobalRandom-v0 --eval-every 64 --eval-policy sampled")
    assert weights(quiet) == weights(busy) != weights(other_seed)


def test_a_simulator_with_one_client(tmp_path, capsys):
    flags = "--env-id OneClient-v0 --num-envs 1 --num-steps 64 --num-seeds 2 --eval-every 200 --capture-video"
    for folder in train(GYM, tmp_path, flags):
        assert sum("eval/return" in row for row in rows(folder)) == 4 and (folder / "video.mp4").exists()
    assert OneClient.clients == 0
    assert "--num-envs 1" in refusal(capsys, train, GYM, tmp_path, "--env-id OneClient-v0")
    OneClient.clients = 0


def test_a_policy_that_must_be_stochastic(tmp_path):
    (folder,) = train(GYM, tmp_path, "--env-id Aliased-v0 --eval-max-steps 200")
    sampled = load(GYM, folder, tmp_path, "--total-timesteps 0 --eval-policy sampled")
    assert (read(folder, "result")["eval_return"], read(sampled, "result")["eval_return"]) == (0, 1)


def test_env_kwargs_in_any_spelling_name_one_run(tmp_path):
    keywords = {"map_name": "8x8", "is_slippery": False}
    spellings = ["is_slippery=False map_name=8x8", shlex.quote(json.dumps(keywords)), shlex.quote(repr(keywords))]
    (folder,) = {
        folder for x in spellings for folder in train(GYM, tmp_path, f"--env-id FrozenLake-v1 --env-kwargs {x}")
    }
    assert script.decode_weights(weights(folder))["actor.0.weight"].shape == (64, 8 * 8)
    assert (
        script.parse_keywords(["name=007", "at=(1, 2)", "path=a=b c"])
        == "{'at': (1, 2), 'name': '007', 'path': 'a=b c'}"
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env-id Pendulum-v1", "needs Discrete"),
        ("--env-id no_such_module:Env-v0", "no_such_module"),
        ("--env-id Ragged-v0", "no fixed size"),
        ("--env-id Dies-v0 --capture-video", "rgb_array"),
        ("--env-id NoRenderModes-v0 --capture-video", "rgb_array"),
        ("--env-kwargs colour=red", "colour"),
        ("--env-kwargs {oops", "--env-kwargs"),
        ("--env-id FrozenLake-v1 --env-kwargs map_name=9x9", "9x9"),
    ],
)
def test_unsuitable_environments(flags, message, tmp_path, capsys):
    assert message in refusal(capsys, train, GYM, tmp_path, flags) and not list(tmp_path.iterdir())


def test_a_mask_of_the_wrong_size_is_named(tmp_path, capsys):
    assert "2 entries, for 3 actions" in refusal(capsys, train, GYM, tmp_path, "--env-id ShortMask-v0")


def test_cartpole_improves_and_repeats_exactly(tmp_path):
    first, second = (rows(train(GYM, tmp_path / x, f"{DEFAULT_SIZES} --total-timesteps 12e3")[0]) for x in "ab")
    assert first == second and first[-1]["charts/episodic_return"] > 2 * first[0]["charts/episodic_return"]


def run_command(cwd, flags):
    subprocess.run([sys.executable, ROOT / f"{GYM}.py", *flags.split()], cwd=cwd, check=True, timeout=200)
    return folders(cwd / "runs")


def test_runs_side_by_side_give_the_numbers_that_each_gives_alone(tmp_path):
    together = run_command(tmp_path, f"{SMALL} --m 1.2 1.6 --num-seeds 2")
    (alone,) = train(GYM, tmp_path / "alone", "--m 1.6 --seed 2")
    assert weights(together[3]) == weights(alone) and rows(together[3]) == rows(alone)
    assert len({weights(folder) for folder in together}) == 4


def test_the_guides_environment_learns_and_an_edit_to_it_is_a_new_run(tmp_path):
    (environment,) = re.findall(r"```python\n(import gymnasium.*?)```", (ROOT / "docs/your-task.md").read_text(), re.S)
    module = tmp_path / "guides_module.py"  # a reader of the guide may have saved a my_module.py in the clone
    flags = "--env-id guides_module:MyEnv-v0 --total-timesteps 1e4"
    module.write_text(environment)
    (first,) = run_command(tmp_path, flags)
    files = contents(first)
    module.write_text(environment.replace("float(", "2 * float("))
    (second,) = set(run_command(tmp_path, flags)) - {first}
    assert [read(x, "result")["eval_return"] for x in (first, second)] == [1, 2] and contents(first) == files


def test_a_run_of_format_1_on_ones_own_environment_is_kept_until_that_is_edited(tmp_path, monkeypatch):
    module = tmp_path / "old_task.py"
    module.write_text("import gymnasium\ngymnasium.register('Old-v0', 'gymnasium.envs.classic_control:CartPoleEnv')")
    monkeypatch.syspath_prepend(tmp_path)
    args = script.Args(env_id="old_task:Old-v0", output_dir=str(tmp_path))
    stored = script.Run(args, seed=1, m=1.2).folder
    stored.mkdir()
    (stored / "config.json").write_text('{"format": 1}')
    for age, is_same_run in (-60, True), (60, False):
        os.utime(module, (time.time() + age,) * 2)
        assert (script.make_run(args, seed=1, m=1.2).folder == stored) == is_same_run


def test_the_forking_guides_change_applies_and_logs_its_metric(tmp_path):
    changes = []
    for diff in re.findall(r"```diff\n(.*?)```", (ROOT / "docs/forking.md").read_text(), re.S):
        lines = diff.splitlines(keepends=True)
        changes.append(["".join(line[1:] for line in lines if line[0] != other) for other in "+-"])
    (folder,) = train(GYM, tmp_path / "runs", "--m 4 --final-m 1", edited(GYM, tmp_path, *changes, name="falling_m"))
    assert [row["charts/m"] for row in rows(folder)] == pytest.approx(4 - np.arange(1, 13) / 4)


def test_the_snippet_that_adds_remax_to_another_ppo():
    (snippet,) = re.findall(r"```python\n(probs = .*?)```", (ROOT / "docs/forking.md").read_text(), re.S)
    probs, q, actions, returns = np.array([0.25, 0.75]), np.array([1.0, 3.0]), np.array([0]), np.array([4.0])
    names = {"q": torch.tensor(q)[None], "logits": torch.tensor(probs).log()[None], "actions": torch.tensor(actions)}
    names |= {"returns": torch.tensor(returns), "remax_advantage": script.remax_advantage}
    exec(snippet, names)
    # The rivals are 4 and 3. The return beats the best of 0.2 draws by 1 if they all miss it, and no q beats any.
    assert names["values"].item() == pytest.approx(2.5) and names["advantages"].item() == pytest.approx(0.75**0.2)
