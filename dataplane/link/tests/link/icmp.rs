//! ICMP echo and Packet Too Big.

use crate::host::*;

#[test]
fn echo_request_gets_reply() {
    let mut host = Host::new(&create_params(1));
    for ((local, remote), (request, reply)) in get_flows().into_iter().zip([(8, 0), (128, 129)]) {
        let message = |kind| [&[kind, 0, 0, 0, 1, 2, 3, 4][..], &[0x55; 57]].concat();
        host.receive_frame(&build_peer_frame(&build_icmp(
            remote.ip(),
            local.ip(),
            &message(request),
        )));
        let sent = host.take_sent_frames();
        let expected = build_icmp(local.ip(), remote.ip(), &message(reply));
        assert_eq!(sent.len(), 1);
        assert_eq!(sent[0][..6], PEER_MAC);
        // Compare from the IP addresses on, because the hop limit differs.
        let from = if local.is_ipv4() { 12 } else { 8 };
        assert_eq!(sent[0][14 + from..], expected[from..]);
    }
}

#[test] // RFC 1191 §4, RFC 4443 §3.2
fn packet_too_big_reaches_owner_shard_with_clamped_mtu() {
    let mut host = Host::new(&create_params(4));
    for ((local, mut remote), (kind, min_mtu)) in
        get_flows().into_iter().zip([([3, 4], 576), ([2, 0], 1280)])
    {
        for (port, reported_mtu, expected_mtu) in
            (1..20).flat_map(|port| [(port, 1400, 1400), (port, 9, min_mtu)])
        {
            remote.set_port(port);
            let original = build_tcp(local, remote, b"");
            let message = [
                &kind[..],
                &[0, 0],
                &u32::to_be_bytes(reported_mtu),
                &original[..original.len() - 12],
            ]
            .concat();
            host.wires[0].inject(&build_peer_frame(&build_icmp(
                remote.ip(),
                local.ip(),
                &message,
            )));
            let owner = host.links[0].get_owner_shard(local, remote).into();
            assert_eq!(
                host.poll(),
                [(
                    owner,
                    Delivered::TooBig(local, remote, -2000_i32 as u32, expected_mtu)
                )]
            );
        }
    }
}
