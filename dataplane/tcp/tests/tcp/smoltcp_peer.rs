//! Interoperability with plain smoltcp on Ethernet: no timestamps, and a 40 ms delayed ACK as in
//! Linux.

use std::time::Duration;

use rnic_link::testing::{self, Conditions, Wire};
use rnic_link::{Device, TxFrame};
use rnic_tcp::State;
use smoltcp::iface::{Config, Interface, PollResult, SocketHandle, SocketSet};
use smoltcp::phy::{self, DeviceCapabilities};
use smoltcp::socket::tcp::{Socket, SocketBuffer};
use smoltcp::time::Instant;
use smoltcp::wire::EthernetAddress;

use crate::host::{PORT, get_pattern_byte, matches_pattern};
use crate::network::*;

const MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];

struct TestDevice {
    queue: Device,
    rx_frames: std::collections::VecDeque<Vec<u8>>,
}

struct RxFrame(Vec<u8>);

impl phy::RxToken for RxFrame {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for &mut TestDevice {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        let result = write(self.queue.tx.reserve_buffer(len).unwrap());
        self.queue.tx.commit(TxFrame { len, offload: None });
        result
    }
}

impl phy::Device for TestDevice {
    type RxToken<'a> = RxFrame;
    type TxToken<'a> = &'a mut Self;

    fn receive(&mut self, _: Instant) -> Option<(RxFrame, &mut Self)> {
        (self.queue.rx).receive(&mut |frame, _| self.rx_frames.push_back(frame.to_vec()));
        Some((RxFrame(self.rx_frames.pop_front()?), self))
    }

    fn transmit(&mut self, _: Instant) -> Option<&mut Self> {
        Some(self)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.max_transmission_unit = 1514;
        capabilities
    }
}

struct SmoltcpPeer {
    device: TestDevice,
    wire: Wire,
    interface: Interface,
    sockets: SocketSet<'static>,
    socket: SocketHandle,
    read: u64,
    unsent: std::ops::Range<u64>,
}

impl Node for SmoltcpPeer {
    fn wire(&self) -> &Wire {
        &self.wire
    }

    fn poll(&mut self, now: Duration) -> Duration {
        let at = Instant::from_micros(now.as_micros() as i64);
        let socket: &mut Socket = self.sockets.get_mut(self.socket);
        while let Ok(len @ 1..) = socket.recv(|bytes| {
            assert!(matches_pattern(self.read, bytes));
            (bytes.len(), bytes.len())
        }) {
            self.read += len as u64;
        }
        _ = socket.send(|free| {
            let bytes = free.iter_mut().zip(&mut self.unsent);
            (
                bytes.map(|(byte, at)| *byte = get_pattern_byte(at)).count(),
                (),
            )
        });
        if self.interface.poll(at, &mut self.device, &mut self.sockets) != PollResult::None {
            return now;
        }
        let next = self.interface.poll_at(at, &self.sockets);
        next.map_or(Duration::MAX, |at| US * at.total_micros() as u32)
    }
}

fn connect_to_smoltcp_peer(conditions: Conditions, window: usize) -> Network<SmoltcpPeer> {
    let (mut port, mut wires) = testing::create_port(MAC, 1);
    let mut device = TestDevice {
        queue: port.queues.remove(0),
        rx_frames: Default::default(),
    };
    let settings = Config::new(EthernetAddress(MAC).into());
    let mut interface = Interface::new(settings, &mut device, Instant::ZERO);
    interface.update_ip_addrs(|all| {
        all.extend(
            ["192.0.2.2/24".parse().ok()]
                .into_iter()
                .flatten()
                .map(smoltcp::wire::IpCidr::Ipv4),
        )
    });
    let buffer = |len| SocketBuffer::new(vec![0; len]);
    let mut socket = Socket::new(buffer(window), buffer(64 << 10));
    socket.set_ack_delay(Some((40 * MS).into()));
    socket.listen(PORT).unwrap();
    let mut sockets = SocketSet::new(Vec::new());
    let peer = SmoltcpPeer {
        socket: sockets.add(socket),
        device,
        wire: wires.remove(0),
        interface,
        sockets,
        read: 0,
        unsent: 0..0,
    };
    let mut net = Network::from_nodes(Host::new(&create_config(1), 1, 0), peer, conditions, 0);
    net.a.connect("192.0.2.1", "192.0.2.2");
    net.run_until(SECOND, |net| {
        net.a.connections[0].tcp.state() == State::Established
    });
    net
}

#[track_caller]
fn deliver(net: &mut Network<SmoltcpPeer>, bytes: u64, limit: Duration) {
    net.a.connections[0].send(bytes);
    net.run_until(limit, |net| {
        net.b.read == net.a.connections[0].source.write_limit
    });
}

#[test]
fn transfers_and_closes_with_and_without_loss() {
    for drop in [0.0, 0.02] {
        let mut net = connect_to_smoltcp_peer(lossless_link(), 1 << 20);
        net.update_paths(|path| path.drop = drop);
        net.b.unsent = 0..MIB;
        deliver(&mut net, 4 * MIB, SECOND);
        net.run_until(600 * SECOND, |net| net.a.connections[0].sink.read == MIB);
        net.a.connections[0].close();
        net.b.sockets.get_mut::<Socket>(net.b.socket).close();
        net.run_until(60 * SECOND, |net| {
            net.a.connections[0].tcp.state() == State::Closed
        });
    }
}

#[test]
fn delayed_acks_cause_no_retransmission() {
    for round_trip in [4 * US, MS, 20 * MS, 100 * MS] {
        let mut net = connect_to_smoltcp_peer(long_path(round_trip), 1 << 20);
        for bytes in [64, 1448, 3000, 200_000].repeat(25) {
            deliver(&mut net, bytes, 10 * round_trip + 5 * MS);
            net.run_for(150 * MS);
        }
        let statistics = net.a.connections[0].tcp.statistics();
        assert_eq!(statistics.retransmissions, 0, "{round_trip:?}");
        assert!(
            net.a.get_counter("probe") <= 100,
            "{}",
            net.a.get_counter("probe")
        );
    }
}

#[test]
fn window_smaller_than_a_record_is_used() {
    for window in [300, 1000, 2000] {
        deliver(
            &mut connect_to_smoltcp_peer(lossless_link(), window),
            100_000,
            10 * SECOND,
        );
    }
}
