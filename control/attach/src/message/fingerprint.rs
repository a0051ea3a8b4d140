//! Fingerprints of the ABI, so that it cannot change while `ABI_VERSION` stays the same.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rnic_protocol::{AsyncEvent, Failure, Inspect, QpEvent, QpState, Reply, Request, SessionInfo};
use rnic_queues::*;
use serde_reflection::{Tracer, TracerConfig};

use super::{ABI_VERSION, ClientLimits, ClientMessage, Refusal, ServerMessage};

const EXPECTED_ABI_VERSION: u32 = 5;
const EXPECTED_MESSAGE_FINGERPRINT: u32 = 0x266d_da57;
const EXPECTED_RING_FINGERPRINT: u32 = 0x81ae_9bf9;

#[track_caller]
fn assert_fingerprint(bytes: &[u8], expected: u32) {
    let fingerprint = crc32c::crc32c(bytes);
    assert!(
        (ABI_VERSION, fingerprint) == (EXPECTED_ABI_VERSION, expected),
        "the fingerprint is {fingerprint:#010x}, expected {expected:#010x}. Increment ABI_VERSION \
         unless only names or this test have changed, then update the constants in this file"
    );
}

#[test]
fn message_formats_match_abi_version() {
    let mut tracer = Tracer::new(
        TracerConfig::default()
            .is_human_readable(false)
            .default_u8_value(1),
    );
    macro_rules! trace_types {
        ($($type:ty),*) => { $(tracer.trace_simple_type::<$type>().unwrap();)* };
    }
    // Each enum precedes the types that contain it.
    trace_types! {
        IpAddr, SocketAddr, rnic_config::IpNet, WindowKind, QpType, QpState, QpEvent, Failure,
        rnic_protocol::ErrorKind, rnic_protocol::ConnectionState, rnic_protocol::QpWait,
        Inspect, Request, Reply, AsyncEvent,
        rnic_protocol::Result<Reply>, Side, AccessError, rnic_qp::RemoteOperation, rnic_qp::WqeError,
        rnic_qp::QpError, rnic_qp::QpFailure, rnic_qp::QpEvent, rnic_iwarp::UnsupportedWqe,
        rnic_iwarp::StreamError, rnic_iwarp::StreamCloseReason, rnic_iwarp::SetupError,
        rnic_iwarp::Role, rnic_link::RouteError, rnic_shard::CloseReason, rnic_shard::QpDisposition,
        rnic_shard::DatagramCommand, rnic_shard::DatagramEvent,
        rnic_shard::QpCommand, rnic_shard::ConnectionCommand, rnic_shard::RingCommand,
        rnic_protocol::ShardEvent, rnic_protocol::LocalCommand,
        ClientMessage, ServerMessage, ClientLimits, SessionInfo, Refusal
    }
    let formats = tracer.registry().expect("every enum is listed above");
    let encoded = crate::wire::encode(&formats).unwrap();
    assert_fingerprint(&encoded, EXPECTED_MESSAGE_FINGERPRINT);
}

fn list_send_ops() -> [SendOp; 13] {
    let target = Remote {
        stag: Stag(1),
        offset: 2,
    };
    [
        SendOp::Send,
        SendOp::SendInvalidate(Stag(3)),
        SendOp::SendImmediate(4),
        SendOp::Write(target),
        SendOp::WriteImmediate(target, 5),
        SendOp::Immediate(6),
        SendOp::Read(target),
        SendOp::ReadInvalidate(target),
        SendOp::FetchAdd {
            target,
            add: 7,
            mask: 8,
        },
        SendOp::CmpSwap {
            target,
            compare: 9,
            compare_mask: 10,
            swap: 11,
            swap_mask: 12,
        },
        SendOp::Bind(Bind {
            window: Stag(13),
            region: Stag(14),
            addr: 15,
            len: 16,
            access: Access::REMOTE,
        }),
        SendOp::LocalInvalidate(Stag(17)),
        SendOp::AtomicWrite(target, 18),
    ]
}

/// Uses both ends of each kind of ring, and fingerprints the resulting heap.
#[test]
fn ring_layouts_match_abi_version() {
    let heap = QueueAllocator::new(1 << 16).unwrap();
    let sges = [1, 2].map(|index| Sge {
        addr: 100 + u64::from(index),
        len: index,
        lkey: Stag(200 + index),
    });
    let (waker, _waiter) = create_wakeup_pair().unwrap();
    let waker: Arc<dyn Wake> = Arc::new(waker);

    let doorbell = heap.create_doorbell().unwrap();
    let bells = DoorbellWriter::new(heap.memory(), [(doorbell.layout(), waker.clone())]).unwrap();
    let send_ring = heap.create_sq(16, 2, 100).unwrap();
    let mut send_poster = SqProducer::new(heap.memory(), send_ring.layout(), 70_000).unwrap();
    let mut send_queue = send_ring.open();
    send_ring.enable_doorbell(0);
    for (wr_id, op) in (0..).zip(list_send_ops()) {
        let flags = SendFlags::from_bits_truncate(wr_id as u8);
        send_poster
            .post(&SendWork { wr_id, op, flags }, Payload::Sges(&sges))
            .unwrap();
    }
    let work = SendWork {
        wr_id: 18,
        op: SendOp::Send,
        flags: SendFlags::SIGNALED,
    };
    send_poster.post(&work, Payload::Inline(b"inline")).unwrap();
    send_poster.ring_doorbell(&bells);
    send_queue.retire();
    assert!(!doorbell.prepare_to_sleep());

    let receive_queue = heap.create_rq(4, 2, ShardSharing::OneShard).unwrap();
    let mut receive_poster = RqProducer::new(heap.memory(), receive_queue.layout()).unwrap();
    (19..22).for_each(|wr_id| receive_poster.post(wr_id, &sges).unwrap());
    receive_queue.claim().unwrap();

    let cq = heap
        .create_cq(CqId(1), 4, ShardSharing::OneShard, Some(waker))
        .unwrap();
    let mut cq_reader = CqConsumer::new(heap.memory(), cq.layout()).unwrap();
    for (opcode, status, extra) in [
        (
            Opcode::ReceiveImmediate,
            Status::Success,
            Extra::Immediate(22),
        ),
        (
            Opcode::Receive,
            Status::RnrRetryExceeded,
            Extra::Invalidated(Stag(23)),
        ),
    ] {
        let completion = Completion::new(24, QpId(25), opcode, status, 26);
        cq.push(&Completion {
            extra,
            solicited: true,
            ..completion
        })
        .unwrap();
    }
    cq_reader.pop().unwrap();
    cq_reader.arm(Arm::Next);

    let mut bytes = vec![0; heap.get_used_bytes()];
    let file = std::fs::File::from(heap.memory().as_fd().try_clone_to_owned().unwrap());
    file.read_exact_at(&mut bytes, 0).unwrap();
    assert_fingerprint(&bytes, EXPECTED_RING_FINGERPRINT);
}
