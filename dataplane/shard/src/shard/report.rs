//! Snapshots of a shard's statistics, for the control plane.

use super::Shard;
use crate::llp::Llp;
use crate::network::Network;
use crate::scheduler::Scheduler;
use crate::transport::Transport;
use crate::{ConnectionReport, ShardReport};

/// The number of scheduler indexes in one page of a listing. It bounds the delay to the poll loop.
const PAGE_SIZE: usize = 64;

pub(super) fn create_shard_report(shard: &Shard<impl Network>) -> ShardReport {
    let mut report = ShardReport {
        index: shard.cx.shard_index(),
        connections: shard.connections.len() as u64,
        polls: shard.poll_counts.iter().sum(),
        busy_polls: shard.poll_counts[1],
        drops: [("control_plane_behind".into(), shard.cx.backlog_drops())].into(),
        endings: (shard.cx.close_counts().iter())
            .map(|(&label, &count)| (label.into(), count))
            .collect(),
        engine: *shard.cx.counters(),
        ..ShardReport::default()
    };
    report.add_engine_drops(shard.cx.counters());
    shard.network.fill_report(&mut report);
    report
}

/// Returns the page that starts at `start_index`, and the start of the next page if there is one.
pub(super) fn list_connections(
    scheduler: &Scheduler<Transport<impl Llp>>,
    start_index: u32,
) -> (Vec<ConnectionReport>, Option<u32>) {
    let end_index = start_index as usize + PAGE_SIZE;
    let entries = (start_index as usize..end_index).filter_map(|index| scheduler.get(index));
    let next_index = (end_index < scheduler.capacity()).then_some(end_index as u32);
    (
        entries.filter_map(Transport::create_report).collect(),
        next_index,
    )
}
