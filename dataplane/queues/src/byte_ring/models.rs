//! Loom models of the byte ring.
//!
//! Loom does not see the buffers' bytes. A relaxed counter stands for them, so a missing acquire or
//! release shows as a stale count.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::sync::atomic::AtomicU8;
use loom::thread;

use super::{RingEnd, RingSegment, Side, Wakeup};
use crate::SharedMemory;

/// Two records of this length fit in a lap, and three do not.
const RECORD_LEN: usize = RingEnd::CAPACITY * 2 / 5;

/// The numbers of records whose bytes have been written and read.
#[derive(Default)]
struct RecordCounts {
    written: AtomicU8,
    read: AtomicU8,
}

/// An end that transfers numbered records in one direction.
struct RecordEnd {
    ring: RingEnd,
    record_count: u8,
    shared_counts: Arc<RecordCounts>,
}

impl RecordEnd {
    /// Writes the next record, unless the ring is full.
    fn try_write(&mut self) -> bool {
        let Some(buffer) = self.ring.reserve(RECORD_LEN).unwrap() else {
            return false;
        };
        // The previous record in this buffer range, or 0.
        assert!(self.shared_counts.read.load(Relaxed) >= buffer[0]);
        self.record_count += 1;
        buffer[0] = self.record_count;
        self.shared_counts.written.store(self.record_count, Relaxed);
        self.ring.commit(RECORD_LEN);
        true
    }

    /// Reads the next record, if the last refresh found one.
    fn try_read(&mut self) -> bool {
        if self.ring.unread_len() == 0 {
            return false;
        }
        self.record_count += 1;
        let bytes = self.ring.peek().unwrap();
        assert_eq!((bytes[0], bytes.len() % RECORD_LEN), (self.record_count, 0));
        assert!(self.shared_counts.written.load(Relaxed) >= self.record_count);
        self.shared_counts.read.store(self.record_count, Relaxed);
        self.ring.consume(RECORD_LEN);
        true
    }

    fn refresh_and_read(&mut self) -> bool {
        self.ring.refresh().unwrap();
        self.try_read()
    }
}

/// Calls `test` with a writer and a reader, once for each execution.
fn check_model(test: impl Fn(RecordEnd, RecordEnd) + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(move || {
        let segment =
            RingSegment::map(SharedMemory::create_memfd(RingSegment::LEN).unwrap()).unwrap();
        let (sides, shared_counts) = ([Side::First, Side::Second], Arc::<RecordCounts>::default());
        for side in sides {
            segment.get_header(0, side).init_loom_atomics();
        }
        let [writer, reader] = sides.map(|side| RecordEnd {
            ring: segment.open_end(0, side),
            record_count: 0,
            shared_counts: shared_counts.clone(),
        });
        test(writer, reader);
    });
}

#[test]
fn records_are_intact_and_in_order_across_new_laps() {
    // With one record, the next lap starts early. With two, it starts at the end of the buffer.
    for initial_count in [1, 2] {
        check_model(move |mut writer, mut reader| {
            assert!((0..initial_count).all(|_| writer.try_write()));
            let thread = thread::spawn(move || {
                let _ = writer.try_write() | writer.try_write();
                writer
            });
            let _ = reader.refresh_and_read() | reader.refresh_and_read();
            let mut writer = thread.join().unwrap();
            while reader.refresh_and_read() {}
            assert_eq!(reader.record_count, writer.record_count);
            assert!(writer.try_write() && reader.refresh_and_read());
        });
    }
}

#[test]
fn close_is_seen_after_all_records() {
    for is_reset in [false, true] {
        check_model(move |mut writer, mut reader| {
            let thread = thread::spawn(move || {
                assert!(writer.try_write() && writer.try_write());
                writer.ring.close(is_reset);
            });
            reader.ring.refresh().unwrap();
            while reader.try_read() {}
            if reader.ring.is_peer_closed() {
                assert_eq!(
                    (reader.record_count, reader.ring.is_peer_reset()),
                    (2, is_reset)
                );
            }
            thread.join().unwrap();
        });
    }
}

#[test]
fn reader_that_stops_polling_sees_input_or_gets_doorbell() {
    for is_close in [false, true] {
        check_model(move |mut writer, mut reader| {
            reader.ring.set_wakeup(Wakeup::Never);
            let thread = thread::spawn(move || match is_close {
                true => writer.ring.close(false),
                false => writer.try_write() && writer.ring.flush(),
            });
            reader.ring.set_wakeup(Wakeup::OnInput);
            let has_input = reader.ring.has_new_input();
            assert!(thread.join().unwrap() || has_input);
        });
    }
}

#[test]
fn writer_of_full_ring_sees_space_or_gets_doorbell() {
    check_model(|mut writer, mut reader| {
        while writer.try_write() {}
        // The acknowledgment comes first, so that only the space can cause the doorbell.
        reader.ring.refresh().unwrap();
        assert!(!reader.ring.flush());
        let thread = thread::spawn(move || reader.try_read() && reader.ring.flush());
        writer.ring.set_wakeup(Wakeup::OnProgress);
        let has_space = writer.ring.has_new_space();
        assert!(thread.join().unwrap() || has_space);
        assert!(writer.try_write());
    });
}

#[test]
fn writer_sees_acknowledgment_or_gets_doorbell() {
    check_model(|mut writer, mut reader| {
        assert!(writer.try_write());
        let thread = thread::spawn(move || {
            reader.ring.refresh().unwrap();
            reader.ring.flush()
        });
        writer.ring.set_wakeup(Wakeup::OnProgress);
        let has_ack = writer.ring.has_new_ack();
        assert!(thread.join().unwrap() || has_ack);
    });
}
