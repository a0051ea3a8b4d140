//! Explains a program's failure to bind a TCP port that it already uses for RDMA. On the kernel's
//! network, both are in one port space.

use std::collections::BTreeSet;
use std::ffi::{c_int, c_void};
use std::mem::transmute;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use libc::{sockaddr, socklen_t};
use parking_lot::Mutex;

use crate::address;
use crate::call::{self, log_once};
use crate::process::{Process, ProcessLocal};
use crate::redirect::NextFunction;

/// The ports that the program has chosen for RDMA.
static RDMA_PORTS: ProcessLocal<Mutex<BTreeSet<u16>>> = ProcessLocal::new();

pub fn record_rdma_port(process: &'static Process, port: u16) {
    if process.rnic.device().uses_host_network {
        RDMA_PORTS.get(process).lock().insert(port);
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn bind(socket: c_int, local: *const sockaddr, len: socklen_t) -> c_int {
    static NEXT: NextFunction = NextFunction::new("bind\0");
    type Function = unsafe extern "C" fn(c_int, *const sockaddr, socklen_t) -> c_int;
    // SAFETY: libc defines `bind` with this signature, and the arguments are the program's.
    let status =
        unsafe { transmute::<*mut c_void, Function>(NEXT.get_address())(socket, local, len) };
    if status != 0 {
        // SAFETY: after `EADDRINUSE`, the kernel has accepted the address's length for its family.
        explain_conflict("bind", || unsafe { address::from_c(local) }.ok()?);
    }
    status
}

/// With `SO_REUSEADDR`, the conflict appears only when the second socket listens.
#[unsafe(no_mangle)]
extern "C" fn listen(socket: c_int, backlog: c_int) -> c_int {
    static NEXT: NextFunction = NextFunction::new("listen\0");
    type Function = extern "C" fn(c_int, c_int) -> c_int;
    // SAFETY: libc defines `listen` with this signature.
    let status = unsafe { transmute::<*mut c_void, Function>(NEXT.get_address()) }(socket, backlog);
    if status != 0 {
        explain_conflict("listen", || {
            // SAFETY: after `EADDRINUSE`, `socket` is an open descriptor.
            let socket = unsafe { BorrowedFd::borrow_raw(socket) };
            rustix::net::getsockname(socket).ok()?.try_into().ok()
        });
    }
    status
}

/// Logs the cause if the call `name` has failed on an RDMA port. It preserves `errno`, and calls
/// `get_address` only if that is `EADDRINUSE`.
fn explain_conflict(name: &str, get_address: impl FnOnce() -> Option<SocketAddr>) {
    if call::get_errno() != libc::EADDRINUSE {
        return;
    }
    if let Some(ports) = Process::get_if_open().and_then(|it| RDMA_PORTS.try_get(it))
        && let Some(port) = get_address().map(|address| address.port())
        && ports.lock().contains(&port)
    {
        log_once(format_args!(
            "{name}: TCP port {port} is in use by this program's RDMA endpoint. To move RDMA's ports, \
             pass --port-offset N to `rnic exec` or set port.port_offset, with the same value on every host"
        ));
    }
    call::set_errno(libc::EADDRINUSE);
}
