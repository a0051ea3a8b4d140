"""The layering of the workspace's crates, which are identified by their directories."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dependencies.graph import find_paths

#: From the top. A crate may depend on its own layer and on lower ones.
LAYERS = (
    ("control/cli",),
    ("control/load",),
    ("control/api",),
    ("control/attach", "control/node"),
    ("control/plane", "control/progress", "control/socket"),
    ("control/protocol",),
    ("dataplane/shard",),
    ("dataplane/iwarp", "dataplane/tcp", "dataplane/link", "dataplane/mad"),
    ("dataplane/roce",),
    ("dataplane/qp",),
    ("dataplane/queues",),
    ("dataplane/crc",),
)
#: It runs the real control plane.
SIMULATOR = "dataplane/sim"
#: The packages that a client which only attaches must not link. It does need the engine, for its
#: local shard.
DATAPLANE_PACKAGES = {"rnic-control", "rnic-dpdk", "rnic-dpdk-sys", "rnic-node"}
#: The packages that need a system library or libclang, which that client must build without.
SYSTEM_PACKAGES = {"bindgen", "clang-sys", "pkg-config", "rnic-isal"}

Graph = Mapping[str, list[str]]


def build_graph(metadata: Mapping[str, Any]) -> Graph:
    """Map each crate of `cargo metadata` to its path dependencies, except dev-dependencies."""
    root = Path(metadata["workspace_root"])
    return {
        str(Path(package["manifest_path"]).parent.relative_to(root)): [
            str(Path(dependency["path"]).relative_to(root))
            for dependency in package["dependencies"]
            if dependency.get("path") and dependency["kind"] != "dev"
        ]
        for package in metadata["packages"]
    }


def check_layers(graph: Graph) -> list[str]:
    """Check direct and transitive dependencies."""
    ranks = {crate: rank for rank, layer in enumerate(LAYERS) for crate in layer}
    violations = [f"{crate} is in LAYERS, but is no crate" for crate in ranks if crate not in graph]
    for crate in graph:
        is_dataplane = crate.startswith("dataplane/") and crate != SIMULATOR
        for dependency, path in find_paths(graph, crate).items():
            if dependency.startswith("benches/"):
                rule = "nothing may depend on a benchmark"
            elif is_dataplane and dependency.startswith("control/"):
                rule = "a dataplane crate must not depend on a control crate"
            elif crate in ranks and ranks.get(dependency, len(LAYERS)) < ranks[crate]:
                rule = "a crate must not depend on a higher layer"
            else:
                continue
            violations.append(f"{' -> '.join(path)}: {rule}")
    return violations


def check_client(tree: str) -> list[str]:
    """Check the output of `cargo tree --prefix=none` for a client that only attaches."""
    packages = {line.split()[0] for line in tree.splitlines() if line}
    return [
        f"rnic-api without default features must not depend on {package}"
        for package in sorted(packages & (DATAPLANE_PACKAGES | SYSTEM_PACKAGES))
    ]
