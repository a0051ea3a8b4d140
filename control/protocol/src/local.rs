//! The control of a local shard, which runs in an attached program and carries its connections to
//! the RNIC's other programs. It reports [`ShardEvent`]s, which are untrusted input.

use std::os::fd::OwnedFd;

use rnic_queues::{Access, QpId};
pub use rnic_shard::Event as ShardEvent;
use rnic_shard::{
    ConnectionCommand, DatagramCommand, LinkPeer, PassiveOpen, PeerId, QpCommand, RingCommand,
};
use serde::{Deserialize, Serialize};

/// The number of STags in each [`Reply::Stags`](crate::Reply::Stags).
pub const STAG_BATCH_SIZE: usize = 256;

/// A command for a local shard. It has taken effect when a later reply reaches its caller.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum LocalCommand {
    /// Gives the shard a QP, which has these remote access flags.
    Qp(QpId, Access, QpCommand),
    /// Changes a connection or its QP.
    Connection(ConnectionCommand),
    /// Changes the rings.
    Ring(RingCommand),
    /// Adds a peer. Its descriptors are the memory of both doorbells, and a wakeup socket.
    AddPeer(PeerId),
    /// Adds the segment with this index, whose descriptor accompanies it.
    AddSegment(PeerId, u32),
    /// For the datagram router.
    Datagram(DatagramCommand),
    /// Adds a ring for datagrams. Its descriptors are the ring's memory and a wakeup socket.
    AddDatagramLink(PeerId, LinkPeer),
    /// Like `Qp`, for an active open on the socket whose descriptor accompanies it.
    ConnectSocket(QpId, Access, QpCommand),
    /// Starts a passive open on the socket whose descriptor accompanies it.
    AcceptSocket(PassiveOpen),
}

/// The receiver of a local shard's commands.
pub trait LocalShardSink: Send + Sync {
    /// Delivers a command, in order with the application's events and replies. It must not block.
    fn send_command(&self, command: LocalCommand, descriptors: Vec<OwnedFd>);
}
