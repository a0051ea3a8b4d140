//! A program's request for the kernel's network, which `rnic exec` passes in its environment.

use std::env;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::value::check_range;
use crate::{Config, Error, PortConfig, PortKind};

/// The meaning of `rnic exec --network host`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostNetworkRequest {
    /// The required `port.port_offset`. `None` accepts that of a socket port, and otherwise means 0.
    pub port_offset: Option<u16>,
}

impl HostNetworkRequest {
    /// The environment variable that `--network` sets.
    pub const NETWORK_VARIABLE: &str = "RNIC_NETWORK";
    /// The environment variable that `--port-offset` sets.
    pub const PORT_OFFSET_VARIABLE: &str = "RNIC_PORT_OFFSET";

    /// Returns the request in this process's environment, if there is one.
    pub fn from_environment() -> Result<Option<Self>, Error> {
        let get_variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        match get_variable(Self::NETWORK_VARIABLE) {
            None => return Ok(None),
            Some(value) if value == "host" => {}
            Some(value) => {
                let message = format!(r#"expected "host", found {value:?}"#);
                return Err(Error::at(Self::NETWORK_VARIABLE, message));
            }
        }
        let parse_offset = |value: std::ffi::OsString| {
            (value.to_str().and_then(|text| text.parse().ok())).ok_or_else(|| {
                let message = format!("expected a port offset, found {value:?}");
                Error::at(Self::PORT_OFFSET_VARIABLE, message)
            })
        };
        let port_offset = get_variable(Self::PORT_OFFSET_VARIABLE).map(parse_offset);
        Ok(Some(Self {
            port_offset: port_offset.transpose()?,
        }))
    }

    /// Fails if an RNIC with `port` cannot serve this request.
    pub fn check_port(self, port: Option<&PortConfig>) -> Result<(), Error> {
        let offset = self.port_offset.unwrap_or(0);
        check_range("--port-offset", offset, 0..=PortConfig::MAX_PORT_OFFSET)?;
        match port {
            Some(port) if port.kind != PortKind::Socket => Err(Error::new(format!(
                "--network host conflicts with this RNIC's port of kind {}; omit the flag to use \
                 that port, or use another RNIC (omit --config, or set RNIC_RUNTIME_DIR)",
                port.kind
            ))),
            Some(port) if self.port_offset.is_some_and(|it| it != port.port_offset) => {
                Err(Error::new(format!(
                    "--port-offset {offset} conflicts with this RNIC's port.port_offset = {}",
                    port.port_offset
                )))
            }
            _ => Ok(()),
        }
    }
}

impl Config {
    /// Loads the configuration of an RNIC that a program embeds. With a `request`, it gets a socket
    /// port unless it has one.
    pub fn load_with_request(
        path: impl AsRef<Path>,
        request: Option<HostNetworkRequest>,
    ) -> Result<Self, Error> {
        let mut config = Self::load(path)?;
        if let Some(request) = request {
            request.check_port(config.port.as_ref())?;
            config.port.get_or_insert_with(|| PortConfig {
                port_offset: request.port_offset.unwrap_or(0),
                ..PortConfig::socket()
            });
        }
        Ok(config)
    }
}
