//! A shard's connections on the kernel's TCP. It has them in addition to those of its [`Network`].
//!
//! The control plane opens every socket. This module finds those that have input.
//!
//! [`Network`]: super::Network

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use rnic_link::FaultParams;

use super::ShardTables;
use crate::CloseReason;
use crate::connection::{Connection, ConnectionUlp};
use crate::context::ShardContext;
use crate::llp::{InputGate, Llp, SocketContext, SocketLlp, TransmitStatus};
use crate::polled_set::{PolledRings, PolledSet};
use crate::scheduler::EntryIndex;
use crate::socket::{Poller, Socket, SocketParams};
use crate::time::Nanos;
use crate::transport::Transport;
use crate::{ConnId, Event};

/// Active sockets are polled once the shard has run this many iterations without sleeping. That
/// saves `epoll`'s work for each message, but costs two system calls for each sleep.
const MIN_POLLS_WITHOUT_SLEEP: u32 = 256;

/// While sockets are polled, this long passes after a call to the poller that finds no event. After
/// input on a polled socket twice as long does, so that the call seldom delays a completion.
const POLLER_INTERVAL: Nanos = 20_000;

/// The connections of a shard on the kernel's TCP.
pub struct SocketNetwork {
    context: Arc<SocketContext>,
    polled_sockets: PolledSet,
    polls_without_sleep: u32,
    next_poller_time: Nanos,
    is_local: bool,
}

impl SocketNetwork {
    /// For a shard in the dataplane. Of `faults`, a byte stream has `corrupt` and `delay`.
    pub fn new(poller: Box<dyn Poller>, params: SocketParams, faults: Option<FaultParams>) -> Self {
        let context = SocketContext::new(poller, params, faults, InputGate::Open);
        Self::from_context(context, false)
    }

    /// For a local shard, which reports [`Event::RingReleased`] for a socket too.
    pub fn new_local(poller: Box<dyn Poller>, params: SocketParams) -> Self {
        let context = SocketContext::new(poller, params, None, InputGate::ClosesAfterReply);
        Self::from_context(context, true)
    }

    fn from_context(context: SocketContext, is_local: bool) -> Self {
        Self {
            context: Arc::new(context),
            polled_sockets: PolledSet::new(),
            polls_without_sleep: 0,
            next_poller_time: 0,
            is_local,
        }
    }

    /// The descriptor that input makes readable during a sleep.
    pub(crate) fn get_readiness_fd(&self) -> RawFd {
        self.context.poller.as_fd().as_raw_fd()
    }

    /// Adds a connection, and schedules it. If that fails, the socket is reset.
    pub(crate) fn insert<L: Llp>(
        &self,
        tables: &mut ShardTables<L>,
        connection: Connection,
        socket: Arc<dyn Socket>,
    ) -> Result<EntryIndex, CloseReason> {
        let (id, max_count) = (connection.id(), tables.cx.params().max_connections);
        let is_full = tables.connections.len() >= max_count;
        let must_evict = is_full
            || id.incoming_shard().is_some()
                && tables.connections.pending_count()
                    >= self.context.poller.get_max_pending_count();
        if must_evict && !self.evict_oldest_pending(tables) && is_full {
            socket.request_reset();
            return Err(CloseReason::TooManyConnections);
        }
        let index = tables.scheduler.get_vacant_index();
        let llp = SocketLlp::new(socket, self.context.clone(), id, index);
        (tables.scheduler).insert(Transport::Socket(connection.with_socket(), Box::new(llp)));
        tables.connections.insert(id, index);
        Ok(index)
    }

    /// Returns false if no connection is pending. The next transmit burst removes the evicted one.
    fn evict_oldest_pending<L: Llp>(&self, tables: &mut ShardTables<L>) -> bool {
        while let Some(index) = tables.connections.pop_oldest_pending() {
            // Its setup may have completed earlier in this poll iteration.
            if let Some(connection) = tables.scheduler[index].get_connection()
                && !connection.is_established()
            {
                connection.reset(tables.cx, CloseReason::TooManyConnections);
                tables.scheduler.schedule(index);
                return true;
            }
        }
        false
    }

    /// Reports that the shard does not use the socket of `conn`.
    pub(crate) fn report_release(&self, cx: &mut ShardContext, conn: ConnId) {
        if self.is_local {
            cx.post_event(Event::RingReleased(conn));
        }
    }

    /// Runs one scheduling quantum, as [`Connection::serve`] does.
    #[inline(never)]
    pub(crate) fn serve(
        connection: &mut Connection,
        llp: &mut SocketLlp,
        cx: &mut ShardContext,
    ) -> Option<TransmitStatus> {
        let status = connection.serve(llp, &mut cx.now(), cx)?;
        connection.wait_for_stopped_rnic_peer();
        // The messages that the kernel has just accepted complete now.
        connection.update_credit(llp, cx);
        Some(
            match connection.has_new_work() || connection.has_closed_stream() {
                true => TransmitStatus::QuantumExpired,
                false => status,
            },
        )
    }

    /// Passes one burst of input to its connections, and schedules them. Returns true if there was any.
    #[inline(never)]
    pub(crate) fn receive<L: Llp>(&mut self, tables: &mut ShardTables<L>) -> bool {
        let (now, sockets) = (tables.cx.now(), &mut Sockets(tables));
        self.polls_without_sleep = self.polls_without_sleep.saturating_add(1);
        let mut is_busy = self.polled_sockets.poll(sockets, now);
        let poller_time = self.next_poller_time + Nanos::from(is_busy) * POLLER_INTERVAL;
        if now < poller_time && !self.polled_sockets.is_empty() {
            return is_busy;
        }
        self.next_poller_time = now + POLLER_INTERVAL;
        self.context.poller.poll(&mut |index, readiness| {
            let ShardTables { scheduler, cx, .. } = &mut *sockets.0;
            if let Some(Transport::Socket(connection, llp)) = scheduler.get_mut(index) {
                llp.handle_event(readiness, now);
                llp.read(&mut cx.now(), ConnectionUlp::new(connection, cx));
                scheduler.schedule(index);
                if self.polls_without_sleep >= MIN_POLLS_WITHOUT_SLEEP {
                    self.polled_sockets.try_insert(sockets, index, now);
                }
                (is_busy, self.next_poller_time) = (true, 0);
            }
        });
        is_busy
    }

    /// Makes all input wake the shard. Returns false if a connection has work.
    pub(crate) fn prepare_to_sleep<L: Llp>(&mut self, tables: &mut ShardTables<L>) -> bool {
        let ready_count = tables.scheduler.ready_count();
        self.polls_without_sleep = 0;
        self.polled_sockets.clear(&mut Sockets(tables));
        tables.scheduler.ready_count() == ready_count
    }
}

/// The sockets of a shard's entries, as a [`PolledSet`] sees them. The poller is their doorbell.
struct Sockets<'a, 'b, L>(&'a mut ShardTables<'b, L>);

impl<L: Llp> PolledRings for Sockets<'_, '_, L> {
    fn disable_doorbell(&mut self, index: EntryIndex) -> bool {
        match self.0.scheduler.get_mut(index) {
            Some(Transport::Socket(_, llp)) => llp.set_polled(true),
            _ => false,
        }
    }

    fn enable_doorbell(&mut self, index: EntryIndex) {
        if let Some(Transport::Socket(_, llp)) = self.0.scheduler.get_mut(index) {
            llp.set_polled(false);
            if llp.get_error().is_some() {
                self.0.scheduler.schedule(index);
            }
        }
    }

    fn poll_entry(&mut self, index: EntryIndex) -> bool {
        let ShardTables { scheduler, cx, .. } = &mut *self.0;
        let Some(Transport::Socket(connection, llp)) = scheduler.get_mut(index) else {
            return false;
        };
        let has_progress = llp.poll(cx.now(), ConnectionUlp::new(connection, cx));
        if has_progress {
            scheduler.schedule(index);
        }
        has_progress
    }
}
