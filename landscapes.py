"""Why exploration helps policy gradients: it reshapes the objective, and the estimates of its gradient.

The hill and the corridor of Adrien Bolland's talk "Reimagining Exploration" (2025), judged by its four criteria, and
ReMax judged by the same ones. With J the return and L the objective that is climbed:

    coherence        ε, the return lost at the maximum of L
    pseudoconcavity  L has one maximum
    efficiency       the least chance, over all policies, that an estimated gradient climbs L
    attraction       the least chance that it climbs J, in the ball around L's maximum that reaches the bonus's

    python landscapes.py
    python landscapes.py --study corridor --seed 2

Shapes: T = 100 steps, N episodes, S = 15 tiles.
"""

# /// script
# requires-python = ">=3.11"
# dependencies = ["jax>=0.10", "matplotlib", "numpy", "tqdm", "tyro>=1"]
# ///

import json
import math
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from jax import Array
from matplotlib.figure import Figure
from tqdm import tqdm


def number(kind: type, wanted: str, allowed: Callable[[float], bool]) -> Any:
    """A numeric flag that accepts 1e7, and refuses NaN and values out of range."""

    def parse(words: list[str]) -> Any:
        value = float(words[0])
        if not (math.isfinite(value) and allowed(value) and kind(value) == value):
            raise ValueError(f"expected {wanted}, got {words[0]}")
        return kind(value)

    return tyro.constructors.PrimitiveConstructorSpec(1, kind.__name__.upper(), parse, allowed, lambda x: [str(x)])


Samples = Annotated[int, number(int, "a whole number from 1 to 20000", lambda x: 1 <= x <= 20_000)]
Whole = Annotated[int, number(int, "a whole number from 0 to 2e9", lambda x: 0 <= x <= 2e9)]


@dataclass(frozen=True)
class Args:
    """Draw the hill and corridor studies, and write their numbers to summary.json."""

    study: Literal["all", "hill", "corridor"] = "all"  # the corridor includes ReMax
    num_rollouts: Samples = 4096  # episodes at each point of the hill's grid
    num_estimates: Samples = 4000  # gradient estimates at each θ in the corridor
    seed: Whole = 1  # seeds all noise
    output_dir: str = "figures/landscapes"  # for the figures and summary.json


T, GAMMA = 100, 0.99
DISCOUNT = GAMMA ** np.arange(T)


def maxima(values: np.ndarray, least: float) -> list[tuple[tuple[int, ...], float]]:
    """Peaks of a grid, best first, with their height above the saddle to a higher peak, if that exceeds `least`."""
    peak_of: dict[tuple, tuple] = {}
    prominence: dict[tuple, float] = {}
    for point in sorted(np.ndindex(values.shape), key=lambda x: -values[x]):  # lower a waterline; islands merge
        around = product(*((i - 1, i, i + 1) for i in point))
        best, *lower = sorted({peak_of[x] for x in around if x in peak_of} or {point}, key=lambda x: -values[x])
        prominence |= {best: math.inf} | {peak: values[peak] - values[point] for peak in lower}
        if lower:
            peak_of = {x: best if peak in lower else peak for x, peak in peak_of.items()}
        peak_of[point] = best
    return [(peak, float(x)) for peak, x in prominence.items() if x > least]


def criteria(objective: np.ndarray, returns: np.ndarray, least: float, **axes: np.ndarray) -> dict[str, Any]:
    """Coherence and pseudoconcavity of an objective on a grid, and where its maxima are."""
    peaks = maxima(objective, least)
    found = [
        {name: axis[i] for (name, axis), i in zip(axes.items(), peak, strict=True)}
        | {"return": returns[peak], "prominence": None if math.isinf(prominence) else prominence}
        for peak, prominence in peaks
    ]
    return {"epsilon": returns.max() - returns[peaks[0][0]], "pseudoconcave": len(peaks) == 1, "maxima": found}


# The hill. A car starts in the shallow valley at x = −3, and pushes with a ~ N(K (x − 3), σ²) toward the deep one.
HEIGHT = np.polynomial.Polynomial([0, 0, 0, -5 / 108, -1 / 18, 1 / 324, 1 / 243])
GAINS, SIGMAS = np.arange(-40, 31) / 10, np.array([0.01, *np.arange(1, 17) / 4, 5, 6])
BONUSES = {"state": (0.05, 0.1, 0.5, 1), "action": (0.01, 0.1, 0.5)}


def height(x: Array, derivative: int = 0) -> Array:
    result = jnp.zeros_like(x)
    for coefficient in HEIGHT.deriv(derivative).coef[::-1]:
        result = result * x + float(coefficient)
    return result


def drive(gain: Array, sigma: Array, noise: Array) -> Array:
    """Positions (T + 1, N), from the policy's and the wind's standard normal noise (T, 2, N)."""

    def euler(car: tuple[Array, Array], force: Array) -> tuple[Array, Array]:
        x, v = car
        slope, free = height(x, 1), (-4 < x) & (x < 5)
        acceleration = (force / 0.5 - 9.81 * slope - v**2 * slope * height(x, 2)) / (1 + slope**2) - 0.65 * v
        return jnp.clip(x + 0.01 * v * free, -4, 5), (v + 0.01 * acceleration) * free

    def step(car: tuple[Array, Array], noise: Array) -> tuple[Any, Array]:
        force = jnp.clip(gain * (car[0] - 3) + sigma * noise[0] + noise[1], -10, 10)
        car = jax.lax.fori_loop(0, 10, lambda _, car: euler(car, force), car)
        return car, car[0]

    start = jnp.full(noise.shape[-1], -3.0)
    return jnp.vstack([start, jax.lax.scan(step, (start, 0 * start), noise)[1]])


@jax.jit
def hill_point(gain: Array, sigma: Array, noise: Array) -> tuple[Array, Array]:
    """The return, and the discounted state entropy over 20 bins."""
    x = drive(gain, sigma, noise)
    bins = jnp.clip((x[:-1] + 4) / 0.45, 0, 19).astype(int)
    visits = DISCOUNT @ jax.vmap(lambda x: jnp.bincount(x, length=20))(bins) / x.shape[1]
    return -DISCOUNT @ height(x[1:]).mean(1), -jax.scipy.special.xlogy(visits, visits / DISCOUNT.sum() / 0.45).sum()


@jax.jit
def reinforce(key: Array, sigmas: Array) -> Array:
    """The gain after each update from K = 1, with one σ for each update."""

    def step(gain: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        key, sigma = now
        noise = jax.random.normal(key, (T, 2, 64))
        x = drive(gain, sigma, noise)
        to_go = jax.lax.cumsum(-DISCOUNT[:, None] * height(x[1:]), reverse=True)
        gradient = (noise[:, 0] * (x[:-1] - 3) / sigma * (to_go - to_go.mean(1, keepdims=True))).sum(0).mean()
        gain += 0.01 * jnp.clip(gradient / 10, -2, 2)
        return gain, gain

    return jax.lax.scan(step, jnp.float32(1), (jax.random.split(key, len(sigmas)), sigmas))[1]


def plot_smoothing(returns: np.ndarray, paths: dict[str, np.ndarray]) -> Figure:
    figure = Figure((13, 4), layout="constrained")
    valley, curves, learning = figure.subplots(1, 3)
    valley.plot(*HEIGHT.linspace(200, (-4, 4.3)))
    valley.plot([-3, 3], HEIGHT(np.array([-3, 3])), "o")
    valley.set(xlabel="position x", ylabel="height", title="The car starts at −3; the reward is its depth")
    for sigma in 0.01, 2, 3, 5:
        curves.plot(GAINS, returns[SIGMAS == sigma][0], label=f"σ = {sigma}")
    curves.set(xlabel="gain K", ylabel="return", title="Action noise smooths the second maximum away")
    for i, (name, gains) in enumerate(paths.items()):
        learning.plot(gains.T, f"C{i}", alpha=0.5, linewidth=1)[0].set_label(name)
    learning.set(xlabel="REINFORCE update", ylabel="gain K", title="Shrinking σ finds the best gain (16 seeds)")
    curves.legend()
    learning.legend()
    return figure


def hill_study(args: Args) -> tuple[dict[str, Any], dict[str, Figure]]:
    noise_key, learning_key = jax.random.split(jax.random.PRNGKey(args.seed))
    noise = jax.random.normal(noise_key, (T, 2, args.num_rollouts))  # the same at each point, for a smooth surface
    grid = [[hill_point(gain, sigma, noise) for gain in GAINS] for sigma in tqdm(SIGMAS, "hill")]
    returns, state_entropy = np.array(grid, float).transpose(2, 0, 1)
    smoothing = {f"{sigma:g}": criteria(row, row, 0.5, gain=GAINS) for sigma, row in zip(SIGMAS, returns, strict=True)}

    schedules = {"σ = 0.5": np.full(600, 0.5), "σ from 6 to 0.5": np.interp(range(600), [300, 599], [6, 0.5])}
    keys = jax.random.split(learning_key, 16)
    paths = {name: np.array(jax.vmap(reinforce, (0, None))(keys, sigmas)) for name, sigmas in schedules.items()}
    final_gains = {name: x[:, -1].tolist() for name, x in zip(("fixed", "annealed"), paths.values(), strict=True)}
    figures = {"hill_smoothing": plot_smoothing(returns, paths), "hill_bonuses": Figure((13, 6), layout="constrained")}

    kept, bonuses = SIGMAS <= 4, {}
    action_entropy = DISCOUNT.sum() * np.log(2 * np.pi * np.e * SIGMAS[:, None] ** 2) / 2
    objectives = {"none": returns}
    for kind, entropy in ("state", state_entropy), ("action", action_entropy):
        objectives |= {f"{kind}_{weight}": returns + weight * entropy for weight in BONUSES[kind]}
    for axes, (name, objective) in zip(figures["hill_bonuses"].subplots(2, 4).flat, objectives.items(), strict=True):
        found = bonuses[name] = criteria(objective[kept], returns[kept], 0.5, sigma=SIGMAS, gain=GAINS)
        axes.contourf(GAINS, SIGMAS[kept], objective[kept], 30)
        axes.plot(*([x[axis] for x in found["maxima"]] for axis in ("gain", "sigma")), "r*", ms=12, clip_on=False)
        label = "no bonus" if name == "none" else name.replace("_", " entropy × ")
        axes.set(xlabel="gain K", ylabel="σ", title=f"{label}: ε = {found['epsilon']:.1f}")
    figures["hill_bonuses"].suptitle(
        "A large bonus leaves one maximum (★), which can cost ε of return. Yellow is high."
    )
    return {"smoothing": smoothing, "continuation": final_gains, "bonuses": bonuses}, figures


# The corridor. The agent tries RIGHT with probability θ, and moves with probability 0.3. The last tile holds and pays.
TILES, MOVES, BONUS_WEIGHT, BATCH, Q_NOISE = 15, 0.3, 0.02, 8, 0.1
THETAS, RETRIES = np.arange(1, 100) / 100, np.array([0.8, 1, 1.2, 2, 3])
CRITICS = ("exact", "uncertain", "sampled")


class Corridor(NamedTuple):
    visits: np.ndarray  # (T, S): γ^t times the chance of being on each tile
    q: np.ndarray  # (T, S, 2): of LEFT and RIGHT


def solve(theta: float) -> Corridor:
    """Dynamic programming, forward for the visits and backward for Q."""
    stay = np.eye(TILES)
    moved = np.stack([stay[np.clip(np.arange(TILES) + way, 0, TILES - 1)] for way in (-1, 1)], 1)
    moved[-1] = stay[-1]
    kernel, policy = MOVES * moved + (1 - MOVES) * stay[:, None], np.array([1 - theta, theta])  # (S, 2, S), (2,)
    visits, q = [stay[0]], [np.zeros((TILES, 2))]
    for _ in range(T):
        visits.append(GAMMA * visits[-1] @ (policy @ kernel))
        q.append(stay[-1][:, None] + GAMMA * kernel @ (q[-1] @ policy))
    return Corridor(np.array(visits[:-1]), np.array(q[:0:-1]))


def corridor_objectives(theta: float) -> np.ndarray:
    """The return, then the objective with the state bonus and with the action bonus."""
    visits = solve(theta).visits.sum(0)
    state_entropy = -visits @ np.log(visits / visits.sum())
    action_entropy = -visits.sum() * (theta * np.log(theta) + (1 - theta) * np.log(1 - theta))
    return visits[-1] + BONUS_WEIGHT * np.array([0, state_entropy, action_entropy])


def expected_remax_gradient(theta: float, m: float, noise: float) -> float:
    """The mean of ReMax's estimate when the gap between the two Q-values is seen with normal noise of this size."""
    visits, q = solve(theta)
    gap = upside = q[..., 1] - q[..., 0]
    if noise:
        cdf = np.vectorize(math.erfc)(-gap / noise / math.sqrt(2)) / 2
        upside = gap * cdf + noise * np.exp(-((gap / noise) ** 2) / 2) / math.sqrt(2 * math.pi)  # E[(seen gap)₊]
    return m * (visits * ((1 - theta) ** (m - 1) * upside - theta ** (m - 1) * (upside - gap))).sum()


def two_action_advantage(returns: Array, q: Array, rivals: Array, theta: Array, m: Any) -> Array:
    """EI(R) − Σ π EI(q_a) against `rivals`, as in RePPO. `q` and `rivals` hold LEFT and RIGHT on their first axis."""
    all_low = jnp.where(rivals[0] <= rivals[1], (1 - theta) ** (m - 1), theta ** (m - 1))
    low, high = jnp.minimum(*rivals), jnp.maximum(*rivals)

    def improvement(x: Array) -> Array:
        return (1 - all_low) * jnp.maximum(x - high, 0) + all_low * jnp.maximum(x - low, 0)

    return improvement(returns) - (1 - theta) * improvement(q[0]) - theta * improvement(q[1])


def walk(theta: Array, uniform: Array) -> tuple[Array, Array]:
    """Tiles (T, N), and whether each action was RIGHT, from uniform noise (2, T, N)."""
    right = uniform[0] < theta

    def step(tile: Array, move: Array) -> tuple[Array, Array]:
        return jnp.where(tile == TILES - 1, tile, jnp.maximum(tile + move, 0)), tile

    moves = (2 * right - 1) * (uniform[1] < MOVES)
    return jax.lax.scan(step, jnp.zeros_like(moves[0]), moves)[1], right


@jax.jit
def estimates(theta: Array, solved: Corridor, uniform: Array, normal: Array) -> tuple[Array, Array]:
    """Gradient estimates from BATCH episodes each: REINFORCE's (3 objectives, n), and ReMax's (critics, retries, n)."""
    (tile, right), discounts = walk(theta, uniform), GAMMA ** jnp.arange(T)  # JAX may hold DISCOUNT in float32
    score, reward = jnp.where(right, 1 / theta, -1 / (1 - theta)), 1.0 * (tile == TILES - 1)
    state_bonus = -jnp.log(solved.visits.sum(0) / solved.visits.sum())[tile]
    action_bonus = jnp.where(right, -jnp.log(theta), -jnp.log(1 - theta))
    shaped = [(discounts[:, None] * (reward + BONUS_WEIGHT * x)).sum(0) for x in (0, state_bonus, action_bonus)]
    centred = jnp.stack(shaped).reshape(3, -1, BATCH)
    centred -= centred.mean(-1, keepdims=True)
    centred *= abs(centred) > 1e-12  # equal returns give no gradient, not rounding residue
    plain = (score.sum(0).reshape(-1, BATCH) * centred).sum(-1) / (BATCH - 1)

    def step(later: tuple[Array, Array], now: tuple[Any, ...]) -> tuple[Any, None]:
        discount, q_table, tile, right, score, reward, normal = now
        sampled, q = reward + GAMMA * later[0], q_table.T[:, tile]
        noisy = q + normal * Q_NOISE / math.sqrt(2)
        replaced = jnp.where(jnp.stack([~right, right]), sampled, q)
        critics = [(jnp.where(right, x[1], x[0]), x, x) for x in (q, noisy)] + [(sampled, q, replaced)]
        advantage = jnp.stack([two_action_advantage(R, x, rivals, theta, RETRIES[:, None]) for R, x, rivals in critics])
        return (sampled, later[1] + discount * score * advantage), None

    start = 0 * reward[0], jnp.zeros((len(CRITICS), len(RETRIES), tile.shape[1]))
    remax = jax.lax.scan(step, start, (discounts, solved.q, tile, right, score, reward, normal), reverse=True)[0][1]
    return plain, RETRIES[:, None] * remax.reshape(*remax.shape[:2], -1, BATCH).mean(-1)


def sample_estimates(thetas: Any, args: Args) -> tuple[np.ndarray, np.ndarray]:
    """`estimates` at each θ from the same noise, in float64: near θ = 0 the true gradient is below 1e-20."""
    rng, episodes = np.random.default_rng(args.seed), args.num_estimates * BATCH
    with jax.enable_x64(True):
        uniform, normal = jnp.array(rng.random((2, T, episodes))), jnp.array(rng.standard_normal((T, 2, episodes)))
        results = [jax.device_get(estimates(theta, solve(theta), uniform, normal)) for theta in thetas]
    return np.array([x[0] for x in results]), np.array([x[1] for x in results])


def judge(
    objective: np.ndarray, slope: np.ndarray, gradients: np.ndarray, returns: np.ndarray, least: float = 0
) -> dict[str, Any]:
    """The criteria for estimates (θ, n) of an objective's slope. The return rises with θ, so up climbs it."""
    climbs = (gradients * np.sign(slope)[:, None] > 0).mean(1)
    found = {"efficiency": climbs[THETAS >= 0.05].min(), "improves_return": (gradients > 0).mean(1).tolist()}
    return criteria(objective, returns, least, theta=THETAS) | found | {"mean_gradient": slope.tolist()}


def bonus_study(objectives: np.ndarray, gradients: np.ndarray) -> tuple[dict[str, Any], Figure]:
    slopes = np.array([corridor_objectives(x + 1e-6) - corridor_objectives(x - 1e-6) for x in THETAS]).T / 2e-6
    figure, summary = Figure((10, 4), layout="constrained"), {}
    left, right = figure.subplots(1, 2)
    for i, name in enumerate(("none", "state", "action")):
        found = summary[name] = judge(objectives[i], slopes[i], gradients[:, i], objectives[0])
        if name != "none":
            distance = abs(np.arange(len(THETAS)) - objectives[i].argmax())
            ball = distance <= distance[(objectives[i] - objectives[0]).argmax()]
            found["attraction"] = np.array(found["improves_return"])[ball].min()
        left.plot(THETAS, objectives[i], label="no bonus" if name == "none" else f"{name} entropy × {BONUS_WEIGHT}")
        right.plot(THETAS, found["improves_return"])
    left.set(xlabel="θ, the chance of RIGHT", ylabel="objective", title="The bonuses leave the best policy in place")
    right.set(
        xlabel="θ",
        ylabel="chance that an estimate points up the return",
        title="but give a signal where there was none",
    )
    left.legend()
    return summary, figure


def remax_study(returns: np.ndarray, gradients: np.ndarray) -> tuple[dict[str, Any], Figure]:
    figure = Figure((13, 7), layout="constrained")
    summary: dict[str, Any] = {name: {} for name in CRITICS}
    panels = figure.subplots(2, 3, sharex=True, sharey="row")
    for (i, name), (j, m) in product(enumerate(CRITICS), enumerate(RETRIES)):
        slope = gradients[:, i, j].mean(1)
        if name != "sampled":
            slope = np.array([expected_remax_gradient(x, m, Q_NOISE * (name == "uncertain")) for x in THETAS])
        objective = np.append(0, np.cumsum(slope[1:] + slope[:-1]) / 200)  # whose slope the mean estimate is
        least = 0.01 if name == "sampled" else 0  # lower peaks of a sampled mean are noise
        found = summary[name][f"{m:g}"] = judge(objective, slope, gradients[:, i, j], returns, least)
        panels[0, i].plot(THETAS, found["improves_return"])
        panels[1, i].plot(THETAS, slope, label=f"m = {m:g}: ε = {found['epsilon']:.1f}")
    titles = "Exact Q: m only rescales", "Uncertain Q: m > 1 pulls toward θ = ½", "Sampled returns: noise biases m > 1"
    for (top, bottom), title in zip(panels.T, titles, strict=True):
        top.set_title(title)
        bottom.legend(loc=(0.43 if top is panels[0, 1] else 0.02, 0.03))
        bottom.set_yscale("symlog", linthresh=1e-2)
        bottom.axhline(0, color="black", linewidth=0.5)
        bottom.set_xlabel("θ, the chance of RIGHT")
    panels[0, 0].set_ylabel("chance that an estimate points up the return")
    panels[1, 0].set_ylabel("mean estimate")
    return summary, figure


def corridor_study(args: Args) -> tuple[dict[str, Any], dict[str, Figure]]:
    objectives = np.array([corridor_objectives(theta) for theta in THETAS]).T
    plain, remax = sample_estimates(tqdm(THETAS, "corridor"), args)
    (bonuses, bonus_figure), (retries, remax_figure) = bonus_study(objectives, plain), remax_study(objectives[0], remax)
    summary = {"theta": THETAS.tolist(), "return": objectives[0].tolist(), "bonuses": bonuses, "remax": retries}
    return summary, {"corridor_bonuses": bonus_figure, "corridor_remax": remax_figure}


def writable_folder(path: str) -> Path:
    folder = Path(path).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        sys.exit(f"--output-dir cannot be written to: {error}")
    return folder


def main(args: Args) -> None:
    folder, studies = writable_folder(args.output_dir), {"hill": hill_study, "corridor": corridor_study}
    path = folder / "summary.json"
    summary = json.loads(path.read_bytes()) if path.exists() else {}  # other studies' figures stay, so their numbers do
    for name in studies if args.study == "all" else [args.study]:
        numbers, figures = studies[name](args)
        for title, figure in figures.items():
            figure.savefig(folder / f"{title}.png", dpi=100)
        summary[name] = {"flags": vars(args), **numbers}
        path.write_text(json.dumps(summary, indent=1, allow_nan=False))
    print(f"Wrote the figures and summary.json to {folder}")


if __name__ == "__main__":
    main(tyro.cli(Args))
