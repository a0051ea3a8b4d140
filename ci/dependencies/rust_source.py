"""Extracts a crate's module tree, item names and paths from its source.

It works on tokens, and does not expand macros. It skips `#[cfg(test)]` modules and imports.
"""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

RustPath = tuple[str, ...]

_TOKEN = re.compile(
    r"""
    //[^\n]* | /\*.*?\*/
    | [bc]?r(?P<hashes>\#*)".*?"(?P=hashes) | "(?:\\.|[^"\\])*" | '(?:\\.[^']*|[^'\\])'
    | (?P<code> \#\[cfg\((?:all\()?test\b[^\]]*\] | \w+ | :: | \S )
    """,
    re.VERBOSE | re.DOTALL,
)
_ITEM_KEYWORDS = {"struct", "enum", "union", "trait", "type", "fn", "const", "static"}


@dataclass
class Module:
    items: set[str] = field(default_factory=set)
    #: The path of each name that a `use` declaration binds.
    imports: dict[str, RustPath] = field(default_factory=dict)
    glob_imports: list[RustPath] = field(default_factory=list)
    #: Every imported path, qualified path and capitalized name.
    references: list[RustPath] = field(default_factory=list)


def parse_crate(root_file: Path) -> dict[RustPath, Module]:
    """Return the modules by their paths. The root's path is empty."""
    return dict(_parse_module((), _read_tokens(root_file), root_file.parent))


def _read_tokens(file: Path) -> deque[str]:
    """The tokens end with a closing brace, like those of an inline module."""
    matches = _TOKEN.finditer(file.read_text())
    return deque([*(match["code"] for match in matches if match["code"]), "}"])


def _parse_module(
    path: RustPath, tokens: deque[str], directory: Path
) -> Iterator[tuple[RustPath, Module]]:
    """Consume `tokens` up to the module's closing brace. Its children are in `directory`."""
    module, depth, is_test = Module(), 0, False
    while depth >= 0:
        token = tokens.popleft()
        if token == "use" and tokens[0] != "<":
            _parse_use_tree((), tokens, Module() if is_test else module)
        elif token == "mod" and tokens[0].isidentifier():
            name, is_inline = tokens.popleft(), tokens.popleft() == "{"
            if is_inline or not is_test:
                body = tokens if is_inline else _read_tokens(_find_module_file(directory, name))
                children = list(_parse_module((*path, name), body, directory / name))
                yield from [] if is_test else children
            is_test = False
        elif token in _ITEM_KEYWORDS and depth == 0:
            module.items.add(tokens[0])
        elif token.isidentifier():
            reference = [token]
            while tokens[0] == "::" and tokens[1].isidentifier():
                tokens.popleft()
                reference.append(tokens.popleft())
            if len(reference) > 1 or token[0].isupper():
                module.references.append(tuple(reference))
        depth += (token == "{") - (token == "}")
        is_test = token.startswith("#[cfg(") or (is_test and token not in (";", "{", "}"))
    yield path, module


def _find_module_file(directory: Path, name: str) -> Path:
    file = directory / f"{name}.rs"
    return file if file.exists() else directory / name / "mod.rs"


def _parse_use_tree(path: RustPath, tokens: deque[str], module: Module) -> None:
    """Consume one tree of a `use` declaration, whose prefix is `path`."""
    alias = None
    while tokens[0] not in (",", ";", "}"):
        match tokens.popleft():
            case "{":
                while tokens[0] != "}":
                    _parse_use_tree(path, tokens, module)
                    if tokens[0] == ",":
                        tokens.popleft()
                tokens.popleft()
                return
            case "*":
                module.glob_imports.append(path)
                module.references.append(path)
                return
            case "as":
                alias = tokens.popleft()
            case segment if segment.isidentifier() and not (segment == "self" and path):
                path = (*path, segment)
    if path:
        module.imports[alias or path[-1]] = path
        module.references.append(path)
