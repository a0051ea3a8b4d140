//! Statistics, connection reports and packet capture. Only the RNIC's owner may use them.

use std::collections::BTreeSet;
use std::thread;
use std::time::{Duration, Instant};

use rnic_protocol::{
    ConnectionReport, Frame, Inspect, QpReport, QpWait, Reply, Request, Result, Statistics,
};
use rnic_queues::QpId;

use super::Rnic;
use super::client::reply;

/// The sleep between reads of an empty capture buffer.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

impl Rnic {
    /// Returns the port and shard counters, each application's resource usage, and recent failures.
    pub fn statistics(&self) -> Result<Statistics> {
        self.0.control.query_statistics()
    }

    /// Lists all connections. One that opens or closes during the call may be omitted.
    pub fn connections(&self) -> Result<Vec<ConnectionReport>> {
        self.0.control.list_connections()
    }

    /// Lists all QPs, with their queue depths and what they are waiting for.
    pub fn queue_pairs(&self) -> Result<Vec<QpReport>> {
        let mut reports = Vec::<QpReport>::new();
        loop {
            let first = QpId(reports.last().map_or(0, |report| report.qp.0 + 1));
            let page = reply!(self.inspect(Inspect::QueuePairs(first)), QueuePairs(page));
            if page.is_empty() {
                break;
            }
            reports.extend(page);
        }
        let is_busy = |report: &QpReport| report.waiting_for == Some(QpWait::Response);
        if reports.iter().any(is_busy) {
            let connections = self.connections()?.into_iter();
            let blocked: BTreeSet<_> = (connections.filter(|it| it.window_closed))
                .filter_map(|it| it.qp)
                .collect();
            for report in &mut reports {
                if is_busy(report) && blocked.contains(&report.qp) {
                    report.waiting_for = Some(QpWait::Window);
                }
            }
        }
        Ok(reports)
    }

    /// Starts capturing all frames, including those of loopback connections.
    pub fn capture(&self) -> Result<Capture> {
        self.inspect(Inspect::StartCapture)?;
        Ok(Capture {
            rnic: self.clone(),
            lost: 0,
        })
    }

    fn inspect(&self, request: Inspect) -> Result<Reply> {
        self.0.call(Request::Inspect(request))
    }
}

/// A running capture.
pub struct Capture {
    rnic: Rnic,
    lost: u64,
}

impl Capture {
    /// Returns the next frames, or an empty vector after `timeout`.
    pub fn next(&mut self, timeout: Duration) -> Result<Vec<Frame>> {
        let start = Instant::now();
        loop {
            let (frames, lost) = reply!(
                self.rnic.inspect(Inspect::ReadCapture),
                Frames(frames, lost)
            );
            self.lost = lost;
            if !frames.is_empty() || start.elapsed() >= timeout {
                return Ok(frames);
            }
            thread::sleep(POLL_INTERVAL);
        }
    }

    /// The number of frames dropped because the capture buffer was full.
    pub fn lost(&self) -> u64 {
        self.lost
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        self.rnic
            .0
            .destroy_object(Request::Inspect(Inspect::StopCapture));
    }
}
