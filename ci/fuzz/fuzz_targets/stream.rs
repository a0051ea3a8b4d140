//! MPA startup frames, and MPA, DDP and RDMAP on an established stream, with and without markers.

#![no_main]

use std::time::Duration;

use rnic_iwarp::{MpaInitiator, MpaParams, MpaRequest, Stream, StreamConfig};
use rnic_qp::{Counters, EngineContext, QueuePair, RcRetryAttributes, Scratch};
use rnic_queues::*;

const GUARD_LEN: usize = 64;
const MR_LEN: usize = 4096;

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| {
    let (option_bits, bytes) = input;
    let _ =
        MpaInitiator::new(MpaParams::default()).parse_reply(&[b"MPA ID Rep Frame", bytes].concat());
    if let Ok(Some((_, request))) = MpaRequest::parse(&[b"MPA ID Req Frame", bytes].concat()) {
        request.accept(&MpaParams::default());
    }

    let is_enabled = |bit: u8| option_bits >> bit & 1 == 1;
    let params = MpaParams {
        crc: false,
        markers: is_enabled(0),
        peer_to_peer: is_enabled(1),
        ib_compat: is_enabled(2).then(RcRetryAttributes::default),
        ird: 2,
        ..MpaParams::default()
    };
    let (_, request) = MpaRequest::parse(&MpaInitiator::new(params.clone()).encode_request())
        .unwrap()
        .unwrap();
    let (allocator, mapping) = (
        QueueAllocator::new(1 << 16).unwrap(),
        SharedMemory::create(MR_LEN + 2 * GUARD_LEN).unwrap(),
    );
    let (stag, mut memory) = (Stag(0x100), MemoryTable::new());
    let region = Memory::shared(mapping.clone(), GUARD_LEN, MR_LEN).unwrap();
    memory.insert(StagEntry::new_mr(
        stag,
        PdId(1),
        region,
        0,
        Access::LOCAL_WRITE | Access::REMOTE,
        Some(QpId(1)),
    ));
    let cq = allocator
        .create_cq(CqId(1), 16, ShardSharing::OneShard, None)
        .unwrap();
    let spec = QpSpec {
        id: QpId(1),
        qp_type: rnic_queues::QpType::Rc,
        app: AppId(1),
        pd: PdId(1),
        xrc_srqs: None,
        access: Access::REMOTE,
        signal_all: true,
        strict: false,
        instrumentation: None,
        send: allocator.create_sq(4, 1, 0).unwrap(),
        receive: allocator.create_rq(4, 1, ShardSharing::OneShard).unwrap(),
        shared: is_enabled(3).then_some(SharedLimits {
            srq: SrqId(1),
            hard: Some(3),
            soft: Some(1),
        }),
        send_cq: cq.clone(),
        receive_cq: cq,
        doorbell: 0,
    };
    let make_sges = |len| {
        [Sge {
            addr: 0,
            len,
            lkey: stag,
        }]
    };
    let mut rq = RqProducer::new(allocator.memory(), spec.receive.layout()).unwrap();
    let mut sq = SqProducer::new(allocator.memory(), spec.send.layout(), 0).unwrap();
    let target = Remote::default();
    for op in [
        SendOp::Send,
        SendOp::Read(target),
        SendOp::FetchAdd {
            target,
            add: 1,
            mask: 0,
        },
    ] {
        rq.post(0, &make_sges(100)).unwrap();
        sq.post(
            &SendWork {
                wr_id: 0,
                op,
                flags: SendFlags::empty(),
            },
            Payload::Sges(&make_sges(8)),
        )
        .unwrap();
    }

    let mut stream = Stream::new(
        QueuePair::new(spec),
        request.accept(&params).1,
        StreamConfig::default(),
        Duration::ZERO,
    );
    let (scratch, events, counters) = (
        &mut Scratch::default(),
        &mut Vec::new(),
        &mut Counters::default(),
    );
    let (mut context, mut consumed_len) = (
        EngineContext {
            memory: &memory,
            now: Duration::ZERO,
            scratch,
            events,
            counters,
        },
        0,
    );
    for end in (0..bytes.len()).step_by(24).chain([bytes.len()]) {
        consumed_len += stream
            .receive(&mut context, &bytes[consumed_len..end])
            .consumed;
        stream.transmit(&mut context, &mut [0; 600], 600);
        context.now += Duration::from_secs(is_enabled(4).into());
        stream.handle_timeout(&mut context);
    }
    stream.handle_peer_close(&mut context, consumed_len < bytes.len());
    let whole = Memory::shared(mapping, 0, MR_LEN + 2 * GUARD_LEN)
        .unwrap()
        .to_vec();
    assert!(whole[..GUARD_LEN] == [0; GUARD_LEN] && whole[GUARD_LEN + MR_LEN..] == [0; GUARD_LEN]);
});
