"""PPO-V + RND on MinAtar: a bonus where a predictor fails to imitate a random network. A baseline for RePPO.

The method is Burda et al.'s (arXiv 1810.12894). The defaults are Table 3 of arXiv 2606.00151, whose equation numbers
are used here.

    python rnd_minatar_jax.py --env-id minatar-breakout --num-seeds 10
    python rnd_minatar_jax.py --env-id minatar-asterix --ent-coef 0.01

Shapes: T steps of a rollout, E environments, B samples, K actions, C channels.
"""

# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "filelock",
#     "flax",
#     "imageio[ffmpeg]",
#     "jax>=0.10",
#     "joblib",
#     "numpy",
#     "optax",
#     "pgx>=2.6",
#     "psutil",
#     "tqdm",
#     "tyro>=1",
#     "wandb",
# ]
# ///

import argparse
import ast
import colorsys
import errno
import hashlib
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
from dataclasses import asdict, dataclass, fields
from functools import cache, partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, NamedTuple, SupportsFloat, TypeVar, get_args, get_origin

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
from optax import OptState
from tqdm import tqdm

if TYPE_CHECKING:
    import pgx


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

Game = Literal["minatar-asterix", "minatar-breakout", "minatar-freeway", "minatar-seaquest", "minatar-space_invaders"]
MAX_BATCH_SIZE = 2**24  # steps in a rollout, which then takes about 10 GB


@dataclass(frozen=True)
class Args:
    """Train PPO-V with an RND bonus on a MinAtar game. The same command again resumes the runs."""

    algo: ClassVar[str] = "rnd"

    env_id: Game = "minatar-breakout"  # the game
    seed: Whole = 1  # the first seed
    num_seeds: SmallCount = 1  # consecutive seeds to train
    total_timesteps: Steps = 10_000_000  # steps of each run, rounded down to whole rollouts; 0 with --load evaluates

    learning_rate: Positive = 3e-4  # the optimiser's step size
    anneal_lr: bool = False  # lower the learning rate linearly to 0
    num_envs: Count = 1024  # episodes played in parallel in each run
    num_steps: Count = 128  # steps of each environment in a rollout
    minibatch_size: Count = 1024  # samples in a gradient step
    update_epochs: SmallCount = 3  # passes over each rollout
    gamma: Fraction = 0.99  # discount
    gae_lambda: Fraction = 0.95  # λ of the λ-return
    clip_coef: Positive = 0.2  # PPO's clipping range
    clip_vloss: bool = True  # clip the critic's change too
    norm_adv: bool = True  # normalise advantages in each minibatch
    ent_coef: NonNegative = 0.0  # entropy bonus; the paper's "+Ent" is 0.01
    vf_coef: NonNegative = 0.5  # weight of the critic's loss
    max_grad_norm: Positive = 0.5  # gradients are clipped to this norm

    rnd_learning_rate: Positive | None = None  # None = 1e-3 on Asterix, 1e-4 on Space Invaders, otherwise 3e-4
    rnd_coef: NonNegative | None = None  # scale of the bonus; None = 1.5 on Freeway, otherwise 1
    rnd_adv_coef: NonNegative = 0.01  # weight of the bonus's advantage

    eval_every: Steps = 0  # steps between evaluations; 0 = only at the end
    eval_episodes: Count = 100  # episodes in an evaluation
    eval_max_steps: LargeCount = 30_000  # steps after which an evaluation episode is cut off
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

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def num_iterations(self) -> int:
        return self.total_timesteps // self.batch_size

    @property
    def gradient_steps(self) -> int:
        """In one iteration."""
        return self.update_epochs * self.batch_size // self.minibatch_size

    @property
    def predictor_rate(self) -> float:
        table_3 = {"minatar-asterix": 1e-3, "minatar-space_invaders": 1e-4}
        return self.rnd_learning_rate or table_3.get(self.env_id, 3e-4)

    @property
    def bonus_coef(self) -> float:
        table_3 = {"minatar-freeway": 1.5}
        return table_3.get(self.env_id, 1.0) if self.rnd_coef is None else self.rnd_coef


# ---- The method ----

Obs = Array  # (..., 10, 10, C) of bool
Metrics = dict[str, Array]
Minibatch = TypeVar("Minibatch")


def novelty(predictor: Params, target: Params, next_obs: Obs, done: Array) -> Array:
    """The predictor's mean squared error (B,). 0 on a done step, whose next observation starts another episode."""
    predicted = jnp.asarray(Embedding().apply(predictor, next_obs))
    actual = jnp.asarray(Embedding().apply(target, next_obs))
    return ((predicted - actual) ** 2).mean(-1) * ~done


PREDICTOR_LOSS_COEF = 0.01  # as in the baseline that the paper ran. Adam cancels it, except for its ε and the clipping


def predictor_loss(predictor: Params, batch: tuple[Obs, Array], args: Args, target: Params) -> tuple[Array, Metrics]:
    next_obs, done = batch
    error = novelty(predictor, target, next_obs, done).mean()
    return PREDICTOR_LOSS_COEF * error, {"losses/rnd_loss": error}


def lambda_returns(reward: Array, done: Array, value: Array, args: Args) -> Array:
    """λ-returns (T, E) from rewards and ends (T, E) and values (T + 1, E)."""

    def step_back(next_return: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        reward, done, next_value = step
        future = (1 - args.gae_lambda) * next_value + args.gae_lambda * next_return
        this_return = reward + args.gamma * ~done * future
        return this_return, this_return

    _, returns = jax.lax.scan(step_back, value[-1], (reward, done, value[1:]), reverse=True)
    return returns


class Transition(NamedTuple):
    """One step of E games. A rollout stacks T of them."""

    obs: Obs
    action: Array
    log_probs: Array  # of all K actions
    value: Array  # (E, 2): of the reward and of the bonus
    reward: Array
    done: Array  # the action ended the episode
    score: Array  # of the episode, up to and with this step
    length: Array


class Samples(NamedTuple):
    """What the loss learns from: (T, E, ...) for a rollout, and (B, ...) for a minibatch."""

    obs: Obs
    action: Array
    log_prob: Array  # of the action, when it was taken
    value: Array  # the critic's estimate of `returns`, at that time
    returns: Array
    advantage: Array


def make_samples(steps: Transition, bonus: Array, last_value: Array, args: Args) -> Samples:
    """The returns (T, E, 2) of the reward and of the bonus, and one advantage (T, E) that weighs the two."""
    value = jnp.concatenate([steps.value, last_value[None]])
    reward = jnp.stack([steps.reward, bonus], -1)
    done = jnp.stack([steps.done, jnp.zeros_like(steps.done)], -1)  # the bonus's return runs on across episodes
    returns = lambda_returns(reward, done, value, args)
    reward_advantage, bonus_advantage = jnp.unstack(returns - steps.value, axis=-1)
    return Samples(
        obs=steps.obs,
        action=steps.action,
        log_prob=at_action(steps.log_probs, steps.action),
        value=steps.value,
        returns=returns,
        advantage=reward_advantage + args.rnd_adv_coef * bonus_advantage,
    )


def ppo_loss(logits: Array, value: Array, samples: Samples, args: Args) -> tuple[Array, Metrics]:
    """PPO's clipped losses on a minibatch, Eqs. 11 and 12: the total, and the parts to log."""
    advantage = samples.advantage
    if args.norm_adv:
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    log_probs = nn.log_softmax(logits)
    log_ratio = at_action(log_probs, samples.action) - samples.log_prob
    ratio = jnp.exp(log_ratio)
    clipped_ratio = ratio.clip(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -jnp.minimum(ratio * advantage, clipped_ratio * advantage).mean()

    error = (value - samples.returns) ** 2
    if args.clip_vloss:
        clipped_value = samples.value + (value - samples.value).clip(-args.clip_coef, args.clip_coef)
        error = jnp.maximum(error, (clipped_value - samples.returns) ** 2)
    value_loss = error.mean(0).sum() / 2  # the sum is for a `value` with a column for each of several critics

    entropy = -(jnp.exp(log_probs) * log_probs).sum(-1).mean()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    return loss, {
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy,
        "losses/approx_kl": (ratio - 1 - log_ratio).mean(),
        "losses/clipfrac": (abs(ratio - 1) > args.clip_coef).mean(),
    }


def loss_fn(params: Params, samples: Samples, args: Args) -> tuple[Array, Metrics]:
    logits, value = forward(params, samples.obs, args)
    return ppo_loss(logits, value, samples, args)


def at_action(values: Array, action: Array) -> Array:
    """values[..., action], written as a product because the gradient of a gather is a slow scatter."""
    return (values * jax.nn.one_hot(action, values.shape[-1])).sum(-1)


def explained_variance(value: Array, returns: Array) -> Array:
    """1 for a perfect critic, and 0 for one that is no better than a constant."""
    return 1 - (returns - value).var() / returns.var()


# ---- The network ----


class Network(nn.Module):
    """Observations (B, 10, 10, C) -> logits (B, K), and the values (B, 2) of the reward and of the bonus."""

    num_actions: int

    @nn.compact
    def __call__(self, obs: Obs) -> tuple[Array, Array]:
        heads = trunk_and_heads(obs, num_heads=3, num_outputs=self.num_actions)
        logits = heads[0]
        value = heads[1:, :, 0].T  # all heads have K outputs, and a critic uses only its first
        return logits, value


class Embedding(nn.Module):
    """RND's target and its predictor: observations -> features (B, 512)."""

    @nn.compact
    def __call__(self, obs: Obs) -> Array:
        x = obs.reshape(len(obs), -1)
        for _ in range(3):
            x = nn.relu(nn.Dense(256)(x))
        return nn.Dense(512)(x)


def make_network(args: Args) -> Network:
    return Network(num_actions=make_env(args.env_id).num_actions)


def forward(params: Params, obs: Obs, args: Args) -> tuple[Array, Array]:
    logits, value = make_network(args).apply(params, obs)
    return logits, jnp.asarray(value)


def conv_relu_pool(dense: Callable[[Array], Array], obs: Array) -> Array:
    """2×2 SAME convolution, ReLU and 2×2 average pool. (B, 10, 10, C) -> (B, 5 × 5 × features)

    It equals `nn.avg_pool(nn.relu(nn.Conv(features, (2, 2))(obs)), (2, 2), (2, 2))`, and is several times faster.
    Each corner of the pool gets a product of its own, so that XLA fuses the ReLUs and their mean into one pass.
    """
    padded = jnp.pad(obs, ((0, 0), (0, 1), (0, 1), (0, 0)))
    x = windows(padded, 2)  # (B, 10, 10, 4C)
    blocks = x.reshape(-1, 5, 2, 5, 2, x.shape[-1])  # each side is 5 blocks of 2
    corners = blocks.transpose(2, 4, 0, 1, 3, 5)  # (2, 2, B, 5, 5, 4C): the place in a block comes first
    corners = corners.reshape(4, -1, x.shape[-1])
    pooled = sum(nn.relu(dense(corner)) for corner in corners) / 4
    return jnp.reshape(pooled, (len(obs), -1))


class Head(nn.Module):
    num_outputs: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.tanh(nn.Dense(64)(x))
        x = nn.tanh(nn.Dense(64)(x))
        return nn.Dense(self.num_outputs)(x)


def trunk_and_heads(obs: Array, num_heads: int, num_outputs: int) -> Array:
    """The trunk, then heads that share each matrix product but no weight. (B, 10, 10, C) -> (heads, B, outputs)"""
    x = conv_relu_pool(nn.Dense(32, dtype=fast_dtype()), obs)
    x = nn.relu(nn.Dense(64, dtype=fast_dtype())(x)).astype(jnp.float32)
    heads = nn.vmap(Head, variable_axes={"params": 0}, split_rngs={"params": True}, in_axes=None, axis_size=num_heads)
    return heads(num_outputs, name="heads")(x)


def windows(x: Array, size: int) -> Array:
    """Each size × size window as a vector. A Dense layer on these is a convolution, and much faster than nn.Conv."""
    positions = x.shape[1] - size + 1
    rows = jnp.concatenate([x[:, :, j : j + positions] for j in range(size)], -1)
    return jnp.concatenate([rows[:, i : i + positions] for i in range(size)], -1)


def fast_dtype() -> type:
    """For the widest layers only: bfloat16 where XLA gains by it. Parameters and the method stay in float32."""
    is_old_gpu = getattr(jax.devices()[0], "compute_capability", "").startswith("7.")  # such as a T4 or a V100
    return jnp.float32 if jax.default_backend() == "cpu" or is_old_gpu else jnp.bfloat16


# ---- The environment ----


class Games(NamedTuple):
    """E episodes in progress."""

    env: "pgx.State"
    score: Array  # the sum of the episode's rewards so far
    length: Array


@cache
def make_env(env_id: Game) -> "pgx.Env":
    with jax.ensure_compile_time_eval():  # importing pgx starts JAX, so it waits until JAX has been set up
        import pgx
        from pgx.minatar import space_invaders

        space_invaders._nearest_alien = shooting_alien  # the same game, but faster
        return pgx.make(env_id)


def shooting_alien(cannon_column: Array, aliens: Array) -> tuple[Array, Array]:
    """The row and column of the space invader that fires: the lowest one in the column nearest to the cannon.

    pgx searches for it in two loops, and at each turn of such a loop a GPU waits for the host.
    """
    places = jnp.arange(len(aliens))
    distance = jnp.where(aliens.any(0), abs(places - cannon_column), jnp.inf)
    column = distance.argmin()  # the left one wins a tie
    row = (places * aliens[:, column]).max()
    return row, column


def new_games(key: Array, count: int, args: Args) -> Games:
    env = jax.vmap(make_env(args.env_id).init)(jax.random.split(key, count))
    return Games(env=env, score=jnp.zeros(count), length=jnp.zeros(count))


def reward_of(env: "pgx.State") -> Array:
    return env.rewards[:, 0]  # pgx has a reward for each player, and MinAtar has one player


def step_games(games: Games, action: Array, key: Array, args: Args) -> Games:
    """One step. A game that ends restarts at once, but shows its last reward, score and length until the next step."""
    game = make_env(args.env_id)
    from pgx.experimental import auto_reset

    env = jax.vmap(auto_reset(game.step, game.init))(games.env, action, jax.random.split(key, len(action)))
    same_episode = ~games.env.terminated
    return Games(env=env, score=same_episode * games.score + reward_of(env), length=same_episode * games.length + 1)


def observe(games: Games, args: Args) -> Obs:
    return games.env.observation


def episode_metrics(steps: Transition, args: Args) -> Metrics:
    """Means over the episodes that ended in a rollout."""
    return {
        "charts/episodic_return": steps.score.mean(where=steps.done),
        "charts/episodic_length": steps.length.mean(where=steps.done),
    }


# ---- Training and evaluation, written for one run ----


class State(NamedTuple):
    """All that a run carries from one iteration to the next, and so all that a checkpoint holds."""

    params: Params
    opt_state: OptState
    games: Games
    key: Array
    target: Params  # random, and never trained
    predictor: Params
    predictor_opt_state: OptState


def init(seed: Array, loaded: Params | None, args: Args) -> State:
    """A run's first state. `loaded` holds the weights of --load, which include neither of RND's two networks."""
    key, games_key, network_key, target_key, predictor_key = jax.random.split(jax.random.PRNGKey(seed), 5)
    games = new_games(games_key, args.num_envs, args)
    obs = observe(games, args)
    params = loaded or make_network(args).init(network_key, obs)
    predictor = Embedding().init(predictor_key, obs)
    return State(
        params=params,
        opt_state=make_optimizer(args).init(params),
        games=games,
        key=key,
        target=Embedding().init(target_key, obs),
        predictor=predictor,
        predictor_opt_state=make_optimizer(args, args.predictor_rate).init(predictor),
    )


def learning_rate(iteration: Array | int, args: Args) -> Array:
    """The rate in an iteration, counted from 0."""
    remaining = 1 - iteration / float(args.num_iterations) if args.anneal_lr else 1.0
    return jnp.asarray(args.learning_rate * remaining)


def iteration_of(opt_state: OptState, args: Args) -> Array:
    """How many iterations are done, by the optimiser's count of its steps. Use it for schedules of your own."""
    return optax.tree.get(opt_state, "ScaleByScheduleState").count // args.gradient_steps


def make_optimizer(args: Args, constant_rate: float | None = None) -> optax.GradientTransformation:
    rate = constant_rate or (lambda count: learning_rate(count // args.gradient_steps, args))
    clipped_adam = optax.chain(optax.clip_by_global_norm(args.max_grad_norm), optax.adam(rate, eps=1e-5))
    return optax.flatten(clipped_adam)  # one vector of parameters updates faster than many arrays


def rollout(params: Params, games: Games, key: Array, args: Args) -> tuple[Games, Transition]:
    """Play T steps in each of the E games."""

    def step(games: Games, keys: Array) -> tuple[Games, Transition]:
        action_key, env_key = keys
        obs = observe(games, args)
        logits, value = forward(params, obs, args)
        action = jax.random.categorical(action_key, logits)
        games = step_games(games, action, env_key, args)
        return games, Transition(
            obs=obs,
            action=action,
            log_probs=nn.log_softmax(logits),
            value=value,
            reward=reward_of(games.env),
            done=games.env.terminated,
            score=games.score,
            length=games.length,
        )

    return jax.lax.scan(step, games, jax.random.split(key, (args.num_steps, 2)))


def train_epochs(
    loss: Callable[[Params, Minibatch, Args], tuple[Array, Metrics]],
    optimizer: optax.GradientTransformation,
    params: Params,
    opt_state: OptState,
    samples: Minibatch,
    epoch_keys: list[Array],
    args: Args,
) -> tuple[Params, OptState, Metrics]:
    """One shuffled pass of minibatch steps over `samples` (T, E, ...) for each key. The metrics are their means."""
    samples = jax.tree.map(lambda x: x.reshape(args.batch_size, *x.shape[2:]), samples)
    shuffled = jax.vmap(lambda key: jax.random.permutation(key, args.batch_size))(jnp.stack(epoch_keys))
    minibatch_indices = shuffled.reshape(-1, args.minibatch_size)

    def gradient_step(learner: tuple[Params, OptState], indices: Array) -> tuple[tuple[Params, OptState], Metrics]:
        params, opt_state = learner
        minibatch = jax.tree.map(lambda x: x[indices], samples)
        grads, metrics = jax.grad(loss, has_aux=True)(params, minibatch, args)
        updates, opt_state = optimizer.update(grads, opt_state)
        return (optax.apply_updates(params, updates), opt_state), metrics

    (params, opt_state), metrics = jax.lax.scan(gradient_step, (params, opt_state), minibatch_indices)
    return params, opt_state, jax.tree.map(jnp.mean, metrics)


def train_predictor(state: State, next_obs: Obs, done: Array, key: Array, args: Args) -> tuple[State, Metrics]:
    """One epoch of imitating the target."""
    loss = partial(predictor_loss, target=state.target)
    optimizer = make_optimizer(args, args.predictor_rate)
    predictor, opt_state, losses = train_epochs(
        loss, optimizer, state.predictor, state.predictor_opt_state, (next_obs, done), [key], args
    )
    return state._replace(predictor=predictor, predictor_opt_state=opt_state), losses


def update(state: State, args: Args) -> tuple[State, Metrics]:
    """One iteration of PPO, and of the predictor. Whatever is in the metrics is logged."""
    key, rollout_key, predictor_key, *epoch_keys = jax.random.split(state.key, 3 + args.update_epochs)
    games, steps = rollout(state.params, state.games, rollout_key, args)
    last_obs = observe(games, args)
    next_obs = jax.tree.map(lambda obs, last: jnp.concatenate([obs[1:], last[None]]), steps.obs, last_obs)
    errors = jax.lax.map(lambda step: novelty(state.predictor, state.target, *step), (next_obs, steps.done))
    bonus = args.bonus_coef * errors
    _, last_value = forward(state.params, last_obs, args)
    samples = make_samples(steps, bonus, last_value, args)

    optimizer = make_optimizer(args)
    params, opt_state, losses = train_epochs(
        loss_fn, optimizer, state.params, state.opt_state, samples, epoch_keys, args
    )
    state, predictor_losses = train_predictor(state, next_obs, steps.done, predictor_key, args)
    metrics = {
        **episode_metrics(steps, args),
        **losses,
        **predictor_losses,
        "losses/explained_variance": explained_variance(samples.value[..., 0], samples.returns[..., 0]),  # the reward's
        "charts/advantage_std": samples.advantage.std(),
        "charts/bonus": bonus.mean(),
        "charts/learning_rate": learning_rate(iteration_of(state.opt_state, args), args),
    }
    return state._replace(params=params, opt_state=opt_state, games=games, key=key), metrics


def eval_action(params: Params, obs: Obs, key: Array, args: Args) -> Array:
    logits, _ = forward(params, obs, args)
    return logits.argmax(-1) if args.eval_policy == "greedy" else jax.random.categorical(key, logits)


class Evaluation(NamedTuple):
    returns: Array  # of each episode
    capped: Array  # how many episodes --eval-max-steps cut off
    metrics: Metrics


def evaluation_key(state: State) -> Array:
    """A stream of random numbers that training never reaches, so that evaluating cannot change a run."""
    return jax.random.fold_in(state.key, 2**31)


def eval_step(params: Params, games: Games, key: Array, args: Args) -> Games:
    """A step with no restarts: pgx leaves an ended episode as it is, with no reward."""
    keys = jax.random.split(key, len(games.score) + 1)  # one for each game, and the last for the actions
    action = eval_action(params, observe(games, args), keys[-1], args)
    env = jax.vmap(make_env(args.env_id).step)(games.env, action, keys[:-1])
    return Games(env=env, score=games.score + reward_of(env), length=games.length + 1)


def evaluate(state: State, args: Args) -> Evaluation:
    start_key, play_key = jax.random.split(evaluation_key(state))

    def is_playing(games: Games) -> Array:
        steps = games.length[0]  # here every game's length counts on, ended or not
        return ~games.env.terminated.all() & (steps < float(args.eval_max_steps))  # the limit may not fit an int32

    def step(_: Array, games: Games) -> Games:
        step_key = jax.random.fold_in(play_key, games.length[0].astype(int))
        return eval_step(state.params, games, step_key, args)

    # A GPU waits for the host at each check, so they are rare. Their spacing divides the limit, which stays exact.
    steps_between_checks = math.gcd(100, args.eval_max_steps)
    play = partial(jax.lax.fori_loop, 0, steps_between_checks, step)
    games = jax.lax.while_loop(is_playing, play, new_games(start_key, args.eval_episodes, args))
    return Evaluation(
        returns=games.score,
        capped=(~games.env.terminated).sum(),
        metrics={"eval/return": games.score.mean()},
    )


def record_video(params: Params, seed: int, args: Args, add_frame: Callable[[np.ndarray], None]) -> None:
    """One evaluation episode, with a colour for each channel of the observation."""
    key = jax.random.PRNGKey(seed)
    games = new_games(key, 1, args)
    step = jax.jit(partial(eval_step, args=args))
    channels = np.arange(1, observe(games, args).shape[-1] + 1)
    colours = [colorsys.hsv_to_rgb(channel / len(channels), s=0.7, v=255) for channel in channels]
    palette = np.array([(0, 0, 0), *colours], np.uint8)
    cell_pixels = 16
    for t in range(args.eval_max_steps):
        top_channel = (np.asarray(observe(games, args))[0] * channels).max(-1)  # (10, 10), and 0 for an empty cell
        add_frame(palette[top_channel].repeat(cell_pixels, 0).repeat(cell_pixels, 1))
        if games.env.terminated.item():
            break
        games = step(params, games, jax.random.fold_in(key, t))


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
    conclude(runs, args)  # videos, and the exit code


# ---- Bookkeeping: a fork need not read past this line. ----

RELEASED_NAME = "rnd_minatar_jax"
RELEASED_CODE = "5e4c8c07"  # the fingerprint of this file in the release, by which it knows that it has been edited
LIBRARIES = ("jax", "flax", "optax", "pgx")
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
