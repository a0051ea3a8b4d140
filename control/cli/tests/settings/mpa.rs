//! `[mpa]`, in the simulator.

use crate::simulate::*;
use crate::support::*;

/// RFC 5044 §7.1.1 and RFC 6581 §9: offsets in a Request or Reply.
const FLAGS_OFFSET: usize = 16;
const REVISION_OFFSET: usize = 17;
const IRD_OFFSET: usize = 20;

fn get_request(setting: &str) -> Vec<u8> {
    get_mpa_request(&format!("[mpa]\n{setting}"), Params::default())
}

setting_tests! {
    #[covers("mpa.crc", "mpa.markers")]
    fn crc_and_markers_set_their_flags_in_requests_and_replies() {
        for (key, flag) in [("crc", CRC), ("markers", MARKERS)] {
            for value in [false, true] {
                let setting = format!("{key} = {value}");
                let fixture = create_fixture(&format!("[mpa]\n{setting}"));
                let (_, reply) = fixture.accept_from_peer(&encode_mpa_request(0, 1, &[]), fixture.app.create_qp(), &Params::default());
                for frame in [get_request(&setting), reply] {
                    assert_eq!(frame[FLAGS_OFFSET] & flag != 0, value, "{setting}");
                }
            }
        }
    }

    #[covers("mpa.revision")]
    fn revision_is_sent_in_requests() {
        for revision in [1, 2] {
            assert_eq!(get_request(&format!("revision = {revision}"))[REVISION_OFFSET], revision);
        }
    }

    #[covers("mpa.peer_to_peer")]
    fn peer_to_peer_sets_control_flag_a() {
        for value in [false, true] {
            let request = get_request(&format!("peer_to_peer = {value}"));
            assert_eq!(request[IRD_OFFSET] & 0x80 != 0, value);
        }
    }

    #[covers("mpa.speak_first")]
    fn speak_first_sends_to_a_silent_initiator() {
        for (value, expected) in [(false, vec![]), (true, vec![encode_send(1, &[])])] {
            let fixture = create_fixture(&format!("[mpa]\nspeak_first = {value}"));
            let mut qp = fixture.app.create_qp();
            qp.post(0, SendOp::Send, &[]);
            let (mut stream, _) = fixture.accept_from_peer(&encode_mpa_request(CRC, 1, &[]), qp, &Params::default());
            fixture.run_for(SECOND);
            assert_eq!(stream.collect_segments(), expected);
        }
    }

    #[covers("mpa.early_placement")]
    fn early_placement_places_a_write_beyond_a_lost_segment() {
        for (value, expected_byte) in [(false, 0), (true, b'B')] {
            let fixture = create_fixture(&format!("[mpa]\nmarkers = true\nearly_placement = {value}"));
            let mut stream = fixture.open_stream();
            let is_lost = |frame: &[u8]| frame.windows(100).any(|bytes| bytes == [b'A'; 100]);
            fixture.network.borrow_mut().set_filter(move |_, frame| !is_lost(frame));
            stream.send(&[encode_write(fixture.memory.make_remote(0), &[b'A'; 100])]);
            // This FPDU contains the marker at offset 512.
            stream.send(&[encode_write(fixture.memory.make_remote(100), &[b'B'; 600])]);
            assert_eq!(fixture.memory.read_bytes(0, 100), [0; 100]);
            assert_eq!(fixture.memory.read_bytes(100, 600), [expected_byte; 600]);
        }
    }

    #[covers("mpa.setup_timeout")]
    fn setup_timeout_ends_a_connection_without_a_request_or_reply() {
        for seconds in [2, 40] {
            let fixture = create_fixture(&format!("[mpa]\nsetup_timeout = '{seconds}s'"));
            let accepted = fixture.connect_and_send(&[]);
            assert_expires_after(&fixture, seconds, || !accepted.tcp().may_recv());

            let _listener = fixture.peer.listen(7471);
            fixture.app.create_qp().start_connect(make_address(2), Params::default());
            assert_expires_after(&fixture, seconds, || has_connect_failed(&fixture));
        }
    }
}
