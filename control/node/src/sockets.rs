//! Gives an RNIC without a DPDK port its connections on the kernel's TCP.

use std::io;
use std::sync::{Arc, OnceLock, Weak};

use rnic_config::{Config, CongestionControl};
use rnic_shard::SocketNetwork;
use rnic_shard::socket::IncomingSocket;
use rnic_socket::{EpollPoller, SocketService, TcpOptions};

/// The receiver of the incoming connections.
pub(crate) trait IncomingSink: Send + Sync + 'static {
    fn handle_incoming_socket(&self, incoming: IncomingSocket);
}

/// Incoming connections are dropped until `sink` is set.
pub(crate) fn create_socket_service(
    config: &Config,
    sink: Arc<OnceLock<Weak<impl IncomingSink>>>,
) -> SocketService {
    let tcp = &config.tcp;
    let options = TcpOptions {
        send_buffer: tcp.send_buffer,
        receive_buffer: tcp.receive_buffer,
        congestion_control: match tcp.congestion_control {
            CongestionControl::Cubic => Some("cubic"),
            CongestionControl::Reno => Some("reno"),
            CongestionControl::Dctcp => Some("dctcp"),
            CongestionControl::None => None,
        },
        keepalive: tcp.keepalive,
        peer_timeout: tcp.peer_timeout,
    };
    let timeouts = (config.mpa.setup_timeout, config.rdma.message_timeout);
    SocketService::new(options, timeouts, move |incoming| {
        if let Some(sink) = sink.get().and_then(Weak::upgrade) {
            sink.handle_incoming_socket(incoming);
        }
    })
}

/// For one of the RNIC's own shards.
pub(crate) fn create_socket_network(config: &Config) -> io::Result<SocketNetwork> {
    Ok(SocketNetwork::new(
        Box::new(EpollPoller::new()?),
        rnic_control::to_socket_params(config),
        rnic_control::to_link_params(config).faults,
    ))
}
