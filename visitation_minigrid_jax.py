"""Soft actor-critic on MiniGrid, with a bonus for actions after which the agent's future positions are spread out.

Bolland, Lambrechts and Ernst, "Off-Policy Maximum Entropy RL with Future State and Action Visitation Measures" (arXiv
2412.06655), as presented in Bolland's talk "Reimagining Exploration". `conditional` learns the discounted future
d(s̄ | s, a) = (1 − γ) Σ_Δ γ^(Δ−1) P(s_Δ = s̄ | s, a) by TD; `marginal` learns one distribution for all states; `sac` has
no bonus. Everything down to `evaluate` is written for one run; `train` maps it over seeds.

    python visitation_minigrid_jax.py --env-id MiniGrid-Empty-16x16-v0 --total-timesteps 25000 --num-seeds 3
    python visitation_minigrid_jax.py --env-id MiniGrid-FourRooms-v0 --algo marginal --reward-coef 0

Shapes: B samples, C components of an observation, n cells along the inside of a room, L layouts.
"""

# /// script
# requires-python = ">=3.11"
# dependencies = ["flax", "imageio[ffmpeg]", "jax>=0.10", "matplotlib", "minigrid>=3", "optax", "tqdm", "tyro", "wandb"]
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
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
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
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from minigrid.core.world_object import Wall
from minigrid.envs import CrossingEnv, EmptyEnv, FourRoomsEnv
from tqdm import tqdm

LIBRARIES = ("jax", "flax", "optax", "minigrid")
Room = Literal[
    "MiniGrid-Empty-16x16-v0",
    "MiniGrid-SimpleCrossingS9N1-v0",
    "MiniGrid-SimpleCrossingS11N1-v0",
    "MiniGrid-SimpleCrossingS13N1-v0",
    "MiniGrid-SimpleCrossingS15N1-v0",
    "MiniGrid-FourRooms-v0",
]
ACTIONS = 7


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


Discount = Annotated[float, number(float, "a number between 0 and 1", lambda x: 0 < x < 1)]


@dataclass(frozen=True)
class Args:
    """Train soft actor-critic with a visitation bonus in a MiniGrid room. The same command again resumes the runs."""

    env_id: Room = "MiniGrid-Empty-16x16-v0"  # the room
    algo: Literal["conditional", "marginal", "sac"] = "conditional"  # the bonus
    reward_coef: NonNegative = 1.0  # weight of the room's reward; 0 = pure exploration
    seed: Whole = 1  # the first seed
    num_seeds: Count = 1  # consecutive seeds to train together
    total_timesteps: Count = 500_000  # steps of each run, with one update each, rounded down to whole --num-steps

    bonus_coef: NonNegative = 0.01  # weight of the visitation bonus
    ent_coef: NonNegative = 0.002  # weight of the action entropy
    gamma: Discount = 0.98  # discount of rewards and of visits
    horizon: Count = 10  # stored steps that a visitation target may look ahead
    learning_rate: Positive = 1e-5  # Adam's step size for the actor and the visitation model
    critic_learning_rate: Positive = 1e-4  # Adam's step size for the critic
    tau: Fraction = 0.1  # how far the target critic moves to the critic on each step
    buffer_size: Count = 1000  # transitions kept
    minibatch_size: Count = 32  # samples in a gradient step
    num_steps: Count = 200  # steps between rows of metrics

    eval_every: Whole = 200  # steps between evaluations; 0 = only at the end
    eval_episodes: Count = 64  # episodes in an evaluation, which samples from the policy
    eval_max_steps: Count = 200  # steps of an evaluation episode

    output_dir: str = "runs"  # each run's folder is made below this one
    checkpoint_every: NonNegative = 60.0  # seconds between checkpoints
    track: bool = False  # mirror the metrics to wandb
    wandb_project_name: str = "reppo"  # project for --track
    wandb_entity: str | None = None  # team or user for --track
    capture_video: bool = False  # record one episode of each trained policy

    @property
    def batch_size(self) -> int:
        return self.num_steps

    @property
    def num_iterations(self) -> int:
        return self.total_timesteps // self.batch_size

    @property
    def memory_bytes(self) -> float:
        """Roughly, for one run: the networks, the buffer, the evaluation's paths, and the activations."""
        stored = self.buffer_size + self.num_steps + self.eval_episodes * self.eval_max_steps
        return 2e7 + 200 * stored + 2e4 * self.eval_episodes + (2e4 + 20 * self.horizon) * self.minibatch_size


class Rooms(NamedTuple):
    """A bank of layouts. Positions are (x, y) inside the outer wall, counted from 0."""

    walls: np.ndarray  # (L, n, n)
    goal: np.ndarray  # (L, 2)
    start: np.ndarray  # (L, C): direction, x, y, then what tells the layouts apart
    used: np.ndarray  # (C, n): the values that each component can take
    time_limit: int


class Game(NamedTuple):
    layout: Array
    obs: Array  # (C,)
    time: Array


class Transition(NamedTuple):
    obs: Array
    action: Array
    next_obs: Array
    terminated: Array  # the action reached the goal, which pays 1
    done: Array  # the action ended the episode
    time: Array  # steps of the episode before this one


class State(NamedTuple):
    params: Any  # "actor", "critic" and, with a bonus, "visitation"
    opt_state: Any
    target_critic: Any
    buffer: Transition  # oldest first
    game: Game
    key: Array


class MLP(nn.Module):
    depth: int
    size: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        dense = partial(nn.Dense, kernel_init=nn.initializers.orthogonal(math.sqrt(2)))
        for _ in range(self.depth):
            x = nn.tanh(dense(256)(x))
        return dense(self.size)(x)


def make_minigrid(env_id: str) -> Any:
    if crossing := re.search(r"CrossingS(\d+)N1", env_id):
        return CrossingEnv(size=int(crossing[1]), num_crossings=1, obstacle_type=Wall, max_steps=200)
    return FourRoomsEnv() if "FourRooms" in env_id else EmptyEnv(size=16, max_steps=200)


@cache
def make_rooms(env_id: str) -> Rooms:
    """Layout i is what minigrid itself builds from seed i."""
    env, layouts = make_minigrid(env_id), []
    n = env.width - 2
    for seed in range({EmptyEnv: 1, CrossingEnv: 1024, FourRoomsEnv: 8192}[type(env)]):
        env.reset(seed=seed)
        cells = np.array([cell.type if cell else "" for cell in env.grid.grid]).reshape(n + 2, n + 2).T[1:-1, 1:-1]
        walls, goal = cells == "wall", np.argwhere(cells == "goal")[0]
        components = [(env.agent_dir, 4), (env.agent_pos[0] - 1, n), (env.agent_pos[1] - 1, n)]
        if isinstance(env, CrossingEnv):
            vertical = walls.sum(1).max() > 1
            line = walls.sum(int(vertical)).argmax()
            gap = (line, walls[line].argmin()) if vertical else (walls[:, line].argmin(), line)
            components += [(gap[0], n), (gap[1], n), (vertical, 2)]
        if isinstance(env, FourRoomsEnv):
            doors = *np.flatnonzero(~walls[n // 2]), *np.flatnonzero(~walls[:, n // 2])
            components += [(x, n) for x in (*goal, *doors)]
        start, sizes = np.array(components).T
        layouts.append((walls, goal, start))
    walls, goal, start = (np.array(x) for x in zip(*layouts, strict=True))
    return Rooms(walls, goal, start, np.arange(n) < sizes[:, None], env.max_steps)


def new_game(key: Array, rooms: Rooms) -> Game:
    layout = jax.random.randint(key, (), 0, len(rooms.start))
    return Game(layout, jnp.asarray(rooms.start)[layout], jnp.int32(0))


def step_game(game: Game, action: Array, rooms: Rooms) -> tuple[Game, Array]:
    """Actions 0 and 1 turn, 2 moves, and the rest do nothing in these rooms. Also returns whether this is the goal."""
    direction, here = (game.obs[0] - (action == 0) + (action == 1)) % 4, game.obs[1:3]
    ahead = jnp.clip(here + jnp.array([[1, 0], [0, 1], [-1, 0], [0, -1]])[direction], 0, rooms.walls.shape[1] - 1)
    here = jnp.where((action == 2) & ~jnp.asarray(rooms.walls)[game.layout, ahead[0], ahead[1]], ahead, here)
    obs = jnp.concatenate([direction[None], here, game.obs[3:]])
    return Game(game.layout, obs, game.time + 1), (here == jnp.asarray(rooms.goal)[game.layout]).all()


def encode(obs: Array, action: Array | None, args: Args) -> Array:
    """One-hot vectors side by side: each component of observations (B, C), then the action if there is one."""
    component, value = np.nonzero(make_rooms(args.env_id).used)
    x = (obs[:, component] == value).astype(float)
    return x if action is None else jnp.hstack([x, jax.nn.one_hot(action, ACTIONS)])


def policy(actor: Any, obs: Array, key: Array, args: Args) -> tuple[Array, Array]:
    """Sampled actions (B,) and their log-probabilities."""
    log_probs = nn.log_softmax(jnp.asarray(MLP(2, ACTIONS).apply(actor, encode(obs, None, args))))
    action = jax.random.categorical(key, log_probs)
    return action, pick(log_probs, action)


def q_value(critic: Any, obs: Array, action: Array, args: Args) -> Array:
    return jnp.squeeze(jnp.asarray(MLP(2, 1).apply(critic, encode(obs, action, args))), 1)


def visitation(model: Any, obs: Array, action: Array, args: Args) -> Array:
    """Log-probabilities (B, C, n) of each component of a future observation. The marginal model ignores the present."""
    used = make_rooms(args.env_id).used
    if args.algo == "marginal":
        logits = jnp.broadcast_to(model, (len(obs), *used.shape))
    else:
        flat = jnp.asarray(MLP(4, int(used.sum())).apply(model, encode(obs, action, args)))
        logits = flat[:, used.cumsum().reshape(used.shape) - 1]
    return nn.log_softmax(jnp.where(used, logits, -1e9))


def pick(values: Array, action: Array) -> Array:
    """values[i, action[i]], as a product: the gradient of a gather is a slow scatter."""
    return (values * jax.nn.one_hot(action, values.shape[-1])).sum(-1)


def future_state(buffer: Transition, index: Array, bootstrap: Callable, key: Array, args: Args) -> Array:
    """A draw from d(· | s, a) for each stored step: s_Δ with Δ ~ Geometric(1 − γ), as far as the buffer can tell.

    It cannot past the horizon, the episode's end or its newest entry. There a goal absorbs; from any other state,
    `bootstrap(obs, key)` draws the rest of the way, which is exact as the geometric distribution has no memory.
    """
    delay_key, key = jax.random.split(key)
    delay, newest = jax.random.geometric(delay_key, 1 - args.gamma, index.shape), len(buffer.done) - 1
    window = jnp.minimum(index[:, None] + jnp.arange(args.horizon), newest)
    usable = 1 + (buffer.done[window] | (window == newest)).at[:, -1].set(True).argmax(1)
    last = index + jnp.minimum(delay, usable) - 1
    known = (delay <= usable) | buffer.terminated[last]
    return jnp.where(known[:, None], buffer.next_obs[last], bootstrap(buffer.next_obs[last], key))


def sample(state: State, key: Array, args: Args) -> tuple[Transition, Array, Array]:
    """A minibatch, the observations whose visitation is modelled for it, and weights γ^t with mean 1."""
    index_key, future_key = jax.random.split(key)
    index = jax.random.randint(index_key, (args.minibatch_size,), 0, args.buffer_size)
    batch = jax.tree.map(lambda x: x[index], state.buffer)

    def bootstrap(obs: Array, key: Array) -> Array:
        action_key, key = jax.random.split(key)
        action = policy(state.params["actor"], obs, action_key, args)[0]
        return jax.random.categorical(key, visitation(state.params["visitation"], obs, action, args))

    visited = (
        future_state(state.buffer, index, bootstrap, future_key, args) if args.algo == "conditional" else batch.obs
    )
    return batch, visited, len(index) * nn.softmax(batch.time * math.log(args.gamma))


def visitation_loss(model: Any, state: State, key: Array, args: Args) -> tuple[Array, dict[str, Array]]:
    batch, visited, weight = sample(state, key, args)
    surprise = -pick(visitation(model, batch.obs, batch.action, args), visited).sum(-1)
    loss = (weight * surprise if args.algo == "marginal" else surprise).mean()
    return loss, {"losses/visitation_loss": loss}


def critic_loss(critic: Any, state: State, key: Array, args: Args) -> tuple[Array, dict[str, Array]]:
    sample_key, action_key = jax.random.split(key)
    batch, visited, _ = sample(state, sample_key, args)
    bonus, log_cells = jnp.zeros(()), math.log(make_rooms(args.env_id).walls[0].size)
    if args.algo != "sac":  # one sample of −KL(visited positions ‖ uniform)
        log_q = pick(visitation(state.params["visitation"], batch.obs, batch.action, args), visited)[:, 1:3].sum(-1)
        bonus = jnp.minimum(-log_q - log_cells, math.log(1000) + log_cells)
    action, log_prob = policy(state.params["actor"], batch.next_obs, action_key, args)
    value = q_value(state.target_critic, batch.next_obs, action, args) - args.ent_coef * log_prob
    target = args.reward_coef * batch.terminated + args.bonus_coef * bonus + args.gamma * ~batch.terminated * value
    loss = ((q_value(critic, batch.obs, batch.action, args) - target) ** 2).mean()
    return loss, {"losses/value_loss": loss, "charts/bonus": bonus.mean()}


def actor_loss(actor: Any, state: State, key: Array, args: Args) -> tuple[Array, dict[str, Array]]:
    sample_key, action_key = jax.random.split(key)
    batch, _, weight = sample(state, sample_key, args)
    action, log_prob = policy(actor, batch.obs, action_key, args)
    value = jax.lax.stop_gradient(q_value(state.params["critic"], batch.obs, action, args) - args.ent_coef * log_prob)
    loss = -(weight * (value - value.mean()) * log_prob).mean()
    return loss, {"losses/policy_loss": loss, "losses/entropy": -log_prob.mean()}


def make_optimizer(name: str, args: Args) -> optax.GradientTransformation:
    return optax.adam(args.critic_learning_rate if name == "critic" else args.learning_rate)


def collect(actor: Any, game: Game, key: Array, args: Args) -> tuple[Game, Transition]:
    """One step of training's one environment, with a fresh layout after each episode."""
    rooms, (action_key, reset_key) = make_rooms(args.env_id), jax.random.split(key)
    action = policy(actor, game.obs[None], action_key, args)[0][0]
    after, terminated = step_game(game, action, rooms)
    done = terminated | (after.time == rooms.time_limit)
    transition = Transition(game.obs, action, after.obs, terminated, done, game.time)
    return jax.tree.map(partial(jnp.where, done), new_game(reset_key, rooms), after), transition


def init(seed: Array, args: Args) -> State:
    rooms, keys = make_rooms(args.env_id), jax.random.split(jax.random.PRNGKey(seed), 6)
    game = new_game(keys[1], rooms)
    obs, obs_and_action = (encode(game.obs[None], action, args) for action in (None, jnp.zeros(1, int)))
    params: dict[str, Any] = {
        "actor": MLP(2, ACTIONS).init(keys[2], obs),
        "critic": MLP(2, 1).init(keys[3], obs_and_action),
    }
    if args.algo == "conditional":
        params["visitation"] = MLP(4, int(rooms.used.sum())).init(keys[4], obs_and_action)
    if args.algo == "marginal":
        params["visitation"] = jnp.zeros(rooms.used.shape)
    fill = partial(collect, params["actor"], args=args)
    game, buffer = jax.lax.scan(fill, game, jax.random.split(keys[5], args.buffer_size))
    opt_state = {name: make_optimizer(name, args).init(x) for name, x in params.items()}
    return State(params, opt_state, params["critic"], buffer, game, keys[0])


def train_step(state: State, args: Args) -> tuple[State, tuple[Transition, dict[str, Array]]]:
    """One step in the room, then one update of each network, each on a minibatch of its own."""
    key, collect_key, *loss_keys = jax.random.split(state.key, 5)
    game, new = collect(state.params["actor"], state.game, collect_key, args)
    buffer = jax.tree.map(lambda old, x: jnp.concatenate([old[1:], x[None]]), state.buffer, new)
    state = state._replace(buffer=buffer, game=game, key=key)
    metrics: dict[str, Array] = {}
    losses = {"visitation": visitation_loss, "critic": critic_loss, "actor": actor_loss}
    for (name, loss), key in zip(losses.items(), loss_keys, strict=True):
        if name in state.params:
            grads, parts = jax.grad(loss, has_aux=True)(state.params[name], state, key, args)
            updates, opt_state = make_optimizer(name, args).update(grads, state.opt_state[name])
            params = state.params | {name: optax.apply_updates(state.params[name], updates)}
            state = state._replace(params=params, opt_state=state.opt_state | {name: opt_state})
            metrics |= parts
    target_critic = optax.incremental_update(state.params["critic"], state.target_critic, args.tau)
    return state._replace(target_critic=target_critic), (new, metrics)


def update(state: State, args: Args) -> tuple[State, dict[str, Array]]:
    """--num-steps steps, and their metrics."""
    state, (steps, metrics) = jax.lax.scan(lambda state, _: train_step(state, args), state, length=args.num_steps)
    metrics = {name: x.mean() for name, x in metrics.items()}
    metrics["charts/episodic_return"] = (steps.terminated * args.gamma**steps.time).sum() / steps.done.sum()
    return state, metrics | {"charts/episodic_length": (steps.done * (steps.time + 1)).sum() / steps.done.sum()}


def play(actor: Any, key: Array, args: Args) -> tuple[Game, Array]:
    """Sampled episodes with an absorbing goal: the games before each step, and whether the step reached the goal."""
    rooms, (start_key, key) = make_rooms(args.env_id), jax.random.split(key)

    def step(carry: tuple[Game, Array], key: Array) -> tuple[Any, Any]:
        games, arrived = carry
        action = jnp.where(arrived, ACTIONS - 1, policy(actor, games.obs, key, args)[0])
        after, at_goal = jax.vmap(partial(step_game, rooms=rooms))(games, action)
        return (after, at_goal), (games, at_goal & ~arrived)

    games = jax.vmap(partial(new_game, rooms=rooms))(jax.random.split(start_key, args.eval_episodes))
    return jax.lax.scan(step, (games, games.time > 0), jax.random.split(key, args.eval_max_steps))[1]


def discounted_visits(games: Game, args: Args) -> Array:
    """The share (n, n) of γ^t-weighted time spent at each position."""
    visits = jnp.zeros(make_rooms(args.env_id).walls.shape[1:])
    visits = visits.at[games.obs[..., 1], games.obs[..., 2]].add(args.gamma**games.time)
    return visits / visits.sum()


def evaluate(state: State, args: Args) -> tuple[Array, Array, dict[str, Array]]:
    """The discounted returns of sampled episodes, how many missed the goal, and the metrics to log."""
    games, reward = play(state.params["actor"], jax.random.fold_in(state.key, 2**31), args)
    returns, entropy = (reward * args.gamma**games.time).sum(0), jax.scipy.special.entr(discounted_visits(games, args))
    return returns, (~reward.any(0)).sum(), {"eval/return": returns.mean(), "eval/visitation_entropy": entropy.sum()}


def heat_map(params: Any, key: Array, args: Args) -> bytes:
    """A PNG of where the policy goes, pooled over layouts."""
    games, _ = jax.jit(play, static_argnums=2)(params["actor"], key, args)
    figure, buffer = Figure((5, 4.2), layout="constrained"), io.BytesIO()
    axes = figure.subplots(subplot_kw={"facecolor": "0.85", "title": f"{args.algo} in {args.env_id}"})
    image = axes.imshow(np.asarray(discounted_visits(games, args)).T, norm=LogNorm(1e-5, 1))
    figure.colorbar(image, label="share of discounted time (grey: never)")
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def film(params: Any, key: Array, args: Args) -> Iterator[np.ndarray]:
    """The frames of one sampled episode, drawn by minigrid."""
    games, reward = jax.device_get(play(params["actor"], key, replace(args, eval_episodes=1)))
    env = make_minigrid(args.env_id)
    env.reset(seed=int(games.layout[0, 0]))
    for direction, x, y, *_ in games.obs[: reward.argmax() + 2 if reward.any() else None, 0].tolist():
        env.agent_dir, env.agent_pos = direction, (x + 1, y + 1)
        yield env.get_frame(highlight=False, tile_size=16)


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
    if args.total_timesteps < args.batch_size:
        sys.exit(f"--total-timesteps {args.total_timesteps} is less than --num-steps {args.num_steps}")
    need, have = runs * args.memory_bytes, gpu_memory or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if need > have:
        lower = "--num-seeds, --buffer-size, --minibatch-size or --eval-episodes"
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
    return [asdict(args)]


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
        if run.finished:
            params = jax.device_put(msgpack_restore((run.folder / "weights.msgpack").read_bytes()))
            key = jax.random.PRNGKey(run.flags["seed"])
            if not (run.folder / "visits.png").exists():
                run.write("visits.png", heat_map(params, key, args))
            if args.capture_video:
                imageio.mimwrite(run.folder / "video.mp4", list(film(params, key, args)), fps=15)
        run.close()
    if failed := sum(not run.finished for run in runs):
        sys.exit(f"{failed} of {len(runs)} runs have no result, as their loss stopped being finite.")


if __name__ == "__main__":
    main(tyro.cli(Args))
