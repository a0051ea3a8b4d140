//! A test host that drives its connections like a shard and verifies every byte received.

use std::net::SocketAddr;
use std::time::Duration;

use rnic_link::testing::{self, Wire};
use rnic_link::{Link, LinkParams, Packet, create_links};
use rnic_tcp::{
    BufferSize, CongestionControl, Connection, NEVER, Reader, Segment, Stack, State, TcpContext,
    TcpParams, TransmitStatus, Writer, receive_in_time_wait, send_reset, to_nanos,
};

pub const PORT: u16 = 7471;

/// Returns the test pattern's byte at stream offset `position`.
pub fn get_pattern_byte(position: u64) -> u8 {
    (position.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as u8
}

pub fn matches_pattern(position: u64, bytes: &[u8]) -> bool {
    (bytes.iter().zip(position..)).all(|(&byte, at)| byte == get_pattern_byte(at))
}

pub struct PatternWriter {
    pub written: u64,
    /// The stream offset at which writing stops.
    pub write_limit: u64,
    pub max_record_len: usize,
    pub record_ends: Vec<u64>,
}

impl Writer for PatternWriter {
    fn is_ready(&self) -> bool {
        self.written < self.write_limit
    }

    fn write(&mut self, run: &mut [u8], size: usize) -> usize {
        let max_len = if self.max_record_len < size {
            self.max_record_len
        } else {
            run.len()
        };
        let len = (max_len as u64).min(self.write_limit - self.written) as usize;
        if run.len() < size && self.write_limit - self.written > run.len() as u64 {
            return 0;
        }
        for record in run[..len].chunks_mut(size) {
            for (byte, at) in record.iter_mut().zip(self.written..) {
                *byte = get_pattern_byte(at);
            }
            self.written += record.len() as u64;
            self.record_ends.push(self.written);
        }
        len
    }
}

pub struct PatternReader {
    pub read: u64,
    /// The stream offset at which reading stops.
    pub limit: u64,
    /// The reader consumes only multiples of this length.
    pub read_unit: usize,
    pub previewed: usize,
}

impl Reader for PatternReader {
    fn consume(&mut self, bytes: &[u8]) -> usize {
        assert!(
            matches_pattern(self.read, bytes),
            "pattern mismatch after byte {}",
            self.read
        );
        let len = (bytes.len() as u64).min(self.limit - self.read) as usize;
        let len = len - len % self.read_unit;
        self.read += len as u64;
        len
    }

    fn min_read_len(&self) -> usize {
        self.read_unit
    }

    fn preview_out_of_order(&mut self, position: u64, bytes: &[u8]) {
        assert!(position > self.read && matches_pattern(position, bytes));
        self.previewed += bytes.len();
    }
}

pub struct TestConnection {
    pub tcp: Connection,
    pub source: PatternWriter,
    pub sink: PatternReader,
    pub status: TransmitStatus,
    endpoints: (SocketAddr, SocketAddr),
    /// Whether `transmit` must be called in the next poll iteration.
    pub needs_transmit: bool,
}

impl TestConnection {
    fn new(tcp: Connection, endpoints: (SocketAddr, SocketAddr)) -> Self {
        Self {
            tcp,
            source: PatternWriter {
                written: 0,
                write_limit: 0,
                max_record_len: usize::MAX,
                record_ends: Vec::new(),
            },
            sink: PatternReader {
                read: 0,
                limit: u64::MAX,
                read_unit: 1,
                previewed: 0,
            },
            status: TransmitStatus::Idle,
            endpoints,
            needs_transmit: true,
        }
    }

    pub fn send(&mut self, bytes: u64) {
        self.source.write_limit += bytes;
        self.needs_transmit = true;
    }

    pub fn close(&mut self) {
        self.needs_transmit |= self.tcp.close();
    }
}

/// One side of a test network.
pub trait Node {
    fn wire(&self) -> &Wire;
    /// Runs one poll iteration. Returns the time of the next one if no frame arrives.
    fn poll(&mut self, now: Duration) -> Duration;
}

pub struct Host {
    pub stack: Stack,
    pub connections: Vec<TestConnection>,
    pub is_listening: bool,
    link: Link,
    wire: Wire,
    now: u64,
    next_port: u16,
}

/// The parameters of one host.
pub struct Config {
    pub link: LinkParams,
    pub tcp: TcpParams,
}

/// The configuration of host 1 or 2.
pub fn create_config(number: u8) -> Config {
    let mut link = testing::create_params(&format!("192.0.2.{number}/24"), 1);
    link.addresses
        .push(format!("2001:db8::{number}/64").parse().unwrap());
    let tcp = TcpParams {
        send_buffer: BufferSize::AUTO,
        receive_buffer: BufferSize::AUTO,
        buffer_budget: 256 << 20,
        congestion_control: CongestionControl::Cubic,
        peer_timeout: Duration::from_secs(15),
        keepalive: Duration::from_secs(5),
        stall_timeout: Duration::from_secs(60),
        first_sequence: None,
    };
    Config { link, tcp }
}

impl Host {
    /// Creates host `number`. An odd `seed` enables TSO on its port.
    pub fn new(config: &Config, number: u8, seed: u8) -> Self {
        let (mut port, mut wires) = testing::create_port([2, 0, 0, 0, 0, number], 1);
        if seed % 2 == 1 {
            port.capabilities = testing::tso_capabilities();
        }
        Self {
            stack: Stack::new(&config.tcp, [seed ^ number; 32]),
            connections: Vec::new(),
            is_listening: true,
            link: create_links(&config.link, Some(port), 0).remove(0),
            wire: wires.remove(0),
            now: 0,
            next_port: 40_000,
        }
    }

    pub fn connect(&mut self, local: &str, remote: &str) {
        self.next_port += 1;
        self.connect_from((local, self.next_port - 1), (remote, PORT));
    }

    pub fn connect_from(&mut self, local: (&str, u16), remote: (&str, u16)) {
        let [local, remote] =
            [local, remote].map(|(ip, port)| SocketAddr::new(ip.parse().unwrap(), port));
        let mut context = self.create_context();
        let route = context.tx.find_route(local.ip(), remote.ip()).unwrap();
        let tcp = Connection::connect(&mut context, route, local, remote).unwrap();
        self.connections
            .push(TestConnection::new(tcp, (local, remote)));
    }

    pub fn abort(&mut self, index: usize) {
        self.connections
            .remove(index)
            .tcp
            .abort(&mut self.create_context());
    }

    /// Returns the drop or retransmission counter with the label `name`.
    pub fn get_counter(&self, name: &str) -> u64 {
        let counters = self.stack.counters();
        let mut counts = (counters.retransmissions().into_iter()).chain(counters.drops());
        counts.find(|(label, _)| *label == name).unwrap().1
    }

    fn create_context(&mut self) -> TcpContext<'_> {
        TcpContext {
            stack: &mut self.stack,
            tx: self.link.tx(),
            now: self.now,
        }
    }

    fn receive(&mut self) -> usize {
        let (stack, connections, now) = (&mut self.stack, &mut self.connections, self.now);
        self.link.receive(Duration::from_nanos(now), |tx, packet| {
            let mut context = TcpContext { stack, tx, now };
            let Packet::Tcp {
                local,
                remote,
                ip,
                tcp_offset,
            } = packet
            else {
                return;
            };
            let segment = Segment::parse(ip, tcp_offset).unwrap();
            match connections
                .iter_mut()
                .find(|connection| connection.endpoints == (local, remote))
            {
                Some(connection) if connection.tcp.state() == State::Closed => {
                    send_reset(context.tx, local, remote, &segment)
                }
                Some(connection) => {
                    (connection.tcp).receive(&mut context, &segment, &mut connection.sink);
                    connection.needs_transmit = true;
                }
                None if receive_in_time_wait(&mut context, local, remote, &segment) => {}
                None if segment.is_connection_request() && self.is_listening => {
                    let tcp = Connection::accept(&mut context, local, remote, &segment).unwrap();
                    connections.push(TestConnection::new(tcp, (local, remote)));
                }
                None => send_reset(context.tx, local, remote, &segment),
            }
        })
    }
}

impl Node for Host {
    fn wire(&self) -> &Wire {
        &self.wire
    }

    fn poll(&mut self, time: Duration) -> Duration {
        let now = to_nanos(time);
        self.now = now;
        let mut next = if self.receive() > 0 { now } else { NEVER };
        let (stack, tx) = (&mut self.stack, self.link.tx());
        for connection in &mut self.connections {
            if connection.tcp.deadline(stack) <= now {
                connection.tcp.handle_timeout(stack, now);
                connection.needs_transmit = true;
            }
            if std::mem::take(&mut connection.needs_transmit)
                || connection.status != TransmitStatus::Idle
            {
                connection.tcp.read(stack, &mut connection.sink);
                connection.status = (connection.tcp)
                    .transmit(&mut TcpContext { stack, tx, now }, &mut connection.source);
            }
            next = match connection.status {
                TransmitStatus::QuantumExpired => now,
                TransmitStatus::Idle => next.min(connection.tcp.deadline(stack)),
                _ => next.min(connection.tcp.deadline(stack).max(now + 10_000)),
            };
        }
        tx.flush();
        let next = Duration::from_nanos(next);
        self.link.deadline().map_or(next, |link| link.min(next))
    }
}
