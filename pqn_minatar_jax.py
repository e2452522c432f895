"""PQN on MinAtar: Q(λ) with LayerNorm and many environments, and no replay or target network. A baseline for RePPO.

The method is Gallici et al.'s (arXiv 2407.04811). The defaults are Table 5 of arXiv 2606.00151, and the second command
is its Table 4. Everything down to `evaluate` is written for one run; `train` maps it over seeds.

    python pqn_minatar_jax.py --env-id minatar-asterix --num-seeds 10
    python pqn_minatar_jax.py --num-envs 128 --num-steps 32 --minibatch-size 128 --update-epochs 2 \\
        --learning-rate 5e-4 --gae-lambda 0.65

Shapes: T steps of a rollout, E environments, B samples, K actions, C channels.
"""

# /// script
# requires-python = ">=3.11"
# dependencies = ["flax", "imageio[ffmpeg]", "jax>=0.10", "numpy", "optax", "pgx>=2.6", "tqdm", "tyro>=1", "wandb"]
# ///

import fcntl
import hashlib
import json
import math
import os
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import cache, partial
from importlib.metadata import version
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import flax.linen as nn
import imageio.v2 as imageio
import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from flax.serialization import msgpack_restore, msgpack_serialize
from jax import Array
from tqdm import tqdm

LIBRARIES = ("jax", "flax", "optax", "pgx")
Game = Literal["minatar-asterix", "minatar-breakout", "minatar-freeway", "minatar-seaquest", "minatar-space_invaders"]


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
    """Train PQN on a MinAtar game. The same command again resumes the runs."""

    env_id: Game = "minatar-breakout"  # the game
    seed: Whole = 1  # the first seed
    num_seeds: Count = 1  # consecutive seeds to train together
    total_timesteps: Count = 10_000_000  # steps of each run, rounded down to whole rollouts

    learning_rate: Positive = 1e-3  # the optimiser's step size
    anneal_lr: bool = True  # lower the learning rate linearly to 0
    num_envs: Count = 1024  # episodes played in parallel in each run
    num_steps: Count = 128  # steps of each environment in a rollout
    minibatch_size: Count = 1024  # samples in a gradient step
    update_epochs: Count = 3  # passes over each rollout
    gamma: Fraction = 0.99  # discount
    gae_lambda: Fraction = 0.8  # λ of the λ-return
    start_e: Fraction = 1.0  # the first chance of a random action
    end_e: Fraction = 0.05  # the last chance of a random action
    exploration_fraction: Fraction = 0.1  # the share of training over which that chance falls
    max_grad_norm: Positive = 10.0  # gradients are clipped to this norm

    eval_every: Whole = 0  # steps between evaluations; 0 = only at the end
    eval_episodes: Count = 100  # greedy episodes in an evaluation
    eval_max_steps: Count = 30_000  # steps after which an evaluation episode is cut off

    output_dir: str = "runs"  # each run's folder is made below this one
    checkpoint_every: NonNegative = 60.0  # seconds between checkpoints
    track: bool = False  # mirror the metrics to wandb
    wandb_project_name: str = "reppo"  # project for --track
    wandb_entity: str | None = None  # team or user for --track
    capture_video: bool = False  # record one episode of each trained policy

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def num_iterations(self) -> int:
        return self.total_timesteps // self.batch_size

    @property
    def memory_bytes(self) -> float:
        """Roughly, for one run: the rollout, then the activations."""
        stored = math.prod(make_env(self.env_id).observation_shape) + 400
        return stored * self.batch_size + 4e4 * (max(self.num_envs, self.minibatch_size) + self.eval_episodes)


class Games(NamedTuple):
    """E episodes in progress."""

    env: Any
    score: Array
    length: Array


class Transition(NamedTuple):
    obs: Any
    action: Array
    value: Array  # the largest Q
    reward: Array
    done: Array  # the action ended the episode


class State(NamedTuple):
    params: Any
    opt_state: Any
    games: Games
    key: Array
    iteration: Array


def windows(x: Array, size: int) -> Array:
    """Each size × size window as a vector. A Dense layer on these is a convolution, and much faster than nn.Conv."""
    out = x.shape[1] - size + 1
    rows = jnp.concatenate([x[:, :, j : j + out] for j in range(size)], -1)
    return jnp.concatenate([rows[:, i : i + out] for i in range(size)], -1)


class LayerNorm(nn.Module):
    """nn.LayerNorm in matrix products. On a CPU, XLA is slow to sum narrow rows and the gradients of a broadcast."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        mean = jnp.full((width, width), 1 / width)
        x = x - x @ mean
        x = x * jax.lax.rsqrt(x**2 @ mean + 1e-6)
        scale, bias = self.param("scale", nn.initializers.ones, width), self.param("bias", nn.initializers.zeros, width)
        return x @ jnp.diag(scale) + bias


class Network(nn.Module):
    """Observations (B, 10, 10, C) -> Q-values (B, K)."""

    num_actions: int

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        dense = partial(nn.Dense, kernel_init=nn.initializers.he_normal())
        norm = LayerNorm if jax.default_backend() == "cpu" else nn.LayerNorm
        x = dense(16)(windows(obs / 255, 3).reshape(len(obs) * 64, -1))  # binary, yet scaled as in the published PQN
        x = nn.relu(norm()(x)).reshape(len(obs), -1)
        x = nn.relu(norm()(dense(128)(x)))
        return nn.Dense(self.num_actions)(x)


def lambda_returns(reward: Array, done: Array, value: Array, args: Args) -> Array:
    """λ-returns (T, E) from rewards and ends (T, E) and values (T + 1, E)."""

    def step(later: Array, now: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        reward, done, next_value = now
        returns = reward + args.gamma * ~done * ((1 - args.gae_lambda) * next_value + args.gae_lambda * later)
        return returns, returns

    return jax.lax.scan(step, value[-1], (reward, done, value[1:]), reverse=True)[1]


def pick(values: Array, action: Array) -> Array:
    """values[i, action[i]], as a product: the gradient of a gather is a slow scatter."""
    return (values * jax.nn.one_hot(action, values.shape[-1])).sum(-1)


def targets(data: Transition, last_q: Array, args: Args) -> Array:
    """Q(λ): the λ-return (T, E) with V = max Q."""
    return lambda_returns(data.reward, data.done, jnp.concatenate([data.value, last_q.max(-1)[None]]), args)


def loss_fn(params: Any, batch: tuple[Transition, Array], args: Args) -> tuple[Array, dict[str, Array]]:
    data, returns = batch
    q = pick(make_network(args).apply(params, data.obs), data.action)
    loss = ((q - returns) ** 2).mean() / 2
    return loss, {"value_loss": loss, "q_values": q.mean()}


@cache
def make_env(env_id: Game) -> Any:
    with jax.ensure_compile_time_eval():  # importing pgx makes arrays: never inside a trace, or before `main` sets up
        import pgx

        return pgx.make(env_id)


def make_network(args: Args) -> Any:
    return Network(make_env(args.env_id).num_actions)


def learning_rate(args: Args) -> Callable[[Any], Any]:
    """The rate after so many gradient steps. It changes between rollouts."""
    per_rollout = args.update_epochs * args.batch_size // args.minibatch_size
    return lambda count: args.learning_rate * (1 - args.anneal_lr * (count // per_rollout) / float(args.num_iterations))


def make_optimizer(rate: Any, args: Args) -> optax.GradientTransformation:
    return optax.flatten(optax.chain(optax.clip_by_global_norm(args.max_grad_norm), optax.radam(rate)))


def new_games(key: Array, count: int, args: Args) -> Games:
    env = jax.vmap(make_env(args.env_id).init)(jax.random.split(key, count))
    return Games(env, jnp.zeros(count), jnp.zeros(count))


def step_games(games: Games, action: Array, key: Array, args: Args) -> tuple[Games, Array, Array, dict[str, Array]]:
    """Step, and restart what ended. Returns the games, reward, done, and totals over the episodes that ended."""
    game = make_env(args.env_id)
    from pgx.experimental import auto_reset

    env = jax.vmap(auto_reset(game.step, game.init))(games.env, action, jax.random.split(key, len(action)))
    reward, done = env.rewards[:, 0], env.terminated
    score, length = games.score + reward, games.length + 1
    ended = {"charts/episodic_return": (score * done).sum(), "charts/episodic_length": (length * done).sum()}
    return Games(env, score * ~done, length * ~done), reward, done, ended


def init(seed: Array, args: Args) -> State:
    key, games_key, network_key = jax.random.split(jax.random.PRNGKey(seed), 3)
    games = new_games(games_key, args.num_envs, args)
    params = make_network(args).init(network_key, games.env.observation)
    return State(params, make_optimizer(learning_rate(args), args).init(params), games, key, jnp.int32(0))


def rollout(
    params: Any, games: Games, epsilon: Array, key: Array, args: Args
) -> tuple[Games, Transition, Any, dict[str, Array]]:
    """Play T steps. Returns the games, the steps, the next observation, and means over the episodes that ended."""

    def step(games: Games, keys: Array) -> tuple[Games, Any]:
        obs = games.env.observation
        q = make_network(args).apply(params, obs)
        explore = jax.random.bernoulli(keys[0], epsilon, (len(q),))
        action = jnp.where(explore, jax.random.randint(keys[2], (len(q),), 0, q.shape[-1]), q.argmax(-1))
        games, reward, done, ended = step_games(games, action, keys[1], args)
        return games, (Transition(obs, action, q.max(-1), reward, done), ended)

    games, (data, ended) = jax.lax.scan(step, games, jax.random.split(key, (args.num_steps, 3)))
    return games, data, games.env.observation, {name: x.sum() / data.done.sum() for name, x in ended.items()}


def descend(
    loss: Callable, optimizer: Any, params: Any, opt_state: Any, batch: Any, keys: Array, args: Args
) -> tuple[Any, Any, dict[str, Array]]:
    """One shuffled pass of minibatch steps over `batch` (T, E, ...) for each key. Also returns the mean losses."""
    batch = jax.tree.map(lambda x: x.reshape(args.batch_size, *x.shape[2:]), batch)
    order = jax.vmap(lambda key: jax.random.permutation(key, args.batch_size))(keys)

    def step(learner: tuple[Any, Any], index: Array) -> tuple[Any, Any]:
        params, opt_state = learner
        grads, parts = jax.grad(loss, has_aux=True)(params, jax.tree.map(lambda x: x[index], batch), args)
        updates, opt_state = optimizer.update(grads, opt_state)
        return (optax.apply_updates(params, updates), opt_state), parts

    (params, opt_state), parts = jax.lax.scan(step, (params, opt_state), order.reshape(-1, args.minibatch_size))
    return params, opt_state, {f"losses/{name}": x.mean() for name, x in parts.items()}


def update(state: State, args: Args) -> tuple[State, dict[str, Array]]:
    """One iteration of PQN, and its metrics."""
    keys = jax.random.split(state.key, 2 + args.update_epochs)
    decay = max(1, int(args.exploration_fraction * args.num_iterations))
    epsilon = args.start_e + (args.end_e - args.start_e) * jnp.minimum(state.iteration / decay, 1)
    games, data, next_obs, metrics = rollout(state.params, state.games, epsilon, keys[1], args)
    returns = targets(data, make_network(args).apply(state.params, next_obs), args)
    optimizer, batch = make_optimizer(learning_rate(args), args), (data, returns)
    params, opt_state, losses = descend(loss_fn, optimizer, state.params, state.opt_state, batch, keys[2:], args)
    return State(params, opt_state, games, keys[0], state.iteration + 1), metrics | losses | {"charts/epsilon": epsilon}


def greedy(params: Any, obs: Array, args: Args) -> Array:
    return make_network(args).apply(params, obs).argmax(-1)


def play_step(params: Any, games: Games, key: Array, args: Args) -> Games:
    """A greedy step with no restarts: pgx leaves an ended episode as it is, with no reward."""
    action = greedy(params, games.env.observation, args)
    env = jax.vmap(make_env(args.env_id).step)(games.env, action, jax.random.split(key, len(action)))
    return Games(env, games.score + env.rewards[:, 0], games.length + 1)


def evaluate(state: State, args: Args) -> tuple[Array, Array, dict[str, Array]]:
    """The returns of greedy episodes, how many were cut off, and the metrics to log."""
    start_key, key = jax.random.split(jax.random.fold_in(state.key, 2**31))

    def playing(games: Games) -> Array:
        return ~games.env.terminated.all() & (games.length[0] < float(args.eval_max_steps))

    def step(games: Games) -> Games:
        return play_step(state.params, games, jax.random.fold_in(key, games.length[0].astype(int)), args)

    games = jax.lax.while_loop(playing, step, new_games(start_key, args.eval_episodes, args))
    return games.score, (~games.env.terminated).sum(), {"eval/return": games.score.mean()}


def film(params: Any, key: Array, args: Args) -> Iterator[np.ndarray]:
    """The frames of one greedy episode, with a colour for each channel of the observation."""
    games, step = new_games(key, 1, args), jax.jit(play_step, static_argnums=3)
    channel = np.arange(1, games.env.observation.shape[-1] + 1)
    hues = 150 + 105 * np.cos(2 * np.pi * (channel[:, None] / len(channel) + [0, 0.3, 0.6]))
    palette = np.vstack([[0, 0, 0], hues]).astype(np.uint8)
    for t in range(args.eval_max_steps):
        yield palette[(np.asarray(games.env.observation)[0] * channel).max(-1)].repeat(16, 0).repeat(16, 1)
        if games.env.terminated.item():
            break
        games = step(params, games, jax.random.fold_in(key, t), args)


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


def save_checkpoint(run: Run, state: Any, iteration: int, seconds: dict[str, float]) -> None:
    arrays = {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(state)}
    run.write("checkpoint", msgpack_serialize({"arrays": arrays, "iteration": iteration, "seconds": seconds}))


def load_checkpoint(run: Run) -> dict[str, Any]:
    if not (run.folder / "checkpoint").exists():
        return {"arrays": None, "iteration": 0, "seconds": {"train_seconds": 0.0, "compile_seconds": 0.0}}
    return msgpack_restore((run.folder / "checkpoint").read_bytes())


def restore(fresh: Any, checkpoints: list[dict[str, Any]]) -> Any:
    """The runs' saved arrays, stacked into the structure of `fresh`."""

    def stack(path: Any, like: Array) -> Array:
        name = jax.tree_util.keystr(path)
        if any(np.shape(saved["arrays"].get(name)) != like.shape[1:] for saved in checkpoints):
            sys.exit(f"The checkpoint's {name} does not fit this script's code. Choose another --output-dir.")
        return jnp.stack([saved["arrays"].pop(name) for saved in checkpoints])

    return jax.tree.map_with_path(stack, fresh)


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


@cache
def over_runs(fn: Callable, args: Args) -> Any:
    """`fn`, compiled for a batch of runs. `update` may overwrite the state that it is given."""
    return jax.jit(jax.vmap(partial(fn, args=args)), donate_argnums=(0,) if fn is update else ())


def gpu_bytes(kind: str) -> int:
    return (jax.devices()[0].memory_stats() or {}).get(kind, 0)


def one_run(tree: Any, i: int) -> Any:
    return jax.tree.map(lambda x: np.asarray(x)[i], tree)


def train(runs: list[Run], checkpoints: list[dict[str, Any]], args: Args, bar: tqdm) -> Iterator[None]:
    """Train runs that stand at the same iteration as one batch, pausing after each iteration."""
    started, first = time.perf_counter(), checkpoints[0]["iteration"]
    swept = {name: jax.tree.map(lambda *x: np.array(x), *(run.flags[name] for run in runs)) for name in SWEPT}
    state = over_runs(init, args)(**swept)
    step = over_runs(update, args).lower(state).compile()
    state = restore(state, checkpoints) if first else state
    seconds, live = checkpoints[0]["seconds"], dict(enumerate(runs))
    seconds["compile_seconds"] += (saved := time.perf_counter()) - started
    for run in runs:
        run.resume(first)
    bar.unpause()

    for iteration in range(first + 1, args.num_iterations + 1):
        started, steps = time.perf_counter(), iteration * args.batch_size
        state, metrics = jax.block_until_ready(step(state))
        seconds["train_seconds"] += time.perf_counter() - started
        if evaluation_due(iteration, args):
            scores, capped, evaluation = over_runs(evaluate, args)(state)
            metrics |= evaluation
        metrics = jax.device_get(metrics)
        for i, run in list(live.items()):
            row = {name: float(x) for name, x in one_run(metrics, i).items()}
            if not all(math.isfinite(x) for name, x in row.items() if name.startswith("losses/")):
                bar.write(f"The loss stopped being finite at step {steps}: {live.pop(i).folder}", sys.stderr)
                continue
            row = {name: x for name, x in row.items() if math.isfinite(x)}  # NaN where no episode ended
            run.log({"global_step": steps, "charts/SPS": steps / seconds["train_seconds"], **row})
            if "charts/episodic_return" in row:
                bar.set_postfix_str(f"return {row['charts/episodic_return']:.2f}", refresh=False)
            if iteration == args.num_iterations:
                run.write("weights.msgpack", msgpack_serialize(one_run(state.params, i)))
                cost = seconds | {"runs_together": len(runs), "peak_gpu_bytes": gpu_bytes("peak_bytes_in_use")}
                run.finish(steps, scores[i].tolist(), int(capped[i]), cost)
        if not live:
            return
        if iteration < args.num_iterations and time.perf_counter() - saved >= args.checkpoint_every:
            for i, run in live.items():
                save_checkpoint(run, one_run(state, i), iteration, seconds)
            saved = time.perf_counter()
        bar.update(len(runs) * args.batch_size)
        yield


def train_all(runs: list[Run], args: Args) -> None:
    """A GPU trains runs as one vmapped batch. A CPU is faster taking them in turns."""
    batches: dict[Any, dict[Run, Any]] = {}
    for run in runs:
        checkpoint = load_checkpoint(run)
        batches.setdefault(run if jax.default_backend() == "cpu" else checkpoint["iteration"], {})[run] = checkpoint
    done = args.batch_size * sum(saved["iteration"] for batch in batches.values() for saved in batch.values())
    total = args.batch_size * args.num_iterations * len(runs)
    with tqdm(total=total, initial=done, unit="step", unit_scale=True, smoothing=0.1, mininterval=1) as bar:
        try:
            for _ in zip_longest(*(train(list(batch), list(batch.values()), args, bar) for batch in batches.values())):
                pass
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            sys.exit("The device ran out of memory. Lower --num-seeds, the runs in a command, or --minibatch-size.")


SWEPT = ("seed",)  # the arguments of `init`, in which the runs of one command differ


def variants(args: Args) -> list[dict[str, Any]]:
    """The flags of each seed's runs."""
    return [{"algo": "pqn", **asdict(args)}]


def main(args: Args) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # so that several commands can share a GPU
    os.environ.setdefault("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")  # starts ffmpeg without a fork, unsafe beside JAX
    default_cache = str(Path.home() / ".cache/reppo")
    jax.config.update("jax_compilation_cache_dir", os.environ.get("JAX_COMPILATION_CACHE_DIR", default_cache))
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")  # jobs that share those caches can crash
    device, seeds = jax.devices()[0].device_kind, range(args.seed, args.seed + args.num_seeds)
    check_sizes(args, len(variants(args)) * len(seeds), gpu_bytes("bytes_limit"))
    runs = [Run(flags | {"seed": seed}, device) for flags in variants(args) for seed in seeds]
    if unfinished := [run for run in runs if not run.finished]:
        train_all(unfinished, args)
    for run in runs:
        if run.finished and args.capture_video:
            params = jax.device_put(msgpack_restore((run.folder / "weights.msgpack").read_bytes()))
            with imageio.get_writer(run.folder / "video.mp4", fps=15) as video:
                for frame in film(params, jax.random.PRNGKey(run.flags["seed"]), args):
                    video.append_data(frame)
        run.close()
    if failed := sum(not run.finished for run in runs):
        sys.exit(f"{failed} of {len(runs)} runs have no result, as their loss stopped being finite.")


if __name__ == "__main__":
    main(tyro.cli(Args))
