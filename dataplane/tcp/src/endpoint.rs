//! The part of a connection that both directions use, and the headers built from it.

use std::net::SocketAddr;
use std::time::Duration;

use rnic_link::{Route, RouteStatus};

use crate::header::{ACK, CWR, ECE, Header, SYN, TIMESTAMP_LEN};
use crate::params::CongestionControl;
use crate::receiver::Receiver;
use crate::segment::Segment;
use crate::socket::SynOptions;
use crate::stack::{Stack, TcpContext};
use crate::tx_context::{DataKind, TxContext, get_tso_extra_len};

/// RFC 9293 §3.7.1.
const DEFAULT_MSS: usize = 536;

/// A connection's receive stream, route and negotiated options.
pub(crate) struct Endpoint {
    pub receiver: Receiver,
    route: Route,
    /// The addresses and ports, without options.
    header_template: Header,
    /// The options of our SYN, and after the peer's SYN those that both have.
    options: SynOptions,
    /// TS.Recent (RFC 7323 §4.3).
    ts_recent: u32,
    is_ecn_enabled: bool,
    is_dctcp: bool,
    /// Whether segments carry ECE.
    is_echoing_congestion: bool,
}

impl Endpoint {
    pub fn new(stack: &Stack, route: Route, local: SocketAddr, remote: SocketAddr) -> Self {
        Self {
            receiver: Receiver::new(stack),
            route,
            header_template: Header::new(local, remote),
            options: SynOptions::default(),
            ts_recent: 0,
            is_ecn_enabled: false,
            is_dctcp: stack.params().congestion_control == CongestionControl::Dctcp,
            is_echoing_congestion: false,
        }
    }

    #[inline]
    pub fn route(&self) -> &Route {
        &self.route
    }

    pub fn options(&self) -> SynOptions {
        self.options
    }

    pub fn set_options(&mut self, options: SynOptions) {
        self.options = options;
    }

    #[inline]
    pub fn is_ecn_enabled(&self) -> bool {
        self.is_ecn_enabled
    }

    pub fn set_traffic_class(&mut self, traffic_class: u8) {
        self.header_template.set_traffic_class(traffic_class);
    }

    /// Returns the number of ticks by which the TSval of `segment` precedes TS.Recent, or `None` if
    /// either is absent.
    #[inline]
    pub fn get_timestamp_age(&self, segment: &Segment) -> Option<i32> {
        let (value, _) = (segment.options.timestamp).filter(|_| self.options.timestamps)?;
        Some(self.ts_recent.wrapping_sub(value) as i32)
    }

    #[inline]
    pub fn update_ts_recent(&mut self, segment: &Segment) {
        self.ts_recent = segment.options.timestamp.map_or(0, |(value, _)| value);
    }

    /// Refreshes the route, and returns whether frames can be sent on it now.
    #[inline]
    pub fn check_route(&mut self, context: &mut TcpContext) -> RouteStatus {
        (context.tx).check_route(Duration::from_nanos(context.now), &mut self.route)
    }

    #[inline]
    pub fn get_tso_extra_len(&self, context: &TcpContext) -> i64 {
        get_tso_extra_len(context.tx, &self.route) as i64
    }

    /// The length of the IP and TCP headers of a data segment.
    pub fn header_len(&self) -> usize {
        self.header_template.fixed_len() + usize::from(self.options.timestamps) * TIMESTAMP_LEN
    }

    /// Returns the maximum IP packet length that the route's MTU and the MSS of `syn` allow.
    pub fn get_max_packet_len(&self, syn: &Segment) -> usize {
        let mss = syn.options.mss.map_or(DEFAULT_MSS, usize::from);
        self.route.mtu().min(mss + self.header_template.fixed_len())
    }

    /// Applies the peer's SYN or SYN-ACK.
    pub fn on_syn_received(&mut self, syn: &Segment) {
        self.options = self.options.intersect(&syn.options);
        self.update_ts_recent(syn);
        (self.receiver).on_syn_received(syn.sequence, self.options.window_scale);
        // RFC 3168 §6.1.1: an ECN-setup SYN has ECE and CWR, and its SYN-ACK only ECE.
        self.is_ecn_enabled = syn.ece && syn.cwr == syn.ack.is_none();
    }

    /// Updates the ECN feedback for a data segment, before its data is acknowledged. `snd_nxt` is
    /// the sequence number for an ACK.
    #[inline]
    pub fn update_ecn_echo(&mut self, context: &mut TcpContext, segment: &Segment, snd_nxt: u32) {
        let is_marked = segment.is_congestion_experienced();
        if (is_marked || self.is_echoing_congestion) && self.is_ecn_enabled {
            // RFC 3168 §6.1.3 echoes a mark until CWR arrives. RFC 8257 §3.2 echoes each mark once.
            let is_echoing = is_marked || !self.is_dctcp && !segment.cwr;
            if is_echoing != self.is_echoing_congestion {
                if self.is_dctcp && self.receiver.last_ack_sent() < self.receiver.rcv_nxt() {
                    self.send_control(context, (snd_nxt, ACK), None);
                }
                self.is_echoing_congestion = is_echoing;
                self.receiver.request_ack(context.now);
            }
        }
    }

    /// Builds a header with the current acknowledgment number, window, timestamps and ECN feedback.
    #[inline(always)]
    fn build_header(&self, context: &TcpContext, is_new_data: bool) -> Header {
        let mut header = self.header_template;
        let (ack, window) = self.receiver.get_ack_fields();
        header.set_ack(ack, window);
        header.set_ece(self.is_echoing_congestion);
        if self.options.timestamps {
            header.add_timestamp(context.stack.get_timestamp(context.now), self.ts_recent);
        }
        // A DCTCP fabric drops other packets at the queue length at which it marks these.
        if self.is_ecn_enabled && (is_new_data || self.is_dctcp) {
            header.set_ecn_capable();
        }
        header
    }

    /// Returns a context for data segments. If one is sent, call `receiver.on_ack_sent`.
    #[inline(always)]
    pub fn create_tx_context<'a>(
        &'a self,
        context: &'a mut TcpContext,
        first_sequence: u32,
        kind: DataKind,
    ) -> TxContext<'a> {
        TxContext {
            header: self.build_header(context, kind != DataKind::Old),
            tx: context.tx,
            route: &self.route,
            first_sequence,
            has_cwr: kind == DataKind::NewWithCwr && self.is_ecn_enabled,
        }
    }

    /// Sends a SYN or a SYN-ACK with the sequence number `iss`. Returns false if the port is full.
    pub fn send_syn(
        &self,
        context: &mut TcpContext,
        iss: u32,
        has_ack: bool,
        is_retransmission: bool,
    ) -> bool {
        let mut header = self.build_header(context, false);
        let window = u16::try_from(self.receiver.rcv_wnd()).unwrap_or(u16::MAX);
        header.set_ack(self.receiver.get_ack_fields().0, window);
        let mss = self.route.mtu() - header.fixed_len();
        let scale = (self.options.window_scale).then_some(self.receiver.rcv_wscale());
        header.add_syn_options(mss as u16, scale, self.options.sack_permitted);
        let flags = match has_ack {
            true if self.is_ecn_enabled => SYN | ACK | ECE,
            true => SYN | ACK,
            // RFC 3168 §6.1.1.1: a middlebox may drop ECN-setup SYNs.
            false if is_retransmission => SYN,
            false => SYN | ECE | CWR,
        };
        header.send(context.tx, &self.route, (iss, flags), &[])
    }

    /// Sends a segment without data, with the current SACK blocks after any `dsack` block.
    /// `control` is its sequence number and flags. If the port is full, schedules an ACK and
    /// returns false.
    pub fn send_control(
        &mut self,
        context: &mut TcpContext,
        control: (u32, u8),
        dsack: Option<(u32, u32)>,
    ) -> bool {
        let mut header = self.build_header(context, false);
        if (dsack.is_some() || self.receiver.has_gap()) && self.options.sack_permitted {
            let blocks @ [first, second, _] = self.receiver.get_sack_blocks();
            header.add_sack(if dsack.is_some() {
                [dsack, first, second]
            } else {
                blocks
            });
        }
        let is_sent = header.send(context.tx, &self.route, control, &[]);
        match is_sent {
            true => self.receiver.on_ack_sent(),
            false => self.receiver.request_ack(context.now),
        }
        is_sent
    }

    /// Sends one byte at `sequence`, which the peer has already acknowledged, to elicit an ACK
    /// (RFC 9293 §3.8.4). If `is_fin`, no byte has that number, so it sends none. Returns false if
    /// the port is full.
    pub fn send_probe(&self, context: &mut TcpContext, sequence: u32, is_fin: bool) -> bool {
        let payload: &[u8] = if is_fin { &[] } else { &[0] };
        (self.build_header(context, false)).send(context.tx, &self.route, (sequence, ACK), payload)
    }
}
