//! `[faults]`, in the simulator. Replies to numbered ARP requests show what became of each request.

use std::ops::Range;

use crate::simulate::*;
use crate::support::*;

/// The last byte of each request's sender address.
const SENDERS: Range<u8> = 10..210;

fn inject_arp_requests(fixture: &Fixture) {
    let peer_mac = [2, 0, 0, 0, 0, 1];
    for sender in SENDERS {
        let frame = [
            &[0xFF; 6][..],
            &peer_mac,
            &[0x08, 0x06, 0, 1, 0x08, 0x00, 6, 4, 0, 1],
            &peer_mac,
            &[192, 0, 2, sender],
            &[0; 6],
            &[192, 0, 2, 1],
        ];
        fixture.network.borrow_mut().inject(0, frame.concat());
    }
}

/// The senders that get a reply, in the order of the replies.
fn list_answered_senders(settings: &str) -> Vec<u8> {
    let fixture = create_fixture(&format!("[faults]\n{settings}"));
    fixture.run_until_idle();
    let replies = record_frames(&fixture, 1);
    inject_arp_requests(&fixture);
    fixture.run_until_idle();
    replies.take().iter().map(|reply| reply[41]).collect()
}

setting_tests! {
    #[covers("faults.drop", "faults.duplicate")]
    fn drop_and_duplicate_apply_to_their_share_of_frames() {
        for (setting, expected) in [
            ("", 200..=200),
            ("drop = 0.25", 130..=170),
            ("drop = 1", 0..=0),
            ("duplicate = 0.25", 230..=270),
            ("duplicate = 1", 400..=400),
        ] {
            let reply_count = list_answered_senders(setting).len();
            assert!(expected.contains(&reply_count), "{setting}: {reply_count} replies");
        }
    }

    #[covers("faults.reorder")]
    fn reorder_permutes_frames() {
        assert!(list_answered_senders("reorder = 0").is_sorted());
        let mut senders = list_answered_senders("reorder = 0.25");
        assert!(!senders.is_sorted());
        senders.sort();
        assert_eq!(senders, Vec::from_iter(SENDERS));
    }

    #[covers("faults.seed")]
    fn seed_selects_the_frames() {
        let [first, repeated, other] =
            [1, 1, 2].map(|seed| list_answered_senders(&format!("drop = 0.5\nseed = {seed}")));
        assert_eq!(first, repeated);
        assert_ne!(first, other);
    }

    #[covers("faults.delay")]
    fn delay_postpones_every_frame() {
        for seconds in [1, 4] {
            let fixture = create_fixture(&format!("[faults]\ndelay = '{seconds}s'"));
            fixture.run_until_idle();
            let replies = record_frames(&fixture, 1);
            inject_arp_requests(&fixture);
            assert_expires_after(&fixture, seconds, || !replies.borrow().is_empty());
            assert_eq!(replies.borrow().len(), SENDERS.len());
        }
    }

    #[covers("faults.corrupt")]
    fn corrupt_causes_checksum_errors() {
        for (share, has_errors) in [(0.0, false), (0.25, true)] {
            let fixture = create_fixture(&format!("[faults]\ncorrupt = {share}"));
            let _sockets = [(); 20].map(|()| fixture.connect_and_send(&encode_mpa_request(CRC, 1, &[0; 500])));
            fixture.run_for(5 * SECOND);
            let drops = &fixture.app.get_statistics().shards[0].drops;
            assert_eq!(drops.get("checksum") > Some(&0), has_errors, "{drops:?}");
        }
    }
}
