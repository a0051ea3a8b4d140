//! Multicast addressing, and membership reports.

use smoltcp::wire::{Icmpv6Message, Icmpv6Packet, Ipv4Packet, Ipv6Packet};

use crate::host::*;

fn capture_report(group: &str) -> Vec<u8> {
    let mut host = Host::new(&create_params(1));
    host.links[0].tx().send_membership_report(parse_ip(group));
    host.links[0].tx().flush();
    let [frame] = host.take_sent_frames().try_into().unwrap();
    frame
}

#[test] // RFC 2236 §2, RFC 1112 §6.4
fn igmp_report_is_sent_to_the_group_with_router_alert() {
    let frame = capture_report("233.252.0.1");
    assert_eq!(frame[..6], [0x01, 0x00, 0x5e, 0x7c, 0, 1]);
    let ip = Ipv4Packet::new_checked(&frame[14..]).unwrap();
    assert!(ip.verify_checksum());
    assert_eq!((ip.hop_limit(), u8::from(ip.next_header())), (1, 2));
    assert_eq!(frame[26..38], [192, 0, 2, 1, 233, 252, 0, 1, 0x94, 4, 0, 0]);
    assert_eq!(ip.payload(), [0x16, 0, 0, 2, 233, 252, 0, 1]);
}

#[test] // RFC 2710 §3, RFC 2464 §7
fn mld_report_is_sent_to_the_group_with_router_alert() {
    let frame = capture_report("ff0e::db8:0:1");
    assert_eq!(frame[..6], [0x33, 0x33, 0, 0, 0, 1]);
    let ip = Ipv6Packet::new_checked(&frame[14..]).unwrap();
    let (options, message) = ip.payload().split_at(8);
    assert_eq!(
        (ip.hop_limit(), &options[..6]),
        (1, &[58, 0, 5, 2, 0, 0][..])
    );
    let report = Icmpv6Packet::new_unchecked(message);
    assert!(report.verify_checksum(&ip.src_addr(), &ip.dst_addr()));
    assert_eq!(report.msg_type(), Icmpv6Message::from(131));
    assert_eq!(message[8..], ip.dst_addr().octets());
}
