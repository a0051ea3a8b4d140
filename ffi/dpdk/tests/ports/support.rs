//! Test ports, deterministic frames and network namespaces.

use std::os::fd::BorrowedFd;
use std::process::Command;
use std::time::{Duration, Instant};

use rnic_dpdk::{MemifRole, Port, PortKind, PortParams};
use rnic_link::{Device, TxFrame};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use tempfile::TempDir;

const TIMEOUT: Duration = Duration::from_secs(20);
/// IEEE 802's local experimental EtherType.
const EXPERIMENTAL_ETHER_TYPE: [u8; 2] = [0x88, 0xB5];

/// Polls `condition` until it is true, and panics after `TIMEOUT`.
#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out after {TIMEOUT:?}");
        std::thread::yield_now();
    }
}

pub fn create_params(kind: PortKind, device: &str) -> PortParams {
    PortParams {
        kind,
        device: device.to_owned(),
        mtu: 1500,
        mac: None,
        receives_multicast: false,
        ring_size: None,
        buffer_count: None,
        uses_hugepages: false,
        uses_offloads: true,
        prints_dpdk_log: false,
    }
}

/// Returns the parameters of a memif server and its client, and the socket's directory.
pub fn create_memif_params(customize: impl Fn(&mut PortParams)) -> ([PortParams; 2], TempDir) {
    let directory = TempDir::new().unwrap();
    let socket = directory.path().join("link.sock").display().to_string();
    let ports = [MemifRole::Server, MemifRole::Client].map(|role| {
        let mut params = create_params(PortKind::Memif(role), &socket);
        customize(&mut params);
        params
    });
    (ports, directory)
}

/// Moves this thread into a new network namespace. Returns false if the test must be skipped.
pub fn enter_namespace() -> bool {
    // SAFETY: `NEWNET` does not unshare the file descriptor table.
    let entered = unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.is_ok();
    rnic_test_support::check_prerequisite(entered, "root, to create a network namespace")
}

#[track_caller]
pub fn run_command(command: &str) {
    let arguments: Vec<_> = command.split(' ').collect();
    let output = Command::new(arguments[0])
        .args(&arguments[1..])
        .output()
        .unwrap();
    assert!(output.status.success(), "{command}: {output:?}");
}

/// Builds a broadcast frame whose payload is a function of `sequence`.
pub fn build_frame(sequence: usize, len: usize) -> Vec<u8> {
    let header = [
        &[0xFF; 6][..],
        &[2, 0, 0, 0, 0, 1],
        &EXPERIMENTAL_ETHER_TYPE,
    ]
    .concat();
    let body =
        (0..).map(|offset: usize| (sequence >> (8 * (offset % 3))) as u8 ^ (offset % 251) as u8);
    header.into_iter().chain(body).take(len).collect()
}

pub struct TestPort {
    pub port: Port,
    pub mac: [u8; 6],
    pub queues: Vec<Device>,
}

impl TestPort {
    #[track_caller]
    pub fn open(params: &PortParams, queues: usize) -> Self {
        let (port, rnic_link::Port { mac, queues, .. }) = Port::open(params, queues).unwrap();
        Self { port, mac, queues }
    }

    /// Opens both ports, and waits for the link to come up.
    #[track_caller]
    pub fn open_pair(pair_params: &[PortParams; 2]) -> [Self; 2] {
        Self::open_pair_with_queues(pair_params, [1, 1])
    }

    #[track_caller]
    pub fn open_pair_with_queues(pair_params: &[PortParams; 2], queues: [usize; 2]) -> [Self; 2] {
        let mut ports = [0, 1].map(|side| Self::open(&pair_params[side], queues[side]));
        wait_until(|| ports.iter().all(|side| side.port.link_up()));
        // A memif server has no TX slots until its client has polled once.
        ports[1].receive();
        ports
    }

    /// Sends or stages a frame on `queue`. Returns false if the staging queue is full.
    pub fn try_stage(&mut self, queue: usize, bytes: &[u8]) -> bool {
        let (tx, len) = (&mut self.queues[queue].tx, bytes.len());
        let has_slot = tx.count_free_slots() > 0;
        // Alternate between the two ways to send, so that they must agree on the order of frames.
        if has_slot && len % 2 == 1 {
            let mut build = |buffer: &mut [u8]| {
                buffer.copy_from_slice(bytes);
                TxFrame { len, offload: None }
            };
            assert_eq!(tx.send_frames(1, len, &mut build), 1);
        } else if has_slot {
            tx.reserve_buffer(len).unwrap().copy_from_slice(bytes);
            tx.commit(TxFrame { len, offload: None });
        }
        has_slot
    }

    #[track_caller]
    pub fn send(&mut self, queue: usize, bytes: &[u8]) {
        assert!(self.try_stage(queue, bytes));
        wait_until(|| !self.queues[queue].tx.flush());
    }

    /// Receives one burst from each queue, and returns the frames with `ether_type`.
    pub fn receive_type(&mut self, ether_type: [u8; 2]) -> Vec<Vec<u8>> {
        let mut frames = Vec::new();
        for queue in &mut self.queues {
            queue
                .rx
                .receive(&mut |frame, _| frames.push(frame.to_vec()));
        }
        frames.retain(|frame| frame[12..14] == ether_type);
        frames
    }

    pub fn receive(&mut self) -> Vec<Vec<u8>> {
        self.receive_type(EXPERIMENTAL_ETHER_TYPE)
    }

    /// Waits until `count` frames have been received.
    #[track_caller]
    pub fn receive_at_least(&mut self, count: usize) -> Vec<Vec<u8>> {
        let mut frames = Vec::new();
        wait_until(|| {
            frames.extend(self.receive());
            frames.len() >= count
        });
        frames
    }

    /// Whether queue 0's readiness descriptor becomes readable within `timeout`.
    pub fn is_readable_within(&self, timeout: Duration) -> bool {
        // SAFETY: the descriptor is open as long as the queue.
        let fd = unsafe { BorrowedFd::borrow_raw(self.queues[0].rx.readiness_fd().unwrap()) };
        let timeout = Timespec::try_from(timeout).unwrap();
        poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&timeout)).unwrap() == 1
    }
}

/// Sends `count` frames of up to `max_len` bytes, with at most `max_in_flight` not yet received,
/// and checks their contents and order.
#[track_caller]
pub fn transfer(
    from: &mut TestPort,
    to: &mut TestPort,
    count: usize,
    max_len: usize,
    max_in_flight: usize,
) {
    let build_nth_frame =
        |sequence: usize| build_frame(sequence, max_len - sequence * 7919 % (max_len - 59));
    let (mut sent, mut received) = (0, 0);
    wait_until(|| {
        while sent < count
            && sent - received < max_in_flight
            && from.try_stage(0, &build_nth_frame(sent))
        {
            sent += 1;
        }
        from.queues[0].tx.flush();
        for frame in to.receive() {
            assert!(
                frame == build_nth_frame(received),
                "frame {received} is wrong"
            );
            received += 1;
        }
        received == count
    });
}

#[track_caller]
pub fn transfer_both_ways(
    [a, b]: &mut [TestPort; 2],
    count: usize,
    max_len: usize,
    max_in_flight: usize,
) {
    transfer(a, b, count, max_len, max_in_flight);
    transfer(b, a, count, max_len, max_in_flight);
}

/// Asserts that the readiness descriptor is not readable while idle, and is after a frame is sent.
#[track_caller]
pub fn assert_frame_wakes_receiver(sender: &mut TestPort, receiver: &mut TestPort) {
    for sequence in 0..3 {
        wait_until(|| {
            receiver.receive();
            receiver.queues[0].rx.prepare_to_sleep();
            !receiver.is_readable_within(Duration::from_millis(5))
        });
        sender.send(0, &build_frame(sequence, 60));
        assert!(receiver.is_readable_within(TIMEOUT));
        assert_eq!(receiver.receive_at_least(1), [build_frame(sequence, 60)]);
    }
}
