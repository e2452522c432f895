"""Names each method after its config: who it is, then how it differs from the released script's defaults."""

import json
from collections import Counter, defaultdict
from typing import NamedTuple

from reporting.released import SCRIPTS
from reporting.runs import Flags, Training, Value, make_id

ALGORITHMS = {"reppo": "RePPO", "ppo_v": "PPO-V", "ppo_q": "PPO-Q", "rnd": "RND", "pqn": "PQN", "sac": "SAC"}
ALWAYS_SHOWN = ("algo", "m", "ent_coef", "code")  # even where all methods agree on them


class Nickname(NamedTuple):
    """One word for settings that the job lists use, so that legends stay short."""

    word: str
    flags: Flags
    libraries: tuple[str, ...]  # where the word has this meaning


NICKNAMES = (
    Nickname(word="+Ent", flags={"ent_coef": 0.01}, libraries=("pgx", "envpool", "craftax")),
    Nickname(
        word="tuned",  # minatar_tuned.sh
        flags={"learning_rate": 2e-3, "anneal_lr": True, "clip_vloss": False, "gamma": 0.997},
        libraries=("pgx",),
    ),
    Nickname(
        word="Table-4",  # the paper's table of PQN's original settings
        flags={
            "num_envs": 128,
            "num_steps": 32,
            "minibatch_size": 128,
            "update_epochs": 2,
            "learning_rate": 5e-4,
            "gae_lambda": 0.65,
        },
        libraries=("pgx",),
    ),
)


class Labels(NamedTuple):
    by_key: dict[str, str]  # of each training
    shared: list[str]  # the changed settings that all of them have, and that no label repeats


def spell(name: str, value: Value) -> str:
    return f"{name}={json.dumps(value, separators=(',', ':')) if isinstance(value, list | dict) else value}"


def spell_all(flags: Flags) -> list[str]:
    return [spell(name, flags[name]) for name in sorted(flags)]


def own_name(training: Training) -> str | None:
    """The name of an experiment or of a fork."""
    if training.flags["exp_name"]:
        return str(training.flags["exp_name"])
    return None if training.script in SCRIPTS else training.script


def name_of(training: Training) -> str:
    algo = str(training.flags.get("algo"))
    return own_name(training) or ALGORITHMS.get(algo, algo)


def changed_flags(training: Training) -> Flags:
    """Those that differ from the released script's defaults, apart from the name and m."""
    defaults = SCRIPTS[training.based_on].defaults
    changed = {name: value for name, value in training.flags.items() if value != defaults.get(name, value)}
    said_elsewhere = ("exp_name", "m") if own_name(training) else ("exp_name", "m", "algo")
    return {name: value for name, value in changed.items() if name not in said_elsewhere}


def added_flags(training: Training) -> Flags:
    """Those that the released script lacks."""
    defaults = SCRIPTS[training.based_on].defaults
    return {name: value for name, value in training.flags.items() if name not in defaults}


def changed_words(training: Training) -> list[str]:
    script = SCRIPTS[training.based_on]
    changed = changed_flags(training)
    words = [] if training.flags.get("m") is None else [spell("m", training.flags["m"])]
    for nickname in NICKNAMES:
        if script.library in nickname.libraries and nickname.flags.items() <= changed.items():
            words.append(nickname.word)
            changed = {name: value for name, value in changed.items() if name not in nickname.flags}
    if training.code != "released" and not own_name(training):
        changed["code"] = training.code
    return words + spell_all(changed)


def spare_words(training: Training) -> list[str]:
    """These are shown only where they tell two methods of one name apart."""
    spare = added_flags(training)
    spare.pop("m", None)
    if own_name(training):
        spare["script"] = training.script
        if training.code != "released":
            spare["code"] = training.code
    return spell_all(spare)


def common_words(lists: list[list[str]]) -> list[str]:
    return [word for word in lists[0] if all(word in others for others in lists)]


def make_labels(trainings: list[Training]) -> Labels:
    """A different label for each of the trainings."""
    everyone: dict[str, Training] = {}

    def add(training: Training) -> None:
        if training.parent:
            add(training.parent)
        everyone[training.key] = training

    for training in trainings:
        add(training)

    spelled_out = {word for training in everyone.values() for word in changed_words(training)}  # and in no nickname
    shared = common_words([spell_all(changed_flags(training)) for training in everyone.values()])
    shared = [word for word in shared if word in spelled_out and word.partition("=")[0] not in ALWAYS_SHOWN]
    namesakes = defaultdict(list)
    for training in everyone.values():
        namesakes[name_of(training)].append(spare_words(training))
    needless = {name: common_words(lists) for name, lists in namesakes.items()}

    labels: dict[str, str] = {}
    for key, training in everyone.items():  # a parent comes before its children
        name = name_of(training)
        words = [name]
        words += [word for word in changed_words(training) if word not in shared]
        words += [word for word in spare_words(training) if word not in needless[name]]
        if training.parent:
            task = f" on {training.parent_task}" if training.parent_task else ""
            words.append(f"from ({labels[training.parent.key]}{task})")
        labels[key] = " ".join(words)

    uses = Counter(labels.values())  # an experiment's name can imitate any other label
    unique = {key: label if uses[label] == 1 else f"{label} id={make_id(key)}" for key, label in labels.items()}
    return Labels(by_key=unique, shared=shared)


def evaluation_suffix(changes: Flags | None, say_policy: bool) -> str:
    """What follows the label of a stored policy that was evaluated again."""
    if changes is None:
        return ""
    if not changes:
        return " (evaluated again)"
    words = spell_all({name: value for name, value in changes.items() if say_policy or name != "eval_policy"})
    return f" ({' '.join(words)})" if words else ""
