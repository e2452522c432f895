"""PPO on Atari with a Q critic (--algo ppo_q) or a V critic (--algo ppo_v): the baselines for RePPO.

Appendix F of Nishimori et al., "Emergence of Exploration in Policy Gradient Reinforcement Learning via Retrying"
(arXiv 2606.00151), with Table 7 as the defaults. Equation numbers are the paper's.

    python ppo_q_atari_envpool.py --env-id Alien-v5
    python ppo_q_atari_envpool.py --env-id Qbert-v5 --algo ppo_v --ent-coef 0.01

Shapes: T steps of a rollout, E environments, B samples, K actions.
"""

# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "envpool>=1.2.5",
#     "filelock",
#     "imageio[ffmpeg]",
#     "joblib",
#     "numpy",
#     "torch>=2.13",
#     "tqdm",
#     "tyro>=1",
#     "wandb",
# ]
# ///

import argparse
import ast
import ctypes
import errno
import hashlib
import io
import itertools
import json
import math
import os
import platform
import re
import shlex
import shutil
import signal
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from functools import cache, partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, SupportsFloat, TypeVar, get_args, get_origin

SOURCE = Path(__file__).read_bytes()  # before the slow imports, as you may edit this file as soon as it has started

import envpool
import filelock
import joblib
import numpy as np
import torch
import tyro
from envpool.python.protocol import EnvPool
from torch import Tensor, nn
from tqdm import tqdm


def number(kind: type, low: float, high: float) -> tyro.constructors.PrimitiveConstructorSpec:
    """A flag that takes a number from `low` to `high`. A whole number may be written as 1e7."""

    def parse(words: list[str]) -> float:
        value = float(words[0])
        if not low <= value <= high or kind(value) != value:
            raise ValueError(f"expected {'a whole' if kind is int else 'a'} number from {low:g} to {high:g}")
        return kind(value)

    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar=f"{low:g}..{high:g}" if kind is int else "FLOAT",
        instance_from_str=parse,
        is_instance=lambda value: isinstance(value, int | float),
        str_from_instance=lambda value: [str(value)],
    )


# The types of the flags, each with its range.
Count = Annotated[int, number(int, 1, 1_000_000)]
SmallCount = Annotated[int, number(int, 1, 1000)]
LargeCount = Annotated[int, number(int, 1, 1e12)]
Whole = Annotated[int, number(int, 0, 2e9)]
Steps = Annotated[int, number(int, 0, 1e12)]
Positive = Annotated[float, number(float, 1e-30, 1e30)]
NonNegative = Annotated[float, number(float, 0, 1e30)]
Fraction = Annotated[float, number(float, 0, 1)]

MAX_BATCH_SIZE = 2**20  # steps in a rollout, whose frames then take 30 GB


@dataclass(frozen=True)
class Args:
    """Train PPO on an Atari game. The same command again resumes the run."""

    env_id: str = "Alien-v5"  # any envpool Atari id
    algo: Literal["ppo_q", "ppo_v"] = "ppo_q"  # a critic of each action, or of the state
    seed: Whole = 1  # seeds the network, the sampling and the emulators
    total_timesteps: Steps = 10_000_000  # steps of 4 frames, rounded down to whole rollouts; 0 with --load evaluates

    learning_rate: Positive = 2.5e-4  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to 0
    num_envs: Annotated[int, number(int, 1, 8192)] = 128  # games played in parallel
    num_steps: Count = 128  # steps of each game in a rollout
    minibatch_size: Count = 128  # samples in a gradient step
    update_epochs: SmallCount = 4  # passes over each rollout
    gamma: Fraction = 0.99  # discount
    gae_lambda: Fraction = 0.95  # λ of the λ-return
    clip_coef: Positive = 0.1  # PPO's clipping range
    clip_vloss: bool = True  # clip the critic's change too
    norm_adv: bool = True  # normalise advantages in each minibatch
    ent_coef: NonNegative = 0.0  # entropy bonus; the paper's "+Ent" is 0.01
    vf_coef: NonNegative = 0.5  # weight of the critic's loss
    max_grad_norm: Positive = 0.5  # gradients are clipped to this norm

    eval_every: Steps = 1_000_000  # steps between evaluations; 0 = only at the end
    eval_episodes: Count = 8  # whole games in an evaluation
    eval_max_steps: LargeCount = 27_000  # steps after which an evaluation game is cut off
    eval_policy: Literal["greedy", "sampled"] = "greedy"  # take the likeliest action, or sample one as in training

    exp_name: str | None = None  # the method's name in folders, on wandb and in the report
    load: str | None = None  # start from the weights and settings of this run's folder
    same_code_as: str | None = None  # after an edit that changes no result, carry on with the runs of this code
    output_dir: str = "runs"  # the run's folder is made below this one
    checkpoint_every: NonNegative = 60.0  # seconds between checkpoints
    track: bool = False  # mirror the metrics to wandb
    wandb_project_name: str = "reppo"  # project for --track
    wandb_entity: str | None = None  # team or user for --track
    capture_video: bool = False  # record one game of the trained policy

    def __post_init__(self) -> None:
        config = envpool.make_spec(self.env_id).config if self.env_id in envpool.list_all_envs() else None
        if not hasattr(config, "noop_max"):  # an option that only Atari games have
            sys.exit(f"--env-id {self.env_id!r} is not an envpool Atari game, such as Alien-v5 or MsPacman-v5")
        one_rollout = f"one rollout, --num-envs × --num-steps = {self.batch_size}"
        if self.batch_size > MAX_BATCH_SIZE:
            sys.exit(f"The limit is {MAX_BATCH_SIZE} steps in {one_rollout}")
        if self.batch_size % self.minibatch_size:
            sys.exit(f"--minibatch-size {self.minibatch_size} does not divide {one_rollout}")
        only_evaluates = self.load and self.total_timesteps == 0
        if self.num_iterations == 0 and not only_evaluates:
            sys.exit(f"--total-timesteps {self.total_timesteps} is less than {one_rollout}")
        if self.minibatch_size == 1 and self.norm_adv:
            sys.exit("--minibatch-size 1 learns nothing, because one advantage normalises to 0")

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def num_iterations(self) -> int:
        return self.total_timesteps // self.batch_size


# ---- The method ----


class Rollout(NamedTuple):
    """T steps of E environments. `log_probs` and `q` have one more row, for the observation after the last step."""

    obs: Tensor  # (T, E, ...)
    action: Tensor  # (T, E)
    log_probs: Tensor  # (T + 1, E, K)
    q: Tensor  # (T + 1, E, K)
    reward: Tensor
    terminated: Tensor  # the action ended the episode, and not by the time limit
    done: Tensor  # the action ended the episode
    valid: Tensor  # false on the step after a done, which only resets the environment and ignores its action


def lambda_returns(steps: Rollout, value: Tensor, args: Args) -> Tensor:
    """λ-returns (T, E) from values (T + 1, E). After a time limit, value[t + 1] is that of the last observation."""
    discount = args.gamma * ~steps.terminated
    trace = args.gae_lambda * ~steps.done
    one_step_part = steps.reward + discount * (1 - trace) * value[1:]
    decay = discount * trace
    returns = torch.cat([one_step_part, value[-1:]])
    for t in reversed(range(len(decay))):
        returns[t].addcmul_(decay[t], returns[t + 1])  # returns[t] += decay[t] × returns[t + 1]
    return returns[:-1]


class Samples(NamedTuple):
    """What the loss learns from: (T × E, ...) for a rollout, and (B, ...) for a minibatch."""

    obs: Tensor
    action: Tensor
    log_prob: Tensor  # of the action, when it was taken
    value: Tensor  # the action's Q, at that time
    returns: Tensor
    advantage: Tensor
    valid: Tensor


def make_samples(steps: Rollout, args: Args) -> Samples:
    """The returns and advantages of a rollout."""
    value = (steps.log_probs.exp() * steps.q).sum(-1)  # V = Σ_a π_a q_a
    returns = lambda_returns(steps, value, args).flatten()
    action = steps.action.flatten()
    log_probs = steps.log_probs[:-1].flatten(0, 1)
    q = steps.q[:-1].flatten(0, 1)
    advantage = returns - value[:-1].flatten()
    return Samples(
        obs=steps.obs.flatten(0, 1),
        action=action,
        log_prob=at_action(log_probs, action),
        value=at_action(q, action),
        returns=returns,
        advantage=advantage,
        valid=steps.valid.flatten(),
    )


def ppo_loss(logits: Tensor, q: Tensor, samples: Samples, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """PPO's clipped losses on the valid samples of a minibatch, Eqs. 11 and 12: the total, and the parts to log.

    Each part is a scalar tensor. On a GPU this function is recorded once, so it cannot use `.item()` or `if tensor`.
    """
    weight = samples.valid / samples.valid.sum().clamp(min=1)  # so a weighted sum is a mean over the valid samples
    advantage = samples.advantage
    if args.norm_adv:
        advantage = advantage - (weight * advantage).sum()
        advantage = advantage / ((weight * advantage**2).sum().sqrt() + 1e-8)
    log_probs = logits.log_softmax(-1)
    log_ratio = at_action(log_probs, samples.action) - samples.log_prob
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.minimum(ratio * advantage, clipped_ratio * advantage)

    value = at_action(q, samples.action)
    error = (value - samples.returns) ** 2
    if args.clip_vloss:
        clipped_value = samples.value + (value - samples.value).clamp(-args.clip_coef, args.clip_coef)
        error = torch.maximum(error, (clipped_value - samples.returns) ** 2)

    entropy = -(log_probs.exp() * log_probs).sum(-1)
    loss = policy_loss + args.vf_coef / 2 * error
    if args.ent_coef:
        loss = loss - args.ent_coef * entropy
    with torch.no_grad():
        metrics = {
            "losses/policy_loss": weight @ policy_loss,
            "losses/value_loss": weight @ error / 2,
            "losses/entropy": weight @ entropy,
            "losses/approx_kl": weight @ (ratio - 1 - log_ratio),
            "losses/clipfrac": weight @ (ratio != clipped_ratio).float(),
        }
    return (weight * loss).sum(), metrics


def at_action(values: Tensor, action: Tensor) -> Tensor:
    """values[i, action[i]]. (B, K), (B,) -> (B,)"""
    return values.gather(1, action.unsqueeze(1)).squeeze(1)


def explained_variance(samples: Samples) -> float:
    """1 for a perfect critic, and 0 for one that is no better than a constant."""
    returns = samples.returns[samples.valid]
    error = returns - samples.value[samples.valid]
    return float(1 - error.var() / returns.var()) if len(returns) > 1 else math.nan


# ---- The network ----


class Agent(nn.Module):
    """The Nature CNN: uint8 frames (B, 4, 84, 84) -> logits (B, K) and Q-values (B, K)."""

    def __init__(self, num_actions: int, algo: str = "ppo_q") -> None:
        super().__init__()
        self.mixed_precision = False  # bfloat16 in the trunk. Parameters, heads and the method stay in float32
        self.trunk = nn.Sequential(
            orthogonal(FirstLayer()),
            nn.ReLU(inplace=True),
            orthogonal(nn.Conv2d(32, 64, kernel_size=4, stride=2)),
            nn.ReLU(inplace=True),
            orthogonal(nn.Conv2d(64, 64, kernel_size=3)),
            nn.Flatten(),
            nn.ReLU(),
            orthogonal(nn.Linear(64 * 7 * 7, 512)),
            nn.ReLU(inplace=True),
        )
        self.trunk.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.actor = orthogonal(nn.Linear(512, num_actions), gain=0.01)
        self.critic = orthogonal(nn.Linear(512, 1 if algo == "ppo_v" else num_actions), gain=1.0)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        # A CUDA graph cannot use autocast's cache.
        with torch.autocast(obs.device.type, torch.bfloat16, enabled=self.mixed_precision, cache_enabled=False):
            hidden = self.trunk(obs).float()
        logits = self.actor(hidden)
        return logits, self.critic(hidden).expand_as(logits)  # V is a Q that is the same for every action


def make_agent(args: Args) -> Agent:
    hardware = choose_hardware()
    agent = Agent(num_actions=envpool.make_spec(args.env_id).action_space.n, algo=args.algo)
    agent.mixed_precision = hardware.has_bfloat16
    return agent.to(hardware.device)


def orthogonal(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


class FirstLayer(nn.Conv2d):
    """An 8×8 convolution of stride 4 on frames / 255.

    That equals a 2×2 convolution on 4×4 patches of the frames, which is faster in bfloat16. The weight has that shape.
    """

    def __init__(self) -> None:
        super().__init__(in_channels=4 * 4 * 4, out_channels=32, kernel_size=2)

    def forward(self, obs: Tensor) -> Tensor:
        weight = self.weight / 255  # cheaper than scaling every frame
        if torch.is_autocast_enabled(obs.device.type):
            return nn.functional.conv2d(patches(obs).bfloat16(), weight, self.bias)  # bfloat16 holds 0..255 exactly
        frames = obs.to(torch.float32, memory_format=torch.channels_last)
        return nn.functional.conv2d(frames, nn.functional.pixel_shuffle(weight, 4), self.bias, stride=4)


def patches(obs: Tensor) -> Tensor:
    """A fast `pixel_unshuffle(obs, 4)` whose result is channels-last. (B, 4, 84, 84) -> (B, 64, 21, 21)"""
    words = obs.contiguous().view(torch.int32)  # the four pixels of a patch's row move as one number
    words = words.reshape(-1, 4, 21, 4, 21)  # sample, frame, y, row in the patch, x
    words = words.permute(0, 2, 4, 1, 3).reshape(-1, 21, 21, 16)  # sample, y, x, frame and row
    return words.view(torch.uint8).permute(0, 3, 1, 2)


# ---- The environment ----


def env_seeds(seed: int, start: int, count: int) -> list[int]:
    """Seeds for a run's environments. Training counts up from 0, and evaluation stays below it."""
    stride = 1_327_217_885  # 2³¹ over the golden ratio, which keeps the ranges of different runs far apart
    return [(seed * stride + i) % 2**31 for i in range(start, start + count)]


class Episode(NamedTuple):
    score: float
    length: float


def episode_metrics(episodes: list[Episode]) -> dict[str, float]:
    if not episodes:
        return {}
    return {
        "charts/episodic_return": float(np.mean([episode.score for episode in episodes])),
        "charts/episodic_length": float(np.mean([episode.length for episode in episodes])),
    }


def make_envs(args: Args, seeds: list[int], **options: object) -> EnvPool:
    return envpool.make(
        args.env_id,
        env_type="gymnasium",
        num_envs=len(seeds),
        seed=seeds,
        num_threads=min(len(seeds), joblib.cpu_count()),  # envpool's own count ignores the cores that are allotted
        episodic_life=True,  # a lost life ends an episode, though not the game
        reward_clip=True,  # info["reward"] stays raw
        repeat_action_probability=0.1,  # the paper's "sticky actions": a frame may repeat the last frame's action
        **options,
    )


def is_game_over(info: dict[str, np.ndarray], truncated: np.ndarray) -> np.ndarray:
    return info["terminated"].astype(bool) | truncated  # the step's own `terminated` may be only a lost life


class Pool:
    """The training games that fill some columns of a rollout. Frames are stacked here, to spare the emulator."""

    def __init__(self, seeds: list[int], columns: slice, agent: Agent, args: Args) -> None:
        self.envs = make_envs(args, seeds[columns], stack_num=1)
        self.columns = columns
        self.device = choose_hardware().device
        frame, _ = self.envs.reset()
        self.obs = torch.from_numpy(frame).to(self.device).repeat(1, 4, 1, 1)
        self.done = np.zeros(len(frame), bool)
        self.game_over = np.zeros(len(frame), bool)
        self.score = np.zeros(len(frame))
        self.length = np.zeros(len(frame))
        self.act = cuda_graph(lambda: act(agent, self.obs))

    def receive(self, steps: Rollout, t: int) -> list[Episode]:
        """Wait for the emulator's step t, and store it. Returns the whole games that it ended, with raw scores."""
        frame, reward, terminated, truncated, info = self.envs.recv()
        frame = torch.from_numpy(frame).to(self.device)
        is_new_game = torch.from_numpy(self.game_over).to(self.device)[:, None, None, None]
        shifted = torch.cat([self.obs[:, 1:], frame], 1)
        self.obs.copy_(torch.where(is_new_game, frame, shifted))  # in place, where the CUDA graph reads it

        valid = ~self.done
        self.done = terminated | truncated
        steps.reward[t, self.columns] = torch.from_numpy(reward)
        steps.terminated[t, self.columns] = torch.from_numpy(terminated)
        steps.done[t, self.columns] = torch.from_numpy(self.done)
        steps.valid[t, self.columns] = torch.from_numpy(valid)

        self.score += info["reward"]
        self.length += valid
        self.game_over = is_game_over(info, truncated)
        games = [Episode(score=self.score[i], length=self.length[i]) for i in np.flatnonzero(self.game_over)]
        self.score[self.game_over] = 0
        self.length[self.game_over] = 0
        return games


def make_pools(agent: Agent, iterations_done: int, args: Args) -> list[Pool]:
    """An emulator cannot be saved, so a resumed run plays new games, and samples its actions from a new seed too."""
    seeds = env_seeds(args.seed, start=iterations_done * args.num_envs, count=args.num_envs)
    torch.manual_seed(seeds[0])
    size = math.ceil(args.num_envs / choose_hardware().num_pools)
    return [Pool(seeds, slice(start, start + size), agent, args) for start in range(0, args.num_envs, size)]


# ---- Training and evaluation ----


@torch.no_grad()
def act(agent: Agent, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Sampled actions, log-probabilities and Q-values."""
    logits, q = agent(obs)
    gumbel_noise = -torch.empty_like(logits).exponential_().log()
    action = (logits + gumbel_noise).argmax(-1)  # a sample of the softmax, for which a GPU need not wait on the host
    return action, logits.log_softmax(-1), q


def empty_rollout(args: Args) -> Rollout:
    zeros = partial(torch.zeros, device=choose_hardware().device)
    shape = (args.num_steps, args.num_envs)
    shape_by_action = (args.num_steps + 1, args.num_envs, envpool.make_spec(args.env_id).action_space.n)
    return Rollout(
        obs=zeros(*shape, 4, 84, 84, dtype=torch.uint8),
        action=zeros(shape, dtype=torch.long),
        log_probs=zeros(shape_by_action),
        q=zeros(shape_by_action),
        reward=zeros(shape),
        terminated=zeros(shape, dtype=torch.bool),
        done=zeros(shape, dtype=torch.bool),
        valid=zeros(shape, dtype=torch.bool),
    )


def rollout(pools: list[Pool], steps: Rollout, args: Args) -> list[Episode]:
    """Overwrite `steps` with the next T steps. Returns the games that ended."""
    games = []
    for t in progress(range(args.num_steps + 1), "playing"):
        for pool in pools:  # while the network acts for one pool, the other's emulators run
            if t > 0:
                games += pool.receive(steps, t - 1)
            action, log_probs, q = pool.act()
            steps.log_probs[t, pool.columns] = log_probs
            steps.q[t, pool.columns] = q
            if t < args.num_steps:
                pool.envs.send(action.cpu().numpy())
                steps.obs[t, pool.columns] = pool.obs
                steps.action[t, pool.columns] = action
    return games


def learning_rate(iteration: int, args: Args) -> float:
    """The rate in an iteration, counted from 1."""
    remaining = 1 - (iteration - 1) / args.num_iterations if args.anneal_lr else 1.0
    return args.learning_rate * remaining


class Learner:
    """Adam's steps on the PPO loss. On a GPU a step is one CUDA graph, so its inputs are only ever changed in place."""

    def __init__(self, agent: Agent, empty_samples: Samples, args: Args) -> None:
        hardware = choose_hardware()
        self.agent = agent
        self.args = args
        self.samples = empty_samples
        self.indices = torch.zeros(args.minibatch_size, dtype=torch.long, device=hardware.device)
        self.rate = torch.tensor(args.learning_rate, device=hardware.device)
        self.optimizer = torch.optim.Adam(
            agent.parameters(), self.rate, eps=1e-5, fused=True, capturable=self.rate.is_cuda
        )
        self.loss = compile_if_possible(self.minibatch_loss) if hardware.compile_loss else self.minibatch_loss
        # `cuda_graph`, further down, takes some real steps. No sample is valid yet, so they move only Adam's count.
        self.step = cuda_graph(self.gradient_step)
        for tensor in self.adam_state().values():
            tensor.zero_()

    def minibatch_loss(self) -> tuple[Tensor, dict[str, Tensor]]:
        minibatch = Samples(*[field.index_select(0, self.indices) for field in self.samples])
        logits, q = self.agent(minibatch.obs)
        return ppo_loss(logits, q, minibatch, self.args)

    def gradient_step(self) -> dict[str, Tensor]:
        self.optimizer.zero_grad()
        loss, metrics = self.loss()
        loss.backward()
        grad_norm = nn.utils.clip_grad_norm_(self.agent.parameters(), self.args.max_grad_norm, foreach=True)
        self.optimizer.step()
        return metrics | {"losses/grad_norm": grad_norm}

    def train_epochs(self, samples: Samples, rate: float) -> dict[str, float]:
        """Shuffled passes of minibatch steps. Returns the means of their metrics."""
        for field, new in zip(self.samples, samples, strict=True):
            field.copy_(new)  # `obs` is a view of the rollout's frames in both, so torch has nothing to copy for it
        self.rate.fill_(rate)
        history = []
        for _ in progress(range(self.args.update_epochs), "learning"):
            order = torch.randperm(self.args.batch_size, device=self.indices.device)
            for indices in order.split(self.args.minibatch_size):
                self.indices.copy_(indices)
                metrics = self.step()
                history.append(torch.stack(list(metrics.values())))  # a copy, as the next step overwrites them
        return dict(zip(metrics, torch.stack(history).mean(0).tolist(), strict=True))

    def adam_state(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, parameter in self.agent.named_parameters():
            tensors |= {f"{name}.{part}": tensor for part, tensor in self.optimizer.state[parameter].items()}
        return tensors

    def load_adam_state(self, saved: dict[str, Tensor]) -> None:
        for name, tensor in self.adam_state().items():
            tensor.copy_(saved[name])


def update(learner: Learner, steps: Rollout, iteration: int, args: Args) -> dict[str, float]:
    """Learn from a rollout. Whatever is in the metrics is logged."""
    samples = make_samples(steps, args)
    rate = learning_rate(iteration, args)
    return {
        **learner.train_epochs(samples, rate),
        "losses/explained_variance": explained_variance(samples),
        "charts/learning_rate": rate,
    }


class Evaluation(NamedTuple):
    returns: list[float]  # of each episode
    capped: int  # how many episodes --eval-max-steps cut off
    metrics: dict[str, float]


def eval_action(logits: Tensor, rng: np.random.Generator, args: Args) -> np.ndarray:
    noise = rng.gumbel(size=logits.shape) if args.eval_policy == "sampled" else 0  # argmax then samples the softmax
    return (logits.cpu().numpy() + noise).argmax(-1)


MAX_EVAL_ENVS = 8  # as many as the authors evaluate in
# These games wait for FIRE. envpool presses it as each life starts, but for one frame, which a sticky action can drop.
GAMES_THAT_WAIT = ("Breakout-v5", "DonkeyKong-v5", "YarsRevenge-v5")
FIRE = 1


@torch.no_grad()
def evaluate(agent: Agent, args: Args, add_frame: Callable[[np.ndarray], None] | None = None) -> Evaluation:
    """Play whole games. `add_frame` receives the screens of the first emulator."""
    # Each emulator's share is fixed in advance. Taking the first games to end would favour short ones.
    emulator_of_game = np.arange(args.eval_episodes) % MAX_EVAL_ENVS
    games_left = np.bincount(emulator_of_game)
    seeds = env_seeds(args.seed, start=-MAX_EVAL_ENVS, count=len(games_left))
    max_steps = min(args.eval_max_steps, np.iinfo(np.int32).max)
    envs = make_envs(args, seeds, max_episode_steps=max_steps, render_mode="rgb_array")
    rng = np.random.default_rng(args.seed)

    obs, _ = envs.reset()
    playing = np.arange(len(seeds))  # the emulators with games left
    score = np.zeros(len(seeds))
    steps_in_life = np.zeros(len(seeds), int)
    returns: list[float] = []
    capped = 0
    for _ in progress(itertools.count(), "evaluating"):
        if add_frame:
            add_frame(np.asarray(envs.render())[0])
        logits, _ = agent(torch.from_numpy(obs).to(choose_hardware().device))
        action = eval_action(logits, rng, args)
        if args.env_id in GAMES_THAT_WAIT:
            action[steps_in_life[playing] == 0] = FIRE
        obs, _, terminated, truncated, info = envs.step(action, playing)
        steps_in_life[playing] += 1
        steps_in_life[playing[terminated | truncated]] = -1  # the next step only resets, and then the life starts
        score[playing] += info["reward"]
        capped += int(truncated.sum())

        ended = playing[is_game_over(info, truncated)]
        returns += score[ended].tolist()
        score[ended] = 0
        games_left[ended] -= 1
        obs = obs[games_left[playing] > 0]
        playing = playing[games_left[playing] > 0]
        if len(playing) == 0:
            break
    return Evaluation(returns=returns, capped=capped, metrics={"eval/return": float(np.mean(returns))})


def record_video(weights: dict[str, Tensor], seed: int, args: Args, add_frame: Callable[[np.ndarray], None]) -> None:
    agent = make_agent(args)
    agent.load_state_dict(weights)
    evaluate(agent, replace(args, seed=seed, eval_episodes=1), add_frame)


Item = TypeVar("Item")


def progress(items: Iterable[Item], name: str) -> Iterable[Item]:
    """A second progress bar, shown only on a terminal and only for a loop that takes a while."""
    return tqdm(items, desc=name, delay=2, mininterval=1, leave=False, disable=None)


# ---- What makes it fast on each machine ----


class Hardware(NamedTuple):
    device: torch.device
    name: str
    has_bfloat16: bool
    compile_loss: bool
    num_pools: int


@cache
def choose_hardware() -> Hardware:
    """Every choice that depends on the machine."""
    if torch.cuda.is_available():
        torch.backends.cudnn.benchmark = True
        return Hardware(
            device=torch.device("cuda"),
            name=torch.cuda.get_device_name(),
            has_bfloat16=torch.cuda.is_bf16_supported(including_emulation=False),
            compile_loss=True,
            num_pools=2,
        )
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as reason:  # such as a driver that is too old
        print(f"Using the CPU, as torch has no GPU: {reason}")
    keep_freed_memory()
    capabilities = torch.cpu.get_capabilities()
    return Hardware(
        device=torch.device("cpu"),
        name="cpu",
        has_bfloat16=bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")),
        compile_loss=False,
        num_pools=1,  # a second would only compete with the network for the cores
    )


def keep_freed_memory() -> None:
    """Otherwise glibc gives back each minibatch's activations, and page faults take a quarter of a CPU update."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold = -1  # the names and numbers of malloc.h
        m_mmap_threshold = -3
        ctypes.CDLL(None).mallopt(m_trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(m_mmap_threshold, 2**25)


Loss = Callable[[], tuple[Tensor, dict[str, Tensor]]]


def compile_if_possible(loss: Loss) -> Loss:
    """torch.compile needs a C compiler and Python.h, which slim containers and compute nodes often lack."""
    compiled = torch.compile(loss)
    try:
        total, _ = compiled()
        total.backward()
    except Exception as error:  # Triton and Inductor each fail in their own way
        reason = str(error).strip().partition("\n")[0]
        print(f"Training with an uncompiled loss, which is a little slower, as torch.compile failed: {reason}")
        return loss
    return compiled


def cuda_graph(function: Callable[[], Item]) -> Callable[[], Item]:
    """Try `function` out and, on a GPU, record its kernels as one graph. Replaying that skips Python altogether."""
    if choose_hardware().device.type != "cuda":
        function()
        return function
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):  # the warm-up that torch's manual asks for
            function()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        outputs = function()

    def replay() -> Item:
        graph.replay()
        return outputs

    return replay


# ---- The training loop ----


def train(run: "Run", args: Args) -> None:
    with timed("compile_seconds", run):
        torch.manual_seed(args.seed)
        agent = make_agent(args)
        saved_adam_state = restore(run, agent)  # from --load or a checkpoint
        steps = empty_rollout(args)
        learner = Learner(agent, make_samples(steps, args), args)
        if saved_adam_state:
            learner.load_adam_state(saved_adam_state)
        pools = make_pools(agent, run.iteration, args) if args.num_iterations else []

    for iteration in run.iterations():
        with timed("train_seconds", run):
            games = rollout(pools, steps, args)
            metrics = episode_metrics(games) | update(learner, steps, iteration, args)
        if evaluation_due(iteration, args):  # by --eval-every
            metrics |= evaluate(agent, args).metrics
        run.log(iteration, metrics)
        if run.checkpoint_due():
            run.save_checkpoint({"agent": agent.state_dict(), "optimizer": learner.adam_state()})
    run.save_weights(agent.state_dict())
    run.finish(evaluate(agent, args), peak_gpu_bytes=torch.cuda.max_memory_reserved())


def main(args: Args) -> None:
    run = Run(args)
    check_command([run], args)
    train_run(run, choose_hardware().name)  # calls `train`, unless the run has finished
    conclude([run], args)  # the video, and the exit code


# ---- Bookkeeping: a fork need not read past this line. ----

RELEASED_NAME = "ppo_q_atari_envpool"
RELEASED_CODE = "1ccf40e5"  # the fingerprint of this file in the release, by which it knows that it has been edited
LIBRARIES = ("torch", "envpool", "numpy")
ADDED_FLAGS = {"exp_name": None, "load": None, "eval_policy": "greedy"}  # as stored runs that lack them behaved
VIDEO_FPS = 15
SCRIPT = Path(__file__)
CODE_PATTERN = r"(released|[0-9a-f]{8})(\+[0-9a-f]{8})?"  # the script's code, then that of the user's environment
# These flags say where and how a run is carried out. All others are its settings, and decide which run it is.
INCIDENTAL_FLAGS = (
    "num_seeds",
    "same_code_as",
    "output_dir",
    "checkpoint_every",
    "track",
    "wandb_project_name",
    "wandb_entity",
    "capture_video",
)


def as_switch(word: str) -> str:
    """A wandb sweep writes --anneal_lr=False where tyro reads --no-anneal_lr."""
    name, _, value = word.removeprefix("--").partition("=")
    if isinstance(getattr(Args, name.replace("-", "_"), None), bool):
        return {"true": f"--{name}", "false": f"--no-{name}"}.get(value.lower(), word)
    return word


def parse_args(words: list[str]) -> Args:
    """Read the command line. With --load, the settings of the loaded run are the defaults."""
    words = [as_switch(word) for word in words]
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--load")
    parser.add_argument("--algo")
    given, _ = parser.parse_known_args(words)
    if not given.load:
        return tyro.cli(Args, args=words)

    stored = ADDED_FLAGS | read_parent(given.load).config | {"load": given.load}
    if given.algo not in (None, stored["algo"]):
        stored |= dict.fromkeys(("m", "use_baseline", "replace_q"))  # RePPO's own flags do not suit another algorithm
    defaults: dict = {}
    for field in fields(Args):
        value = stored.get(field.name)
        if field.name in INCIDENTAL_FLAGS or value is None:
            continue
        if get_origin(field.type) is Literal and value not in get_args(field.type):
            continue
        if isinstance(field.default, tuple):
            value = tuple(value) if isinstance(value, list) else (value,)
        defaults[field.name] = value
    return tyro.cli(Args, args=words, default=Args(**defaults))


def short_hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:8]


def outline(node: object) -> object:
    """A syntax tree as plain lists, which are the same whatever the comments, docstrings, layout and Python version."""
    match node:
        case ast.AST():
            parts = {name: outline(part) for name, part in ast.iter_fields(node) if part not in (None, [])}
            return [type(node).__name__, parts]
        case list():
            is_docstring = [isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant) for item in node]
            return [outline(item) for item, skip in zip(node, is_docstring, strict=True) if not skip]
    return repr(node)


def own_files(module: str) -> list[Path]:
    """The source of the package that holds `module`, unless that is part of Python or an installed library."""
    package = module.partition(".")[0]
    spec = None if package in (*sys.stdlib_module_names, "__main__", __name__) else find_spec(package)
    if spec is None:
        return []
    place = Path(next(iter(spec.submodule_search_locations or [str(spec.origin)])))
    if any(place.parent.glob("*.dist-info")):
        return []
    return sorted(file for file in [place, *place.rglob("*")] if file.suffix == ".py")


@cache
def fingerprint(*files: Path) -> str:
    """A hash of the code in these files, and in any modules of the user's own that they import."""
    sources = list(files)
    outlines = []
    for source in sources:  # the list grows as imports are found
        text = SOURCE if source == SCRIPT else source.read_bytes()
        tree = ast.parse(re.sub(rb"(?m)^RELEASED_CODE = .*", b"", text), source)
        outlines.append(outline(tree))
        modules = []
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                modules += [alias.name for alias in node.names]
            if isinstance(node, ast.ImportFrom) and node.module and node.level == 0:
                modules.append(node.module)
        for module in sorted(set(modules)):
            sources += [file for file in own_files(module) if file not in sources]
    return short_hash(outlines)


def script_code() -> str:
    return "released" if fingerprint(SCRIPT) == RELEASED_CODE else fingerprint(SCRIPT)


def code_suffix(code: str) -> str:
    return "" if code == "released" else f"__code-{code}"


@contextmanager
def reading(path: Path, remedy: str) -> Iterator[bytes]:
    """Give a file's content, and turn any failure to read or use it into one line that names the file."""
    try:
        yield path.read_bytes()
    except Exception as error:  # each kind of file has errors of its own
        sys.exit(f"{path} cannot be read ({type(error).__name__}). {remedy}")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or "the file came out incomplete"
        sys.exit(f"{path} cannot be written ({reason}). Free some space or change --output-dir, and run this again.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a path to write to. That file takes the place of `path` only once it is whole and on the disk."""
    partial_file = path.with_name(f"partial{path.suffix}")
    with writing(path):
        try:
            yield partial_file
            with partial_file.open("ab") as file:
                os.fsync(file.fileno())
            partial_file.replace(path)
        finally:
            partial_file.unlink(missing_ok=True)


class Parent(NamedTuple):
    """The run that --load names."""

    folder: Path
    config: dict
    weights: bytes


def read_parent(path: str) -> Parent:
    folder = Path(path).expanduser()
    remedy = "--load needs the folder of a finished run."
    with reading(folder / "config.json", remedy) as content:
        config = json.loads(content)
        if set(config["versions"]) != set(LIBRARIES):
            sys.exit(f"--load {folder} was trained by {config['script']}.py, on other environments than this script's.")
    with reading(folder / WEIGHTS_FILE, remedy) as weights:
        decode_weights(weights)
    return Parent(folder=folder, config=config, weights=weights)


def refuse_parent(parent: Parent) -> None:
    trained = f"{parent.config['algo']} on {parent.config['env_id']}"
    sys.exit(f"--load {parent.folder} holds {trained}, which does not fit the network of this command.")


class Checkpoint(NamedTuple):
    state: dict
    iteration: int
    seconds: dict[str, float]


def settings_of(flags: dict) -> dict:
    """The flags that decide which run this is. Those that format 1 lacked count only where they change something."""
    kept = {name: value for name, value in flags.items() if name not in INCIDENTAL_FLAGS}
    return {name: value for name, value in kept.items() if (name, value) not in ADDED_FLAGS.items()}


def experiment_name(flags: dict) -> str | None:
    return flags["exp_name"] or (flags["script"] if flags["script"] != RELEASED_NAME else None)


def method_name(flags: dict) -> str:
    """The experiment or the algorithm, then the settings that differ from the defaults."""
    name = experiment_name(flags)
    unsaid = asdict(Args()) | {"m": None, "algo": Args.algo if name else flags["algo"]}
    unsaid |= {flag: flags[flag] for flag in ("script", "exp_name", "env_id", "seed", "load")}
    words = [name or flags["algo"], *(["loaded"] if flags["load"] else [])]
    words += [f"{flag}={value}" for flag, value in settings_of(flags).items() if value != unsaid[flag]]
    return "__".join(words)


MUST_BE_FINITE = ("losses/policy_loss", "losses/value_loss", "losses/grad_norm")


def finite(metrics: Mapping[str, SupportsFloat | None]) -> dict[str, float]:
    return {name: float(value) for name, value in metrics.items() if value is not None and math.isfinite(value)}


class Mirror:
    """A run's copy on wandb. It gets all rows whenever the run starts, and keeps those that it lacks."""

    def __init__(self, run: "Run") -> None:
        import wandb

        ids = {}
        if (run.folder / "wandb_ids.json").exists():
            with reading(run.folder / "wandb_ids.json", "Delete it, and run this again.") as content:
                ids = dict(json.loads(content))
        project = f"{run.args.wandb_entity or ''}/{run.args.wandb_project_name}"
        method = method_name(run.flags) + code_suffix(run.code)
        if len(method) > 64:  # wandb's limit
            method = f"{method[:54]}__{short_hash(method)}"
        connect = partial(
            wandb.init,
            project=run.args.wandb_project_name,
            entity=run.args.wandb_entity,
            group=experiment_name(run.flags) or method,
            job_type=method,
            name=run.folder.name,
            config=run.config,
            dir=run.folder.resolve(),
            resume="allow",
            reinit="create_new",
        )
        try:
            try:
                self.tracker = connect(id=ids.get(project, uuid.uuid4().hex if ids else run.config["wandb_id"]))
            except wandb.errors.CommError:  # wandb never accepts the id of a deleted run again
                self.tracker = connect(id=uuid.uuid4().hex)
        except wandb.Error as error:
            sys.exit(f"--track could not start wandb (`wandb login`, or WANDB_MODE=offline, may help): {error}")
        self.tracker.define_metric("*", step_metric="global_step")
        self.rows_there = self.tracker.step  # from before a kill, or from an earlier command
        self.batch_size = run.args.batch_size
        if "WANDB_SWEEP_ID" not in os.environ:  # a sweep chooses the project and the id itself
            run.save_json("wandb_ids.json", ids | {project: self.tracker.id})
        for offline in run.folder.glob(f"wandb/offline-run-*{self.tracker.id}*"):
            if offline.name != Path(self.tracker.dir).parent.name:  # `wandb sync` would repeat its rows, or stop at it
                shutil.rmtree(offline)

    def log(self, row: dict[str, float]) -> None:
        index = max(0, int(row["global_step"]) // self.batch_size - 1)
        if index >= self.rows_there:
            self.tracker.log(row, step=index, commit=True)


class Run:
    """One run and its folder. `own_flags` are those in which the runs of a command differ."""

    def __init__(self, args: Args, env_code: str = "", **own_flags: float | None) -> None:
        self.args = args
        self.own_flags: dict = own_flags
        self.flags = {"script": SCRIPT.stem, "algo": args.algo, **asdict(args), **own_flags}
        self.code = args.same_code_as or f"{script_code()}+{env_code}".rstrip("+")
        self.parent = read_parent(args.load) if args.load else None

        # A folder's name starts with words for people. Its ending decides which run it holds.
        label = re.sub(r"[^\w.=-]", "_", f"{args.env_id}__{method_name(self.flags)}", flags=re.ASCII)[:160]
        loaded = {"load": hashlib.sha256(self.parent.weights).hexdigest()} if self.parent else {}
        ending = f"__seed{self.flags['seed']}__{short_hash(settings_of(self.flags) | loaded)}"
        output_dir = Path(args.output_dir).expanduser()
        self.folders_by_code = {}
        for folder in sorted(output_dir.glob(f"*{ending}*/"), key=os.path.getmtime):
            if match := re.search(f"{ending}(?:__code-({CODE_PATTERN}))?$", folder.name):
                self.folders_by_code[match[1] or "released"] = folder
        self.folder = self.folders_by_code.get(self.code, output_dir / f"{label}{ending}{code_suffix(self.code)}")

        self.is_training = False
        self.error: str | None = None
        self.checkpoint: Checkpoint | None = None
        self.iteration = 0
        self.runs_together = 1  # how many of the command's runs share the device
        self.seconds = {"train_seconds": 0.0, "compile_seconds": 0.0}
        self.saved_at = 0.0
        self.last_row: dict[str, float] = {"global_step": 0}
        self.lock: filelock.BaseFileLock | None = None
        self.mirror: Mirror | None = None
        self.bar: tqdm | None = None

    def has_ended(self) -> bool:
        return any(os.path.exists(self.folder / name) for name in ("result.json", "diverged.json"))

    def start(self, device: str) -> bool:
        """Claim the folder, read the checkpoint and bring wandb up to date. Says whether there is work left."""
        if self.is_training:
            return True
        with guard(self):
            if not self.has_ended():
                self.claim_folder()
            self.record_config(device)
            tqdm.write(f"{'Already finished' if self.has_ended() else device}: {self.folder}")
            sys.stdout.flush()
            if self.has_ended():
                self.iteration = self.args.num_iterations * (self.folder / "result.json").exists()
                rows = self.read_rows(self.args.total_timesteps)
            else:
                self.record_script()
                rows = self.rewind_to_checkpoint()
            if self.args.track:
                self.mirror = Mirror(self)
                for row in rows:
                    self.mirror.log(row)
            self.saved_at = time.monotonic()
            self.is_training = not self.has_ended()
        return self.is_training

    def claim_folder(self) -> None:
        if self.folders_by_code and self.code not in self.folders_by_code:
            code, folder = [*self.folders_by_code.items()][-1]
            tqdm.write(
                f"The code differs from that of {folder}, so this is a new run. "
                f"If the edit changes no result, --same-code-as {code} carries on with that one."
            )
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        self.lock = filelock.FileLock(self.folder / "lock", thread_local=False)
        try:
            self.lock.acquire(blocking=False)
        except filelock.Timeout:
            sys.exit(f"Another process holds {self.lock.lock_file}. Wait for it, or change --seed or --output-dir.")
        except OSError:
            pass  # this file system has no locks

    def record_config(self, device: str) -> None:
        if not (self.folder / "config.json").exists():
            config = {
                "format": 2,
                **self.flags,
                "code": self.code,
                "parent": self.parent.config if self.parent else None,
                "command": shlex.join(sys.argv),
                "device": device,
                "cores": joblib.cpu_count(),
                "versions": {library: version(library) for library in LIBRARIES},
                "wandb_id": uuid.uuid4().hex,
            }
            self.save_json("config.json", config)
        with reading(self.folder / "config.json", "Delete it, and the same command writes it again.") as content:
            self.config = json.loads(content)
            uuid.UUID(self.config["wandb_id"])  # the one entry that a script relies on

    def record_script(self) -> None:
        copy = self.folder / SCRIPT.name
        if copy.exists() and copy.read_bytes() != SOURCE:  # the run goes on under another text, so keep both
            copy = copy.with_suffix(f".{fingerprint(SCRIPT)}.py")
        self.save(copy.name, SOURCE)

    def read_rows(self, last_step: int) -> list[dict[str, float]]:
        """The whole rows of metrics up to `last_step`."""
        path = self.folder / "metrics.jsonl"
        lines = []
        if path.exists():
            with reading(path, "Delete it, and the run goes on without its curves.") as content:
                lines = content.splitlines()
        rows = []
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):
                row = json.loads(line)
                if row["global_step"] <= last_step:
                    rows.append(row)
        if len(rows) < self.iteration:
            advice = "The weights are unharmed. For whole curves, delete the run's folder and train it again."
            tqdm.write(f"{path} has lost {self.iteration - len(rows)} rows. {advice}", sys.stderr)
        return rows

    def rewind_to_checkpoint(self) -> list[dict[str, float]]:
        """Drop the rows that were logged after the checkpoint, and return the others."""
        rows = []
        if (self.folder / "checkpoint").exists():
            with reading(self.folder / "checkpoint", "Delete it, and the run starts again.") as content:
                self.checkpoint = decode_checkpoint(content)
            self.iteration = self.checkpoint.iteration
            self.seconds = self.checkpoint.seconds
            rows = self.read_rows(self.iteration * self.args.batch_size)
        self.save("metrics.jsonl", "".join(f"{json.dumps(row)}\n" for row in rows).encode())
        return rows

    def iterations(self) -> tqdm:
        """The numbers of the iterations that are left, counted from 1, with a progress bar."""
        self.bar = tqdm(
            range(self.iteration + 1, self.args.num_iterations + 1),
            desc=f"seed {self.flags['seed']}",
            initial=self.iteration,
            total=self.args.num_iterations,
            unit=" steps",
            unit_scale=self.args.batch_size,
            mininterval=1,
            leave=False,
        )
        return self.bar

    def log(self, iteration: int, metrics: Mapping[str, SupportsFloat]) -> None:
        """Record an iteration. A loss that is not finite ends the run, and other such values are left out."""
        self.iteration = iteration
        steps = iteration * self.args.batch_size
        self.last_row = {"global_step": steps, "charts/SPS": steps / self.seconds["train_seconds"], **finite(metrics)}
        if any(name in metrics and name not in self.last_row for name in MUST_BE_FINITE):
            self.diverge()
        if self.bar is not None and "charts/episodic_return" in self.last_row:
            self.bar.set_postfix_str(f"return {self.last_row['charts/episodic_return']:.4g}", refresh=False)
        if iteration < self.args.num_iterations:  # the last row waits for the final evaluation
            self.append_row(self.last_row)

    def append_row(self, row: dict[str, float]) -> None:
        line = f"{json.dumps(row)}\n".encode()
        path = self.folder / "metrics.jsonl"
        with writing(path), path.open("ab", buffering=0) as file:
            size = file.tell()
            if file.write(line) < len(line):
                file.truncate(size)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if self.mirror:
            self.mirror.log(row)

    def save(self, name: str, content: bytes) -> None:
        with replacing(self.folder / name) as partial_file:
            partial_file.write_bytes(content)
            with (self.folder / "metrics.jsonl").open("ab") as rows:  # no file may run ahead of the rows on the disk
                os.fsync(rows.fileno())

    def save_json(self, name: str, content: dict) -> None:
        self.save(name, json.dumps(content, indent=1, default=str).encode())

    def checkpoint_due(self) -> bool:
        is_last = self.iteration == self.args.num_iterations
        return not is_last and time.monotonic() - self.saved_at >= self.args.checkpoint_every

    def save_checkpoint(self, state: dict) -> None:
        checkpoint = Checkpoint(state=state, iteration=self.iteration, seconds=self.seconds)
        self.save("checkpoint", encode_checkpoint(checkpoint))
        self.saved_at = time.monotonic()

    def save_weights(self, weights: Mapping) -> None:
        self.save(WEIGHTS_FILE, encode_weights(weights))

    def diverge(self) -> None:
        self.save_json("diverged.json", {"global_step": self.iteration * self.args.batch_size})
        self.print_result()

    def finish(self, evaluation: Evaluation, **details: object) -> None:
        returns = [float(score) for score in evaluation.returns]
        if not np.isfinite(returns).all():
            self.diverge()
        self.append_row(self.last_row | finite(evaluation.metrics))
        result = {
            "algo": self.args.algo,
            "env_id": self.args.env_id,
            "seed": self.flags["seed"],
            "global_step": self.last_row["global_step"],
            "sps": self.last_row.get("charts/SPS", 0.0),
            **self.seconds,
            "runs_together": self.runs_together,
            **details,
            "eval_return": float(np.mean(returns)),
            "eval_capped": int(evaluation.capped),
            "eval_returns": returns,
        }
        self.save_json("result.json", result)
        (self.folder / "checkpoint").unlink(missing_ok=True)

    def print_result(self) -> None:
        if (self.folder / "diverged.json").exists():
            sys.exit(
                f"{self.folder} diverged: a loss or a return stopped being finite. Check the rewards, or lower "
                "--learning-rate. To try these settings again, delete its diverged.json."
            )
        remedy = "Delete it to train the run again, or evaluate its weights with --load."
        with reading(self.folder / "result.json", remedy) as content:
            result = json.loads(content)
            episodes = f"{len(result['eval_returns'])} episodes, {result['eval_capped']} cut off"
            score = np.format_float_positional(result["eval_return"], precision=5, fractional=False, trim="-")
        tqdm.write(f"Evaluation return {score} ({episodes}): {self.folder.name}")

    def close(self) -> None:
        if not self.error:
            with guard(self):
                self.print_result()
        if self.mirror:
            self.mirror.tracker.finish(exit_code=1 if self.error else 0)
        if self.lock and self.lock.is_locked:
            self.lock.release()
            if self.has_ended():
                Path(self.lock.lock_file).unlink(missing_ok=True)


@contextmanager
def guard(*runs: Run) -> Iterator[None]:
    """A message from sys.exit, or a lack of memory, ends these runs with one line. The command's others go on."""
    try:
        yield
    except (SystemExit, MemoryError, RuntimeError) as error:
        if isinstance(error, SystemExit) and isinstance(error.code, str):
            message = error.code
        elif isinstance(error, MemoryError) or re.search("(?i)out of memory|allocate memory", str(error)):
            message = "The device ran out of memory. Lower --minibatch-size, the size of a rollout or --eval-episodes."
        else:
            raise
        if going := [run for run in runs if not run.error]:
            tqdm.write(message, sys.stderr)
        for run in going:
            run.error = message
            run.is_training = False


@contextmanager
def timed(kind: str, *runs: Run) -> Iterator[None]:
    started = time.perf_counter()
    yield
    for run in runs:
        run.seconds[kind] += time.perf_counter() - started


def evaluation_due(iteration: int, args: Args) -> bool:
    """Whether this iteration passed a multiple of --eval-every. The last one gets the final evaluation instead."""
    if args.eval_every == 0 or iteration == args.num_iterations:
        return False
    return iteration * args.batch_size % args.eval_every < args.batch_size


def check_command(runs: list[Run], args: Args) -> None:
    if args.same_code_as and not re.fullmatch(CODE_PATTERN, args.same_code_as):
        sys.exit(f"--same-code-as needs the code that a run's config.json names, and not {args.same_code_as!r}")
    if args.track and find_spec("wandb") is None:
        sys.exit("--track needs wandb: pip install wandb")
    if args.track and "WANDB_SWEEP_ID" in os.environ and len(runs) > 1:
        sys.exit("A trial of a wandb sweep is one run. Sweep over `seed` and `m`, and leave --num-seeds at 1.")
    check_parent(runs[0], args)


def read_weights(run: Run) -> dict:
    with reading(run.folder / WEIGHTS_FILE, "Delete the run's folder to train it again.") as content:
        return decode_weights(content)


def save_video(run: Run) -> None:
    os.environ.setdefault("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")  # start ffmpeg with no fork, unsafe beside threads
    import imageio.v2 as imageio

    weights = read_weights(run)
    with replacing(run.folder / "video.mp4") as partial_file:
        with imageio.get_writer(partial_file, fps=VIDEO_FPS, macro_block_size=2) as video:
            record_video(weights, run.flags["seed"], run.args, video.append_data)
        imageio.get_reader(partial_file).close()  # imageio ignores ffmpeg's failures, but cannot open what they leave


def conclude(runs: list[Run], args: Args) -> None:
    """Record the videos, and exit with an error if any run failed."""
    for run in runs:
        if args.capture_video and not run.error:
            with guard(run):
                save_video(run)
    errors = [run.error for run in runs if run.error]
    if errors:
        sys.exit(f"{len(errors)} of {len(runs)} runs failed. The first: {errors[0]}" if len(runs) > 1 else 1)


WEIGHTS_FILE = "weights.pt"


def to_bytes(content: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()


def encode_weights(weights: Mapping) -> bytes:
    return to_bytes({name: tensor.cpu() for name, tensor in weights.items()})


def decode_weights(content: bytes) -> dict:
    return dict(torch.load(io.BytesIO(content), "cpu", weights_only=True))


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    return to_bytes(
        (checkpoint.state["agent"], checkpoint.state["optimizer"], checkpoint.iteration, checkpoint.seconds)
    )


def decode_checkpoint(content: bytes) -> Checkpoint:
    agent, optimizer, iteration, seconds = torch.load(io.BytesIO(content), "cpu", weights_only=True)
    return Checkpoint(state={"agent": agent, "optimizer": optimizer}, iteration=iteration, seconds=seconds)


def fits(agent: Agent, weights: dict) -> bool:
    """Load the weights, if the agent's network has their shapes."""
    with suppress(RuntimeError):
        agent.load_state_dict(weights)
        return True
    return False


def restore(run: Run, agent: Agent) -> dict | None:
    """Give the agent the weights of --load or of the run's checkpoint. Returns the latter's optimiser state."""
    if run.parent and not fits(agent, decode_weights(run.parent.weights)):
        refuse_parent(run.parent)
    if run.checkpoint and not fits(agent, run.checkpoint.state["agent"]):
        sys.exit(f"{run.folder / 'checkpoint'} does not fit this code. Delete it to start again.")
    return run.checkpoint.state["optimizer"] if run.checkpoint else None


def train_run(run: Run, device: str) -> str | None:
    """Train a run unless it has ended. Returns its error, if it failed."""
    if run.start(device):
        with guard(run):
            train(run, run.args, **run.own_flags)
    run.close()
    return run.error


def check_parent(run: Run, args: Args) -> None:
    if run.parent:
        restore(run, make_agent(args))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C stops every run at once, as the files survive any kill
    main(parse_args(sys.argv[1:]))
