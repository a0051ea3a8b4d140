//! In-memory ports.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use smoltcp::wire::TcpPacket;

use crate::device::{
    BURST_SIZE, Device, DeviceRx, DeviceTx, Port, PortCapabilities, RxChecksum, TcpOffload,
    TxBuffer, TxFrame,
};
use crate::ip::IpPacket;
use crate::params::LinkParams;

/// The capacity of each receive and transmit ring, in frames.
pub const RING_SIZE: usize = 1024;
/// Few enough that a bulk transfer runs out of them.
const TX_BUFFER_COUNT: usize = 2;

/// Returns parameters with one address, such as `"192.0.2.1/24"`.
///
/// # Panics
/// If `address` is not an IP address with a prefix length.
pub fn create_params(address: &str, shard_count: usize) -> LinkParams {
    LinkParams {
        shard_count,
        addresses: vec![address.parse().expect("an address with a prefix length")],
        ..LinkParams::default()
    }
}

/// The capabilities of a port with checksum offload and TSO. Ports from this module implement both.
pub fn tso_capabilities() -> PortCapabilities {
    PortCapabilities {
        tcp_checksum_offload: true,
        max_tso_packet_len: u16::MAX.into(),
        ..PortCapabilities::default()
    }
}

/// Creates two single-queue ports connected back to back. A full ring applies backpressure and
/// drops nothing.
pub fn create_port_pair() -> (Port, Port) {
    let (forward, reverse) = (Ring::default(), Ring::default());
    let create_endpoint = |last, rx: &Ring, tx: &Ring| {
        create_port_with_queues([2, 0, 0, 0, 0, last], vec![create_device(rx, tx)])
    };
    (
        create_endpoint(1, &reverse, &forward),
        create_endpoint(2, &forward, &reverse),
    )
}

/// Creates a port with `queues` queue pairs, and the wire side of each.
pub fn create_port(mac: [u8; 6], queues: usize) -> (Port, Vec<Wire>) {
    let wires: Vec<_> = (0..queues).map(|_| Wire::default()).collect();
    let queues = wires
        .iter()
        .map(|wire| create_device(&wire.rx_ring, &wire.tx_ring));
    (create_port_with_queues(mac, queues.collect()), wires)
}

/// The network side of a queue pair, through which a test injects and collects frames.
#[derive(Clone, Default)]
pub struct Wire {
    rx_ring: Ring,
    tx_ring: Ring,
}

impl Wire {
    /// Enqueues `frame` on the receive ring. Returns false if the ring is full.
    pub fn inject(&self, frame: &[u8]) -> bool {
        self.inject_with_status(frame, RxChecksum::Unchecked)
    }

    /// Like [`Self::inject`], with the checksum status that the port reports.
    pub fn inject_with_status(&self, frame: &[u8], checksum_status: RxChecksum) -> bool {
        let mut ring = self.rx_ring.lock();
        let fits = ring.frames.len() < RING_SIZE;
        if fits {
            let mut copy = ring.free_buffers.pop().unwrap_or_default();
            copy.clear();
            copy.extend_from_slice(frame);
            ring.frames.push_back((copy, checksum_status));
        }
        fits
    }

    /// Dequeues the oldest transmitted frame.
    pub fn take(&self) -> Option<Vec<u8>> {
        self.tx_ring
            .lock()
            .frames
            .pop_front()
            .map(|(frame, _)| frame)
    }

    /// The number of packets that the port has segmented.
    pub fn tso_packet_count(&self) -> u64 {
        self.tx_ring.lock().tso_packet_count
    }

    /// Sets the link state. Frames transmitted while the link is down are dropped.
    pub fn set_link(&self, up: bool) {
        let mut ring = self.tx_ring.lock();
        ring.link_up_count += u32::from(up && ring.is_link_down);
        ring.is_link_down = !up;
    }
}

#[derive(Default)]
struct RingState {
    frames: VecDeque<(Vec<u8>, RxChecksum)>,
    free_buffers: Vec<Vec<u8>>,
    is_link_down: bool,
    link_up_count: u32,

    tso_packet_count: u64,
}

#[derive(Clone, Default)]
struct Ring(Arc<Mutex<RingState>>);

impl Ring {
    fn lock(&self) -> MutexGuard<'_, RingState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn create_port_with_queues(mac: [u8; 6], queues: Vec<Device>) -> Port {
    Port {
        mac,
        capabilities: PortCapabilities::default(),
        queues,
        kernel: None,
    }
}

fn create_device(rx: &Ring, tx: &Ring) -> Device {
    let rx = MemoryRx {
        ring: rx.clone(),
        burst: Vec::with_capacity(BURST_SIZE),
    };
    let tx = MemoryTx {
        ring: tx.clone(),
        reserved: Vec::new(),
        buffer_users: Arc::default(),
    };
    Device::new(rx, tx)
}

struct MemoryRx {
    ring: Ring,
    burst: Vec<(Vec<u8>, RxChecksum)>,
}

impl DeviceRx for MemoryRx {
    fn receive(&mut self, on_packet: &mut dyn FnMut(&mut [u8], RxChecksum)) -> usize {
        let mut ring = self.ring.lock();
        if ring.frames.is_empty() && self.burst.is_empty() {
            return 0;
        }
        ring.free_buffers
            .extend(self.burst.drain(..).map(|(frame, _)| frame));
        let count = ring.frames.len().min(BURST_SIZE);
        self.burst.extend(ring.frames.drain(..count));
        drop(ring);
        for (frame, checksum_status) in &mut self.burst {
            on_packet(frame, *checksum_status);
        }
        count
    }
}

struct MemoryTx {
    ring: Ring,
    reserved: Vec<u8>,
    /// Each `MemoryBuffer` holds a reference.
    buffer_users: Arc<()>,
}

struct MemoryBuffer {
    bytes: Vec<u8>,
    _user: Arc<()>,
}

impl Deref for MemoryBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl DerefMut for MemoryBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

impl TxBuffer for MemoryBuffer {}

impl DeviceTx for MemoryTx {
    fn count_free_slots(&mut self) -> usize {
        RING_SIZE.saturating_sub(self.ring.lock().frames.len())
    }

    fn reserve_buffer(&mut self, len: usize) -> Option<&mut [u8]> {
        if self.count_free_slots() == 0 {
            return None;
        }
        // Reserve enough for a standard frame, so that reuse does not reallocate.
        self.reserved
            .reserve(len.max(2048).saturating_sub(self.reserved.len()));
        self.reserved.resize(len, 0xDB);
        Some(&mut self.reserved)
    }

    fn commit(&mut self, frame: TxFrame) {
        let mut ring = self.ring.lock();
        if let Some(offload) = frame.offload.filter(|_| !ring.is_link_down) {
            ring.tso_packet_count += u64::from(offload.segment_size > 0);
            let frames = apply_offloads(&self.reserved[..frame.len], offload);
            (ring.frames).extend(frames.map(|frame| (frame, RxChecksum::Unchecked)));
        } else if !ring.is_link_down {
            let free_buffers = ring.free_buffers.pop().unwrap_or_default();
            let mut bytes = std::mem::replace(&mut self.reserved, free_buffers);
            bytes.truncate(frame.len);
            ring.frames.push_back((bytes, RxChecksum::Unchecked));
        }
    }

    fn commit_with_tail(&mut self, frame: TxFrame, tail: &[u8]) -> bool {
        self.reserved.extend_from_slice(tail);
        self.commit(frame);
        true
    }

    fn allocate_buffer(&mut self) -> Option<Box<dyn TxBuffer>> {
        let has_free_buffer = Arc::strong_count(&self.buffer_users) <= TX_BUFFER_COUNT;
        has_free_buffer.then(|| {
            Box::new(MemoryBuffer {
                bytes: vec![0xDB; 65_520],
                _user: self.buffer_users.clone(),
            }) as _
        })
    }

    fn flush(&mut self) -> bool {
        false
    }

    fn link_up_count(&self) -> Option<u32> {
        let ring = self.ring.lock();
        (!ring.is_link_down).then_some(ring.link_up_count)
    }
}

/// Applies TSO and checksum offload to `frame`, and returns the resulting frames.
fn apply_offloads(frame: &[u8], offload: TcpOffload) -> impl Iterator<Item = Vec<u8>> {
    let ip = usize::from(offload.l2_len);
    let tcp = ip + usize::from(offload.l3_len);
    let (headers, data) = frame.split_at(tcp + usize::from(frame[tcp + 12] >> 4) * 4);
    let size = match offload.segment_size {
        0 => frame.len(),
        size => size.into(),
    };
    (0..data.len().max(1)).step_by(size).map(move |offset| {
        let mut frame = [headers, &data[offset..data.len().min(offset + size)]].concat();
        let (field, length_start) = if offload.ipv6 { (4, tcp) } else { (2, ip) };
        let len = (frame.len() - length_start) as u16;
        frame[ip + field..][..2].copy_from_slice(&len.to_be_bytes());
        let mut segment = TcpPacket::new_unchecked(&mut frame[tcp..]);
        segment.set_seq_number(segment.seq_number() + offset);
        let mut packet = IpPacket::from_prefix(&mut frame[ip..]).expect("an IP header");
        packet.fill_payload_checksum(None);
        packet.fill_header_checksum();
        frame
    })
}
