"""Measure rnic, the raw DPDK port and peers on the kernel's TCP in interleaved rounds, with one
core for each host, in private namespaces. Prints Markdown tables of values and ratios.

The exit status is 1 if a run failed. A missed target is only reported.
"""

import argparse
import json
import os
import random
import re
import resource
import subprocess
import sys
from pathlib import Path

from peers import report, rounds
from peers.model import Comparison
from peers.suites import SUITES, SuiteOptions
from peers.testbed import RunError, Testbed

ROOT = Path(__file__).resolve().parents[2]


def _parse_arguments() -> argparse.Namespace:
    suites = "\n".join(f"  {name:12}{suite.__doc__}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"suites:\n{suites}\n  {'all':12}All of them.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", default=["headline"], help="default: headline")
    add(
        "--only",
        type=re.compile,
        default="",
        metavar="REGEX",
        help="select comparisons by any part of their 'TABLE: TITLE', as --list prints it",
    )
    add("--list", action="store_true", help="list the comparisons without running them")
    add("--rounds", type=int, default=3, metavar="N", help="default: 3")
    add("--seconds", type=float, default=0.5, help="duration of a run (default: 0.5)")
    add(
        "--cores",
        type=int,
        nargs=2,
        metavar="N",
        help="default: the last two of the CPU affinity mask",
    )
    add("--seed", type=int, default=random.randrange(10**6), help="seed of the random sizes")
    add(
        "--no-avx512",
        action="store_true",
        help="disable AVX-512, and so VPCLMULQDQ, in rnic's CRC and in every program's glibc",
    )
    add("--binaries", type=Path, metavar="DIR", help="use prebuilt binaries; skip the build")
    add(
        "--valkey",
        type=Path,
        metavar="DIRECTORY",
        help="contains valkey-server and valkey-benchmark, version 9.1 or later, built with BUILD_RDMA=yes",
    )
    add(
        "--output",
        type=Path,
        metavar="PREFIX",
        help="also write PREFIX.md and .json, and the first suite as .svg",
    )
    add("--isolated", action="store_true", help=argparse.SUPPRESS)
    try:
        arguments = parser.parse_args()
    except re.error as error:
        parser.error(f"--only: {error}")

    allowed = sorted(os.sched_getaffinity(0))
    arguments.cores = arguments.cores or allowed[-2:]
    if len(set(arguments.cores) & set(allowed)) != 2:
        parser.error(f"--cores: expected two different cores out of {allowed}")
    if arguments.rounds < 1 or not 0 < arguments.seconds <= 3600:
        parser.error("expected at least one round, and from 0 to 3600 seconds")
    if unknown := set(arguments.suites) - {*SUITES, "all"}:
        parser.error(f"no suite named {', '.join(unknown)}; expected {', '.join(SUITES)} or all")
    if arguments.output and not arguments.output.parent.is_dir():
        parser.error(f"--output: no such directory: {arguments.output.parent}")
    if arguments.valkey:
        arguments.valkey = arguments.valkey.resolve()
        for program in ("valkey-server", "valkey-benchmark"):
            if not os.access(arguments.valkey / program, os.X_OK):
                parser.error(f"--valkey: no executable {program} in {arguments.valkey}")
    return arguments


def _format_label(suite_name: str, comparison: Comparison) -> str:
    return f"{comparison.table or suite_name}: {comparison.title}"


def _select_comparisons(arguments: argparse.Namespace) -> dict[str, list[Comparison]]:
    """Group the selection by suite. A comparison in several suites is listed in the first."""
    selected: dict[str, list[Comparison]] = {}
    seen: set[Comparison] = set()
    for name in SUITES if "all" in arguments.suites else arguments.suites:
        comparisons = SUITES[name](SuiteOptions(arguments.seed, arguments.valkey))
        matching = [c for c in comparisons if arguments.only.search(_format_label(name, c))]
        if new := [c for c in matching if c not in seen]:
            selected[name] = new
            seen.update(new)
    return selected


def _build_binaries() -> Path:
    # The whole workspace, so that features agree with those of a plain release build.
    cargo = ["cargo", "build", "--release", "--locked", "--target-dir", "target"]
    for command in (["ci/install", "build", "compare"], cargo):
        if subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=False).returncode:
            sys.exit(1)
    return ROOT / "target/release"


def _reexec_in_namespaces(binaries: Path) -> None:
    """Re-execute in new namespaces. AF_XDP needs real root; the rest does not."""
    unshare = ["unshare", "--net", "--mount"] + ["--map-root-user"] * (os.geteuid() != 0)
    reexec = [sys.executable, "-B", sys.argv[0], "--binaries", str(binaries), "--isolated"]
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    os.execvp("unshare", [*unshare, *reexec, *sys.argv[1:]])


def main() -> int:
    arguments = _parse_arguments()
    selected = _select_comparisons(arguments)
    if {"headline", "all"} & set(arguments.suites) and not (arguments.valkey or arguments.isolated):
        print("The Valkey comparisons are omitted: they need --valkey DIRECTORY.", file=sys.stderr)
    if not selected:
        sys.exit(f"no comparison's title matches {arguments.only.pattern!r}; see --list")
    if arguments.list:
        for name, comparisons in selected.items():
            print(
                *(
                    f"{_format_label(name, comparison)}  {report.format_target(comparison)}"
                    for comparison in comparisons
                ),
                sep="\n",
            )
        return 0
    if not arguments.isolated:
        _reexec_in_namespaces(arguments.binaries or _build_binaries())

    if arguments.no_avx512:
        os.environ["GLIBC_TUNABLES"] = "glibc.cpu.hwcaps=-AVX512F,-AVX512VL,-AVX512BW,-AVX512DQ"
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    try:
        testbed = Testbed(arguments.binaries.resolve(), arguments.cores, arguments.seconds)
    except RunError as error:
        sys.exit(f"cannot create the namespaces: {error}")
    all_comparisons = [
        comparison for comparisons in selected.values() for comparison in comparisons
    ]
    measured = rounds.run_rounds(testbed, all_comparisons, arguments.rounds)

    suites = {
        name: [rounds.evaluate_comparison(c, measured) for c in comparisons]
        for name, comparisons in selected.items()
    }
    method = (
        f"{report.describe_machine()}{', without AVX-512' * arguments.no_avx512}. "
        "One core for each host, but programs on a private RNIC are not pinned; "
        f"{arguments.rounds} interleaved rounds of "
        f"{arguments.seconds:g} s or more per run; seed {arguments.seed}."
    )
    text = report.format_markdown(suites, measured, method)
    print(text, end="")
    if arguments.output:
        from peers import plot  # Slow to load.

        data = json.dumps(report.build_json(suites, measured, method), indent=1, ensure_ascii=False)
        Path(f"{arguments.output}.md").write_text(text)
        Path(f"{arguments.output}.json").write_text(data + "\n")
        plot.draw_ratios(next(iter(suites.values())), Path(f"{arguments.output}.svg"))
    return 1 if measured.failures else 0
