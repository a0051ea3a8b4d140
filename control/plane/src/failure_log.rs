//! Records and logs the most recent connection failures.

use std::collections::VecDeque;
use std::fmt::Display;
use std::net::SocketAddr;
use std::time::Duration;

use rnic_protocol::{Activity, FailureRecord};
use rnic_queues::QpSpec;

const MAX_RECORDS: usize = 32;
/// A peer can cause failures at any rate, so each period has at most [`MAX_LOG_LINES`].
const RATE_LIMIT_PERIOD: Duration = Duration::from_secs(10);
const MAX_LOG_LINES: u64 = 10;

#[derive(Default)]
pub(crate) struct FailureLog {
    records: VecDeque<FailureRecord>,
    period_end: Duration,
    count_in_period: u64,
}

impl FailureLog {
    pub fn record_failure(
        &mut self,
        now: Duration,
        remote: SocketAddr,
        qp: Option<&QpSpec>,
        reason: &dyn Display,
    ) {
        if now >= self.period_end {
            (self.period_end, self.count_in_period) = (now + RATE_LIMIT_PERIOD, 0);
        }
        self.count_in_period += 1;
        match self.count_in_period {
            ..MAX_LOG_LINES => tracing::info!("connection with {remote}: {reason}"),
            MAX_LOG_LINES => tracing::info!(
                "suppressing connection failure messages for up to {RATE_LIMIT_PERIOD:?}; `rnic stat` counts the failures"
            ),
            _ => {}
        }
        if self.records.len() == MAX_RECORDS {
            self.records.pop_front();
        }
        if let Some(qp) = qp
            && let Some(instrumentation) = &qp.instrumentation
        {
            let cause = format!("QP {} with {remote}: {reason}", qp.id);
            Activity::new(instrumentation.activity.clone()).count_failed_connection(&cause);
        }
        let (app, qp) = qp.map(|qp| (qp.app, qp.id)).unzip();
        self.records.push_back(FailureRecord {
            at: now,
            remote,
            app,
            qp,
            cause: reason.to_string(),
        });
    }

    /// Returns the records, oldest first.
    pub fn list_records(&self) -> Vec<FailureRecord> {
        self.records.iter().cloned().collect()
    }
}
