//! UD QPs on local shards, on the gateway and across the network.

mod faulty_peer;
mod overload;
mod services;

use std::net::IpAddr;

use rnic_protocol::{Capacity, Inspect};
use rnic_queues::{AddressVector, Destination, QpId, QpType, UdDestination};

use crate::support::*;

const QKEY: u32 = 0x1234_5678;
const GRH_LEN: usize = 40;
/// The MTU of a port with 1,500-byte IP packets.
const MTU: usize = 1024;
const SLOT_LEN: usize = GRH_LEN + MTU;
const DEPTH: u32 = 512;
const MILLISECOND: Duration = Duration::from_millis(1);

fn get_ip(host: u8) -> IpAddr {
    make_address(host).ip()
}

/// Two RNICs at 192.0.2.1 and 192.0.2.2. The second has two shards.
struct Cluster {
    network: Network,
    /// Applications without a local shard.
    owners: [App; 2],
}

impl Cluster {
    fn new() -> Self {
        let mut network = Network::new(1);
        let owners = [1, 2]
            .map(|host| network.add_host(rnic_sim::create_config(host, host.into()), host.into()));
        Self { network, owners }
    }

    /// Creates a QP in a new application with a local shard, on the RNIC at 192.0.2.`host`.
    fn create_attached(&self, host: u8) -> UdQp {
        UdQp::new(
            &self.owners[usize::from(host) - 1].create_local_sibling(),
            host,
        )
    }

    /// Creates a QP that the gateway runs.
    fn create_embedded(&self, host: u8) -> UdQp {
        UdQp::new(&self.owners[usize::from(host) - 1], host)
    }

    fn run_until_idle(&mut self) {
        self.network.run_for(5 * MILLISECOND);
    }

    /// Returns the nonzero drop counters of datagrams on the RNIC at 192.0.2.`host`.
    fn list_drops(&self, host: u8) -> Vec<(String, u64)> {
        let mut statistics = self.owners[usize::from(host) - 1].get_statistics();
        let drops = statistics.shards.remove(0).drops.into_iter();
        drops
            .filter(|(label, count)| label.starts_with("ud_") && *count > 0)
            .collect()
    }

    #[track_caller]
    fn assert_drops(&self, host: u8, expected: &[(&str, u64)]) {
        let expected: Vec<_> = expected
            .iter()
            .map(|&(label, count)| (label.to_owned(), count))
            .collect();
        assert_eq!(self.list_drops(host), expected);
    }
}

/// A QP in RTS. The receive WQE with `wr_id` n has the nth slot of `memory`.
struct UdQp {
    qp: TestQp,
    memory: Region,
    source: Region,
    host: u8,
}

impl UdQp {
    fn new(app: &App, host: u8) -> Self {
        let qp = app.create_qp_with(&app.create_cq(4 * DEPTH), |attributes| {
            attributes.qp_type = QpType::Ud;
            attributes.capacity = Capacity {
                sends: DEPTH,
                receives: DEPTH,
                ..attributes.capacity
            };
        });
        let qkey = Some(QKEY);
        qp.modify(
            QpState::ReadyToReceive,
            QpChange {
                qkey,
                ..QpChange::default()
            },
        );
        qp.modify(QpState::ReadyToSend, QpChange::default());
        let source = app.create_mr(2 * MTU, ALL_ACCESS);
        source.memory.write(0, &make_pattern(2 * MTU));
        let memory = app.create_mr(DEPTH as usize * SLOT_LEN, ALL_ACCESS);
        Self {
            qp,
            memory,
            source,
            host,
        }
    }

    fn get_destination(&self) -> UdDestination {
        let path = AddressVector {
            address: get_ip(self.host),
            source_index: 0,
            traffic_class: 0x60,
            hop_limit: 9,
            flow_label: 0,
        };
        UdDestination {
            path,
            qp: self.qp.id,
            qkey: QKEY,
        }
    }

    fn post_receives(&mut self, count: usize) {
        for slot in 0..count {
            self.qp.post_receive(
                slot as u64,
                &[self.memory.make_sge(slot * SLOT_LEN, SLOT_LEN)],
            );
        }
    }

    /// Sends `len` bytes of the pattern, with `immediate` as the immediate data and the `wr_id`.
    fn send(&mut self, destination: UdDestination, immediate: u32, len: usize) {
        let op = SendOp::SendImmediate(immediate.into());
        (self.qp).post_to(
            immediate.into(),
            op,
            &[self.source.make_sge(0, len)],
            Destination::Ud(destination),
        );
    }

    /// Polls the CQ, checks that all completions are successful, and returns the number of sends.
    fn count_completed_sends(&self) -> usize {
        let completions = self.qp.cq.drain();
        assert!(
            completions
                .iter()
                .all(|completion| completion.status == Status::Success)
        );
        completions
            .iter()
            .filter(|completion| completion.opcode == Opcode::Send)
            .count()
    }

    /// Polls the CQ, checks the payload of each datagram, and returns its source QP and immediate data.
    fn take_datagrams(&self) -> Vec<(QpId, u32)> {
        let receives = self
            .qp
            .cq
            .drain()
            .into_iter()
            .filter(|completion| completion.opcode == Opcode::Receive);
        let check = |completion: Completion| {
            let (offset, len) = (
                completion.wr_id as usize * SLOT_LEN,
                completion.byte_len as usize,
            );
            let Extra::Datagram {
                source_qp,
                immediate: Some(immediate),
            } = completion.extra
            else {
                panic!("expected a datagram, found {completion:?}");
            };
            assert_eq!(
                self.memory.read_bytes(offset + GRH_LEN, len - GRH_LEN),
                make_pattern(len - GRH_LEN)
            );
            (source_qp, immediate)
        };
        receives.map(check).collect()
    }
}

fn list_expected(sender: &UdQp, immediates: std::ops::Range<u32>) -> Vec<(QpId, u32)> {
    immediates
        .map(|immediate| (sender.qp.id, immediate))
        .collect()
}

#[test]
fn datagrams_arrive_in_order_with_their_grh_on_every_path() {
    let mut cluster = Cluster::new();
    let mut qps = [
        cluster.create_attached(1),
        cluster.create_attached(1),
        cluster.create_embedded(1),
        cluster.create_attached(2),
        cluster.create_embedded(2),
    ];
    for (from, to) in (0..qps.len()).flat_map(|from| (0..5).map(move |to| (from, to))) {
        let destination = qps[to].get_destination();
        qps[to].post_receives(4);
        for (immediate, len) in (0..).zip([0, 1, 70, MTU]) {
            qps[from].send(destination, immediate, len);
        }
        cluster.run_until_idle();
        assert_eq!(
            qps[to].take_datagrams(),
            list_expected(&qps[from], 0..4),
            "from {from} to {to}"
        );
        assert_eq!(
            qps[from].count_completed_sends(),
            if from == to { 0 } else { 4 }
        );
        let to_gid = |host: u8| [&[0; 10][..], &[0xff, 0xff, 192, 0, 2, host]].concat();
        let expected = [
            vec![0x66, 0, 0, 0, 0, 36, 17, 9],
            to_gid(qps[from].host),
            to_gid(qps[to].host),
        ];
        assert_eq!(qps[to].memory.read_bytes(0, GRH_LEN), expected.concat());
    }
    cluster.assert_drops(1, &[]);
    cluster.assert_drops(2, &[]);
}

#[test]
fn undeliverable_datagrams_complete_and_are_counted() {
    let mut cluster = Cluster::new();
    let (mut sender, mut receiver) = (cluster.create_attached(1), cluster.create_attached(2));
    let valid = receiver.get_destination();
    sender.send(valid, 0, 8);
    cluster.run_until_idle();
    receiver.post_receives(1);
    let to_address = |address: [u8; 4]| UdDestination {
        path: AddressVector {
            address: address.into(),
            ..valid.path
        },
        ..valid
    };
    for destination in [
        to_address([192, 0, 2, 77]),
        to_address([192, 0, 2, 255]),
        to_address([192, 0, 2, 1]),
        UdDestination {
            qkey: QKEY + 1,
            ..valid
        },
        UdDestination {
            qp: QpId(valid.qp.0 ^ 1),
            ..valid
        },
    ] {
        sender.send(destination, 1, 8);
    }
    // The high bit selects the sender's own Q_Key. The host that does not respond delays nothing.
    sender.send(
        UdDestination {
            qkey: 1 << 31,
            ..valid
        },
        2,
        8,
    );
    cluster.run_until_idle();
    assert_eq!(receiver.take_datagrams(), list_expected(&sender, 2..3));
    assert_eq!(sender.count_completed_sends(), 7);
    cluster.network.run_for(10 * SECOND);
    cluster.assert_drops(1, &[("ud_no_qp", 1), ("ud_no_route", 2)]);
    cluster.assert_drops(2, &[("ud_no_qp", 1), ("ud_no_receive", 1), ("ud_qkey", 1)]);
}

#[test]
fn long_datagram_fails_the_receive_wqe_but_not_the_qp() {
    let mut cluster = Cluster::new();
    let (mut sender, mut receiver) = (cluster.create_attached(1), cluster.create_attached(1));
    receiver
        .qp
        .post_receive(7, &[receiver.memory.make_sge(SLOT_LEN, GRH_LEN + 7)]);
    sender.send(receiver.get_destination(), 0, 8);
    cluster.run_until_idle();
    assert_eq!(
        receiver.qp.cq.drain(),
        [Completion::new(
            7,
            receiver.qp.id,
            Opcode::Receive,
            Status::LocalLength,
            0
        )]
    );
    assert_eq!(
        receiver.memory.read_bytes(SLOT_LEN, SLOT_LEN),
        [0; SLOT_LEN]
    );
    receiver.post_receives(1);
    sender.send(receiver.get_destination(), 1, 8);
    cluster.run_until_idle();
    assert_eq!(receiver.take_datagrams(), list_expected(&sender, 1..2));
}

#[test]
fn send_above_mtu_halts_the_send_queue_until_a_reset() {
    let mut cluster = Cluster::new();
    for mut sender in [cluster.create_attached(1), cluster.create_embedded(1)] {
        let destination = sender.get_destination();
        sender.post_receives(1);
        sender.send(destination, 0, MTU + 1);
        cluster.run_until_idle();
        sender.send(destination, 1, 8);
        cluster.run_until_idle();
        let statuses: Vec<_> = sender
            .qp
            .cq
            .drain()
            .iter()
            .map(|completion| completion.status)
            .collect();
        assert_eq!(statuses, [Status::LocalLength, Status::Flushed]);
        let status = sender.qp.query_status();
        assert_eq!(status.state, QpState::ReadyToSend);
        assert!(
            status
                .error
                .unwrap()
                .contains("1025 bytes exceeds the port's active_mtu of 1024")
        );

        let change = QpChange {
            qkey: Some(QKEY),
            ..QpChange::default()
        };
        for state in [
            QpState::Reset,
            QpState::Init,
            QpState::ReadyToReceive,
            QpState::ReadyToSend,
        ] {
            sender.qp.modify(state, change);
        }
        sender.post_receives(1);
        sender.send(destination, 2, 8);
        cluster.run_until_idle();
        assert_eq!(sender.take_datagrams(), list_expected(&sender, 2..3));
    }
}

#[test]
fn multicast_reaches_each_attached_qp_once() {
    for group in ["233.252.0.1", "ff0e::db8:0:1"].map(|text| text.parse().unwrap()) {
        let mut cluster = Cluster::new();
        let mut qps = [
            cluster.create_attached(1),
            cluster.create_embedded(1),
            cluster.create_attached(2),
            cluster.create_embedded(2),
            cluster.create_attached(2),
        ];
        for member in &mut qps {
            member.post_receives(4);
            // The second call changes nothing.
            (0..2).for_each(|_| {
                member
                    .qp
                    .app
                    .call_ok(Request::AttachMulticast(member.qp.id, group))
            });
        }
        let detach = Request::DetachMulticast(qps[4].qp.id, group);
        qps[4].qp.app.call_ok(detach.clone());
        assert!(qps[4].qp.app.call(detach).is_err());
        let path = AddressVector {
            address: group,
            ..qps[0].get_destination().path
        };
        qps[0].send(
            UdDestination {
                path,
                qp: QpId(0xff_ffff),
                qkey: QKEY,
            },
            0,
            100,
        );
        cluster.run_until_idle();
        let counts = qps.each_ref().map(|member| member.take_datagrams().len());
        assert_eq!(counts, [1, 1, 1, 1, 0]);
    }
}

#[test]
fn completed_datagrams_are_delivered_after_their_sender_has_died() {
    let mut cluster = Cluster::new();
    for host in [1, 2] {
        let (mut sender, mut receiver) =
            (cluster.create_attached(1), cluster.create_attached(host));
        receiver.post_receives(100);
        sender.send(receiver.get_destination(), 0, 8);
        cluster.run_until_idle();
        (1..100).for_each(|immediate| sender.send(receiver.get_destination(), immediate, MTU));
        assert_eq!(sender.count_completed_sends(), 100);
        sender.qp.app.close_session();
        cluster.run_until_idle();
        assert_eq!(receiver.take_datagrams(), list_expected(&sender, 0..100));
    }
}

#[test]
fn capture_has_one_packet_for_each_local_datagram() {
    let mut cluster = Cluster::new();
    let (mut sender, receiver) = (cluster.create_attached(1), cluster.create_attached(1));
    cluster.run_until_idle();
    cluster.owners[0].call_ok(Request::Inspect(Inspect::StartCapture));
    cluster.run_until_idle();
    sender.send(receiver.get_destination(), 7, 12);
    cluster.run_until_idle();
    let (frames, _) = reply!(
        cluster.owners[0].call(Request::Inspect(Inspect::ReadCapture)),
        Frames(frames, missed_count)
    );
    let [frame] = &frames[..] else {
        panic!("expected one frame, found {frames:?}");
    };
    let (header, payload) = rnic_roce::packet::decode(&frame.bytes[14..], 20).unwrap();
    assert_eq!(
        (header.source_qp, header.destination_qp, payload),
        (sender.qp.id, receiver.qp.id, &make_pattern(12)[..])
    );
}
