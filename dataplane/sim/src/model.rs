//! Random workloads between randomly configured RNICs, checked against a reference model.
//!
//! The invariants: every work request completes once and in order, every payload is correct, no
//! byte outside an MR changes, no byte changes after deregistration, and no resource leaks. A work
//! request may fail only on a connection that the injected fault affects.

mod flow;
mod memory;
mod parameters;
mod scenario;

pub use scenario::{Summary, run};
