//! The GID table, which holds our IP addresses as on RoCEv2.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use crate::abi::write_sized;
use crate::call::{self, Error, Result, require};
use crate::device::{Context, PORT, require_port};
use crate::interfaces;
use crate::process::Process;
use crate::sys::*;

// The values of `ibv_query_gid_type`, whose header rdma-core does not install. An empty entry has the first.
const SYSFS_ROCE_V1: u32 = 0;
const SYSFS_ROCE_V2: u32 = 1;

/// Returns the addresses of the port's `networks`, or the loopback addresses if there is no port.
pub fn list_addresses(networks: &[IpNet]) -> Vec<IpAddr> {
    match networks {
        [] => vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()],
        networks => networks.iter().map(|network| network.addr()).collect(),
    }
}

pub fn get_addresses(process: &Process) -> Vec<IpAddr> {
    list_addresses(&process.rnic.device().addresses)
}

/// Returns `gid_tbl_len`. As on an adapter, the table ends with empty entries.
pub fn get_table_len(address_count: usize) -> usize {
    (address_count + 1).next_multiple_of(4)
}

/// Returns `None` if the entry is empty.
fn find_address(context: &Context, port: u32, index: u32) -> Result<Option<IpAddr>> {
    require_port(port)?;
    let addresses = get_addresses(context.process);
    let len = get_table_len(addresses.len());
    let reason = format_args!("GID index {index} is not less than gid_tbl_len ({len})");
    require((index as usize) < len, reason)?;
    Ok(addresses.get(index as usize).copied())
}

pub fn get_address(process: &Process, index: usize) -> Result<IpAddr> {
    let table = get_addresses(process);
    table.get(index).copied().ok_or_else(|| {
        let last = table.len() - 1;
        Error::invalid(format_args!(
            "GID index {index} has no address; the last one that has is {last}"
        ))
    })
}

pub fn from_address(address: IpAddr) -> ibv_gid {
    let address = match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    };
    ibv_gid {
        raw: address.octets(),
    }
}

pub fn to_address(gid: ibv_gid) -> IpAddr {
    // SAFETY: both members of the union are 16 bytes with no padding.
    Ipv6Addr::from(unsafe { gid.raw }).to_canonical()
}

fn get_entry(context: &Context, port: u32, index: u32) -> Result<ibv_gid_entry> {
    let address = find_address(context, port, index)?.ok_or(Error::silent(libc::ENODATA))?;
    Ok(ibv_gid_entry {
        gid: from_address(address),
        gid_index: index,
        port_num: port,
        gid_type: IBV_GID_TYPE_ROCE_V2,
        ndev_ifindex: interfaces::find_interface_index(address),
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid(
    context: &Context,
    port: u8,
    index: u32,
    out: &mut MaybeUninit<ibv_gid>,
) -> c_int {
    call::return_minus_one("ibv_query_gid", || {
        let address = find_address(context, port.into(), index)?;
        out.write(address.map(from_address).unwrap_or_default());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid_type(
    context: &Context,
    port: u8,
    index: u32,
    out: &mut MaybeUninit<u32>,
) -> c_int {
    call::return_minus_one("ibv_query_gid_type", || {
        let address = find_address(context, port.into(), index)?;
        out.write(address.map_or(SYSFS_ROCE_V1, |_| SYSFS_ROCE_V2));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_ex(
    context: &Context,
    port: u32,
    index: u32,
    out: *mut ibv_gid_entry,
    flags: u32,
    len: usize,
) -> c_int {
    call::return_errno("ibv_query_gid_ex", || {
        require(flags == 0, "flags must be 0")?;
        // SAFETY: `len` is the size of the program's structure.
        unsafe { write_sized(&get_entry(context, port, index)?, out, len) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ibv_query_gid_table(
    context: &Context,
    out: *mut ibv_gid_entry,
    max_entries: usize,
    flags: u32,
    len: usize,
) -> isize {
    let fill = || {
        let count = get_addresses(context.process).len();
        require(flags == 0, "flags must be 0")?;
        require(
            count <= max_entries,
            format_args!("max_entries is {max_entries}, but the table has {count} entries"),
        )?;
        for index in 0..count {
            let entry = get_entry(context, PORT.into(), index as u32)?;
            // SAFETY: `out` has `max_entries` entries of `len` bytes, and `index` is less than that.
            unsafe { write_sized(&entry, out.byte_add(index * len), len) };
        }
        Ok(count as isize)
    };
    call::run_guarded("ibv_query_gid_table", fill).unwrap_or_else(|errno| -errno as isize)
}
