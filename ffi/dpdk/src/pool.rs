//! mbuf pools.

use std::ffi::CString;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rnic_dpdk_sys as sys;

use crate::error::{Error, Parameter};

/// A stack of mbufs. Unless it is from [`Pool::new_shared`], allocating or freeing one requires
/// exclusive use of the pool.
pub(crate) struct Pool(NonNull<sys::rte_mempool>);

// SAFETY: a pool has no thread affinity.
unsafe impl Send for Pool {}
// SAFETY: `get_free_count` is an atomic load, and any use of `as_ptr` is unsafe.
unsafe impl Sync for Pool {}

impl Pool {
    pub fn new(
        count: usize,
        buffer_size: usize,
        numa_node: i32,
        uses_dma: bool,
    ) -> Result<Self, Error> {
        let data_room =
            u16::try_from(buffer_size + sys::RTE_PKTMBUF_HEADROOM as usize).map_err(|_| {
                let message = format!("a frame of {buffer_size} bytes does not fit in an mbuf");
                Error::invalid(Parameter::BufferCount, message)
            })?;
        Self::create(count, data_room, numa_node, uses_dma, false).ok_or_else(|| {
            let message = format!(
                "no memory for {count} buffers of {buffer_size} bytes; use fewer, or reserve more \
                 hugepages if the port uses them"
            );
            Error::invalid(Parameter::BufferCount, message)
        })
    }

    /// Creates a thread-safe pool for DMA. `data_room` includes the headroom.
    pub fn new_shared(count: usize, data_room: u16, numa_node: i32) -> Option<Self> {
        Self::create(count, data_room, numa_node, true, true)
    }

    fn create(
        count: usize,
        data_room: u16,
        numa_node: i32,
        uses_dma: bool,
        is_shared: bool,
    ) -> Option<Self> {
        static NEXT_POOL_ID: AtomicUsize = AtomicUsize::new(0);
        let name = CString::new(format!("rnic{}", NEXT_POOL_ID.fetch_add(1, Relaxed))).ok()?;
        let (name, count) = (name.as_ptr(), count as u32);
        // SAFETY: EAL is initialized, since pools are created only for a probed device. `name` is a
        // C string.
        let pool = unsafe {
            sys::rnic_pool_create(name, count, data_room, numa_node, uses_dma, is_shared)
        };
        NonNull::new(pool).map(Self)
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut sys::rte_mempool {
        self.0.as_ptr()
    }

    pub fn get_free_count(&self) -> usize {
        // SAFETY: the pool lives as long as `self`.
        unsafe { sys::rnic_pool_get_free_count(self.as_ptr()) as usize }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: the owning `QueueState` outlives the device and its queues, so no mbuf is in use.
        unsafe { sys::rte_mempool_free(self.as_ptr()) }
    }
}
