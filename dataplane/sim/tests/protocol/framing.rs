//! MPA framing (RFC 5044).

use rand::prelude::*;

use crate::support::*;

/// Parses 32-bit words in hexadecimal. `Z24` stands for 24 zero bytes.
fn parse_hex(text: &str) -> Vec<u8> {
    let word = |word: &str| match word.strip_prefix('Z') {
        Some(count) => vec![0; count.parse().unwrap()],
        None => u32::from_str_radix(word, 16).unwrap().to_be_bytes().into(),
    };
    text.split_whitespace().flat_map(word).collect()
}

/// Opens a stream on which the peer, the RNIC, both or neither request markers.
fn open_marker_stream(peer_requests: bool, rnic_requests: bool) -> Stream {
    let (fixture, params) = (
        Fixture::new(),
        Params {
            markers: Some(rnic_requests),
            ..Params::default()
        },
    );
    let flags = if peer_requests { CRC | MARKERS } else { CRC };
    let (mut stream, reply) = fixture.accept_from_peer(
        &encode_mpa_request(flags, 1, &[]),
        fixture.app.create_qp(),
        &params,
    );
    assert_eq!(reply[16] & MARKERS != 0, rnic_requests);
    stream.send(&[encode_write(Remote::default(), &[])]);
    stream
}

#[test] // MPA-1, MPA-2, MPA-3, MPA-8, MPA-9, MPA-10, MPA-11
fn transmitted_fpdus_match_test_vectors() {
    // The first two are figures 5 and 6 of RFC 5044. A preceding Send of `first` bytes advances the
    // stream to the vector's offset.
    for (markers, first, len, vector) in [
        (
            true,
            None,
            24,
            "00000000 002a4143 00000000 00000000 00000001 00000000 Z24 52239983",
        ),
        (
            true,
            Some(464),
            24,
            "002a4143 00000000 00000000 00000002 00000000 00000014 Z24 84925898",
        ),
        (
            true,
            Some(440),
            24,
            "002a4143 00000000 00000000 00000002 00000000 Z24 0000002c cca9e1a5",
        ),
        (
            true,
            None,
            600,
            "00000000 026a4143 00000000 00000000 00000001 00000000 Z488 000001fc Z112 3961c962",
        ),
        (
            false,
            None,
            1,
            "00134143 00000000 00000000 00000001 00000000 41000000 f1967199",
        ),
    ] {
        let mut stream = open_marker_stream(markers, false);
        let memory = stream.fixture.memory.clone();
        memory.memory.write(0, if len == 1 { b"A" } else { b"" });
        first.inspect(|&len| stream.qp.post(0, SendOp::Send, &[memory.make_sge(0, len)]));
        stream.qp.post(1, SendOp::Send, &[memory.make_sge(0, len)]);
        stream.fixture.run_until_idle();
        assert_eq!(
            stream.socket.read()[first.map_or(0, |len| len + 28)..],
            parse_hex(vector)
        );
    }
}

#[test] // MPA-7, MPA-11, CM-4
fn markers_work_at_every_offset_and_pad_length_in_both_directions() {
    for (peer_requests, rnic_requests) in
        [(false, false), (true, false), (false, true), (true, true)]
    {
        let mut stream = open_marker_stream(peer_requests, rnic_requests);
        let memory = stream.fixture.memory.clone();
        // These FPDUs have 36 bytes, which is 9 words, so 128 of them start at every word of 512 bytes.
        for (msn, len) in (1..).zip([9, 10, 11, 12].into_iter().flat_map(|len| [len; 256])) {
            let payload = &make_pattern(300)[msn as usize % 251..][..len];
            stream.post_receives(1);
            stream.send(&[encode_send(msn, payload)]);
            assert_eq!(stream.poll_results(), [(0, Status::Success, len as u32)]);
            stream.qp.post_with_flags(
                0,
                SendOp::Send,
                SendFlags::empty(),
                &[memory.make_sge(0, len)],
            );
            assert_eq!(stream.collect_segments(), [encode_send(msn, payload)]);
        }
    }
}

#[test] // MPA-2, MPA-9
fn pad_and_reserved_marker_bits_are_ignored() {
    let mut stream = open_marker_stream(false, true);
    let mut fpdu = stream.outbound.frame(&encode_write(
        stream.fixture.memory.make_remote(0),
        &make_pattern(601),
    ));
    let (marker, pad) = (512 - 24, fpdu.len() - 7);
    fpdu[marker..marker + 2].fill(0xFF);
    fpdu[marker + 3] |= 3;
    fpdu[pad..pad + 3].fill(0xEE);
    update_crc(&mut fpdu);
    stream.send_raw(&fpdu);
    assert_eq!(
        stream.fixture.memory.read_bytes(0, 602),
        [make_pattern(601), vec![0]].concat()
    );
}

#[test] // MPA-6, MPA-15
fn crc_error_stops_placement_and_terminates() {
    let mut stream = Fixture::new().open_stream();
    let memory = stream.fixture.memory.clone();
    let mut both = stream
        .outbound
        .frame(&encode_write(memory.make_remote(0), &[1; 100]));
    both[50] ^= 1;
    both.extend(
        stream
            .outbound
            .frame(&encode_write(memory.make_remote(200), &[1; 100])),
    );
    stream.send_raw(&both);
    assert_eq!(
        stream.socket.read(),
        parse_hex("00164147 00000000 00000002 00000001 00000000 20020000 7fe42585")
    );
    assert_eq!(memory.read_bytes(0, 300), [0; 300]);
}

#[test] // MPA-12
fn inconsistent_marker_terminates() {
    let mut stream = open_marker_stream(false, true);
    let mut fpdu = stream.outbound.frame(&encode_write(
        stream.fixture.memory.make_remote(0),
        &[1; 600],
    ));
    fpdu[512 - 24 + 3] ^= 8;
    update_crc(&mut fpdu);
    stream.send_raw(&fpdu);
    assert_eq!(stream.expect_terminate_code(), [0x20, 0x03]);
    assert_eq!(stream.fixture.memory.read_bytes(0, 600), [0; 600]);
}

#[test] // MPA-4, MPA-5, CM-5
fn crc_is_checked_unless_both_sides_disable_it() {
    for (rnic_requests, peer_requests) in [(true, 0), (false, CRC), (false, 0)] {
        let fixture = Fixture::with_config(|config| config.mpa.crc &= rnic_requests);
        let (mut stream, reply) = fixture.accept_from_peer(
            &encode_mpa_request(peer_requests, 1, &[]),
            fixture.app.create_qp(),
            &Params::default(),
        );
        let mut fpdu = stream
            .outbound
            .frame(&encode_write(fixture.memory.make_remote(0), b"data"));
        fpdu[20..].copy_from_slice(b"junk");
        stream.send_raw(&fpdu);
        let is_checked = rnic_requests || peer_requests == CRC;
        assert_eq!(
            (reply[16] & CRC != 0, stream.is_alive()),
            (is_checked, !is_checked)
        );
        assert_eq!(fixture.memory.read_bytes(0, 4) == b"data", !is_checked);
    }
}

#[test] // MPA-13, DDP-2, DDP-3, DDP-4, DDP-5, DDP-8
fn long_messages_are_segmented_at_mulpdu_with_increasing_offsets() {
    for (markers, mulpdu) in [(false, 1454), (true, 1442)] {
        let mut stream = open_marker_stream(markers, false);
        let (memory, data) = (stream.fixture.memory.clone(), make_pattern(4000));
        memory.memory.write(0, &data);
        stream.qp.post(0, SendOp::Send, &[memory.make_sge(0, 4000)]);
        let make_segment = |(index, payload): (usize, _)| {
            encode_send_segment(1, (index * (mulpdu - 18)) as u32, index == 2, payload)
        };
        assert_eq!(
            stream.collect_segments(),
            data.chunks(mulpdu - 18)
                .enumerate()
                .map(make_segment)
                .collect::<Vec<_>>()
        );

        let make_remote = |offset: usize| Remote {
            stag: Stag(9),
            offset: (1 << 63) + offset as u64,
        };
        stream.qp.post(
            1,
            SendOp::Write(make_remote(0)),
            &[memory.make_sge(0, 4000)],
        );
        let make_segment = |(index, payload): (usize, _)| {
            encode_tagged(
                WRITE,
                index == 2,
                make_remote(index * (mulpdu - 14)),
                payload,
            )
        };
        assert_eq!(
            stream.collect_segments(),
            data.chunks(mulpdu - 14)
                .enumerate()
                .map(make_segment)
                .collect::<Vec<_>>()
        );
    }
}

#[test] // MPA-14
fn result_is_independent_of_tcp_segmentation() {
    for seed in 0..40 {
        let (mut random, mut stream) = (
            StdRng::seed_from_u64(seed),
            open_marker_stream(false, seed % 2 == 0),
        );
        let (memory, data) = (stream.fixture.memory.clone(), make_pattern(3000));
        stream.post_receives(2);
        let segments = [
            encode_write(memory.make_remote(5000), &data),
            encode_send(1, &data[..701]),
            encode_read_request(1, memory.make_remote(5001), 99),
            encode_send(2, &[]),
        ];
        let wire: Vec<_> = segments
            .iter()
            .flat_map(|it| stream.outbound.frame(it))
            .collect();
        let mut rest = &wire[..];
        while !rest.is_empty() {
            let max_len = [1, 7, 100, 1460][seed as usize / 2 % 4];
            stream.send_raw(
                rest.split_off(..random.random_range(1..=max_len).min(rest.len()))
                    .unwrap(),
            );
        }
        assert_eq!(
            stream.poll_results(),
            [(0, Status::Success, 701), (1, Status::Success, 0)]
        );
        assert_eq!(
            (memory.read_bytes(0, 701), memory.read_bytes(5000, 3000)),
            (make_pattern(701), data.clone())
        );
        assert_eq!(
            stream.collect_segments(),
            [encode_read_response(&data[1..100])]
        );
    }
}

#[test] // MPA-15, DDP-15
fn fin_inside_fpdu_rst_and_timeout_are_errors() {
    for (case, expected) in [(0, "unfinished"), (1, "reset"), (2, "stopped answering")] {
        let mut stream = Fixture::new().open_stream();
        stream.post_receives(1);
        stream.send_raw(&[0, 100, 0x41]);
        match case {
            0 => stream.socket.tcp().close(),
            1 => stream.socket.tcp().abort(),
            _ => stream.fixture.network.borrow_mut().set_filter(|_, _| false),
        }
        stream.fixture.run_for(120 * SECOND);
        assert_eq!(stream.poll_results(), [(0, Status::Flushed, 0)]);
        let error = stream.qp.take_disconnected_event().flatten().unwrap();
        assert!(error.contains(expected), "{error}");
    }
}
