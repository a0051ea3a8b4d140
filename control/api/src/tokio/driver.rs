//! The task that polls a reactor's CQ for the futures that are waiting.
//!
//! `yield_now` resumes it when its worker has no other runnable task, or has run a batch of them.
//! So it polls when the runtime would otherwise sleep, and arms the CQ only once that stays empty.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::task::yield_now;

use super::reactor::{Activity, Reactor};
use crate::{Error, ErrorKind, Result};

/// How long the driver polls an empty CQ before it sleeps.
const SPIN_DURATION: Duration = Duration::from_micros(50);
/// How long it polls without yielding to other tasks and threads.
const YIELD_INTERVAL: Duration = Duration::from_micros(5);
const POLLS_PER_CLOCK_READ: usize = 16;

/// Holds no strong reference while it waits, so that it does not keep the RNIC running.
struct Driver(Weak<Reactor>);

/// Spawns the driver on the current runtime. It exits when `reactor` is dropped.
pub(super) fn spawn_driver(reactor: &Arc<Reactor>) -> Result<()> {
    let runtime = Handle::try_current().map_err(Error::invalid)?;
    let (driver, signal) = (Driver(Arc::downgrade(reactor)), reactor.signal.clone());
    runtime.spawn(async move {
        while driver.poll_until_idle().await.is_some() {
            signal.wait().await;
        }
    });
    Ok(())
}

impl Driver {
    /// Returns once the CQ is armed, or with `None` if the driver must exit.
    async fn poll_until_idle(&self) -> Option<()> {
        let mut idle_time = Duration::ZERO;
        while idle_time < SPIN_DURATION {
            let reactor = self.0.upgrade()?;
            match poll_for_interval(&reactor) {
                Ok(true) => idle_time = Duration::ZERO,
                Ok(false) => {
                    idle_time += YIELD_INTERVAL;
                    // The peer or the dataplane may be runnable on this core.
                    std::thread::yield_now();
                }
                Err(error) => {
                    reactor.fail(error);
                    return None;
                }
            }
            drop(reactor);
            yield_now().await;
        }
        self.0.upgrade().map(|reactor| reactor.prepare_to_sleep())
    }
}

/// Polls until a task has been woken, or for `YIELD_INTERVAL`. Returns whether there was traffic.
fn poll_for_interval(reactor: &Reactor) -> Result<bool> {
    let (mut start, mut has_had_traffic) = (None, false);
    loop {
        for _ in 0..POLLS_PER_CLOCK_READ {
            let Activity {
                has_traffic,
                has_woken_task,
            } = reactor.poll_cq()?;
            if has_woken_task {
                return Ok(true);
            }
            has_had_traffic |= has_traffic;
        }
        if start.get_or_insert_with(Instant::now).elapsed() >= YIELD_INTERVAL {
            return Ok(has_had_traffic);
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if let Some(reactor) = self.0.upgrade() {
            let reason = "the tokio runtime in which this `tokio::Rnic` was created has shut down";
            reactor.fail(Error::new(ErrorKind::NoDevice, reason));
        }
    }
}
