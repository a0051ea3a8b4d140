//! Registered buffers, each owned either by the program or by one work request.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use crate::raw::{Allocation, Pd, QpId, Region, RegionOptions, Sge};
use crate::{Access, Error, Result, Rnic};

/// Each buffer of a block starts on its own cache line.
const ALIGNMENT: usize = 64;

/// An allocation and its registration.
pub(crate) struct Block {
    // Dropped before `memory`, so that the RNIC no longer accesses it.
    pub region: Region,
    pub memory: Allocation,
    pd: Pd,
}

impl Block {
    pub fn new(pd: &Pd, len: usize, access: Access, stream: Option<QpId>) -> Result<Self> {
        let (memory, options) = (
            pd.rnic().allocate(len)?,
            RegionOptions {
                iova: Some(0),
                stream,
            },
        );
        // SAFETY: `memory` outlives the MR. `Buffer` has no remote access and forms references only
        // while it is not posted, and `Exposed` forms them only to atomics.
        let region = unsafe {
            pd.register_with(memory.as_ptr(), len, access | Access::LOCAL_WRITE, &options)
        }?;
        Ok(Self {
            region,
            memory,
            pd: pd.clone(),
        })
    }
}

/// A registered buffer for local access. It dereferences to its first [`len`](slice::len) bytes.
pub struct Buffer {
    block: Arc<Block>,
    offset: usize,
    capacity: u32,
    len: u32,
    tag: u64,
}

impl Rnic {
    /// Creates `count` zeroed buffers of `len` bytes. They share one MR and one file descriptor, so
    /// create many in one call.
    pub fn buffers(&self, count: usize, len: usize) -> Result<Vec<Buffer>> {
        let too_large = || {
            Error::invalid(format_args!(
                "cannot create {count} buffers of {len} bytes: each must be shorter than 4 GiB, \
                 and the total must fit in the address space"
            ))
        };
        let capacity = u32::try_from(len).map_err(|_| too_large())?;
        let stride = len.next_multiple_of(ALIGNMENT);
        let total = stride.checked_mul(count).ok_or_else(too_large)?;
        let block = Arc::new(Block::new(&self.0, total, Access::empty(), None)?);
        let buffer = |index| Buffer {
            block: block.clone(),
            offset: index * stride,
            capacity,
            len: capacity,
            tag: 0,
        };
        Ok((0..count).map(buffer).collect())
    }

    /// Creates one zeroed buffer of `len` bytes.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        Ok(self.buffers(1, len)?.remove(0))
    }

    /// Creates a buffer that holds a copy of `bytes`.
    pub fn buffer_from(&self, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = self.buffer(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }
}

impl Buffer {
    /// The maximum length in bytes.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity as usize
    }

    /// Sets the length of the next Send, Write or Read. The contents are unchanged.
    ///
    /// # Panics
    /// If that is more than its capacity.
    #[inline]
    pub fn set_len(&mut self, len: usize) {
        assert!(
            len <= self.capacity(),
            "len {len} exceeds the capacity of {} bytes",
            self.capacity
        );
        self.len = len as u32;
    }

    /// The caller's tag, which is 0 at first. It stays with the buffer, so it identifies the work
    /// request in a [`Done`](crate::Done) or a [`WorkError`](crate::WorkError). It is not sent.
    #[inline]
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// Sets the [`tag`](Self::tag).
    #[inline]
    pub fn set_tag(&mut self, tag: u64) {
        self.tag = tag;
    }

    /// Returns this buffer with its [`tag`](Self::tag) set.
    #[inline]
    #[must_use]
    pub fn with_tag(mut self, tag: u64) -> Self {
        self.tag = tag;
        self
    }

    #[inline]
    pub(crate) fn sge(&self) -> Sge {
        self.block.region.sge(self.offset, self.len)
    }

    /// Whether the buffer is registered in `pd`. On another RNIC its lkey could name another MR.
    #[inline]
    pub(crate) fn is_registered_in(&self, pd: &Pd) -> bool {
        self.block.pd == *pd
    }

    #[inline]
    fn start(&self) -> *mut u8 {
        self.block.memory.as_ptr().wrapping_add(self.offset)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range is inside the block and overlaps no other buffer. A posted buffer is
        // owned by its connection, so the RNIC is not accessing this one.
        unsafe { std::slice::from_raw_parts(self.start(), self.len as usize) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the range is inside the block, overlaps no other buffer and is not posted. `&mut
        // self` excludes other references.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len as usize) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} of {} bytes)", self.len, self.capacity)
    }
}
