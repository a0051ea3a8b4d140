"""Finds import cycles between sibling modules.

A module's imports include those of its descendants. A parent and its child may refer to each other.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from dependencies.graph import find_paths
from dependencies.rust_source import Module, RustPath, parse_crate


@dataclass(frozen=True)
class _Resolver:
    """Resolves a path to a module or an item of the crate, following re-exports."""

    modules: dict[RustPath, Module]
    #: The lookups in progress, since imports may be circular.
    pending: frozenset[RustPath] = frozenset()

    def resolve_path(self, scope: RustPath, path: RustPath) -> RustPath | None:
        for segment in path:
            if scope not in self.modules:
                break  # The rest names an enum variant or an associated item.
            if segment == "crate":
                scope = ()
            elif segment == "super":
                scope = scope[:-1]
            elif segment != "self":
                if (found := self.resolve_name(scope, segment)) is None:
                    return None
                scope = found
        return scope

    def resolve_name(self, scope: RustPath, name: str) -> RustPath | None:
        module, path = self.modules[scope], (*scope, name)
        if path in self.modules or name in module.items:
            return path
        if path in self.pending:
            return None
        resolver = _Resolver(self.modules, self.pending | {path})
        if name in module.imports:
            return resolver.resolve_path(scope, module.imports[name])
        for glob in module.glob_imports:
            source = resolver.resolve_path(scope, glob)
            if source in self.modules and (found := resolver.resolve_name(source, name)):
                return found
        return None


def find_cycles(root_file: Path) -> list[str]:
    """Describe the cycles in the crate at `root_file`, with one import for each edge."""
    modules = parse_crate(root_file)
    resolver = _Resolver(modules)
    edges: dict[RustPath, dict[RustPath, str]] = defaultdict(dict)
    for scope, module in modules.items():
        for reference in dict.fromkeys(module.references):
            # An item that a macro defines is unknown, so fall back to the path's longest prefix.
            prefixes = (reference[:length] for length in range(len(reference), 0, -1))
            target = next(filter(None, (resolver.resolve_path(scope, p) for p in prefixes)), ())
            defining_module = target if target in modules else target[:-1]
            for length, (own, other) in enumerate(zip(scope, defining_module, strict=False), 1):
                if own != other:
                    reason = f"{'::'.join(scope)} uses {'::'.join(reference)}"
                    edges[scope[:length]].setdefault(defining_module[:length], reason)
                    break

    cycles: dict[frozenset[RustPath], str] = {}
    for start in sorted(edges):
        if cycle := find_paths(edges, start).get(start):
            reasons = "; ".join(edges[a][b] for a, b in pairwise(cycle))
            cycles.setdefault(frozenset(cycle), f"import cycle: {reasons}")
    return list(cycles.values())
