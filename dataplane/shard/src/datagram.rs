//! The routing of UD datagrams between a shard's QPs, its links and its port.
//!
//! A *link* is a ring to another shard. A local shard has one to each program that it exchanges
//! datagrams with, itself included, and one to the *gateway*: the dataplane's shard 0. The gateway
//! sends every datagram as a RoCEv2 packet, on the port, the kernel's UDP or loopback. It forwards each packet
//! that it receives to a QP of its own, to a link or to the control plane, which owns QP 1.
//!
//! The UD QP numbers of one application share a [`QpPrefix`]. It selects the link to send on, and
//! proves which application a datagram comes from.

mod groups;
mod host;
mod link;
mod link_table;
mod port;
mod qps;

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::Arc;

use rnic_link::Transmitter;
use rnic_queues::{RingEnd, Wake};
use rnic_roce::{GSI_QKEY, GSI_QP, Header, MAX_PAYLOAD_LEN, MULTICAST_QP, packet};
use rnic_stats::DatagramDrop;

use crate::Event;
use crate::context::ShardContext;
use crate::llp::TransmitStatus;
use crate::scheduler::{EntryIndex, Scheduler};
use crate::time::{NEVER, Nanos};
use crate::transport::Transport;
use crate::ud_transport::UdTransport;
use crate::{DatagramCommand, DatagramEvent, LinkPeer, QpPrefix};
use groups::GroupTable;
pub use host::DatagramSocket;
use host::HostPort;
use link_table::LinkTable;
use port::PortSender;
use qps::QpTable;

/// The maximum number of datagrams that one QP sends, or one link delivers, in a poll iteration.
const BURST_SIZE: usize = 32;
/// The maximum sleep interval while a datagram waits for space, a route or a receive WQE.
const RETRY_INTERVAL: Nanos = 200_000;
/// How long datagrams wait for space in a ring or a port that does not drain. Later ones are dropped.
const STALL_TIMEOUT: Nanos = 1_000_000_000;

/// The result of offering a datagram to its next hop.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Disposition {
    /// It has been sent, delivered or dropped.
    Consumed,
    /// Offer it again later.
    Blocked,
}

fn drop_datagram(cx: &mut ShardContext, cause: DatagramDrop) -> Disposition {
    cx.borrow_engine().counters.datagram_drops[cause as usize] += 1;
    Disposition::Consumed
}

/// The UD state of a shard. Each `tx` argument is the gateway's port, and `None` in a local shard.
#[derive(Default)]
pub struct DatagramRouter {
    /// Whether the shard has ever had a datagram command or a UD QP.
    is_active: bool,
    pub(crate) qps: QpTable,
    links: LinkTable,
    port: PortSender,
    groups: GroupTable,
    /// The QPs whose oldest datagram is blocked.
    blocked_qps: VecDeque<EntryIndex>,
    /// The payload that is being sent. It is allocated on first use.
    buffer: Option<Box<[u8; MAX_PAYLOAD_LEN]>>,
}

impl DatagramRouter {
    #[inline(always)]
    pub fn is_active(&self) -> bool {
        self.is_active
    }

    #[cold]
    pub fn execute_command(
        &mut self,
        cx: &mut ShardContext,
        tx: Option<&mut Transmitter>,
        command: DatagramCommand,
    ) {
        self.is_active = true;
        match command {
            DatagramCommand::CloseLinks(prefix) => self.links.close(prefix),
            DatagramCommand::UseGateway(prefix) => self.links.use_gateway(prefix),
            DatagramCommand::Attach(group, qp) => self.groups.attach(cx.now(), group, qp),
            DatagramCommand::Detach(group, qp) => self.groups.detach(group, qp),
            DatagramCommand::SendMad(header, mad) => {
                if let Some(tx) = tx
                    && self.port.send(cx, tx, &self.groups, &header, &mad) == Disposition::Blocked
                {
                    drop_datagram(cx, DatagramDrop::QueueFull);
                }
            }
            DatagramCommand::SetHostAddresses(addresses) => {
                cx.datagram_params_mut().host_addresses = addresses;
            }
            DatagramCommand::SetPortParams(params) => *cx.datagram_params_mut() = params,
            DatagramCommand::SetExposed(prefix, is_exposed)
                if let Some(host) = &mut self.port.host =>
            {
                host.set_exposed(prefix, is_exposed);
            }
            DatagramCommand::RetainSocket if let Some(host) = &mut self.port.host => {
                host.retain_socket()
            }
            DatagramCommand::ReleaseSocket if let Some(host) = &mut self.port.host => {
                host.request_release()
            }
            DatagramCommand::SetExposed(..)
            | DatagramCommand::RetainSocket
            | DatagramCommand::ReleaseSocket => {}
        }
    }

    /// Makes the gateway reach other machines through `socket`.
    pub fn set_socket(&mut self, socket: Arc<dyn DatagramSocket>) {
        self.port.host = Some(Box::new(HostPort::new(socket)));
    }

    /// The descriptor that a datagram from another machine makes readable, if there is a socket.
    pub fn readiness_fd(&self) -> Option<RawFd> {
        self.port.host.as_ref().map(|host| host.readiness_fd())
    }

    pub fn add_link(&mut self, peer: LinkPeer, end: RingEnd, wake: Arc<dyn Wake>) {
        self.is_active = true;
        self.links.insert(link::Link::new(peer, end, wake));
    }

    /// Runs one scheduling quantum of `transport`, which is in scheduler entry `index`.
    #[inline(never)]
    pub fn serve(
        &mut self,
        transport: &mut UdTransport,
        index: EntryIndex,
        cx: &mut ShardContext,
        mut tx: Option<&mut Transmitter>,
    ) -> TransmitStatus {
        self.is_active = true;
        transport.flush_if_failed(cx);
        let buffer = self
            .buffer
            .get_or_insert_with(|| Box::new([0; MAX_PAYLOAD_LEN]));
        for _ in 0..BURST_SIZE {
            let Some(outbound) = transport.load_next(cx, buffer) else {
                break;
            };
            let (header, payload) = (&outbound.header, &buffer[..outbound.len]);
            let disposition = match &mut tx {
                Some(tx) => self.port.send(cx, tx, &self.groups, header, payload),
                None => self.links.send(cx, header, payload),
            };
            if disposition == Disposition::Blocked {
                if !std::mem::replace(&mut transport.is_blocked, true) {
                    self.blocked_qps.push_back(index);
                }
                break;
            }
            transport.complete_send(cx, &outbound);
        }
        self.links.wake_peers();
        match transport.has_new_work() {
            true => TransmitStatus::QuantumExpired,
            false => TransmitStatus::Idle,
        }
    }

    /// Reads the links, and retries what is blocked. Returns true if any datagram made progress.
    #[inline(never)]
    pub fn poll<L>(
        &mut self,
        scheduler: &mut Scheduler<Transport<L>>,
        cx: &mut ShardContext,
        mut tx: Option<&mut Transmitter>,
    ) -> bool {
        let mut is_busy = match &mut tx {
            Some(tx) => {
                self.port.retry_queued(cx, tx)
                    | self.groups.send_due_report(cx.now(), tx)
                    | (self.links).poll(cx, |cx, header, payload| {
                        self.port.send(cx, tx, &self.groups, header, payload)
                    })
            }
            None => (self.links).poll(cx, |cx, header, payload| {
                self.qps.deliver(scheduler, cx, header, payload, true)
            }),
        };
        if let Some(host) = &mut self.port.host
            && let Some(tx) = &mut tx
        {
            if !self.links.has_closed_links() {
                host.finish_releases();
            }
            is_busy |= host.receive(cx, tx);
        }
        for _ in 0..self.blocked_qps.len() {
            if let Some(index) = self.blocked_qps.pop_front()
                && let Some(Transport::Ud(transport)) = scheduler.get_mut(index)
                && std::mem::take(&mut transport.is_blocked)
            {
                let sent_count = cx.counters().sent.datagrams;
                let status = self.serve(transport, index, cx, tx.as_deref_mut());
                let deadline = transport.get_deadline(cx.now());
                scheduler.arm_timer(index, deadline);
                scheduler.reschedule(index, status);
                is_busy |= cx.counters().sent.datagrams != sent_count;
            }
        }
        is_busy
    }

    /// Handles a RoCEv2 packet from the gateway's port or loopback.
    #[inline(never)]
    pub fn receive_packet<L>(
        &mut self,
        scheduler: &mut Scheduler<Transport<L>>,
        cx: &mut ShardContext,
        ip: &[u8],
        udp_offset: usize,
    ) {
        let Some((header, payload)) = packet::decode(ip, udp_offset) else {
            drop_datagram(cx, DatagramDrop::Malformed);
            return;
        };
        let host =
            (self.port.host.as_ref()).filter(|_| !cx.params().datagram.is_local(header.source));
        let mut forward = |cx: &mut ShardContext, destination_qp| {
            if host.is_some_and(|host| !host.is_exposed(destination_qp)) {
                drop_datagram(cx, DatagramDrop::NoQp);
                return;
            }
            let header = Header {
                destination_qp,
                ..header
            };
            if !self.links.forward(cx, &header, payload) {
                self.qps.deliver(scheduler, cx, &header, payload, false);
            }
        };
        match (header.destination_qp, header.destination.is_multicast()) {
            (MULTICAST_QP, true) if let Some(qps) = self.groups.get_qps(header.destination) => {
                qps.iter().for_each(|&qp| forward(cx, qp));
            }
            (_, true) => _ = drop_datagram(cx, DatagramDrop::NoQp),
            (GSI_QP, _) if header.qkey != GSI_QKEY => _ = drop_datagram(cx, DatagramDrop::Qkey),
            (GSI_QP, _) if cx.mailbox().is_backlogged() => cx.count_backlog_drop(),
            (GSI_QP, _) => cx.post_event(Event::Datagram(DatagramEvent::Mad(
                header,
                payload.to_vec(),
            ))),
            (qp, _) => forward(cx, qp),
        }
        self.links.wake_peers();
    }

    /// The time at which [`Self::poll`] must next be called if there is no wakeup.
    pub fn get_deadline(&self, now: Nanos) -> Nanos {
        match self.is_active {
            false => NEVER,
            true if !self.blocked_qps.is_empty()
                || self.links.is_blocked()
                || self.port.is_blocked() =>
            {
                now + RETRY_INTERVAL
            }
            true => self.links.trim_deadline().min(self.groups.deadline()),
        }
    }

    /// Requests a wakeup on input. Returns false if input is already pending.
    #[inline]
    pub fn prepare_to_sleep(&mut self) -> bool {
        !self.is_active || self.links.prepare_to_sleep()
    }

    /// Cancels the request of [`Self::prepare_to_sleep`].
    #[inline]
    pub fn clear_sleeping(&mut self) {
        if self.is_active {
            self.links.clear_sleeping();
        }
    }

    /// Whether every datagram whose WQE has completed has left the shard.
    pub fn is_drained(&self) -> bool {
        self.port.is_empty() && !self.links.has_input()
    }
}
