//! A byte stream between two processes: one single-producer, single-consumer ring in each direction.
//!
//! Each end has a header that only it writes, and a buffer that only it fills. Positions in a header
//! are stream offsets. A write is always contiguous: if it does not fit at the end of the buffer, the
//! writer starts a new *lap* at the buffer's start, and publishes the stream offset of that lap.
//!
//! The peer is untrusted. An end keeps its own positions in private memory, and checks each position
//! that it loads from the peer's header.

#[cfg(test)]
mod models;
mod segment;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use self::segment::Buffer;
pub use self::segment::{RingSegment, Side};
use crate::heap::PAGE_SIZE;
use crate::shared_words::Words;
use crate::sync::fence;

// The indices of a header's words, in three groups of 128 bytes. The peer polls the first group.
/// The number of bytes written.
const HEAD: usize = 0;
/// The stream offset at which the current lap starts.
const LAP_START: usize = 1;
/// `OPEN`, `CLOSED` or `RESET`.
const STATE: usize = 2;
/// The number of the peer's bytes that have been offered to the reader.
const ACKED: usize = 3;
/// A [`Wakeup`]. The peer reads it after each write.
const WAKEUP: usize = 16;
/// The number of the peer's bytes that have been consumed. The peer reads it when it needs space.
const CONSUMED: usize = 32;
/// The value of [`RingEnd::set_checkpoint`].
const CHECKPOINT: usize = 33;
const HEADER_WORDS: usize = 48;

const OPEN: u64 = 0;
const CLOSED: u64 = 1;
const RESET: u64 = 2;

/// The peer's header has positions that no correct peer writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the peer has corrupted the connection's shared memory")]
pub struct RingFault;

/// The changes for which the peer must ring this end's doorbell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wakeup {
    /// New bytes, or a close.
    OnInput = 0,
    /// Also an acknowledgment, or free space.
    OnProgress = 1,
    /// None, because this end polls the ring.
    Never = 2,
}

/// The last loaded values of the peer's header.
#[derive(Default)]
struct PeerState {
    head: u64,
    lap_start: u64,
    state: u64,
    acked: u64,
    consumed: u64,
}

/// One end of a byte stream.
pub struct RingEnd {
    header: Words,
    peer_header: Words,
    output: Buffer,
    input: Buffer,
    peer: PeerState,
    /// The number of bytes written.
    head: u64,
    /// The stream offsets at which the current and the previous output lap start.
    lap_starts: (u64, u64),
    /// The buffer offset at which the writer next checks whether it can start a lap early.
    next_lap_check: usize,
    /// The end of the output buffer's pages that may be allocated.
    touched_len: usize,
    /// The number of bytes consumed.
    tail: u64,
    /// The stream offset at which the reader's lap starts.
    input_lap_start: u64,
    /// The values of `head` and `tail` at the last [`Self::flush`].
    flushed: (u64, u64),
    acked: u64,
    wakeup: Wakeup,
}

/// Both directions.
impl RingEnd {
    /// The capacity of each direction in bytes.
    pub const CAPACITY: usize = 256 << 10;

    fn new([header, peer_header]: [Words; 2], [output, input]: [Buffer; 2]) -> Self {
        Self {
            header,
            peer_header,
            output,
            input,
            peer: PeerState::default(),
            head: 0,
            lap_starts: (0, 0),
            next_lap_check: PAGE_SIZE,
            touched_len: 0,
            tail: 0,
            input_lap_start: 0,
            flushed: (0, 0),
            acked: 0,
            wakeup: Wakeup::OnInput,
        }
    }

    /// Whether [`Self::refresh`] would find new bytes or a close.
    #[inline(always)]
    pub fn has_new_input(&self) -> bool {
        self.peer_header[HEAD].load(Relaxed) != self.peer.head
            || self.peer_header[STATE].load(Relaxed) != self.peer.state
    }

    /// Whether [`Self::refresh`] would find a new acknowledgment.
    #[inline(always)]
    pub fn has_new_ack(&self) -> bool {
        self.peer_header[ACKED].load(Relaxed) != self.peer.acked
    }

    /// Whether [`Self::refresh_consumed`] would find more free space.
    #[inline(always)]
    pub fn has_new_space(&self) -> bool {
        self.peer_header[CONSUMED].load(Relaxed) != self.peer.consumed
    }

    /// Loads the peer's header.
    #[inline]
    pub fn refresh(&mut self) -> Result<(), RingFault> {
        // In this order, a close or an acknowledgment is seen with all bytes that were written
        // before it, such as a Terminate, and bytes are seen with their lap.
        let [state, acked, head, lap_start] =
            [STATE, ACKED, HEAD, LAP_START].map(|index| self.peer_header[index].load(Acquire));
        let is_valid = (self.peer.head..=self.tail + Self::CAPACITY as u64).contains(&head)
            && (self.peer.acked..=self.head).contains(&acked)
            && (state == self.peer.state || self.peer.state == OPEN);
        if !is_valid {
            return Err(RingFault);
        }
        (self.peer.head, self.peer.lap_start) = (head, lap_start);
        (self.peer.state, self.peer.acked) = (state, acked);
        Ok(())
    }

    /// Acknowledges the bytes that the last [`Self::refresh`] found. Returns whether the peer's
    /// doorbell must be rung, for the acknowledgment or for the writes and reads since the last call.
    #[inline]
    pub fn flush(&mut self) -> bool {
        let has_output = self.flushed.0 != self.head;
        if !has_output && self.flushed.1 == self.tail && self.acked == self.peer.head {
            return false;
        }
        self.acknowledge();
        self.flushed = (self.head, self.tail);
        self.needs_wakeup(has_output)
    }

    #[inline(always)]
    fn acknowledge(&mut self) {
        if self.acked != self.peer.head {
            self.acked = self.peer.head;
            self.header[ACKED].store(self.acked, Release);
        }
    }

    /// Like the result of [`Self::flush`], for a stream that needs no acknowledgments.
    #[inline]
    pub fn needs_wakeup(&self, has_output: bool) -> bool {
        // Pairs with the fence in `set_wakeup`: either the peer sees the change, or this end sees
        // its request.
        fence(SeqCst);
        let wakeup = self.peer_header[WAKEUP].load(Relaxed);
        wakeup == Wakeup::OnProgress as u64 || has_output && wakeup != Wakeup::Never as u64
    }

    /// The last value of [`Self::set_wakeup`]. It starts as [`Wakeup::OnInput`].
    #[inline]
    pub fn wakeup(&self) -> Wakeup {
        self.wakeup
    }

    /// Requests a doorbell. A concurrent change may not ring it, so check for changes next.
    pub fn set_wakeup(&mut self, wakeup: Wakeup) {
        self.wakeup = wakeup;
        self.header[WAKEUP].store(wakeup as u64, Relaxed);
        fence(SeqCst);
    }

    /// Ends both directions. The peer can still read the bytes that were written. Returns whether
    /// its doorbell must be rung.
    pub fn close(&mut self, is_reset: bool) -> bool {
        self.acknowledge();
        self.header[STATE].store(if is_reset { RESET } else { CLOSED }, Release);
        self.needs_wakeup(true)
    }

    /// Whether the peer has closed or reset the stream.
    #[inline]
    pub fn is_peer_closed(&self) -> bool {
        self.peer.state != OPEN
    }

    /// Whether the peer has reset the stream.
    pub fn is_peer_reset(&self) -> bool {
        self.peer.state > CLOSED
    }

    /// Stores a value that the peer can read after this process has died.
    #[inline]
    pub fn set_checkpoint(&self, value: u32) {
        self.header[CHECKPOINT].store(value.into(), Release);
    }

    /// Returns the peer's last value of [`Self::set_checkpoint`], or 0.
    pub fn load_peer_checkpoint(&self) -> u32 {
        self.peer_header[CHECKPOINT].load(Acquire) as u32
    }
}

/// The reader.
impl RingEnd {
    /// The number of bytes that [`Self::refresh`] has found.
    #[inline]
    pub fn received_len(&self) -> u64 {
        self.peer.head
    }

    /// The number of bytes consumed.
    #[inline]
    pub fn read_len(&self) -> u64 {
        self.tail
    }

    /// The number of received bytes that have not been consumed.
    #[inline]
    pub fn unread_len(&self) -> usize {
        (self.peer.head - self.tail) as usize
    }

    /// Returns the unread bytes up to the end of their lap.
    ///
    /// A faulty peer can change them at any time. Load every field once, with [`load_field`].
    #[inline]
    pub fn peek(&mut self) -> Result<&[u8], RingFault> {
        let PeerState {
            head, lap_start, ..
        } = self.peer;
        if lap_start == self.tail {
            self.input_lap_start = lap_start;
        }
        let end = match lap_start > self.tail {
            true => head.min(lap_start),
            false => head,
        };
        let range =
            (self.tail - self.input_lap_start) as usize..(end - self.input_lap_start) as usize;
        self.input.get(range).ok_or(RingFault)
    }

    /// Returns a copy of all unread bytes, for a message that continues in the next lap.
    #[cold]
    pub fn copy_unread(&mut self) -> Result<Vec<u8>, RingFault> {
        let mut bytes = self.peek()?.to_vec();
        let next_lap = self.input.get(0..self.unread_len() - bytes.len());
        bytes.extend_from_slice(next_lap.ok_or(RingFault)?);
        Ok(bytes)
    }

    /// Frees the first `len` bytes that [`Self::peek`] or [`Self::copy_unread`] returned.
    #[inline]
    pub fn consume(&mut self, len: usize) {
        self.tail += len.min(self.unread_len()) as u64;
        if self.tail > self.peer.lap_start {
            self.input_lap_start = self.peer.lap_start;
        }
        self.header[CONSUMED].store(self.tail, Release);
    }
}

/// The writer.
impl RingEnd {
    /// The number of bytes written.
    #[inline]
    pub fn written_len(&self) -> u64 {
        self.head
    }

    /// The number of bytes that the peer has acknowledged.
    #[inline]
    pub fn acked_len(&self) -> u64 {
        self.peer.acked
    }

    /// The number of bytes that the peer is known to have consumed.
    #[inline]
    pub fn consumed_len(&self) -> u64 {
        self.peer.consumed
    }

    /// Returns how many bytes the peer has acknowledged and consumed. The values are not checked.
    pub fn load_peer_progress(&self) -> (u64, u64) {
        let [acked, consumed] =
            [ACKED, CONSUMED].map(|index| self.peer_header[index].load(Relaxed));
        (acked, consumed)
    }

    /// Loads and returns the number of bytes that the peer has consumed.
    #[inline]
    pub fn refresh_consumed(&mut self) -> Result<u64, RingFault> {
        let consumed = self.peer_header[CONSUMED].load(Acquire);
        if !(self.peer.consumed..=self.head).contains(&consumed) {
            return Err(RingFault);
        }
        self.peer.consumed = consumed;
        Ok(consumed)
    }

    /// Returns `len` contiguous free bytes, or `None` if the ring is too full. `len` is at most half
    /// of [`Self::CAPACITY`]. The contents are arbitrary, and a faulty peer can change them.
    #[inline]
    pub fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>, RingFault> {
        if self.get_offset() >= self.next_lap_check || self.get_free_len() < len {
            self.make_space(len)?;
        }
        let offset = self.get_offset();
        Ok(match self.get_free_len() >= len {
            true => self.output.get_mut(offset..offset + len),
            false => None,
        })
    }

    /// Like [`Self::reserve`], for bytes that are never committed because the peer has closed.
    pub fn reserve_discarded(&mut self, len: usize) -> Option<&mut [u8]> {
        self.output.get_mut(0..len)
    }

    /// Publishes the first `len` bytes that [`Self::reserve`] returned, with an acknowledgment.
    #[inline]
    pub fn commit(&mut self, len: usize) {
        self.head += len.min(self.get_free_len()) as u64;
        self.touched_len = self.touched_len.max(self.get_offset());
        self.header[HEAD].store(self.head, Release);
        self.acknowledge();
    }

    #[inline(always)]
    fn get_offset(&self) -> usize {
        (self.head - self.lap_starts.0) as usize
    }

    #[inline(always)]
    fn get_free_len(&self) -> usize {
        let (current, previous) = self.lap_starts;
        let end = match self.peer.consumed < current {
            true => (self.peer.consumed - previous) as usize,
            false => Self::CAPACITY,
        };
        end - self.get_offset()
    }

    /// Starts a lap if that is the only way to fit `len` bytes, or if the ring is empty. A stream
    /// whose reader drains the ring thus stays within a few pages.
    #[inline(never)]
    fn make_space(&mut self, len: usize) -> Result<(), RingFault> {
        let consumed = self.refresh_consumed()?;
        let reusable_len = consumed.saturating_sub(self.lap_starts.0);
        if consumed == self.head || self.get_free_len() < len && reusable_len >= len as u64 {
            self.start_lap();
        }
        self.next_lap_check = self.get_offset() + PAGE_SIZE;
        Ok(())
    }

    /// The reader must have consumed a byte of the current lap, unless that lap is empty.
    fn start_lap(&mut self) {
        if self.get_offset() > 0 {
            self.lap_starts = (self.head, self.lap_starts.0);
            self.header[LAP_START].store(self.head, Release);
        }
    }

    /// Whether the output buffer has more pages allocated than an idle stream keeps.
    #[inline]
    pub fn has_surplus_pages(&self) -> bool {
        self.touched_len > PAGE_SIZE
    }

    /// Frees the output buffer's pages, unless the peer has yet to consume bytes in them.
    pub fn free_pages(&mut self) -> Result<(), RingFault> {
        if self.refresh_consumed()? == self.head {
            self.output.free_pages();
            self.start_lap();
            (self.touched_len, self.next_lap_check) = (0, PAGE_SIZE);
        }
        Ok(())
    }
}

/// Loads a field of a message exactly once, so that a value which has been validated cannot change
/// if the message is in shared memory.
#[inline(always)]
pub fn load_field<const N: usize>(field: &[u8; N]) -> [u8; N] {
    /// A volatile load of an array is one load for each byte, and of this type one in total.
    #[repr(C, packed)]
    struct Unaligned<T>(T);

    let pointer = field.as_ptr();
    // SAFETY: each arm loads the `N` bytes of `field` as a type with an alignment of 1, and any
    // bytes are valid for both that type and the result.
    unsafe {
        match N {
            2 => std::mem::transmute_copy(&pointer.cast::<Unaligned<u16>>().read_volatile()),
            4 => std::mem::transmute_copy(&pointer.cast::<Unaligned<u32>>().read_volatile()),
            8 => std::mem::transmute_copy(&pointer.cast::<Unaligned<u64>>().read_volatile()),
            _ => pointer.cast::<[u8; N]>().read_volatile(),
        }
    }
}
