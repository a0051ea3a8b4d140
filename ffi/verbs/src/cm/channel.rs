//! CM event channels.

use std::sync::Arc;

use crate::call::{self, Result};
use crate::event_queue::EventQueue;
use crate::object::{Object, Owned};
use crate::process::Process;
use crate::sys::*;

pub type EventChannel = Object<rdma_event_channel, Arc<EventQueue>>;

impl EventChannel {
    pub fn new<'a>() -> Result<&'a Self> {
        let queue = EventQueue::new(Process::get()?)?;
        Ok(Self::create(rdma_event_channel { fd: queue.fd }, queue))
    }

    /// # Safety
    /// The channel is not used after this call.
    pub unsafe fn free(&self) {
        self.close();
        // SAFETY: `new` leaked the channel's box, and this is its last use.
        unsafe { Owned::<Self>::new(self.as_c()) }.free();
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_event_channel() -> *mut rdma_event_channel {
    call::return_pointer("rdma_create_event_channel", || {
        Ok(EventChannel::new()?.as_c())
    })
}

/// Closes the descriptor and leaks the structure, because programs such as rping destroy a channel
/// while their event thread is about to call `rdma_get_cm_event` again.
#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_event_channel(channel: Option<&EventChannel>) {
    call::return_errno("rdma_destroy_event_channel", || {
        channel.inspect(|channel| channel.close());
        Ok(())
    });
}
