//! Large transmit buffers, whose bytes a frame refers to through a chain of indirect mbufs.
//!
//! A buffer is an mbuf. Its owner and each indirect mbuf hold a reference, so it returns to its pool
//! only when the owner has dropped it and the device has transmitted every frame that refers to it.

use std::ptr::NonNull;

use rnic_dpdk_sys as sys;

use crate::pool::Pool;

pub(crate) const BUFFER_LEN: usize = u16::MAX as usize;
/// 16 MiB for each queue. Data that finds no free buffer is copied into its frames.
const BUFFER_COUNT: usize = 256;
/// The maximum number of mbufs in a frame: one for the headers, and those of a whole buffer.
pub(crate) const MAX_CHAIN_LEN: usize = 1 + BUFFER_LEN.div_ceil(sys::RNIC_MAX_SEGMENT_LEN as usize);

/// The address of a buffer's mbuf and of its data.
#[derive(Clone, Copy)]
pub(crate) struct BufferAddress {
    mbuf: NonNull<sys::rte_mbuf>,
    pub data: *mut u8,
}

// SAFETY: these are only addresses. Each use of them is unsafe.
unsafe impl Send for BufferAddress {}
// SAFETY: as for `Send`.
unsafe impl Sync for BufferAddress {}

impl BufferAddress {
    /// Takes a reference to a free buffer of `pool`, which is from [`Pool::new_shared`].
    fn allocate(pool: &Pool) -> Option<Self> {
        let mut data = std::ptr::null_mut();
        // SAFETY: the pool is thread-safe, and `data` is writable.
        let mbuf = NonNull::new(unsafe { sys::rnic_mbuf_alloc_whole(pool.as_ptr(), &mut data) })?;
        Some(Self { mbuf, data })
    }

    /// # Safety
    ///
    /// The caller holds a reference from [`Self::allocate`], and the pool still exists.
    pub unsafe fn release(self) {
        // SAFETY: the caller owns the reference. The count is atomic and the pool is thread-safe.
        unsafe { sys::rnic_mbufs_free(&mut self.mbuf.as_ptr(), 1) }
    }
}

/// The pools of one TX queue.
pub(crate) struct GatherPools {
    buffers: Pool,
    /// Used only by the `TxQueue`, and by the driver during its calls.
    indirect_mbufs: Pool,
    /// Every buffer, in ascending order.
    addresses: Vec<BufferAddress>,
}

impl GatherPools {
    /// Returns `None` if there is not enough memory.
    pub fn new(tx_ring_size: u16, numa_node: i32) -> Option<Self> {
        let buffers = Pool::new_shared(BUFFER_COUNT, BUFFER_LEN as u16, numa_node)?;
        let indirect_count = usize::from(tx_ring_size) + BUFFER_COUNT * MAX_CHAIN_LEN;
        let indirect_mbufs = Pool::new(indirect_count, 0, numa_node, true).ok()?;
        let mut addresses: Vec<_> =
            std::iter::from_fn(|| BufferAddress::allocate(&buffers)).collect();
        for address in &addresses {
            // SAFETY: each was just allocated.
            unsafe { address.release() };
        }
        addresses.sort_by_key(|address| address.data);
        Some(Self {
            buffers,
            indirect_mbufs,
            addresses,
        })
    }

    /// Takes a reference to a free buffer.
    pub fn allocate_buffer(&self) -> Option<BufferAddress> {
        BufferAddress::allocate(&self.buffers)
    }

    pub fn get_free_count(&self) -> usize {
        self.buffers.get_free_count() + self.indirect_mbufs.get_free_count()
    }

    /// Appends `tail` to the frame in `head`: by reference if it lies in a buffer, and otherwise as a
    /// copy in a free buffer. Returns false if a pool is empty. `head` may then have a part of it.
    ///
    /// # Safety
    ///
    /// The caller is the `TxQueue`, and owns `head`, which is not chained yet.
    pub unsafe fn append_tail(&self, head: *mut sys::rte_mbuf, tail: &[u8]) -> bool {
        let Ok(len) = u16::try_from(tail.len()) else {
            return false;
        };
        // SAFETY: the caller guarantees `head` and the use of `indirect_mbufs`. Both uses below
        // pass a range of an allocated buffer.
        let attach = |buffer: BufferAddress, offset: u16| unsafe {
            let pool = self.indirect_mbufs.as_ptr();
            sys::rnic_mbuf_attach_tail(head, pool, buffer.mbuf.as_ptr(), offset, len)
        };
        // A reference into a buffer can only be borrowed from its `PortBuffer`.
        if let Some((buffer, offset)) = self.find_buffer(tail) {
            return attach(buffer, offset);
        }
        let Some(buffer) = self.allocate_buffer() else {
            return false;
        };
        // SAFETY: this function holds the only reference to the buffer, which `tail` fits in.
        unsafe {
            (buffer.data).copy_from_nonoverlapping(tail.as_ptr(), tail.len());
            let is_attached = attach(buffer, 0);
            buffer.release();
            is_attached
        }
    }

    /// Returns the buffer that contains `bytes`, and their offset in it.
    fn find_buffer(&self, bytes: &[u8]) -> Option<(BufferAddress, u16)> {
        let start = bytes.as_ptr().addr();
        let count = (self.addresses).partition_point(|address| address.data.addr() <= start);
        let buffer = self.addresses[count.checked_sub(1)?];
        let offset = start - buffer.data.addr();
        (offset + bytes.len() <= BUFFER_LEN).then_some((buffer, offset as u16))
    }
}
