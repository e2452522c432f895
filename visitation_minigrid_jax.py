"""Soft actor-critic on MiniGrid, with a bonus for actions after which the agent's future positions are spread out.

Bolland, Lambrechts and Ernst, "Off-Policy Maximum Entropy RL with Future State and Action Visitation Measures" (arXiv
2412.06655), as presented in Bolland's talk "Reimagining Exploration". `conditional` learns the discounted future
d(s̄ | s, a) = (1 − γ) Σ_Δ γ^(Δ−1) P(s_Δ = s̄ | s, a) by TD; `marginal` learns one distribution for all states; `sac` has
no bonus.

    python visitation_minigrid_jax.py --env-id MiniGrid-Empty-16x16-v0 --total-timesteps 25000 --num-seeds 3
    python visitation_minigrid_jax.py --env-id MiniGrid-FourRooms-v0 --algo marginal --reward-coef 0

Shapes: B samples, C components of an observation, n cells along the inside of a room, L layouts.
"""

# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "filelock",
#     "flax",
#     "imageio[ffmpeg]",
#     "jax>=0.10",
#     "joblib",
#     "matplotlib",
#     "minigrid>=3",
#     "numpy",
#     "optax",
#     "psutil",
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
import os
import re
import shlex
import shutil
import signal
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from functools import cache, partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, SupportsFloat, TypeVar, get_args, get_origin

SOURCE = Path(__file__).read_bytes()  # before the slow imports, as you may edit this file as soon as it has started

import filelock
import flax.linen as nn
import jax
import jax.numpy as jnp
import joblib
import numpy as np
import optax
import psutil
import tyro
from flax.serialization import msgpack_restore, msgpack_serialize
from flax.typing import VariableDict as Params
from jax import Array
from jax.tree_util import keystr
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from minigrid.core.actions import Actions
from minigrid.core.constants import DIR_TO_VEC
from minigrid.core.world_object import Wall
from minigrid.envs import CrossingEnv, EmptyEnv, FourRoomsEnv
from minigrid.minigrid_env import MiniGridEnv
from optax import OptState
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

Discount = Annotated[float, number(float, 1e-6, 0.999999)]
Room = Literal[
    "MiniGrid-Empty-16x16-v0",
    "MiniGrid-SimpleCrossingS9N1-v0",
    "MiniGrid-SimpleCrossingS11N1-v0",
    "MiniGrid-SimpleCrossingS13N1-v0",
    "MiniGrid-SimpleCrossingS15N1-v0",
    "MiniGrid-FourRooms-v0",
]


@dataclass(frozen=True)
class Args:
    """Train soft actor-critic with a visitation bonus in a MiniGrid room. The same command again resumes the runs."""

    env_id: Room = "MiniGrid-Empty-16x16-v0"  # the room
    algo: Literal["conditional", "marginal", "sac"] = "conditional"  # the bonus
    reward_coef: NonNegative = 1.0  # weight of the room's reward; 0 = pure exploration
    seed: Whole = 1  # the first seed
    num_seeds: SmallCount = 1  # consecutive seeds to train
    total_timesteps: Steps = 500_000  # steps of each run, rounded down to whole --num-steps; 0 with --load evaluates

    bonus_coef: NonNegative = 0.01  # weight of the visitation bonus
    ent_coef: NonNegative = 0.002  # weight of the action entropy
    gamma: Discount = 0.98  # discount of rewards and of visits
    horizon: SmallCount = 10  # stored steps that a visitation target may look ahead
    learning_rate: Positive = 1e-5  # Adam's step size for the actor and the visitation model
    critic_learning_rate: Positive = 1e-4  # Adam's step size for the critic
    tau: Fraction = 0.1  # how far the target critic moves to the critic on each step
    buffer_size: Count = 1000  # transitions kept
    minibatch_size: Count = 32  # samples in a gradient step; each network takes one for each step in the room
    num_steps: Count = 200  # steps between rows of metrics

    eval_every: Steps = 200  # steps between evaluations; 0 = only at the end
    eval_episodes: Count = 64  # episodes in an evaluation
    eval_max_steps: Count = 200  # steps of an evaluation episode
    eval_policy: Literal["greedy", "sampled"] = "sampled"  # take the likeliest action, or sample one as in training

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
        only_evaluates = self.load and self.total_timesteps == 0
        if self.num_iterations == 0 and not only_evaluates:
            sys.exit(f"--total-timesteps {self.total_timesteps} is less than --num-steps {self.num_steps}")
        if self.minibatch_size == 1:
            sys.exit("--minibatch-size 1 learns nothing, because one advantage is centred to 0")
        if self.tau == 0:
            sys.exit("--tau 0 learns nothing, because the target critic would keep its random weights")

    @property
    def batch_size(self) -> int:
        return self.num_steps

    @property
    def num_iterations(self) -> int:
        return self.total_timesteps // self.batch_size


# ---- The method ----

Metrics = dict[str, Array]
NUM_ACTIONS = len(Actions)
# An observation (C,) is the agent's direction, its x and y, and then whatever tells the room's layouts apart.
DIRECTION = 0
POSITION = slice(1, 3)


class Transition(NamedTuple):
    obs: Array
    action: Array
    next_obs: Array
    terminated: Array  # the action reached the goal, which pays 1
    done: Array  # the action ended the episode
    time: Array  # steps of the episode before this one


class State(NamedTuple):
    """All that a run carries from one step to the next, and so all that a checkpoint holds."""

    params: Params  # of the "actor", the "critic" and, with a bonus, the "visitation" model
    opt_state: dict[str, OptState]
    target_critic: Params
    buffer: Transition  # oldest first
    game: "Game"
    key: Array


def future_state(
    buffer: Transition, index: Array, bootstrap: Callable[[Array, Array], Array], key: Array, args: Args
) -> Array:
    """A draw from d(· | s, a) for each stored step: s_Δ with Δ ~ Geometric(1 − γ), as far as the buffer can tell.

    It cannot past the horizon, the episode's end or its newest entry. There a goal absorbs; from any other state,
    `bootstrap(obs, key)` draws the rest of the way, which is exact as the geometric distribution has no memory.
    """
    delay_key, bootstrap_key = jax.random.split(key)
    delay = jax.random.geometric(delay_key, 1 - args.gamma, index.shape)
    newest = len(buffer.done) - 1
    window = jnp.minimum(index[:, None] + jnp.arange(args.horizon), newest)  # (B, horizon)
    is_window_end = (buffer.done[window] | (window == newest)).at[:, -1].set(True)
    usable_steps = 1 + is_window_end.argmax(1)
    last = index + jnp.minimum(delay, usable_steps) - 1
    is_known = (delay <= usable_steps) | buffer.terminated[last]
    return jnp.where(is_known[:, None], buffer.next_obs[last], bootstrap(buffer.next_obs[last], bootstrap_key))


class Minibatch(NamedTuple):
    steps: Transition
    visited: Array  # the observations that the visitation model is to predict: future ones, or for `marginal` these
    weight: Array  # γ^t, scaled to a mean of 1


def sample_minibatch(state: State, key: Array, args: Args) -> Minibatch:
    index_key, future_key = jax.random.split(key)
    index = jax.random.randint(index_key, (args.minibatch_size,), 0, args.buffer_size)
    steps = jax.tree.map(lambda x: x[index], state.buffer)

    def bootstrap(obs: Array, key: Array) -> Array:
        action_key, visit_key = jax.random.split(key)
        action, _ = sample_action(state.params["actor"], obs, action_key, args)
        return jax.random.categorical(visit_key, visitation(state.params["visitation"], obs, action, args))

    visited = steps.obs
    if args.algo == "conditional":
        visited = future_state(state.buffer, index, bootstrap, future_key, args)
    weight = args.minibatch_size * nn.softmax(steps.time * math.log(args.gamma))
    return Minibatch(steps=steps, visited=visited, weight=weight)


def visit_log_probs(model: Params, batch: Minibatch, args: Args) -> Array:
    """How likely the model finds each component (B, C) of what was visited."""
    return at_action(visitation(model, batch.steps.obs, batch.steps.action, args), batch.visited)


def visitation_loss(model: Params, state: State, key: Array, args: Args) -> tuple[Array, Metrics]:
    batch = sample_minibatch(state, key, args)
    surprise = -visit_log_probs(model, batch, args).sum(-1)
    loss = (batch.weight * surprise if args.algo == "marginal" else surprise).mean()
    return loss, {"losses/visitation_loss": loss}


def visitation_bonus(model: Params, batch: Minibatch, args: Args) -> Array:
    """One sample of −KL(visited positions ‖ uniform), which is −log q(position) − log n²."""
    log_cells = math.log(make_rooms(args.env_id).walls[0].size)
    log_q = visit_log_probs(model, batch, args)[:, POSITION].sum(-1)
    cap = math.log(1000) + log_cells  # the author's choice, so that one unforeseen position cannot swamp the critic
    return jnp.minimum(-log_q - log_cells, cap)


def critic_loss(critic: Params, state: State, key: Array, args: Args) -> tuple[Array, Metrics]:
    batch_key, action_key = jax.random.split(key)
    batch = sample_minibatch(state, batch_key, args)
    steps = batch.steps
    bonus = jnp.zeros(()) if args.algo == "sac" else visitation_bonus(state.params["visitation"], batch, args)
    next_action, log_prob = sample_action(state.params["actor"], steps.next_obs, action_key, args)
    next_value = q_value(state.target_critic, steps.next_obs, next_action, args) - args.ent_coef * log_prob
    reward = args.reward_coef * steps.terminated + args.bonus_coef * bonus
    target = reward + args.gamma * ~steps.terminated * next_value
    loss = ((q_value(critic, steps.obs, steps.action, args) - target) ** 2).mean()
    return loss, {"losses/value_loss": loss, "charts/bonus": bonus.mean()}


def actor_loss(actor: Params, state: State, key: Array, args: Args) -> tuple[Array, Metrics]:
    batch_key, action_key = jax.random.split(key)
    batch = sample_minibatch(state, batch_key, args)
    action, log_prob = sample_action(actor, batch.steps.obs, action_key, args)
    soft_value = q_value(state.params["critic"], batch.steps.obs, action, args) - args.ent_coef * log_prob
    advantage = jax.lax.stop_gradient(soft_value - soft_value.mean())
    loss = -(batch.weight * advantage * log_prob).mean()
    return loss, {"losses/policy_loss": loss, "losses/entropy": -log_prob.mean()}


def at_action(values: Array, action: Array) -> Array:
    """values[..., action], written as a product because the gradient of a gather is a slow scatter."""
    return (values * jax.nn.one_hot(action, values.shape[-1])).sum(-1)


# ---- The networks ----


class MLP(nn.Module):
    num_hidden_layers: int
    num_outputs: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        dense = partial(nn.Dense, kernel_init=nn.initializers.orthogonal(math.sqrt(2)))
        for _ in range(self.num_hidden_layers):
            x = nn.tanh(dense(256)(x))
        return dense(self.num_outputs)(x)


def make_network(name: str, args: Args) -> MLP:
    return {
        "actor": MLP(num_hidden_layers=2, num_outputs=NUM_ACTIONS),
        "critic": MLP(num_hidden_layers=2, num_outputs=1),
        "visitation": MLP(num_hidden_layers=4, num_outputs=int(make_rooms(args.env_id).is_possible.sum())),
    }[name]


def encode(obs: Array, action: Array | None, args: Args) -> Array:
    """One-hot vectors side by side: each component of observations (B, C), then the action if there is one."""
    component, value = np.nonzero(make_rooms(args.env_id).is_possible)
    x = (obs[:, component] == value).astype(float)
    return x if action is None else jnp.hstack([x, jax.nn.one_hot(action, NUM_ACTIONS)])


def forward(name: str, params: Params, obs: Array, action: Array | None, args: Args) -> Array:
    return jnp.asarray(make_network(name, args).apply(params, encode(obs, action, args)))


def sample_action(actor: Params, obs: Array, key: Array, args: Args) -> tuple[Array, Array]:
    """Actions (B,) from the policy, and their log-probabilities."""
    log_probs = nn.log_softmax(forward("actor", actor, obs, None, args))
    action = jax.random.categorical(key, log_probs)
    return action, at_action(log_probs, action)


def q_value(critic: Params, obs: Array, action: Array, args: Args) -> Array:
    return forward("critic", critic, obs, action, args).squeeze(1)


def visitation(model: Params, obs: Array, action: Array, args: Args) -> Array:
    """Log-probabilities (B, C, n) of each component of a future observation."""
    is_possible = make_rooms(args.env_id).is_possible
    if args.algo == "marginal":  # this model is a table of logits (C, n), and ignores the present
        logits = jnp.broadcast_to(jnp.asarray(model), (len(obs), *is_possible.shape))
    else:  # this one has an output for each possible value of each component
        output_index = is_possible.cumsum().reshape(is_possible.shape) - 1
        logits = forward("visitation", model, obs, action, args)[:, output_index]
    return nn.log_softmax(jnp.where(is_possible, logits, -1e9))  # not −inf, as 0 × −inf is NaN


# ---- The environment ----


class Rooms(NamedTuple):
    """A bank of layouts. Positions are (x, y) inside the outer wall, counted from 0."""

    walls: np.ndarray  # (L, n, n)
    goal: np.ndarray  # (L, 2)
    start: np.ndarray  # (L, C): the first observation
    is_possible: np.ndarray  # (C, n): the values that each component can take
    time_limit: int


class Game(NamedTuple):
    layout: Array
    obs: Array  # (C,)
    time: Array


class Component(NamedTuple):
    value: int | np.integer
    num_values: int


NUM_LAYOUTS = {EmptyEnv: 1, CrossingEnv: 1024, FourRoomsEnv: 8192}


def make_minigrid(env_id: str) -> MiniGridEnv:
    if crossing := re.search(r"CrossingS(\d+)N1", env_id):
        return CrossingEnv(size=int(crossing[1]), num_crossings=1, obstacle_type=Wall, max_steps=200)
    return FourRoomsEnv() if "FourRooms" in env_id else EmptyEnv(size=16, max_steps=200)


def first_observation(env: MiniGridEnv, walls: np.ndarray, goal: np.ndarray) -> list[Component]:
    n = len(walls)
    x, y = np.subtract(env.agent_pos, 1)
    components = [Component(value=env.agent_dir, num_values=len(DIR_TO_VEC))]
    components += [Component(value=place, num_values=n) for place in (x, y)]
    if isinstance(env, CrossingEnv):  # one wall with one gap
        is_vertical = int(walls.sum(1).max() > 1)
        wall = walls.sum(is_vertical).argmax()
        gap = (wall, walls[wall].argmin()) if is_vertical else (walls[:, wall].argmin(), wall)
        components += [Component(value=place, num_values=n) for place in gap]
        components += [Component(value=is_vertical, num_values=2)]
    if isinstance(env, FourRoomsEnv):  # two walls through the middle, with two doors each
        doors = [*np.flatnonzero(~walls[n // 2]), *np.flatnonzero(~walls[:, n // 2])]
        components += [Component(value=place, num_values=n) for place in (*goal, *doors)]
    return components


@cache
def make_rooms(env_id: str) -> Rooms:
    """Layout i is what minigrid itself builds from seed i."""
    env = make_minigrid(env_id)
    walls = []
    goals = []
    starts = []
    for seed in range(NUM_LAYOUTS[type(env)]):
        env.reset(seed=seed)
        cells = np.array([cell.type if cell else "" for cell in env.grid.grid]).reshape(env.height, env.width)
        inside = cells.T[1:-1, 1:-1]
        walls.append(inside == "wall")
        goals.append(np.argwhere(inside == "goal")[0])
        components = first_observation(env, walls[-1], goals[-1])
        starts.append([component.value for component in components])
    return Rooms(
        walls=np.array(walls),
        goal=np.array(goals),
        start=np.array(starts),
        is_possible=np.array([np.arange(len(inside)) < component.num_values for component in components]),
        time_limit=env.max_steps,
    )


def new_game(key: Array, rooms: Rooms) -> Game:
    layout = jax.random.randint(key, (), 0, len(rooms.start))
    return Game(layout=layout, obs=jnp.asarray(rooms.start)[layout], time=jnp.int32(0))


def step_game(game: Game, action: Array, rooms: Rooms) -> tuple[Game, Array]:
    """Only turning and moving forward do anything in these rooms. Also returns whether the agent is at the goal."""
    turn = (action == Actions.right.value).astype(int) - (action == Actions.left.value)
    direction = (game.obs[DIRECTION] + turn) % len(DIR_TO_VEC)
    position = game.obs[POSITION]
    ahead = jnp.clip(position + jnp.array(DIR_TO_VEC)[direction], 0, rooms.walls.shape[1] - 1)
    is_blocked = jnp.asarray(rooms.walls)[game.layout, *ahead]
    position = jnp.where((action == Actions.forward.value) & ~is_blocked, ahead, position)
    obs = jnp.concatenate([direction[None], position, game.obs[POSITION.stop :]])
    at_goal = (position == jnp.asarray(rooms.goal)[game.layout]).all()
    return Game(layout=game.layout, obs=obs, time=game.time + 1), at_goal


# ---- Training and evaluation, written for one run ----


def make_optimizer(name: str, args: Args) -> optax.GradientTransformation:
    return optax.adam(args.critic_learning_rate if name == "critic" else args.learning_rate)


def collect(actor: Params, game: Game, key: Array, args: Args) -> tuple[Game, Transition]:
    """One step of training's one environment, with a fresh layout after each episode."""
    rooms = make_rooms(args.env_id)
    action_key, reset_key = jax.random.split(key)
    (action,), _ = sample_action(actor, game.obs[None], action_key, args)
    stepped, terminated = step_game(game, action, rooms)
    done = terminated | (stepped.time == rooms.time_limit)
    transition = Transition(
        obs=game.obs,
        action=action,
        next_obs=stepped.obs,
        terminated=terminated,
        done=done,
        time=game.time,
    )
    return jax.tree.map(partial(jnp.where, done), new_game(reset_key, rooms), stepped), transition


def init(seed: Array, loaded: Params | None, args: Args) -> State:
    """A run's first state, with a buffer that its first policy has filled. `loaded` holds the weights of --load."""
    key, game_key, actor_key, critic_key, model_key, buffer_key = jax.random.split(jax.random.PRNGKey(seed), 6)
    rooms = make_rooms(args.env_id)
    game = new_game(game_key, rooms)
    obs = encode(game.obs[None], None, args)
    obs_and_action = encode(game.obs[None], jnp.zeros(1, int), args)
    fresh: dict = {
        "actor": make_network("actor", args).init(actor_key, obs),
        "critic": make_network("critic", args).init(critic_key, obs_and_action),
    }
    if args.algo == "conditional":
        fresh["visitation"] = make_network("visitation", args).init(model_key, obs_and_action)
    if args.algo == "marginal":
        fresh["visitation"] = jnp.zeros(rooms.is_possible.shape)
    params = loaded or fresh

    step = partial(collect, params["actor"], args=args)
    game, buffer = jax.lax.scan(step, game, jax.random.split(buffer_key, args.buffer_size))
    return State(
        params=params,
        opt_state={name: make_optimizer(name, args).init(network) for name, network in params.items()},
        target_critic=params["critic"],
        buffer=buffer,
        game=game,
        key=key,
    )


def gradient_step(name: str, state: State, key: Array, args: Args) -> tuple[State, Metrics]:
    """Update one network, on a minibatch of its own."""
    loss = {"visitation": visitation_loss, "critic": critic_loss, "actor": actor_loss}[name]
    grads, metrics = jax.grad(loss, has_aux=True)(state.params[name], state, key, args)
    updates, opt_state = make_optimizer(name, args).update(grads, state.opt_state[name])
    params = {**state.params, name: optax.apply_updates(state.params[name], updates)}
    return state._replace(params=params, opt_state={**state.opt_state, name: opt_state}), metrics


def train_step(state: State, args: Args) -> tuple[State, tuple[Transition, Metrics]]:
    """One step in the room, then one update of each network."""
    key, collect_key, model_key, critic_key, actor_key = jax.random.split(state.key, 5)
    game, transition = collect(state.params["actor"], state.game, collect_key, args)
    buffer = jax.tree.map(lambda old, new: jnp.concatenate([old[1:], new[None]]), state.buffer, transition)
    state = state._replace(buffer=buffer, game=game, key=key)

    model_metrics: Metrics = {}
    if args.algo != "sac":
        state, model_metrics = gradient_step("visitation", state, model_key, args)
    state, critic_metrics = gradient_step("critic", state, critic_key, args)
    state, actor_metrics = gradient_step("actor", state, actor_key, args)
    target_critic = optax.incremental_update(state.params["critic"], state.target_critic, args.tau)
    return state._replace(target_critic=target_critic), (transition, model_metrics | critic_metrics | actor_metrics)


def update(state: State, args: Args) -> tuple[State, Metrics]:
    """--num-steps steps. Whatever is in the metrics is logged."""
    state, (steps, losses) = jax.lax.scan(lambda state, _: train_step(state, args), state, length=args.num_steps)
    discounted_return = steps.terminated * args.gamma**steps.time
    return state, {
        **jax.tree.map(jnp.mean, losses),
        "charts/episodic_return": discounted_return.mean(where=steps.done),
        "charts/episodic_length": (steps.time + 1).mean(where=steps.done),
        "charts/learning_rate": jnp.asarray(args.learning_rate),
    }


def eval_action(actor: Params, obs: Array, key: Array, args: Args) -> Array:
    if args.eval_policy == "greedy":
        return forward("actor", actor, obs, None, args).argmax(-1)
    action, _ = sample_action(actor, obs, key, args)
    return action


def play(actor: Params, key: Array, args: Args) -> tuple[Game, Array]:
    """Evaluation episodes with an absorbing goal: the games before each step, and whether the step reached the goal."""
    rooms = make_rooms(args.env_id)
    start_key, play_key = jax.random.split(key)

    def step(carry: tuple[Game, Array], key: Array) -> tuple[tuple[Game, Array], tuple[Game, Array]]:
        games, has_arrived = carry
        action = jnp.where(has_arrived, Actions.done.value, eval_action(actor, games.obs, key, args))
        stepped, at_goal = jax.vmap(partial(step_game, rooms=rooms))(games, action)
        return (stepped, at_goal), (games, at_goal & ~has_arrived)

    games = jax.vmap(partial(new_game, rooms=rooms))(jax.random.split(start_key, args.eval_episodes))
    has_arrived = jnp.zeros(args.eval_episodes, bool)
    _, history = jax.lax.scan(step, (games, has_arrived), jax.random.split(play_key, args.eval_max_steps))
    return history


def discounted_visits(games: Game, args: Args) -> Array:
    """The share (n, n) of γ^t-weighted time spent at each position."""
    x, y = jnp.unstack(games.obs[..., POSITION], axis=-1)
    visits = jnp.zeros(make_rooms(args.env_id).walls.shape[1:]).at[x, y].add(args.gamma**games.time)
    return visits / visits.sum()


class Evaluation(NamedTuple):
    returns: Array  # of each episode
    capped: Array  # how many episodes --eval-max-steps cut off
    metrics: Metrics


def evaluation_key(state: State) -> Array:
    """A stream of random numbers that training never reaches, so that evaluating cannot change a run."""
    return jax.random.fold_in(state.key, 2**31)


def evaluate(state: State, args: Args) -> Evaluation:
    """Returns are discounted, and an episode that misses the goal counts as cut off."""
    games, reward = play(state.params["actor"], evaluation_key(state), args)
    returns = (reward * args.gamma**games.time).sum(0)
    entropy = jax.scipy.special.entr(discounted_visits(games, args)).sum()
    return Evaluation(
        returns=returns,
        capped=(~reward.any(0)).sum(),
        metrics={"eval/return": returns.mean(), "eval/visitation_entropy": entropy},
    )


def heat_map(params: Params, seed: int, args: Args) -> bytes:
    """A PNG of where the policy goes, pooled over layouts."""
    games, _ = jax.jit(play, static_argnames="args")(params["actor"], jax.random.PRNGKey(seed), args)
    figure = Figure(figsize=(5, 4.2), layout="constrained")
    axes = figure.add_subplot(facecolor="lightgrey", title=f"{args.algo} in {args.env_id}")
    image = axes.imshow(np.asarray(discounted_visits(games, args)).T, norm=LogNorm(vmin=1e-5, vmax=1))
    figure.colorbar(image, label="share of discounted time (grey: never)")
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return png.getvalue()


def record_video(params: Params, seed: int, args: Args, add_frame: Callable[[np.ndarray], None]) -> None:
    """One evaluation episode, drawn by minigrid."""
    games, reward = jax.device_get(play(params["actor"], jax.random.PRNGKey(seed), replace(args, eval_episodes=1)))
    env = make_minigrid(args.env_id)
    env.reset(seed=int(games.layout[0, 0]))
    for t, obs in enumerate(games.obs[:, 0]):
        env.agent_dir = int(obs[DIRECTION])
        env.agent_pos = tuple(obs[POSITION] + 1)
        add_frame(env.get_frame(highlight=False, tile_size=16))
        if reward[:t].any():
            break


# ---- The training loop ----


def train(batch: "Batch", args: Args) -> None:
    """Train a batch of runs together: one on a CPU, and on a GPU as many as fit.

    `batch.init`, `batch.update` and `batch.evaluate` are the functions above, vmapped over the runs and compiled. So
    here every array has a first axis with an entry for each run.
    """
    state = batch.init()
    for iteration in batch.iterations():
        state = batch.resume_if_saved(state, iteration)  # after a kill, a run takes up its checkpoint here
        state, metrics = batch.update(state)
        if evaluation_due(iteration, args):  # by --eval-every
            metrics |= batch.evaluate(state).metrics
        batch.log(iteration, metrics)
        batch.save_checkpoint_if_due(state)
    batch.save_weights(state.params)
    batch.finish(batch.evaluate(state), state.key)  # with the key, --load can play the same episodes again


def main(args: Args) -> None:
    seeds = range(args.seed, args.seed + args.num_seeds)
    runs = [Run(args, seed=seed) for seed in seeds]
    train_runs(runs, args)
    for run in runs:
        if not run.error and not (run.folder / "visits.png").exists():
            with guard(run):
                run.save("visits.png", heat_map(read_weights(run), run.flags["seed"], args))
    conclude(runs, args)  # videos, and the exit code


# ---- Bookkeeping: a fork need not read past this line. ----

RELEASED_NAME = "visitation_minigrid_jax"
RELEASED_CODE = "1cb41ba3"  # the fingerprint of this file in the release, by which it knows that it has been edited
LIBRARIES = ("jax", "flax", "optax", "minigrid")
ADDED_FLAGS = {"exp_name": None, "load": None, "eval_policy": "sampled"}  # as stored runs that lack them behaved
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


WEIGHTS_FILE = "weights.msgpack"
MAX_BATCH_OF_RUNS = 64  # more runs at once make a GPU no faster, and each holds a file open
Tree = TypeVar("Tree")


def encode_weights(weights: Mapping) -> bytes:
    return msgpack_serialize(weights)


def decode_weights(content: bytes) -> dict:
    return dict(msgpack_restore(content))


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    content = {"arrays": checkpoint.state, "iteration": checkpoint.iteration, "seconds": checkpoint.seconds}
    return msgpack_serialize(content)


def decode_checkpoint(content: bytes) -> Checkpoint:
    saved = msgpack_restore(content)
    return Checkpoint(state=saved["arrays"], iteration=saved["iteration"], seconds=saved["seconds"])


def named_arrays(tree: object) -> dict[str, Array]:
    return {keystr(path): array for path, array in jax.tree.leaves_with_path(tree)}


def shapes(tree: object) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in named_arrays(tree).items()}


def get_entry(batched: Tree, index: int) -> Tree:
    return jax.tree.map(lambda array: np.asarray(array)[index], batched)


@partial(jax.jit, donate_argnames="batched")  # in place, so that resuming needs no more memory than starting
def set_entry(batched: Tree, index: int, entry: Tree) -> Tree:
    return jax.tree.map(lambda array, value: array.at[index].set(value), batched, entry)


def init_arguments(runs: list[Run]) -> dict:
    """The arguments of `init` for each run, stacked."""
    each = [run.own_flags | {"loaded": decode_weights(run.parent.weights) if run.parent else None} for run in runs]
    return jax.tree.map(lambda *values: np.array(values), *each)


def check_parent(run: Run, args: Args) -> None:
    if run.parent:
        fresh = jax.eval_shape(partial(init, loaded=None, args=args), **run.own_flags)
        if shapes(fresh.params) != shapes(decode_weights(run.parent.weights)):
            refuse_parent(run.parent)


def final_key(parent: Parent) -> Array:
    """The key that a run ended with, which chose the episodes of its final evaluation."""
    with suppress(OSError, ValueError, KeyError):
        return jnp.array(json.loads((parent.folder / "result.json").read_bytes())["key"], jnp.uint32)
    # Format 1 did not store it. The key was split in `init`, and once for each rollout or, with one environment, step.
    config = parent.config
    iterations = config["total_timesteps"] // (config.get("num_envs", 1) * config["num_steps"])
    splits = 1 + (iterations if "num_envs" in config else iterations * config["num_steps"])
    return jax.lax.fori_loop(0, splits, lambda _, key: jax.random.split(key)[0], jax.random.PRNGKey(config["seed"]))


class Programs:
    """`init`, `update` and `evaluate`, vmapped over a batch of as many runs as `runs`, and compiled."""

    def __init__(self, runs: list[Run], args: Args) -> None:
        started = time.perf_counter()
        self.size = len(runs)
        lowered = {"init": jax.jit(jax.vmap(partial(init, args=args))).lower(**init_arguments(runs))}
        state = lowered["init"].out_info
        if args.num_iterations:
            lowered["update"] = jax.jit(jax.vmap(partial(update, args=args)), donate_argnums=0).lower(state)
        lowered["evaluate"] = jax.jit(jax.vmap(partial(evaluate, args=args))).lower(state)
        options: dict = {}
        if jax.default_backend() == "cpu" and not jax.config.read("jax_disable_most_optimizations"):
            options["xla_backend_optimization_level"] = 1  # compiles in two thirds of the time, and runs as fast
        self.compiled = {name: program.compile(options) for name, program in lowered.items()}
        self.seconds = time.perf_counter() - started

    def bytes_needed(self) -> int:
        uses = [program.memory_analysis() for program in self.compiled.values()]
        return max(
            use.argument_size_in_bytes + use.temp_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
            for use in uses
            if use
        )


class Batch:
    """Runs that train as one program. Entry i of every array belongs to run i, and any spare entries are ignored."""

    def __init__(self, runs: list[Run], programs: Programs) -> None:
        self.runs = runs
        self.programs = programs
        for run in runs:
            run.seconds["compile_seconds"] += programs.seconds

    def joined(self) -> dict[int, Run]:
        """The runs whose entries are theirs: they have not failed, and wait for no checkpoint to be reached."""
        return {i: run for i, run in enumerate(self.runs) if run.is_training and not run.checkpoint}

    def for_each(self, action: Callable[[Run, Tree], None], batched: Tree) -> None:
        for i, run in self.joined().items():
            with guard(run):
                action(run, get_entry(batched, i))
        if not any(run.is_training for run in self.runs):
            sys.exit("Every run of the batch has failed.")

    def init(self) -> State:
        spares = self.runs[:1] * (self.programs.size - len(self.runs))
        state = self.programs.compiled["init"](**init_arguments(self.runs + spares))
        for i, run in enumerate(self.runs):
            if run.parent and not run.args.num_iterations and run.flags["seed"] == run.parent.config["seed"]:
                state = state._replace(key=state.key.at[i].set(final_key(run.parent)))
        return state

    def iterations(self) -> tqdm:
        return min(self.runs, key=lambda run: run.iteration).iterations()

    def resume_if_saved(self, state: State, iteration: int) -> State:
        """Put in each checkpoint that precedes this iteration. Runs that are further on wait until theirs does."""
        for i, run in enumerate(self.runs):
            if run.checkpoint and run.checkpoint.iteration == iteration - 1:
                with guard(run):
                    saved = run.checkpoint.state
                    run.checkpoint = None
                    if any(np.shape(saved.get(name, [])) != shape[1:] for name, shape in shapes(state).items()):
                        sys.exit(f"{run.folder / 'checkpoint'} does not fit this code. Delete it to start again.")
                    entry = jax.tree.map_with_path(lambda path, _, saved=saved: saved[keystr(path)], state)
                    state = set_entry(state, i, entry)
        return state

    def update(self, state: State) -> tuple[State, Metrics]:
        with timed("train_seconds", *self.joined().values()):
            return jax.block_until_ready(self.programs.compiled["update"](state))

    def evaluate(self, state: State) -> Evaluation:
        return self.programs.compiled["evaluate"](state)

    def log(self, iteration: int, metrics: Metrics) -> None:
        self.for_each(lambda run, own: run.log(iteration, own), jax.device_get(metrics))

    def save_checkpoint_if_due(self, state: State) -> None:
        if any(run.checkpoint_due() for run in self.joined().values()):
            self.for_each(lambda run, own: run.save_checkpoint(named_arrays(own)), state)

    def save_weights(self, params: Params) -> None:
        self.for_each(Run.save_weights, params)

    def finish(self, evaluation: Evaluation, key: Array) -> None:
        peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)

        def finish_run(run: Run, own: tuple[Evaluation, Array]) -> None:
            own_evaluation, own_key = own
            run.finish(own_evaluation, peak_gpu_bytes=peak, key=own_key.tolist())

        self.for_each(finish_run, (evaluation, key))


def device_bytes() -> int:
    stats = jax.devices()[0].memory_stats()
    return stats["bytes_limit"] if stats else psutil.virtual_memory().available


def compile_to_fit(runs: list[Run], args: Args) -> Programs:
    """The programs for as many runs at once as the device can hold. A CPU is faster with one run to a program."""
    most = 1 if jax.default_backend() == "cpu" else MAX_BATCH_OF_RUNS
    while True:
        num_batches = math.ceil(len(runs) / most)
        programs = Programs(runs[: math.ceil(len(runs) / num_batches)], args)
        most = programs.size * device_bytes() // programs.bytes_needed()
        if most >= programs.size:
            return programs
        if programs.size == 1:
            sys.exit(
                f"One run needs {programs.bytes_needed() / 1e9:.1f} GB, and the device has {device_bytes() / 1e9:.1f}. "
                "Lower --minibatch-size, the size of a rollout or --eval-episodes."
            )
        most = max(most, 1)


def train_batch(runs: list[Run], programs: Programs, threads: int, args: Args) -> None:
    started = [run for run in runs if run.start(jax.devices()[0].device_kind)]
    for run in started:
        run.runs_together = threads * len(started)
    if started:
        with guard(*started):
            train(Batch(started, programs), args)
    for run in runs:
        run.close()


def train_runs(runs: list[Run], args: Args) -> None:
    """A GPU trains a batch of runs at a time. A CPU trains a run on each core, as far as its memory allows."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # so that several commands can share a GPU
    cache_dir = os.environ.get("JAX_COMPILATION_CACHE_DIR", str(Path.home() / ".cache/reppo"))
    jax.config.update("jax_compilation_cache_dir", cache_dir)
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")  # jobs that share those caches can crash
    check_command(runs, args)

    waiting: list[Run] = []
    for run in runs:  # the first run with work left starts now, so that its troubles show before any compilation
        if (waiting and not run.has_ended()) or run.start(jax.devices()[0].device_kind):
            waiting.append(run)
        else:
            run.close()
    if waiting:
        programs = compile_to_fit(waiting, args)
        batches = [waiting[i : i + programs.size] for i in range(0, len(waiting), programs.size)]
        threads = 1
        if jax.default_backend() == "cpu":
            threads = max(1, min(len(batches), joblib.cpu_count(), device_bytes() // programs.bytes_needed()))
        tasks = [joblib.delayed(train_batch)(batch, programs, threads, args) for batch in batches]
        joblib.Parallel(threads, "threading")(tasks)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C stops every run at once, as the files survive any kill
    main(parse_args(sys.argv[1:]))
