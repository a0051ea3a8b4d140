//! Placement of the segments of a Send or a Read Response in a scatter list.

use super::{AccessContext, AccessError, DeferredBytes, MemoryTable, SegmentEnd};
use crate::Sge;

/// The state of one message between its segments.
#[derive(Debug, Default)]
pub struct ScatterState {
    /// The bytes before `next_offset` that have not been stored.
    deferred: DeferredBytes,
    /// The message offset after the previous segment.
    next_offset: u32,
}

impl ScatterState {
    /// Places `payload` at the message offset `offset`. The caller has checked it against the list's length.
    #[inline(always)]
    pub fn place_segment(
        &mut self,
        (memory, access_context): (&MemoryTable, AccessContext),
        sges: impl Iterator<Item = Sge> + Clone,
        offset: u32,
        payload: &[u8],
        is_last: bool,
    ) -> Result<(), AccessError> {
        if !self.deferred.is_empty() && offset != self.next_offset {
            self.store_deferred((memory, access_context), sges.clone(), SegmentEnd::Last)?;
        }
        let end = if is_last {
            SegmentEnd::Last
        } else {
            SegmentEnd::Continued
        };
        let start = offset - self.deferred.len() as u32;
        self.next_offset = offset + payload.len() as u32;
        memory.scatter_segment(
            sges,
            start,
            &mut self.deferred,
            payload,
            end,
            access_context,
        )
    }

    /// Whether segments have been buffered.
    #[inline]
    pub fn needs_flush(&self) -> bool {
        self.deferred.needs_flush()
    }

    /// Stores the buffered segments.
    pub fn flush_buffer(
        &mut self,
        memory: (&MemoryTable, AccessContext),
        sges: impl Iterator<Item = Sge>,
    ) -> Result<(), AccessError> {
        self.store_deferred(memory, sges, SegmentEnd::Flush)
    }

    #[cold]
    fn store_deferred(
        &mut self,
        (memory, access_context): (&MemoryTable, AccessContext),
        sges: impl Iterator<Item = Sge>,
        end: SegmentEnd,
    ) -> Result<(), AccessError> {
        let start = self.next_offset - self.deferred.len() as u32;
        memory.scatter_segment(sges, start, &mut self.deferred, &[], end, access_context)
    }
}
