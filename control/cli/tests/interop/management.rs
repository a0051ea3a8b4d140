//! Management datagrams, with tshark and with Linux's own MAD layer on rxe. The same guest runs
//! the UD programs, because a boot is slow.

use serde_json::Value;

use crate::rocev2;
use crate::support::capture::Capture;
use crate::support::create_topology_or_skip;
use crate::support::guest::Guest;
use crate::support::process::wait_until;

#[test] // MAD-10
fn dual_sided_rmpp_and_ud_with_rxe_are_decoded_by_tshark() {
    let topology = create_topology_or_skip!();
    let program = topology.compile("gcc", "mad-peer", &["-libumad"]);
    let (rnic_host, switch) = (topology.add_host("ours"), topology.add_host("switch"));
    let settings = "address = ['192.0.2.1/25', '2001:db8::1/64']\n[target]\n[management]\nallow = '2001:db8::2/128'";
    rnic_host.connect_to_guest_switch(&switch, 1500, settings);
    let _server = rnic_host.start_rnic();
    let _idle = rnic_host
        .spawn("exec $RNIC load --to 127.0.0.1:7471 --idle-connections 49 --rate 1 --duration 10m");
    let parse_ids = |text: &str, path| {
        let value: Value = serde_json::from_str(text.trim()).unwrap();
        value
            .pointer(path)
            .unwrap()
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["conn"].to_string())
            .collect::<Vec<_>>()
    };
    let connection_ids = wait_until("the connections", || {
        Some(parse_ids(
            &rnic_host.run("$RNIC stat --json"),
            "/connections",
        ))
        .filter(|it| it.len() == 100)
    });

    let guest = Guest::boot(switch, "--rxe");
    guest.run("ip address add 2001:db8::2/64 dev eth0 nodad");
    let capture = Capture::start(switch, "tap");
    let output = guest.run(&format!(
        "{program} 2001:db8::1 '[{}]'",
        connection_ids[..90].join(",")
    ));
    assert_eq!(parse_ids(&output, ""), connection_ids[..90]);
    rocev2::exchange_with_rxe(rnic_host, switch, &guest);

    let capture_file = capture.stop();
    rocev2::exchange_with_rxe_on_the_host_network(switch, &guest);
    rocev2::check_packets(&capture_file);
    let list_methods = |source| {
        capture_file.extract_fields(
            &format!("ipv6.src == {source} && infiniband.mad.mgmtclass == 0x3c"),
            &["infiniband.mad.method"],
        )
    };
    for (source, method, min_count) in [("2001:db8::2", "0x14", 4), ("2001:db8::1", "0x94", 60)] {
        assert!(
            list_methods(source)
                .iter()
                .filter(|it| *it == method)
                .count()
                > min_count,
            "{:?}",
            list_methods(source)
        );
    }
}
