//! The generator's poll loop, and its watchdog.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use indicatif::ProgressBar;

use super::connector::Connector;
use super::meter::{Limits, Meter};
use super::progress::create_progress_bar;
use super::source::OperationSource;
use super::traffic::Traffic;
use crate::workload::Workload;

/// Without a rate, the clock is read after a completion or after this many empty polls.
const MAX_EMPTY_POLLS: u32 = 16;
/// The interval between checks of connection events, the stop flag and the timeout.
const CHECK_INTERVAL_NS: u64 = 10_000_000;
/// The number of watchdog checks between progress bar updates.
const CHECKS_PER_REDRAW: u64 = 25;
const BAR_STEPS: u64 = 1000;

/// A warmup or a measurement. It starts and ends with no operation in flight.
pub struct Phase {
    name: String,
    /// The payload bytes that may be transferred before the first confirmation.
    max_bytes_in_flight: usize,
    pub meter: Meter,
    pub probe_meter: Meter,
}

impl Phase {
    pub fn new(name: &str, workload: &Workload, limits: Limits) -> Self {
        Self {
            name: format!("{name}: {}", workload.format_title()),
            max_bytes_in_flight: workload.size
                * workload.depth as usize
                * workload.connections as usize,
            meter: Meter::new(limits),
            probe_meter: Meter::new(Limits::default()),
        }
    }

    pub fn run(
        &mut self,
        connector: &mut Connector,
        source: &mut impl OperationSource,
        probe: Option<&mut Traffic>,
    ) -> Result<()> {
        tracing::debug!("{}", self.name);
        let result = self.poll_until_done(connector, source, probe);
        result.map_err(|error| connector.resolve_close_reason(error))
    }

    fn poll_until_done(
        &mut self,
        connector: &mut Connector,
        source: &mut impl OperationSource,
        mut probe: Option<&mut Traffic>,
    ) -> Result<()> {
        let mut watchdog =
            Watchdog::new(&self.name, connector.get_timeout(self.max_bytes_in_flight));
        let (meter, probe_meter) = (&mut self.meter, &mut self.probe_meter);
        let epoch = Instant::now();
        let mut now = 0;
        loop {
            meter.set_time(now);
            source.advance(meter, connector)?;
            if let Some(probe) = &mut probe {
                if meter.has_stopped() {
                    probe_meter.stop();
                }
                probe_meter.set_time(now);
                probe.advance(probe_meter, connector)?;
            }
            if meter.has_stopped() && meter.in_flight() + probe_meter.in_flight() == 0 {
                return Ok(());
            }
            if now >= watchdog.next_check {
                watchdog.check(now, meter, probe_meter, connector)?;
            }

            let mut remaining_polls = if meter.is_paced() { 1 } else { MAX_EMPTY_POLLS };
            loop {
                connector.run_poll_callbacks();
                let has_completions =
                    source.poll()? | probe.as_mut().map_or(Ok(false), |probe| probe.poll())?;
                if has_completions {
                    break;
                }
                remaining_polls -= 1;
                if remaining_polls == 0 {
                    connector.yield_cpu();
                    break;
                }
            }
            now = epoch.elapsed().as_nanos() as u64;
        }
    }
}

/// Periodically checks for disconnects, a stop request and a timeout, and updates the progress bar.
struct Watchdog {
    next_check: u64,
    check_count: u64,
    timeout: Duration,
    /// The number of confirmed operations at `last_progress`.
    confirmed_count: u64,
    /// The last check at which an operation had been confirmed or none was in flight.
    last_progress: u64,
    bar: ProgressBar,
}

impl Watchdog {
    fn new(name: &str, timeout: Duration) -> Self {
        Self {
            next_check: CHECK_INTERVAL_NS,
            check_count: 0,
            timeout,
            confirmed_count: 0,
            last_progress: 0,
            bar: create_progress_bar(name, BAR_STEPS),
        }
    }

    #[cold]
    fn check(
        &mut self,
        now: u64,
        meter: &mut Meter,
        probe: &Meter,
        connector: &mut Connector,
    ) -> Result<()> {
        self.next_check = now + CHECK_INTERVAL_NS;
        connector.check_connections()?;
        if connector.is_stopping() {
            meter.stop();
        }
        let confirmed_count = meter.latency.len();
        let is_draining_probe = meter.has_stopped() && probe.in_flight() > 0;
        if confirmed_count != self.confirmed_count || (meter.in_flight() == 0 && !is_draining_probe)
        {
            (self.confirmed_count, self.last_progress) = (confirmed_count, now);
        }
        ensure!(
            Duration::from_nanos(now - self.last_progress) < self.timeout,
            "timed out: the target at {} confirmed no operation for {:.1?}",
            connector.target(),
            self.timeout
        );
        self.check_count += 1;
        if self.check_count.is_multiple_of(CHECKS_PER_REDRAW) && !self.bar.is_hidden() {
            let rate = confirmed_count as f64 * 1e9 / now as f64;
            self.bar
                .set_position((meter.progress() * BAR_STEPS as f64) as u64);
            self.bar.set_message(format!("{rate:.0} ops/s"));
        }
        Ok(())
    }
}
