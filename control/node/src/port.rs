//! Opens the DPDK port that the `[port]` section describes.

use rnic_config::{Error, PortConfig, PortKind};
use rnic_dpdk::Port;

use crate::host::check_port;
use crate::port_params::{convert_error, create_kernel_tap_params, create_port_params};

/// Validates `config`, checks the host, and opens the port with 1 to `max_queues` queues. Also
/// creates the `kernel_tap` interface, if one is configured.
pub fn open_port(config: &PortConfig, max_queues: usize) -> Result<(Port, rnic_link::Port), Error> {
    config.validate()?;
    if config.kind == PortKind::Socket {
        return Err(Error::at(
            "port.kind",
            "expected a DPDK driver, found socket",
        ));
    }
    check_port(config)?;
    let (port, mut queues) =
        Port::open(&create_port_params(config), max_queues).map_err(convert_error)?;
    if let Some(params) = create_kernel_tap_params(config, queues.mac) {
        let (_, mut tap) = Port::open(&params, 1).map_err(convert_error)?;
        queues.kernel = tap.queues.pop();
    }
    Ok((port, queues))
}
