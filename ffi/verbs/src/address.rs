//! Conversions between C socket addresses and `SocketAddr`.

use std::net::{IpAddr, SocketAddr};

use libc::{AF_INET, AF_INET6, sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};

use crate::call::{Error, Result};

/// Returns `None` for a null pointer or `AF_UNSPEC`.
///
/// # Safety
/// `address` is null, or points to the complete structure for its `sa_family`.
pub unsafe fn from_c(address: *const sockaddr) -> Result<Option<SocketAddr>> {
    if address.is_null() {
        return Ok(None);
    }
    // SAFETY: `address` is not null, and is read as the structure for its `sa_family`.
    let (ip, port): (IpAddr, _) = unsafe {
        match (*address).sa_family.into() {
            libc::AF_UNSPEC => return Ok(None),
            AF_INET => {
                let address = address.cast::<sockaddr_in>().read_unaligned();
                let ip = address.sin_addr.s_addr.to_ne_bytes();
                (ip.into(), address.sin_port)
            }
            AF_INET6 => {
                let address = address.cast::<sockaddr_in6>().read_unaligned();
                (address.sin6_addr.s6_addr.into(), address.sin6_port)
            }
            // Not logged, because librdmacm binds an `AF_IB` address at startup to test for support.
            _ => return Err(Error::silent(libc::EAFNOSUPPORT)),
        }
    };
    Ok(Some(SocketAddr::new(ip.to_canonical(), u16::from_be(port))))
}

pub fn to_c(address: SocketAddr) -> sockaddr_storage {
    // SAFETY: all three types are valid when zeroed, and `sockaddr_storage` is large enough for the
    // others.
    unsafe {
        let mut storage: sockaddr_storage = std::mem::zeroed();
        match address.ip() {
            IpAddr::V4(ip) => {
                let c = &mut *(&raw mut storage).cast::<sockaddr_in>();
                (c.sin_family, c.sin_port) = (AF_INET as _, address.port().to_be());
                c.sin_addr.s_addr = u32::from_ne_bytes(ip.octets());
            }
            IpAddr::V6(ip) => {
                let c = &mut *(&raw mut storage).cast::<sockaddr_in6>();
                (c.sin6_family, c.sin6_port) = (AF_INET6 as _, address.port().to_be());
                c.sin6_addr.s6_addr = ip.octets();
            }
        }
        storage
    }
}
