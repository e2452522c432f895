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

import contextlib
import io
import json
import math
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import optax
import tyro
from jax import Array
from matplotlib.figure import Figure
from numpy.random import Generator
from numpy.typing import ArrayLike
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
Whole = Annotated[int, number(int, 0, 2e9)]
Positive = Annotated[float, number(float, 1e-30, 1e30)]
NonNegative = Annotated[float, number(float, 0, 1e30)]

# Outside these limits on m, ReMax's gradient fades to Adam's epsilon of 1e-8, and then the policy stays uniform.
MIN_M = 1e-4  # the gradient is proportional to a small m
MAX_M_PER_ARM = 10  # with many more draws than arms, even the uniform policy is all but sure to draw the best arm
MAX_SAMPLES = 1e9  # posterior samples kept for one family of bandits, at 4 bytes each
MAX_PULLS = 1e8  # regrets kept for one curve, at 8 bytes each


@dataclass(frozen=True)
class Args:
    """Draw the paper's bandit studies, and write their numbers to summary.json."""

    study: Literal["all", "binary", "scaled", "fixed", "posterior"] = "all"  # Figures 1, 2, 3 and 4
    m: tuple[Positive, ...] = (2.0, 3.0)  # ReMax's draws in the posterior study, a curve each; 1e-4 to 10 × the arms
    num_arms: Annotated[int, number(int, 2, 1000)] = 10  # arms of each posterior bandit
    num_rounds: Count = 1000  # pulls in a run
    num_runs: Annotated[int, number(int, 2, 100_000)] = 256  # independent bandits to average over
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

    def __post_init__(self) -> None:
        if not self.m:
            sys.exit("--m needs at least one value")
        max_m = MAX_M_PER_ARM * self.num_arms
        if not all(MIN_M <= m <= max_m for m in self.m):
            sys.exit(
                f"--m must be from {MIN_M:g} to {max_m} ({MAX_M_PER_ARM} × --num-arms). "
                "Beyond that ReMax's gradient vanishes, and the policy cannot learn."
            )
        samples = len(self.m) * self.num_steps * self.num_arms * self.num_samples * self.num_runs
        if samples > MAX_SAMPLES:
            sys.exit(
                "--num-runs × --num-arms × --num-steps × --num-samples × the number of --m values "
                f"must be at most {MAX_SAMPLES:g}, and is {samples:g}"
            )
        pulls = self.num_runs * self.num_rounds
        if pulls > MAX_PULLS:
            sys.exit(f"--num-runs × --num-rounds must be at most {MAX_PULLS:g}, and is {pulls:g}")


# The method.


def remax_objective(q: ArrayLike, probs: ArrayLike, m: float) -> Array:
    """Eq. 4: the expected best value among m draws from a policy. The formula extends to any real m > 0.

    `q` (..., K) holds the arms' values, and `probs` (..., K) the policy. The result is (...).
    """
    q, probs = jnp.broadcast_arrays(jnp.asarray(q), jnp.asarray(probs))
    order = jnp.argsort(q, -1)  # worst arm first
    sorted_q = jnp.take_along_axis(q, order, -1)
    mass = jnp.take_along_axis(probs, order, -1).cumsum(-1)  # P(one draw ≤ q_i)
    best_below = mass**m  # P(best of m draws ≤ q_i)
    weight = jnp.diff(best_below, prepend=0)  # P(best of m draws = q_i)
    return (weight * sorted_q).sum(-1)


def remax_gradient(q: Array, probs: Array, m: float) -> Array:
    """Eq. 9: the objective's gradient in the policy's logits, for probs > 0. All three arrays are (..., K).

    It is the ordinary policy gradient, with an arm's value replaced by its expected improvement over the best of the
    other m − 1 draws: E[(q_a − best)₊], which is q_a − E[min(best, q_a)].
    """
    capped = jnp.minimum(q[..., None, :], q[..., :, None])  # (..., K, K): row a holds all values, capped at q_a
    improvement = q - remax_objective(capped, probs[..., None, :], m - 1)
    baseline = (probs * improvement).sum(-1, keepdims=True)
    return m * probs * (improvement - baseline)


# Figures 1–3: two arms, so that the objective can be drawn for every policy.

POLICIES = np.linspace(0, 1, 1001)  # each is a probability of pulling arm 1
DPI = 110  # of the saved figures


class World(NamedTuple):
    """One thing that the bandit might be. The agent knows the chance of each world, but not which one it is in."""

    chance: float
    q: tuple[float, float]  # the values of arms 0 and 1


class Result(NamedTuple):
    numbers: Mapping[str, object]  # for summary.json
    figure: Figure


def two_armed_objective(worlds: list[World], m: float) -> np.ndarray:
    """Eq. 1: the objective of each policy in POLICIES, averaged over the worlds."""
    chances = np.array([world.chance for world in worlds])
    q = np.array([world.q for world in worlds])  # (worlds, 2)
    probs = np.stack([1 - POLICIES, POLICIES], -1)  # (policies, 2)
    return chances @ np.asarray(remax_objective(q[:, None], probs, m))


def objective_study(worlds: list[World], m_values: list[float], title: str) -> Result:
    """Draw the objective at each m, and find its best policy."""
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    optima = {}
    for m in m_values:
        objective = two_armed_objective(worlds, m)
        best = np.flatnonzero(objective == objective.max())[-1]  # rounding ties the policies near p = 1
        optima[f"{m:g}"] = {"p": POLICIES[best], "value": objective[best]}
        axes.plot(POLICIES, objective, "-o", markevery=[best], label=f"m = {m:g}", clip_on=False)
    axes.set(xlabel="probability of pulling arm 1", ylabel="expected best of m pulls", title=title)
    axes.legend(title="dots mark the best policy")
    return Result(numbers=optima, figure=figure)


def binary_study(args: Args) -> Result:
    """Figure 1: one of the two arms pays, and the agent does not know which."""
    return objective_study(
        worlds=[World(chance=0.75, q=(0, 1)), World(chance=0.25, q=(1, 0))],
        m_values=[1, 2, 3, 4, 5],
        title="Retries make the best policy stochastic\nOne arm pays 1: arm 1 with probability 0.75, otherwise arm 0",
    )


def scaled_study(args: Args) -> Result:
    """Figure 2: arm 1's best case α grows, while its mean stays the same."""
    safe_mean = 2  # arm 0 always pays this
    risky_mean = 1
    alphas = np.linspace(1, 10, 91)
    remax_policies = []
    for alpha in alphas:
        lucky = World(chance=risky_mean / alpha, q=(safe_mean, alpha))
        unlucky = World(chance=1 - lucky.chance, q=(safe_mean, 0))
        objective = two_armed_objective([lucky, unlucky], m=2)
        remax_policies.append(POLICIES[objective.argmax()])
    softmax_policy = math.exp(risky_mean) / (math.exp(risky_mean) + math.exp(safe_mean))

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.plot(alphas, remax_policies, label="ReMax, m = 2")
    axes.plot(alphas, np.full_like(alphas, softmax_policy), label="softmax of the means (entropy bonus)")
    axes.set(
        xlabel="α",
        ylabel="best probability of pulling arm 1",
        title="ReMax explores where the upside is; softmax cannot tell\n"
        "Arm 0 pays 2; arm 1 pays α with probability 1/α",
    )
    axes.legend()
    numbers = {"alpha": alphas.tolist(), "remax": remax_policies, "softmax": softmax_policy}
    return Result(numbers=numbers, figure=figure)


def fixed_study(args: Args) -> Result:
    """Figure 3: the agent knows both values."""
    return objective_study(
        worlds=[World(chance=1.0, q=(0, 1))],
        m_values=[0.5, 0.75, 1, 1.5, 2],
        title="With nothing uncertain, m changes only the slope\nArm 1 always pays 1, and arm 0 never pays",
    )


# Figure 4: many arms, whose values the agent learns by pulling them. Its posterior takes the place of the worlds.


class History(NamedTuple):
    """All that the agent has seen of each arm."""

    pulls: np.ndarray  # (R, K): how often it was pulled
    total: np.ndarray  # (R, K): the sum of its rewards


class Beta:
    """Bernoulli rewards, and a uniform prior on each arm's value."""

    title = "Beta–Bernoulli"

    def posterior_mean(self, history: History) -> np.ndarray:
        return (1 + history.total) / (2 + history.pulls)

    def sample_posterior(self, rng: Generator, history: History, shape: tuple[int, ...]) -> np.ndarray:
        return rng.beta(1 + history.total, 1 + history.pulls - history.total, shape)

    def sample_reward(self, rng: Generator, value: np.ndarray) -> np.ndarray:
        return rng.random(value.shape) < value


class Gaussian:
    """Rewards with standard normal noise, and a standard normal prior on each arm's value."""

    title = "Gaussian–Gaussian"

    def posterior_mean(self, history: History) -> np.ndarray:
        return history.total / (1 + history.pulls)

    def sample_posterior(self, rng: Generator, history: History, shape: tuple[int, ...]) -> np.ndarray:
        return self.posterior_mean(history) + rng.standard_normal(shape) / np.sqrt(1 + history.pulls)

    def sample_reward(self, rng: Generator, value: np.ndarray) -> np.ndarray:
        return value + rng.standard_normal(value.shape)


Family = Beta | Gaussian
FAMILIES: dict[str, Family] = {"beta": Beta(), "gaussian": Gaussian()}

Method = Callable[[Family, Generator, History, Args], np.ndarray]  # returns the arm to pull in each run, (R,)


def sample_arms(rng: Generator, logits: np.ndarray) -> np.ndarray:
    """One arm for each run from softmax(logits), by the Gumbel-max trick. (R, K) -> (R,)"""
    return (logits + rng.gumbel(size=logits.shape)).argmax(-1)


def softmax(family: Family, rng: Generator, history: History, args: Args) -> np.ndarray:
    return sample_arms(rng, family.posterior_mean(history) / args.temperature)


def ucb(family: Family, rng: Generator, history: History, args: Args) -> np.ndarray:
    if not history.pulls.all():
        return history.pulls.argmin(-1)  # first pull each arm once
    rounds = history.pulls.sum(-1, keepdims=True)
    bonus = np.sqrt(np.log(rounds) / (2 * history.pulls))
    return (history.total / history.pulls + args.ucb_coef * bonus).argmax(-1)


def thompson(family: Family, rng: Generator, history: History, args: Args) -> np.ndarray:
    return family.sample_posterior(rng, history, history.pulls.shape).argmax(-1)


MIN_MASS = 1e-30  # for m < 1 a probability is raised to a negative power, which must stay within float32


def fast_remax_gradient(q: Array, probs: Array, m: float) -> Array:
    """`remax_gradient` with the arms on the first axis, (K, ...), and comparisons in place of the sort.

    Sorting many short rows is slow. Here each step of a loop over the arms is one vector operation on all runs.
    """
    num_arms = len(q)
    arms = jnp.expand_dims(jnp.arange(num_arms), range(1, q.ndim))  # (K, 1, ...)
    rivals = int(m - 1) if m == int(m) else m - 1  # the number of other draws. Whole powers are much faster

    def add_mass(arm: int, mass: Array) -> Array:
        ranks_lower = jnp.where(arm < arms, q[arm] <= q, q[arm] < q)  # the index breaks ties, as in a stable sort
        return mass + jnp.where(ranks_lower, probs[arm], 0)

    def all_rivals_within(mass: Array) -> Array:
        return jnp.where(mass > 0, jnp.maximum(mass, MIN_MASS) ** rivals, 0)

    mass_below = jax.lax.fori_loop(0, num_arms, add_mass, jnp.zeros(q.shape))  # P(one draw < q_i)
    weight = all_rivals_within(mass_below + probs) - all_rivals_within(mass_below)  # P(best of m − 1 draws = q_i)

    def add_improvement(arm: int, improvement: Array) -> Array:
        return improvement + weight[arm] * jnp.maximum(q - q[arm], 0)

    improvement = jax.lax.fori_loop(0, num_arms, add_improvement, jnp.zeros_like(weight))
    baseline = (probs * improvement).sum(0)
    return m * probs * (improvement - baseline)


class Learner(NamedTuple):
    logits: Array  # (K, R)
    opt_state: optax.OptState


@partial(jax.jit, static_argnames=("m", "learning_rate"))
def improve_policy(logits: Array, samples: Array, m: float, learning_rate: float) -> Array:
    """Algorithm 3: S steps of a fresh Adam up the objective. `logits` are (K, R), and `samples` (S, K, B, R)."""
    adam = optax.adam(learning_rate)

    def step(learner: Learner, q: Array) -> tuple[Learner, None]:
        probs = jax.nn.softmax(learner.logits, axis=0)
        gradient = fast_remax_gradient(q, probs[:, None], m).mean(1)  # averaged over the B samples
        updates, opt_state = adam.update(-gradient, learner.opt_state)  # optax descends
        return Learner(logits=learner.logits + updates, opt_state=opt_state), None

    learner, _ = jax.lax.scan(step, Learner(logits=logits, opt_state=adam.init(logits)), samples)
    return learner.logits


@partial(jax.jit, donate_argnames="samples")
def replace_samples(samples: Array, arm: np.ndarray, fresh: np.ndarray) -> Array:
    """In each run, put `fresh` (S, B, R) in place of the `samples` (S, K, B, R) of that run's `arm` (R,)."""
    arms = jnp.arange(samples.shape[1])[:, None, None]
    return jnp.where(arms == arm, fresh[:, None], samples)


class ReMax:
    """Algorithm 2: improve the policy on samples from the posterior, then pull an arm from the policy.

    This `Method` is a class because it keeps its policy and its samples from one round to the next.
    """

    def __init__(self, m: float, args: Args) -> None:
        self.m = m
        self.round = 0
        self.logits = jnp.zeros((args.num_arms, args.num_runs))
        self.samples = jnp.zeros((args.num_steps, args.num_arms, args.num_samples, args.num_runs))
        self.stale_arms = [np.full(args.num_runs, arm) for arm in range(args.num_arms)]  # their samples are due

    def __call__(self, family: Family, rng: Generator, history: History, args: Args) -> np.ndarray:
        runs = np.arange(args.num_runs)
        for arm in self.stale_arms:
            arm_history = History(pulls=history.pulls[runs, arm], total=history.total[runs, arm])
            fresh = family.sample_posterior(rng, arm_history, (args.num_steps, args.num_samples, args.num_runs))
            self.samples = replace_samples(self.samples, arm, fresh)

        self.logits = improve_policy(self.logits, self.samples, self.m, args.learning_rate)
        logits = np.asarray(self.logits).T
        if not np.isfinite(logits).all():  # argmax would still pick an arm, and the regret would look ordinary
            raise FloatingPointError(f"ReMax's policy at --m {self.m:g} is not finite in round {self.round + 1}")
        chosen = sample_arms(rng, logits)

        # Only the chosen arm's posterior changes. One more arm is redrawn in turn, so that no lucky draw lasts.
        in_turn = np.full(args.num_runs, self.round % args.num_arms)
        self.stale_arms = [chosen, in_turn]
        self.round += 1
        return chosen


def cumulative_regret(family: Family, method: Method, args: Args, bar: tqdm) -> np.ndarray:
    """Play R bandits side by side, and return the regret up to each round, (rounds, R).

    The bandits and their reward noise have a generator of their own, so all methods face the same ones.
    """
    bandit_rng, method_rng = np.random.default_rng(args.seed).spawn(2)
    shape = (args.num_runs, args.num_arms)
    history = History(pulls=np.zeros(shape), total=np.zeros(shape))
    values = family.sample_posterior(bandit_rng, history, shape)  # before any pull, the posterior is the prior
    best_value = values.max(-1)
    runs = np.arange(args.num_runs)
    regret = np.zeros((args.num_rounds, args.num_runs))
    for t in range(args.num_rounds):
        arm = method(family, method_rng, history, args)
        value = values[runs, arm]
        history.pulls[runs, arm] += 1
        history.total[runs, arm] += family.sample_reward(bandit_rng, value)
        regret[t] = best_value - value
        if isinstance(method, ReMax):  # the baselines take next to no time
            bar.update()
    return regret.cumsum(0)


class Curve(NamedTuple):
    family: str  # a key of FAMILIES
    name: str  # in summary.json
    label: str  # in the legend
    method: Method


def make_curves(args: Args) -> list[Curve]:
    """Every method on every family. To compare a method of your own, add a line here."""
    curves = []
    for family in FAMILIES:
        curves.append(Curve(family=family, name="softmax", label="softmax", method=softmax))
        curves.append(Curve(family=family, name="ucb", label="UCB", method=ucb))
        curves.append(Curve(family=family, name="thompson", label="Thompson sampling", method=thompson))
        for m in dict.fromkeys(args.m):  # each value once
            name = f"remax_{m:.12g}"
            curves.append(Curve(family=family, name=name, label=f"ReMax, m = {m:.12g}", method=ReMax(m, args)))
    return curves


def play_curves(curves: list[Curve], args: Args) -> list[np.ndarray]:
    """Each curve's `cumulative_regret`, on a thread for each core."""
    num_remax = sum(isinstance(curve.method, ReMax) for curve in curves)
    bar = tqdm(total=num_remax * args.num_rounds, unit="round", mininterval=1)
    errors = []

    def play(curve: Curve) -> np.ndarray | None:
        try:
            return cumulative_regret(FAMILIES[curve.family], curve.method, args, bar)
        except FloatingPointError as error:
            errors.append(error)  # reported below, because Python crashes if it exits while a thread is inside JAX
            return None

    with bar:
        regrets = joblib.Parallel(n_jobs=-1, backend="threading")(joblib.delayed(play)(curve) for curve in curves)
    if errors:
        sys.exit(f"{errors[0]}, so no regrets are reported. Try a lower --learning-rate, or an --m nearer to 2.")
    return regrets


def posterior_study(args: Args) -> Result:
    """Figure 4: the regret of ReMax and of three baselines."""
    curves = make_curves(args)
    regrets = play_curves(curves, args)

    figure = Figure(figsize=(10, 4.8), layout="constrained")
    panels = figure.subplot_mosaic([list(FAMILIES)])
    rounds = np.arange(1, args.num_rounds + 1)
    final_regrets: dict[str, dict[str, object]] = {family: {} for family in FAMILIES}
    for curve, regret in zip(curves, regrets, strict=True):
        mean = regret.mean(1)
        stderr = regret.std(1, ddof=1) / math.sqrt(args.num_runs)
        final_regrets[curve.family][curve.name] = {"mean": mean[-1], "stderr": stderr[-1]}
        print(f"{curve.family:9}{curve.name:10}{mean[-1]:7.1f} ± {stderr[-1]:.1f}")
        axes = panels[curve.family]
        axes.plot(rounds, mean, label=curve.label)
        axes.fill_between(rounds, mean - stderr, mean + stderr, alpha=0.2)
        axes.set(xlabel="round", ylabel="cumulative regret", title=FAMILIES[curve.family].title)
    figure.axes[-1].legend()
    figure.suptitle(
        f"A curve flattens once the best of {args.num_arms} arms is found (mean ± s.e. of {args.num_runs} runs)"
    )
    return Result(numbers=final_regrets, figure=figure)


STUDIES = {"binary": binary_study, "scaled": scaled_study, "fixed": fixed_study, "posterior": posterior_study}


def main(args: Args) -> None:
    folder = writable_folder(args.output_dir)
    read_summary(folder)  # a damaged file stops the command now, and not after the work
    if args.track:
        start_wandb(args, folder)
    names = list(STUDIES) if args.study == "all" else [args.study]
    for name in names:
        study = STUDIES[name](args)
        entries = {name: study.numbers}
        if name == "posterior":  # the only study that the flags change
            entries = {"regret": study.numbers, "flags": asdict(args)}
        save_study(folder, entries, figures={name: study.figure})
        if args.track:
            log_to_wandb(name, study.numbers, folder)
    if args.track:
        finish_wandb()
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


def start_wandb(args: Args, folder: Path) -> None:
    try:
        import wandb
    except ImportError:
        sys.exit("--track needs wandb: pip install wandb")
    try:
        wandb.init(project=args.wandb_project_name, entity=args.wandb_entity, config=asdict(args), dir=folder)
    except (wandb.Error, OSError) as error:
        sys.exit(f"--track could not start wandb (`wandb login`, or WANDB_MODE=offline, may help): {error}")


def log_to_wandb(name: str, numbers: Mapping[str, object], folder: Path) -> None:
    import wandb

    try:
        wandb.log({name: numbers, f"figures/{name}": wandb.Image(str(folder / f"{name}.png"))})
    except OSError as error:
        sys.exit(f"--track could not copy {name}.png for wandb: {error}")


def finish_wandb() -> None:
    import wandb

    wandb.finish()


def parse_args(words: list[str]) -> Args:
    """Read the command line. A wandb sweep writes --track=True or --track=False, for tyro's --track and --no-track."""
    switches = [field.name for field in fields(Args) if field.type is bool]
    translated = []
    for word in words:
        flag, has_value, value = word.partition("=")
        name = flag.removeprefix("--").replace("-", "_")
        if not (flag.startswith("--") and has_value and name in switches):
            translated.append(word)
        elif value.lower() == "true":
            translated.append(f"--{name}")
        elif value.lower() == "false":
            translated.append(f"--no-{name}")
        else:
            sys.exit(f"{flag} must be True or False")
    return tyro.cli(Args, args=translated)


if __name__ == "__main__":
    main(parse_args(sys.argv[1:]))
