//! `[rdma]`, in the simulator.

use crate::simulate::*;
use crate::support::*;

/// RFC 5041 §7.2: DDP, untagged buffer error, no buffer available.
const NO_BUFFER: [u8; 2] = [0x12, 0x02];

setting_tests! {
    #[covers("rdma.receive_wait")]
    fn receive_wait_bounds_the_wait_for_a_receive() {
        for seconds in [0, 2, 40] {
            let fixture = create_fixture(&format!("[rdma]\nreceive_wait = '{seconds}s'"));
            let mut stream = fixture.open_stream();
            stream.send(&[encode_send(1, b"x")]);
            if seconds > 0 {
                assert_expires_after(&fixture, seconds, || !stream.is_alive());
            }
            assert_eq!(stream.expect_terminate_code(), NO_BUFFER);
        }
    }

    #[covers("rdma.message_timeout")]
    fn message_timeout_ends_an_unfinished_message_in_an_srq() {
        for seconds in [2, 40] {
            let fixture = create_fixture(&format!("[rdma]\nmessage_timeout = '{seconds}s'"));
            let (srq, mut receives) = fixture.app.create_srq(16);
            receives.post(0, &[fixture.memory.make_sge(0, 100)]).unwrap();
            let qp = fixture.app.create_qp_with(&fixture.app.create_cq(16), |qp| qp.srq = Some(srq));
            let mut stream = fixture.open_stream_on(qp, &Params::default());
            stream.send(&[encode_send_segment(1, 0, false, b"x")]);
            assert_expires_after(&fixture, seconds, || !stream.is_alive());
        }
    }

    #[covers("rdma.max_ird", "rdma.max_ord")]
    fn max_ird_and_max_ord_bound_the_requested_values() {
        for (max_ird, max_ord) in [(3, 500), (400, 5)] {
            let limits = format!("[rdma]\nmax_ird = {max_ird}\nmax_ord = {max_ord}");
            let peer_to_peer = Some(false);
            let params = Params { ird: 1000, ord: 1000, peer_to_peer, ..Params::default() };
            assert_eq!(get_mpa_request(&limits, params)[20..24], encode_ird_ord(max_ird, max_ord));
        }
    }
}
