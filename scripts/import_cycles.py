"""Fails if the files or the folders of a Rust crate import each other in a circle.

Cargo forbids circles only between crates. cargo-modules finds them between items, where a type and its
own method already count as one, and it has to build rust-analyzer first.

A file imports another when it names one of that file's items by a path, in a `use` or inline. A name
that is imported or re-exported leads on to the file that defines it. Test code is left out.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from os.path import commonprefix
from pathlib import Path

RustPath = tuple[str, ...]

COMMENT_OR_LITERAL = re.compile(r"""//[^\n]*|r(#+)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.DOTALL)
TEST_MODULE = re.compile(
    r"^#\[cfg\((?:any\()?(?:test|fuzzing)\b.*\n(?:pub\S* )?mod (\w+)(?:;| \{(?:\n.*)*?\n\})", re.MULTILINE
)
USE = re.compile(r"\b(pub\S* )?use ([^;(]+);")
INLINE_PATH = re.compile(r"(?<![\w:])(?<!pub\(in )\w+(?:::\w+)+")


@dataclass
class Module:
    file: Path
    imports: dict[str, RustPath]
    """The path behind each name that a `use` brings in."""
    globs: list[RustPath]
    definitions: set[str]
    references: set[RustPath]


def expand(tree: str) -> Iterator[str]:
    """Yields `a::b` and `a::c` for `a::{b, c}`."""
    while group := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        items = (group[1] + item.strip() for item in group[2].split(",") if item.strip())
        tree = tree[: group.start()] + ",".join(items) + tree[group.end() :]
    return (item.strip() for item in tree.split(","))


def read(file: Path, name: RustPath, modules: dict[RustPath, Module]) -> None:
    """Adds the module in `file`, and those that it declares, to `modules`."""
    code = TEST_MODULE.sub("", COMMENT_OR_LITERAL.sub("", file.read_text()))
    definitions = re.findall(r"\b(?:struct|enum|trait|type|fn|const|static|mod|macro_rules!) (\w+)", code)
    inline = {tuple(path.split("::")) for path in INLINE_PATH.findall(USE.sub("", code))}
    module = modules[name] = Module(file, {}, [], set(definitions), inline)
    for visibility, tree in USE.findall(code):
        for item in expand(tree):
            text, _, alias = item.partition(" as ")
            path = tuple(text.removesuffix("::self").split("::"))
            if path[-1] == "*":
                path = path[:-1]
                module.globs.append(path)
            else:
                module.imports[alias or path[-1]] = path
            if not visibility:
                module.references.add(path)
    folder = file.parent if file.stem in ("lib", "main", "mod") else file.with_suffix("")
    for child in re.findall(r"\bmod (\w+);", code):
        flat = folder / f"{child}.rs"
        read(flat if flat.exists() else folder / child / "mod.rs", (*name, child), modules)


def resolve(path: RustPath, scope: RustPath, modules: dict[RustPath, Module]) -> RustPath | None:
    """The module that defines `path`, as written in the module `scope`. None if another crate does."""
    if not path:
        return scope
    first, rest, module = path[0], path[1:], modules[scope]
    relative = {"crate": (), "self": scope, "super": scope[:-1]}.get(first, (*scope, first))
    if relative in modules:
        return resolve(rest, relative, modules)
    if imported := module.imports.get(first):
        return None if imported[0] == first else resolve(imported + rest, scope, modules)
    if first in module.definitions:
        return scope
    sources = (resolve(glob, scope, modules) for glob in module.globs if glob[0] in ("crate", "self", "super"))
    return next((source for source in sources if source and first in modules[source].definitions), None)


def import_graph(root: Path) -> dict[str, set[str]]:
    """Each file's imports, and the same between the files and folders that stand side by side."""
    modules: dict[RustPath, Module] = {}
    read(root, (), modules)
    graph: dict[str, set[str]] = defaultdict(set)
    for name, module in modules.items():
        for target in {resolve(path, name, modules) for path in module.references}:
            if target is None or target == name:
                continue
            graph[str(module.file)].add(str(modules[target].file))
            fork = len(commonprefix([name, target])) + 1
            if fork <= min(len(name), len(target)):
                source, sibling = (str(modules[each[:fork]].file) for each in (name, target))
                graph[source.removesuffix("mod.rs")].add(sibling.removesuffix("mod.rs"))
    return graph


def find_cycles(graph: dict[str, set[str]]) -> Iterator[list[str]]:
    while True:
        try:
            return TopologicalSorter({node: sorted(graph[node]) for node in sorted(graph)}).prepare()
        except CycleError as error:
            cycle: list[str] = error.args[1][::-1]
            graph[cycle[0]].remove(cycle[1])
            yield cycle


def main() -> None:
    cycles = [cycle for root in sys.argv[1:] for cycle in find_cycles(import_graph(Path(root)))]
    for cycle in cycles:
        print("circle of imports:", " -> ".join(cycle), file=sys.stderr)
    sys.exit(1 if cycles else 0)


if __name__ == "__main__":
    main()
