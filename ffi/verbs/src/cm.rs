//! librdmacm, the connection manager (CM), for `RDMA_PS_TCP` and `RDMA_PS_UDP`.

mod address_list;
mod addrinfo;
mod channel;
mod connect;
mod datagram;
mod dispatch;
mod endpoint;
mod event;
mod id;
mod multicast;
mod qp_attributes;
mod queues;
mod resolve;
mod user_event;

use std::ffi::c_int;
use std::ptr;

use parking_lot::Mutex;

use crate::address;
use crate::call::{self, Result};
use crate::device::Context;
use crate::memory::Pd;
use crate::open_device;
use crate::process::{Process, ProcessLocal};
use crate::sys::*;

/// The context that all CM ids of a process share, and their default PD.
#[derive(Clone, Copy)]
pub struct SharedDevice {
    context: &'static Context,
    pd: &'static Pd,
}

impl SharedDevice {
    fn get_or_open(process: &'static Process) -> Result<Self> {
        static SHARED: ProcessLocal<Mutex<Option<SharedDevice>>> = ProcessLocal::new();
        let mut shared = SHARED.get(process).lock();
        if let Some(shared) = *shared {
            return Ok(shared);
        }
        let context = open_device::open_context(process, true)?;
        let pd = Pd::new(context, true)?;
        Ok(*shared.insert(Self { context, pd }))
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_devices(count: Option<&mut c_int>) -> Option<Box<[*mut ibv_context; 2]>> {
    let list = call::run_guarded("rdma_get_devices", || {
        let context = SharedDevice::get_or_open(Process::get()?)?.context;
        Ok(Box::new([context.as_c(), ptr::null_mut()]))
    });
    if let Some(count) = count {
        *count = list.is_ok().into();
    }
    list.ok()
}

#[unsafe(no_mangle)]
extern "C" fn rdma_free_devices(_: Option<Box<[*mut ibv_context; 2]>>) {}
