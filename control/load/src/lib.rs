//! The load generator (`rnic load`) and the built-in target that it connects to.
//!
//! A [`Generator`] is created from [`Options`], and returns one [`Report`] for each message size.
//! [`serve`] creates the target, whose poll callbacks run on the shard threads.

mod buffer;
mod generator;
mod handshake;
mod options;
mod pattern;
mod report;
mod target;
mod units;
mod workload;

pub use generator::{Generator, Host};
pub use options::{Op, Options, parse_positive_duration};
pub use report::{Report, TABLE_HEADER, encode_interval_log, render_plot};
pub use target::{PollCallback, start_target};
