"""Reads the launcher's job lines: a script and its flags, split into words as a shell would, with no expansion."""

import codecs
import hashlib
import io
import os
import shlex
import sys
from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DEFAULT_OUTPUT_DIR = "runs"


def short_hash(content: object) -> str:
    return hashlib.sha256(ascii(content).encode()).hexdigest()[:10]


def positive_integer(name: str, text: str) -> int:
    """A whole number, which may be written as 1e3, as it may in the scripts."""
    try:
        number = float(text)
    except ValueError:
        number = 0.0
    if number < 1 or not number.is_integer():
        sys.exit(f"{name} needs a whole number of 1 or more, and not {text!r}.")
    return int(number)


@dataclass(frozen=True)
class Flag:
    """A flag and its values, as they were written. Words that come before any flag are a flag with no name."""

    words: tuple[str, ...]

    @property
    def name(self) -> str:
        """The same for --num-seeds, --num_seeds and --num-seeds=3."""
        if not self.words[0].startswith("--"):
            return ""
        return self.words[0].removeprefix("--").partition("=")[0].replace("_", "-")

    @property
    def setting(self) -> str:
        """The same for --anneal-lr and --no-anneal-lr."""
        return self.name.removeprefix("no-")

    @property
    def values(self) -> list[str]:
        if not self.name:
            return list(self.words)
        after_equals_sign = self.words[0].split("=", 1)[1:]
        return [*after_equals_sign, *self.words[1:]]

    @property
    def value(self) -> str:
        if len(self.values) != 1 or not self.values[0]:
            hint = " Separate games with commas." if self.name in ("games", "env-id") else ""
            sys.exit(f"--{self.name} needs one value, and has {shlex.join(self.values) or 'none'}.{hint}")
        return self.values[0]


def group_flags(words: list[str]) -> list[Flag]:
    groups: list[list[str]] = []
    for word in words:
        if word.startswith("--") or not groups:
            groups.append([])
        groups[-1].append(word)
    return [Flag(words=tuple(group)) for group in groups]


@dataclass(frozen=True)
class Line:
    """One job, as the list gives it."""

    script: Path
    flags: list[Flag]

    def __str__(self) -> str:
        return shlex.join([self.script.name, *self.arguments])

    @property
    def arguments(self) -> list[str]:
        return [word for flag in self.flags for word in flag.words]

    @property
    def by_setting(self) -> dict[str, Flag]:
        """Of a repeated flag the last one counts, as it does in the scripts."""
        return {flag.setting: flag for flag in self.flags}

    def value(self, name: str, default: str = "") -> str:
        return self.by_setting[name].value if name in self.by_setting else default

    @property
    def output_dir(self) -> Path:
        return Path(os.path.realpath(os.path.expanduser(self.value("output-dir", DEFAULT_OUTPUT_DIR))))

    @property
    def num_runs(self) -> int:
        num_values_of_m = len(self.by_setting["m"].values) if "m" in self.by_setting else 1
        return max(num_values_of_m, 1) * positive_integer("--num-seeds", self.value("num-seeds", "1"))

    @property
    def is_timed(self) -> bool:
        return self.value("exp-name") == "timing"

    @property
    def identity(self) -> str:
        """The same for lines that differ only in the order and spelling of their flags."""
        flags = [(flag.name, flag.values) for flag in self.by_setting.values() if flag.name != "output-dir"]
        return short_hash([self.script, self.output_dir, sorted(flags)])

    def with_flags(self, passed_on: list[Flag]) -> "Line":
        if self.is_timed:  # it stays one run, and apart from the runs that share a device
            passed_on = [flag for flag in passed_on if flag.name not in ("num-seeds", "exp-name")]
        replaced = {flag.setting for flag in passed_on}
        kept = [flag for flag in self.flags if flag.setting not in replaced]
        return replace(self, flags=kept + passed_on)


def split_words(text: str) -> list[str]:
    """As in a shell, # starts a comment only at the start of a word. shlex's own comments would cut run#2 short."""
    stream = io.StringIO(text)
    lexer = shlex.shlex(stream, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    words = []
    while not text[stream.tell() :].lstrip().startswith("#"):
        word = lexer.get_token()
        if word is None:
            break
        words.append(word)
    return words


def find_script(name: str) -> Path:
    """In the repository, or else from the working directory. A name that starts with ./ means only the latter."""
    path = os.path.expanduser(name)
    for folder in [Path.cwd()] if name.startswith("./") else [ROOT, Path.cwd()]:
        if (folder / path).is_file():
            return (folder / path).parent.resolve() / Path(path).name
    raise ValueError(f"There is no script {name} in {ROOT} or in the working directory")


def read_lines(content: bytes) -> list[Line]:
    if b"\0" in content:
        sys.exit("The list of jobs is not plain text. Save it as UTF-8.")
    lines = []
    for number, text in enumerate(content.removeprefix(codecs.BOM_UTF8).splitlines(), start=1):
        try:
            words = split_words(os.fsdecode(text))
            if words:
                lines.append(Line(script=find_script(words[0]), flags=group_flags(words[1:])))
        except ValueError as error:
            sys.exit(f"Line {number} of the list: {error}.")
    if not lines:
        sys.exit("No jobs on standard input. See --help.")
    return lines


def choose_games(lines: list[Line], games: list[str]) -> list[Line]:
    env_ids = sorted({line.value("env-id") for line in lines} - {""})
    chosen = []
    for game in games:
        matches = [env_id for env_id in env_ids if game and game.lower() in env_id.lower()]
        if not matches:
            sys.exit(f"--games: the list has no {game!r}. It has: {', '.join(env_ids) or 'no --env-id'}.")
        chosen += matches
    return [line for line in lines if line.value("env-id") in chosen]
