//! Checks that this host can run a configuration. Each error says how to correct the host.
//! The checks start nothing and modify nothing.

mod address;
mod capabilities;
mod cores;
mod files;
mod hugepages;
mod interface;
mod memif;
mod pci;

use std::net::UdpSocket;

use nix::unistd::Group;
use rnic_config::{AttachConfig, Config, Error, MetricsConfig, PortConfig, PortKind};

/// Checks the cores, the port, the group and the metrics address of a validated `config`.
pub fn check_host(config: &Config) -> Result<(), Error> {
    cores::check_available(&config.dataplane.cores)
        .and_then(|()| config.port.iter().try_for_each(check_port))
        .and_then(|()| resolve_attach_group(&config.attach).map(drop))
        .and_then(|()| config.metrics.iter().try_for_each(check_metrics_address))
        .map_err(|error| error.with_file(config.file.as_deref()))
}

/// Returns the GID of `attach.group`, which is a group name or a number.
pub fn resolve_attach_group(config: &AttachConfig) -> Result<Option<u32>, Error> {
    let resolve = |name: &String| {
        let group = Group::from_name(name).ok().flatten();
        (group.map(|group| group.gid.as_raw()).or(name.parse().ok()))
            .ok_or_else(|| Error::at("attach.group", format!("group {name:?} does not exist")))
    };
    config.group.as_ref().map(resolve).transpose()
}

/// Checks the device, the permission to use it, the addresses and, if required, hugepages.
pub(crate) fn check_port(port: &PortConfig) -> Result<(), Error> {
    match port.kind {
        PortKind::Memif => memif::check_socket_path(port),
        PortKind::AfXdp | PortKind::AfPacket => interface::check_existing(port),
        PortKind::Tap => interface::check_tap(),
        PortKind::Pci => pci::check_device(port),
        PortKind::Vdev => Ok(()),
        PortKind::Socket => crate::socket_port::check_addresses(port),
    }?;
    address::check_conflicts(port)?;
    if port.kernel_tap.is_some() {
        interface::check_tap().map_err(|error| error.with_key("port.kernel_tap"))?;
    }
    if port.uses_hugepages() {
        hugepages::check_available()?;
    }
    Ok(())
}

fn check_metrics_address(config: &MetricsConfig) -> Result<(), Error> {
    let ip = config.listen.ip();
    UdpSocket::bind((ip, 0)).map(drop).map_err(|_| {
        Error::at(
            "metrics.listen",
            format!("{ip} is not assigned to a kernel interface"),
        )
    })
}
