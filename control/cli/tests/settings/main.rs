//! Every configuration key and command-line flag has a test that fails if the setting is ignored.
//!
//! Keys about time or the wire run in the simulator, configured from TOML. All others run in real
//! processes. `coverage` fails for a key or flag that has no test.

#[path = "../processes/environment.rs"]
#[allow(dead_code, reason = "shared with another test binary")]
mod environment;
#[path = "../common/process.rs"]
mod process;
#[path = "../../../../dataplane/sim/tests/protocol/support/mod.rs"]
#[allow(dead_code, unused_imports, reason = "shared with another test binary")]
mod support;

/// Defines tests, and lists in `COVERED` the keys and flags whose effect they show.
macro_rules! setting_tests {
    ($(#[covers($($setting:literal),+)] fn $name:ident() $body:block)+) => {
        pub const COVERED: &[&str] = &[$($($setting),+),+];
        $(#[test] fn $name() $body)+
    };
}

mod attach;
mod command_flags;
mod coverage;
mod dataplane;
mod faults;
mod load_flags;
mod mpa;
mod observe;
mod port;
mod rdma;
mod simulate;
mod target;
mod tcp;
