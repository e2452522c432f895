"""RePPO on Atari: PPO whose policy maximises the best of m retries, and so explores with no bonus.

Algorithm 1 of Nishimori et al., "Emergence of Exploration in Policy Gradient Reinforcement Learning via Retrying"
(arXiv 2606.00151), with Table 6 as the defaults. Equation numbers are the paper's.

    python reppo_atari_envpool.py --env-id Alien-v5 --m 0.9
    python reppo_atari_envpool.py --env-id Qbert-v5 --m 1.2 --track --capture-video

Shapes: T steps of a rollout, E environments, B samples, K actions, N reference returns.
"""

# /// script
# requires-python = ">=3.11"
# dependencies = ["envpool>=1.2.5", "imageio[ffmpeg]", "joblib", "numpy", "torch>=2.13", "tqdm", "tyro>=1", "wandb"]
# ///

import ctypes
import fcntl
import hashlib
import io
import json
import math
import os
import re
import sys
import time
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import envpool
import imageio.v2 as imageio
import joblib
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from tqdm import tqdm

LIBRARIES = ("torch", "envpool", "numpy")


def number(kind: type, wanted: str, allowed: Callable[[float], bool]) -> Any:
    """A numeric flag that accepts 1e7, and refuses NaN and values out of range."""

    def parse(words: list[str]) -> Any:
        value = float(words[0])
        if not (math.isfinite(value) and allowed(value) and kind(value) == value):
            raise ValueError(f"expected {wanted}, got {words[0]}")
        return kind(value)

    return tyro.constructors.PrimitiveConstructorSpec(1, kind.__name__.upper(), parse, allowed, lambda x: [str(x)])


Count = Annotated[int, number(int, "a whole number from 1 to 1e12", lambda x: 1 <= x <= 1e12)]
Whole = Annotated[int, number(int, "a whole number from 0 to 2e9", lambda x: 0 <= x <= 2e9)]
Positive = Annotated[float, number(float, "a number above 0", lambda x: x > 0)]
NonNegative = Annotated[float, number(float, "a number of at least 0", lambda x: x >= 0)]
Fraction = Annotated[float, number(float, "a number from 0 to 1", lambda x: 0 <= x <= 1)]


@dataclass(frozen=True)
class Args:
    """Train RePPO on an Atari game. The same command again resumes the run."""

    env_id: str = "Alien-v5"  # any envpool Atari id
    m: Positive = 0.9  # retries: above 1 the policy explores for longer, below 1 it commits sooner
    seed: Whole = 1  # seeds the network, the sampling and the emulators
    total_timesteps: Count = 10_000_000  # agent steps of 4 frames, rounded down to whole rollouts

    learning_rate: Positive = 2.5e-4  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to 0
    num_envs: Count = 128  # games played in parallel
    num_steps: Count = 128  # steps of each game in a rollout
    minibatch_size: Count = 128  # samples in a gradient step
    update_epochs: Count = 4  # passes over each rollout
    gamma: Fraction = 0.99  # discount
    gae_lambda: Fraction = 0.95  # λ of the λ-return
    clip_coef: Positive = 0.1  # PPO's clipping range
    clip_vloss: bool = True  # clip the critic's change too
    norm_adv: bool = True  # normalise advantages in each minibatch
    ent_coef: NonNegative = 0.0  # entropy bonus; the paper's "+Ent" is 0.01
    vf_coef: NonNegative = 0.5  # weight of the critic's loss
    max_grad_norm: Positive = 0.5  # gradients are clipped to this norm

    eval_every: Whole = 1_000_000  # steps between evaluations; 0 = only at the end
    eval_episodes: Count = 8  # whole greedy games in an evaluation
    eval_max_steps: Count = 27_000  # steps after which an evaluation game is cut off

    output_dir: str = "runs"  # the run's folder is made below this one
    checkpoint_every: NonNegative = 60.0  # seconds between checkpoints
    track: bool = False  # mirror the metrics to wandb
    wandb_project_name: str = "reppo"  # project for --track
    wandb_entity: str | None = None  # team or user for --track
    capture_video: bool = False  # record one game of the trained policy

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def num_iterations(self) -> int:
        return self.total_timesteps // self.batch_size

    @property
    def memory_bytes(self) -> float:
        """Roughly: the stored frames, then the activations of acting and of a minibatch."""
        return 32e3 * self.batch_size + 4e5 * (self.num_envs + self.minibatch_size)


class Rollout(NamedTuple):
    """Each field is (T + 1, E, ...), overwritten in place. The last row serves only to bootstrap."""

    obs: Tensor
    action: Tensor
    log_probs: Tensor  # of all K actions
    q: Tensor  # of all K actions
    reward: Tensor
    terminated: Tensor  # the action ended the episode, and not by the time limit
    done: Tensor  # the action ended the episode
    valid: Tensor  # false on the step after a done, which only resets and ignores its action
    returns: Tensor
    advantage: Tensor


class State(NamedTuple):
    agent: "Agent"
    optimizer: torch.optim.Adam
    data: Rollout
    samples: Tensor  # the rows of `data` that `train_step` learns from
    train_step: Callable[[], Tensor]


def orthogonal(layer: Any, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def patches(obs: Tensor) -> Tensor:
    """`pixel_unshuffle(obs, 4)`, channels last. A 2×2 convolution of it is a faster 8×8 convolution of stride 4."""
    words = obs.contiguous().view(torch.int32).reshape(-1, 4, 21, 4, 21)  # four pixels of a row move as one
    return words.permute(0, 2, 4, 1, 3).reshape(-1, 21, 21, 16).view(torch.uint8).permute(0, 3, 1, 2)


class FirstLayer(nn.Conv2d):
    """The Nature CNN's 8×8 convolution of stride 4, from uint8 frames. Its weight is stored in the 2×2 form."""

    def forward(self, obs: Tensor) -> Tensor:
        weight = self.weight / 255  # cheaper than scaling every frame
        if torch.is_autocast_enabled(obs.device.type):
            return nn.functional.conv2d(patches(obs).bfloat16(), weight, self.bias)  # bfloat16 holds 0..255 exactly
        pixels = obs.to(torch.float32, memory_format=torch.channels_last)
        return nn.functional.conv2d(pixels, nn.functional.pixel_shuffle(weight, 4), self.bias, stride=4)


class Agent(nn.Module):
    """The Nature CNN: uint8 frames (B, 4, 84, 84) -> logits (B, K) and Q-values (B, K)."""

    def __init__(self, num_actions: int) -> None:
        super().__init__()
        self.mixed_precision = False  # bfloat16 in the trunk
        self.trunk = nn.Sequential(
            *(orthogonal(FirstLayer(64, 32, 2)), nn.ReLU(inplace=True)),
            *(orthogonal(nn.Conv2d(32, 64, 4, stride=2)), nn.ReLU(inplace=True)),
            *(orthogonal(nn.Conv2d(64, 64, 3)), nn.Flatten(), nn.ReLU()),
            *(orthogonal(nn.Linear(64 * 7 * 7, 512)), nn.ReLU(inplace=True)),
        ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.actor = orthogonal(nn.Linear(512, num_actions), 0.01)
        self.critic = orthogonal(nn.Linear(512, num_actions), 1.0)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(obs.device.type, torch.bfloat16, enabled=self.mixed_precision, cache_enabled=False):
            hidden = self.trunk(obs).float()
        return self.actor(hidden), self.critic(hidden)


def expected_improvement(returns: Tensor, q: Tensor, probs: Tensor, m: float) -> Tensor:
    """EI_m(R) = E[(R − best q of m − 1 draws from π)₊] = Σ_i w_i (R − q_i)₊, Eq. 10. (B,N), (B,K), (B,K) -> (B,N)

    w_i is the chance that action i is the best of those draws: none lies above it, less all lie below it.
    """
    index = torch.arange(q.shape[-1], device=q.device)
    mine, other = q[:, :, None], q[:, None, :]
    below = (other < mine) | ((other == mine) & (index < index[:, None]))
    tail = (below * probs[:, None, :]).sum(-1)  # summed directly: 1 − cumsum cancels in float32, and m < 1 magnifies it
    rank = below.sum(-1)
    none_above = torch.where(rank == len(index) - 1, 1.0, (tail + probs).clamp(1e-8, 1) ** (m - 1))
    all_below = torch.where(rank == 0, 0.0, tail.clamp(1e-8, 1) ** (m - 1))
    return ((none_above - all_below)[:, None, :] * (returns[:, :, None] - other).clamp(min=0)).sum(-1)


def remax_advantage(returns: Tensor, q: Tensor, probs: Tensor, action: Tensor, m: float) -> Tensor:
    """A₊ = EI_m(R) − Σ_a π_a EI_m(q_a), Section 4.3. (B,), (B,K), (B,K), (B,) -> (B,)"""
    rivals = q.scatter(1, action[:, None], returns[:, None])  # Q-replacement: an action cannot improve on itself
    improvement = expected_improvement(torch.cat([returns[:, None], q], 1), rivals, probs, m)
    return improvement[:, 0] - (probs * improvement[:, 1:]).sum(-1)


def lambda_returns(data: Rollout, value: Tensor, args: Args) -> Tensor:
    """λ-returns (T, E) from values (T + 1, E). After a time limit, value[t + 1] is that of the last observation."""
    discount, trace = args.gamma * ~data.terminated[:-1], args.gae_lambda * ~data.done[:-1]
    returns = torch.cat([data.reward[:-1] + discount * (1 - trace) * value[1:], value[-1:]])
    decay = discount * trace
    for t in reversed(range(len(decay))):
        returns[t].addcmul_(decay[t], returns[t + 1])
    return returns[:-1]


def fill_targets(data: Rollout, args: Args) -> None:
    """Line 3 of Algorithm 1: returns and advantages, once per rollout."""
    probs = data.log_probs.exp()
    value = (probs * data.q).sum(-1)
    data.returns[:-1] = lambda_returns(data, value, args)
    returns, q, probs, action = (x.flatten(0, 1) for x in (data.returns, data.q, probs, data.action))
    data.advantage[:] = remax_advantage(returns, q, probs, action, args.m).view_as(value)


LOSSES = ("policy_loss", "value_loss", "entropy", "approx_kl", "grad_norm")


def loss_fn(agent: Agent, batch: Rollout, args: Args) -> tuple[Tensor, Tensor]:
    """PPO's clipped losses (Eqs. 11 and 12) over the valid samples of a minibatch: the total, and the parts to log."""
    weight = batch.valid / batch.valid.sum().clamp(min=1)
    logits, q = agent(batch.obs)
    log_probs, taken = logits.log_softmax(-1), batch.action[:, None]

    advantage = batch.advantage
    if args.norm_adv:
        advantage = advantage - (weight * advantage).sum()
        advantage = advantage / ((weight * advantage**2).sum().sqrt() + 1e-8)
    log_ratio = (log_probs - batch.log_probs).gather(1, taken)[:, 0]
    ratio = log_ratio.exp()
    policy_loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef) * advantage)

    new, old = q.gather(1, taken)[:, 0], batch.q.gather(1, taken)[:, 0]
    error = (new - batch.returns) ** 2
    if args.clip_vloss:
        error = torch.maximum(error, (old + (new - old).clamp(-args.clip_coef, args.clip_coef) - batch.returns) ** 2)

    entropy = -(log_probs.exp() * log_probs).sum(-1)
    loss = policy_loss + args.vf_coef / 2 * error
    if args.ent_coef:
        loss = loss - args.ent_coef * entropy
    with torch.no_grad():
        parts = (weight * torch.stack([policy_loss, error / 2, entropy, ratio - 1 - log_ratio])).sum(-1)
    return (weight * loss).sum(), parts


@torch.no_grad()
def act(agent: Agent, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Sampled actions, log-probabilities and Q-values. Gumbel-argmax samples without waiting for the host."""
    logits, q = agent(obs)
    return (logits - torch.empty_like(logits).exponential_().log()).argmax(-1), logits.log_softmax(-1), q


def graphed(fn: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """Warm `fn` up and, on CUDA, capture it as one graph. Its inputs must from then on be changed in place."""
    if device.type != "cuda":
        fn()
        return fn
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            fn()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        outputs = fn()

    def replay() -> Any:
        graph.replay()
        return outputs

    return replay


def env_seeds(args: Args, start: int, count: int) -> list[int]:
    """Training counts up from 0, evaluation stays below it. The stride, 2³¹/φ, keeps run seeds far apart."""
    return [(args.seed * 1_327_217_885 + i) % 2**31 for i in range(start, start + count)]


def make_envs(args: Args, seeds: list[int], **options: Any) -> Any:
    """A lost life ends an episode, though not the game. Rewards are clipped; info["reward"] is raw."""
    options |= {"episodic_life": True, "reward_clip": True, "repeat_action_probability": 0.1}
    threads = min(len(seeds), joblib.cpu_count())  # envpool's own count ignores the cores allotted to this process
    return envpool.make(args.env_id, "gymnasium", num_envs=len(seeds), seed=seeds, num_threads=threads, **options)


class Pool:
    """Some of the training games, with their scores. Frames are stacked on the device, to spare the emulator."""

    def __init__(self, envs: Any, columns: slice, agent: Agent, device: torch.device) -> None:
        self.envs, self.columns = envs, columns
        self.obs = torch.from_numpy(envs.reset()[0]).to(device).repeat(1, 4, 1, 1)
        self.done, self.game_over = np.zeros((2, len(envs)), bool)
        self.score, self.length = np.zeros((2, len(envs)))
        self.act = graphed(lambda: act(agent, self.obs), device)

    def receive(self, data: Rollout, t: int) -> list[tuple[float, float]]:
        """Wait for step t and store it. Returns the score and length of each game that it ended."""
        frame, reward, terminated, truncated, info = self.envs.recv()
        frame, new_game = (torch.from_numpy(x).to(self.obs.device) for x in (frame, self.game_over))
        self.obs[:] = torch.cat([self.obs[:, 1:], frame], 1).where(~new_game[:, None, None, None], frame)
        valid, self.done = ~self.done, terminated | truncated
        stored = (data.reward, reward), (data.terminated, terminated), (data.done, self.done), (data.valid, valid)
        for field, value in stored:
            field[t, self.columns] = torch.from_numpy(value)

        self.score += info["reward"]
        self.length += valid
        self.game_over = info["terminated"].astype(bool) | truncated  # `terminated` alone may be a lost life
        games = list(zip(self.score[self.game_over], self.length[self.game_over], strict=True))
        self.score[self.game_over] = self.length[self.game_over] = 0
        return games


def make_pools(agent: Agent, args: Args, iteration: int, device: torch.device) -> list[Pool]:
    """On a GPU two halves, so that one emulates while the network acts for the other. A resumed run gets new seeds."""
    seeds = env_seeds(args, iteration * args.num_envs, args.num_envs)
    half = math.ceil(args.num_envs / 2) if device.type == "cuda" else args.num_envs
    torch.manual_seed(seeds[0])
    halves = [slice(start, start + half) for start in range(0, args.num_envs, half)]
    return [Pool(make_envs(args, seeds[columns], stack_num=1), columns, agent, device) for columns in halves]


def adam_tensors(state: State) -> dict[str, Tensor]:
    parameters = state.agent.named_parameters()
    return {f"{name}.{part}": x for name, weight in parameters for part, x in state.optimizer.state[weight].items()}


def init(agent: Agent, obs: Tensor, args: Args) -> State:
    """The optimiser, the storage for observations like `obs`, and the gradient step: compiled and captured on CUDA."""
    rate = torch.tensor(args.learning_rate, device=obs.device)
    optimizer = torch.optim.Adam(agent.parameters(), rate, eps=1e-5, fused=True, capturable=obs.is_cuda)
    action, log_probs, q = (x[0] for x in act(agent, obs[None]))
    real, flag = q.new_zeros(()), q.new_zeros((), dtype=torch.bool)
    examples = obs, action, log_probs, q, real, flag, flag, flag, real, real
    data = Rollout(*(x.new_zeros(args.num_steps + 1, args.num_envs, *x.shape) for x in examples))
    samples = action.new_zeros(args.minibatch_size)

    @torch.compile(disable=not obs.is_cuda)
    def minibatch_loss() -> tuple[Tensor, Tensor]:
        return loss_fn(agent, Rollout(*[x.flatten(0, 1).index_select(0, samples) for x in data]), args)

    def train_step() -> Tensor:
        optimizer.zero_grad()
        loss, parts = minibatch_loss()
        loss.backward()
        grad_norm = nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm, foreach=True)
        optimizer.step()
        return torch.cat([parts, grad_norm[None]])

    state = State(agent, optimizer, data, samples, graphed(train_step, obs.device))
    for tensor in adam_tensors(state).values():  # no sample is valid yet, so warming up moved only Adam's step count
        tensor.zero_()
    return state


def rollout(pools: list[Pool], data: Rollout, args: Args, bar: tqdm) -> list[tuple[float, float]]:
    """Fill `data` with the next T steps. Returns the score and length of each game that ended."""
    games = []
    for t in range(args.num_steps + 1):
        for pool in pools:
            if t > 0:
                games += pool.receive(data, t - 1)
            here = t, pool.columns
            action, data.log_probs[here], data.q[here] = pool.act()
            if t < args.num_steps:
                pool.envs.send(action.cpu().numpy())
                data.obs[here], data.action[here] = pool.obs, action
                bar.update(len(action) / 2)  # a step counts half when played and half when learned from
    return games


def update(state: State, iteration: int, args: Args, bar: tqdm) -> dict[str, float]:
    """Learn from the rollout in `state.data`. Returns the mean losses."""
    fill_targets(state.data, args)
    remaining = 1 - iteration / args.num_iterations if args.anneal_lr else 1.0
    state.optimizer.param_groups[0]["lr"].fill_(args.learning_rate * remaining)
    losses = []
    for _ in range(args.update_epochs):
        for index in torch.randperm(args.batch_size, device=state.samples.device).split(args.minibatch_size):
            state.samples.copy_(index)
            losses.append(state.train_step().clone())
            bar.update(args.minibatch_size / args.update_epochs / 2)
    return {f"losses/{name}": x for name, x in zip(LOSSES, torch.stack(losses).mean(0).tolist(), strict=True)}


@torch.no_grad()
def evaluate(agent: Agent, args: Args, film: Callable | None = None) -> tuple[list[float], int]:
    """The scores of whole greedy games, and how many were cut off. `film` receives the first emulator's frames."""
    quota = np.bincount(np.arange(args.eval_episodes) % 8)  # fixed in advance, or short games would be over-counted
    seeds = env_seeds(args, -8, len(quota))
    envs = make_envs(args, seeds, max_episode_steps=min(args.eval_max_steps, 2**31 - 1), render_mode="rgb_array")
    obs, playing, score = envs.reset()[0], np.arange(len(quota)), np.zeros(len(quota))
    scores: list[float] = []
    capped, device = 0, next(agent.parameters()).device
    with tqdm(desc="evaluating", unit="step", leave=False, delay=2, mininterval=1) as bar:
        while len(playing):
            if film:
                film(envs.render()[0])
            action = agent(torch.from_numpy(obs).to(device))[0].argmax(-1)
            obs, _, _, truncated, info = envs.step(action.cpu().numpy(), playing)
            score[playing] += info["reward"]
            over = playing[info["terminated"].astype(bool) | truncated]
            scores, capped = scores + score[over].tolist(), capped + int(truncated.sum())
            score[over], quota[over] = 0, quota[over] - 1
            obs, playing = obs[quota[playing] > 0], playing[quota[playing] > 0]
            bar.update()
    return scores, capped


def run_folder(flags: dict[str, Any]) -> Path:
    """Named for the reader by the flags that differ from the defaults, and told apart by a hash of all the settings."""
    incidental = "output_dir checkpoint_every track wandb_project_name wandb_entity capture_video num_seeds".split()
    settings = {name: value for name, value in flags.items() if name not in incidental}
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
    unnamed = asdict(Args()) | {name: flags[name] for name in ("script", "env_id", "algo", "seed")} | {"m": None}
    changed = [f"{name}={value}" for name, value in settings.items() if value != unnamed[name]]
    label = re.sub(r"[^\w.=-]", "_", "__".join([flags["env_id"], flags["algo"], *changed]), flags=re.ASCII)
    return Path(flags["output_dir"]).expanduser() / f"{label[:160]}__seed{flags['seed']}__{digest}"


class Run:
    """A run's folder, locked while this object lives, and its mirror on wandb."""

    def __init__(self, flags: dict[str, Any], device: str) -> None:
        flags = {"script": Path(__file__).stem, **flags}
        self.flags, self.folder = flags, run_folder(flags)
        self.tracker: Any = None
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.metrics = (self.folder / "metrics.jsonl").open("ab", buffering=0)
            fcntl.flock(self.metrics, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.exit(f"Another process is training {self.folder}. Wait for it, or change --seed or --output-dir.")
        except OSError as error:
            sys.exit(f"--output-dir cannot be written to: {error}")
        if not (self.folder / "config.json").exists():
            about = {"device": device, "versions": {x: version(x) for x in LIBRARIES}, "wandb_id": uuid.uuid4().hex}
            self.write("config.json", json.dumps({"format": 1, **flags, **about}, indent=1).encode())
        self.finished = (self.folder / "result.json").exists()
        print(f"{'Already finished' if self.finished else device}: {self.folder}", flush=True)
        if flags["track"] and not (self.folder / "mirrored").exists():
            self.start_wandb()
            if self.finished:
                self.resume(None)  # uploads a run that was trained without --track

    def start_wandb(self) -> None:
        import wandb

        config = json.loads((self.folder / "config.json").read_bytes())
        options = {"project": self.flags["wandb_project_name"], "entity": self.flags["wandb_entity"], "config": config}
        options |= {"id": config["wandb_id"], "name": self.folder.name, "dir": self.folder}
        try:
            self.tracker = wandb.init(resume="allow", reinit="create_new", **options)
        except wandb.Error as error:
            sys.exit(f"--track could not start wandb (`wandb login`, or WANDB_MODE=offline, may help): {error}")
        self.tracker.define_metric("*", step_metric="global_step")

    def resume(self, iterations: int | None) -> None:
        """Drop the rows logged after the checkpoint, and bring wandb up to date with the others."""
        rows = (self.folder / "metrics.jsonl").read_bytes().splitlines(keepends=True)[:iterations]
        self.metrics.truncate(sum(map(len, rows)))
        if self.tracker:
            mirrored = self.tracker.summary.get("global_step", 0)
            for row in map(json.loads, rows):
                if row["global_step"] > mirrored:
                    self.tracker.log(row)

    def log(self, row: dict[str, float]) -> None:
        self.metrics.write(json.dumps(row, allow_nan=False).encode() + b"\n")
        if self.tracker:
            self.tracker.log(row)

    def write(self, name: str, content: bytes) -> None:
        """Replace a file atomically, and only once the rows that it relies on are on the disk."""
        os.fsync(self.metrics.fileno())
        with (self.folder / "partial").open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        (self.folder / "partial").replace(self.folder / name)

    def finish(self, steps: int, scores: list[float], capped: int, more: dict[str, Any]) -> None:
        result = {name: self.flags[name] for name in ("algo", "env_id", "seed")} | more
        result |= {"global_step": steps, "sps": steps / more["train_seconds"]}
        result |= {"eval_return": float(np.mean(scores)), "eval_returns": scores, "eval_capped": capped}
        self.write("result.json", json.dumps(result, indent=1).encode())
        (self.folder / "checkpoint").unlink(missing_ok=True)
        self.finished = True

    def close(self) -> None:
        if self.finished:
            result = json.loads((self.folder / "result.json").read_bytes())
            episodes = f"{len(result['eval_returns'])} episodes, {result['eval_capped']} cut off"
            print(f"Evaluation return {result['eval_return']:.2f} ({episodes}): {self.folder.name}")
        if self.tracker:
            self.tracker.finish(exit_code=int(not self.finished))
            if self.finished:
                (self.folder / "mirrored").touch()
        self.metrics.close()


def serialize(content: Any) -> bytes:
    torch.save(content, buffer := io.BytesIO())
    return buffer.getvalue()


def save_checkpoint(run: Run, state: State, iteration: int, seconds: dict[str, float]) -> None:
    run.write("checkpoint", serialize((state.agent.state_dict(), adam_tensors(state), iteration, seconds)))


def load_checkpoint(run: Run, state: State) -> tuple[int, dict[str, float]]:
    """Restore `state` in place, where the CUDA graphs read it. Returns the iterations done and the time spent."""
    if not (run.folder / "checkpoint").exists():
        return 0, {"train_seconds": 0.0, "compile_seconds": 0.0}
    weights, adam, iteration, seconds = torch.load(run.folder / "checkpoint", "cpu", weights_only=True)
    state.agent.load_state_dict(weights)
    for name, tensor in adam_tensors(state).items():
        tensor.copy_(adam[name])
    return iteration, seconds


def check_sizes(args: Args, runs: int, gpu_memory: int) -> None:
    """Stop unless the sizes suit each other, and `runs` such runs fit in the GPU or, with none, in the RAM."""
    one_rollout = f"one rollout, --num-envs × --num-steps = {args.batch_size}"
    if args.batch_size % args.minibatch_size:
        sys.exit(f"--minibatch-size {args.minibatch_size} does not divide {one_rollout}")
    if args.total_timesteps < args.batch_size:
        sys.exit(f"--total-timesteps {args.total_timesteps} is less than {one_rollout}")
    need, have = runs * args.memory_bytes, gpu_memory or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if need > have:
        lower = "--num-seeds, or the runs in a command" if runs > 1 else "--num-envs, --num-steps or --minibatch-size"
        sys.exit(f"This needs about {need / 1e9:.1f} GB, and the device has {have / 1e9:.1f} GB. Lower {lower}.")


def evaluation_due(iterations: int, args: Args) -> bool:
    """Whether the rollout that brought the count to `iterations` was the last, or passed a multiple of --eval-every."""
    passed = args.eval_every > 0 and iterations * args.batch_size % args.eval_every < args.batch_size
    return passed or iterations == args.num_iterations


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def keep_freed_memory() -> None:
    """Otherwise glibc gives back each minibatch's activations, and page faults take a quarter of a CPU update."""
    if sys.platform == "linux":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def train(run: Run, agent: Agent, args: Args, device: torch.device) -> None:
    started = time.perf_counter()
    state = init(agent, torch.zeros(4, 84, 84, dtype=torch.uint8, device=device), args)
    first, seconds = load_checkpoint(run, state)
    pools = make_pools(agent, args, first, device)
    seconds["compile_seconds"] += (saved := time.perf_counter()) - started
    run.resume(first)

    total, initial = args.num_iterations * args.batch_size, first * args.batch_size
    with tqdm(total=total, initial=initial, unit="step", unit_scale=True, smoothing=0, mininterval=1) as bar:
        for iteration in range(first + 1, args.num_iterations + 1):
            started, steps = time.perf_counter(), iteration * args.batch_size
            games = rollout(pools, state.data, args, bar)
            row = update(state, iteration - 1, args, bar)
            if not np.isfinite(list(row.values())).all():
                sys.exit(f"The loss stopped being finite at step {steps}. Try a lower --learning-rate.")
            seconds["train_seconds"] += time.perf_counter() - started
            row = {"global_step": steps, "charts/SPS": steps / seconds["train_seconds"], **row}
            if games:
                row["charts/episodic_return"], row["charts/episodic_length"] = np.mean(games, 0).tolist()
                bar.set_postfix_str(f"return {row['charts/episodic_return']:.1f}", refresh=False)
            if evaluation_due(iteration, args):
                scores, capped = evaluate(agent, args)
                row["eval/return"] = float(np.mean(scores))
            run.log(row)
            if iteration < args.num_iterations and time.perf_counter() - saved >= args.checkpoint_every:
                save_checkpoint(run, state, iteration, seconds)
                saved = time.perf_counter()
    run.write("weights.pt", serialize({name: x.cpu() for name, x in agent.state_dict().items()}))
    run.finish(total, scores, capped, seconds | {"peak_gpu_bytes": torch.cuda.max_memory_reserved()})


def main(args: Args) -> None:
    if args.env_id not in envpool.list_all_envs() or not hasattr(envpool.make_spec(args.env_id).config, "noop_max"):
        sys.exit(f"--env-id {args.env_id!r} is not an envpool Atari game, such as Alien-v5 or MsPacman-v5")
    cuda = torch.cuda.is_available()
    device = torch.device("cuda" if cuda else "cpu")
    check_sizes(args, 1, torch.cuda.mem_get_info()[1] if cuda else 0)
    run = Run({"algo": "reppo", **asdict(args)}, torch.cuda.get_device_name() if cuda else "cpu")

    torch.manual_seed(args.seed)
    keep_freed_memory()
    torch.backends.cudnn.benchmark = True
    agent = Agent(envpool.make_spec(args.env_id).action_space.n).to(device)
    agent.mixed_precision = has_native_bfloat16(device)
    if not run.finished:
        train(run, agent, args, device)
    if args.capture_video:
        agent.load_state_dict(torch.load(run.folder / "weights.pt", weights_only=True))
        with imageio.get_writer(run.folder / "video.mp4", fps=15, macro_block_size=2) as video:
            evaluate(agent, replace(args, eval_episodes=1), video.append_data)
    run.close()


if __name__ == "__main__":
    main(tyro.cli(Args))
