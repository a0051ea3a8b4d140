"""Prints every violation in the workspace, and exits with status 1 if there is one."""

import json
import subprocess
import sys
from pathlib import Path

from dependencies import crates, modules

ROOT = Path(__file__).resolve().parents[2]
#: Selects the client-only build.
CLIENT = ("--package=rnic-api", "--no-default-features", "--features=tokio")


def run_cargo(*arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments, "--locked"], cwd=ROOT, text=True)


def main() -> int:
    metadata = json.loads(run_cargo("metadata", "--format-version=1", "--no-deps"))
    client_tree = run_cargo("tree", *CLIENT, "--edges=no-dev", "--prefix=none")
    run_cargo("package", *CLIENT, "--no-verify", "--no-metadata", "--allow-dirty", "--quiet")
    violations = crates.check_layers(crates.build_graph(metadata))
    violations += crates.check_client(client_tree)
    for package in metadata["packages"]:
        for target in package["targets"]:
            if {"test", "bench", "example", "custom-build"}.isdisjoint(target["kind"]):
                source = Path(target["src_path"])
                violations += [
                    f"{source.relative_to(ROOT)}: {cycle}" for cycle in modules.find_cycles(source)
                ]
    for violation in violations:
        print(violation, file=sys.stderr)
    return 1 if violations else 0


sys.exit(main())
