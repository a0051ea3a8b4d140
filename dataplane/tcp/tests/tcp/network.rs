//! A test network of two hosts with one path in each direction.

use std::time::Duration;

use rnic_link::testing::{Conditions, Path};
use rnic_tcp::State;
use smoltcp::wire::{Ipv4Packet, TcpPacket};

pub use crate::host::{Config, Host, Node, TestConnection, create_config};

pub const US: Duration = Duration::from_micros(1);
pub const MS: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);
pub const MIB: u64 = 1 << 20;

/// The virtual time that one poll iteration of both hosts takes.
const POLL_TIME: Duration = Duration::from_nanos(400);

/// Inspects, and may modify, each IPv4 TCP segment that a host sends. Returns false to drop it.
pub type Filter = Box<dyn FnMut(&mut TcpPacket<&mut [u8]>) -> bool>;

pub struct Network<B = Host> {
    pub a: Host,
    pub b: B,
    /// The paths that start at `a` and at `b`.
    pub paths: [Path; 2],
    pub filters: [Option<Filter>; 2],
    pub now: Duration,
    pub poll_count: u64,
}

impl Network {
    pub fn new(conditions: Conditions) -> Self {
        Self::with_config(conditions, 0, |_| {})
    }

    pub fn with_config(conditions: Conditions, seed: u64, change: impl Fn(&mut Config)) -> Self {
        let [a, b] = [1, 2].map(|number| {
            let mut config = create_config(number);
            change(&mut config);
            Host::new(&config, number, seed as u8)
        });
        Self::from_nodes(a, b, conditions, seed)
    }

    /// Adds a connection from `a` to `b`.
    pub fn with_connection(mut self) -> Self {
        self.a.connect("192.0.2.1", "192.0.2.2");
        self.run_until(60 * SECOND, |net| {
            net.b.connections.len() == net.a.connections.len()
                && net.are_all_in_state(State::Established)
        });
        self
    }

    pub fn are_all_in_state(&self, state: State) -> bool {
        (self.a.connections.iter().chain(&self.b.connections))
            .all(|connection| connection.tcp.state() == state)
    }

    /// Sends the given byte counts on the first connection. Returns the time until all were read.
    #[track_caller]
    pub fn exchange(&mut self, a_to_b_bytes: u64, b_to_a_bytes: u64, limit: Duration) -> Duration {
        self.a.connections[0].send(a_to_b_bytes);
        self.b.connections[0].send(b_to_a_bytes);
        self.run_until(limit, |net| {
            let (a, b) = (&net.a.connections[0], &net.b.connections[0]);
            a.source.write_limit == b.sink.read && b.source.write_limit == a.sink.read
        })
    }

    #[track_caller]
    pub fn round_trip(&mut self) -> Duration {
        self.exchange(64, 0, 10 * SECOND) + self.exchange(0, 64, 10 * SECOND)
    }
}

impl<B: Node> Network<B> {
    pub fn from_nodes(a: Host, b: B, conditions: Conditions, seed: u64) -> Self {
        Self {
            a,
            b,
            paths: [0, 1].map(|side| Path::new(conditions, 2 * seed + side)),
            filters: [None, None],
            now: MS,
            poll_count: 0,
        }
    }

    pub fn update_paths(&mut self, change: impl Fn(&mut Conditions)) {
        (self.paths.iter_mut()).for_each(|path| change(&mut path.conditions));
    }

    /// Drops the data segments from `a` whose indices, counted from now, are in `numbers`.
    pub fn drop_data_segments(&mut self, numbers: impl IntoIterator<Item = u64>) {
        let (numbers, mut count) = (Vec::from_iter(numbers), 0);
        self.filters[0] = Some(Box::new(move |tcp| {
            let is_data = tcp.payload_mut().len() > 1;
            count += u64::from(is_data);
            !(is_data && numbers.contains(&(count - 1)))
        }));
    }

    /// Runs one poll iteration on each host. Returns the time of the next one.
    fn poll(&mut self) -> Duration {
        let (now, mut next) = (self.now, Duration::MAX);
        self.poll_count += 1;
        let nodes: [&mut dyn Node; 2] = [&mut self.a, &mut self.b];
        for (side, node) in nodes.into_iter().enumerate() {
            while let Some(frame) = self.paths[1 - side].receive(now) {
                node.wire().inject(&frame);
            }
            next = next.min(node.poll(now));
            while let Some(mut frame) = self.paths[side].take_from(now, node.wire()) {
                if apply_filter(&mut self.filters[side], &mut frame, now, side) {
                    self.paths[side].send(now, frame);
                }
            }
        }
        let arrivals = self.paths.iter().filter_map(|path| path.deadline(now));
        arrivals.fold(next, Duration::min).max(now + POLL_TIME)
    }

    /// Runs until `done` returns true or `limit` elapses. Returns whether `done` returned true.
    fn advance(&mut self, limit: Duration, mut done: impl FnMut(&mut Self) -> bool) -> bool {
        let (deadline, max_poll_count) = (self.now + limit, self.poll_count + 20_000_000);
        while self.now < deadline {
            assert!(
                self.poll_count < max_poll_count,
                "busy loop: 20,000,000 poll iterations by {:?}",
                self.now
            );
            let next = self.poll();
            if done(self) {
                self.now += POLL_TIME;
                return true;
            }
            self.now = next.min(deadline);
        }
        false
    }

    pub fn run_for(&mut self, time: Duration) {
        self.advance(time, |_| false);
    }

    /// Runs until `done` returns true, and returns the elapsed time. Panics after `limit`.
    #[track_caller]
    pub fn run_until(&mut self, limit: Duration, done: impl FnMut(&mut Self) -> bool) -> Duration {
        let start = self.now;
        let describe = |connection: &TestConnection| {
            (
                connection.tcp.state(),
                connection.status,
                connection.tcp.statistics(),
            )
        };
        assert!(
            self.advance(limit, done),
            "condition not met within {limit:?}: {:?}, {:?}",
            self.a.connections.first().map(describe),
            self.a.stack.counters()
        );
        self.now - start
    }
}

/// Applies `filter` to `frame`, and returns false to drop it. Prints each segment if `TRACE` is set
/// in the environment.
fn apply_filter(filter: &mut Option<Filter>, frame: &mut [u8], now: Duration, side: usize) -> bool {
    static IS_TRACING: std::sync::LazyLock<bool> =
        std::sync::LazyLock::new(|| std::env::var_os("TRACE").is_some());
    if frame[12..14] != [8, 0] || filter.is_none() && !*IS_TRACING {
        return true;
    }
    let mut ip = Ipv4Packet::new_unchecked(&mut frame[14..]);
    let (from, to) = (ip.src_addr().into(), ip.dst_addr().into());
    let mut tcp = TcpPacket::new_unchecked(ip.payload_mut());
    let is_forwarded = filter.as_mut().is_none_or(|filter| filter(&mut tcp));
    tcp.fill_checksum(&from, &to);
    if *IS_TRACING {
        let tcp = TcpPacket::new_unchecked(&*tcp.into_inner());
        println!(
            "{now:?} {side} {tcp}{}",
            if is_forwarded { "" } else { " LOST" }
        );
    }
    is_forwarded
}

pub fn lossless_link() -> Conditions {
    Conditions::default()
}

/// A 1 Gb/s path with the given RTT and a queue of 1 MiB.
pub fn long_path(round_trip: Duration) -> Conditions {
    Conditions {
        delay: round_trip / 2,
        bits_per_second: 1_000_000_000,
        queue: Some(1 << 20),
        ..lossless_link()
    }
}
