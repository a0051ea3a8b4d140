//! Packet capture: a queue of frame copies for a reader on another thread.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crossbeam_queue::ArrayQueue;
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    ETHERNET_HEADER_LEN, EthernetFrame, IpProtocol, IpRepr, TcpControl, TcpPacket, TcpRepr,
    TcpSeqNumber,
};

use crate::ethernet::get_ether_type;

/// The largest IPv4 packet, without its IP and TCP headers.
const MAX_SEGMENT_PAYLOAD: usize = u16::MAX as usize - 40;

/// One captured frame.
#[derive(Clone, Copy, Debug)]
pub struct CapturedFrame<'a> {
    /// The time of the poll iteration that received or sent the frame.
    pub timestamp: Duration,
    /// At most `snap_len` bytes, from the Ethernet header on. Loopback frames have all-zero MAC
    /// addresses.
    pub bytes: &'a [u8],
    /// The frame's original length.
    pub len: usize,
}

#[derive(Debug)]
struct CaptureSlot {
    timestamp: Duration,
    bytes: Vec<u8>,
    len: usize,
}

#[derive(Debug)]
struct Queues {
    filled: ArrayQueue<CaptureSlot>,
    free: ArrayQueue<Vec<u8>>,
    snap_len: usize,
    missed: AtomicU64,
}

/// A bounded queue that shards copy frames into. A shard never blocks on it.
#[derive(Clone, Debug)]
pub struct Capture(Arc<Queues>);

impl Capture {
    /// Creates a queue of `frame_capacity` frames, each truncated to `snap_len` bytes.
    pub fn new(frame_capacity: usize, snap_len: usize) -> Self {
        let frame_capacity = frame_capacity.max(1);
        let free = ArrayQueue::new(frame_capacity);
        while free.push(Vec::with_capacity(snap_len)).is_ok() {}
        Self(Arc::new(Queues {
            filled: ArrayQueue::new(frame_capacity),
            free,
            snap_len,
            missed: AtomicU64::new(0),
        }))
    }

    /// Dequeues the oldest frame and passes it to `read`. Returns `None` if the queue is empty.
    pub fn read_next<T>(&self, read: impl FnOnce(CapturedFrame<'_>) -> T) -> Option<T> {
        let CaptureSlot {
            timestamp,
            bytes,
            len,
        } = self.0.filled.pop()?;
        let result = read(CapturedFrame {
            timestamp,
            bytes: &bytes,
            len,
        });
        // Cannot fail: each queue's capacity equals the number of buffers.
        let _ = self.0.free.push(bytes);
        Some(result)
    }

    /// The number of frames that were not captured because the queue was full.
    pub fn missed_count(&self) -> u64 {
        self.0.missed.load(Relaxed)
    }

    /// Records `payload` as one TCP segment in a loopback frame, for a connection that has no frames.
    /// `sequence` and `ack` are stream offsets. A payload that exceeds an IP packet is truncated.
    pub fn record_segment(
        &self,
        timestamp: Duration,
        (source, destination): (SocketAddr, SocketAddr),
        (sequence, ack): (u64, u64),
        payload: &[u8],
    ) {
        if source.is_ipv4() != destination.is_ipv4() {
            return;
        }
        // The first byte of a stream follows its SYN.
        let to_sequence_number = |offset: u64| TcpSeqNumber(offset.wrapping_add(1) as i32);
        let tcp = TcpRepr {
            src_port: source.port(),
            dst_port: destination.port(),
            control: TcpControl::Psh,
            seq_number: to_sequence_number(sequence),
            ack_number: Some(to_sequence_number(ack)),
            window_len: u16::MAX,
            window_scale: None,
            max_seg_size: None,
            sack_permitted: false,
            sack_ranges: [None; 3],
            timestamp: None,
            payload: &payload[..payload.len().min(MAX_SEGMENT_PAYLOAD)],
        };
        let (from, to) = (source.ip().into(), destination.ip().into());
        let ip = IpRepr::new(from, to, IpProtocol::Tcp, tcp.buffer_len(), 64);
        self.record_packet(timestamp, source.ip(), ip.buffer_len(), |packet| {
            let (ip_header, segment) = packet.split_at_mut(ip.header_len());
            let checksums = ChecksumCapabilities::default();
            ip.emit(ip_header, &checksums);
            tcp.emit(
                &mut TcpPacket::new_unchecked(segment),
                &from,
                &to,
                &checksums,
            );
        });
    }

    /// Records a loopback frame with the IP packet of `len` bytes, from `source`, that `write` builds.
    pub fn record_packet(
        &self,
        timestamp: Duration,
        source: IpAddr,
        len: usize,
        write: impl FnOnce(&mut [u8]),
    ) {
        let mut frame = vec![0; ETHERNET_HEADER_LEN + len];
        EthernetFrame::new_unchecked(&mut frame).set_ethertype(get_ether_type(source).into());
        write(&mut frame[ETHERNET_HEADER_LEN..]);
        self.record(timestamp, &frame);
    }

    #[cold]
    pub(crate) fn record(&self, timestamp: Duration, frame: &[u8]) {
        let Some(mut bytes) = self.0.free.pop() else {
            self.0.missed.fetch_add(1, Relaxed);
            return;
        };
        let len = frame.len();
        bytes.clear();
        bytes.extend_from_slice(&frame[..len.min(self.0.snap_len)]);
        let _ = self.0.filled.push(CaptureSlot {
            timestamp,
            bytes,
            len,
        });
    }
}
