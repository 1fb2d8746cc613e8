"""Checks the Rust code's structure for `make lint`. accel/check-layers.sh checks libmanxflow's.

No crate has a cycle among its top-level modules, and no type has methods in more than four files.
It reads text and compiles nothing, so it relies on rustfmt's layout. Unit tests do not count.
"""

import argparse
import graphlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

MAX_FILES_WITH_METHODS = 4

COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]*|/\*.*?\*/|\bb?r(\#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.S
)
# An item ends at its first line if that has a semicolon, or else at the brace below its start.
TEST_ITEM = re.compile(r"^( *)#\[cfg\(test\)\]\n(?:\1#.*\n)*(?:.*[;,}]$|(?s:.*?)^\1\}.*)", re.M)
INLINE_MODULE = re.compile(r"^(?:pub\S* )?mod \w+ \{$.*?^\}", re.M | re.S)
IMPL = re.compile(r"^ *(?:unsafe )?impl\b([^{;]*)\{", re.M)

# Each part, the parts that it uses, and one place where it does so.
Graph = dict[str, dict[str, str]]


def cycle_in(graph: Graph) -> Iterator[str]:
    others = {part: sorted(uses.keys() - {part}) for part, uses in graph.items()}
    try:
        graphlib.TopologicalSorter(others).prepare()
    except graphlib.CycleError as error:
        steps = pairwise(reversed(error.args[1]))
        yield "a cycle:" + "".join(f"\n  {graph[user][used]} uses {used}" for user, used in steps)


def rust_sources(src: Path) -> dict[Path, str]:
    """The code of each file that the crate's root reaches through modules that are not tests."""
    sources = {}
    waiting = [src / "lib.rs", src / "main.rs"]
    while waiting:
        file = waiting.pop()
        if file.exists():
            sources[file] = TEST_ITEM.sub("", COMMENT_OR_LITERAL.sub("", file.read_text()))
            folder = file.parent if file.stem in ("lib", "main", "mod") else file.with_suffix("")
            for name in re.findall(r"\bmod (\w+);", sources[file]):
                waiting += [folder / f"{name}.rs", folder / name / "mod.rs"]
    return sources


def names_after(prefix: str, code: str) -> Iterator[str]:
    """The first name of each path that follows the prefix: a and b in `prefix::{a::{c, d}, b}`."""
    for match in re.finditer(rf"(?<![\w:]){prefix}(\w+|\{{[^;]*)", code):
        paths = match[1].removeprefix("{")
        while (shorter := re.sub(r"\{[^{}]*\}", "", paths)) != paths:
            paths = shorter
        yield from re.findall(r"(?:^|,)\s*(\w+)", paths)


def module_graph(src: Path, sources: dict[Path, str]) -> Graph:
    paths = {file: file.relative_to(src).with_suffix("").parts for file in sources}
    roots = [file for file, path in paths.items() if path in (("lib",), ("main",))]
    modules = {path[0] for file, path in paths.items() if file not in roots}
    # `crate::Name` belongs to the module from which the root imports that name.
    owners: dict[str, str] = {}
    for root in roots:
        for module, names in re.findall(r"\buse (?:self::|crate::)?(\w+)::([^;]*)", sources[root]):
            if module in modules:
                owners |= dict.fromkeys(re.findall(r"\w+", names), module)
    owners |= {module: module for module in modules}

    graph: Graph = defaultdict(dict)
    for file in sorted(sources.keys() - roots):
        depth = len(paths[file]) - (file.stem == "mod")
        outer = INLINE_MODULE.sub("", sources[file])
        inner = "".join(INLINE_MODULE.findall(sources[file]))
        for code, steps_up in ((outer, depth), (inner, depth + 1)):
            for name in names_after(f"(?:crate::|{'super::' * steps_up})", code):
                if name in owners:
                    graph[paths[file][0]].setdefault(owners[name], str(file))
    return graph


def scattered_types(sources: dict[Path, str]) -> Iterator[str]:
    definitions = defaultdict(list)
    for file, code in sources.items():
        for name in re.findall(r"\b(?:struct|enum|union) (\w+)", code):
            definitions[name].append(file)
    files_with_methods = defaultdict(set)
    for file, code in sources.items():
        for header in IMPL.findall(code):
            while (shorter := re.sub(r"<[^<>]*>", "", header.replace("->", ""))) != header:
                header = shorter
            name = re.findall(r"\w+", re.split(r"\bwhere\b", header)[0])[-1]
            # Of several types with one name, an impl is taken to be for the nearest.
            nearness = {it: len(os.path.commonpath([it, file])) for it in definitions[name]}
            if nearness:
                files_with_methods[name, max(nearness, key=nearness.__getitem__)].add(file)
    for (name, _), files in files_with_methods.items():
        if len(files) > MAX_FILES_WITH_METHODS:
            listing = "".join(f"\n  {file}" for file in sorted(files))
            yield f"{name} has methods in {len(files)} files:{listing}"


def faults(root: Path) -> Iterator[str]:
    for manifest in sorted([*root.glob("*/Cargo.toml"), *root.glob("*/*/Cargo.toml")]):
        src = manifest.with_name("src")
        sources = rust_sources(src)
        yield from cycle_in(module_graph(src, sources))
        yield from scattered_types(sources)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, nargs="?", default=Path())
    if found := list(faults(parser.parse_args().root)):
        raise SystemExit("\n".join(found))


if __name__ == "__main__":
    main()
