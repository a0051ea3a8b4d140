//! Parses and validates the configuration file.
//!
//! [`Config::load`] and [`Config::parse`] return a validated configuration. Call
//! [`Config::validate`] on one that was built or modified in code. Each section's module defines
//! its keys, defaults and limits. Checks that depend on the host are in `rnic-node`.

#![forbid(unsafe_code)]

mod attach;
mod dataplane;
mod error;
mod faults;
mod host_network;
mod mac;
mod management;
mod metrics;
mod mpa;
mod port;
mod rdma;
mod target;
mod tcp;
mod value;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Deserialize;

pub use attach::AttachConfig;
pub use dataplane::{DataplaneConfig, Idle};
pub use error::Error;
pub use faults::FaultsConfig;
pub use host_network::HostNetworkRequest;
pub use ipnet::IpNet;
pub use mac::MacAddress;
pub use management::ManagementConfig;
pub use metrics::MetricsConfig;
pub use mpa::MpaConfig;
pub use port::{PortConfig, PortKind, Role};
pub use rdma::RdmaConfig;
pub use target::TargetConfig;
pub use tcp::{CongestionControl, TcpConfig};

/// The configuration of one RNIC. The default has no network port.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The file that this was loaded from.
    #[serde(skip)]
    pub file: Option<PathBuf>,
    /// The network port. Without one, only local connections work.
    pub port: Option<PortConfig>,
    /// Shards and their cores.
    pub dataplane: DataplaneConfig,
    /// TCP settings of each connection.
    pub tcp: TcpConfig,
    /// MPA framing and connection setup.
    pub mpa: MpaConfig,
    /// Limits of the RDMA layer.
    pub rdma: RdmaConfig,
    /// The built-in target for `rnic load`. `None` disables it.
    pub target: Option<TargetConfig>,
    /// Fault injection on received frames.
    pub faults: Option<FaultsConfig>,
    /// The networks that may send management queries. `None` disables them.
    pub management: Option<ManagementConfig>,
    /// The socket on which `rnic run` serves applications, and their quotas.
    pub attach: AttachConfig,
    /// The Prometheus endpoint. `None` disables it.
    pub metrics: Option<MetricsConfig>,
}

impl Config {
    /// The maximum size of a configuration file, in bytes.
    pub const MAX_FILE_SIZE: usize = 1 << 20;

    /// Reads and validates a file of at most [`Self::MAX_FILE_SIZE`] bytes. Relative socket paths
    /// are resolved against the file's directory, so they do not depend on the working directory.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let load = || {
            let mut config = Self::parse(&read_file(path)?)?;
            // A pipe has no directory, so its paths stay relative to the working directory.
            if let Ok(file) = path.canonicalize() {
                let directory = file.parent().unwrap_or(&file);
                config.attach.socket = config.attach.socket.map(|socket| directory.join(socket));
                config
                    .port
                    .iter_mut()
                    .try_for_each(|port| port.resolve_socket_path(directory))?;
            }
            config.file = Some(path.to_owned());
            Ok(config)
        };
        load().map_err(|error: Error| error.with_file(Some(path)))
    }

    /// Parses and validates TOML text.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let document = toml::Deserializer::parse(text)
            .map_err(|cause| Error::from_toml(text, None, &cause))?;
        let config: Self = serde_path_to_error::deserialize(document).map_err(|cause| {
            Error::from_toml(text, Some(cause.path().to_string()), cause.inner())
        })?;
        config.validate()?;
        Ok(config)
    }

    /// Returns the port, unless it is a socket port.
    pub fn dpdk_port(&self) -> Option<&PortConfig> {
        (self.port.as_ref()).filter(|port| port.kind != PortKind::Socket)
    }

    /// Whether the port has the kind `socket`.
    pub fn has_socket_port(&self) -> bool {
        self.port.is_some() && self.dpdk_port().is_none()
    }

    /// Checks every value against its limits. Does not access the host.
    pub fn validate(&self) -> Result<(), Error> {
        self.validate_sections()
            .map_err(|error| error.with_file(self.file.as_deref()))
    }

    fn validate_sections(&self) -> Result<(), Error> {
        self.port.iter().try_for_each(PortConfig::validate)?;
        self.dataplane.validate()?;
        self.tcp.validate()?;
        self.mpa.validate()?;
        self.rdma.validate()?;
        self.attach.validate()?;
        self.target.iter().try_for_each(TargetConfig::validate)?;
        self.faults.iter().try_for_each(FaultsConfig::validate)
    }
}

/// Reads at most one byte past [`Config::MAX_FILE_SIZE`], since a pipe or a device has no known size.
fn read_file(path: &Path) -> Result<String, Error> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| (file.take(Config::MAX_FILE_SIZE as u64 + 1)).read_to_end(&mut bytes))
        .map_err(|cause| Error::new(format!("cannot be read: {cause}")))?;
    if bytes.len() > Config::MAX_FILE_SIZE {
        return Err(Error::new(format!(
            "exceeds the {} MiB size limit of a configuration file",
            Config::MAX_FILE_SIZE >> 20
        )));
    }
    String::from_utf8(bytes).map_err(|cause| Error::new(format!("is not UTF-8: {cause}")))
}
