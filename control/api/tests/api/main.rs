//! The API on real threads, embedded and attached.

mod allocation;
mod attached;
mod examples;
mod flush;
#[cfg(feature = "tokio")]
mod futures;
mod panics;
mod safe;
mod srq_credit;
mod support;
mod waiting;
