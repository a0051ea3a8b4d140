//! Atomics and Immediate Data (RFC 7306).

use crate::support::*;

const FETCH_ADD: u32 = 0;
const CMP_SWAP: u32 = 2;

#[test] // EXT-2, EXT-3, EXT-6, EXT-7, EXT-8
fn atomic_masks_apply_to_native_endian_word() {
    let mut stream = Fixture::new().open_stream();
    let memory = stream.fixture.memory.clone();
    for (msn, (operation, old, operands, new)) in (1..).zip([
        (FETCH_ADD, u64::MAX, [2, 0, 5, 5], 1),
        (
            FETCH_ADD | 0xFFF0,
            0x1_FFFF_FFFF,
            [1, 0x8000_0000_8000_0000, 0, !0],
            0x1_0000_0000,
        ),
        (CMP_SWAP, 7, [9, !0, 7, !0], 9),
        (CMP_SWAP, 7, [9, !0, 6, !0], 7),
        (
            CMP_SWAP,
            0xAB07,
            [0x1234, 0x0FF0, 0x0007, 0x00FF],
            0xA237_u64,
        ),
    ]) {
        memory.memory.write(8, &old.to_ne_bytes());
        stream.send(&[encode_atomic_request(
            msn,
            operation,
            memory.make_remote(8),
            operands,
        )]);
        assert_eq!(
            stream.collect_segments(),
            [encode_atomic_response(msn, msn, old)]
        );
        assert_eq!(memory.read_bytes(8, 8), new.to_ne_bytes());
    }
    assert_eq!(stream.poll_results(), []);
}

#[test] // EXT-1, EXT-2, EXT-6, EXT-10
fn atomic_request_completes_on_response() {
    let mut stream = Fixture::new().open_stream();
    let memory = stream.fixture.memory.clone();
    stream.qp.post(
        4,
        SendOp::FetchAdd {
            target: SINK,
            add: 3,
            mask: 0,
        },
        &[memory.make_sge(0, 8)],
    );
    let (mut expected, sent) = (
        encode_atomic_request(1, FETCH_ADD, SINK, [3, 0, 0, !0]),
        stream.collect_segments().remove(0),
    );
    expected[22..26].copy_from_slice(&sent[22..26]);
    assert_eq!((&sent, stream.poll_results()), (&expected, vec![]));
    stream.send(&[encode_atomic_response(
        1,
        u32::from_be_bytes(sent[22..26].try_into().unwrap()),
        0x0102,
    )]);
    assert_eq!(
        (stream.poll_results(), memory.read_bytes(0, 8)),
        (
            vec![(4, Status::Success, 8)],
            0x0102_u64.to_ne_bytes().into()
        )
    );
}

#[test] // EXT-2, EXT-5
fn invalid_atomic_terminates_without_modifying_memory() {
    for (case, code) in [
        [0x02, 0x07],
        [0x02, 0x07],
        [0x02, 0x06],
        [0x01, 0x01],
        [0x01, 0x02],
    ]
    .into_iter()
    .enumerate()
    {
        let mut stream = Fixture::new().open_stream();
        let (app, mapping) = (
            stream.fixture.app.clone(),
            rnic_queues::SharedMemory::create(64).unwrap(),
        );
        let register_at = |offset, access| {
            app.register(
                Memory::shared(mapping.clone(), offset, 32).unwrap(),
                app.pd,
                access,
                None,
            )
        };
        let whole = register_at(0, ALL_ACCESS);
        let (operation, target) = [
            (FETCH_ADD, whole.make_remote(4)),
            (FETCH_ADD, register_at(4, ALL_ACCESS).make_remote(8)),
            (1, whole.make_remote(0)),
            (FETCH_ADD, whole.make_remote(32)),
            (
                FETCH_ADD,
                register_at(0, ALL_ACCESS - Access::REMOTE_ATOMIC).make_remote(0),
            ),
        ][case];
        stream.send(&[encode_atomic_request(1, operation, target, [1, 0, 0, 0])]);
        assert_eq!(
            (stream.expect_terminate_code(), whole.read_bytes(0, 32)),
            (code, vec![0; 32]),
            "case {case}"
        );
    }
}

#[test] // EXT-4, EXT-10
fn atomics_and_reads_share_ordering_and_ird() {
    let fixture = Fixture::new();
    let mut stream = fixture.open_stream_on(
        fixture.app.create_qp(),
        &Params {
            ird: 3,
            ..Params::default()
        },
    );
    let (word, add) = (fixture.memory.make_remote(0), [1, 0, 0, 0]);
    stream.send(&[
        encode_write(word, &5_u64.to_ne_bytes()),
        encode_read_request(1, word, 8),
        encode_atomic_request(2, FETCH_ADD, word, add),
        encode_read_request(3, word, 8),
    ]);
    assert_eq!(
        stream.collect_segments(),
        [
            encode_read_response(&5_u64.to_ne_bytes()),
            encode_atomic_response(1, 2, 5),
            encode_read_response(&6_u64.to_ne_bytes())
        ]
    );
    stream.send(&[
        encode_read_request(4, word, 8),
        encode_read_request(5, word, 8),
        encode_read_request(6, word, 8),
        encode_atomic_request(7, FETCH_ADD, word, add),
    ]);
    assert_eq!(stream.expect_terminate_code(), [0x12, 0x02]);
}

#[test] // EXT-1, EXT-11, EXT-12, EXT-13
fn immediate_data_consumes_receive_wqe_after_its_write() {
    let mut stream = Fixture::new().open_stream();
    let (memory, value) = (stream.fixture.memory.clone(), 0x0102_0304_0506_0708_u64);
    let immediate = |opcode, msn| encode_untagged(opcode, true, 0, msn, 0, &value.to_be_bytes());
    stream.qp.post(
        1,
        SendOp::WriteImmediate(SINK, value),
        &[memory.make_sge(0, 3)],
    );
    stream
        .qp
        .post_with_flags(2, SendOp::Immediate(value), SendFlags::SOLICITED, &[]);
    assert_eq!(
        stream.collect_segments(),
        [
            encode_write(SINK, &[0; 3]),
            immediate(IMMEDIATE, 1),
            immediate(9, 2)
        ]
    );
    assert_eq!(stream.poll_results(), [(1, Status::Success, 3)]);

    stream.post_receives(3);
    let (large, empty) = (
        encode_write(memory.make_remote(9000), &make_pattern(4096)),
        encode_write(SINK, &[]),
    );
    stream.send(&[
        immediate(IMMEDIATE, 1),
        large,
        immediate(9, 2),
        empty,
        immediate(IMMEDIATE, 3),
    ]);
    let actual: Vec<_> = stream
        .poll_completions()
        .iter()
        .map(|it| (it.opcode, it.extra, it.byte_len, it.solicited))
        .collect();
    let expected = |len, solicited| {
        (
            Opcode::ReceiveImmediate,
            Extra::Immediate(value),
            len,
            solicited,
        )
    };
    assert_eq!(
        actual,
        [expected(0, false), expected(4096, true), expected(0, false)]
    );

    stream.qp.post(3, SendOp::SendImmediate(value), &[]);
    assert_eq!(stream.poll_results(), [(3, Status::LocalQpOperation, 0)]);
}
