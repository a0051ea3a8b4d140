//! Zero-initialized buffers and their MRs.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use memmap2::MmapOptions;
use rnic_api::raw::{Access, Pd, QpId, Region, RegionOptions, Rnic, Sge, Stag};

use crate::handshake::ScratchDescriptor;
use crate::options::MemoryKind;

/// Buffers of at least this size use `mmap`, so that untouched pages are never resident.
const MIN_MMAP_BYTES: usize = 16 << 10;

/// Buffers of at least this size request transparent hugepages.
const MIN_HUGEPAGE_BYTES: usize = 16 << 20;

/// A buffer that stays registered until it is dropped.
pub struct Buffer {
    // Dropped before `_memory`: deregistration returns only when no shard can access the MR.
    mr: Region,
    _memory: Box<dyn Send + Sync>,
    start: usize,
    len: usize,
    stag: Stag,
}

/// A buffer that has no MR yet.
pub struct UnregisteredBuffer {
    memory: Box<dyn Send + Sync>,
    start: *mut u8,
    len: usize,
}

impl UnregisteredBuffer {
    /// Allocates `len` bytes of private memory, 8-byte aligned for atomics.
    pub fn allocate_heap(len: usize) -> Result<Self> {
        if len < MIN_MMAP_BYTES {
            let mut words = vec![0u64; len / 8 + 1];
            return Ok(Self::new(words.as_mut_ptr().cast(), len, words));
        }
        let mapping = MmapOptions::new().len(len).no_reserve_swap().map_anon();
        let mut mapping = mapping.with_context(|| format!("cannot map {len} bytes"))?;
        if len >= MIN_HUGEPAGE_BYTES {
            // This fails on a kernel without transparent hugepages, which affects only speed.
            let _ = mapping.advise(memmap2::Advice::HugePage);
        }
        Ok(Self::new(mapping.as_mut_ptr(), len, mapping))
    }

    pub fn allocate(rnic: &Rnic, kind: MemoryKind, len: usize) -> Result<Self> {
        match kind {
            MemoryKind::Heap => Self::allocate_heap(len),
            MemoryKind::Allocator => {
                let memory = rnic.allocate(len.max(1))?;
                Ok(Self::new(memory.as_ptr(), len, memory))
            }
        }
    }

    fn new(start: *mut u8, len: usize, memory: impl Send + Sync + 'static) -> Self {
        let memory = Box::new(memory);
        Self { memory, start, len }
    }

    /// Registers the buffer with local write access. Also returns the registration time.
    pub fn register_local(self, pd: &Pd) -> Result<(Buffer, Duration)> {
        let start = Instant::now();
        let buffer = self.register(pd, Access::LOCAL_WRITE, None)?;
        Ok((buffer, start.elapsed()))
    }

    /// Registers the buffer with all remote access flags. The rkey is valid only on the QP
    /// `stream`, or on every QP of `pd` if that is `None`.
    pub fn register_remote(self, pd: &Pd, stream: Option<QpId>) -> Result<Buffer> {
        self.register(pd, Access::LOCAL_WRITE | Access::REMOTE, stream)
    }

    fn register(self, pd: &Pd, access: Access, stream: Option<QpId>) -> Result<Buffer> {
        // A zero-based MR does not disclose this process's virtual addresses to the peer.
        let options = RegionOptions {
            iova: Some(0),
            stream,
        };
        // SAFETY: `memory` keeps `start..start + len` mapped, and `Buffer` drops it after the MR.
        let mr = unsafe { pd.register_with(self.start, self.len, access, &options) }?;
        Ok(Buffer {
            stag: mr.stag(),
            mr,
            _memory: self.memory,
            start: self.start.expose_provenance(),
            len: self.len,
        })
    }
}

impl Buffer {
    #[inline]
    pub fn sge(&self, offset: usize, len: usize) -> Sge {
        Sge {
            addr: offset as u64,
            len: len as u32,
            lkey: self.stag,
        }
    }

    /// Returns the STag, tagged offset and length to advertise to the peer.
    pub fn to_descriptor(&self) -> ScratchDescriptor {
        ScratchDescriptor {
            stag: self.stag.0.into(),
            offset: self.mr.iova().into(),
            len: (self.len as u64).into(),
        }
    }

    /// # Safety
    /// While the slice lives, no outstanding work request, local or remote, may write the range.
    #[inline]
    pub unsafe fn bytes(&self, offset: usize, len: usize) -> &[u8] {
        // SAFETY: `get_pointer` checks that the range is within the initialized buffer, and the
        // caller guarantees that nothing writes it.
        unsafe { std::slice::from_raw_parts(self.get_pointer(offset, len), len) }
    }

    /// # Safety
    /// While the slice lives, no outstanding work request, local or remote, may access the range.
    pub unsafe fn bytes_mut(&mut self, offset: usize, len: usize) -> &mut [u8] {
        // SAFETY: `get_pointer` checks that the range is within the initialized buffer, and the
        // caller guarantees that the RNIC does not access it.
        unsafe { std::slice::from_raw_parts_mut(self.get_pointer(offset, len), len) }
    }

    #[inline]
    fn get_pointer(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset);
        std::ptr::with_exposed_provenance_mut(self.start + offset)
    }
}
