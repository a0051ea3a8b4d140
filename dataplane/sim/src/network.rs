//! The simulated network: hosts and peers on one switch, with a virtual clock.

use std::cell::RefCell;
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::time::Duration;

use rnic_config::{Config, IpNet, PortConfig, PortKind};
use rnic_link::testing::{Conditions, Path};

use crate::host::Host;
use crate::{App, Peer};

/// The virtual time that one poll iteration takes.
const POLL_DURATION: Duration = Duration::from_nanos(500);

/// Creates a configuration with the addresses 192.0.2.`host` and 2001:db8::`host`.
pub fn create_config(host: u8, shards: usize) -> Config {
    let v4 = Ipv4Addr::new(192, 0, 2, host);
    let mut port = PortConfig::new(PortKind::Vdev, "memory", IpNet::new_assert(v4.into(), 24));
    let v6 = format!("2001:db8::{host}/64").parse::<IpNet>();
    port.address.extend(v6.ok());
    let mut config = Config {
        port: Some(port),
        ..Config::default()
    };
    config.dataplane.cores = (0..shards).collect();
    config
}

enum Node {
    Host(Rc<RefCell<Host>>),
    Peer(Peer),
}

/// Takes a frame's destination node index and the frame. Returns false to drop the frame.
type Filter = Box<dyn FnMut(usize, &[u8]) -> bool>;

/// A simulated network. Its nodes are indexed from 0, in the order in which they were added.
pub struct Network {
    now: Duration,
    seed: u64,
    nodes: Vec<Node>,
    /// The path to each node, by node index.
    paths: Vec<Path>,
    filter: Filter,
}

fn get_mac_address(node: usize) -> [u8; 6] {
    [2, 0, 0, 0, 0, node as u8]
}

impl Network {
    /// Creates an empty network, whose random choices derive from `seed`.
    pub fn new(seed: u64) -> Self {
        Self {
            now: Duration::ZERO,
            seed,
            nodes: Vec::new(),
            paths: Vec::new(),
            filter: Box::new(|_, _| true),
        }
    }

    /// The virtual time since the network was created.
    pub fn now(&self) -> Duration {
        self.now
    }

    fn next_seed(&mut self) -> u64 {
        self.seed = self
            .seed
            .wrapping_mul(0x9E37_79B9_7F4A_7C15)
            .wrapping_add(1);
        self.seed
    }

    fn add(&mut self, node: Node) {
        let path = Path::new(Conditions::default(), self.next_seed());
        self.paths.push(path);
        self.nodes.push(node);
    }

    /// Adds an RNIC whose port has `queue_count` queues, and returns its first application.
    pub fn add_host(&mut self, config: Config, queue_count: usize) -> App {
        let host = Host::new(
            config,
            get_mac_address(self.nodes.len()),
            queue_count,
            self.next_seed(),
            self.now,
        );
        let host = Rc::new(RefCell::new(host));
        self.add(Node::Host(host.clone()));
        App::attach(host, false)
    }

    /// Replaces the RNIC at `node` with a new one, as after a reboot, and returns its first
    /// application.
    pub fn restart(&mut self, node: usize, config: Config) -> App {
        let host = Host::new(config, get_mac_address(node), 1, self.next_seed(), self.now);
        let host = Rc::new(RefCell::new(host));
        self.nodes[node] = Node::Host(host.clone());
        App::attach(host, false)
    }

    /// Adds a plain TCP host at 192.0.2.`host`.
    pub fn add_peer(&mut self, host: u8) -> Peer {
        let peer = Peer::new(get_mac_address(self.nodes.len()), host);
        self.add(Node::Peer(peer.clone()));
        peer
    }

    /// The delay, loss and other conditions of the path to `node`.
    pub fn conditions_mut(&mut self, node: usize) -> &mut Conditions {
        &mut self.paths[node].conditions
    }

    /// Sets the filter that is called with each frame's destination node index and the frame. The
    /// frame is dropped if it returns false.
    pub fn set_filter(&mut self, filter: impl FnMut(usize, &[u8]) -> bool + 'static) {
        self.filter = Box::new(filter);
    }

    /// Sends `frame` to `node`, bypassing the filter.
    pub fn inject(&mut self, node: usize, frame: Vec<u8>) {
        self.paths[node].send(self.now, frame);
    }

    /// Delivers the frames that are due and polls every node once. Returns the next deadline.
    fn step(&mut self) -> Option<Duration> {
        let (now, mut sent, mut deadlines) = (self.now, Vec::new(), Vec::new());
        for (index, (node, path)) in self.nodes.iter().zip(&mut self.paths).enumerate() {
            let frames = std::iter::from_fn(|| path.receive(now));
            deadlines.extend(match node {
                Node::Host(host) => {
                    let mut host = host.borrow_mut();
                    frames.for_each(|frame| host.inject(&frame));
                    host.poll();
                    for wire in &host.wires {
                        sent.extend(std::iter::from_fn(|| wire.take()).map(|frame| (index, frame)));
                    }
                    host.deadline()
                }
                Node::Peer(peer) => peer.poll(now, frames, |frame| sent.push((index, frame))),
            });
        }
        for (from, frame) in sent {
            let is_destination = |&to: &usize| {
                to != from && (frame[0] & 1 == 1 || frame[..6] == get_mac_address(to))
            };
            for to in (0..self.paths.len()).filter(is_destination) {
                if (self.filter)(to, &frame) {
                    self.paths[to].send(now, frame.clone());
                }
            }
        }
        self.paths
            .iter()
            .filter_map(|path| path.deadline(now))
            .chain(deadlines)
            .min()
    }

    fn is_busy(&self) -> bool {
        self.nodes.iter().any(|node| match node {
            Node::Host(host) => host.borrow().is_busy(),
            Node::Peer(peer) => peer.is_busy(),
        })
    }

    /// Runs the network for `duration` of virtual time.
    pub fn run_for(&mut self, duration: Duration) {
        self.run_until(duration, || None::<()>);
    }

    /// Runs the network until `poll` returns a value or `timeout` elapses. `poll` may make
    /// application calls.
    pub fn run_until<T>(
        &mut self,
        timeout: Duration,
        mut poll: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        let end_time = self.now + timeout;
        loop {
            let deadline = self.step();
            let result = poll();
            if result.is_some() || self.now >= end_time {
                return result;
            }
            let next = if self.is_busy() {
                self.now
            } else {
                deadline.map_or(end_time, |at| at.min(end_time))
            };
            self.set_time(next.max(self.now + POLL_DURATION));
        }
    }

    /// Advances the clock by `duration` while nothing runs, as if every thread were descheduled.
    pub fn suspend_for(&mut self, duration: Duration) {
        self.set_time(self.now + duration);
    }

    fn set_time(&mut self, now: Duration) {
        self.now = now;
        for node in &self.nodes {
            if let Node::Host(host) = node {
                host.borrow_mut().now = now;
            }
        }
    }
}
