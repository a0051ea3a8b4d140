//! Remotely accessible memory.

use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use rnic_queues::Memory;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::buffer::Block;
use crate::raw::{Pd, QpId};
use crate::{Access, Remote, Result, Rnic};

/// A zero-initialized MR that peers can access until it is dropped. Its contents can change at any
/// time, so they are accessed only by copies, [atomics](Self::as_atomics) and [views](Self::view).
pub struct Exposed {
    bytes: Memory,
    block: Block,
}

impl Rnic {
    /// Creates an MR that the peers of all connections can access.
    /// [`Connection::expose`](crate::Connection::expose) restricts one to a single peer.
    pub fn expose(&self, len: usize, access: Access) -> Result<Exposed> {
        Exposed::new(&self.0, len, access, None)
    }
}

impl Exposed {
    pub(crate) fn new(pd: &Pd, len: usize, access: Access, stream: Option<QpId>) -> Result<Self> {
        let block = Block::new(pd, len, access & Access::REMOTE, stream)?;
        // SAFETY: `block` keeps the `len` bytes mapped while `Self` exists, and the only
        // references to them are to atomics.
        let bytes = unsafe { Memory::borrowed(block.memory.as_ptr(), len) };
        Ok(Self { bytes, block })
    }

    /// The rkey and tagged offset of the first byte.
    pub fn remote(&self) -> Remote {
        self.block.region.remote(0)
    }

    /// Copies the bytes at `offset` to `out`. Once a read has returned the last byte of a Write,
    /// later reads return all of that Write.
    ///
    /// # Panics
    /// If they are out of bounds.
    pub fn read(&self, offset: usize, out: &mut [u8]) {
        self.bytes.read(offset, out);
        fence(Ordering::Acquire);
    }

    /// Copies `bytes` to `offset`.
    ///
    /// # Panics
    /// If they are out of bounds.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.bytes.write(offset, bytes);
    }

    /// The memory as 64-bit words in native byte order, without any trailing partial word.
    /// Operations on them are atomic with respect to the peers' atomics. Once an `Acquire` load has
    /// returned the last word of a Write, later loads return all of that Write.
    pub fn as_atomics(&self) -> &[AtomicU64] {
        let word_count = self.bytes.len() / size_of::<AtomicU64>();
        // SAFETY: the allocation is page-aligned, has at least `word_count` words, and lives as long
        // as `self`. Any bits are a valid `AtomicU64`, which may change under a shared reference.
        unsafe { std::slice::from_raw_parts(self.block.memory.as_ptr().cast(), word_count) }
    }

    /// Returns a view of `count` values at the byte `offset`. `T` is an integer, a float, an array of
    /// those, or a type that derives the three traits of the `zerocopy` crate.
    ///
    /// # Panics
    /// If they are out of bounds, or `offset` is not a multiple of the alignment of `T`.
    pub fn view<T: FromBytes + IntoBytes + Immutable>(
        &self,
        offset: usize,
        count: usize,
    ) -> VolatileSlice<'_, T> {
        let (size, alignment, len) = (size_of::<T>(), align_of::<T>(), self.bytes.len());
        let end = (count.checked_mul(size)).and_then(|view_len| view_len.checked_add(offset));
        assert!(
            end.is_some_and(|end| end <= len),
            "{count} values of {size} bytes at offset {offset} exceed the MR's {len} bytes"
        );
        assert!(
            offset.is_multiple_of(alignment),
            "offset {offset} is not a multiple of the type's alignment, {alignment}"
        );
        VolatileSlice {
            exposed: self,
            offset,
            count,
            element_type: PhantomData,
        }
    }

    /// Like [`view`](Self::view), for a view that can also store. It borrows the memory exclusively,
    /// so that a store races with no access of this program.
    pub fn view_mut<T: FromBytes + IntoBytes + Immutable>(
        &mut self,
        offset: usize,
        count: usize,
    ) -> VolatileSliceMut<'_, T> {
        VolatileSliceMut(self.view(offset, count))
    }
}

/// Values of type `T` in [`Exposed`] memory. Each call accesses the memory again. An aligned word of
/// up to 8 bytes is never torn, but a larger value can mix the words of concurrent writes.
pub struct VolatileSlice<'a, T> {
    exposed: &'a Exposed,
    offset: usize,
    count: usize,
    element_type: PhantomData<fn(T) -> T>,
}

impl<T: FromBytes + IntoBytes + Immutable> VolatileSlice<'_, T> {
    /// The number of values.
    pub fn len(&self) -> usize {
        self.count
    }

    /// Whether there is no value.
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Loads the value at `index`, with the ordering of [`Exposed::read`].
    ///
    /// # Panics
    /// If `index` is out of bounds.
    #[inline]
    pub fn load(&self, index: usize) -> T {
        let mut value = T::new_zeroed();
        (self.exposed).read(self.get_offset(index), value.as_mut_bytes());
        value
    }

    /// The rkey and tagged offset of the value at `index`, which must be in bounds.
    pub fn remote(&self, index: usize) -> Remote {
        self.exposed.block.region.remote(self.get_offset(index))
    }

    #[inline]
    fn get_offset(&self, index: usize) -> usize {
        let count = self.count;
        assert!(
            index < count,
            "index {index} is outside a view of {count} values"
        );
        self.offset + index * size_of::<T>()
    }
}

/// A [`VolatileSlice`] that can also store.
// `VolatileSlice` must not be `Clone`: a clone could load during a store.
pub struct VolatileSliceMut<'a, T>(VolatileSlice<'a, T>);

impl<T: FromBytes + IntoBytes + Immutable> VolatileSliceMut<'_, T> {
    /// Stores `value` at `index`.
    ///
    /// # Panics
    /// If `index` is out of bounds.
    #[inline]
    pub fn store(&mut self, index: usize, value: T) {
        (self.0.exposed.bytes).write(self.0.get_offset(index), value.as_bytes());
    }
}

impl<'a, T> Deref for VolatileSliceMut<'a, T> {
    type Target = VolatileSlice<'a, T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
