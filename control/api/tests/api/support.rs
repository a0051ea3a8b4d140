//! An attachable RNIC in the test process, and loopback connections.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rnic_api::raw::{Node, Running};
use rnic_api::{Config, Connection, Options, Rnic};

pub const ANY_LOOPBACK_PORT: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);
/// For a wait that is expected to succeed.
pub const LONG_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Dataplane {
    pub socket: PathBuf,
    pub node: Node,
    _parts: (rnic_attach::Server, Running, tempfile::TempDir),
}

impl Dataplane {
    pub fn new(settings: &str) -> Self {
        let (directory, mut config) = (
            tempfile::tempdir().unwrap(),
            Config::parse(settings).unwrap(),
        );
        let socket = directory.path().join("rnic.sock");
        config.attach.socket = Some(socket.clone());
        let node = Node::open(&config).unwrap();
        let running = node.run(Vec::new()).unwrap();
        Self {
            socket,
            _parts: (rnic_attach::serve(&node).unwrap(), running, directory),
            node,
        }
    }

    pub fn attach(&self) -> Rnic {
        Rnic::attach(&self.socket).unwrap()
    }
}

pub fn connect(client: &Rnic, server: &Rnic) -> (Connection, Connection) {
    let listener = server.listen(ANY_LOOPBACK_PORT).unwrap();
    std::thread::scope(|scope| {
        let active = scope.spawn(|| {
            client
                .connect(listener.address(), &Options::default())
                .unwrap()
        });
        let passive = listener
            .next()
            .unwrap()
            .accept(&Options::default())
            .unwrap();
        (active.join().unwrap(), passive)
    })
}

#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(
            start.elapsed() < LONG_TIMEOUT,
            "the condition was not met within 30s"
        );
        std::thread::sleep(Duration::from_millis(2));
    }
}
