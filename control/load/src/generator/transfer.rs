//! Untimed transfers that prepare connections for a measurement.

use std::time::Instant;

use anyhow::{Result, ensure};
use rnic_api::raw::{Cq, Payload, Qp, Remote, SendFlags, SendOp, SendWork, Sge};

use super::connector::{Connector, poll_cq};
use super::progress::create_progress_bar;

/// The maximum number of transfers in flight.
pub const MAX_CONCURRENT_TRANSFERS: usize = 4;

/// A Write, then a Read that confirms it.
pub struct Transfer<'a> {
    pub qp: &'a Qp,
    pub remote: Remote,
    pub write: Sge,
    pub read: Option<Sge>,
}

/// Runs all `transfers` to completion. No other work request may be outstanding on `cq`.
pub fn run_transfers<'a>(
    name: &str,
    mut transfers: impl ExactSizeIterator<Item = Transfer<'a>>,
    cq: &Cq,
    connector: &mut Connector,
) -> Result<()> {
    let bar = create_progress_bar(name, transfers.len() as u64);
    let mut in_flight = 0;
    let mut deadline = Instant::now();
    loop {
        while in_flight < MAX_CONCURRENT_TRANSFERS
            && let Some(next) = transfers.next()
        {
            let work = |op, flags| SendWork {
                wr_id: 0,
                op,
                flags,
            };
            let write = work(SendOp::Write(next.remote), SendFlags::empty());
            let read = work(SendOp::Read(next.remote), SendFlags::SIGNALED);
            // SAFETY: the SGEs are in a `Buffer`, which this thread does not access until this
            // function returns, and which is deregistered before it is freed.
            unsafe {
                next.qp.post_send(&write, Payload::Sges(&[next.write]))?;
                next.qp
                    .post_send(&read, Payload::Sges(next.read.as_slice()))?;
            }
            in_flight += 1;
            deadline =
                Instant::now() + connector.get_timeout(2 * in_flight * next.write.len as usize);
            bar.inc(1);
        }
        if in_flight == 0 {
            return Ok(());
        }
        connector.run_poll_callbacks();
        if !poll_cq(cq, |_| in_flight -= 1)
            .map_err(|error| connector.resolve_close_reason(error))?
        {
            ensure!(!connector.is_stopping(), "interrupted");
            ensure!(
                Instant::now() < deadline,
                "{name}: timed out waiting for a Read Response from {}",
                connector.target()
            );
            connector.yield_cpu();
        }
    }
}
