//! Management datagrams: the requester and responder with a valid cookie.

#![no_main]

use std::net::IpAddr;
use std::time::Duration;

use rand::SeedableRng;
use rnic_mad::{Event, Mad, Method, Requester, Responder};
use zerocopy::IntoBytes;

libfuzzer_sys::fuzz_target!(|input: (bool, &[u8])| {
    let ((is_dual_sided, bytes), host, mut now) =
        (input, IpAddr::from([192, 0, 2, 1]), Duration::ZERO);

    let mut server = Responder::new([0; 16]);
    let mut random = rand::rngs::StdRng::seed_from_u64(0);
    let mut client = Requester::new(
        &mut random,
        now,
        host,
        1,
        is_dual_sided.then(|| vec![0; 1000]),
    );
    let first = client.next_packet().unwrap();
    server.handle_packet(now, host, host, &first);
    let cookie = server.next_packet().unwrap().2.cookie();
    for &[method, delay, ref rmpp @ ..] in bytes.as_chunks::<14>().0 {
        let mut mad = Mad::request(Method::Get, first.tid.get(), 1);
        mad.method = method;
        mad.set_cookie(cookie);
        mad.as_mut_bytes()[24..36].copy_from_slice(rmpp);
        now += Duration::from_millis(u64::from(delay).pow(2));
        client.handle_packet(now, host, &mad);
        server.handle_packet(now, host, host, &mad);
        client.handle_timeout(now);
        server.handle_timeout(now);
        if let Some(Event::Request { transaction, .. }) = server.next_event() {
            server.respond(now, transaction, 0, vec![0; 1000]);
        }
        assert!(server.transaction_count() <= 1);
    }
});
