//! The attributes of the device and its port.

use std::ffi::c_int;
use std::mem::{MaybeUninit, offset_of};

use rnic_api::raw::MAX_MULTICAST_ATTACHMENTS;

use crate::abi::{to_c_string, write_sized};
use crate::call::{self, require};
use crate::device::{Context, PKEY, require_port};
use crate::gid;
use crate::process::Process;
use crate::sys::*;

/// A locally administered OUI, which the IEEE assigns to no vendor. Programs take 0xffffff for rxe.
pub const VENDOR_ID: u32 = 0x02_726e;

// InfiniBand's codes for a port's physical state, width and speed.
const DISABLED: u8 = 3;
pub const LINK_UP: u8 = 5;
const FOUR_LANES: u8 = 2;
const EDR: u8 = 32;
/// Four EDR lanes, in the units of `ibv_query_port_speed`: 100 Mb/s.
const PORT_SPEED: u64 = 1000;
/// The same, in the format of the sysfs file `rate`.
pub const PORT_RATE: &str = "100 Gb/sec (4X EDR)";

fn get_device_attributes(process: &Process) -> ibv_device_attr {
    let device = process.rnic.device();
    let limits = &device.limits;
    let to_int = |limit: u32| c_int::try_from(limit).unwrap_or(c_int::MAX);
    // These are 8-bit fields in `ibv_qp_attr` and `rdma_conn_param`.
    let (ird, ord) = (limits.ird.min(255).into(), limits.ord.min(255).into());
    ibv_device_attr {
        fw_ver: to_c_string(env!("CARGO_PKG_VERSION").as_bytes()),
        node_guid: device.guid.to_be(),
        sys_image_guid: device.guid.to_be(),
        max_mr_size: limits.region_size,
        page_size_cap: !0xfff,
        vendor_id: VENDOR_ID,
        vendor_part_id: 1,
        hw_ver: 1,
        max_qp: to_int(limits.qps),
        max_qp_wr: to_int(limits.queue_depth),
        device_cap_flags: IBV_DEVICE_SYS_IMAGE_GUID
            | IBV_DEVICE_RC_RNR_NAK_GEN
            | IBV_DEVICE_XRC
            | IBV_DEVICE_MEM_WINDOW
            | IBV_DEVICE_MEM_WINDOW_TYPE_2B
            | IBV_DEVICE_MEM_MGT_EXTENSIONS,
        max_sge: to_int(limits.sges),
        max_sge_rd: if process.strict {
            1
        } else {
            to_int(limits.sges)
        },
        max_cq: to_int(limits.cqs),
        max_cqe: to_int(limits.cq_depth),
        max_mr: to_int(limits.regions),
        max_pd: to_int(limits.pds),
        max_qp_rd_atom: ird,
        max_qp_init_rd_atom: ord,
        max_res_rd_atom: to_int(limits.qps).saturating_mul(ird),
        atomic_cap: match process.strict {
            true => IBV_ATOMIC_NONE,
            false => IBV_ATOMIC_HCA,
        },
        max_mw: to_int(limits.windows),
        max_srq: to_int(limits.srqs),
        max_srq_wr: to_int(limits.srq_depth),
        max_srq_sge: to_int(limits.sges),
        max_ah: c_int::MAX,
        max_mcast_grp: to_int(MAX_MULTICAST_ATTACHMENTS),
        max_mcast_qp_attach: to_int(MAX_MULTICAST_ATTACHMENTS),
        max_total_mcast_qp_attach: to_int(MAX_MULTICAST_ATTACHMENTS),
        max_pkeys: 1,
        phys_port_cnt: 1,
        ..Default::default()
    }
}

pub fn get_port_attributes(process: &Process) -> ibv_port_attr {
    let device = process.rnic.device();
    ibv_port_attr {
        state: match process.rnic.is_port_active() {
            true => IBV_PORT_ACTIVE,
            false => IBV_PORT_DOWN,
        },
        phys_state: match process.rnic.link_up() || device.addresses.is_empty() {
            true => LINK_UP,
            false => DISABLED,
        },
        // `active_mtu` limits datagrams. A connection is segmented by TCP, so any path MTU is valid.
        max_mtu: IBV_MTU_4096,
        active_mtu: IBV_MTU_256 + (device.datagram_mtu / 256).ilog2(),
        gid_tbl_len: gid::get_table_len(gid::get_addresses(process).len()) as c_int,
        port_cap_flags: IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
        max_msg_sz: device.limits.message_size,
        pkey_tbl_len: 1,
        lid: device.lid,
        max_vl_num: 1,
        active_width: FOUR_LANES,
        active_speed: EDR,
        link_layer: IBV_LINK_LAYER_ETHERNET as u8,
        ..Default::default()
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_device(context: &Context, out: &mut MaybeUninit<ibv_device_attr>) -> c_int {
    out.write(get_device_attributes(context.process));
    0
}

pub unsafe extern "C" fn query_device_ex(
    context: &Context,
    _: *const ibv_query_device_ex_input,
    out: *mut ibv_device_attr_ex,
    len: usize,
) -> c_int {
    let orig_attr = get_device_attributes(context.process);
    let attributes = ibv_device_attr_ex {
        orig_attr,
        device_cap_flags_ex: orig_attr.device_cap_flags.into(),
        phys_port_cnt_ex: 1,
        ..Default::default()
    };
    // SAFETY: `len` is the size of the program's structure.
    unsafe { write_sized(&attributes, out, len) };
    0
}

pub unsafe extern "C" fn query_port(
    context: &Context,
    port: u8,
    out: *mut ibv_port_attr,
    len: usize,
) -> c_int {
    call::return_errno("ibv_query_port", || {
        require_port(port)?;
        // SAFETY: `len` is the size of the program's structure.
        unsafe { write_sized(&get_port_attributes(context.process), out, len) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_port(context: &Context, port: u8, out: *mut ibv_port_attr) -> c_int {
    let len = offset_of!(ibv_port_attr, port_cap_flags2);
    // SAFETY: this symbol takes the original `ibv_port_attr`, which ends before `port_cap_flags2`.
    unsafe { query_port(context, port, out, len) }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_port_speed(_: &Context, port: u32, out: &mut MaybeUninit<u64>) -> c_int {
    call::return_errno("ibv_query_port_speed", || {
        require_port(port)?;
        out.write(PORT_SPEED);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_pkey(
    _: &Context,
    port: u8,
    index: c_int,
    out: &mut MaybeUninit<u16>,
) -> c_int {
    call::return_minus_one("ibv_query_pkey", || {
        require_port(port)?;
        require(index == 0, "index must be 0; the P_Key table has one entry")?;
        out.write(PKEY);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_pkey_index(_: &Context, port: u8, pkey: u16) -> c_int {
    call::return_minus_one("ibv_get_pkey_index", || {
        require_port(port)?;
        require(pkey == PKEY, "pkey must be 0xffff, the only P_Key")
    })
}
