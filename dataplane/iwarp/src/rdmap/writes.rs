//! Inbound RDMA Writes (RFC 5040 §5.1), placed in order or beyond a gap in the LLP stream.

use rnic_qp::{EngineContext, QpError, QpMemory, QueuePair};

use super::opcode::Opcode;
use super::segment::{Segment, TaggedSegment};
use crate::ddp::TaggedPlacer;
use crate::mpa::{Framing, Parsed};

#[derive(Debug, Default)]
pub(super) struct InboundWrites {
    delivered_count: u64,
    is_mid_message: bool,
    /// The length of the latest Write, for the CQE of an Immediate Data message that follows it.
    latest_len: u32,
    /// The stream offset after the latest FPDU that was found beyond a gap.
    out_of_order_end: u64,
    placer: TaggedPlacer,
}

impl InboundWrites {
    #[inline]
    pub fn delivered_count(&self) -> u64 {
        self.delivered_count
    }

    #[inline]
    pub fn started_count(&self) -> u64 {
        self.delivered_count + u64::from(self.is_mid_message)
    }

    #[inline]
    pub fn is_mid_message(&self) -> bool {
        self.is_mid_message
    }

    /// Returns the length of the latest Write, and resets it if that Write is complete.
    #[inline]
    pub fn take_latest_len(&mut self) -> u32 {
        let len = self.latest_len;
        if !self.is_mid_message {
            self.latest_len = 0;
        }
        len
    }

    #[inline(always)]
    pub fn handle_segment(
        &mut self,
        context: &mut EngineContext,
        qp: &QueuePair,
        TaggedSegment {
            header, payload, ..
        }: &TaggedSegment,
    ) -> Result<(), QpError> {
        self.placer
            .place_segment(qp.memory(context), header, payload)?;
        let previous_len = if self.is_mid_message {
            self.latest_len
        } else {
            0
        };
        self.latest_len = previous_len.saturating_add(payload.len() as u32);
        self.is_mid_message = !header.is_last;
        self.delivered_count += u64::from(header.is_last);
        context.counters.received.writes += u64::from(header.is_last);
        context.counters.received.payload_bytes += payload.len() as u64;
        Ok(())
    }

    /// Discards the bytes of the current Write that have not been stored.
    pub fn discard_buffer(&mut self) {
        self.placer = TaggedPlacer::default();
    }

    /// Counts the current Write as delivered.
    pub fn drop_message(&mut self) {
        *self = Self {
            delivered_count: self.delivered_count + 1,
            out_of_order_end: self.out_of_order_end,
            ..Self::default()
        };
    }

    /// Stores the buffered segments of the current Write.
    pub fn flush_buffer(&mut self, memory: QpMemory) -> Result<(), QpError> {
        self.placer.flush_buffer(memory)
    }

    /// Places the Writes in `bytes`, a TCP segment at `framing.offset` (RFC 5044 §4.3). Delivery and
    /// error reporting happen later, when the same bytes are received in order.
    pub fn place_out_of_order(
        &mut self,
        context: &mut EngineContext,
        scratch: &mut Vec<u8>,
        qp: &QueuePair,
        mut framing: Framing,
        bytes: &[u8],
    ) {
        let first_fpdu = match framing.offset == self.out_of_order_end {
            true => Some(0),
            false => framing.find_first_fpdu(bytes, scratch),
        };
        let Some(mut position) = first_fpdu else {
            return;
        };
        framing.advance(position);
        while let Ok(Parsed::Fpdu { ulpdu, wire_len }) = framing.parse(&bytes[position..], scratch)
        {
            match Segment::parse(ulpdu, true) {
                Ok(Segment::Tagged(TaggedSegment {
                    opcode: Opcode::Write,
                    header,
                    payload,
                })) => {
                    if TaggedPlacer::place_out_of_order(qp.memory(context), &header, payload)
                        .is_err()
                    {
                        return;
                    }
                    context.counters.placed_early += 1;
                }
                Ok(_) => {}
                Err(_) => return,
            }
            position += wire_len;
            framing.advance(wire_len);
            self.out_of_order_end = framing.offset;
        }
    }
}
