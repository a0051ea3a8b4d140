//! MRs that a shard accesses through `/proc/PID/mem`, whose segments share system calls.

use std::sync::Arc;

use rnic_queues::{AtomicLock, ProcessMemory, QueueAllocator, SharedMemory};

use crate::support::*;

const REGION_LEN: usize = 1 << 20;
/// An address below `vm.mmap_min_addr`.
const UNMAPPED_ADDRESS: u64 = 8;

fn register_foreign(fixture: &Fixture, address: u64, len: usize) -> Region {
    let lock = AtomicLock::new(QueueAllocator::new(4096).unwrap().create_block(1).unwrap());
    let process = ProcessMemory::new(ProcessMemory::open_own().unwrap(), lock).unwrap();
    let memory = Memory::foreign(process, address, len).unwrap();
    (fixture.app).register(memory, fixture.app.pd, ALL_ACCESS, None)
}

/// Opens a stream, and registers the returned mapping.
fn open_stream_with_foreign_mr() -> (Stream, Region, Arc<SharedMemory>) {
    let (fixture, mapping) = (Fixture::new(), SharedMemory::create(REGION_LEN).unwrap());
    let region = register_foreign(&fixture, mapping.as_ptr() as u64, REGION_LEN);
    (fixture.open_stream(), region, mapping)
}

fn count_write_calls() -> u64 {
    let text = std::fs::read_to_string("/proc/thread-self/io").unwrap();
    let count = text.lines().find_map(|line| line.strip_prefix("syscw: "));
    count.unwrap().parse().unwrap()
}

/// Posts the WQE that a message of `len` bytes with `opcode` needs, with `wr_id` 0.
fn post_sink(stream: &mut Stream, region: &Region, opcode: u8, len: usize) {
    let sges = [region.make_sge(0, len)];
    match opcode {
        SEND => stream.qp.post_receive(0, &sges),
        READ_RESPONSE => stream.qp.post(0, SendOp::Read(SINK), &sges),
        _ => {}
    }
    stream.collect_segments();
}

fn encode_segment(
    region: &Region,
    opcode: u8,
    offset: usize,
    is_last: bool,
    payload: &[u8],
) -> Vec<u8> {
    match opcode {
        SEND => encode_send_segment(1, offset as u32, is_last, payload),
        _ => encode_tagged(opcode, is_last, region.make_remote(offset), payload),
    }
}

#[test]
fn burst_is_stored_with_one_call_except_for_split_word() {
    for opcode in [WRITE, SEND, READ_RESPONSE] {
        let ((mut stream, region, _mapping), data) =
            (open_stream_with_foreign_mr(), make_pattern(400));
        post_sink(&mut stream, &region, opcode, 400);
        let encode = |offset, is_last| {
            encode_segment(&region, opcode, offset, is_last, &data[offset..][..100])
        };
        let initial_count = count_write_calls();
        stream.send(&[0, 100, 200].map(|offset| encode(offset, false)));
        assert_eq!(count_write_calls() - initial_count, 1, "opcode {opcode}");
        assert_eq!(region.read_bytes(0, 300), [&data[..296], &[0; 4]].concat());
        stream.send(&[encode(300, true)]);
        assert_eq!(region.read_bytes(0, 400), data);
        assert_eq!(stream.poll_results().len(), usize::from(opcode != WRITE));
    }
}

#[test]
fn interleaved_messages_are_stored_in_stream_order() {
    let opcodes = [WRITE, SEND, READ_RESPONSE];
    for (outer, inner) in opcodes
        .into_iter()
        .flat_map(|outer| opcodes.map(|inner| (outer, inner)))
    {
        if outer == inner {
            continue;
        }
        let (mut stream, region, _mapping) = open_stream_with_foreign_mr();
        post_sink(&mut stream, &region, outer, 24);
        post_sink(&mut stream, &region, inner, 8);
        stream.send(&[
            encode_segment(&region, outer, 0, false, &[1; 16]),
            encode_segment(&region, inner, 0, true, &[2; 8]),
            encode_segment(&region, outer, 16, true, &[3; 8]),
        ]);
        let expected = [[2; 8], [1; 8], [3; 8]].concat();
        assert_eq!(
            region.read_bytes(0, 24),
            expected,
            "opcode {inner} within {outer}"
        );
    }
}

#[test]
fn fault_in_buffered_segment_gives_same_error_as_in_last_segment() {
    for opcode in [WRITE, SEND, READ_RESPONSE] {
        let [buffered, direct] = [false, true].map(|is_last| {
            let mut stream = Fixture::new().open_stream();
            let region = register_foreign(&stream.fixture, UNMAPPED_ADDRESS, 64);
            post_sink(&mut stream, &region, opcode, 16);
            stream.send(&[encode_segment(&region, opcode, 0, is_last, &[1; 16])]);
            (stream.expect_terminate_code(), stream.poll_results())
        });
        assert_eq!(buffered, direct, "opcode {opcode}");
        assert!(opcode == WRITE || buffered.1 == [(0, Status::LocalProtection, 0)]);
    }
}

/// Runs until the first bytes of a message reach the peer, and then deregisters its source.
fn deregister_mid_message(stream: &mut Stream, region: &Region) {
    while stream.poll_segments().is_empty() {
        stream.fixture.run_for(Duration::from_micros(1));
    }
    (stream.fixture.app).call_ok(Request::Deregister(region.stag));
}

#[test]
fn deregistration_stops_send_that_was_read_ahead() {
    let (mut stream, region, _mapping) = open_stream_with_foreign_mr();
    (stream.qp).post(0, SendOp::Send, &[region.make_sge(0, 64 << 10)]);
    deregister_mid_message(&mut stream, &region);
    stream.expect_terminate();
    assert_eq!(stream.poll_results(), [(0, Status::LocalProtection, 0)]);
}

#[test]
fn deregistration_stops_read_response_that_was_read_ahead() {
    let (mut stream, region, _mapping) = open_stream_with_foreign_mr();
    let request = encode_read_request(1, region.make_remote(0), 64 << 10);
    stream.socket.write(&stream.outbound.frame(&request));
    deregister_mid_message(&mut stream, &region);
    assert_eq!(stream.expect_terminate_code(), [0x01, 0x00]);
}
