//! The placement of segments in tagged buffers that the peer may write (RFC 5041 §5.1.1).

use rnic_qp::{QpError, QpMemory, RemoteAccess, RemoteOperation};
use rnic_queues::{DeferredBytes, Remote, SegmentEnd};

use super::header::TaggedHeader;

/// Places tagged segments so that no aligned word is stored in two parts.
#[derive(Debug, Default)]
pub(crate) struct TaggedPlacer {
    /// The bytes before `next` that have not been stored.
    deferred: DeferredBytes,
    /// The address after the previous segment.
    next: Remote,
}

impl TaggedPlacer {
    #[inline(always)]
    pub fn place_segment(
        &mut self,
        memory: QpMemory,
        header: &TaggedHeader,
        payload: &[u8],
    ) -> Result<(), QpError> {
        if !self.deferred.is_empty() && header.sink != self.next {
            self.store_deferred(memory, SegmentEnd::Last)?;
        }
        self.next = header.sink;
        // Applications detect the arrival of a message by polling its last word.
        let end = if header.is_last {
            SegmentEnd::LastOrdered
        } else {
            SegmentEnd::Continued
        };
        self.store_payload(memory, payload, end)
    }

    /// Places a segment that lies beyond a gap in the LLP stream.
    pub fn place_out_of_order(
        memory: QpMemory,
        header: &TaggedHeader,
        payload: &[u8],
    ) -> Result<(), QpError> {
        if payload.is_empty() {
            return Ok(());
        }
        let access = RemoteAccess::new(RemoteOperation::Write, header.sink, payload.len() as u32);
        memory.with_remote_access(access, |span| span.write(payload))
    }

    /// Stores the segments that have been buffered, if any.
    pub fn flush_buffer(&mut self, memory: QpMemory) -> Result<(), QpError> {
        match self.deferred.needs_flush() {
            true => self.store_deferred(memory, SegmentEnd::Flush),
            false => Ok(()),
        }
    }

    #[cold]
    fn store_deferred(&mut self, memory: QpMemory, end: SegmentEnd) -> Result<(), QpError> {
        self.store_payload(memory, &[], end)
    }

    /// Stores the bytes of `self.deferred`, and then `payload` at `self.next`.
    #[inline(always)]
    fn store_payload(
        &mut self,
        memory: QpMemory,
        payload: &[u8],
        end: SegmentEnd,
    ) -> Result<(), QpError> {
        // RFC 5041 §5.2: a zero-length segment is not checked.
        if self.deferred.is_empty() && payload.is_empty() {
            return Ok(());
        }
        let start = Remote {
            offset: self.next.offset.wrapping_sub(self.deferred.len() as u64),
            ..self.next
        };
        self.next.offset = self.next.offset.wrapping_add(payload.len() as u64);
        memory.write_segment(start, &mut self.deferred, payload, end)
    }
}
