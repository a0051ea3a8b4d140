//! A requester and a responder, connected by a simulated link with injected faults.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use rand::prelude::*;
use rnic_mad::{Event, Mad, Requester, Responder, Response, RmppType, TransferError};

pub const SERVER: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
pub const CLIENT: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2));
const LINK_DELAY: Duration = Duration::from_micros(10);

pub fn make_payload(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

pub struct ExchangeLog {
    pub results: Vec<Result<Response, TransferError>>,
    pub events: Vec<Event>,
    pub packets: Vec<Mad>,
}

/// Runs until no packet or timer is pending. `get_delays(n)` returns the delay of each copy of
/// packet `n`; an empty list drops the packet.
pub fn run_exchange(
    request: Option<usize>,
    response: usize,
    mut get_delays: impl FnMut(usize) -> Vec<Duration>,
) -> ExchangeLog {
    let (mut now, mut in_flight) = (Duration::ZERO, Vec::new());
    let mut client = Requester::new(
        &mut StdRng::seed_from_u64(1),
        now,
        SERVER,
        3,
        request.map(make_payload),
    );
    let (mut server, mut log) = (
        Responder::new([7; 16]),
        ExchangeLog {
            results: vec![],
            events: vec![],
            packets: vec![],
        },
    );
    loop {
        while let Some(event) = server.next_event() {
            if let Event::Request { transaction, .. } = event {
                server.respond(now, transaction, 0, make_payload(response));
            }
            log.events.push(event);
        }
        log.results.extend(client.next_event());
        while let Some(mad) = client
            .next_packet()
            .or_else(|| server.next_packet().map(|it| it.2))
        {
            in_flight.extend(
                get_delays(log.packets.len())
                    .into_iter()
                    .map(|delay| (now + delay, mad)),
            );
            log.packets.push(mad);
        }
        let Some(next) = in_flight
            .iter()
            .map(|it| it.0)
            .chain(client.deadline())
            .chain(server.deadline())
            .min()
        else {
            assert_eq!(server.transaction_count(), 0);
            return log;
        };
        now = next;
        for (_, mad) in in_flight.extract_if(.., |it| it.0 <= now) {
            match mad {
                mad if mad.is_response() => client.handle_packet(now, SERVER, &mad),
                mad => server.handle_packet(now, SERVER, CLIENT, &mad),
            }
        }
        client.handle_timeout(now);
        server.handle_timeout(now);
    }
}

#[track_caller]
fn assert_delivered_once(log: &ExchangeLog, request: Option<usize>, response: usize) {
    assert_eq!(
        log.results,
        [Ok(Response {
            status: 0,
            data: make_payload(response)
        })]
    );
    let (requests, switch_events): (Vec<_>, Vec<_>) = log
        .events
        .iter()
        .partition(|it| matches!(it, Event::Request { .. }));
    assert!(
        matches!(requests[..], [Event::Request { attribute: 3, data, .. }] if *data == make_payload(request.unwrap_or(0)))
    );
    assert!(switch_events.len() <= usize::from(request.is_some()));
}

#[test] // MAD-3, MAD-4, MAD-10
fn dual_sided_exchange_switches_direction_with_ack_of_segment_0() {
    let log = run_exchange(Some(500), 300, |_| vec![LINK_DELAY]);
    assert_delivered_once(&log, Some(500), 300);
    assert!(matches!(log.events[1], Event::DirectionSwitched(_, 32)));
    let summarize = |mad: &Mad| {
        (
            mad.is_response(),
            mad.get_rmpp_type(),
            mad.segment.get(),
            mad.length.get(),
            mad.rmpp_flags & 7,
        )
    };
    let (data, ack) = (Some(RmppType::Data), Some(RmppType::Ack));
    assert_eq!(
        log.packets.iter().map(summarize).collect::<Vec<_>>(),
        [
            (false, data, 1, 512, 3),
            (true, None, 0, 0, 0),
            (false, data, 1, 512, 3),
            (true, ack, 1, 33, 1),
            (false, data, 2, 0, 1),
            (false, data, 3, 72, 5),
            (true, ack, 3, 35, 1),
            (true, data, 1, 308, 3),
            (false, ack, 0, 32, 1),
            (false, ack, 1, 33, 1),
            (true, data, 2, 88, 5),
            (false, ack, 2, 34, 1),
        ]
    );
}

#[test]
fn every_length_is_reassembled() {
    for len in [0, 1, 215, 216, 217, 432, 33 * 216, 100_000] {
        for request in [None, Some(len)] {
            assert_delivered_once(
                &run_exchange(request, len, |_| vec![LINK_DELAY]),
                request,
                len,
            );
        }
    }
}

#[test] // MAD-5, MAD-7, MAD-9, MAD-10
fn exchange_survives_loss_duplication_or_delay_of_any_packet() {
    let long_delays = [
        LINK_DELAY * 3,
        Duration::from_millis(300),
        Duration::from_secs(3),
    ];
    let faults = [vec![], vec![LINK_DELAY, LINK_DELAY]].into_iter().chain(
        long_delays
            .into_iter()
            .flat_map(|it| [vec![it], vec![LINK_DELAY, it]]),
    );
    for (delays, request) in
        faults.flat_map(|delays| [(delays.clone(), None), (delays, Some(9000))])
    {
        for faulty_index in 0..run_exchange(request, 9000, |_| vec![LINK_DELAY])
            .packets
            .len()
        {
            let log = run_exchange(request, 9000, |n| {
                if n == faulty_index {
                    delays.clone()
                } else {
                    vec![LINK_DELAY]
                }
            });
            assert_delivered_once(&log, request, 9000);
        }
    }
}

#[test] // MAD-7
fn exchange_survives_20_percent_loss() {
    for seed in 0..200 {
        let mut random = StdRng::seed_from_u64(seed);
        let get_delays = |_| {
            random
                .random_bool(0.8)
                .then(|| LINK_DELAY * random.random_range(1..4))
                .into_iter()
                .collect()
        };
        assert_delivered_once(
            &run_exchange(Some(20_000), 20_000, get_delays),
            Some(20_000),
            20_000,
        );
    }
}

#[test] // MAD-1, MAD-2
fn unresponsive_peer_times_out_and_retries_keep_tid() {
    for request in [None, Some(500)] {
        let log = run_exchange(request, 0, |_| vec![]);
        assert_eq!(log.results, [Err(TransferError::TimedOut)]);
        assert!(
            log.packets.len() > 20 && log.packets.iter().all(|it| it.tid == log.packets[0].tid)
        );
    }
}
