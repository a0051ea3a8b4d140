//! Attached applications are untrusted, and may outlive their RNIC.

use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rand::prelude::*;
use rnic_api::raw::{self, CqConfig, QpConfig};
use rnic_api::{Access, Connection, ErrorKind, Rnic};
use rnic_protocol::{
    AsyncEvent, Capacity, ControlChannel, EndpointId, EventSink, QpInitAttributes, QpState, Reply,
    Request,
};
use rnic_queues::Memory;

use crate::support::*;

fn assert_send_works(rnic: &Rnic, (client, server): &mut (Connection, Connection)) {
    server.receive(rnic.buffer(8).unwrap()).unwrap();
    client.send(rnic.buffer_from(b"alive").unwrap()).unwrap();
    client.wait().unwrap();
    assert_eq!(server.wait().unwrap().buffer[..], *b"alive");
}

struct NullEventSink;

impl EventSink for NullEventSink {
    fn notify(&self, _: AsyncEvent) {}
}

#[test]
fn corrupt_rings_affect_no_other_client_and_leak_nothing() {
    let dataplane = Dataplane::new("");
    let healthy_client = dataplane.attach();
    let mut pair = connect(&healthy_client, &healthy_client);
    let listener = healthy_client
        .listen("127.0.0.1:7000".parse().unwrap())
        .unwrap();
    for seed in 0..30 {
        let corrupt_client =
            rnic_attach::Client::connect(&dataplane.socket, Arc::new(NullEventSink)).unwrap();
        let (Ok(Reply::Pd(pd)), Ok(Reply::Cq(cq, _))) = (
            corrupt_client.call(Request::CreatePd),
            corrupt_client.call(Request::CreateCq {
                depth: 16,
                notify: true,
            }),
        ) else {
            panic!("cannot create the PD and the CQ");
        };
        let new = QpInitAttributes {
            qp_type: raw::QpType::Rc,
            pd,
            send_cq: cq,
            receive_cq: cq,
            srq: None,
            shared_hard_limit: None,
            shared_soft_limit: None,
            capacity: Capacity::default(),
            signal_all: true,
            initial: QpState::Init,
        };
        let Ok(Reply::Qp(qp)) = corrupt_client.call(Request::CreateQp(new)) else {
            panic!("cannot create the QP")
        };
        corrupt_client
            .call(Request::Connect(
                EndpointId(1),
                listener.address(),
                qp.id,
                Default::default(),
            ))
            .unwrap();
        let mut peer = listener
            .next()
            .unwrap()
            .accept(&Default::default())
            .unwrap();
        peer.send(healthy_client.buffer(100).unwrap()).unwrap();

        // Random words, half of which look like the stamp of a fresh entry.
        let (mut random, heap) = (
            StdRng::seed_from_u64(seed),
            Memory::shared(corrupt_client.heap().clone(), 0, 64 << 10).unwrap(),
        );
        for at in (0..heap.len()).step_by(8) {
            let word: u64 = random.random();
            heap.write(
                at,
                &if random.random() {
                    word & !0x7FFF_FFFE | 1 << 31
                } else {
                    word
                }
                .to_ne_bytes(),
            );
        }
        corrupt_client.wakers()[0].wake();
        assert_send_works(&healthy_client, &mut pair);
    }
    let owner = raw::Rnic::on(&dataplane.node).unwrap();
    wait_until(|| {
        owner.statistics().unwrap().applications.len() == 2
            && owner.connections().unwrap().len() == 2
    });
}

#[test]
fn malformed_message_closes_the_socket() {
    let dataplane = Dataplane::new("");
    assert_eq!(
        std::fs::metadata(&dataplane.socket)
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o600
    );
    let (healthy_client, _idle_stream) = (
        dataplane.attach(),
        UnixStream::connect(&dataplane.socket).unwrap(),
    );
    for bytes in [&[0xFF; 4][..], &[3, 0, 0, 0, 0xFF, 0xFF, 0xFF]] {
        let mut stream = UnixStream::connect(&dataplane.socket).unwrap();
        stream.write_all(bytes).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
    assert_send_works(
        &healthy_client,
        &mut connect(&healthy_client, &healthy_client),
    );
}

#[test] // SEC-8
fn quotas_apply_per_application() {
    let dataplane = Dataplane::new(
        "[attach]\nmax_queue_pairs = 2\nmax_registered = '1MiB'\nmax_queue_memory = '4MiB'",
    );
    let (limited_client, other) = (dataplane.attach(), dataplane.attach());
    let _all = limited_client.buffer(1 << 20).unwrap();
    assert_eq!(limited_client.buffer(1).unwrap_err().kind, ErrorKind::Quota);
    let cq = |depth| {
        limited_client.raw().create_cq(&CqConfig {
            depth,
            ..CqConfig::default()
        })
    };
    assert_eq!(cq(1 << 20).err().unwrap().kind, ErrorKind::Quota);
    let (pd, cq) = (limited_client.raw().create_pd().unwrap(), cq(1).unwrap());
    let qps = [(); 3].map(|()| pd.create_qp(&QpConfig::new(&cq, &cq)));
    assert!(
        matches!(&qps, [Ok(_), Ok(_), Err(error)] if error.message.contains("limit of 2 queue pairs"))
    );
    assert_send_works(&other, &mut connect(&other, &other));
}

#[test]
fn access_to_unmapped_mr_fails_only_its_connection() {
    // With this section, the dataplane carries local connections.
    let dataplane = Dataplane::new("[faults]");
    let (rnic, healthy_client) = (dataplane.attach().raw(), dataplane.attach());
    let (pd, cq, channel) = (
        rnic.create_pd().unwrap(),
        rnic.create_cq(&CqConfig::default()).unwrap(),
        rnic.create_channel().unwrap(),
    );
    // SAFETY: the range is deliberately unmapped. The RNIC accesses it only through
    // `/proc/PID/mem`, where that is an error and not a fault.
    let region = unsafe {
        pd.register(
            std::ptr::without_provenance_mut(4096),
            4096,
            Access::all() - Access::ZERO_BASED,
        )
    }
    .unwrap();
    let (listener, qp) = (
        healthy_client
            .listen("127.0.0.1:0".parse().unwrap())
            .unwrap(),
        pd.create_qp(&QpConfig::new(&cq, &cq)).unwrap(),
    );
    let endpoint = channel.create_endpoint().unwrap();
    endpoint
        .connect(listener.address(), &qp, &Default::default())
        .unwrap();
    let mut peer = listener
        .next()
        .unwrap()
        .accept(&Default::default())
        .unwrap();
    peer.read(healthy_client.buffer(8).unwrap(), region.remote(0))
        .unwrap();
    assert!(peer.wait().is_err());
    wait_until(|| {
        qp.query()
            .unwrap()
            .error
            .is_some_and(|reason| reason.contains("has unmapped"))
    });
    assert_send_works(
        &healthy_client,
        &mut connect(&healthy_client, &healthy_client),
    );
}

/// Resets `qp`, connects it to `peer`, and returns the status of one signaled request.
fn reconnect_and_execute(
    (rnic, qp, cq): (&raw::Rnic, &raw::Qp, &raw::Cq),
    peer: &Rnic,
    op: raw::SendOp,
    sges: &[raw::Sge],
) -> raw::Status {
    for state in [QpState::Reset, QpState::Init] {
        let change = raw::QpChange {
            state: Some(state),
            ..Default::default()
        };
        qp.modify(&change).unwrap();
    }
    let listener = peer.listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let endpoint = rnic.create_channel().unwrap().create_endpoint().unwrap();
    (endpoint.connect(listener.address(), qp, &Default::default())).unwrap();
    let incoming = listener.next().unwrap();
    let mut connection = incoming.accept(&Default::default()).unwrap();
    connection.receive(peer.buffer(8).unwrap()).unwrap();
    let work = raw::SendWork {
        wr_id: 0,
        op,
        flags: raw::SendFlags::SIGNALED,
    };
    // SAFETY: the caller's buffer outlives the QP, and is not modified.
    unsafe { qp.post_send(&work, raw::Payload::Sges(sges)) }.unwrap();
    let mut status = None;
    wait_until(|| cq.poll(1, |it| status = Some(it.status)).unwrap() == 1);
    status.unwrap()
}

#[test]
fn invalidation_survives_a_move_between_the_local_shard_and_the_dataplane() {
    let dataplane = Dataplane::new("");
    let rnic = dataplane.attach().raw();
    let local_peer = dataplane.attach();
    let dataplane_peer = Rnic::over(&raw::Rnic::on(&dataplane.node).unwrap()).unwrap();
    let mut buffer = [0_u8; 8];
    let pd = rnic.create_pd().unwrap();
    let cq = rnic.create_cq(&CqConfig::default()).unwrap();
    let qp = pd.create_qp(&QpConfig::new(&cq, &cq)).unwrap();
    for [first, second] in [
        [&dataplane_peer, &local_peer],
        [&local_peer, &dataplane_peer],
    ] {
        let options = raw::RegionOptions {
            stream: Some(qp.id()),
            ..Default::default()
        };
        let start = buffer.as_mut_ptr();
        // SAFETY: `buffer` outlives the MR.
        let mr = unsafe { pd.register_with(start, 8, Access::empty(), &options) }.unwrap();
        let execute = |peer, op, sges| reconnect_and_execute((&rnic, &qp, &cq), peer, op, sges);
        let sges = [mr.sge(0, 8)];
        assert_eq!(
            execute(second, raw::SendOp::Send, &sges),
            raw::Status::Success
        );
        let invalidate = raw::SendOp::LocalInvalidate(mr.stag());
        assert_eq!(execute(first, invalidate, &[]), raw::Status::Success);
        let status = execute(second, raw::SendOp::Send, &sges);
        assert_eq!(status, raw::Status::LocalProtection);
    }
}

#[test]
fn reset_unbinds_type_2_mws_in_the_local_shard_and_the_dataplane() {
    let dataplane = Dataplane::new("");
    let rnic = dataplane.attach().raw();
    let dataplane_peer = Rnic::over(&raw::Rnic::on(&dataplane.node).unwrap()).unwrap();
    let mut buffer = [0_u8; 8];
    let pd = rnic.create_pd().unwrap();
    let cq = rnic.create_cq(&CqConfig::default()).unwrap();
    let qp = pd.create_qp(&QpConfig::new(&cq, &cq)).unwrap();
    // SAFETY: `buffer` outlives the MR.
    let mr = unsafe { pd.register(buffer.as_mut_ptr(), 8, Access::BIND) }.unwrap();
    let mw = pd.create_window(raw::WindowKind::Stream).unwrap();
    let bind = raw::SendOp::Bind(raw::Bind {
        window: mw.stag(),
        region: mr.stag(),
        addr: mr.remote(0).offset,
        len: 8,
        access: Access::REMOTE_READ,
    });
    for peer in [dataplane.attach(), dataplane_peer] {
        // A bind fails if the MW is still bound.
        for _ in 0..2 {
            let status = reconnect_and_execute((&rnic, &qp, &cq), &peer, bind, &[]);
            assert_eq!(status, raw::Status::Success);
            assert!(mr.has_windows());
        }
    }
}

#[test]
fn calls_fail_after_the_rnic_stops() {
    let dataplane = Dataplane::new("");
    let rnic = dataplane.attach();
    let listener = rnic.listen("127.0.0.1:0".parse().unwrap()).unwrap();
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| listener.next().err().unwrap().kind);
        drop(dataplane);
        assert_eq!(waiting.join().unwrap(), ErrorKind::NoDevice);
    });
    assert_eq!(rnic.buffer(1).unwrap_err().kind, ErrorKind::NoDevice);
}
