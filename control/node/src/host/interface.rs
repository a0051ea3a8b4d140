//! Checks the kernel interface that a port attaches to or creates.

use rnic_config::{Error, PortConfig, PortKind};
use rustix::fs::Access;
use rustix::net::{AddressFamily, SocketFlags, SocketType, netdevice, socket_with};
use rustix::thread::CapabilitySet;

use super::capabilities;
use super::files::{check_access, read_attribute};

const IFF_UP: u32 = 1;

pub(super) fn check_existing(port: &PortConfig) -> Result<(), Error> {
    let name = &port.device;
    let index = socket_with(
        AddressFamily::UNIX,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        None,
    )
    .and_then(|socket| netdevice::name_to_index(socket, name));
    let Ok(index) = index else {
        return Err(Error::at(
            "port.device",
            format!(
                "there is no interface {name} in this network namespace; `ip link` lists those that exist"
            ),
        ));
    };
    match port.kind {
        PortKind::AfXdp => capabilities::check_af_xdp(port),
        _ => capabilities::require(port.kind, CapabilitySet::NET_RAW),
    }?;

    // sysfs describes the network namespace that mounted it, which may differ from this process's.
    let read_interface_attribute =
        |file: &str| read_attribute(format!("/sys/class/net/{name}/{file}"));
    if read_interface_attribute("ifindex") != Some(index.to_string()) {
        return Ok(());
    }
    let flags = read_interface_attribute("flags")
        .and_then(|hex| u32::from_str_radix(hex.get(2..)?, 16).ok());
    if flags.is_some_and(|flags| flags & IFF_UP == 0) {
        return Err(Error::at(
            "port.device",
            format!("{name} is down; run `ip link set {name} up`"),
        ));
    }
    match read_interface_attribute("mtu").and_then(|mtu| mtu.parse::<usize>().ok()) {
        Some(mtu) if mtu < port.mtu => Err(Error::at(
            "port.mtu",
            format!(
                "expected at most {mtu}, the MTU of {name}; or run `ip link set {name} mtu {}`",
                port.mtu
            ),
        )),
        _ => Ok(()),
    }
}

pub(super) fn check_tap() -> Result<(), Error> {
    capabilities::require(PortKind::Tap, CapabilitySet::NET_ADMIN)?;
    check_access("/dev/net/tun", Access::READ_OK | Access::WRITE_OK).map_err(|cause| {
        let remedy = "run `modprobe tun`, or give the container that device";
        Error::at(
            "port.kind",
            format!("tap needs /dev/net/tun: {cause}; {remedy}"),
        )
    })
}
