"""Reads a job's script and the user's own modules, and saves a snapshot of them that no later edit can reach."""

import ast
import os
import re
import sys
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path

from launch_lines import DEFAULT_OUTPUT_DIR, short_hash

MODULE_AND_NAME = re.compile(r"([A-Za-z_][\w.]*):\S+")  # such as my_module:Env-v0, in --env-id or in an entry point


@dataclass(frozen=True)
class Source:
    """A Python file as it was when the launcher started."""

    path: Path
    content: bytes
    modified: float
    strings: set[str]
    imports: set[str]  # top-level names


def top_level(module: str) -> str:
    return module.partition(".")[0]


def modules_named_in(strings: set[str]) -> set[str]:
    return {top_level(match[1]) for string in strings if (match := MODULE_AND_NAME.fullmatch(string))}


@cache
def read_source(path: Path) -> Source:
    content = path.read_bytes()
    try:
        tree = ast.parse(content)
    except (SyntaxError, ValueError) as error:
        sys.exit(f"{path} is not valid Python: {error}")
    strings = set()
    imports = set()
    for node in ast.walk(tree):
        match node:
            case ast.Constant(value=str(string)):
                strings.add(string)
            case ast.Import(names=names):
                imports |= {top_level(alias.name) for alias in names}
            case ast.ImportFrom(module=str(module), level=0):
                imports.add(top_level(module))
    imports |= modules_named_in(strings)
    return Source(path=path, content=content, modified=path.stat().st_mtime, strings=strings, imports=imports)


def find_own_module(name: str, script: Path) -> Path | None:
    """The file or folder that `script` would import, unless that is part of Python or an installed library."""
    if name in sys.stdlib_module_names or name == "__main__":
        return None
    launchers_path = sys.path
    sys.path = [str(script.resolve().parent), *sys.path[1:], os.getcwd()]  # as in reppo_gymnasium.py
    try:
        spec = find_spec(name)
        if spec is None:
            return None
        place = Path(next(iter(spec.submodule_search_locations or [str(spec.origin)])))
    finally:
        sys.path = launchers_path
    return None if any(place.parent.glob("*.dist-info")) else place


def files_of(place: Path) -> list[Path]:
    """A module's one file, or all that a package holds."""
    files = sorted(place.rglob("*")) if place.is_dir() else [place]
    return [file for file in files if (file.is_file() or file.is_symlink()) and "__pycache__" not in file.parts]


@dataclass(frozen=True)
class Code:
    """A script, and the user's own modules that it needs. Each dictionary's keys are paths inside a snapshot."""

    script: Path
    sources: dict[Path, Source]
    package_data: dict[Path, Path]

    @cached_property
    def version(self) -> str:
        return short_hash([(source.path, source.content) for source in self.sources.values()])

    def imports(self, library: str) -> bool:
        return any(library in source.imports for source in self.sources.values())

    @cached_property
    def can_use_gpu(self) -> bool:
        """JAX takes a GPU by itself, and torch only if the code asks for one."""
        return self.imports("jax") or any(b"cuda" in source.content for source in self.sources.values())

    def neighbours(self) -> Iterator[Path]:
        """What the code may open through __file__: the files beside it, and the folders beside it that it names."""
        for name, source in self.sources.items():
            if len(name.parts) > 1:
                continue
            named = {string.removeprefix("./").lstrip("/").partition("/")[0] for string in source.strings}
            named.discard(DEFAULT_OUTPUT_DIR)  # every script names it, and a report would find its runs through a link
            for entry in source.path.resolve().parent.iterdir():
                is_stray_module = entry.suffix == ".py" and source.path != self.script  # it could hide a library
                is_visible_file = os.path.isfile(entry) and not entry.name.startswith(".")
                if entry.name in named or (is_visible_file and not is_stray_module):
                    yield entry

    def save(self, snapshot: Path) -> None:
        """Copy the sources, and link to the data. Python looks in a script's folder first, so it finds the copies."""
        for name, source in self.sources.items():
            copy = snapshot / name
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                partial_file = copy.with_name(uuid.uuid4().hex)
                partial_file.write_bytes(source.content)
                os.utime(partial_file, (source.modified, source.modified))  # the scripts compare it with older runs
                partial_file.replace(copy)
        data = {Path(entry.name): entry for entry in self.neighbours()} | self.package_data
        for name, target in data.items():
            if not snapshot.is_relative_to(target):
                (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError):
                    (snapshot / name).symlink_to(target)


@cache
def read_code(script: Path, modules: frozenset[str] = frozenset()) -> Code:
    """Follow the imports of a script, and of `modules`, which its flags name."""
    sources = {Path(script.name): read_source(script)}
    package_data = {}
    names = sorted(modules | read_source(script).imports)
    for name in names:  # the list grows as imports are found
        place = find_own_module(name, script)
        if place is None:
            continue
        for file in files_of(place):
            if file.suffix == ".py":
                sources[file.relative_to(place.parent)] = read_source(file)
                names += sorted(read_source(file).imports.difference(names))
            else:
                package_data[file.relative_to(place.parent)] = file
    return Code(script=script, sources=sources, package_data=package_data)
