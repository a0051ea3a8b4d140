//! The shard's calls into its [`SocketNetwork`].

use std::sync::Arc;

use super::Shard;
use crate::connection::Connection;
use crate::flow::Flow;
use crate::llp::Llp;
use crate::network::{Network, ShardTables, SocketNetwork};
use crate::scheduler::EntryIndex;
use crate::socket::Socket;
use crate::transport::Transport;
use crate::{CloseReason, ConnId, Event, PassiveOpen};

impl<N: Network> Shard<N> {
    /// Lets the shard run connections on the kernel's TCP. Call it before [`Self::list_readiness_fds`].
    pub fn set_socket_network(&mut self, sockets: SocketNetwork) {
        self.sockets = Some(Box::new(sockets));
    }

    /// Whether [`Self::set_socket_network`] has been called.
    pub fn has_socket_network(&self) -> bool {
        self.sockets.is_some()
    }

    /// Whether the peers' TCP has acknowledged all bytes of the shard's sockets.
    pub fn are_sockets_acknowledged(&self) -> bool {
        (self.scheduler.iter())
            .all(|(_, entry)| !matches!(entry, Transport::Socket(_, llp) if !llp.is_fully_acked()))
    }

    fn borrow_sockets(&mut self) -> Option<(&mut SocketNetwork, ShardTables<'_, N::Llp>)> {
        let tables = ShardTables {
            scheduler: &mut self.scheduler,
            connections: &mut self.connections,
            datagrams: &mut self.datagrams,
            cx: &mut self.cx,
        };
        Some((self.sockets.as_mut()?, tables))
    }

    #[inline(never)]
    pub(super) fn receive_from_sockets(&mut self) -> bool {
        (self.borrow_sockets()).is_some_and(|(sockets, mut tables)| sockets.receive(&mut tables))
    }

    pub(super) fn prepare_sockets_to_sleep(&mut self) -> bool {
        (self.borrow_sockets())
            .is_none_or(|(sockets, mut tables)| sockets.prepare_to_sleep(&mut tables))
    }

    pub(super) fn insert_socket(
        &mut self,
        connection: Connection,
        socket: Result<Arc<dyn Socket>, CloseReason>,
    ) -> Result<EntryIndex, CloseReason> {
        let (sockets, mut tables) = self.borrow_sockets().ok_or(CloseReason::NoDescriptor)?;
        sockets.insert(&mut tables, connection, socket?)
    }

    pub(super) fn accept_socket(&mut self, open: PassiveOpen, socket: Option<Arc<dyn Socket>>) {
        let (flow, remote) = (Flow::new(open.local, open.remote), open.remote);
        let connection = Connection::new_responder(&self.cx, open.conn, flow, open.listener);
        if let Err(reason) = self.insert_socket(connection, socket.ok_or(CloseReason::NoDescriptor))
        {
            self.cx.count_close(&reason);
            self.cx.post_event(Event::BadRequest { remote, reason });
            self.report_socket_release(open.conn);
        }
    }

    /// Lets the initiator `conn` read beyond the MPA Reply. Returns false if it has no socket.
    pub(super) fn open_socket_input(&mut self, conn: ConnId) -> bool {
        if let Some(index) = self.connections.find(conn)
            && let Transport::Socket(_, llp) = &mut self.scheduler[index]
        {
            llp.open_input();
            self.scheduler.schedule(index);
            return true;
        }
        false
    }

    pub(super) fn report_socket_release(&mut self, conn: ConnId) {
        if let Some(sockets) = &self.sockets {
            sockets.report_release(&mut self.cx, conn);
        }
    }
}
