//! Address handles (AHs). Each send WQE gets a copy of its AH, so the RNIC keeps no state for one.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::net::IpAddr;

use rnic_api::raw::{self, AddressVector, Destination, ObjectKind, QpId, UdDestination};

use crate::call::{self, Error, Result, require};
use crate::device::{Context, PORT, require_port};
use crate::gid;
use crate::memory::Pd;
use crate::object::{LiveObject, Object, Owned};
use crate::process::Process;
use crate::sys::*;

/// The hop limit of a reply, as in libibverbs.
const MAX_HOP_LIMIT: u8 = 0xff;
const FLOW_LABEL_MASK: u32 = 0xf_ffff;

pub struct AhState {
    _live: LiveObject,
    path: AddressVector,
    /// Makes `ibv_dealloc_pd` fail.
    _pd: raw::Pd,
}

pub type Ah = Object<ibv_ah, AhState>;

/// Returns the destination of a UD work request.
#[inline(always)]
pub fn to_destination(ah: Option<&Ah>, remote_qpn: u32, qkey: u32) -> Result<Destination> {
    let path = ah.ok_or_else(|| Error::invalid("ah is NULL"))?.path;
    Ok(Destination::Ud(UdDestination {
        path,
        qp: QpId(remote_qpn),
        qkey,
    }))
}

/// Returns the address of the RNIC that has the LID `dlid`, or `None` for this RNIC.
pub fn resolve_lid(process: &Process, dlid: u16) -> Result<Option<IpAddr>> {
    let device = process.rnic.device();
    if dlid == device.lid || Some(dlid) == device.alternate_lid {
        return Ok(None);
    }
    device.resolve_lid(dlid).map(Some).ok_or_else(|| {
        let advice = match device.addresses[..] {
            [] => "to reach other machines, start the program with `rnic exec --network host`",
            _ => "set is_global and grh.dgid",
        };
        Error::invalid(format_args!(
            "dlid {dlid} is not this RNIC's LID ({}), nor one in its IPv4 subnet; {advice}",
            device.lid
        ))
    })
}

/// Describes `path` if it seems to lead to another RNIC's loopback GID, which only its LID shows.
pub fn describe_foreign_loopback(process: &Process, path: &ibv_ah_attr) -> Option<String> {
    let (device, dlid, address) = (
        process.rnic.device(),
        path.dlid,
        gid::to_address(path.grh.dgid),
    );
    let is_foreign = path.is_global != 0
        && address.is_loopback()
        && raw::Device::PRIVATE_LIDS.contains(&dlid)
        && dlid != device.lid
        && Some(dlid) != device.alternate_lid;
    is_foreign.then(|| format!(
        "dgid {address} is a loopback address, but dlid {dlid} is another RNIC's; to reach other \
         machines, start both programs with `rnic exec --network host`"
    ))
}

fn resolve_path(process: &Process, attr: &ibv_ah_attr) -> Result<AddressVector> {
    require_port(attr.port_num)?;
    if let Some(reason) = describe_foreign_loopback(process, attr) {
        call::log_once(format_args!("ibv_create_ah: {reason}"));
    }
    let (device, is_global) = (process.rnic.device(), attr.is_global != 0);
    let grh = if is_global {
        attr.grh
    } else {
        Default::default()
    };
    let mut source = gid::get_address(process, grh.sgid_index.into())?;
    let address = match gid::to_address(grh.dgid) {
        address if !address.is_unspecified() => address,
        _ if attr.dlid == 0 && is_global => source,
        _ => resolve_lid(process, attr.dlid)?.unwrap_or(source),
    };
    let find_index =
        |address| (device.addresses.iter()).position(|network| network.addr() == address);
    if !address.is_multicast() && !address.is_loopback() && find_index(address).is_none() {
        let routed_source = process.rnic.source_for(address)?;
        if source.is_ipv4() != address.is_ipv4() || source.is_loopback() {
            source = routed_source;
        }
    }
    let (source_index, max_count) = (
        find_index(source).unwrap_or(0),
        AddressVector::MAX_SOURCE_COUNT,
    );
    let reason =
        format_args!("the source {source} is not among the port's first {max_count} addresses");
    require(source_index < max_count, reason)?;
    Ok(AddressVector {
        address,
        source_index: source_index as u8,
        traffic_class: grh.traffic_class,
        hop_limit: grh.hop_limit,
        flow_label: grh.flow_label & FLOW_LABEL_MASK,
    })
}

fn create_ah(pd: &Pd, attr: &ibv_ah_attr) -> Result<*mut ibv_ah> {
    let state = AhState {
        _live: LiveObject::new(pd.process, ObjectKind::Ah),
        path: resolve_path(pd.process, attr)?,
        _pd: pd.raw.clone(),
    };
    let c = ibv_ah {
        context: pd.context().as_c(),
        pd: pd.as_c(),
        handle: 0,
    };
    Ok(Ah::create(c, state).as_c())
}

/// Returns the attributes of an AH from the local address `source` to `destination`.
pub fn build_attributes(process: &Process, source: IpAddr, destination: IpAddr) -> ibv_ah_attr {
    let sgid_index = (gid::get_addresses(process).iter()).position(|&address| address == source);
    ibv_ah_attr {
        grh: ibv_global_route {
            dgid: gid::from_address(destination),
            sgid_index: sgid_index.unwrap_or(0) as u8,
            hop_limit: MAX_HOP_LIMIT,
            ..Default::default()
        },
        is_global: 1,
        port_num: PORT,
        ..Default::default()
    }
}

/// Returns the attributes of an AH for replies to the datagram of `wc`.
///
/// # Safety
/// `grh` is null or points to 40 bytes.
unsafe fn build_reply_attributes(
    process: &Process,
    port: u8,
    wc: &ibv_wc,
    grh: *const ibv_grh,
) -> Result<ibv_ah_attr> {
    require_port(port)?;
    let reason = "wc_flags lacks IBV_WC_GRH, or grh is NULL";
    require(wc.wc_flags & IBV_WC_GRH != 0 && !grh.is_null(), reason)?;
    // SAFETY: `grh` points to 40 bytes. They are in a receive buffer, which need not be aligned.
    let grh = unsafe { grh.read_unaligned() };
    let mut attr = build_attributes(
        process,
        gid::to_address(grh.dgid),
        gid::to_address(grh.sgid),
    );
    let first_word = u32::from_be(grh.version_tclass_flow);
    attr.grh.traffic_class = (first_word >> 20) as u8;
    attr.grh.flow_label = first_word & FLOW_LABEL_MASK;
    Ok(attr)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah(pd: &Pd, attr: &ibv_ah_attr) -> *mut ibv_ah {
    call::return_pointer("ibv_create_ah", || create_ah(pd, attr))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_ah_from_wc(
    pd: &Pd,
    wc: &ibv_wc,
    grh: *const ibv_grh,
    port: u8,
) -> *mut ibv_ah {
    call::return_pointer("ibv_create_ah_from_wc", || {
        // SAFETY: `grh` is null or points to a GRH, as ibv_create_ah_from_wc(3) requires.
        create_ah(pd, &unsafe {
            build_reply_attributes(pd.process, port, wc, grh)
        }?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_init_ah_from_wc(
    context: &Context,
    port: u8,
    wc: &ibv_wc,
    grh: *const ibv_grh,
    out: &mut MaybeUninit<ibv_ah_attr>,
) -> c_int {
    call::return_minus_one("ibv_init_ah_from_wc", || {
        // SAFETY: `grh` is null or points to a GRH, as ibv_create_ah_from_wc(3) requires.
        out.write(unsafe { build_reply_attributes(context.process, port, wc, grh) }?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_ah(ah: Owned<Ah>) -> c_int {
    call::return_errno("ibv_destroy_ah", || {
        ah.get()?;
        ah.free();
        Ok(())
    })
}
