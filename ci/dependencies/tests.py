"""Tests that each rule reports its violation, and accepts what it allows."""

import tempfile
import unittest
from pathlib import Path

from dependencies import crates, modules


def check_with_edges(*edges: tuple[str, str]) -> list[str]:
    graph: dict[str, list[str]] = {crate: [] for layer in crates.LAYERS for crate in layer}
    for crate, dependency in edges:
        graph.setdefault(crate, []).append(dependency)
    return crates.check_layers(graph)


def find_cycles(files: dict[str, str]) -> list[str]:
    with tempfile.TemporaryDirectory() as directory:
        for name, text in files.items():
            file = Path(directory, name)
            file.parent.mkdir(exist_ok=True)
            file.write_text(text)
        return modules.find_cycles(Path(directory, "lib.rs"))


class CrateTests(unittest.TestCase):
    def test_downward_and_simulator_dependencies_pass(self) -> None:
        violations = check_with_edges(
            ("control/cli", "dataplane/queues"),
            ("control/attach", "control/node"),
            ("dataplane/sim", "control/plane"),
            ("benches/api", "control/api"),
        )
        self.assertEqual(violations, [])

    def test_each_rule_reports_its_violation(self) -> None:
        for edge, rule in (
            (("dataplane/qp", "dataplane/iwarp"), "higher layer"),
            (("control/node", "control/api"), "higher layer"),
            (("dataplane/link", "control/config"), "control crate"),
            (("control/cli", "benches/api"), "benchmark"),
        ):
            [violation] = check_with_edges(edge)
            self.assertRegex(violation, f"^{edge[0]} -> {edge[1]}: .*{rule}$")

    def test_dependency_through_unlisted_crate_is_reported(self) -> None:
        [violation] = check_with_edges(("control/plane", "ffi/x"), ("ffi/x", "control/api"))
        self.assertIn("control/plane -> ffi/x -> control/api", violation)

    def test_missing_layer_crate_is_reported(self) -> None:
        self.assertIn("control/cli is in LAYERS, but is no crate", crates.check_layers({}))

    def test_graph_omits_dev_and_registry_dependencies(self) -> None:
        dependencies = [
            {"kind": None, "path": "/w/ffi/a"},
            {"kind": "build", "path": "/w/ffi/b"},
            {"kind": "dev", "path": "/w/ffi/c"},
            {"kind": None},
        ]
        package = {"manifest_path": "/w/control/cli/Cargo.toml", "dependencies": dependencies}
        graph = crates.build_graph({"workspace_root": "/w", "packages": [package]})
        self.assertEqual(graph, {"control/cli": ["ffi/a", "ffi/b"]})

    def test_client_must_not_link_dataplane(self) -> None:
        tree = "rnic-api v0.1.0 (/w/control/api)\nrnic-queues v0.1.0 (/w/dataplane/queues)\n"
        self.assertEqual(crates.check_client(tree), [])
        [violation] = crates.check_client(tree + "rnic-dpdk v0.1.0 (/w/ffi/dpdk) (*)\n")
        self.assertIn("rnic-dpdk", violation)

    def test_client_must_not_need_system_library(self) -> None:
        [violation] = crates.check_client("rnic-crc v0.1.0\nrnic-isal v0.1.0\n")
        self.assertIn("rnic-isal", violation)


class ModuleTests(unittest.TestCase):
    def find_cycles_with(self, b_source: str) -> list[str]:
        """Module `a` imports from `b`, whose source ends with `b_source`."""
        return find_cycles(
            {
                "lib.rs": "mod a; mod b; pub use a::{A, A as Alias, inner::*}; pub struct Root;",
                "a.rs": "pub mod inner; use crate::b::B; pub struct A; pub use inner::Inner;",
                "a/inner.rs": "use super::A; pub struct Inner;",
                "b.rs": f"pub struct B; {b_source}",
            }
        )

    def test_cycle_is_found_through_every_kind_of_path(self) -> None:
        for source in (
            "use crate::a::A;",
            "use super::{Root, a::{self, A}};",
            "use crate::a::DefinedByMacro;",
            "use crate::A;",
            "use crate::Alias;",
            "use crate::Inner;",
            "use super::*; fn f(_: A) {}",
            "fn f() { let _ = ('\"', crate::a::A::new(), '\"'); }",
            "mod child { use crate::a::inner::Inner; }",
            "#[cfg(test)] mod tests {} use crate::A;",
        ):
            with self.subTest(source):
                [cycle] = self.find_cycles_with(source)
                self.assertRegex(cycle, "^import cycle: a uses crate::b::B; b(::child)? uses ")

    def test_parents_comments_strings_and_tests_are_no_cycle(self) -> None:
        for source in (
            "use crate::Root;",
            "use other_crate::a::A; fn f(_: A) {}",
            "/// [`crate::A`]\nfn f() { /* crate::A */ }",
            'const S: [&str; 2] = ["crate::A \\" }", r#"" crate::A"#];',
            "#[cfg(test)] mod tests { use crate::A; }",
            "#[cfg(test)] mod tests; #[cfg(test)] use crate::A;",
        ):
            with self.subTest(source):
                self.assertEqual(self.find_cycles_with(source), [])

    def test_long_cycle_below_root_is_reported_once(self) -> None:
        files = {"lib.rs": "mod m;", "m/mod.rs": "mod x; mod y; mod z;"}
        for name, imported in ("xy", "yz", "zx"):
            files[f"m/{name}.rs"] = f"use super::{imported};"
        expected = "import cycle: m::x uses super::y; m::y uses super::z; m::z uses super::x"
        self.assertEqual(find_cycles(files), [expected])
