//! Invalid, duplicate and spoofed packets.

use std::time::Duration;

use rand::prelude::*;
use rnic_mad::{Event, Mad, Method, Requester, Responder, RmppType, Transaction};

use crate::exchange::{CLIENT, SERVER, make_payload};

struct ResponderFixture {
    server: Responder,
    now: Duration,
    cookie: u64,
}

impl ResponderFixture {
    fn new() -> Self {
        let mut fixture = Self {
            server: Responder::new([7; 16]),
            now: Duration::ZERO,
            cookie: 0,
        };
        fixture.cookie = fixture.deliver_packet(fixture.build_request(Method::Get, 0))[0].cookie();
        fixture
    }

    fn build_request(&self, method: Method, tid: u64) -> Mad {
        let mut mad = Mad::request(method, tid, 1);
        mad.set_cookie(self.cookie);
        mad
    }

    fn build_segment(&self, number: u32, flags: u8) -> Mad {
        let mut mad =
            self.build_request(Method::GetMulti, 1)
                .to_rmpp_packet(RmppType::Data, 0, number, 220);
        mad.rmpp_flags |= flags;
        mad
    }

    fn take_packets(&mut self) -> Vec<Mad> {
        std::iter::from_fn(|| self.server.next_packet())
            .map(|it| it.2)
            .collect()
    }

    fn deliver_packet(&mut self, mad: Mad) -> Vec<Mad> {
        self.server.handle_packet(self.now, SERVER, CLIENT, &mad);
        self.take_packets()
    }

    fn advance_clock(&mut self, seconds: u64) -> Vec<Mad> {
        self.now += Duration::from_secs(seconds);
        self.server.handle_timeout(self.now);
        self.take_packets()
    }

    fn respond(&mut self, len: usize) -> Vec<Mad> {
        self.server.respond(
            self.now,
            Transaction {
                source: CLIENT,
                tid: 1,
            },
            0,
            make_payload(len),
        );
        self.take_packets()
    }

    fn count_requests(&mut self) -> usize {
        std::iter::from_fn(|| self.server.next_event())
            .filter(|it| matches!(it, Event::Request { .. }))
            .count()
    }
}

fn get_rmpp_statuses(packets: &[Mad]) -> Vec<(Option<RmppType>, u8)> {
    packets
        .iter()
        .map(|it| (it.get_rmpp_type(), it.rmpp_status))
        .collect()
}

#[test] // MAD-6, MAD-8
fn invalid_packet_aborts_response_with_its_status() {
    let ack = |segment, window| {
        ResponderFixture::new()
            .build_request(Method::Get, 1)
            .to_rmpp_packet(RmppType::Ack, 0, segment, window)
    };
    let with = |kind, status| ack(0, 0).to_rmpp_packet(kind, status, 1, 1);
    let changed = |change: fn(&mut Mad)| {
        let mut mad = ack(1, 2);
        change(&mut mad);
        mad
    };
    for (packet, status) in [
        (ack(1, 0), Some(122)),
        (ack(2, 9), Some(123)),
        (ack(9, 9), Some(123)),
        (changed(|it| it.rmpp_version = 2), Some(125)),
        (changed(|it| it.rmpp_type = 9), Some(121)),
        (with(RmppType::Ack, 5), Some(124)),
        (with(RmppType::Stop, 2), Some(124)),
        (with(RmppType::Abort, 1), Some(124)),
        (with(RmppType::Stop, 1), None),
        (with(RmppType::Abort, 118), None),
    ] {
        let mut fixture = ResponderFixture::new();
        fixture.deliver_packet(fixture.build_request(Method::Get, 1));
        assert_eq!(fixture.respond(1000).len(), 1);
        assert_eq!(
            get_rmpp_statuses(&fixture.deliver_packet(packet)),
            Vec::from_iter(status.map(|it| (Some(RmppType::Abort), it)))
        );
        assert_eq!(fixture.advance_clock(1), []);
    }
}

#[test] // MAD-3, MAD-5, MAD-7
fn invalid_slow_or_oversized_request_is_aborted() {
    let mut fixture = ResponderFixture::new();
    assert_eq!(fixture.deliver_packet(fixture.build_segment(2, 0)), []);
    assert_eq!(
        get_rmpp_statuses(&fixture.deliver_packet(fixture.build_segment(1, 0))),
        [(Some(RmppType::Abort), 120)]
    );

    fixture.deliver_packet(fixture.build_segment(1, 2));
    assert_eq!(
        (
            fixture.deliver_packet(fixture.build_segment(34, 4)),
            fixture.advance_clock(39)
        ),
        (vec![], vec![])
    );
    assert_eq!(
        get_rmpp_statuses(&fixture.advance_clock(1)),
        [(Some(RmppType::Abort), 118)]
    );

    fixture.deliver_packet(fixture.build_segment(1, 2));
    let stop = (2..6000)
        .flat_map(|number| fixture.deliver_packet(fixture.build_segment(number, 0)))
        .last();
    assert_eq!(
        get_rmpp_statuses(stop.as_slice()),
        [(Some(RmppType::Stop), 1)]
    );
    assert_eq!(
        (fixture.count_requests(), fixture.server.transaction_count()),
        (0, 0)
    );
}

#[test] // MAD-9
fn duplicate_request_gets_cached_response_until_expiry() {
    for is_dual_sided in [false, true] {
        let mut fixture = ResponderFixture::new();
        let request = if is_dual_sided {
            fixture.build_segment(1, 6)
        } else {
            fixture.build_request(Method::Get, 1)
        };
        let data = |packets: Vec<Mad>| {
            packets
                .into_iter()
                .filter(|it| it.get_rmpp_type() == Some(RmppType::Data))
                .collect::<Vec<_>>()
        };
        fixture.deliver_packet(request);
        assert_eq!(
            (
                data(fixture.deliver_packet(request)),
                fixture.count_requests()
            ),
            (vec![], 1)
        );

        let response = fixture.respond(10);
        fixture.deliver_packet(request.to_rmpp_packet(RmppType::Ack, 0, 1, 1));
        fixture.advance_clock(9);
        assert_eq!(
            (
                data(fixture.deliver_packet(request)),
                fixture.count_requests()
            ),
            (response, 0)
        );

        fixture.deliver_packet(request.to_rmpp_packet(RmppType::Ack, 0, 1, 1));
        fixture.advance_clock(10);
        assert_eq!(fixture.server.transaction_count(), 0);
    }
}

#[test]
fn spoofed_source_causes_no_amplification_and_no_state() {
    let mut fixture = ResponderFixture::new();
    fixture.cookie ^= 1;
    for packet in [
        fixture.build_request(Method::Get, 1),
        fixture.build_segment(1, 6),
        fixture
            .build_segment(1, 6)
            .to_rmpp_packet(RmppType::Ack, 0, 1, 99),
    ] {
        assert!(fixture.deliver_packet(packet).len() <= 1);
        assert_eq!(
            (
                fixture.advance_clock(1),
                fixture.count_requests(),
                fixture.server.transaction_count()
            ),
            (vec![], 0, 0)
        );
    }
    // A cookie is invalid from any other source address.
    fixture.cookie ^= 1;
    fixture.server.handle_packet(
        fixture.now,
        SERVER,
        SERVER,
        &fixture.build_request(Method::Get, 1),
    );
    assert_eq!(fixture.count_requests(), 0);
}

#[test]
fn requests_are_rate_limited_bounded_and_expire() {
    let mut fixture = ResponderFixture::new();
    let mut accepted_counts = Vec::new();
    for second in 0..20 {
        (0..100).for_each(|n| {
            drop(fixture.deliver_packet(fixture.build_request(Method::Get, 100 * second + n)))
        });
        accepted_counts.push(fixture.count_requests());
        fixture.advance_clock(1);
    }
    assert_eq!(
        (&accepted_counts[..3], accepted_counts.iter().sum::<usize>()),
        (&[40, 20, 20][..], 256)
    );
    fixture.advance_clock(40);
    assert_eq!(fixture.server.transaction_count(), 0);
}

#[test] // MAD-1
fn response_must_match_tid_class_and_address() {
    let mut client = Requester::new(
        &mut StdRng::seed_from_u64(1),
        Duration::ZERO,
        SERVER,
        1,
        None,
    );
    let valid_response = client.next_packet().unwrap().to_reply_header();
    let (mut other_id, mut other_class) = (valid_response, valid_response);
    other_id.tid += 1;
    other_class.class += 1;
    let mut is_accepted = |source, mad| {
        client.handle_packet(Duration::ZERO, source, &mad);
        client.next_event().is_some()
    };
    let packets = [
        (CLIENT, valid_response),
        (SERVER, other_id),
        (SERVER, other_class),
        (SERVER, valid_response),
        (SERVER, valid_response),
    ];
    assert_eq!(
        packets.map(|(source, mad)| is_accepted(source, mad)),
        [false, false, false, true, false]
    );
}
