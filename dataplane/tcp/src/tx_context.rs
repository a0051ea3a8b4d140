//! Output of data segments to the link.

use rnic_link::{Route, Transmitter};

use crate::burst::Burst;
use crate::header::{ACK, CWR, Header, PSH};
use crate::send_queue::SendQueue;

/// Returns the number of bytes by which a TSO packet on `route` may exceed the MTU. 0 without TSO.
#[inline]
pub(crate) fn get_tso_extra_len(tx: &Transmitter, route: &Route) -> usize {
    tx.get_max_tcp_packet_len(route).saturating_sub(route.mtu())
}

/// What ECN needs to know about a burst (RFC 3168 §6.1.2 and §6.1.5).
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum DataKind {
    New,
    /// The first new data after a reduction of cwnd.
    NewWithCwr,
    /// A retransmission.
    Old,
}

/// Sends data segments that share a route and a header.
pub(crate) struct TxContext<'a> {
    pub tx: &'a mut Transmitter,
    pub route: &'a Route,
    pub header: Header,
    /// The sequence number of position 0.
    pub first_sequence: u32,
    /// Whether the next segment carries CWR.
    pub has_cwr: bool,
}

impl TxContext<'_> {
    /// Sends `burst` from `queue` in segments of at most `mss` bytes, with TSO or GSO,
    /// until the port is full. Returns the end of the data sent.
    #[inline(always)]
    pub fn send_burst(&mut self, queue: &SendQueue, mut burst: Burst, mss: usize) -> i64 {
        while !burst.is_empty() {
            let (end, segment_len) = burst.get_uniform_prefix(mss);
            let (mut position, mut bytes) = (burst.start, queue.get(burst.start..end));
            while !bytes.is_empty() {
                let payload;
                (payload, bytes) = bytes.split_at(self.get_payload_len(bytes.len(), segment_len));
                let is_last = position + payload.len() as i64 == queue.end();
                if !self.send_packet(position, payload, segment_len, is_last) {
                    return position;
                }
                position += payload.len() as i64;
            }
            burst.split_prefix(position);
        }
        burst.end
    }

    /// Returns how many of `len` bytes the next packet carries.
    #[inline(always)]
    fn get_payload_len(&mut self, len: usize, segment_len: usize) -> usize {
        // Not every device clears CWR in the later segments of a TSO packet.
        if len <= segment_len || self.has_cwr {
            return len.min(segment_len);
        }
        len.min((self.tx).get_max_data_len(self.route, self.header.len(), segment_len))
    }

    /// Sends one packet, with TSO or GSO if `payload` exceeds `segment_len`. Returns false if the port is
    /// full.
    #[inline(always)]
    fn send_packet(
        &mut self,
        position: i64,
        payload: &[u8],
        segment_len: usize,
        is_last: bool,
    ) -> bool {
        let cwr = if std::mem::take(&mut self.has_cwr) {
            CWR
        } else {
            0
        };
        let flags = ACK | cwr | if is_last { PSH } else { 0 };
        let control = (self.first_sequence.wrapping_add(position as u32), flags);
        let segment_size = if payload.len() > segment_len {
            segment_len as u16
        } else {
            0
        };
        (self.header).send_segments(self.tx, self.route, control, payload, segment_size)
    }
}
