//! Congestion control: cwnd and ssthresh (RFC 5681), in bytes.

mod cubic;
mod dctcp;
mod hystart;

use crate::ack::Ack;
use crate::clock::Nanos;
use crate::params::CongestionControl;
use crate::rtt::RttEstimator;
use cubic::Cubic;
use dctcp::Dctcp;
use hystart::Hystart;

/// RFC 6928.
pub(crate) const INITIAL_WINDOW_SEGMENTS: i64 = 10;
const MIN_WINDOW_SEGMENTS: i64 = 2;
/// Larger than any window, and far from overflow.
const UNLIMITED: i64 = 1 << 40;

/// The cause of a window reduction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Signal {
    EcnMark,
    Loss,
    Timeout,
}

/// The state that a spurious reduction restores.
#[derive(Clone, Copy)]
struct Window {
    cwnd: i64,
    ssthresh: i64,
    cubic: Cubic,
}

pub(crate) struct Congestion {
    algorithm: CongestionControl,
    window: Window,
    /// SMSS.
    mss: i64,
    /// Only ACKs of data before this position increase cwnd, which was in full use when that data
    /// was sent (RFC 9438 §5.8).
    cwnd_limited_end: i64,
    max_flight_size: i64,
    /// Whether the next new segment must carry CWR.
    is_cwr_pending: bool,
    /// The fraction of a byte by which congestion avoidance has increased cwnd.
    cwnd_fraction: f64,
    saved_window: Option<Window>,
    hystart: Hystart,
    dctcp: Dctcp,
}

impl Congestion {
    pub fn new(algorithm: CongestionControl) -> Self {
        Self {
            algorithm,
            window: Window {
                cwnd: UNLIMITED,
                ssthresh: UNLIMITED,
                cubic: Cubic::default(),
            },
            mss: 0,
            cwnd_limited_end: 0,
            max_flight_size: 0,
            is_cwr_pending: false,
            cwnd_fraction: 0.0,
            saved_window: None,
            hystart: Hystart::new(),
            dctcp: Dctcp::new(),
        }
    }

    #[inline]
    pub fn cwnd(&self) -> i64 {
        self.window.cwnd
    }

    #[inline]
    pub fn is_enabled(&self) -> bool {
        self.algorithm != CongestionControl::None
    }

    #[inline]
    pub fn is_in_slow_start(&self) -> bool {
        self.window.cwnd < self.window.ssthresh
    }

    #[inline]
    pub fn is_cwr_pending(&self) -> bool {
        self.is_cwr_pending
    }

    pub fn on_cwr_sent(&mut self) {
        self.is_cwr_pending = false;
    }

    /// Sets SMSS. The first call sets the initial window, and a decrease keeps the number of
    /// segments in cwnd.
    pub fn set_mss(&mut self, mss: usize) {
        let old_mss = std::mem::replace(&mut self.mss, mss as i64);
        if self.is_enabled() {
            self.window.cwnd = match old_mss {
                0 => INITIAL_WINDOW_SEGMENTS * self.mss,
                _ => self.window.cwnd * self.mss / old_mss.max(self.mss),
            }
            .max(MIN_WINDOW_SEGMENTS * self.mss);
            (self.window.cubic, self.saved_window) = (Cubic::default(), None);
        }
    }

    /// Records that sending stopped at `snd_nxt`, with `flight_size` bytes unacknowledged.
    #[inline]
    pub fn on_send_stopped(&mut self, snd_nxt: i64, flight_size: i64) {
        self.max_flight_size = self.max_flight_size.max(flight_size);
        let is_cwnd_limited = flight_size + self.mss > self.window.cwnd
            || self.is_in_slow_start() && 2 * flight_size > self.window.cwnd;
        if is_cwnd_limited {
            self.cwnd_limited_end = snd_nxt;
        }
    }

    /// RFC 2861 §3: halves cwnd for each RTO of idle time, down to the initial window.
    #[cold]
    pub fn restart_after_idle(&mut self, rto_count: u64) {
        if self.is_enabled() {
            let Window { cwnd, ssthresh, .. } = &mut self.window;
            *ssthresh = (*ssthresh).max(*cwnd * 3 / 4);
            *cwnd =
                (*cwnd >> rto_count.min(63)).max((*cwnd).min(INITIAL_WINDOW_SEGMENTS * self.mss));
            self.window.cubic.end_epoch();
            self.hystart = Hystart::new();
        }
    }

    /// Counts an ACK of `delivered_len` bytes towards DCTCP's estimate of congestion.
    #[inline]
    pub fn count_ecn_feedback(&mut self, ack: &Ack, delivered_len: i64) {
        if self.algorithm == CongestionControl::Dctcp {
            self.dctcp.on_ack(ack, delivered_len);
        }
    }

    /// Increases cwnd for an ACK of `delivered_len` bytes, if cwnd limited their transmission.
    #[inline]
    pub fn on_ack(
        &mut self,
        now: Nanos,
        ack: &Ack,
        delivered_len: i64,
        rtt_sample: Option<Nanos>,
        rtt: &RttEstimator,
    ) {
        if ack.acked.start < self.cwnd_limited_end && delivered_len > 0 {
            self.increase_window(now, ack, delivered_len, rtt_sample, rtt);
        }
    }

    #[inline(never)]
    fn increase_window(
        &mut self,
        now: Nanos,
        ack: &Ack,
        mut delivered_len: i64,
        rtt_sample: Option<Nanos>,
        rtt: &RttEstimator,
    ) {
        let window = &mut self.window;
        if window.ssthresh == UNLIMITED {
            match self.hystart.on_ack(ack, rtt_sample) {
                Some(divisor) => delivered_len /= divisor,
                None => window.ssthresh = window.cwnd,
            }
        }
        let slow_start_len = (window.ssthresh - window.cwnd).clamp(0, delivered_len);
        window.cwnd += slow_start_len;
        if slow_start_len < delivered_len {
            let mss = self.mss as f64;
            let cwnd = window.cwnd as f64 / mss;
            let acked = (delivered_len - slow_start_len) as f64 / mss;
            self.cwnd_fraction += mss
                * match self.algorithm {
                    CongestionControl::Cubic => window.cubic.get_increase(now, cwnd, acked, rtt),
                    _ => acked / cwnd,
                };
            let increase = self.cwnd_fraction as i64;
            window.cwnd += increase;
            self.cwnd_fraction -= increase as f64;
        }
    }

    /// Saves the window for [`Self::undo_reduction`].
    pub fn save_for_undo(&mut self) {
        self.saved_window = Some(self.window);
    }

    pub fn reduce_window(&mut self, signal: Signal) {
        self.is_cwr_pending = true;
        // Slow start can leave cwnd at twice the flight size that other limits have allowed.
        let used_window = self.max_flight_size.max(INITIAL_WINDOW_SEGMENTS * self.mss);
        let (window, mss) = (&mut self.window, self.mss as f64);
        let cwnd = window.cwnd.min(used_window) as f64;
        let is_at_minimum = window.cwnd < (MIN_WINDOW_SEGMENTS + 1) * self.mss;
        let factor = match self.algorithm {
            CongestionControl::None => return,
            CongestionControl::Cubic => window.cubic.on_congestion(cwnd / mss),
            CongestionControl::Dctcp if signal == Signal::EcnMark => {
                self.dctcp.get_decrease_factor()
            }
            CongestionControl::Dctcp | CongestionControl::Reno => 0.5,
        };
        window.ssthresh = ((cwnd * factor) as i64).max(MIN_WINDOW_SEGMENTS * self.mss);
        window.cwnd = window.ssthresh;
        match signal {
            // RFC 9438 §4.8.
            Signal::Timeout => (window.cwnd, window.cubic) = (self.mss, Cubic::default()),
            Signal::EcnMark => self.saved_window = None,
            // Many flows at the minimum window can overload a path, so go lower for one RTT.
            Signal::Loss if is_at_minimum => window.cwnd = self.mss,
            Signal::Loss => {}
        }
    }

    /// Restores the saved window. Returns false if there is none.
    pub fn undo_reduction(&mut self) -> bool {
        let saved_window = self.saved_window.take();
        saved_window.map(|window| self.window = window).is_some()
    }
}
