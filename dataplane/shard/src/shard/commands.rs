//! The execution of the control plane's commands.

use std::sync::Arc;

use rnic_qp::{EngineContext, QueuePair};
use rnic_queues::{QpId, QpSpec};

use super::{Shard, report};
use crate::connection::{Connection, QpUpdate};
use crate::context::ShardContext;
use crate::flow::Flow;
use crate::network::Network;
use crate::qp_registry::QpOwner;
use crate::scheduler::EntryIndex;
use crate::socket::Socket;
use crate::{
    CloseReason, Command, ConnId, ConnectionCommand, Event, QpCommand, QpDisposition, RingCommand,
    TcpCommand,
};

/// The maximum number of commands that one poll iteration executes.
const COMMAND_BURST_SIZE: u64 = 32;

impl<N: Network> Shard<N> {
    #[cold]
    pub(super) fn process_commands(&mut self) {
        let mut count = 0;
        while count < COMMAND_BURST_SIZE
            && let Some(command) = self.cx.mailbox().pop_command()
        {
            self.execute_command(command);
            count += 1;
        }
        self.cx.complete_commands(count);
    }

    pub(super) fn execute_command(&mut self, command: Command) {
        match command {
            Command::Qp(qp, command) => self.execute_qp_command(qp, command, None),
            Command::ConnectSocket(qp, command, socket) => {
                self.execute_qp_command(qp, command, Some(socket.ok_or(CloseReason::NoDescriptor)))
            }
            Command::AcceptSocket(open, socket) => self.accept_socket(open, socket),
            Command::Ring(RingCommand::OpenInput(conn)) if self.open_socket_input(conn) => {}
            Command::Connection(command) => self.execute_connection_command(command),
            Command::InstallStag(entry) => self.cx.memory_mut().insert(entry),
            Command::RevokeStag(index) => drop(self.cx.memory_mut().remove(index)),
            Command::AddDoorbell { app, doorbell } => self.cx.qps_mut().add_doorbell(app, doorbell),
            Command::RemoveDoorbell { app } => self.cx.qps_mut().remove_doorbell(app),
            Command::CloseAll => {
                let indexes: Vec<_> = self.scheduler.iter().map(|(index, _)| index).collect();
                for index in indexes {
                    self.update_entry(index, Connection::close);
                }
                let (network, tables) = &mut self.borrow_network();
                network.execute_command(tables, command);
            }
            Command::Barrier => {}
            Command::Datagram(command) => {
                let tx = self.network.get_transmitter();
                self.datagrams.execute_command(&mut self.cx, tx, command);
            }
            Command::AddDatagramLink(peer, end, wake) => self.datagrams.add_link(peer, *end, wake),
            Command::Report { token } => {
                let report = Box::new(report::create_shard_report(self));
                self.cx.post_event(Event::Report { token, report });
            }
            Command::ListConnections { token, start_index } => {
                let (connections, next) = report::list_connections(&self.scheduler, start_index);
                self.cx.post_event(Event::Connections {
                    token,
                    connections,
                    next,
                });
            }
            Command::Tcp(_)
            | Command::Ring(_)
            | Command::AddPeer { .. }
            | Command::AddSegment(..) => {
                if let Command::Tcp(TcpCommand::Capture(capture)) = &command {
                    self.cx.set_capture(capture.clone());
                }
                let (network, tables) = &mut self.borrow_network();
                network.execute_command(tables, command);
            }
        }
    }

    /// With a `socket`, an active open uses that and not the shard's network.
    fn execute_qp_command(
        &mut self,
        qp: QpSpec,
        command: QpCommand,
        socket: Option<Result<Arc<dyn Socket>, CloseReason>>,
    ) {
        match command {
            QpCommand::Connect {
                conn,
                local,
                remote,
                params,
            } => {
                let (flow, has_socket) = (Flow::new(local, remote), socket.is_some());
                let create_connection = |cx: &ShardContext, flow| {
                    Connection::new_initiator(cx, conn, flow, params, qp.clone())
                };
                let result = match socket {
                    Some(socket) => self.insert_socket(create_connection(&self.cx, flow), socket),
                    None => {
                        let (network, tables) = &mut self.borrow_network();
                        network.connect(tables, flow, create_connection)
                    }
                };
                let reason = match result {
                    Ok(index) if self.scheduler[index].is_closed() => return,
                    Ok(index) => return self.cx.qps_mut().insert_scheduled(&qp, index),
                    Err(reason) => reason,
                };
                // After `WrongShard`, the control plane repeats the command on the owner shard.
                if !matches!(reason, CloseReason::WrongShard(_)) {
                    self.cx.count_close(&reason);
                }
                self.cx.post_event(Event::Closed {
                    conn,
                    remote,
                    reason,
                    qp: QpDisposition::NotRetained,
                });
                if has_socket {
                    self.report_socket_release(conn);
                }
            }
            QpCommand::Accept { conn, params } => {
                if let Some(index) = self.connections.find(conn) {
                    self.update_entry(index, |connection, cx| {
                        connection.accept(cx, &params, qp);
                        if let Some(qp) = connection.get_qp() {
                            cx.qps_mut().insert_scheduled(qp, index);
                        }
                    });
                }
            }
            QpCommand::OpenUd(attributes) => {
                (self.datagrams.qps).open(&mut self.scheduler, &mut self.cx, qp, attributes)
            }
            QpCommand::SetError => {
                if !(self.datagrams.qps).set_error(&mut self.scheduler, &mut self.cx, qp.id) {
                    self.disconnect_qp(qp, QueuePair::set_error_state);
                }
            }
            QpCommand::MarkPeerUnreachable => {
                self.disconnect_qp(qp, QueuePair::mark_peer_unreachable)
            }
            QpCommand::WatchDoorbell if qp.send.has_unretired() => {
                self.cx.post_event(Event::Doorbell(qp.id));
            }
            QpCommand::WatchDoorbell => self.cx.qps_mut().watch_doorbell(&qp),
        }
    }

    fn execute_connection_command(&mut self, command: ConnectionCommand) {
        match command {
            ConnectionCommand::AcceptEcho { conn, params } => {
                self.update_connection(conn, |connection, _| connection.accept_as_echo(&params));
            }
            ConnectionCommand::Reject { conn, private_data } => {
                self.update_connection(conn, |connection, cx| {
                    connection.reject(cx, &private_data, CloseReason::Canceled);
                });
            }
            ConnectionCommand::Disconnect { conn, graceful } => {
                self.update_connection(conn, |connection, cx| match graceful {
                    true => connection.close(cx),
                    false => connection.abort(cx, CloseReason::ABORTED),
                });
            }
            ConnectionCommand::ModifyQp {
                qp,
                access,
                ord,
                retry,
            } => self.update_qp_connection(qp, |connection, _| {
                connection.modify_qp(QpUpdate { access, ord, retry });
            }),
            ConnectionCommand::DeselectSrq(qp, srq) => {
                self.update_qp_connection(qp, |connection, cx| connection.deselect_srq(cx, srq));
            }
            ConnectionCommand::ReleaseQp(qp) => {
                // Its last posts may have been left for a batch.
                self.finish_transmission();
                self.update_qp_connection(qp, |connection, cx| {
                    connection.abort(cx, CloseReason::QP_RELEASED);
                });
                self.datagrams.qps.remove(&mut self.scheduler, qp);
                self.cx.qps_mut().remove(qp);
            }
        }
    }

    /// Aborts the QP's connection if it has one, applies `update`, and retains the QP.
    fn disconnect_qp(&mut self, spec: QpSpec, update: fn(&mut QueuePair, &mut EngineContext)) {
        self.update_qp_connection(spec.id, |connection, cx| {
            connection.abort(cx, CloseReason::ABORTED);
        });
        let retained_qp = self.cx.qps_mut().remove(spec.id);
        let mut qp = retained_qp.unwrap_or_else(|| Box::new(QueuePair::new(spec)));
        self.cx.update_qp(&mut qp, update);
        self.cx.retain_disconnected_qp(qp);
    }

    /// Applies `update` to the connection in scheduler entry `index`, and schedules the entry.
    fn update_entry(
        &mut self,
        index: EntryIndex,
        update: impl FnOnce(&mut Connection, &mut ShardContext),
    ) {
        if let Some(connection) = self.scheduler[index].get_connection() {
            update(connection, &mut self.cx);
            self.scheduler.schedule(index);
        }
    }

    fn update_connection(
        &mut self,
        id: ConnId,
        update: impl FnOnce(&mut Connection, &mut ShardContext),
    ) {
        if let Some(index) = self.connections.find(id) {
            self.update_entry(index, update);
        }
    }

    fn update_qp_connection(
        &mut self,
        qp: QpId,
        update: impl FnOnce(&mut Connection, &mut ShardContext),
    ) {
        if let Some(QpOwner::Transport(index)) = self.cx.qps_mut().get_owner(qp) {
            self.update_entry(index, update);
        }
    }
}
