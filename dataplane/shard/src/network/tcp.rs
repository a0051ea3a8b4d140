//! The network of a shard in the dataplane: our TCP on a link.

mod flow_table;

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use rnic_link::{Link, Packet, Transmitter};
use rnic_queues::Wake;
use rnic_tcp::{TcpContext, TcpParams};

use super::{Network, ShardTables};
use crate::connection::Connection;
use crate::context::ShardContext;
use crate::flow::Flow;
use crate::llp::TcpLlp;
use crate::scheduler::EntryIndex;
use crate::time::Nanos;
use crate::{CloseReason, Command, ShardReport, TcpCommand};
use flow_table::FlowTable;

/// TCP on one queue of a port, and on loopback.
pub struct TcpNetwork {
    link: Link,
    flows: FlowTable,
    /// The link's route epoch when unresolved entries were last retried.
    route_epoch: u32,
    has_port: bool,
}

impl TcpNetwork {
    /// `seed` must be secret, because it determines TCP sequence numbers and ephemeral ports.
    pub fn new(link: Link, has_port: bool, params: &TcpParams, seed: [u8; 32]) -> Self {
        Self {
            link,
            flows: FlowTable::new(params, seed),
            route_epoch: 0,
            has_port,
        }
    }

    #[cold]
    fn retry_unresolved(&mut self, tables: &mut ShardTables<TcpLlp>) {
        self.route_epoch = self.link.tx().route_epoch();
        tables.scheduler.schedule_unresolved();
    }
}

impl Network for TcpNetwork {
    type Llp = TcpLlp;

    fn set_waker(&mut self, wake: Arc<dyn Wake>) {
        self.link.set_waker(move || wake.wake());
    }

    #[inline(always)]
    fn borrow_io(&mut self, now: Nanos) -> TcpContext<'_> {
        self.flows.borrow_io(self.link.tx(), now)
    }

    #[inline]
    fn get_transmitter(&mut self) -> Option<&mut Transmitter> {
        Some(self.link.tx())
    }

    fn connect(
        &mut self,
        tables: &mut ShardTables<TcpLlp>,
        flow: Flow,
        create_connection: impl FnOnce(&ShardContext, Flow) -> Connection,
    ) -> Result<EntryIndex, CloseReason> {
        let (flow, llp) = self.flows.connect(&mut self.link, tables, flow)?;
        let connection = create_connection(tables.cx, flow);
        Ok(self.flows.insert(tables, connection, llp))
    }

    fn remove(&mut self, tables: &mut ShardTables<TcpLlp>, index: EntryIndex) {
        self.flows.remove(self.link.tx(), tables, index);
    }

    fn execute_command(&mut self, _: &mut ShardTables<TcpLlp>, command: Command) {
        let command = match command {
            Command::Tcp(command) => command,
            Command::CloseAll => return *self.flows.listeners_mut() = Default::default(),
            _ => return,
        };
        match command {
            TcpCommand::Listen {
                id,
                address,
                v6_only,
            } => self.flows.listeners_mut().add(id, address, v6_only),
            TcpCommand::Unlisten(id) => self.flows.listeners_mut().remove(id),
            TcpCommand::AcceptDatagrams => self.link.accept_datagrams(),
            TcpCommand::Capture(capture) => self.link.set_capture(capture),
        }
    }

    #[inline(always)]
    fn flush(&mut self) -> bool {
        self.link.tx().flush()
    }

    #[inline(always)]
    fn receive(&mut self, tables: &mut ShardTables<TcpLlp>) -> bool {
        let packet_count = (self.link).receive(tables.cx.time(), |tx, packet| match packet {
            Packet::Tcp {
                local,
                remote,
                ip,
                tcp_offset,
            } => (self.flows).handle_segment(tx, tables, Flow { local, remote }, ip, tcp_offset),
            Packet::TooBig {
                local,
                remote,
                sequence,
                mtu,
            } => {
                let flow = Flow { local, remote };
                (self.flows).handle_packet_too_big(tables, flow, sequence, mtu);
            }
            Packet::Datagram { ip, udp_offset, .. } => {
                (tables.datagrams).receive_packet(tables.scheduler, tables.cx, ip, udp_offset);
            }
        });
        let has_new_routes = self.link.tx().route_epoch() != self.route_epoch;
        if has_new_routes {
            self.retry_unresolved(tables);
        }
        packet_count > 0 || has_new_routes
    }

    fn deadline(&self) -> Option<Duration> {
        self.link.deadline()
    }

    fn prepare_to_sleep(&mut self, _: &mut ShardTables<TcpLlp>) -> bool {
        self.link.prepare_to_sleep()
    }

    fn list_readiness_fds(&self) -> Option<Vec<RawFd>> {
        let fds: Vec<_> = self.link.readiness_fds().collect();
        (!self.has_port || !fds.is_empty()).then_some(fds)
    }

    fn fill_report(&self, report: &mut ShardReport) {
        let to_entry = |(label, count): (&str, u64)| (label.to_owned(), count);
        let link = self.link.counters();
        let link_counts = [
            ("received", link.received),
            ("received_bytes", link.received_bytes),
            ("sent", link.sent),
            ("sent_bytes", link.sent_bytes),
            ("local", link.local),
            ("handed_over", link.handed_over),
            ("to_kernel", link.to_kernel),
            ("from_kernel", link.from_kernel),
        ];
        report.link.extend(link_counts.map(to_entry));
        let drops = link.drops().chain(self.flows.get_drop_counts());
        report.drops.extend(drops.map(to_entry));
        let retransmissions = self.flows.get_retransmission_counts().into_iter();
        report.retransmissions.extend(retransmissions.map(to_entry));
    }
}
