//! Placement of FPDUs that arrive after a lost TCP segment, located by their markers.
//!
//! The peer sends three TCP segments: a Write of `A`; a Write of `B`; a Write of `C` and a Read of it,
//! with the marker at 512 inside the Read. They arrive as 1, 3, 2.

use std::cell::RefCell;
use std::rc::Rc;

use crate::support::*;

struct Scenario {
    stream: Stream,
    withheld_frame: Vec<u8>,
}

impl Scenario {
    /// Delivers the first and third TCP segments, and withholds the second. `corrupt` may modify
    /// the third.
    fn run_until_gap(
        early_placement: bool,
        c_offset: usize,
        corrupt: impl FnOnce(&mut Vec<u8>),
    ) -> Self {
        let fixture = Fixture::with_config(|config| {
            (config.mpa.markers, config.mpa.early_placement) = (true, early_placement)
        });
        let (mut stream, _) = fixture.accept_from_peer(
            &encode_mpa_request(CRC, 1, b"odd"),
            fixture.app.create_qp(),
            &Params::default(),
        );
        let make_remote = |offset| fixture.memory.make_remote(offset);
        stream.send(&[encode_write(make_remote(0), &[b'.'; 100])]);
        stream.send(&[encode_write(make_remote(100), &[b'A'; 100])]);

        let held = Rc::new(RefCell::new(None));
        let hold = held.clone();
        fixture.network.borrow_mut().set_filter(move |_, frame| {
            let has_b = frame.windows(100).any(|bytes| bytes == [b'B'; 100]);
            has_b
                .then(|| hold.borrow_mut().get_or_insert(frame.to_vec()).len())
                .is_none()
        });
        stream.send(&[encode_write(make_remote(200), &[b'B'; 100])]);
        let mut third = stream
            .outbound
            .frame(&encode_write(make_remote(c_offset), &[b'C'; 100]));
        assert_eq!(stream.outbound.offset, 484);
        third.extend(
            stream
                .outbound
                .frame(&encode_read_request(1, make_remote(c_offset), 100)),
        );
        corrupt(&mut third);
        stream.send_raw(&third);
        Self {
            stream,
            withheld_frame: held.take().unwrap(),
        }
    }

    fn read_block(&self, offset: usize) -> Vec<u8> {
        self.stream.fixture.memory.read_bytes(offset, 100)
    }

    fn fill_gap(&mut self) {
        assert_eq!(
            self.stream.collect_segments().len(),
            0,
            "no Read Response is sent before the gap is filled"
        );
        self.stream
            .fixture
            .network
            .borrow_mut()
            .inject(0, self.withheld_frame.clone());
    }
}

#[test] // RDMAP-11
fn nothing_is_placed_beyond_gap_by_default() {
    for c_offset in [300, 200] {
        let mut scenario = Scenario::run_until_gap(false, c_offset, |_| {});
        assert_eq!(
            (scenario.read_block(100), scenario.read_block(c_offset)),
            (vec![b'A'; 100], vec![0; 100])
        );
        scenario.fill_gap();
        assert_eq!(
            scenario.stream.collect_segments(),
            [encode_read_response(&[b'C'; 100])]
        );
    }
}

#[test] // RDMAP-11, DDP-9
fn early_placement_places_write_by_marker_and_defers_read() {
    for c_offset in [300, 200] {
        let mut scenario = Scenario::run_until_gap(true, c_offset, |_| {});
        assert_eq!(scenario.read_block(c_offset), [b'C'; 100]);
        scenario.fill_gap();
        assert_eq!(
            scenario.stream.collect_segments(),
            [encode_read_response(&[b'C'; 100])]
        );
    }
}

#[test] // MPA-6, DDP-13
fn early_placement_rejects_bad_crc_and_out_of_bounds_write() {
    let mut scenario = Scenario::run_until_gap(true, 300, |third| third[50] ^= 1);
    assert_eq!(scenario.read_block(300), [0; 100]);
    scenario.fill_gap();
    assert_eq!(scenario.stream.expect_terminate_code(), [0x20, 0x02]);

    let mut scenario = Scenario::run_until_gap(true, 65_437, |_| {});
    scenario.fill_gap();
    assert_eq!(
        (
            scenario.stream.expect_terminate_code(),
            scenario.read_block(65_436)
        ),
        ([0x11, 0x01], vec![0; 100])
    );
}
