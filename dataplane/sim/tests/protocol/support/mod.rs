//! Test fixtures: an RNIC at 192.0.2.1 with a scripted TCP peer at 192.0.2.2, and a pair of RNICs.

mod frames;

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;
pub use std::time::Duration;

pub use frames::*;
use rnic_config::Config;
pub use rnic_protocol::{
    AsyncEvent, Failure, Params, QpChange, QpEvent, QpInitAttributes, QpState, Request,
};
pub use rnic_queues::{
    Access, Completion, Extra, Memory, Opcode, Remote, SendFlags, SendOp, Stag, Status,
};
use rnic_sim::Peer;
pub use rnic_sim::{App, Network, Region, Socket, TestQp, reply};

pub const ALL_ACCESS: Access = Access::LOCAL_WRITE.union(Access::REMOTE);
pub const SECOND: Duration = Duration::from_secs(1);

pub fn make_address(host: u8) -> SocketAddr {
    ([192, 0, 2, host], 7471).into()
}

pub fn make_pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

#[derive(Clone)]
pub struct Fixture {
    pub network: Rc<RefCell<Network>>,
    pub app: App,
    pub peer: Peer,
    /// An MR of 64 KiB with all remote access flags.
    pub memory: Region,
}

impl Fixture {
    pub fn new() -> Self {
        Self::with_config(|_| {})
    }

    pub fn with_config(configure: impl FnOnce(&mut Config)) -> Self {
        let (mut network, mut config) = (Network::new(1), rnic_sim::create_config(1, 1));
        configure(&mut config);
        let (app, peer) = (network.add_host(config, 1), network.add_peer(2));
        app.listen(7471);
        Self {
            network: Rc::new(RefCell::new(network)),
            memory: app.create_mr(64 << 10, ALL_ACCESS),
            app,
            peer,
        }
    }

    pub fn run_for(&self, duration: Duration) {
        self.network.borrow_mut().run_for(duration);
    }

    /// Runs for long enough to deliver the frames in flight, but not for any timeout to expire.
    pub fn run_until_idle(&self) {
        self.run_for(Duration::from_millis(2));
    }

    /// Opens a TCP connection from the peer and sends `bytes`.
    pub fn connect_and_send(&self, bytes: &[u8]) -> Socket {
        let socket = self.peer.connect(make_address(1));
        socket.write(bytes);
        self.run_until_idle();
        socket
    }

    /// The peer sends the MPA Request `request`, and `qp` accepts. Also returns the RNIC's MPA
    /// Reply.
    pub fn accept_from_peer(
        &self,
        request: &[u8],
        mut qp: TestQp,
        params: &Params,
    ) -> (Stream, Vec<u8>) {
        let socket = self.connect_and_send(request);
        qp.try_accept(params)
            .expect("the connection request is reported");
        self.run_until_idle();
        Stream::from_startup_frames(self, socket, qp, request)
    }

    /// `qp` connects, and the peer sends the MPA Reply `reply`. Also returns the RNIC's MPA
    /// Request.
    pub fn connect_to_peer(&self, reply: &[u8], qp: TestQp, params: Params) -> (Stream, Vec<u8>) {
        let socket = self.peer.listen(7471);
        qp.start_connect(make_address(2), params);
        self.run_until_idle();
        socket.write(reply);
        self.run_until_idle();
        Stream::from_startup_frames(self, socket, qp, reply)
    }

    /// Opens a stream with CRCs. The peer has sent its first FPDU, so both sides may transmit.
    pub fn open_stream(&self) -> Stream {
        self.open_stream_on(self.app.create_qp(), &Params::default())
    }

    pub fn open_stream_on(&self, qp: TestQp, params: &Params) -> Stream {
        let mut stream = self
            .accept_from_peer(&encode_mpa_request(CRC, 1, &[]), qp, params)
            .0;
        stream.send(&[encode_write(Remote::default(), &[])]);
        stream
    }
}

/// A connection between the peer's socket and a QP of the RNIC.
pub struct Stream {
    pub fixture: Fixture,
    pub socket: Socket,
    pub qp: TestQp,
    pub outbound: Framer,
    pub inbound: Framer,
    pub unread: Vec<u8>,
}

impl Stream {
    fn from_startup_frames(
        fixture: &Fixture,
        socket: Socket,
        qp: TestQp,
        peer_frame: &[u8],
    ) -> (Self, Vec<u8>) {
        let mut unread = socket.read();
        let rnic_frame: Vec<_> = unread
            .drain(..20 + usize::from(u16::from_be_bytes([unread[18], unread[19]])))
            .collect();
        let crc = (rnic_frame[16] | peer_frame[16]) & CRC != 0;
        let framer = |receiver: &[u8]| Framer {
            markers: receiver[16] & MARKERS != 0,
            crc,
            offset: 0,
        };
        (
            Self {
                fixture: fixture.clone(),
                socket,
                qp,
                outbound: framer(&rnic_frame),
                inbound: framer(peer_frame),
                unread,
            },
            rnic_frame,
        )
    }

    /// Sends `segments` from the peer, each in its own FPDU.
    pub fn send(&mut self, segments: &[Vec<u8>]) {
        let bytes: Vec<_> = segments
            .iter()
            .flat_map(|segment| self.outbound.frame(segment))
            .collect();
        self.send_raw(&bytes);
    }

    pub fn send_raw(&mut self, bytes: &[u8]) {
        self.socket.write(bytes);
        self.fixture.run_until_idle();
    }

    /// Returns the DDP segments that the peer has received, without advancing the clock.
    pub fn poll_segments(&mut self) -> Vec<Vec<u8>> {
        self.unread.extend(self.socket.read());
        std::iter::from_fn(|| self.inbound.deframe(&mut self.unread)).collect()
    }

    /// Runs the network until no more DDP segments reach the peer, and returns all of them.
    pub fn collect_segments(&mut self) -> Vec<Vec<u8>> {
        let mut all = Vec::new();
        loop {
            self.fixture.run_until_idle();
            match self.poll_segments() {
                more if more.is_empty() => return all,
                more => all.extend(more),
            }
        }
    }

    /// Asserts that the RNIC sent a Terminate and then a FIN, and returns the Terminate's payload.
    #[track_caller]
    pub fn expect_terminate(&mut self) -> Vec<u8> {
        let last = self.collect_segments().pop().expect("a Terminate");
        assert_eq!(
            last[..18],
            encode_untagged(TERMINATE, true, 2, 1, 0, &[]),
            "the last segment is not a Terminate"
        );
        assert_eq!(self.socket.tcp().state().to_string(), "CLOSE-WAIT");
        assert_eq!(self.qp.query_status().state, QpState::Error);
        last[18..].to_vec()
    }

    /// Like [`Self::expect_terminate`], but returns only the layer and error type, and the error
    /// code.
    #[track_caller]
    pub fn expect_terminate_code(&mut self) -> [u8; 2] {
        *self.expect_terminate().first_chunk().unwrap()
    }

    /// Posts `count` receive WQEs with `wr_id`s from 0, for consecutive 1000-byte buffers of the
    /// MR.
    pub fn post_receives(&mut self, count: usize) {
        (0..count).for_each(|index| {
            self.qp.post_receive(
                index as u64,
                &[self.fixture.memory.make_sge(index * 1000, 1000)],
            )
        });
    }

    pub fn poll_completions(&self) -> Vec<Completion> {
        self.fixture.run_until_idle();
        self.qp.cq.drain()
    }

    /// Returns the `wr_id`, status and `byte_len` of each completion.
    pub fn poll_results(&self) -> Vec<(u64, Status, u32)> {
        self.poll_completions()
            .iter()
            .map(|it| (it.wr_id, it.status, it.byte_len))
            .collect()
    }

    pub fn is_alive(&self) -> bool {
        self.qp.query_status().state == QpState::ReadyToSend
    }
}

/// Two RNICs, each with one application and one MR.
pub struct Pair {
    pub network: Network,
    pub apps: [App; 2],
    pub memory: [Region; 2],
}

impl Pair {
    pub fn new() -> Self {
        let mut network = Network::new(1);
        let apps = [1, 2].map(|host| network.add_host(rnic_sim::create_config(host, 1), 1));
        apps[1].listen(7471);
        Self {
            network,
            memory: apps
                .each_ref()
                .map(|app| app.create_mr(64 << 10, ALL_ACCESS)),
            apps,
        }
    }

    pub fn connect_qps(&mut self) -> [TestQp; 2] {
        let [active, mut passive] = self.apps.each_ref().map(App::create_qp);
        self.network
            .connect(&active, &mut passive, make_address(2), &Params::default())
            .expect("the QPs connect");
        [active, passive]
    }

    /// Runs the network for 20 ms, and returns the `wr_id` and status of each completion of `qp`.
    pub fn poll_results(&mut self, qp: &TestQp) -> Vec<(u64, Status)> {
        self.network.run_for(Duration::from_millis(20));
        qp.cq
            .drain()
            .iter()
            .map(|it| (it.wr_id, it.status))
            .collect()
    }
}
