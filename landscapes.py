"""Why exploration helps policy gradients: it reshapes the objective, and the estimates of its gradient.

The hill and the corridor of Adrien Bolland's talk "Reimagining Exploration" (2025), judged by its four criteria, and
ReMax judged by the same ones. With J the return, and L the objective that is climbed in its place:

    coherence        ε, the return lost at the maximum of L
    pseudoconcavity  whether L has only one maximum
    efficiency       the least chance, over all policies, that an estimated gradient climbs L
    attraction       the least chance that it climbs J, over policies as near to L's maximum as the bonus's maximum is

    python landscapes.py
    python landscapes.py --study corridor --seed 2

Shapes: T = 100 steps, N episodes, S = 15 tiles, E gradient estimates, P policies (values of θ), M values of ReMax's m.
"""

# /// script
# requires-python = ">=3.11"
# dependencies = ["jax>=0.10", "matplotlib", "numpy", "tqdm", "tyro>=1"]
# ///

import contextlib
import io
import json
import math
import os
import sys
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from jax import Array
from matplotlib.figure import Figure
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


Whole = Annotated[int, number(int, 0, 2e9)]
Samples = Annotated[int, number(int, 1, 20_000)]


@dataclass(frozen=True)
class Args:
    """Draw the hill and corridor studies, and write their numbers to summary.json."""

    study: Literal["all", "hill", "corridor"] = "all"  # the corridor includes ReMax
    num_rollouts: Samples = 4096  # episodes at each point of the hill's grid
    num_estimates: Samples = 4000  # gradient estimates at each θ in the corridor
    seed: Whole = 1  # seeds all noise
    output_dir: str = "figures/landscapes"  # for the figures and summary.json


# The method: the four criteria. The first two judge an objective, and the other two the estimates of its gradient.

Point = tuple[int, ...]  # an index into a grid of policies


class Peak(NamedTuple):
    point: Point
    prominence: float  # its height above the saddle that joins it to a higher peak; infinite for the highest


def find_peaks(values: np.ndarray, min_prominence: float) -> list[Peak]:
    """The local maxima of a grid that stand out by more than `min_prominence`, highest first.

    Picture the grid under water that drains away. Each peak appears as an island. The point at which two islands
    join is a saddle, which settles the prominence of the lower peak.
    """

    def depth(point: Point) -> float:
        return -values[point]

    peak_of: dict[Point, Point] = {}  # for each dry point, the highest point of its island
    prominence: dict[Point, float] = {}
    for point in sorted(np.ndindex(values.shape), key=depth):
        neighbours = product(*[(i - 1, i, i + 1) for i in point])
        islands = {peak_of[neighbour] for neighbour in neighbours if neighbour in peak_of}
        if not islands:
            peak_of[point] = point
            prominence[point] = math.inf
            continue
        highest, *lower = sorted(islands, key=depth)
        peak_of[point] = highest
        for peak in lower:
            prominence[peak] = float(values[peak] - values[point])
            for dry_point in peak_of:
                if peak_of[dry_point] == peak:
                    peak_of[dry_point] = highest
    peaks = [Peak(point=point, prominence=height) for point, height in prominence.items()]
    return [peak for peak in peaks if peak.prominence > min_prominence]


@dataclass(frozen=True)
class Landscape:
    epsilon: float  # coherence
    pseudoconcave: bool
    maxima: list[dict[str, float | None]]  # the coordinates, return and prominence of each, highest first


def judge_landscape(
    objective: np.ndarray, returns: np.ndarray, grid: dict[str, np.ndarray], min_prominence: float
) -> Landscape:
    """Coherence and pseudoconcavity. `grid` holds the name and the coordinates of each axis of the two arrays."""
    peaks = find_peaks(objective, min_prominence)
    maxima = []
    for peak in peaks:
        maximum = {name: grid[name][i] for name, i in zip(grid, peak.point, strict=True)}
        maximum["return"] = returns[peak.point]
        maximum["prominence"] = None if math.isinf(peak.prominence) else peak.prominence  # JSON has no infinity
        maxima.append(maximum)
    return Landscape(epsilon=returns.max() - returns[peaks[0].point], pseudoconcave=len(peaks) == 1, maxima=maxima)


def chance_of_climbing(estimates: np.ndarray, slope: np.ndarray | float) -> np.ndarray:
    """The share of `estimates` (P, E) with the sign of the true `slope` (P,). An estimate of 0 climbs nothing."""
    return (estimates.T * np.sign(slope) > 0).mean(0)


def efficiency(estimates: np.ndarray, slope: np.ndarray) -> float:
    """The least chance, over the policies, that an estimate climbs the objective with this slope."""
    return chance_of_climbing(estimates, slope).min()


def attraction(improves_return: np.ndarray, objective: np.ndarray, bonus: np.ndarray) -> float:
    """The least chance of climbing the return, in the ball around the objective's maximum that reaches the bonus's."""
    distance = abs(np.arange(len(objective)) - objective.argmax())
    in_ball = distance <= distance[bonus.argmax()]
    return improves_return[in_ball].min()


# What the two studies share.

HORIZON = 100  # T
GAMMA = 0.99
DISCOUNTS = GAMMA ** np.arange(HORIZON)
DPI = 100  # of the saved figures


class Findings(NamedTuple):
    numbers: Mapping[str, object]  # for summary.json
    figures: Mapping[str, Figure]  # by file name


# The hill. A car starts in a shallow valley, and pushes toward a deep one with a ~ N(K (x − TARGET), σ²), where K is
# the policy's gain. The reward at each step is the car's depth.

HEIGHT = np.polynomial.Polynomial([0, 0, 0, -5 / 108, -1 / 18, 1 / 324, 1 / 243])
START = -3.0  # the floor of the shallow valley, at height −1
TARGET = 3.0  # the floor of the deep valley, at height −2
MIN_X = -4  # a car that reaches either end stays there
MAX_X = 5
MASS = 0.5
GRAVITY = 9.81
FRICTION = 0.65
MAX_FORCE = 10
EULER_STEPS = 10  # for which each action is held
EULER_DT = 0.01

GAINS = np.arange(-40, 31) / 10  # −4 to 3
SIGMAS = np.array([0.01, *np.arange(1, 17) / 4, 5, 6])  # nearly 0, then 0.25 to 4, then two that show the smoothing
MAX_BONUS_SIGMA = 4  # the bonuses are judged on the talk's grid, which ends here
HILL_PROMINENCE = 0.5  # a lower peak may be noise: at the default --num-rollouts, standard errors are below 0.3
HILL_BONUS_WEIGHTS = {"state": (0.05, 0.1, 0.5, 1), "action": (0.01, 0.1, 0.5)}
NUM_BINS = 20  # of the histogram of positions that gives the state entropy
BIN_WIDTH = (MAX_X - MIN_X) / NUM_BINS

# REINFORCE on the gain, with σ either held at FINAL_SIGMA or annealed to it.
NUM_SEEDS = 16
NUM_UPDATES = 600
EPISODES_PER_UPDATE = 64
INITIAL_GAIN = 1.0
LEARNING_RATE = 0.01
GRADIENT_SCALE = 10  # a gradient is divided by this,
GRADIENT_CLIP = 2  # and then clipped to ± this
INITIAL_SIGMA = 6  # an annealed σ stays here for half of the updates, then falls linearly
FINAL_SIGMA = 0.5


class Car(NamedTuple):
    x: Array  # (N,)
    velocity: Array  # (N,)


class HillNoise(NamedTuple):
    action: Array  # (T, N), standard normal: the policy's own noise
    wind: Array  # (T, N), standard normal: added to the action


def hill_noise(key: Array, num_episodes: int) -> HillNoise:
    normal = jax.random.normal(key, (HORIZON, 2, num_episodes))
    return HillNoise(action=normal[:, 0], wind=normal[:, 1])


def height(x: Array, derivative: int = 0) -> Array:
    """HEIGHT or one of its derivatives, by Horner's rule, so that JAX can trace it."""
    result = jnp.zeros_like(x)
    for coefficient in reversed(HEIGHT.deriv(derivative).coef):
        result = result * x + float(coefficient)
    return result


def euler_step(car: Car, force: Array) -> Car:
    """Move a point mass along the hill for EULER_DT."""
    slope = height(car.x, derivative=1)
    curvature = height(car.x, derivative=2)
    push = force / MASS - GRAVITY * slope - car.velocity**2 * slope * curvature
    acceleration = push / (1 + slope**2) - FRICTION * car.velocity
    is_free = (MIN_X < car.x) & (car.x < MAX_X)
    return Car(
        x=jnp.clip(car.x + EULER_DT * car.velocity * is_free, MIN_X, MAX_X),
        velocity=(car.velocity + EULER_DT * acceleration) * is_free,
    )


def drive(gain: Array, sigma: Array, noise: HillNoise) -> Array:
    """Roll out N episodes of a policy. Returns the positions (T + 1, N), the start included."""

    def step(car: Car, noise: HillNoise) -> tuple[Car, Array]:
        action = gain * (car.x - TARGET) + sigma * noise.action
        force = jnp.clip(action + noise.wind, -MAX_FORCE, MAX_FORCE)
        car = jax.lax.fori_loop(0, EULER_STEPS, lambda _, car: euler_step(car, force), car)
        return car, car.x

    num_episodes = noise.action.shape[1]
    start = Car(x=jnp.full(num_episodes, START), velocity=jnp.zeros(num_episodes))
    _, positions = jax.lax.scan(step, start, noise)
    return jnp.vstack([start.x, positions])


@jax.jit
def evaluate_on_hill(gain: Array, sigma: Array, noise: HillNoise) -> tuple[Array, Array]:
    """A policy's return, and the discounted entropy of its positions."""
    positions = drive(gain, sigma, noise)
    num_episodes = positions.shape[1]
    mean_return = -DISCOUNTS @ height(positions[1:]).mean(1)

    bins = jnp.clip((positions[:-1] - MIN_X) / BIN_WIDTH, 0, NUM_BINS - 1).astype(int)  # (T, N)
    counts = jax.vmap(lambda row: jnp.bincount(row, length=NUM_BINS))(bins)  # (T, bins)
    visits = DISCOUNTS @ counts / num_episodes
    density = visits / DISCOUNTS.sum() / BIN_WIDTH
    state_entropy = -jax.scipy.special.xlogy(visits, density).sum()
    return mean_return, state_entropy


@jax.jit
def reinforce(key: Array, sigmas: Array) -> Array:
    """Learn the gain, with one update for each σ in `sigmas`. Returns the gain after each update."""

    def update(gain: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        noise_key, sigma = inputs
        noise = hill_noise(noise_key, EPISODES_PER_UPDATE)
        positions = drive(gain, sigma, noise)
        discounted_rewards = -DISCOUNTS[:, None] * height(positions[1:])  # (T, N)
        reward_to_go = jax.lax.cumsum(discounted_rewards, reverse=True)
        advantage = reward_to_go - reward_to_go.mean(1, keepdims=True)
        score = noise.action * (positions[:-1] - TARGET) / sigma  # ∂ log π(a | x) / ∂K
        gradient = (score * advantage).sum(0).mean()
        gain += LEARNING_RATE * jnp.clip(gradient / GRADIENT_SCALE, -GRADIENT_CLIP, GRADIENT_CLIP)
        return gain, gain

    noise_keys = jax.random.split(key, len(sigmas))
    _, gains = jax.lax.scan(update, jnp.float32(INITIAL_GAIN), (noise_keys, sigmas))
    return gains


def smoothing_study(returns: np.ndarray, key: Array) -> Findings:
    """Action noise smooths the return, so REINFORCE escapes the lesser maximum if σ starts large."""
    smoothing = {}
    for sigma, row in zip(SIGMAS, returns, strict=True):
        landscape = judge_landscape(objective=row, returns=row, grid={"gain": GAINS}, min_prominence=HILL_PROMINENCE)
        smoothing[f"{sigma:g}"] = asdict(landscape)

    schedules = {
        "fixed": np.full(NUM_UPDATES, FINAL_SIGMA),
        "annealed": np.interp(range(NUM_UPDATES), [NUM_UPDATES // 2, NUM_UPDATES - 1], [INITIAL_SIGMA, FINAL_SIGMA]),
    }
    seed_keys = jax.random.split(key, NUM_SEEDS)
    reinforce_each_seed = jax.vmap(reinforce, in_axes=(0, None))
    gains = {}
    final_gains = {}
    for name, sigmas in schedules.items():
        gains[name] = np.array(reinforce_each_seed(seed_keys, sigmas))  # (seeds, updates)
        final_gains[name] = gains[name][:, -1].tolist()
    return Findings(
        numbers={"smoothing": smoothing, "continuation": final_gains},
        figures={"hill_smoothing": plot_smoothing(returns, gains)},
    )


def plot_smoothing(returns: np.ndarray, gains: dict[str, np.ndarray]) -> Figure:
    figure = Figure(figsize=(13, 4), layout="constrained")
    hill_axes, return_axes, learning_axes = figure.subplots(1, 3)

    x, heights = HEIGHT.linspace(200, domain=(MIN_X, 4.3))  # further right, the slope dwarfs both valleys
    floors = np.array([START, TARGET])
    hill_axes.plot(x, heights)
    hill_axes.plot(floors, HEIGHT(floors), "o")
    hill_axes.set(xlabel="position x", ylabel="height", title="The car starts at −3; the reward is its depth")

    for sigma in (0.01, 2, 3, 5):  # a few of SIGMAS
        return_axes.plot(GAINS, returns[SIGMAS == sigma].T, label=f"σ = {sigma}")
    return_axes.set(xlabel="gain K", ylabel="return", title="Action noise smooths the second maximum away")
    return_axes.legend()

    labels = {"fixed": f"σ = {FINAL_SIGMA}", "annealed": f"σ from {INITIAL_SIGMA} to {FINAL_SIGMA}"}
    for i, name in enumerate(gains):
        lines = learning_axes.plot(gains[name].T, color=f"C{i}", alpha=0.5, linewidth=1)
        lines[0].set_label(labels[name])
    learning_axes.set(
        xlabel="REINFORCE update", ylabel="gain K", title=f"Shrinking σ finds the best gain ({NUM_SEEDS} seeds)"
    )
    learning_axes.legend()
    return figure


def hill_bonus_study(returns: np.ndarray, state_entropy: np.ndarray) -> Findings:
    """An entropy bonus can remove the lesser maximum, at the price of moving the best one."""
    entropies = {
        "state": state_entropy,
        "action": DISCOUNTS.sum() * np.log(2 * np.pi * np.e * SIGMAS[:, None] ** 2) / 2,  # a Gaussian's, at each step
    }
    objectives = {"none": returns}
    for kind, weights in HILL_BONUS_WEIGHTS.items():
        for weight in weights:
            objectives[f"{kind}_{weight}"] = returns + weight * entropies[kind]

    rows = SIGMAS <= MAX_BONUS_SIGMA
    grid = {"sigma": SIGMAS[rows], "gain": GAINS}
    figure = Figure(figsize=(13, 6), layout="constrained")
    figure.suptitle("A large bonus leaves one maximum (★), which can cost ε of return. Yellow is high.")
    bonuses = {}
    for i, (name, objective) in enumerate(objectives.items()):
        landscape = judge_landscape(objective[rows], returns[rows], grid, HILL_PROMINENCE)
        bonuses[name] = asdict(landscape)

        axes = figure.add_subplot(2, math.ceil(len(objectives) / 2), i + 1)
        axes.contourf(grid["gain"], grid["sigma"], objective[rows], levels=30)
        for maximum in landscape.maxima:
            axes.plot(np.array(maximum["gain"]), np.array(maximum["sigma"]), "r*", markersize=12, clip_on=False)
        label = "no bonus" if name == "none" else name.replace("_", " entropy × ")
        axes.set(xlabel="gain K", ylabel="σ", title=f"{label}: ε = {landscape.epsilon:.1f}")
    return Findings(numbers={"bonuses": bonuses}, figures={"hill_bonuses": figure})


def hill_study(args: Args) -> list[Findings]:
    noise_key, learning_key = jax.random.split(jax.random.PRNGKey(args.seed))
    noise = hill_noise(noise_key, args.num_rollouts)  # the same for every policy, so that the surface is smooth
    returns = np.zeros((len(SIGMAS), len(GAINS)))
    state_entropy = np.zeros_like(returns)
    for i, sigma in enumerate(tqdm(SIGMAS, desc="hill")):
        row = [evaluate_on_hill(gain, sigma, noise) for gain in GAINS]  # JAX can overlap calls that nothing waits for
        returns[i], state_entropy[i] = np.transpose(row)
    return [smoothing_study(returns, learning_key), hill_bonus_study(returns, state_entropy)]


# The corridor. The agent starts on the first tile, and tries RIGHT with probability θ, otherwise LEFT. It cannot leave
# the last tile, which pays 1 at every step.

NUM_TILES = 15  # S
GOAL = NUM_TILES - 1
LEFT = 0
RIGHT = 1
MOVE_CHANCE = 0.3  # otherwise the agent stays where it is

THETA_DIVISIONS = 100
THETAS = np.arange(1, THETA_DIVISIONS) / THETA_DIVISIONS  # 0.01 to 0.99
MIN_EFFICIENCY_THETA = 0.05  # efficiency is judged from here up
DIFFERENCE_STEP = 1e-6  # in θ, for an objective's true slope
EPISODES_PER_ESTIMATE = 8
ROUNDING_ERROR = 1e-12  # returns this close to their mean are equal to it
BONUSES = ("none", "state", "action")
CORRIDOR_BONUS_WEIGHT = 0.02

M_VALUES = np.array([0.8, 1, 1.2, 2, 3])
CRITICS = ("exact", "uncertain", "sampled")  # ReMax sees the true Q, Q with noise, or a Monte Carlo return
GAP_NOISE = 0.1  # the uncertain critic's standard deviation on Q(RIGHT) − Q(LEFT)
SAMPLED_PROMINENCE = 0.01  # the sampled critic's objective is itself an estimate, whose lower peaks are noise


class Solution(NamedTuple):
    visits: np.ndarray  # (T, S): γ^t times the chance of being on each tile at step t
    q: np.ndarray  # (T, S, 2): the values of LEFT and RIGHT


@cache
def solve_corridor(theta: float) -> Solution:
    """Dynamic programming, forward in time for the visits and backward for Q."""
    transitions = np.zeros((NUM_TILES, 2, NUM_TILES))  # P(next tile | tile, action)
    for tile in range(GOAL):
        transitions[tile, :, tile] = 1 - MOVE_CHANCE
        transitions[tile, LEFT, max(tile - 1, 0)] += MOVE_CHANCE
        transitions[tile, RIGHT, tile + 1] += MOVE_CHANCE
    transitions[GOAL, :, GOAL] = 1
    reward = np.zeros((NUM_TILES, 2))
    reward[GOAL] = 1
    policy = np.array([1 - theta, theta])

    visits = np.zeros((HORIZON, NUM_TILES))
    visits[0, 0] = 1
    for t in range(1, HORIZON):
        visits[t] = GAMMA * visits[t - 1] @ (policy @ transitions)

    q = np.zeros((HORIZON, NUM_TILES, 2))
    next_value = np.zeros(NUM_TILES)
    for t in reversed(range(HORIZON)):
        q[t] = reward + GAMMA * transitions @ next_value
        next_value = q[t] @ policy
    return Solution(visits=visits, q=q)


def corridor_objectives(theta: float) -> dict[str, float]:
    """The exact objective with each of BONUSES. With none, it is the return."""
    visits = solve_corridor(theta).visits.sum(0)  # (S,)
    bonuses = {
        "none": 0,
        "state": -visits @ np.log(visits / visits.sum()),
        "action": -visits.sum() * (theta * np.log(theta) + (1 - theta) * np.log(1 - theta)),
    }
    return {name: visits[GOAL] + CORRIDOR_BONUS_WEIGHT * bonus for name, bonus in bonuses.items()}


def corridor_slope(theta: float, bonus: str) -> float:
    """An objective's derivative in θ, by a central difference."""
    above = corridor_objectives(theta + DIFFERENCE_STEP)[bonus]
    below = corridor_objectives(theta - DIFFERENCE_STEP)[bonus]
    return (above - below) / (2 * DIFFERENCE_STEP)


def expected_remax_gradient(theta: float, m: float, gap_noise: float) -> float:
    """The exact mean of ReMax's estimate, for a critic that sees the gap between the Q-values with normal noise."""
    solution = solve_corridor(theta)
    gap = solution.q[..., RIGHT] - solution.q[..., LEFT]  # (T, S), never negative
    right_gain = gap  # E[(seen gap)₊]: by how much RIGHT improves on LEFT
    if gap_noise:
        z = gap / gap_noise
        normal_cdf = np.vectorize(math.erfc)(-z / math.sqrt(2)) / 2
        right_gain = gap * normal_cdf + gap_noise * np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
    left_gain = right_gain - gap  # E[(−seen gap)₊]
    # An action improves on the other m − 1 draws only if they are all the other action.
    gradient = (1 - theta) ** (m - 1) * right_gain - theta ** (m - 1) * left_gain
    return m * (solution.visits * gradient).sum()


def two_action_advantage(returns: Array, q: Array, rivals: Array, theta: Array, m: np.ndarray | float) -> Array:
    """RePPO's advantage EI(R) − Σ π_a EI(q_a), where EI is the expected improvement over the best of m − 1 `rivals`.

    `returns` is (N,). `q` and `rivals` are (2, N), LEFT first. An `m` of shape (M, 1) gives (M, N).
    """
    low = jnp.minimum(rivals[LEFT], rivals[RIGHT])
    high = jnp.maximum(rivals[LEFT], rivals[RIGHT])
    left_is_low = rivals[LEFT] <= rivals[RIGHT]
    all_low = jnp.where(left_is_low, (1 - theta) ** (m - 1), theta ** (m - 1))  # P(best of m − 1 draws = low)

    def improvement(value: Array) -> Array:
        return (1 - all_low) * jnp.maximum(value - high, 0) + all_low * jnp.maximum(value - low, 0)

    return improvement(returns) - (1 - theta) * improvement(q[LEFT]) - theta * improvement(q[RIGHT])


class CorridorNoise(NamedTuple):
    action: Array  # (T, N), uniform: decides which way the agent tries
    move: Array  # (T, N), uniform: decides whether it moves
    critic: Array  # (T, 2, N), standard normal: the uncertain critic's errors


class Episodes(NamedTuple):
    """N episodes. Every field is (T, N)."""

    tile: Array
    is_right: Array  # whether the action was RIGHT
    reward: Array
    score: Array  # ∂ log π(action) / ∂θ


def walk(theta: Array, noise: CorridorNoise) -> Episodes:
    """Roll out N episodes of a policy."""

    def step(tile: Array, move: Array) -> tuple[Array, Array]:
        next_tile = jnp.where(tile == GOAL, tile, jnp.maximum(tile + move, 0))
        return next_tile, tile

    is_right = noise.action < theta
    moves = jnp.where(is_right, 1, -1) * (noise.move < MOVE_CHANCE)
    _, tiles = jax.lax.scan(step, jnp.zeros_like(moves[0]), moves)
    return Episodes(
        tile=tiles,
        is_right=is_right,
        reward=(tiles == GOAL).astype(float),
        score=jnp.where(is_right, 1 / theta, -1 / (1 - theta)),
    )


def reinforce_estimates(theta: Array, solution: Solution, episodes: Episodes, discounts: Array) -> dict[str, Array]:
    """REINFORCE's estimates (E,) of the slope of the objective with each of BONUSES."""
    tile_probs = solution.visits.sum(0) / solution.visits.sum()
    bonuses = {
        "none": jnp.zeros(()),
        "state": -jnp.log(tile_probs)[episodes.tile],
        "action": jnp.where(episodes.is_right, -jnp.log(theta), -jnp.log(1 - theta)),
    }
    returns = []
    for name in BONUSES:
        rewards = episodes.reward + CORRIDOR_BONUS_WEIGHT * bonuses[name]
        returns.append((discounts[:, None] * rewards).sum(0))
    batches = jnp.stack(returns).reshape(len(BONUSES), -1, EPISODES_PER_ESTIMATE)
    advantages = batches - batches.mean(-1, keepdims=True)
    advantages *= abs(advantages) > ROUNDING_ERROR
    scores = episodes.score.sum(0).reshape(-1, EPISODES_PER_ESTIMATE)
    # The baseline includes each episode's own return. Dividing by one episode fewer removes that bias.
    estimates = (scores * advantages).sum(-1) / (EPISODES_PER_ESTIMATE - 1)
    return dict(zip(BONUSES, estimates, strict=True))


class Tail(NamedTuple):
    """Sums from one step to the end of each episode."""

    returns: Array  # (N,)
    gradients: dict[str, Array]  # (M, N) for each critic


def remax_estimates(
    theta: Array, solution: Solution, episodes: Episodes, discounts: Array, critic_noise: Array
) -> dict[str, Array]:
    """ReMax's estimates (M, E) with each of CRITICS: m Σ_t γ^t score_t advantage_t, averaged over a few episodes."""
    m = M_VALUES[:, None]

    def step_back(tail: Tail, t: Array) -> tuple[Tail, None]:
        is_right = episodes.is_right[t]
        returns = episodes.reward[t] + GAMMA * tail.returns
        q = solution.q[t].T[:, episodes.tile[t]]  # (2, N)
        noisy_q = q + critic_noise[t] * GAP_NOISE / math.sqrt(2)  # two independent errors add up to GAP_NOISE
        replaced_q = jnp.where(jnp.stack([~is_right, is_right]), returns, q)  # RePPO's Q-replacement

        def taken(q: Array) -> Array:
            return jnp.where(is_right, q[RIGHT], q[LEFT])

        advantages = {
            "exact": two_action_advantage(returns=taken(q), q=q, rivals=q, theta=theta, m=m),
            "uncertain": two_action_advantage(returns=taken(noisy_q), q=noisy_q, rivals=noisy_q, theta=theta, m=m),
            "sampled": two_action_advantage(returns=returns, q=q, rivals=replaced_q, theta=theta, m=m),
        }
        weight = discounts[t] * episodes.score[t]
        gradients = {critic: tail.gradients[critic] + weight * advantages[critic] for critic in CRITICS}
        return Tail(returns=returns, gradients=gradients), None

    num_episodes = episodes.tile.shape[1]
    empty = Tail(returns=jnp.zeros(num_episodes), gradients=dict.fromkeys(CRITICS, jnp.zeros((len(m), num_episodes))))
    whole, _ = jax.lax.scan(step_back, empty, jnp.arange(HORIZON), reverse=True)
    estimates = {}
    for critic, gradients in whole.gradients.items():
        estimates[critic] = m * gradients.reshape(len(m), -1, EPISODES_PER_ESTIMATE).mean(-1)
    return estimates


@jax.jit
def gradient_estimates(theta: Array, solution: Solution, noise: CorridorNoise) -> dict[str, Array]:
    """REINFORCE's estimates under the names in BONUSES, and ReMax's under those in CRITICS, from the same episodes."""
    episodes = walk(theta, noise)
    discounts = GAMMA ** jnp.arange(HORIZON)  # not DISCOUNTS, which JAX may have cached in float32
    by_bonus = reinforce_estimates(theta, solution, episodes, discounts)
    by_critic = remax_estimates(theta, solution, episodes, discounts, noise.critic)
    return by_bonus | by_critic


def sample_estimates(thetas: Iterable[float], args: Args) -> dict[str, np.ndarray]:
    """`gradient_estimates` at each θ from the same noise: (P, E) for a bonus, and (P, M, E) for a critic."""
    rng = np.random.default_rng(args.seed)
    num_episodes = args.num_estimates * EPISODES_PER_ESTIMATE
    with jax.enable_x64(True):  # near θ = 0 the true gradient is below 1e-20
        noise = CorridorNoise(
            action=jnp.array(rng.random((HORIZON, num_episodes))),
            move=jnp.array(rng.random((HORIZON, num_episodes))),
            critic=jnp.array(rng.standard_normal((HORIZON, 2, num_episodes))),
        )
        by_theta = []
        for theta in thetas:
            estimates = gradient_estimates(theta, solve_corridor(theta), noise)
            by_theta.append(jax.device_get(estimates))
    return jax.tree.map(lambda *rows: np.stack(rows), *by_theta)


class Verdict(NamedTuple):
    """The criteria for one estimator in the corridor."""

    landscape: Landscape
    efficiency: float
    improves_return: np.ndarray  # (P,): the chance that an estimate climbs the return
    mean_gradient: np.ndarray  # (P,)

    def numbers(self) -> dict[str, object]:
        return {
            **asdict(self.landscape),
            "efficiency": self.efficiency,
            "improves_return": self.improves_return.tolist(),
            "mean_gradient": self.mean_gradient.tolist(),
        }


def judge_estimator(
    estimates: np.ndarray, objective: np.ndarray, slope: np.ndarray, returns: np.ndarray, min_prominence: float
) -> Verdict:
    """Judge `estimates` (P, E) of an objective's slope. The other arrays are (P,)."""
    judged = THETAS >= MIN_EFFICIENCY_THETA
    return Verdict(
        landscape=judge_landscape(objective, returns, {"theta": THETAS}, min_prominence),
        efficiency=efficiency(estimates[judged], slope[judged]),
        improves_return=chance_of_climbing(estimates, slope=1),  # the return rises with θ everywhere
        mean_gradient=slope,
    )


THETA_LABEL = "θ, the chance of RIGHT"
CHANCE_LABEL = "chance that an estimate points up the return"


def corridor_bonus_study(returns: np.ndarray, estimates: dict[str, np.ndarray]) -> Findings:
    """A bonus gives REINFORCE a signal where no episode reaches the goal."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    objective_axes, chance_axes = figure.subplots(1, 2)
    bonuses = {}
    for name in BONUSES:
        objective = np.array([corridor_objectives(theta)[name] for theta in THETAS])
        slope = np.array([corridor_slope(theta, name) for theta in THETAS])
        verdict = judge_estimator(estimates[name], objective, slope, returns, min_prominence=0)
        bonuses[name] = verdict.numbers()
        label = "no bonus"
        if name != "none":
            bonuses[name]["attraction"] = attraction(verdict.improves_return, objective, bonus=objective - returns)
            label = f"{name} entropy × {CORRIDOR_BONUS_WEIGHT}"
        objective_axes.plot(THETAS, objective, label=label)
        chance_axes.plot(THETAS, verdict.improves_return)
    objective_axes.set(xlabel=THETA_LABEL, ylabel="objective", title="The bonuses leave the best policy in place")
    objective_axes.legend()
    chance_axes.set(xlabel="θ", ylabel=CHANCE_LABEL, title="but give a signal where there was none")
    return Findings(numbers={"bonuses": bonuses}, figures={"corridor_bonuses": figure})


def judge_remax(critic: str, m: float, estimates: np.ndarray, returns: np.ndarray) -> Verdict:
    """With Q held fixed, ReMax gives only a gradient. Its objective here is the integral of its mean estimate."""
    if critic == "sampled":  # its mean has no closed form
        slope = estimates.mean(1)
        min_prominence = SAMPLED_PROMINENCE
    else:
        gap_noise = GAP_NOISE if critic == "uncertain" else 0
        slope = np.array([expected_remax_gradient(theta, m, gap_noise) for theta in THETAS])
        min_prominence = 0
    integral = np.cumsum(slope[1:] + slope[:-1]) / (2 * THETA_DIVISIONS)  # the trapezoid rule
    objective = np.append(0, integral)
    return judge_estimator(estimates, objective, slope, returns, min_prominence)


def corridor_remax_study(returns: np.ndarray, estimates: dict[str, np.ndarray]) -> Findings:
    """What retrying does to the gradient depends on what the critic knows."""
    titles = {
        "exact": "Exact Q: m only rescales",
        "uncertain": "Uncertain Q: m > 1 pulls toward θ = ½",
        "sampled": "Sampled returns: noise biases m > 1",
    }
    figure = Figure(figsize=(13, 7), layout="constrained")
    chance_row, mean_row = figure.subplots(2, len(CRITICS), sharex=True, sharey="row")
    remax: dict[str, dict[str, object]] = {critic: {} for critic in CRITICS}
    for critic, chance_axes, mean_axes in zip(CRITICS, chance_row, mean_row, strict=True):
        for i, m in enumerate(M_VALUES):
            verdict = judge_remax(critic, m, estimates[critic][:, i], returns)
            remax[critic][f"{m:g}"] = verdict.numbers()
            chance_axes.plot(THETAS, verdict.improves_return)
            mean_axes.plot(THETAS, verdict.mean_gradient, label=f"m = {m:g}: ε = {verdict.landscape.epsilon:.1f}")
        chance_axes.set_title(titles[critic])
        legend_x = 0.43 if critic == "uncertain" else 0.02  # clear of the curves
        mean_axes.legend(loc=(legend_x, 0.03))
        mean_axes.set_yscale("symlog", linthresh=1e-2)
        mean_axes.axhline(0, color="black", linewidth=0.5)
        mean_axes.set_xlabel(THETA_LABEL)
    chance_row[0].set_ylabel(CHANCE_LABEL)
    mean_row[0].set_ylabel("mean estimate")
    return Findings(numbers={"remax": remax}, figures={"corridor_remax": figure})


def corridor_study(args: Args) -> list[Findings]:
    returns = np.array([corridor_objectives(theta)["none"] for theta in THETAS])
    estimates = sample_estimates(tqdm(THETAS, desc="corridor"), args)
    return [
        Findings(numbers={"theta": THETAS.tolist(), "return": returns.tolist()}, figures={}),
        corridor_bonus_study(returns, estimates),
        corridor_remax_study(returns, estimates),
    ]


STUDIES = {"hill": hill_study, "corridor": corridor_study}


def main(args: Args) -> None:
    folder = writable_folder(args.output_dir)
    read_summary(folder)  # a damaged file stops the command now, and not after the work
    names = list(STUDIES) if args.study == "all" else [args.study]
    for name in names:
        numbers: dict[str, object] = {"flags": asdict(args)}
        figures: dict[str, Figure] = {}
        for part in STUDIES[name](args):
            numbers.update(part.numbers)
            figures.update(part.figures)
        save_study(folder, {name: numbers}, figures)
    print(f"Wrote the figures and summary.json to {folder}")


# ---- Bookkeeping: a fork need not read past this line. ----


def writable_folder(path: str) -> Path:
    """Make the output folder, and stop now if it could not take the results later."""
    folder = Path(os.path.expanduser(path))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(b"0")  # a full disk may still allow an empty file
    except OSError as error:
        sys.exit(f"--output-dir {folder} cannot be written to: {error.strerror}")
    return folder


def read_summary(folder: Path) -> dict[str, object]:
    """The numbers that earlier commands left in this folder."""
    path = folder / "summary.json"
    try:
        summary = json.loads(path.read_bytes())
        if not isinstance(summary, dict):
            raise ValueError("it holds no JSON object")
        json.dumps(summary, allow_nan=False)  # what could not be written back is damaged too
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        sys.exit(f"{path} cannot be read ({error}). Delete it, or choose another --output-dir.")
    return summary


def replace_files(folder: Path, contents: dict[str, bytes]) -> None:
    """Write every file in full under another name before any is renamed, so that a failure spoils no earlier file."""
    drafts = {name: folder / f".{name}.{os.getpid()}.tmp" for name in contents}
    try:
        for name, draft in drafts.items():
            with draft.open("wb") as file:
                file.write(contents[name])
                file.flush()
                os.fsync(file.fileno())
        for name, draft in drafts.items():
            draft.replace(folder / name)
    except OSError as error:
        sys.exit(f"{folder / name} cannot be written ({error.strerror}). Make room, or choose another --output-dir.")
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()


def save_study(folder: Path, entries: Mapping[str, object], figures: Mapping[str, Figure]) -> None:
    """Save a study's figures, and add its entries to summary.json. Other studies' figures and entries stay."""
    contents = {}
    for name, figure in figures.items():
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=DPI)
        contents[f"{name}.png"] = image.getvalue()
    summary = read_summary(folder)
    summary.update(entries)
    contents["summary.json"] = json.dumps(summary, indent=1, allow_nan=False).encode()
    replace_files(folder, contents)


if __name__ == "__main__":
    main(tyro.cli(Args))
