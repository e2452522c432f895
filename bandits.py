"""ReMax in bandits: the smallest settings in which retrying turns into exploration.

Ordinary RL scores a policy by the value of one draw from it. ReMax scores it by the best of m draws. When the arms'
values are uncertain, a second draw of the same arm is wasted, so the best policy spreads its bets, with no bonus.
These are Figures 1–4 of Nishimori et al. (arXiv 2606.00151); equation numbers are the paper's.

    python bandits.py
    python bandits.py --study posterior --m 1.5 2 --num-arms 20

Shapes: K arms, R independent runs, S gradient steps in a round, B posterior samples in a step.
"""

# /// script
# requires-python = ">=3.11"
# dependencies = ["jax>=0.10", "joblib", "matplotlib", "numpy", "optax", "tqdm", "tyro>=1", "wandb"]
# ///

import json
import math
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import optax
import tyro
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


Count = Annotated[int, number(int, "a whole number from 1 to 1e12", lambda x: 1 <= x <= 1e12)]
Whole = Annotated[int, number(int, "a whole number from 0 to 2e9", lambda x: 0 <= x <= 2e9)]
Positive = Annotated[float, number(float, "a number above 0", lambda x: x > 0)]
NonNegative = Annotated[float, number(float, "a number of at least 0", lambda x: x >= 0)]


@dataclass(frozen=True)
class Args:
    """Draw the paper's bandit studies, and write their numbers to summary.json."""

    study: Literal["all", "binary", "scaled", "fixed", "posterior"] = "all"  # Figures 1, 2, 3 and 4
    m: tuple[Positive, ...] = (2.0, 3.0)  # ReMax's retries in the posterior study, one curve for each value
    num_arms: Count = 10  # arms of each posterior bandit
    num_rounds: Count = 1000  # pulls in a run
    num_runs: Count = 256  # independent bandits to average over
    num_samples: Count = 16  # posterior samples in each of ReMax's gradient steps
    num_steps: Count = 50  # ReMax's gradient steps in each round
    learning_rate: Positive = 0.05  # Adam's step size on ReMax's logits
    temperature: Positive = 0.1  # of the softmax baseline
    ucb_coef: NonNegative = 1.0  # scale of UCB's bonus
    seed: Whole = 1  # seeds the bandits and every method

    output_dir: str = "figures/bandits"  # for the figures and summary.json
    track: bool = False  # mirror them to wandb
    wandb_project_name: str = "reppo"  # project for --track
    wandb_entity: str | None = None  # team or user for --track


def chance_of_best(q: jax.Array, probs: jax.Array, draws: float) -> jax.Array:
    """Each arm's chance of being the best one drawn: no draw lies above it, less all lie below it. Arms come first."""
    arm = jnp.arange(len(q)).reshape(-1, *[1] * (q.ndim - 1))

    def add_arm(j: int, below: jax.Array) -> jax.Array:
        return below + jnp.where(jnp.where(j < arm, q[j] <= q, q[j] < q), probs[j], 0)  # the index breaks ties

    def all_draws_in(mass: jax.Array) -> jax.Array:
        power = int(draws) if draws == int(draws) else draws  # whole powers are much faster
        return jnp.where(mass > 0, jnp.maximum(mass, 1e-30) ** power, 0)

    below = jax.lax.fori_loop(0, len(q), add_arm, jnp.zeros(q.shape))
    return all_draws_in(below + probs) - all_draws_in(below)


def remax_objective(q: Any, probs: Any, m: float) -> jax.Array:
    """E[best q of m draws from probs], for any real m > 0: Proposition 1. (..., K), (..., K) -> (...)"""
    q, probs = (jnp.moveaxis(x, -1, 0) for x in jnp.broadcast_arrays(jnp.asarray(q), jnp.asarray(probs)))
    return (q * chance_of_best(q, probs, m)).sum(0)


def remax_gradient(q: jax.Array, probs: jax.Array, m: float) -> jax.Array:
    """The objective's gradient in the logits, by Proposition 2: favour arms that beat the best of the other draws.

    Arms come first. This is several times faster than differentiating `remax_objective`.
    """
    rival = chance_of_best(q, probs, m - 1)
    improvement = jax.lax.fori_loop(0, len(q), lambda i, x: x + rival[i] * jnp.maximum(q - q[i], 0), 0 * rival)
    return m * probs * (improvement - (probs * improvement).sum(0))


P = np.linspace(0, 1, 1001)  # two-armed policies, as the probability of arm 1


def two_armed_objective(worlds: list[tuple[float, tuple[float, float]]], m: float) -> np.ndarray:
    """Eq. 1 at each policy in P. Each world is (its probability, the values of arms 0 and 1 in it)."""
    chance, q = (np.array(x) for x in zip(*worlds, strict=True))
    return chance @ np.asarray(remax_objective(q[:, None], np.stack([1 - P, P], -1), m))


def plot_objectives(figure: Figure, worlds: list, ms: list[float], title: str) -> dict[str, Any]:
    axes, optima = figure.subplots(), {}
    for m in ms:
        objective = two_armed_objective(worlds, m)
        best = len(P) - 1 - objective[::-1].argmax()
        axes.plot(P, objective, "-o", markevery=[best], label=f"m = {m:g}", clip_on=False)
        optima[f"{m:g}"] = {"p": P[best], "value": objective[best]}
    axes.set(xlabel="probability of pulling arm 1", ylabel="expected best of m pulls", title=title)
    axes.legend(title="dots mark the best policy")
    return optima


def binary_study(figure: Figure, args: Args) -> dict[str, Any]:
    title = "Retries make the best policy stochastic\nOne arm pays 1: arm 1 with probability 0.75, otherwise arm 0"
    return plot_objectives(figure, [(0.75, (0, 1)), (0.25, (1, 0))], [1, 2, 3, 4, 5], title)


def fixed_study(figure: Figure, args: Args) -> dict[str, Any]:
    title = "With nothing uncertain, m changes only the slope\nArm 1 always pays 1, and arm 0 never pays"
    return plot_objectives(figure, [(1.0, (0, 1))], [0.5, 0.75, 1, 1.5, 2], title)


def scaled_study(figure: Figure, args: Args) -> dict[str, Any]:
    scales = np.linspace(1, 10, 91)
    remax = [P[two_armed_objective([(1 / a, (2, a)), (1 - 1 / a, (2, 0))], 2).argmax()] for a in scales]
    softmax = math.exp(1) / (math.exp(1) + math.exp(2))
    axes = figure.subplots()
    axes.plot(scales, remax, label="ReMax, m = 2")
    axes.plot(scales, np.full_like(scales, softmax), label="softmax of the means (entropy bonus)")
    axes.set(xlabel="α", ylabel="best probability of pulling arm 1")
    axes.set_title(
        "ReMax explores where the upside is; softmax cannot tell\nArm 0 pays 2; arm 1 pays α with probability 1/α"
    )
    axes.legend()
    return {"alpha": scales.tolist(), "remax": remax, "softmax": softmax}


class Beta:
    """Bernoulli rewards and a uniform prior. `pulls` and `total` are each arm's count and sum of rewards."""

    title = "Beta–Bernoulli"

    def mean(self, pulls: np.ndarray, total: np.ndarray) -> np.ndarray:
        return (1 + total) / (2 + pulls)

    def sample(self, rng: np.random.Generator, pulls: np.ndarray, total: np.ndarray, *size: int) -> np.ndarray:
        return rng.beta(1 + total, 1 + pulls - total, (*size, *pulls.shape))

    def reward(self, rng: np.random.Generator, value: np.ndarray) -> np.ndarray:
        return rng.random(value.shape) < value


class Gaussian:
    """Rewards with unit noise, and a standard normal prior."""

    title = "Gaussian–Gaussian"

    def mean(self, pulls: np.ndarray, total: np.ndarray) -> np.ndarray:
        return total / (1 + pulls)

    def sample(self, rng: np.random.Generator, pulls: np.ndarray, total: np.ndarray, *size: int) -> np.ndarray:
        return self.mean(pulls, total) + rng.standard_normal((*size, *pulls.shape)) / np.sqrt(1 + pulls)

    def reward(self, rng: np.random.Generator, value: np.ndarray) -> np.ndarray:
        return value + rng.standard_normal(value.shape)


Family = Beta | Gaussian
FAMILIES: dict[str, Family] = {"beta": Beta(), "gaussian": Gaussian()}


# A method takes the family, a generator, and each run's pulls and totals (R, K). It returns an arm for each run.
def softmax(family: Family, rng: np.random.Generator, pulls: np.ndarray, total: np.ndarray, args: Args) -> np.ndarray:
    return (family.mean(pulls, total) / args.temperature + rng.gumbel(size=pulls.shape)).argmax(-1)


def ucb(family: Family, rng: np.random.Generator, pulls: np.ndarray, total: np.ndarray, args: Args) -> np.ndarray:
    if not pulls.all():
        return pulls.argmin(-1)
    return (total / pulls + args.ucb_coef * np.sqrt(np.log(pulls.sum(-1, keepdims=True)) / (2 * pulls))).argmax(-1)


def thompson(family: Family, rng: np.random.Generator, pulls: np.ndarray, total: np.ndarray, args: Args) -> np.ndarray:
    return family.sample(rng, pulls, total).argmax(-1)


@partial(jax.jit, static_argnames=("m", "learning_rate"))
def improve_policy(logits: jax.Array, samples: jax.Array, m: float, learning_rate: float) -> jax.Array:
    """Algorithm 3: S steps of a fresh Adam. Logits are (K, R) and samples (S, K, B, R), as runs last is fastest."""
    adam = optax.adam(learning_rate)

    def step(learner: tuple[Any, Any], q: jax.Array) -> tuple[Any, None]:
        logits, state = learner
        updates, state = adam.update(-remax_gradient(q, jax.nn.softmax(logits, 0)[:, None], m).mean(1), state)
        return (logits + updates, state), None

    return jax.lax.scan(step, (logits, adam.init(logits)), samples)[0][0]


@partial(jax.jit, donate_argnums=0)
def replace_samples(samples: jax.Array, arm: Any, drawn: np.ndarray) -> jax.Array:
    return jnp.where(jnp.arange(samples.shape[1])[:, None, None] == arm, drawn[:, None], samples)


class ReMax:
    """Algorithm 2, as a method that remembers its policy and its posterior samples."""

    def __init__(self, m: float) -> None:
        self.m, self.round = m, 0

    def __call__(
        self, family: Family, rng: np.random.Generator, pulls: np.ndarray, total: np.ndarray, args: Args
    ) -> np.ndarray:
        runs, size = np.arange(args.num_runs), (args.num_steps, args.num_samples)
        if self.round == 0:
            self.logits = jnp.zeros(pulls.T.shape)
            self.samples = jnp.zeros((args.num_steps, args.num_arms, args.num_samples, args.num_runs))
            self.stale: list[Any] = list(range(args.num_arms))
        for arm in self.stale:
            drawn = family.sample(rng, pulls[runs, arm], total[runs, arm], *size)
            self.samples = replace_samples(self.samples, arm, drawn)
        self.logits = improve_policy(self.logits, self.samples, self.m, args.learning_rate)
        chosen = (np.asarray(self.logits).T + rng.gumbel(size=pulls.shape)).argmax(-1)
        # Only the chosen arm's posterior changes. One more is redrawn in turn, so that no lucky draw lasts.
        self.stale, self.round = [chosen, self.round % args.num_arms], self.round + 1
        return chosen


def cumulative_regret(family: Family, method: Callable, args: Args, bar: tqdm) -> np.ndarray:
    """(rounds, R). The seed alone decides the bandits and the reward noise, so all methods face the same ones."""
    world, rng = np.random.default_rng(args.seed).spawn(2)
    pulls, total = np.zeros((2, args.num_runs, args.num_arms))
    values, runs = family.sample(world, pulls, total), np.arange(args.num_runs)
    regret = np.zeros((args.num_rounds, args.num_runs))
    for t in range(args.num_rounds):
        arm = method(family, rng, pulls, total, args)
        pulls[runs, arm] += 1
        total[runs, arm] += family.reward(world, values[runs, arm])
        regret[t] = values.max(-1) - values[runs, arm]
        bar.update(isinstance(method, ReMax))  # the others take no time
    return regret.cumsum(0)


def posterior_study(figure: Figure, args: Args) -> dict[str, Any]:
    jobs: dict[tuple[str, str], Callable] = {}
    for family in FAMILIES:
        jobs |= {(family, method.__name__): method for method in (softmax, ucb, thompson)}
        jobs |= {(family, f"remax_{m:.12g}"): ReMax(m) for m in args.m}
    with tqdm(total=2 * len(set(args.m)) * args.num_rounds, unit="round", mininterval=1) as bar:
        tasks = (joblib.delayed(cumulative_regret)(FAMILIES[key[0]], method, args, bar) for key, method in jobs.items())
        regrets = joblib.Parallel(-1, "threading")(tasks)

    summary: dict[str, Any] = {family: {} for family in FAMILIES}
    panels, rounds = dict(zip(FAMILIES, figure.subplots(1, 2), strict=True)), np.arange(1, args.num_rounds + 1)
    for (family, name), regret in zip(jobs, regrets, strict=True):
        mean, error = regret.mean(1), regret.std(1, ddof=1) / math.sqrt(args.num_runs)
        summary[family][name] = {"mean": mean[-1], "stderr": error[-1]}
        print(f"{family:9}{name:10}{mean[-1]:7.1f} ± {error[-1]:.1f}")
        label = name.replace("remax_", "ReMax, m = ").replace("ucb", "UCB").replace("thompson", "Thompson sampling")
        panels[family].plot(rounds, mean, label=label)
        panels[family].fill_between(rounds, mean - error, mean + error, alpha=0.2)
        panels[family].set(xlabel="round", ylabel="cumulative regret", title=FAMILIES[family].title)
    panels["gaussian"].legend()
    figure.suptitle(
        f"A curve flattens once the best of {args.num_arms} arms is found (mean ± s.e. of {args.num_runs} runs)"
    )
    figure.set_figwidth(10)
    return summary


def check(args: Args) -> None:
    if not args.m:
        sys.exit("--m needs at least one value")
    if min(args.num_arms, args.num_runs) < 2:
        sys.exit("--num-arms and --num-runs must be at least 2")
    floats = args.num_runs * (
        4 * args.num_steps * args.num_samples * args.num_arms * len(args.m) + 32 * args.num_rounds
    )
    if 4 * floats > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        sys.exit(f"This needs about {4e-9 * floats:.0f} GB of memory. Lower --num-runs, --num-arms or --num-rounds.")


def writable_folder(path: str) -> Path:
    folder = Path(path).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        sys.exit(f"--output-dir cannot be written to: {error}")
    return folder


def start_wandb(args: Args, folder: Path) -> Any:
    import wandb

    try:
        return wandb.init(project=args.wandb_project_name, entity=args.wandb_entity, config=asdict(args), dir=folder)
    except wandb.Error as error:
        sys.exit(f"--track could not start wandb (`wandb login`, or WANDB_MODE=offline, may help): {error}")


STUDIES = {"binary": binary_study, "scaled": scaled_study, "fixed": fixed_study, "posterior": posterior_study}


def main(args: Args) -> None:
    check(args)
    folder = writable_folder(args.output_dir)
    tracker = start_wandb(args, folder) if args.track else None
    path = folder / "summary.json"
    summary = json.loads(path.read_bytes()) if path.exists() else {}  # other studies' figures stay, so their numbers do
    for name in STUDIES if args.study == "all" else [args.study]:
        figure = Figure(layout="constrained")
        numbers = STUDIES[name](figure, args)
        summary |= {"regret": numbers, "flags": asdict(args)} if name == "posterior" else {name: numbers}
        figure.savefig(folder / f"{name}.png", dpi=110)
        path.write_text(json.dumps(summary, indent=1))
        if tracker:
            from wandb import Image

            tracker.log({name: numbers, f"figures/{name}": Image(str(folder / f"{name}.png"))})
    if tracker:
        tracker.finish()
    print(f"Wrote the figures and summary.json to {folder}")


if __name__ == "__main__":
    main(tyro.cli(Args))
