//! `[tcp]`, in the simulator.

use std::cell::Cell;
use std::rc::Rc;

use crate::simulate::*;
use crate::support::*;

const ROUND_TRIP: Duration = Duration::from_millis(4);
const WRITE_LEN: usize = 32 << 20;

/// A long Write between two RNICs, on a path where only a window limits its rate.
struct Transfer {
    network: Network,
    /// The bytes of the frames that the receiver has been sent.
    frame_bytes: Rc<Cell<usize>>,
    drops_next_frame: Rc<Cell<bool>>,
    _qps: [TestQp; 2],
}

impl Transfer {
    /// The arguments continue each RNIC's `[tcp]` section.
    fn start(sender: &str, receiver: &str) -> Self {
        let mut network = Network::new(1);
        let apps = [(1, sender), (2, receiver)].map(|(host, settings)| {
            network.add_host(parse_config(host, &format!("[tcp]\n{settings}")), 1)
        });
        (0..2).for_each(|node| network.conditions_mut(node).delay = ROUND_TRIP / 2);
        apps[1].listen(7471);
        let [mut active, mut passive] = apps.each_ref().map(App::create_qp);
        let connected = network.connect(&active, &mut passive, make_address(2), &Params::default());
        connected.unwrap();

        let (frame_bytes, drops_next_frame) = (Rc::new(Cell::new(0)), Rc::new(Cell::new(false)));
        let (bytes, drops) = (frame_bytes.clone(), drops_next_frame.clone());
        network.set_filter(move |node, frame| {
            bytes.update(|bytes| bytes + node * frame.len());
            node == 0 || !drops.take()
        });
        let [source, sink] = apps
            .each_ref()
            .map(|app| app.create_mr(WRITE_LEN, ALL_ACCESS));
        let write = SendOp::Write(sink.make_remote(0));
        active.post(0, write, &[source.make_sge(0, WRITE_LEN)]);
        Self {
            network,
            frame_bytes,
            drops_next_frame,
            _qps: [active, passive],
        }
    }

    /// Runs for `round_trip_count` round trips, and returns the KiB that were sent in the last.
    fn measure_window_kib(&mut self, round_trip_count: u32) -> usize {
        self.network.run_for(ROUND_TRIP * (round_trip_count - 1));
        self.frame_bytes.set(0);
        self.network.run_for(ROUND_TRIP);
        self.frame_bytes.get() >> 10
    }
}

/// Frames add their headers, and a buffer holds whole FPDUs, so the match is to within 25%.
#[track_caller]
fn assert_window(sender: &str, receiver: &str, expected_kib: usize) {
    let sender = format!("congestion_control = 'none'\n{sender}");
    let window_kib = Transfer::start(&sender, receiver).measure_window_kib(4);
    assert!(
        window_kib.abs_diff(expected_kib) <= expected_kib / 4,
        "{window_kib} KiB in a round trip, expected {expected_kib}"
    );
}

fn is_tcp(frame: &[u8]) -> bool {
    frame[12..14] == [0x08, 0x00] && frame[23] == 6
}

setting_tests! {
    #[covers("tcp.send_buffer")]
    fn send_buffer_bounds_the_bytes_in_flight() {
        for kib in [64, 512] {
            assert_window(&format!("send_buffer = '{kib}KiB'"), "receive_buffer = '2MiB'", kib);
        }
    }

    #[covers("tcp.receive_buffer")]
    fn receive_buffer_bounds_the_bytes_in_flight() {
        for (kib, expected_kib) in [(64, 128), (128, 128), (512, 512)] {
            let receiver = format!("receive_buffer = '{kib}KiB'");
            assert_window("send_buffer = '2MiB'", &receiver, expected_kib);
        }
    }

    #[covers("tcp.buffer_budget")]
    fn buffer_budget_bounds_the_growth_of_default_buffers() {
        for (budget_kib, expected_kib) in [(0, 256), (768, 1024)] {
            let sender = format!("congestion_control = 'none'\nbuffer_budget = '{budget_kib}KiB'");
            let window_kib = Transfer::start(&sender, "").measure_window_kib(12);
            assert!(window_kib.abs_diff(expected_kib) <= expected_kib / 4, "{window_kib} KiB");
        }
    }

    #[covers("tcp.congestion_control")]
    fn congestion_control_sets_the_window_after_a_loss() {
        let windows_kib = ["reno", "cubic", "none"].map(|algorithm| {
            let sender = format!("congestion_control = '{algorithm}'\nsend_buffer = '256KiB'");
            let mut transfer = Transfer::start(&sender, "");
            transfer.measure_window_kib(8);
            transfer.drops_next_frame.set(true);
            transfer.measure_window_kib(6)
        });
        // RFC 5681 halves the window, and RFC 9438 keeps 70% of it.
        let [reno, cubic, none] = windows_kib;
        assert!(reno * 11 / 10 < cubic && cubic * 11 / 10 < none, "{windows_kib:?}");
    }

    #[covers("tcp.connect_timeout")]
    fn connect_timeout_fails_an_unanswered_syn() {
        for seconds in [2, 40] {
            let fixture = create_fixture(&format!("[tcp]\nconnect_timeout = '{seconds}s'"));
            fixture.network.borrow_mut().set_filter(|_, frame| !is_tcp(frame));
            fixture.app.create_qp().start_connect(make_address(2), Params::default());
            assert_expires_after(&fixture, seconds, || has_connect_failed(&fixture));
        }
    }

    #[covers("tcp.keepalive")]
    fn keepalive_is_the_silence_before_a_probe() {
        for seconds in [2, 40] {
            let fixture = create_fixture(&format!("[tcp]\nkeepalive = '{seconds}s'"));
            let stream = fixture.open_stream();
            fixture.run_for(SECOND / 10);
            let frames = record_frames(&fixture, 1);
            assert_expires_after(&fixture, seconds, || frames.borrow().iter().any(|it| is_tcp(it)));
            assert!(stream.is_alive());
        }
    }

    #[covers("tcp.peer_timeout")]
    fn peer_timeout_ends_a_connection_to_a_silent_peer() {
        for seconds in [8, 40] {
            let fixture = create_fixture(&format!("[tcp]\npeer_timeout = '{seconds}s'"));
            let stream = fixture.open_stream();
            fixture.network.borrow_mut().set_filter(|_, frame| !is_tcp(frame));
            assert_expires_after(&fixture, seconds, || !stream.is_alive());
        }
    }

    #[covers("tcp.stall_timeout")]
    fn stall_timeout_ends_an_unfinished_fpdu_and_a_peer_that_reads_nothing() {
        for seconds in [20, 120] {
            let fixture = create_fixture(&format!("[tcp]\nstall_timeout = '{seconds}s'"));
            let mut unfinished = fixture.open_stream();
            unfinished.send_raw(&[0x10, 0x00, 0x00]);
            assert_expires_after(&fixture, seconds, || !unfinished.is_alive());

            let (mut unread, source) = (fixture.open_stream(), fixture.app.create_mr(1 << 20, ALL_ACCESS));
            unread.send(&[encode_read_request(1, source.make_remote(0), 1 << 20)]);
            assert_expires_after(&fixture, seconds, || !unread.is_alive());
        }
    }
}
