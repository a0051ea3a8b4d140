//! The boundary between a shard and the provider of its LLP connections.

mod ring;
mod socket;
mod tcp;

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use rnic_link::Transmitter;
use rnic_queues::Wake;

use crate::connection::Connection;
use crate::connection_table::ConnectionTable;
use crate::context::ShardContext;
use crate::datagram::DatagramRouter;
use crate::flow::Flow;
use crate::llp::Llp;
use crate::scheduler::{EntryIndex, Scheduler};
use crate::time::Nanos;
use crate::transport::Transport;
use crate::{CloseReason, Command, ConnId, ShardReport};
pub use ring::{PEER_MEMORY_LEN, RingNetwork};
pub use socket::SocketNetwork;
pub use tcp::TcpNetwork;

/// The parts of a shard that its network updates.
pub struct ShardTables<'a, L> {
    pub scheduler: &'a mut Scheduler<Transport<L>>,
    pub connections: &'a mut ConnectionTable,
    pub datagrams: &'a mut DatagramRouter,
    pub cx: &'a mut ShardContext,
}

impl<L> ShardTables<'_, L> {
    /// Adds a connection, and schedules it.
    pub fn insert(&mut self, connection: Connection, llp: L) -> EntryIndex {
        let id = connection.id();
        let index = self.scheduler.insert(Transport::Iwarp(connection, llp));
        self.connections.insert(id, index);
        index
    }

    pub fn remove(&mut self, index: EntryIndex) -> (Connection, L) {
        let Transport::Iwarp(connection, llp) = self.scheduler.remove(index) else {
            unreachable!("a network refers only to the entries that it has inserted");
        };
        self.connections.remove(connection.id());
        (connection, llp)
    }

    /// If the entry is a connection on a socket, removes and aborts it, and returns its ID.
    pub fn remove_socket(&mut self, index: EntryIndex) -> Option<ConnId> {
        if matches!(self.scheduler[index], Transport::Socket(..))
            && let Transport::Socket(connection, llp) = self.scheduler.remove(index)
        {
            self.connections.remove(connection.id());
            llp.abort(&mut self.cx.now());
            return Some(connection.id());
        }
        None
    }
}

/// Opens a shard's LLP connections, and finds those that have input. Only [`crate::Shard`] calls it.
pub trait Network: Send + 'static {
    /// One connection.
    type Llp: Llp + Send;

    /// Sets the target of wakeups that come from other threads of this process.
    fn set_waker(&mut self, _wake: Arc<dyn Wake>) {}

    /// Borrows the state that one call into an LLP connection needs.
    fn borrow_io(&mut self, now: Nanos) -> <Self::Llp as Llp>::Io<'_>;

    /// Returns the link's transmitter, if the network has a link.
    fn get_transmitter(&mut self) -> Option<&mut Transmitter> {
        None
    }

    /// Starts an active open for the connection that `create_connection` returns for the final flow.
    fn connect(
        &mut self,
        tables: &mut ShardTables<Self::Llp>,
        flow: Flow,
        create_connection: impl FnOnce(&ShardContext, Flow) -> Connection,
    ) -> Result<EntryIndex, CloseReason>;

    /// Removes a closed connection, and aborts its LLP connection.
    fn remove(&mut self, tables: &mut ShardTables<Self::Llp>, index: EntryIndex);

    /// Executes a command for this kind of network, and ignores any other.
    fn execute_command(&mut self, tables: &mut ShardTables<Self::Llp>, command: Command);

    /// Sends what a transmit burst has queued. Returns true if some of it did not fit.
    fn flush(&mut self) -> bool {
        false
    }

    /// Passes one burst of input to its connections, and schedules them. Returns true if there was any.
    fn receive(&mut self, tables: &mut ShardTables<Self::Llp>) -> bool;

    /// The time at which [`Self::receive`] must next be called if there is no wakeup.
    fn deadline(&self) -> Option<Duration> {
        None
    }

    /// Requests a wakeup on input. Returns false if input is already pending.
    fn prepare_to_sleep(&mut self, tables: &mut ShardTables<Self::Llp>) -> bool;

    /// Cancels the request of [`Self::prepare_to_sleep`].
    fn clear_sleeping(&mut self) {}

    /// The descriptors that input makes readable during a sleep, or `None` if some input causes no
    /// wakeup. They stay open while the network exists.
    fn list_readiness_fds(&self) -> Option<Vec<RawFd>>;

    /// Adds the network's counters to `report`.
    fn fill_report(&self, _report: &mut ShardReport) {}
}
