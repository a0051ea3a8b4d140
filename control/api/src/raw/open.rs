//! Opening an RNIC, either attached or embedded in this process.

use std::path::Path;

use rnic_attach::Client;
use rnic_protocol::Result;
#[cfg(feature = "embedded")]
use {rnic_config::Config, rnic_node::Node};

use super::Rnic;

impl Rnic {
    /// Embeds an RNIC if `RNIC_CONFIG` names a configuration file, and otherwise attaches to the
    /// running one. Without the `embedded` feature, setting `RNIC_CONFIG` is an error.
    pub fn open() -> Result<Self> {
        Self::open_from_environment()?.start_supervision()
    }

    /// Limits the address space that each later session of this process reserves for its queues.
    pub fn limit_queue_memory(max_len: usize) {
        rnic_queues::QueueAllocator::limit_mapped_len(max_len);
    }

    fn open_from_environment() -> Result<Self> {
        match std::env::var_os("RNIC_CONFIG") {
            #[cfg(feature = "embedded")]
            Some(file) => {
                let request = rnic_config::HostNetworkRequest::from_environment()?;
                Self::embed(&Config::load_with_request(file, request)?)
            }
            #[cfg(not(feature = "embedded"))]
            Some(file) => Err(super::Error::new(
                super::ErrorKind::NoDevice,
                format_args!(
                    "RNIC_CONFIG is {file:?}, but this program was built without the `embedded` \
                     feature of rnic-api; unset it, and start the RNIC with `rnic run`"
                ),
            )),
            None => Self::new(true, |event_sink| {
                Ok(Box::new(Client::connect_to_default(event_sink)?))
            }),
        }
    }

    /// Attaches to the RNIC that serves at `socket`.
    pub fn attach(socket: &Path) -> Result<Self> {
        Self::new(true, |event_sink| {
            Ok(Box::new(Client::connect(socket, event_sink)?))
        })
    }

    /// Like [`attach`](Self::attach), for an inspection tool. The RNIC's owner is exempt from
    /// `attach.max_applications`.
    pub fn attach_to_inspect(socket: &Path) -> Result<Self> {
        Self::new(true, |event_sink| {
            Ok(Box::new(Client::inspect(socket, event_sink)?))
        })
    }
}

#[cfg(feature = "embedded")]
impl Rnic {
    /// Starts an RNIC in this process. It stops when the last handle is dropped.
    ///
    /// With one shard, the application's post and poll calls run it, and a progress thread takes
    /// over when they stop. With several shards, each has its own thread.
    pub fn embed(config: &Config) -> Result<Self> {
        let node = Node::open(config)?;
        let running = node.embed()?;
        let services = rnic_attach::serve_embedded(&node)?;
        Self::new(false, |event_sink| {
            Ok(Box::new(
                node.own_session(event_sink)?
                    .with_owned_rnic(running, services),
            ))
        })
    }

    /// Opens a session on `node`, whose shards the caller runs with [`Node::run`].
    pub fn on(node: &Node) -> Result<Self> {
        Self::new(false, |event_sink| {
            Ok(Box::new(node.own_session(event_sink)?))
        })
    }
}
