//! The connections in TIME-WAIT (RFC 9293 §3.6.1).
//!
//! An entry is polled when a segment arrives or an entry is added, so the table needs no timer.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;

use smoltcp::iface::Interface;

use super::TcpContext;
use crate::clock::Nanos;
use crate::segment::Segment;

/// Beyond this many entries, the oldest is dropped.
const MAX_ENTRY_COUNT: usize = 4096;

/// The local and the remote address.
pub(crate) type Addresses = (SocketAddr, SocketAddr);

/// A connection in TIME-WAIT.
pub(crate) trait TimeWaitEntry: Send {
    fn has_expired(&mut self, interface: &mut Interface, now: Nanos) -> bool;

    /// Whether `segment` opens a new incarnation of the connection (RFC 6191 §2).
    fn is_reopened_by(&self, segment: &Segment) -> bool;

    fn receive(&mut self, context: &mut TcpContext, segment: &Segment);
}

#[derive(Default)]
pub(crate) struct TimeWaitTable {
    entries: HashMap<Addresses, Box<dyn TimeWaitEntry>>,
    /// The keys in order of insertion, including those of removed entries.
    order: VecDeque<Addresses>,
}

impl TimeWaitTable {
    pub fn insert(
        &mut self,
        interface: &mut Interface,
        now: Nanos,
        addresses: Addresses,
        entry: impl TimeWaitEntry + 'static,
    ) {
        while let Some(&oldest) = self.order.front()
            && (self.order.len() >= MAX_ENTRY_COUNT
                || (self.entries.get_mut(&oldest)).is_none_or(|it| it.has_expired(interface, now)))
        {
            self.order.pop_front();
            self.entries.remove(&oldest);
        }
        self.order.push_back(addresses);
        self.entries.insert(addresses, Box::new(entry));
    }

    pub fn remove(&mut self, addresses: Addresses) -> Option<Box<dyn TimeWaitEntry>> {
        self.entries.remove(&addresses)
    }
}

/// Processes a segment that matches no [`crate::Connection`]. Returns false if it belongs to no
/// connection in TIME-WAIT either, or may open a new one.
pub fn receive_in_time_wait(
    context: &mut TcpContext,
    local: SocketAddr,
    remote: SocketAddr,
    segment: &Segment,
) -> bool {
    let Some(mut entry) = context.stack.time_wait.remove((local, remote)) else {
        return false;
    };
    if entry.has_expired(&mut context.stack.interface, context.now) || entry.is_reopened_by(segment)
    {
        return false;
    }
    entry.receive(context, segment);
    (context.stack.time_wait.entries).insert((local, remote), entry);
    true
}
