"""RePPO on your own Gymnasium environment: PPO whose policy maximises the best of m retries, and so explores.

Algorithm 1 of Nishimori et al., "Emergence of Exploration in Policy Gradient Reinforcement Learning via Retrying"
(arXiv 2606.00151), for any discrete actions. Equation numbers are the paper's. The MLP is small, and runs on the CPU.

    python reppo_gymnasium.py --env-id my_module:MyEnv-v0 --m 1.2 1.6 --num-seeds 8
    python reppo_gymnasium.py --env-id my_module:MyEnv-v0 --algo ppo_v --ent-coef 0.05 --num-seeds 8

Shapes: T steps of a rollout, E environments, B samples, K actions, N returns to compare, D inputs.
"""

# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "filelock",
#     "gymnasium[classic-control]>=1.4",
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
import errno
import hashlib
import io
import json
import math
import multiprocessing
import os
import random
import re
import shlex
import shutil
import signal
import sys
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from functools import cache, partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import (
    Annotated,
    Literal,
    NamedTuple,
    SupportsFloat,
    cast,
    get_args,
    get_origin,
)

SOURCE = Path(__file__).read_bytes()  # before the slow imports, as you may edit this file as soon as it has started

import filelock
import gymnasium as gym
import joblib
import numpy as np
import torch
import tyro
from gymnasium import spaces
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
Keywords = Annotated[
    str,
    tyro.constructors.PrimitiveConstructorSpec(
        nargs="*",
        metavar="NAME=VALUE ...",
        instance_from_str=lambda words: parse_keywords(words),
        is_instance=lambda value: isinstance(value, str),
        str_from_instance=lambda value: [value],
    ),
]
MAX_BATCH_SIZE = 2**22  # steps in a rollout


@dataclass(frozen=True)
class Args:
    """Train RePPO, PPO-Q or PPO-V on a task with discrete actions. The same command again resumes the runs."""

    env_id: str = "CartPole-v1"  # a registered id, or module:id to import the module that registers it
    env_kwargs: Keywords = "{}"  # arguments of the environment: NAME=VALUE pairs, or a JSON object
    algo: Literal["reppo", "ppo_q", "ppo_v"] = "reppo"  # RePPO, or PPO with a Q or a V critic
    m: tuple[Positive, ...] = (1.2,)  # RePPO's retries, one run for each value: the larger, the longer it explores
    seed: Whole = 1  # the first seed
    num_seeds: SmallCount = 1  # consecutive seeds to train
    total_timesteps: Steps = 300_000  # steps of each run, rounded down to whole rollouts; 0 with --load evaluates

    normalize_obs: bool = True  # scale the observations by their running statistics
    normalize_reward: bool = True  # learn from rewards divided by the spread of the return; logged returns stay raw
    mask_actions: bool = True  # take only actions that info["action_mask"] or action_masks() allows

    learning_rate: Positive = 2e-3  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to 0
    num_envs: Annotated[int, number(int, 1, 65_536)] = 8  # copies of the environment; 1 never opens two at once
    num_steps: Count = 128  # steps of each environment in a rollout
    minibatch_size: Count = 128  # samples in a gradient step
    update_epochs: SmallCount = 4  # passes over each rollout
    gamma: Fraction = 0.99  # discount
    gae_lambda: Fraction = 0.8  # λ of the λ-return
    clip_coef: Positive = 0.2  # PPO's clipping range
    clip_vloss: bool = False  # clip the critic's change too, which suits only returns of about 1
    norm_adv: bool = True  # normalise advantages in each minibatch
    ent_coef: NonNegative = 0.0  # entropy bonus
    vf_coef: NonNegative = 0.5  # weight of the critic's loss
    max_grad_norm: Positive = 0.5  # gradients are clipped to this norm

    eval_every: Steps = 0  # steps between evaluations; 0 = only at the end
    eval_episodes: Count = 20  # episodes in an evaluation
    eval_max_steps: LargeCount = 10_000  # steps after which an evaluation episode is cut off
    eval_policy: Literal["greedy", "sampled"] = "greedy"  # take the likeliest action, or sample one as in training

    exp_name: str | None = None  # the method's name in folders, on wandb and in the report
    load: str | None = None  # start from the weights and settings of this run's folder
    same_code_as: str | None = None  # after an edit that changes no result, carry on with the runs of this code
    output_dir: str = "runs"  # each run's folder is made below this one
    checkpoint_every: NonNegative = 60.0  # seconds between checkpoints
    track: bool = False  # mirror the metrics to wandb
    wandb_project_name: str = "reppo"  # project for --track
    wandb_entity: str | None = None  # team or user for --track
    capture_video: bool = False  # record one episode of each trained policy

    def __post_init__(self) -> None:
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
        if not self.m:
            sys.exit("--m needs at least one value")
        if self.algo != "reppo" and self.m != Args.m:
            sys.exit(f"--m is for --algo reppo, not {self.algo}")

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def num_iterations(self) -> int:
        return self.total_timesteps // self.batch_size


# ---- The method ----


def expected_improvement(returns: Tensor, q: Tensor, probs: Tensor, m: float) -> Tensor:
    """EI_m(R) = E[(R − best q of m − 1 draws from π)₊], Eq. 10. (B, N), (B, K), (B, K) -> (B, N)

    The formula extends from whole numbers to any m > 0. Below 1 its "probabilities" are no longer between 0 and 1.
    """
    q, order = q.sort(-1)  # (B, K), worst action first
    probs = probs.gather(-1, order)
    mass = probs.cumsum(-1)  # P(one draw ≤ q_i). As 1 − a sum from the best, it would be lost to rounding
    best_below = mass[:, :-1].clamp(1e-8, 1) ** (m - 1)  # P(best of m − 1 draws ≤ q_i). The floor is for m < 1
    zero = torch.zeros_like(q[:, :1])
    weight = best_below.diff(prepend=zero, append=zero + 1)  # P(best of m − 1 draws = q_i)
    gain = (returns[:, :, None] - q[:, None, :]).clamp(min=0)  # (B, N, K)
    return (weight[:, None, :] * gain).sum(-1)


def remax_advantage(
    returns: Tensor, q: Tensor, probs: Tensor, action: Tensor, m: float, illegal: Tensor | None = None
) -> Tensor:
    """A₊ = EI_m(R) − Σ_a π_a EI_m(q_a), Section 4.3. (B,), (B, K), (B, K), (B,) -> (B,)"""
    rivals = q.scatter(1, action[:, None], returns[:, None])  # Q-replacement: an action cannot improve on itself
    if illegal is not None:
        # The worst rival has a weight even at probability 0. Tied with the worst legal one, an action adds nothing.
        worst_legal = rivals.masked_fill(illegal, math.inf).amin(-1, keepdim=True)
        rivals = torch.where(illegal, worst_legal, rivals)
    references = torch.cat([returns[:, None], q], 1)  # (B, 1 + K): R, then each q_a
    improvement = expected_improvement(references, rivals, probs, m)
    baseline = (probs * improvement[:, 1:]).sum(-1)
    return improvement[:, 0] - baseline


class Rollout(NamedTuple):
    """T steps of E environments. `log_probs` and `q` have one more row, for the observation after the last step."""

    obs: Tensor  # (T, E, D), normalised
    illegal: Tensor  # (T, E, K)
    action: Tensor  # (T, E)
    log_probs: Tensor  # (T + 1, E, K)
    q: Tensor  # (T + 1, E, K)
    reward: Tensor  # normalised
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
    illegal: Tensor
    action: Tensor
    log_prob: Tensor  # of the action, when it was taken
    value: Tensor  # the action's Q, at that time
    returns: Tensor
    advantage: Tensor
    valid: Tensor


def make_samples(steps: Rollout, m: float | None, args: Args) -> Samples:
    """Lines 2 and 3 of Algorithm 1: the returns and advantages of a rollout."""
    value = (steps.log_probs.exp() * steps.q).sum(-1)  # V = Σ_a π_a q_a
    returns = lambda_returns(steps, value, args).flatten()
    action = steps.action.flatten()
    log_probs = steps.log_probs[:-1].flatten(0, 1)
    q = steps.q[:-1].flatten(0, 1)
    illegal = steps.illegal.flatten(0, 1)
    if m is None:  # PPO-Q and PPO-V
        advantage = returns - value[:-1].flatten()
    else:
        advantage = remax_advantage(returns, q, log_probs.exp(), action, m, illegal)
    return Samples(
        obs=steps.obs.flatten(0, 1),
        illegal=illegal,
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
    """Flat observations (B, D) in the task's own units -> logits (B, K) and Q-values (B, K)."""

    def __init__(self, inputs: int, num_actions: int, algo: str = "reppo", critic_gain: float = 1.0) -> None:
        super().__init__()
        self.num_actions = num_actions
        self.normalize = ObservationScale(inputs)
        self.reward_scale = RewardScale(1)
        self.actor = mlp(inputs, num_actions, gain=0.01)
        self.critic = mlp(inputs, 1 if algo == "ppo_v" else num_actions, gain=critic_gain)

    def forward(self, obs: Tensor, illegal: Tensor | None = None) -> tuple[Tensor, Tensor]:
        normalized_obs = self.normalize(obs)
        return self.logits(normalized_obs, illegal), self.q(normalized_obs)

    def logits(self, normalized_obs: Tensor, illegal: Tensor | None) -> Tensor:
        logits = self.actor(normalized_obs)
        return logits if illegal is None else logits.masked_fill(illegal, -1e9)  # not −inf, as 0 × −inf is NaN

    def q(self, normalized_obs: Tensor) -> Tensor:
        q = self.critic(normalized_obs)
        return q.expand(*q.shape[:-1], self.num_actions)  # V is a Q that is the same for every action


def mlp(inputs: int, outputs: int, gain: float) -> nn.Module:
    return nn.Sequential(
        orthogonal(nn.Linear(inputs, 64)),
        nn.Tanh(),
        orthogonal(nn.Linear(64, 64)),
        nn.Tanh(),
        orthogonal(nn.Linear(64, outputs), gain),
    )


def orthogonal(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def make_agent(args: Args) -> Agent:
    task = inspect_task(args)
    critic_gain = 0.01 if args.normalize_reward else 1.0  # large random Q-values would drown a rare reward
    return Agent(inputs=len(task.is_pixel), num_actions=task.num_actions, algo=args.algo, critic_gain=critic_gain)


class RunningStatistics(nn.Module):
    """Statistics of all that it has been shown. They are buffers, so they are saved with the weights."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.long))
        self.mean = nn.Buffer(torch.zeros(size, dtype=torch.float64))
        self.std = nn.Buffer(torch.zeros(size, dtype=torch.float64))
        self.largest = nn.Buffer(torch.zeros(size, dtype=torch.float64))  # in magnitude
        self.register_load_state_dict_pre_hook(keep_missing_buffers)

    def add(self, batch: Tensor) -> None:
        batch_variance, batch_mean = torch.var_mean(batch.double(), dim=0, correction=0)
        self.count.add_(len(batch))
        share = len(batch) / int(self.count)
        shift = batch_mean - self.mean
        self.mean.add_(share * shift)
        self.std[:] = ((1 - share) * (self.std**2 + share * shift**2) + share * batch_variance).sqrt()
        self.largest[:] = self.largest.maximum(batch.abs().amax(0))


TINY = 1e-30  # stands in for a spread of 0, and is too small to depend on anyone's units
LARGEST_CODE = 32  # a picture with no larger value is a grid of numbered objects, as in MiniGrid


class ObservationScale(RunningStatistics):
    """Centres each input and divides it by its spread. Before its first update it changes nothing."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.offset = nn.Buffer(torch.zeros(size))
        self.spread = nn.Buffer(torch.ones(size))

    def forward(self, obs: Tensor) -> Tensor:
        return ((obs - self.offset) / self.spread).clamp(-10, 10) if self.count else obs

    def update(self, obs: Tensor, is_pixel: Tensor) -> None:
        self.add(obs)
        # A picture is only brought to between 0 and 1. If it is centred too, the network learns its noise.
        brightest = (self.largest * is_pixel).max()
        pixel_unit = 255.0 if brightest > LARGEST_CODE else 1.0
        holds_codes = 1 < brightest <= LARGEST_CODE
        self.offset[:] = self.mean if holds_codes else self.mean * ~is_pixel
        self.spread[:] = self.std.maximum(torch.where(is_pixel, pixel_unit, TINY))


class RewardScale(RunningStatistics):
    """Divides rewards by the spread of the discounted return. Before its first update it changes nothing."""

    def forward(self, reward: Tensor) -> Tensor:
        # A rare reward has a small spread. It would come out so large that the critic's gradient swamps the actor's.
        spread = self.std.maximum(self.largest / 3).clamp(min=TINY)
        return reward / spread.float() if self.count else reward


# ---- The environment ----


def make_env(args: Args, **options: str) -> gym.Env:
    """The environment, with flat observations and actions that count from 0. Add your own wrappers here."""
    env = gym.make(args.env_id, **(ast.literal_eval(args.env_kwargs) | options))
    if not isinstance(env.action_space, spaces.Discrete):
        sys.exit(f"--env-id {args.env_id} has the actions {env.action_space}. RePPO ranks them, so it needs Discrete.")
    if isinstance(env.observation_space, spaces.Dict):
        readable = [name for name, space in env.observation_space.items() if not is_sentence(space)]
        if len(readable) < len(env.observation_space):
            env = gym.wrappers.FilterObservation(env, readable)
    if not env.observation_space.is_np_flattenable:
        sys.exit(f"--env-id {args.env_id} has observations of no fixed size. Wrap it in `make_env`.")
    env = ActionsAndMask(env, args.mask_actions)
    is_flat = isinstance(env.observation_space, spaces.Box) and len(env.observation_space.shape) == 1
    return env if is_flat else gym.wrappers.FlattenObservation(env)


def is_sentence(space: gym.Space) -> bool:
    """Free text, such as MiniGrid's mission, which the network cannot read."""
    return space.dtype == np.dtype(str) and not isinstance(space, spaces.Text)


class ActionsAndMask(gym.Wrapper):
    """Counts the actions from 0, and replaces `info` by the illegal ones, if there are any."""

    def __init__(self, env: gym.Env, mask_actions: bool) -> None:
        super().__init__(env)
        space = cast(spaces.Discrete, env.action_space)
        self.actions = np.arange(space.start, space.start + space.n, dtype=space.dtype)
        self.action_space = spaces.Discrete(space.n)
        self.unflattened_space = env.observation_space
        self.mask_actions = mask_actions
        self.read_mask = env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None

    def illegal_actions(self, info: dict) -> dict[str, np.ndarray]:
        mask = self.read_mask() if self.read_mask else info.get("action_mask")
        if mask is None or not self.mask_actions:
            return {}
        if np.size(mask) != len(self.actions):
            sys.exit(f"The action mask of --env-id has {np.size(mask)} entries, for {len(self.actions)} actions.")
        illegal = np.logical_not(mask).reshape(-1)
        return {} if illegal.all() else {"illegal": illegal}  # as at an episode's end, where no action is taken

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[object, dict]:
        obs, info = self.env.reset(seed=seed, options=options)
        return obs, self.illegal_actions(info)

    def step(self, action: int) -> tuple[object, SupportsFloat, bool, bool, dict]:
        obs, reward, terminated, truncated, info = self.env.step(self.actions[action])
        return obs, reward, terminated, truncated, self.illegal_actions(info)


def find_pixels(space: gym.Space) -> np.ndarray:
    """Which entries (D,) of a flattened observation belong to pictures."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.values() if isinstance(space, spaces.Dict) else space
        return np.concatenate([find_pixels(part) for part in parts])
    is_picture = isinstance(space, spaces.Box) and len(space.shape) > 1 and space.high.max() in (1, 255)
    return np.full(spaces.flatdim(space), is_picture)


class Task(NamedTuple):
    is_pixel: Tensor  # (D,)
    num_actions: int
    module: str  # that defines the environment


@cache
def inspect_task(args: Args) -> Task:
    try:
        env = make_env(args)
    except (gym.error.Error, ImportError, LookupError, TypeError, ValueError) as error:
        sys.exit(f"--env-id {args.env_id} cannot be made with --env-kwargs {args.env_kwargs}: {error!r}")
    env.close()
    if args.capture_video and "rgb_array" not in (env.metadata.get("render_modes") or ()):
        sys.exit(f"--capture-video needs the render mode rgb_array, which {args.env_id} lacks")
    return Task(
        is_pixel=torch.from_numpy(find_pixels(env.get_wrapper_attr("unflattened_space"))),
        num_actions=spaces.flatdim(env.action_space),
        module=type(env.unwrapped).__module__,
    )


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


def seed_globals(seed: int) -> None:
    """Environments may draw from any of these."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contextmanager
def keeping_global_generators() -> Iterator[None]:
    """So that evaluating does not change how training goes on."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)


class Games:
    """The training environments, with their episodes in progress. They cannot be saved, so each start has new seeds."""

    def __init__(self, seed: int, iterations_done: int, args: Args) -> None:
        seeds = env_seeds(seed, start=iterations_done * args.num_envs, count=args.num_envs)
        seed_globals(seeds[0])
        try:
            self.envs = gym.vector.SyncVectorEnv([partial(make_env, args)] * args.num_envs, copy=False)
        except Exception as error:  # `inspect_task` has made one, so the trouble is with having several
            sys.exit(f"{args.env_id} fails in {args.num_envs} copies ({error!r}). For one client, pass --num-envs 1.")
        self.none_illegal = np.zeros((args.num_envs, inspect_task(args).num_actions), bool)
        self.observe(*self.envs.reset(seed=[*seeds]))
        self.done = np.zeros(args.num_envs, bool)
        self.score = np.zeros(args.num_envs)
        self.length = np.zeros(args.num_envs)
        self.discounted_score = np.zeros(args.num_envs)

    def observe(self, obs: np.ndarray, info: dict) -> None:
        self.obs = np.array(obs, np.float32)
        self.has_mask = "illegal" in info
        self.illegal = info.get("illegal", self.none_illegal)


# ---- Training and evaluation ----


@torch.no_grad()
def rollout(agent: Agent, games: Games, args: Args) -> tuple[Rollout, list[Episode]]:
    """Play T steps, and bring the agent's statistics up to date. Also returns the episodes that ended."""
    is_pixel = inspect_task(args).is_pixel
    if args.normalize_obs and not agent.normalize.count:
        agent.normalize.update(torch.from_numpy(games.obs), is_pixel)

    history: dict[str, list[np.ndarray]] = defaultdict(list)
    episodes = []
    gumbel_noise = -torch.empty(args.num_steps, *games.illegal.shape).exponential_().log().numpy()
    for noise in gumbel_noise:
        history["obs"].append(games.obs)
        history["illegal"].append(games.illegal)
        history["valid"].append(~games.done)
        illegal = torch.from_numpy(games.illegal) if games.has_mask else None
        logits = agent.logits(agent.normalize(torch.from_numpy(games.obs)), illegal)
        action = (logits.numpy() + noise).argmax(-1)  # a sample of the softmax
        obs, reward, terminated, truncated, info = games.envs.step(action)
        games.observe(obs, info)
        games.length += ~games.done
        games.done = terminated | truncated
        games.score += reward
        games.discounted_score = args.gamma * games.discounted_score + reward
        history["action"].append(action)
        history["reward"].append(reward.astype(np.float32))
        history["terminated"].append(terminated)
        history["done"].append(games.done)
        history["discounted_score"].append(games.discounted_score.copy())
        for i in games.done.nonzero()[0]:
            episodes.append(Episode(score=games.score[i], length=games.length[i]))
            games.score[i] = 0
            games.length[i] = 0
            games.discounted_score[i] = 0
    history["obs"].append(games.obs)
    history["illegal"].append(games.illegal)
    played = {name: torch.from_numpy(np.array(values)) for name, values in history.items()}

    logits = agent.logits(agent.normalize(played["obs"]), played["illegal"])  # as it acted, with the old statistics
    if args.normalize_obs:
        agent.normalize.update(played["obs"][1:].flatten(0, 1), is_pixel)
    if args.normalize_reward and played["valid"].any():
        agent.reward_scale.add(played["discounted_score"][played["valid"]].unsqueeze(1))
    normalized_obs = agent.normalize(played["obs"])
    steps = Rollout(
        obs=normalized_obs[:-1],
        illegal=played["illegal"][:-1],
        action=played["action"],
        log_probs=logits.log_softmax(-1),
        q=agent.q(normalized_obs),
        reward=agent.reward_scale(played["reward"]),
        terminated=played["terminated"],
        done=played["done"],
        valid=played["valid"],
    )
    return steps, episodes


def learning_rate(iteration: int, args: Args) -> float:
    """The rate in an iteration, counted from 1."""
    remaining = 1 - (iteration - 1) / args.num_iterations if args.anneal_lr else 1.0
    return args.learning_rate * remaining


def update(agent: Agent, optimizer: torch.optim.Adam, samples: Samples, iteration: int, args: Args) -> dict[str, float]:
    """Shuffled passes of minibatch steps. Whatever is in the metrics is logged."""
    optimizer.param_groups[0]["lr"] = learning_rate(iteration, args)
    parameters = list(agent.parameters())
    has_mask = bool(samples.illegal.any())
    history = defaultdict(list)
    for _ in range(args.update_epochs):
        order = torch.randperm(args.batch_size)
        shuffled = [field[order].split(args.minibatch_size) for field in samples]
        for minibatch in map(Samples._make, zip(*shuffled, strict=True)):
            logits = agent.logits(minibatch.obs, minibatch.illegal if has_mask else None)
            q = agent.q(minibatch.obs)
            loss, metrics = ppo_loss(logits, q, minibatch, args)
            optimizer.zero_grad()
            loss.backward()
            metrics["losses/grad_norm"] = nn.utils.clip_grad_norm_(parameters, args.max_grad_norm, foreach=True)
            optimizer.step()
            for name, value in metrics.items():
                history[name].append(value.item())
    return {
        **{name: float(np.mean(values)) for name, values in history.items()},
        "losses/explained_variance": explained_variance(samples),
        "charts/learning_rate": learning_rate(iteration, args),
    }


class Evaluation(NamedTuple):
    returns: list[float]  # of each episode
    capped: int  # how many episodes --eval-max-steps cut off
    metrics: dict[str, float]


def eval_action(logits: Tensor, rng: np.random.Generator, args: Args) -> np.ndarray:
    noise = rng.gumbel(size=logits.shape) if args.eval_policy == "sampled" else 0  # argmax then samples the softmax
    return (logits.cpu().numpy() + noise).argmax(-1)


@torch.no_grad()
@keeping_global_generators()
def evaluate(agent: Agent, seed: int, args: Args, add_frame: Callable[[np.ndarray], None] | None = None) -> Evaluation:
    seeds = env_seeds(seed, start=-args.eval_episodes, count=args.eval_episodes)
    seed_globals(seeds[0])
    rng = np.random.default_rng(seed)
    returns = []
    capped = 0
    with make_env(args, render_mode="rgb_array") if add_frame else make_env(args) as env:
        for episode_seed in seeds:
            obs, info = env.reset(seed=episode_seed)
            score = 0.0
            for _ in range(args.eval_max_steps):
                if add_frame:
                    add_frame(np.asarray(env.render()))
                illegal = torch.from_numpy(info["illegal"]) if info else None
                logits = agent.logits(agent.normalize(torch.from_numpy(np.array(obs, np.float32))), illegal)
                obs, reward, terminated, truncated, info = env.step(eval_action(logits, rng, args))
                score += float(reward)
                if terminated or truncated:
                    break
            returns.append(score)
            capped += not (terminated or truncated)
    return Evaluation(returns=returns, capped=capped, metrics={"eval/return": float(np.mean(returns))})


def record_video(weights: dict[str, Tensor], seed: int, args: Args, add_frame: Callable[[np.ndarray], None]) -> None:
    agent = make_agent(args)
    agent.load_state_dict(weights)
    evaluate(agent, seed, replace(args, eval_episodes=1), add_frame)


# ---- The training loop ----


def train(run: "Run", args: Args, seed: int, m: float | None) -> None:
    torch.set_num_threads(1)  # more only slow a network this small
    torch.manual_seed(seed)
    agent = make_agent(args)
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
    if saved_adam_state := restore(run, agent):  # from --load or a checkpoint
        optimizer.load_state_dict(saved_adam_state)

    games = None
    try:
        for iteration in run.iterations():
            games = games or Games(seed, iteration - 1, args)
            with timed("train_seconds", run):
                steps, episodes = rollout(agent, games, args)
                samples = make_samples(steps, m, args)
                metrics = episode_metrics(episodes) | update(agent, optimizer, samples, iteration, args)
            if evaluation_due(iteration, args):  # by --eval-every
                if args.num_envs == 1:  # make room, as the simulator may serve only one client
                    games.envs.close()
                    games = None
                metrics |= evaluate(agent, seed, args).metrics
            run.log(iteration, metrics)
            if run.checkpoint_due():
                run.save_checkpoint({"agent": agent.state_dict(), "optimizer": optimizer.state_dict()})
        run.save_weights(agent.state_dict())
    finally:
        if games:
            games.envs.close()
    run.finish(evaluate(agent, seed, args))


def main(args: Args) -> None:
    sys.path.append(os.getcwd())  # for the module in --env-id
    seed_globals(0)  # that module may draw random numbers as it is imported
    seeds = range(args.seed, args.seed + args.num_seeds)
    values_of_m = sorted(set(args.m)) if args.algo == "reppo" else [None]
    runs = [make_run(args, seed=seed, m=m) for m in values_of_m for seed in seeds]
    check_command(runs, args)
    train_side_by_side(runs, max_processes=1 if args.num_envs == 1 else joblib.cpu_count())
    conclude(runs, args)  # videos, and the exit code


# ---- Bookkeeping: a fork need not read past this line. ----

RELEASED_NAME = "reppo_gymnasium"
RELEASED_CODE = "0e3129d2"  # the fingerprint of this file in the release, by which it knows that it has been edited
LIBRARIES = ("torch", "gymnasium", "numpy")
ADDED_FLAGS = {  # as stored runs that lack them behaved
    "env_kwargs": "{}",
    "normalize_obs": False,
    "normalize_reward": False,
    "mask_actions": False,
    "exp_name": None,
    "load": None,
    "eval_policy": "greedy",
}
VIDEO_FPS = 30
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


def parse_value(text: str) -> object:
    for parse in json.loads, ast.literal_eval:
        with suppress(ValueError, SyntaxError):
            return parse(text)
    return text


def parse_keywords(words: list[str]) -> str:
    """--env-kwargs in one spelling, a Python dictionary, so that equal arguments name the same run."""
    keywords = {name: parse_value(value) for name, _, value in (word.partition("=") for word in words)}
    if len(words) == 1 and isinstance(whole := parse_value(words[0]), dict):
        keywords = whole
    elif not all(re.match(r"\w+=", word) for word in words):
        raise ValueError("expected NAME=VALUE pairs, or a JSON object")
    return repr(dict(sorted(keywords.items())))


def keep_missing_buffers(module: nn.Module, weights: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Weights of format 1 have no statistics, and the fresh ones leave every value as it is."""
    for name, buffer in module.named_buffers():
        weights.setdefault(prefix + name, buffer)


def make_run(args: Args, seed: int, m: float | None) -> Run:
    """A run whose code includes that of the user's own environment."""
    registering_module = args.env_id.rpartition(":")[0] or "__main__"
    files = dict.fromkeys([*own_files(inspect_task(args).module), *own_files(registering_module)])
    run = Run(args, seed=seed, m=m)
    with suppress(OSError, ValueError, KeyError):  # format 1 kept no such code, so only the files' ages can tell
        config = run.folder / "config.json"
        is_unedited = all(file.stat().st_mtime < config.stat().st_mtime for file in files)
        if is_unedited and json.loads(config.read_bytes())["format"] == 1:
            return run
    return Run(args, env_code=fingerprint(*files), seed=seed, m=m) if files else run


def exit_with_parent() -> None:
    """Make a worker process stop when its command does, even by `kill -9`."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def train_side_by_side(runs: list[Run], max_processes: int) -> None:
    """Processes and not threads, as environments are Python code and may share global state."""
    processes = min(max_processes, sum(not run.has_ended() for run in runs))
    if processes <= 1:
        for run in runs:
            train_run(run, "cpu")
        return
    for run in runs:
        run.runs_together = processes
    with ProcessPoolExecutor(processes, initializer=exit_with_parent) as pool:
        for run, error in zip(runs, pool.map(partial(train_run, device="cpu"), runs), strict=True):
            run.error = error


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C stops every run at once, as the files survive any kill
    main(parse_args(sys.argv[1:]))
