//! Checks that a PCI device is bound to a user-space driver that this user can open.

use std::path::Path;

use rnic_config::{Error, PortConfig};
use rustix::fs::Access;

use super::files::check_access;

pub(super) fn check_device(port: &PortConfig) -> Result<(), Error> {
    let address = port.pci_address();
    let device = Path::new("/sys/bus/pci/devices").join(&address);
    if !device.exists() {
        return Err(Error::at(
            "port.device",
            format!("there is no PCI device {address}; `dpdk-devbind.py --status` lists the NICs"),
        ));
    }
    let read_link_name = |name| {
        Some(
            device
                .join(name)
                .read_link()
                .ok()?
                .file_name()?
                .to_str()?
                .to_owned(),
        )
    };
    let node = match read_link_name("driver").as_deref() {
        Some("vfio-pci") => {
            let group = read_link_name("iommu_group").unwrap_or_default();
            let iommu_node = Path::new("/dev/vfio").join(&group);
            let noiommu_node = Path::new("/dev/vfio").join(format!("noiommu-{group}"));
            if noiommu_node.exists() {
                noiommu_node
            } else {
                iommu_node
            }
        }
        Some("uio_pci_generic" | "igb_uio") => device.join("config"),
        other => {
            return Err(Error::at(
                "port.device",
                format!(
                    "{address} is bound to {}; expected vfio-pci: run `modprobe vfio-pci` and \
                 `dpdk-devbind.py --bind=vfio-pci {address}`, which takes the NIC from the kernel",
                    other.unwrap_or("no driver"),
                ),
            ));
        }
    };
    check_access(&node, Access::READ_OK | Access::WRITE_OK).map_err(|cause| {
        let node = node.display();
        Error::at("port.device", format!("no permission for {node}: {cause}; run as root, or with vfio-pci `chown` it to this user"))
    })
}
