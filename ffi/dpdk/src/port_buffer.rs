//! A large transmit buffer, as the link layer holds it.

use std::ops::{Deref, DerefMut};
use std::slice;
use std::sync::Arc;

use rnic_link::TxBuffer;

use crate::gather::{BUFFER_LEN, BufferAddress};
use crate::handle::PortHandle;

/// The owner's reference to a buffer.
pub(crate) struct PortBuffer {
    address: BufferAddress,
    /// Keeps the pool alive.
    _port: Arc<PortHandle>,
}

impl PortBuffer {
    pub fn allocate(port: &Arc<PortHandle>, queue_index: u16) -> Option<Self> {
        let state = &port.access.queue_states[usize::from(queue_index)];
        Some(Self {
            address: state.gather_pools.as_ref()?.allocate_buffer()?,
            _port: port.clone(),
        })
    }
}

impl Deref for PortBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the buffer is allocated and has this length. Drivers only read a frame's tail.
        unsafe { slice::from_raw_parts(self.address.data, BUFFER_LEN) }
    }
}

impl DerefMut for PortBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` excludes other references.
        unsafe { slice::from_raw_parts_mut(self.address.data, BUFFER_LEN) }
    }
}

impl TxBuffer for PortBuffer {}

impl Drop for PortBuffer {
    fn drop(&mut self) {
        // SAFETY: `allocate` took the reference, and `_port` keeps the pool.
        unsafe { self.address.release() }
    }
}
