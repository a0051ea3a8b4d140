//! The results of inspection requests: statistics, captured frames and management datagrams.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, SystemTime};

use rnic_queues::{AppId, QpId};
use rnic_stats::{ConnectionReport, ShardReport};
use serde::{Deserialize, Serialize};

use crate::queues::QpState;

/// The statistics of a whole RNIC. Only `failures` can contain an STag, a memory address or
/// payload.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Statistics {
    /// The time since the RNIC started.
    pub uptime: Duration,
    /// The port's statistics, or `None` without a port.
    pub port: Option<PortStatistics>,
    /// Each shard's counters.
    pub shards: Vec<ShardReport>,
    /// Each application's resource usage.
    pub applications: Vec<AppStatistics>,
    /// The most recent connection failures, oldest first.
    pub failures: Vec<FailureRecord>,
}

/// The state and counters of a port.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortStatistics {
    /// `port.kind` in the configuration.
    pub kind: String,
    /// `port.device` in the configuration.
    pub device: String,
    /// The maximum IP packet size in bytes.
    pub mtu: usize,
    /// Whether the link is up.
    pub link_up: bool,
    /// The device's packet, byte and drop counters, by name.
    pub counters: BTreeMap<String, u64>,
}

/// The resource usage of one application.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AppStatistics {
    /// The application's ID.
    pub id: AppId,
    /// The name that the application reported.
    pub name: String,
    /// The process ID.
    pub pid: u32,
    /// The number of PDs.
    pub pds: usize,
    /// The number of MRs.
    pub regions: usize,
    /// The total size of the MRs in bytes.
    pub region_bytes: u64,
    /// The number of MWs.
    pub windows: usize,
    /// The number of CQs.
    pub cqs: usize,
    /// The number of SRQs.
    pub srqs: usize,
    /// The number of QPs.
    pub qps: usize,
    /// The total size of the queues in bytes.
    pub queue_bytes: usize,
    /// The number of endpoints.
    pub endpoints: usize,
    /// The listening addresses.
    pub listeners: Vec<SocketAddr>,
}

/// A connection failure.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FailureRecord {
    /// The RNIC's uptime at the failure.
    pub at: Duration,
    /// The remote address.
    pub remote: SocketAddr,
    /// The application that owns `qp`.
    pub app: Option<AppId>,
    /// The connection's QP, if it had one.
    pub qp: Option<QpId>,
    /// The error message.
    pub cause: String,
}

/// A position in the list of all connections. The default is the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    /// The index of the shard.
    pub shard: usize,
    /// The first index in that shard's connection table.
    pub from: u32,
}

/// One page of the list of all connections.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConnectionPage {
    /// The connections. A page can be empty even if it is not the last.
    pub connections: Vec<ConnectionReport>,
    /// The start of the next page, or `None` after the last.
    pub next: Option<Cursor>,
}

/// What a QP is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum QpWait {
    /// An inbound message waits for the QP's own application to post a receive.
    Receive,
    /// A Send waits for the peer to post a receive.
    PeerReceive,
    /// The peer's QP has not reached RTR, or has not sent its RTR message.
    PeerRtr,
    /// The peer has not accepted the connection.
    Connection,
    /// The peer's flow control window is closed.
    Window,
    /// Work requests are in progress, which is also the case for a QP that is only busy.
    Response,
}

impl QpWait {
    /// The words that complete "waiting for".
    pub fn description(self) -> &'static str {
        match self {
            Self::Receive => "a receive to be posted",
            Self::PeerReceive => "the peer to post a receive",
            Self::PeerRtr => "the peer's RTR",
            Self::Connection => "the peer to accept",
            Self::Window => "the peer's window",
            Self::Response => "the peer's response",
        }
    }
}

/// The state and the queue depths of one QP.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QpReport {
    /// The QP number.
    pub qp: QpId,
    /// The application that owns it.
    pub app: AppId,
    /// Its state.
    pub state: QpState,
    /// The number of send work requests that are posted and have not completed.
    pub sends: u32,
    /// The capacity of its send queue.
    pub send_capacity: u32,
    /// The number of receives that are posted and unused, in its receive queue or SRQ.
    pub receives: u32,
    /// The capacity of that queue.
    pub receive_capacity: u32,
    /// The number of completions in its send CQ that have not been polled.
    pub send_cq_entries: u32,
    /// The same for its receive CQ.
    pub receive_cq_entries: u32,
    /// What it is waiting for, or `None` if it is idle.
    pub waiting_for: Option<QpWait>,
}

/// A captured frame.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Frame {
    /// The capture timestamp.
    pub time: SystemTime,
    /// The original length in bytes.
    pub length: usize,
    /// The captured bytes, starting with the Ethernet header.
    pub bytes: Vec<u8>,
}

/// A management datagram on QP 1.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Datagram {
    /// The local address.
    pub local: IpAddr,
    /// The remote address.
    pub remote: IpAddr,
    /// The payload.
    pub mad: Vec<u8>,
}
