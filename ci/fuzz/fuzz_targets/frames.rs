//! Ethernet, ARP, IP, ICMP and TCP: mutates the frames of a live connection and injects them.

#![no_main]

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use rnic_queues::{Access, SendOp};
use rnic_sim::Network;

/// Recomputes the IP and transport checksums of a mutated frame, so that it passes those checks.
fn update_checksums(frame: &mut [u8]) {
    let compute_checksum = |bytes: &[u8], initial_sum: usize| {
        let words = bytes
            .chunks(2)
            .map(|it| usize::from(it[0]) << 8 | usize::from(*it.get(1).unwrap_or(&0)));
        (!(((words.sum::<usize>() + initial_sum).max(1) - 1) % 0xFFFF + 1) as u16).to_be_bytes()
    };
    let (payload, protocol, addresses) = match frame[12] {
        0x08 if frame[13] == 0 && frame.len() >= 54 => (34, frame[23], 26..34),
        0x86 if frame.len() >= 74 => (54, frame[20], 22..54),
        _ => return,
    };
    if payload == 34 {
        frame[24..26].fill(0);
        let field = compute_checksum(&frame[14..34], 0);
        frame[24..26].copy_from_slice(&field);
    }
    let offset = payload + if protocol == 6 { 16 } else { 2 };
    frame[offset..offset + 2].fill(0);
    let field = match protocol {
        1 => compute_checksum(&frame[payload..], 0),
        _ => compute_checksum(
            &[&frame[addresses], &frame[payload..]].concat(),
            usize::from(protocol) + frame.len() - payload,
        ),
    };
    frame[offset..offset + 2].copy_from_slice(&field);
}

/// The frame's index counted from the newest, the `(offset, XOR mask)` pairs to apply to it, and
/// the square root of the delay before injection in microseconds.
type Mutation = (u8, Vec<(u8, u8)>, u8);

libfuzzer_sys::fuzz_target!(|input: (bool, Vec<Mutation>)| {
    let (mut network, captured) = (Network::new(0), Rc::new(RefCell::new(Vec::new())));
    let apps = [1, 2].map(|host| network.add_host(rnic_sim::create_config(host, 1), 1));
    let recorder = captured.clone();
    network.set_filter(move |destination, frame| {
        recorder.borrow_mut().push((destination, frame.to_vec()));
        true
    });
    apps[1].listen(7471);
    let destination: SocketAddr = if input.0 {
        "192.0.2.2:7471"
    } else {
        "[2001:db8::2]:7471"
    }
    .parse()
    .unwrap();
    let [mut active, mut passive] = apps.each_ref().map(|app| app.create_qp());
    network
        .connect(&active, &mut passive, destination, &Default::default())
        .unwrap();
    let [source, target] = apps
        .each_ref()
        .map(|app| app.create_mr(20_000, Access::LOCAL_WRITE | Access::REMOTE));
    (0..8).for_each(|id| {
        active.post(
            id,
            SendOp::Write(target.make_remote(0)),
            &[source.make_sge(0, 20_000)],
        )
    });
    for (frame_index, flips, delay) in input.1.into_iter().take(32) {
        network.run_for(Duration::from_micros(u64::from(delay).pow(2)));
        let (destination, mut frame) = {
            let captured = captured.borrow();
            captured[captured.len() - 1 - usize::from(frame_index) % captured.len()].clone()
        };
        flips.into_iter().for_each(|(offset, bits)| {
            frame
                .get_mut(usize::from(offset))
                .into_iter()
                .for_each(|byte| *byte ^= bits)
        });
        update_checksums(&mut frame);
        network.inject(destination, frame);
    }
    network.run_for(Duration::from_millis(1));
    // The source MR is all zeros, so a nonzero byte was placed despite a wrong CRC.
    assert!(target.memory.to_vec().iter().all(|&byte| byte == 0));
});
