//! A program that writes invalid records into the rings of its links, or reports false events.

use rnic_queues::RingEnd;
use rnic_roce::{Header, record};
use rnic_shard::{DatagramEvent, Event as ShardEvent, QpPrefix};

use super::*;

/// Posts a datagram, and has `change` modify its record before the next shard reads it.
fn send_modified(
    cluster: &mut Cluster,
    sender: &mut UdQp,
    receiver: &UdQp,
    change: fn(&mut [u8], Header),
) {
    sender.send(receiver.get_destination(), 0, 0);
    cluster.run_until_idle();
    sender.send(receiver.get_destination(), 1, 0);
    let prefix = match receiver.host == sender.host {
        true => QpPrefix::from_qp(receiver.qp.id),
        false => QpPrefix::GATEWAY,
    };
    let memory = sender.qp.app.get_link_memory(prefix);
    let mut bytes = [0; 64];
    // The second record, in the buffer of either side.
    for offset in [2, 1].map(|count| RingEnd::MEMORY_LEN - count * RingEnd::CAPACITY + bytes.len())
    {
        memory.read(offset, &mut bytes);
        if let Some((header, _)) =
            record::decode(&bytes).filter(|(header, _)| header.immediate == Some(1))
        {
            change(&mut bytes, header);
            memory.write(offset, &bytes);
        }
    }
    cluster.run_until_idle();
}

#[test]
fn forged_source_is_dropped_by_peers_and_by_the_gateway() {
    let changes: [fn(&mut [u8], Header); 2] = [
        |bytes, header| {
            record::encode(
                &Header {
                    source_qp: QpId(header.source_qp.0 ^ 0x1000),
                    ..header
                },
                &[],
                bytes,
            )
        },
        |bytes, header| {
            record::encode(
                &Header {
                    source: get_ip(3),
                    ..header
                },
                &[],
                bytes,
            )
        },
    ];
    for (host, change) in [1, 2]
        .into_iter()
        .flat_map(|host| changes.map(|change| (host, change)))
    {
        let mut cluster = Cluster::new();
        let (mut sender, mut receiver) =
            (cluster.create_attached(1), cluster.create_attached(host));
        receiver.post_receives(2);
        send_modified(&mut cluster, &mut sender, &receiver, change);
        assert_eq!(receiver.take_datagrams(), list_expected(&sender, 0..1));
        cluster.assert_drops(1, &[("ud_forged", 1)]);
    }
}

#[test]
fn corrupt_record_disables_only_its_own_link() {
    for host in [1, 2] {
        let mut cluster = Cluster::new();
        let [mut faulty, mut sender] = [(); 2].map(|()| cluster.create_attached(1));
        let mut receiver = cluster.create_attached(host);
        receiver.post_receives(3);
        send_modified(&mut cluster, &mut faulty, &receiver, |bytes, _| {
            bytes[..2].fill(0xff)
        });
        sender.send(receiver.get_destination(), 2, 8);
        cluster.run_until_idle();
        assert_eq!(
            receiver.take_datagrams(),
            [(faulty.qp.id, 0), (sender.qp.id, 2)]
        );
        cluster.assert_drops(1, &[("ud_malformed", 1)]);
    }
}

#[test]
fn multicast_attachments_are_limited_and_freed_with_their_qp() {
    let cluster = Cluster::new();
    let [first, second] = [(); 2].map(|()| cluster.create_embedded(1));
    let attach = |member: &UdQp, index: u32| {
        let group = std::net::Ipv6Addr::from_bits(0xff0e << 112 | u128::from(index));
        member
            .qp
            .app
            .call(Request::AttachMulticast(member.qp.id, group.into()))
    };
    (0..rnic_protocol::MAX_MULTICAST_ATTACHMENTS)
        .for_each(|index| _ = attach(&first, index).unwrap());
    assert_eq!(
        attach(&second, 0).unwrap_err().kind,
        rnic_protocol::ErrorKind::Quota
    );
    first.qp.app.call_ok(Request::DestroyQp(first.qp.id));
    attach(&second, 0).unwrap();
}

#[test]
fn repeated_link_failure_reaches_the_peer_once_and_falls_back_to_the_gateway() {
    let mut cluster = Cluster::new();
    let [mut faulty, mut peer, mut non_peer] = [(); 3].map(|()| cluster.create_attached(1));
    let prefixes = [&peer, &non_peer].map(|other| QpPrefix::from_qp(other.qp.id));
    faulty.qp.app.set_event_filter(move |event| {
        let failures = prefixes
            .repeat(100)
            .into_iter()
            .map(DatagramEvent::LinkFailed);
        [event]
            .into_iter()
            .chain(failures.map(ShardEvent::Datagram))
            .collect()
    });
    for other in [&mut peer, &mut non_peer] {
        other.post_receives(1);
        other.qp.app.set_stopped(true);
    }
    faulty.send(peer.get_destination(), 0, 8);
    cluster.run_until_idle();
    // The commands to add the link and to replace it.
    assert_eq!(
        [&peer, &non_peer].map(|other| other.qp.app.count_pending_commands()),
        [2, 0]
    );

    peer.qp.app.set_stopped(false);
    cluster.run_until_idle();
    faulty.post_receives(1);
    peer.send(faulty.get_destination(), 1, 8);
    cluster.run_until_idle();
    assert_eq!(faulty.take_datagrams(), list_expected(&peer, 1..2));
}
