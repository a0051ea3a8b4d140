//! The Linux capabilities and resource limits that each kind of port needs.

use std::os::fd::OwnedFd;

use nix::sys::socket::{setsockopt, sockopt};
use rnic_config::{Error, PortConfig, PortKind};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::port_params::create_port_params;

/// Fails unless the capabilities in `required`, which includes `NET_RAW` or `NET_ADMIN`, are
/// effective in this network namespace.
pub(super) fn require(kind: PortKind, required: CapabilitySet) -> Result<(), Error> {
    let missing = required - get_effective_capabilities();
    let message = if !missing.is_empty() {
        format!(
            "{kind} needs {}; run as root, run `setcap {}+ep PROGRAM`, or use memif, which needs no capability",
            format_capabilities(missing),
            format_capabilities(required).to_lowercase(),
        )
    // IP_TRANSPARENT needs either capability in the user namespace that owns the network namespace.
    } else if is_denied(|socket| setsockopt(socket, sockopt::IpTransparent, &true)) {
        format!(
            "{kind} needs {} in the user namespace that owns this network namespace",
            format_capabilities(required),
        )
    } else {
        return Ok(());
    };
    Err(Error::at("port.kind", format!("no permission: {message}")))
}

/// af_xdp opens a raw socket, loads and attaches an XDP program, and locks its UMEM in memory.
pub(super) fn check_af_xdp(port: &PortConfig) -> Result<(), Error> {
    let required = CapabilitySet::NET_RAW | CapabilitySet::NET_ADMIN | CapabilitySet::SYS_ADMIN;
    require(PortKind::AfXdp, required)?;
    // Like bpf(2), SO_RCVBUFFORCE accepts only capabilities in the initial user namespace.
    if is_denied(|socket| setsockopt(socket, sockopt::RcvBufForce, &0)) {
        let message = "no permission: af_xdp cannot load its XDP program in a user namespace; \
                       use af_packet";
        return Err(Error::at("port.kind", message));
    }
    let umem_size = rnic_dpdk::get_af_xdp_umem_size(&create_port_params(port)) as u64;
    match getrlimit(Resource::Memlock).current {
        Some(limit)
            if limit < umem_size
                && !get_effective_capabilities().contains(CapabilitySet::IPC_LOCK) =>
        {
            let message = format!(
                "no permission: af_xdp locks {} KiB for each queue, and `ulimit -l` is {} KiB; \
                 raise it, or grant CAP_IPC_LOCK",
                umem_size >> 10,
                limit >> 10,
            );
            Err(Error::at("port.kind", message))
        }
        _ => Ok(()),
    }
}

fn get_effective_capabilities() -> CapabilitySet {
    capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective)
}

/// For example, `CAP_NET_ADMIN,CAP_NET_RAW`.
fn format_capabilities(set: CapabilitySet) -> String {
    let names = set.iter_names().map(|(name, _)| format!("CAP_{name}"));
    names.collect::<Vec<_>>().join(",")
}

/// Whether `set_option` fails with `EPERM` on a temporary, unbound socket.
fn is_denied(set_option: impl FnOnce(&OwnedFd) -> nix::Result<()>) -> bool {
    let (family, flags) = (AddressFamily::INET, SocketFlags::CLOEXEC);
    socket_with(family, SocketType::DGRAM, flags, None)
        .is_ok_and(|socket| set_option(&socket) == Err(nix::Error::EPERM))
}
