//! The boundary between the scheduler and the transports.

use rnic_queues::QpSpec;

use crate::ConnectionReport;
use crate::connection::Connection;
use crate::context::ShardContext;
use crate::llp::{Llp, SocketLlp};
use crate::time::Nanos;
use crate::ud_transport::UdTransport;

/// The protocol state of one scheduled QP. An iWARP entry also exists before its connection has a
/// QP, and until its LLP connection is torn down.
// An explicit tag takes fewer instructions to match than a niche.
#[repr(u8)]
pub enum Transport<L> {
    Iwarp(Connection, L),
    /// The shard's datagram router serves it.
    Ud(UdTransport),
    /// iWARP on the kernel's TCP, which a shard of any network can have.
    Socket(Connection, Box<SocketLlp>),
}

impl<L: Llp> Transport<L> {
    /// Returns the connection, if the transport is connection-oriented.
    #[inline]
    pub fn get_connection(&mut self) -> Option<&mut Connection> {
        match self {
            Self::Iwarp(connection, _) | Self::Socket(connection, _) => Some(connection),
            Self::Ud(_) => None,
        }
    }

    #[inline]
    pub fn get_llp(&mut self) -> Option<&mut L> {
        match self {
            Self::Iwarp(_, llp) => Some(llp),
            Self::Ud(_) | Self::Socket(..) => None,
        }
    }

    /// Returns the parts of an entry that a network has inserted.
    #[inline(always)]
    pub fn expect_iwarp(&mut self) -> (&mut Connection, &mut L) {
        match self {
            Self::Iwarp(connection, llp) => (connection, llp),
            Self::Ud(_) | Self::Socket(..) => {
                unreachable!("a network refers only to the entries that it has inserted")
            }
        }
    }

    /// Returns the QP, if the transport is processing its send queue.
    #[inline]
    pub fn get_active_qp(&self) -> Option<&QpSpec> {
        match self {
            Self::Iwarp(connection, _) | Self::Socket(connection, _) => {
                connection.get_stream().map(|stream| stream.spec())
            }
            Self::Ud(transport) => transport.get_active_qp(),
        }
    }

    /// Whether a scheduling quantum would transmit new work.
    #[inline(always)]
    pub fn has_new_work(&self) -> bool {
        match self {
            Self::Iwarp(connection, _) | Self::Socket(connection, _) => connection.has_new_work(),
            Self::Ud(transport) => transport.has_new_work(),
        }
    }

    /// Whether a scheduling quantum would transmit more than an ACK.
    #[inline]
    pub fn has_urgent_output(&self) -> bool {
        match self {
            Self::Iwarp(connection, _) | Self::Socket(connection, _) => {
                connection.has_urgent_output()
            }
            Self::Ud(transport) => transport.has_new_work(),
        }
    }

    /// Updates the timers after a scheduling quantum, and returns the next deadline. Sends nothing.
    #[inline(always)]
    pub fn update_timers(&mut self, io: &L::Io<'_>, cx: &ShardContext) -> Nanos {
        match self {
            Self::Iwarp(connection, llp) => connection.update_timers(llp, io, cx),
            Self::Ud(transport) => transport.get_deadline(cx.now()),
            Self::Socket(connection, llp) => connection.update_timers(&**llp, &cx.now(), cx),
        }
    }

    /// Handles the expiry of the entry's timer. Returns the actual deadline if the timer was early.
    /// Otherwise returns `None`, and the entry must be scheduled.
    #[inline]
    pub fn handle_timer(&mut self, io: &mut L::Io<'_>, cx: &mut ShardContext) -> Option<Nanos> {
        match self {
            Self::Iwarp(connection, llp) => handle_iwarp_timer(connection, llp, io, cx),
            Self::Socket(connection, llp) => {
                handle_iwarp_timer(connection, &mut **llp, &mut cx.now(), cx)
            }
            Self::Ud(_) => None,
        }
    }

    /// Whether the entry has no open connection.
    pub fn is_closed(&self) -> bool {
        match self {
            Self::Iwarp(connection, _) | Self::Socket(connection, _) => connection.is_closed(),
            Self::Ud(_) => true,
        }
    }

    /// Whether the peer has acknowledged everything that was sent.
    pub fn is_fully_acked(&self) -> bool {
        match self {
            Self::Iwarp(_, llp) => llp.is_fully_acked(),
            Self::Socket(_, llp) => llp.is_fully_acked(),
            Self::Ud(_) => true,
        }
    }

    pub fn create_report(&self) -> Option<ConnectionReport> {
        match self {
            Self::Iwarp(connection, llp) => Some(connection.create_report(llp)),
            Self::Socket(connection, llp) => {
                let mut report = connection.create_report(&**llp);
                llp.query_info().fill_report(&mut report);
                Some(report)
            }
            Self::Ud(_) => None,
        }
    }
}

#[inline]
fn handle_iwarp_timer<L: Llp>(
    connection: &mut Connection,
    llp: &mut L,
    io: &mut L::Io<'_>,
    cx: &mut ShardContext,
) -> Option<Nanos> {
    let deadline = connection.get_deadline(llp, io, cx.now());
    // The deadline of an RNR wait is relative to the current time, so it never passes.
    if deadline > cx.now() && !connection.is_rnr_waiting() {
        return Some(deadline);
    }
    connection.handle_timeout(llp, io, cx);
    None
}
