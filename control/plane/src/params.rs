//! Converts the configuration to the parameter types of the dataplane crates.

use rnic_config::{Config, CongestionControl};
use rnic_iwarp::StreamConfig;
use rnic_iwarp::wire::Msn;
use rnic_link::{FaultParams, LinkParams};
use rnic_roce::PortParams;
use rnic_shard::socket::SocketParams;
use rnic_shard::{REFUSED_RETRY_TIMEOUT, ShardParams};
use rnic_tcp::{BufferSize, TcpParams};

/// The network layer's parameters, from `[port]`, `[dataplane]`, `[faults]` and `[management]`.
pub fn to_link_params(config: &Config) -> LinkParams {
    let mut params = LinkParams {
        shard_count: config.dataplane.shards(),
        accepts_datagrams: config.management.is_some(),
        faults: config.faults.as_ref().map(|faults| FaultParams {
            seed: faults.seed,
            drop: faults.drop,
            reorder: faults.reorder,
            duplicate: faults.duplicate,
            corrupt: faults.corrupt,
            delay: faults.delay,
        }),
        ..LinkParams::default()
    };
    if let Some(port) = config.dpdk_port() {
        params.addresses = port.address.clone();
        params.gateways = port.gateway.clone();
        params.mtu = port.mtu;
        params.vlan = port.vlan;
    }
    params
}

/// A shard's parameters, from `[dataplane]`, `[port]`, `[rdma]`, `[mpa]` and `[tcp]`.
pub fn to_shard_params(config: &Config) -> ShardParams {
    ShardParams {
        max_connections: config.dataplane.max_connections,
        connect_timeout: config.tcp.connect_timeout,
        setup_timeout: config.mpa.setup_timeout,
        partial_fpdu_timeout: config.tcp.stall_timeout,
        stream: StreamConfig {
            receive_wait: config.rdma.get_configured_receive_wait(),
            message_timeout: config.rdma.message_timeout,
            early_placement: config.mpa.early_placement,
            speak_first: config.mpa.speak_first,
            waits_for_stopped_peer: false,
            first_msn: config.rdma.first_msn.map_or(Msn::FIRST, Msn),
        },
        datagram: PortParams::new(
            (config
                .dpdk_port()
                .into_iter()
                .flat_map(|port| &port.address))
            .map(|network| network.addr())
            .collect(),
            config.dpdk_port().map(|port| port.mtu),
        ),
    }
}

/// A local shard's parameters.
pub(crate) fn to_local_shard_params(config: &Config) -> ShardParams {
    let mut params = to_shard_params(config);
    params.stream.waits_for_stopped_peer = true;
    // The control plane ends an active open that finds no listener.
    params.connect_timeout += REFUSED_RETRY_TIMEOUT;
    params
}

/// The parameters of connections on the kernel's TCP, from `[tcp]` and `[port]`.
pub fn to_socket_params(config: &Config) -> SocketParams {
    SocketParams {
        peer_timeout: config.tcp.peer_timeout,
        stall_timeout: config.tcp.stall_timeout,
        port_offset: config.port.as_ref().map_or(0, |port| port.port_offset),
    }
}

/// The TCP stack's parameters, from `[tcp]`.
pub fn to_tcp_params(config: &Config) -> TcpParams {
    let tcp = &config.tcp;
    let to_buffer_size = |size| match size {
        0 => BufferSize::AUTO,
        size => BufferSize::fixed(size),
    };
    TcpParams {
        send_buffer: to_buffer_size(tcp.send_buffer),
        receive_buffer: to_buffer_size(tcp.receive_buffer),
        buffer_budget: tcp.buffer_budget,
        congestion_control: match tcp.congestion_control {
            CongestionControl::Cubic => rnic_tcp::CongestionControl::Cubic,
            CongestionControl::Reno => rnic_tcp::CongestionControl::Reno,
            CongestionControl::Dctcp => rnic_tcp::CongestionControl::Dctcp,
            CongestionControl::None => rnic_tcp::CongestionControl::None,
        },
        peer_timeout: tcp.peer_timeout,
        keepalive: tcp.keepalive,
        stall_timeout: tcp.stall_timeout,
        first_sequence: tcp.first_sequence,
    }
}
