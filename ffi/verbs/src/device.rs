//! The device list, which has one device, and the context type.

use std::ffi::{CStr, c_char, c_int};

use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use crate::abi::to_c_string;
use crate::call::{self, Result, require};
use crate::event_queue::EventQueue;
use crate::object::Object;
use crate::process::{self, Process};
use crate::sys::*;

pub const NAME: &CStr = c"rnic0";
/// The device node in `/dev/infiniband`.
pub const NODE_NAME: &str = "uverbs0";
pub const DEVICE_DIRECTORY: &str = "/sys/class/infiniband/rnic0";
pub const VERBS_DIRECTORY: &str = "/sys/class/infiniband_verbs/uverbs0";
pub const PORT: u8 = 1;
/// The default partition, with full membership.
pub const PKEY: u16 = 0xffff;

/// Set by `ibv_get_device_list`, which does not open the RNIC. `getifaddrs` then opens it.
pub static IS_DEVICE_LISTED: AtomicBool = AtomicBool::new(false);

pub fn require_port(port: impl Into<u32>) -> Result<()> {
    let port = port.into();
    let reason = format_args!("port_num {port} is invalid; the only port is {PORT}");
    require(port == u32::from(PORT), reason)
}

/// The padding is for other providers' libraries, which read past the `ibv_device` to identify theirs.
#[repr(C)]
struct Device(ibv_device, [usize; 16]);

static DEVICE: LazyLock<Device> = LazyLock::new(|| {
    let is_iwarp = process::is_flag_set("RNIC_IWARP") || process::is_flag_set("RNIC_STRICT");
    let (node_type, transport_type) = match is_iwarp {
        true => (IBV_NODE_RNIC, IBV_TRANSPORT_IWARP),
        false => (IBV_NODE_CA, IBV_TRANSPORT_IB),
    };
    let device = ibv_device {
        node_type,
        transport_type,
        name: to_c_string(NAME.to_bytes()),
        dev_name: to_c_string(NODE_NAME.as_bytes()),
        dev_path: to_c_string(VERBS_DIRECTORY.as_bytes()),
        ibdev_path: to_c_string(DEVICE_DIRECTORY.as_bytes()),
        ..Default::default()
    };
    Device(device, [0; _])
});

pub fn get_device() -> *mut ibv_device {
    ptr::from_ref::<Device>(&DEVICE).cast_mut().cast()
}

/// Whether the device reports RoCE, as it does unless `rnic exec` has `--iwarp` or `--strict`.
pub fn is_roce() -> bool {
    DEVICE.0.transport_type == IBV_TRANSPORT_IB
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_list(count: Option<&mut c_int>) -> Box<[*mut ibv_device; 2]> {
    IS_DEVICE_LISTED.store(true, Ordering::Relaxed);
    if let Some(count) = count {
        *count = 1;
    }
    Box::new([get_device(), ptr::null_mut()])
}

#[unsafe(no_mangle)]
extern "C" fn ibv_free_device_list(_: Option<Box<[*mut ibv_device; 2]>>) {}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_name(_: *mut ibv_device) -> *const c_char {
    NAME.as_ptr()
}

/// The kernel has no index for the device. With one, UCX would ask the kernel about another device.
#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_index(_: *mut ibv_device) -> c_int {
    -1
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_guid(_: *mut ibv_device) -> u64 {
    let guid = || Ok(Process::get()?.rnic.device().guid.to_be());
    call::run_guarded("ibv_get_device_guid", guid).unwrap_or(0)
}

/// MRs are not pinned, so `fork` needs no preparation.
#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> ibv_fork_status {
    IBV_FORK_UNNEEDED
}

pub struct ContextState {
    pub process: &'static Process,
    /// Asynchronous events.
    pub events: Arc<EventQueue>,
    /// Whether this is the context that rdma_cm gives to programs.
    pub is_cm_context: bool,
}

/// The program's handle points to the `ibv_context`, which is the last field of a `verbs_context`.
pub type Context = Object<ibv_context, ContextState>;
