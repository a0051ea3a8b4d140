//! Network interfaces: finds the one that has a GID's address, and adds our addresses to `getifaddrs`,
//! where libfabric looks for the addresses of RDMA devices.

use std::ffi::{CStr, CString, c_int};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering;

use libc::ifaddrs;

use crate::address;
use crate::call;
use crate::device::{IS_DEVICE_LISTED, NAME};
use crate::process::{IS_OPENING, Process};

/// Returns the kernel's interfaces through `list`, and 0 or -1.
fn list_kernel_interfaces(list: &mut *mut ifaddrs) -> c_int {
    // SAFETY: libc defines `getifaddrs` with this signature.
    unsafe {
        let original: unsafe extern "C" fn(*mut *mut ifaddrs) -> c_int =
            std::mem::transmute(libc::dlsym(libc::RTLD_NEXT, c"getifaddrs".as_ptr()));
        original(list)
    }
}

/// Returns the kernel's interface that has `address`, or else the one that [`getifaddrs`] adds.
pub fn find_interface_name(address: IpAddr) -> CString {
    let mut list = ptr::null_mut();
    list_kernel_interfaces(&mut list);
    // SAFETY: `list` is null, or a list from `getifaddrs` that is not used after it is freed.
    unsafe {
        let name = std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref())
            .find(|entry| {
                matches!(address::from_c(entry.ifa_addr), Ok(Some(own)) if own.ip() == address)
            })
            .map_or(NAME, |entry| CStr::from_ptr(entry.ifa_name))
            .to_owned();
        libc::freeifaddrs(list);
        name
    }
}

/// Returns the index of the kernel's interface that has `address`, or 0.
pub fn find_interface_index(address: IpAddr) -> u32 {
    // SAFETY: the name is a C string.
    unsafe { libc::if_nametoindex(find_interface_name(address).as_ptr()) }
}

/// Returns a leaked list. `freeifaddrs` frees only the single block that libc allocated for its own
/// list.
fn create_interface_list(process: &Process) -> *mut ifaddrs {
    let networks = process.rnic.device().addresses.iter();
    let mut networks: Vec<_> = networks.map(|net| (net.addr(), net.netmask())).collect();
    if networks.is_empty() {
        networks.push((
            Ipv4Addr::LOCALHOST.into(),
            Ipv4Addr::new(255, 0, 0, 0).into(),
        ));
    }
    let leak = |ip: IpAddr| Box::into_raw(Box::new(address::to_c(SocketAddr::new(ip, 0)))).cast();
    (networks.into_iter()).rfold(ptr::null_mut(), |ifa_next, (address, mask)| {
        Box::into_raw(Box::new(ifaddrs {
            ifa_next,
            ifa_name: NAME.as_ptr().cast_mut(),
            ifa_flags: (libc::IFF_UP | libc::IFF_RUNNING) as _,
            ifa_addr: leak(address),
            ifa_netmask: leak(mask),
            ifa_ifu: ptr::null_mut(),
            ifa_data: ptr::null_mut(),
        }))
    })
}

fn get_process() -> Option<&'static Process> {
    if IS_OPENING.get() {
        return None;
    }
    let open = || call::run_guarded("getifaddrs", Process::get).ok();
    Process::get_if_open().or_else(|| IS_DEVICE_LISTED.swap(false, Ordering::Relaxed).then(open)?)
}

/// Returns the kernel's interfaces, followed by the RNIC's if the process has made an RDMA call
/// and the RNIC's addresses are not the kernel's.
#[unsafe(no_mangle)]
unsafe extern "C" fn getifaddrs(list: &mut *mut ifaddrs) -> c_int {
    static RNIC_INTERFACES: OnceLock<usize> = OnceLock::new();
    let status = list_kernel_interfaces(list);
    // SAFETY: on success, `*list` is a null-terminated list.
    unsafe {
        if let (0, Some(process)) = (status, get_process())
            && !process.rnic.device().uses_host_network
        {
            let entries = std::iter::successors((*list).as_mut(), |entry| entry.ifa_next.as_mut());
            if let Some(last) = entries.last() {
                last.ifa_next =
                    *RNIC_INTERFACES.get_or_init(|| create_interface_list(process) as usize) as _;
            }
        }
        status
    }
}
