"""RePPO on your own Gymnasium environment: PPO whose policy maximises the best of m retries, and so explores.

Algorithm 1 of Nishimori et al., "Emergence of Exploration in Policy Gradient Reinforcement Learning via Retrying"
(arXiv 2606.00151), for any discrete actions. Equation numbers are the paper's. The MLP is small, and runs on the CPU.

    python reppo_gymnasium.py --env-id CartPole-v1
    python reppo_gymnasium.py --env-id my_module:MyEnv-v0 --m 1.4

Shapes: T steps of a rollout, E environments, B samples, K actions, N reference returns.
"""

# /// script
# requires-python = ">=3.11"
# dependencies = ["gymnasium[classic-control]>=1.4", "imageio[ffmpeg]", "torch>=2.13", "tqdm", "tyro>=1", "wandb"]
# ///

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

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from tqdm import tqdm

LIBRARIES = ("torch", "gymnasium", "numpy")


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
    """Train RePPO on a Gymnasium environment with discrete actions. The same command again resumes the run."""

    env_id: str = "CartPole-v1"  # a registered id, or module:id to import the module that registers it
    m: Positive = 1.2  # retries: above 1 the policy explores for longer, below 1 it commits sooner
    seed: Whole = 1  # seeds the network, the sampling and the environments
    total_timesteps: Count = 300_000  # environment steps, rounded down to whole rollouts

    learning_rate: Positive = 2e-3  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to 0
    num_envs: Count = 8  # episodes played in parallel
    num_steps: Count = 128  # steps of each environment in a rollout
    minibatch_size: Count = 128  # samples in a gradient step
    update_epochs: Count = 4  # passes over each rollout
    gamma: Fraction = 0.99  # discount
    gae_lambda: Fraction = 0.8  # λ of the λ-return
    clip_coef: Positive = 0.2  # PPO's clipping range
    clip_vloss: bool = False  # clip the critic's change too, which suits only returns of about 1
    norm_adv: bool = True  # normalise advantages in each minibatch
    ent_coef: NonNegative = 0.0  # entropy bonus
    vf_coef: NonNegative = 0.5  # weight of the critic's loss
    max_grad_norm: Positive = 0.5  # gradients are clipped to this norm

    eval_every: Whole = 0  # steps between evaluations; 0 = only at the end
    eval_episodes: Count = 20  # greedy episodes in an evaluation
    eval_max_steps: Count = 10_000  # steps after which an evaluation episode is cut off

    output_dir: str = "runs"  # the run's folder is made below this one
    checkpoint_every: NonNegative = 60.0  # seconds between checkpoints
    track: bool = False  # mirror the metrics to wandb
    wandb_project_name: str = "reppo"  # project for --track
    wandb_entity: str | None = None  # team or user for --track
    capture_video: bool = False  # record one episode of the trained policy

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def num_iterations(self) -> int:
        return self.total_timesteps // self.batch_size

    @property
    def memory_bytes(self) -> float:
        """Roughly: the rollout, its shuffled copy and the kernel's K × K comparisons, then the environments."""
        inputs, actions = sizes(self.env_id)
        return (12 * inputs + 16 * actions**2 + 1e3) * self.batch_size + 1e4 * self.num_envs


class Rollout(NamedTuple):
    """Each field is (T + 1, E, ...). The last row serves only to bootstrap."""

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


def orthogonal(layer: Any, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(inputs: int, outputs: int, gain: float) -> nn.Module:
    hidden = orthogonal(nn.Linear(inputs, 64)), nn.Tanh(), orthogonal(nn.Linear(64, 64)), nn.Tanh()
    return nn.Sequential(*hidden, orthogonal(nn.Linear(64, outputs), gain))


class Agent(nn.Module):
    """Flat observations (B, inputs) -> logits (B, K) and Q-values (B, K)."""

    def __init__(self, inputs: int, num_actions: int) -> None:
        super().__init__()
        self.actor, self.critic = mlp(inputs, num_actions, 0.01), mlp(inputs, num_actions, 1.0)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        return self.actor(obs), self.critic(obs)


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


def env_seeds(args: Args, start: int, count: int) -> list[int]:
    """Training counts up from 0, evaluation stays below it. The stride, 2³¹/φ, keeps run seeds far apart."""
    return [(args.seed * 1_327_217_885 + i) % 2**31 for i in range(start, start + count)]


def make_env(env_id: str, **options: Any) -> Any:
    """The environment, with flat observations and actions that count from 0. Add your own wrappers here."""
    env: Any = gym.make(env_id, **options)
    space = env.action_space
    if not isinstance(space, gym.spaces.Discrete):
        sys.exit(f"--env-id {env_id} has the actions {space}. RePPO ranks all actions, so it needs Discrete ones.")
    if space.start:
        env = gym.wrappers.TransformAction(env, lambda action: action + space.start, gym.spaces.Discrete(space.n))
    is_flat = isinstance(env.observation_space, gym.spaces.Box) and len(env.observation_space.shape) == 1
    return env if is_flat else gym.wrappers.FlattenObservation(env)


def sizes(env_id: str) -> tuple[int, int]:
    """The number of inputs and of actions."""
    try:
        with make_env(env_id) as env:
            return gym.spaces.flatdim(env.observation_space), int(env.action_space.n)
    except NotImplementedError:
        sys.exit(f"--env-id {env_id} has observations that cannot be flattened. Wrap it in `make_env`.")
    except (gym.error.Error, ImportError, TypeError, ValueError) as error:
        sys.exit(f"--env-id {env_id} cannot be used: {error}")


class Games:
    """The training environments, with their episodes in progress."""

    def __init__(self, args: Args, iteration: int) -> None:
        seeds = env_seeds(args, iteration * args.num_envs, args.num_envs)  # new ones for a resumed run
        self.envs: Any = gym.vector.SyncVectorEnv([lambda: make_env(args.env_id)] * args.num_envs, copy=False)
        self.obs, self.done = np.float32(self.envs.reset(seed=[*seeds])[0]), np.zeros(args.num_envs, bool)
        self.score, self.length = np.zeros((2, args.num_envs))
        torch.manual_seed(seeds[0])


@torch.no_grad()
def rollout(agent: Agent, games: Games, args: Args) -> tuple[Rollout, list[tuple[float, float]]]:
    """The next T steps, and the score and length of each episode that ended."""
    steps, episodes = [], []
    gumbel = -torch.empty(args.num_steps, args.num_envs, games.envs.single_action_space.n).exponential_().log().numpy()
    for noise in gumbel:
        obs, valid = np.array(games.obs, np.float32), ~games.done
        action = (agent.actor(torch.from_numpy(obs)).numpy() + noise).argmax(-1)  # a sample of the softmax
        games.obs, reward, terminated, truncated, _ = games.envs.step(action)
        games.done = terminated | truncated
        steps.append((obs, action, np.float32(reward), terminated, games.done, valid))
        games.score, games.length = games.score + reward, games.length + valid
        for i in np.flatnonzero(games.done):
            episodes.append((games.score[i], games.length[i]))
            games.score[i] = games.length[i] = 0
    steps.append((np.array(games.obs, np.float32), *steps[-1][1:]))
    seen, taken, paid, *flags = (torch.from_numpy(np.stack(x)) for x in zip(*steps, strict=True))
    logits, q = agent(seen)
    return Rollout(seen, taken, logits.log_softmax(-1), q, paid, *flags, *torch.zeros(2, *paid.shape)), episodes


def update(agent: Agent, optimizer: torch.optim.Adam, data: Rollout, iteration: int, args: Args) -> dict[str, float]:
    """Learn from a rollout. Returns the mean losses."""
    fill_targets(data, args)
    remaining = 1 - iteration / args.num_iterations if args.anneal_lr else 1.0
    optimizer.param_groups[0]["lr"] = args.learning_rate * remaining
    losses, parameters = [], list(agent.parameters())
    for _ in range(args.update_epochs):
        order = torch.randperm(args.batch_size)
        for batch in zip(*(x.flatten(0, 1)[order].split(args.minibatch_size) for x in data), strict=True):
            optimizer.zero_grad()
            loss, parts = loss_fn(agent, Rollout(*batch), args)
            loss.backward()
            grad_norm = nn.utils.clip_grad_norm_(parameters, args.max_grad_norm, foreach=True)
            optimizer.step()
            losses.append([*parts.tolist(), grad_norm.item()])
    return {f"losses/{name}": x for name, x in zip(LOSSES, np.mean(losses, 0).tolist(), strict=True)}


@torch.no_grad()
def evaluate(agent: Agent, args: Args, film: Callable | None = None) -> tuple[list[float], int]:
    """The scores of greedy episodes, and how many --eval-max-steps cut off. `film` receives the frames."""
    scores: list[float] = []
    capped = 0
    with make_env(args.env_id, **({"render_mode": "rgb_array"} if film else {})) as env:
        for seed in env_seeds(args, -args.eval_episodes, args.eval_episodes):
            obs, score = env.reset(seed=seed)[0], 0.0
            for _ in range(args.eval_max_steps):
                if film:
                    film(env.render())
                action = agent.actor(torch.from_numpy(np.array(obs, np.float32))).argmax().item()
                obs, reward, terminated, truncated, _ = env.step(action)
                score += float(reward)
                if terminated or truncated:
                    break
            if not math.isfinite(score):
                sys.exit(f"--env-id {args.env_id} gave a reward that is not finite")
            scores, capped = [*scores, score], capped + (not (terminated or truncated))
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


def train(run: Run, agent: Agent, args: Args) -> None:
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
    first, seconds = 0, {"train_seconds": 0.0, "compile_seconds": 0.0}
    if (run.folder / "checkpoint").exists():
        weights, adam, first, seconds = torch.load(run.folder / "checkpoint", weights_only=True)
        agent.load_state_dict(weights)
        optimizer.load_state_dict(adam)
    run.resume(first)
    games, saved = Games(args, first), time.perf_counter()

    total, initial = args.num_iterations * args.batch_size, first * args.batch_size
    with tqdm(total=total, initial=initial, unit="step", unit_scale=True, smoothing=0, mininterval=1) as bar:
        for iteration in range(first + 1, args.num_iterations + 1):
            started, steps = time.perf_counter(), iteration * args.batch_size
            data, episodes = rollout(agent, games, args)
            row = update(agent, optimizer, data, iteration - 1, args)
            if not np.isfinite(list(row.values())).all():
                sys.exit(f"The loss stopped being finite at step {steps}. Check the rewards, or lower --learning-rate.")
            seconds["train_seconds"] += time.perf_counter() - started
            row = {"global_step": steps, "charts/SPS": steps / seconds["train_seconds"], **row}
            if episodes:
                row["charts/episodic_return"], row["charts/episodic_length"] = np.mean(episodes, 0).tolist()
                bar.set_postfix_str(f"return {row['charts/episodic_return']:.2f}", refresh=False)
            if evaluation_due(iteration, args):
                scores, capped = evaluate(agent, args)
                row["eval/return"] = float(np.mean(scores))
            run.log(row)
            if iteration < args.num_iterations and time.perf_counter() - saved >= args.checkpoint_every:
                run.write("checkpoint", serialize((agent.state_dict(), optimizer.state_dict(), iteration, seconds)))
                saved = time.perf_counter()
            bar.update(args.batch_size)
    games.envs.close()
    run.write("weights.pt", serialize(agent.state_dict()))
    run.finish(total, scores, capped, seconds)


def main(args: Args) -> None:
    sys.path.append(os.getcwd())  # for the module in --env-id
    torch.set_num_threads(1)  # more only slow a network this small
    check_sizes(args, 1, 0)
    if args.capture_video:
        with make_env(args.env_id) as env:
            if "rgb_array" not in env.metadata.get("render_modes", ()):
                sys.exit(f"--capture-video needs the render mode rgb_array, which {args.env_id} lacks")
    run = Run({"algo": "reppo", **asdict(args)}, "cpu")

    torch.manual_seed(args.seed)
    agent = Agent(*sizes(args.env_id))
    if not run.finished:
        train(run, agent, args)
    if args.capture_video:
        agent.load_state_dict(torch.load(run.folder / "weights.pt", weights_only=True))
        with imageio.get_writer(run.folder / "video.mp4", fps=30, macro_block_size=2) as video:
            evaluate(agent, replace(args, eval_episodes=1), video.append_data)
    run.close()


if __name__ == "__main__":
    main(tyro.cli(Args))
