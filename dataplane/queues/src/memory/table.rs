//! A shard's STag table.

use std::cell::Cell;
use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use super::entry::AccessRequest;
use super::{
    Access, AccessContext, AccessError, AtomicLock, CopyBuffers, DeferredBytes, Invalidator,
    SegmentEnd, Span, StagEntry,
};
use crate::{Bind, Sge, Stag};

const CACHE_SIZE: usize = 32;

/// MRs and MWs, keyed by STag index. Each shard has its own table.
///
/// After an entry has been removed from every table, no shard accesses its memory.
#[derive(Debug, Default)]
pub struct MemoryTable {
    shard: usize,
    atomic_lock: Option<AtomicLock>,
    entries: HashMap<u32, Arc<StagEntry>, BuildHasherDefault<IndexHasher>>,
    /// The number of `entries` that are in another process's private memory.
    foreign_count: usize,
    buffers: CopyBuffers,
    /// A direct-mapped cache of `entries`, indexed by the low bits of the STag index.
    cache: [Cell<Option<NonNull<StagEntry>>>; CACHE_SIZE],
}

// SAFETY: the pointers in `cache` point into `Arc`s that move with the table, and `StagEntry` is
// `Sync`.
unsafe impl Send for MemoryTable {}

impl MemoryTable {
    /// Creates an empty table for shard 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// Creates an empty table for the shard with the index `shard`.
    pub fn for_shard(shard: usize) -> Self {
        Self {
            shard,
            ..Self::default()
        }
    }

    /// Makes atomic operations take `lock`, because another process's shards access the same memory.
    pub fn set_atomic_lock(&mut self, lock: AtomicLock) {
        self.atomic_lock = Some(lock);
    }

    /// Applies [`Span::update`] to `word`, under the lock of [`set_atomic_lock`](Self::set_atomic_lock).
    #[inline]
    pub fn update_word(&self, word: Span, f: impl Fn(u64) -> u64) -> Result<u64, AccessError> {
        let _guard = self
            .atomic_lock
            .as_ref()
            .map(AtomicLock::lock)
            .transpose()?;
        word.update(f)
    }

    /// Inserts `entry`, replacing any entry with the same STag index.
    pub fn insert(&mut self, entry: Arc<StagEntry>) {
        let index = entry.stag().index();
        self.remove(index);
        self.foreign_count += usize::from(entry.is_foreign());
        self.entries.insert(index, entry);
    }

    /// Removes and returns the entry with the STag index `index`.
    pub fn remove(&mut self, index: u32) -> Option<Arc<StagEntry>> {
        self.get_cache_slot(index).set(None);
        let entry = self.entries.remove(&index)?;
        self.foreign_count -= usize::from(entry.is_foreign());
        Some(entry)
    }

    /// Whether any MR is in another process's private memory.
    #[inline]
    pub fn has_foreign_mrs(&self) -> bool {
        self.foreign_count > 0
    }

    /// Whether `lkey` has the index of an MR in another process's private memory.
    #[inline]
    pub fn is_foreign_mr(&self, lkey: Stag) -> bool {
        self.find(lkey).is_ok_and(StagEntry::is_foreign)
    }

    /// The buffers for copies to and from those MRs.
    #[inline]
    pub fn buffers(&self) -> &CopyBuffers {
        &self.buffers
    }

    /// The number of entries.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether the table has no entries.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Checks an access to `len` bytes at the tagged offset `addr`, and returns those bytes.
    ///
    /// If `required` has no remote access flag, the access is local, and `stag` must not be an MW.
    #[inline(always)]
    pub fn resolve(
        &self,
        stag: Stag,
        addr: u64,
        len: u64,
        required: Access,
        access_context: AccessContext,
    ) -> Result<Span<'_>, AccessError> {
        self.find(stag)?.resolve(
            AccessRequest {
                stag,
                addr,
                len,
                required,
            },
            access_context,
            self.shard,
            |region| self.find(region),
        )
    }

    /// Binds an MW. Blocks until copies through that MW finish, so the caller must hold no
    /// [`Span`].
    pub fn bind(&self, bind: &Bind, access_context: AccessContext) -> Result<(), AccessError> {
        self.find(bind.window)?
            .bind(bind, self.entries.get(&bind.region.index()), access_context)
    }

    /// Invalidates an STag. The caller must hold no [`Span`].
    pub fn invalidate(
        &self,
        stag: Stag,
        access_context: AccessContext,
        invalidator: Invalidator,
    ) -> Result<(), AccessError> {
        let entry = self.find(stag)?;
        entry.check_invalidate(stag, access_context, invalidator)?;
        entry.unbind_from(access_context.qp);
        Ok(())
    }

    /// Makes the checks of [`invalidate`](Self::invalidate) without invalidating.
    pub fn check_invalidate(
        &self,
        stag: Stag,
        access_context: AccessContext,
        invalidator: Invalidator,
    ) -> Result<(), AccessError> {
        self.find(stag)?
            .check_invalidate(stag, access_context, invalidator)
    }

    /// Checks the lkey, bounds and `required` access flags of every SGE with a nonzero length.
    #[inline]
    pub fn check(
        &self,
        sges: impl IntoIterator<Item = Sge>,
        required: Access,
        access_context: AccessContext,
    ) -> Result<(), AccessError> {
        for sge in sges.into_iter().filter(|sge| sge.len > 0) {
            self.resolve(sge.lkey, sge.addr, sge.len.into(), required, access_context)?;
        }
        Ok(())
    }

    /// Fills `out` from the buffers of `sges`, starting at the message offset `offset`.
    #[inline(always)]
    pub fn gather(
        &self,
        sges: impl IntoIterator<Item = Sge>,
        offset: u32,
        out: &mut [u8],
        access_context: AccessContext,
    ) -> Result<(), AccessError> {
        self.for_each_span(
            sges,
            offset,
            out.len(),
            Access::empty(),
            access_context,
            #[inline(always)]
            |span, part| span.read(&mut out[part]),
        )
    }

    /// Makes the checks of [`gather`](Self::gather) for `len` bytes, without copying them.
    pub fn check_gather(
        &self,
        sges: impl IntoIterator<Item = Sge>,
        offset: u32,
        len: usize,
        access_context: AccessContext,
    ) -> Result<(), AccessError> {
        self.for_each_span(
            sges,
            offset,
            len,
            Access::empty(),
            access_context,
            |_, _| Ok(()),
        )
    }

    /// Copies `bytes` to the buffers of `sges`, starting at the message offset `offset`.
    #[inline(always)]
    pub fn scatter(
        &self,
        sges: impl IntoIterator<Item = Sge>,
        offset: u32,
        bytes: &[u8],
        access_context: AccessContext,
    ) -> Result<(), AccessError> {
        self.scatter_segment(
            sges,
            offset,
            &mut DeferredBytes::default(),
            bytes,
            SegmentEnd::Last,
            access_context,
        )
    }

    /// Stores one segment of a message in the buffers of `sges`, as
    /// [`CopyBuffers::write_segment`] does. `offset` is the message offset of the first byte in
    /// `deferred`, or of `payload` if `deferred` is empty.
    #[inline(always)]
    pub(super) fn scatter_segment(
        &self,
        sges: impl IntoIterator<Item = Sge>,
        offset: u32,
        deferred: &mut DeferredBytes,
        mut payload: &[u8],
        end: SegmentEnd,
        access_context: AccessContext,
    ) -> Result<(), AccessError> {
        let len = deferred.len() + payload.len();
        self.for_each_span(
            sges,
            offset,
            len,
            Access::LOCAL_WRITE,
            access_context,
            #[inline(always)]
            |span, part| {
                // The bytes in `deferred` lie in one SGE, unless the application has modified the
                // WQE.
                let bytes = (part.len().checked_sub(deferred.len()))
                    .and_then(|len| payload.split_off(..len))
                    .ok_or(AccessError::ListTooShort)?;
                self.buffers.write_segment(
                    access_context.qp,
                    span,
                    deferred,
                    bytes,
                    if part.end == len {
                        end
                    } else {
                        SegmentEnd::Last
                    },
                )
            },
        )
    }

    /// Resolves `len` bytes of `sges`, starting at the message offset `skip`. Calls `on_span` for
    /// each SGE with its span and the corresponding range within `0..len`.
    #[inline(always)]
    fn for_each_span(
        &self,
        sges: impl IntoIterator<Item = Sge>,
        mut skip: u32,
        len: usize,
        required: Access,
        access_context: AccessContext,
        mut on_span: impl FnMut(Span<'_>, Range<usize>) -> Result<(), AccessError>,
    ) -> Result<(), AccessError> {
        let mut sges = sges.into_iter();
        let mut position = 0;
        while position < len {
            let sge = sges.next().ok_or(AccessError::ListTooShort)?;
            if skip >= sge.len {
                skip -= sge.len;
                continue;
            }
            let part = ((sge.len - skip) as usize).min(len - position);
            let addr = sge
                .addr
                .checked_add(skip.into())
                .ok_or(AccessError::Wraps)?;
            on_span(
                self.resolve(sge.lkey, addr, part as u64, required, access_context)?,
                position..position + part,
            )?;
            position += part;
            skip = 0;
        }
        Ok(())
    }

    #[inline]
    fn get_cache_slot(&self, index: u32) -> &Cell<Option<NonNull<StagEntry>>> {
        &self.cache[index as usize % CACHE_SIZE]
    }

    #[inline(always)]
    fn find(&self, stag: Stag) -> Result<&StagEntry, AccessError> {
        let cache = self.get_cache_slot(stag.index()).get();
        // SAFETY: `entries` owns every entry that `cache` points to: `insert` and `remove` clear
        // the pointer before they drop an entry, and cannot run while `self` is borrowed.
        match cache.map(|entry| unsafe { entry.as_ref() }) {
            Some(entry) if entry.stag().index() == stag.index() => Ok(entry),
            _ => self.find_in_map(stag.index()),
        }
    }

    #[inline(never)]
    fn find_in_map(&self, index: u32) -> Result<&StagEntry, AccessError> {
        let entry: &StagEntry = self.entries.get(&index).ok_or(AccessError::InvalidStag)?;
        self.get_cache_slot(index).set(Some(entry.into()));
        Ok(entry)
    }
}

/// A multiplicative hash. The control plane chooses STag indices at random, so it needs no
/// collision resistance.
#[derive(Default)]
struct IndexHasher(u64);

impl Hasher for IndexHasher {
    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes
            .iter()
            .rev()
            .fold(self.0, |index, &byte| index << 8 | u64::from(byte));
    }

    fn finish(&self) -> u64 {
        self.0.wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }
}
