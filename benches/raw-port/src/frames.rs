//! The frames that the client and the server exchange.

use rnic_config::PortConfig;
use rnic_link::{Device, TxFrame};
use zerocopy::network_endian::U64;
use zerocopy::{Immutable, IntoBytes, KnownLayout, TryFromBytes};

/// The minimum length of an Ethernet frame, without its FCS.
pub const MIN_FRAME_LEN: usize = 60;
/// IEEE 802's Local Experimental EtherType 1.
const ETHER_TYPE: [u8; 2] = [0x88, 0xB5];

#[derive(Clone, Copy, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum FrameType {
    /// The server echoes it, with the same `number` and length.
    Ping,
    /// The server counts it and does not reply.
    Flood,
    /// The server replies with its count of `Flood` frames in `number`.
    Count,
}

#[derive(TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    destination: [u8; 6],
    source: [u8; 6],
    ether_type: [u8; 2],
    frame_type: FrameType,
    number: U64,
}

/// Exchanges frames with one peer through one queue of a port.
pub struct FrameChannel {
    queue: Device,
    mac: [u8; 6],
    /// The broadcast address until a frame from the peer is received.
    peer_mac: [u8; 6],
    /// The MTU plus the Ethernet header.
    pub max_frame_len: usize,
}

impl FrameChannel {
    pub fn open(config: &PortConfig) -> anyhow::Result<Self> {
        let (_, mut port) = rnic_node::open_port(config, 1)?;
        Ok(Self {
            queue: port.queues.remove(0),
            mac: port.mac,
            peer_mac: [0xFF; 6],
            max_frame_len: config.mtu + 14,
        })
    }

    /// Queues a frame of `len` bytes, writing only its header. Returns false if the TX queue is full.
    pub fn send(&mut self, frame_type: FrameType, number: u64, len: usize) -> bool {
        let header = Header {
            destination: self.peer_mac,
            source: self.mac,
            ether_type: ETHER_TYPE,
            frame_type,
            number: number.into(),
        };
        let buffer = self.queue.tx.reserve_buffer(len);
        let written = buffer.is_some_and(|frame| header.write_to_prefix(frame).is_ok());
        if written {
            self.queue.tx.commit(TxFrame { len, offload: None });
        }
        written
    }

    pub fn flush(&mut self) {
        self.queue.tx.flush();
    }

    /// Receives one burst, and calls `on_frame` with the type, number and length of each frame.
    pub fn receive(&mut self, mut on_frame: impl FnMut(FrameType, u64, usize)) {
        self.queue.rx.receive(&mut |frame, _| {
            if let Ok((header, _)) = Header::try_ref_from_prefix(frame)
                && header.ether_type == ETHER_TYPE
            {
                self.peer_mac = header.source;
                on_frame(header.frame_type, header.number.get(), frame.len());
            }
        });
    }
}
