//! The gateway's path to other machines if it has no DPDK port: the kernel's UDP.
//!
//! A received datagram gets its IP and UDP headers back and enters the link's loopback queue, so
//! that captures, fault injection and validation are those of any port. The socket admits no local
//! source address, so the source shows whether a datagram has come from outside.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;

use rnic_link::Transmitter;
use rnic_queues::QpId;
use rnic_roce::packet::{self, MAX_UDP_PAYLOAD_LEN, MAX_UDP_PAYLOAD_OFFSET, UdpEnvelope};
use rnic_roce::{GSI_QP, Header};
use rnic_stats::DatagramDrop;

use super::{BURST_SIZE, Disposition, QpPrefix, STALL_TIMEOUT, drop_datagram};
use crate::context::ShardContext;
use crate::time::Nanos;

/// The kernel's UDP sockets for RoCEv2, which the control plane opens. No method blocks.
pub trait DatagramSocket: Send + Sync {
    /// Sends the UDP payload `payload`, from and to RoCEv2's port.
    fn send(&self, header: &Header, payload: &[u8]) -> io::Result<()>;

    /// Reads one UDP payload into `buffer`, and returns its length.
    fn receive(&self, buffer: &mut [u8]) -> Option<(UdpEnvelope, usize)>;

    /// Reverses one of the control plane's opens. The last call closes the sockets.
    fn release(&self);

    /// A descriptor that is readable while a datagram waits. It stays open with this object.
    fn readiness_fd(&self) -> RawFd;
}

pub(super) struct HostPort {
    socket: Arc<dyn DatagramSocket>,
    /// The number of opens that have not been released.
    open_count: usize,
    /// Those of them that are released once the closed links have been read.
    pending_release_count: usize,
    /// The applications that may exchange datagrams with other machines.
    exposed_prefixes: BTreeSet<QpPrefix>,
    /// Set from the first datagram that finds the socket's buffer full until one is sent.
    stall_deadline: Option<Nanos>,
    buffer: Vec<u8>,
}

impl HostPort {
    pub fn new(socket: Arc<dyn DatagramSocket>) -> Self {
        Self {
            socket,
            open_count: 0,
            pending_release_count: 0,
            exposed_prefixes: BTreeSet::new(),
            stall_deadline: None,
            buffer: vec![0; MAX_UDP_PAYLOAD_OFFSET + MAX_UDP_PAYLOAD_LEN],
        }
    }

    pub fn readiness_fd(&self) -> RawFd {
        self.socket.readiness_fd()
    }

    pub fn retain_socket(&mut self) {
        self.open_count += 1;
    }

    pub fn request_release(&mut self) {
        self.pending_release_count += 1;
    }

    /// Call while no closed link has input.
    pub fn finish_releases(&mut self) {
        for _ in 0..std::mem::take(&mut self.pending_release_count) {
            self.open_count -= 1;
            self.socket.release();
        }
    }

    pub fn set_exposed(&mut self, prefix: QpPrefix, is_exposed: bool) {
        match is_exposed {
            true => self.exposed_prefixes.insert(prefix),
            false => self.exposed_prefixes.remove(&prefix),
        };
    }

    /// Whether `qp` may exchange datagrams with other machines. The control plane filters QP 1's.
    pub fn is_exposed(&self, qp: QpId) -> bool {
        self.open_count > 0
            && (qp == GSI_QP || self.exposed_prefixes.contains(&QpPrefix::from_qp(qp)))
    }

    /// Sends a datagram, whose header is valid, to another machine.
    pub fn send(
        &mut self,
        cx: &mut ShardContext,
        tx: &mut Transmitter,
        header: &Header,
        payload: &[u8],
    ) -> Disposition {
        if !self.is_exposed(header.source_qp) {
            return drop_datagram(cx, DatagramDrop::NoRoute);
        }
        let ip = &mut self.buffer[..packet::get_len(header, payload.len())];
        let udp_payload = packet::encode_for_socket(header, payload, ip);
        let Err(error) = self.socket.send(header, udp_payload) else {
            self.stall_deadline = None;
            tx.record_socket_packet(header.source, ip);
            return Disposition::Consumed;
        };
        let now = cx.now();
        let cause = match error.kind() {
            io::ErrorKind::WouldBlock
                if now < *self.stall_deadline.get_or_insert(now + STALL_TIMEOUT) =>
            {
                return Disposition::Blocked;
            }
            io::ErrorKind::WouldBlock => DatagramDrop::QueueFull,
            io::ErrorKind::FileTooLarge => DatagramDrop::TooLong,
            _ => DatagramDrop::NoRoute,
        };
        drop_datagram(cx, cause)
    }

    /// Moves a burst from the socket to the link. Returns true if there was any datagram.
    pub fn receive(&mut self, cx: &mut ShardContext, tx: &mut Transmitter) -> bool {
        let mut count = 0;
        while self.open_count > 0
            && count < BURST_SIZE
            && tx.can_deliver_socket_packet()
            && let Some((envelope, len)) =
                (self.socket).receive(&mut self.buffer[MAX_UDP_PAYLOAD_OFFSET..])
        {
            count += 1;
            if cx.params().datagram.is_local(envelope.source) {
                drop_datagram(cx, DatagramDrop::Forged);
            } else {
                let buffer = &mut self.buffer[..MAX_UDP_PAYLOAD_OFFSET + len];
                let ip = packet::restore_headers(&envelope, buffer);
                tx.deliver_socket_packet(envelope.source, ip);
            }
        }
        count > 0
    }
}
