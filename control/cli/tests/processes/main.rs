//! End-to-end tests of the `rnic` command: unprivileged processes on a memif link.

#[path = "../common/process.rs"]
mod process;

mod attach;
mod config_size;
mod demo;
mod environment;
mod inspect;
mod invalid_input;
mod link;
mod load;
mod logging;
mod shutdown;
