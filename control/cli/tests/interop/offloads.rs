//! TSO and LRO on ports that negotiate them, as the other end sees them.

use crate::support::create_topology_or_skip;

#[test]
fn offloads_let_packets_exceed_the_mtu() {
    let topology = create_topology_or_skip!();
    let (server, client) = (topology.add_host("server"), topology.add_host("client"));
    server.connect_veth(&client, 1500);
    server.write_config("af_packet", "client", "address = '192.0.2.1/24'\n[target]");
    let _server = server.start_rnic();
    for offloads in [false, true] {
        let settings = format!("address = '192.0.2.2/24'\noffloads = {offloads}");
        client.write_config("af_packet", "server", &settings);
        let read_counters = || server.read_interface_counters("client", "rx");
        let [bytes_before, packets_before] = read_counters();
        client.run_verified_load("--to 192.0.2.1:7471 --op write --size 1MiB --count 2");
        let [bytes, packets] = read_counters();
        let mean_len = (bytes - bytes_before) / (packets - packets_before);
        assert_eq!(mean_len > 1514, offloads, "{mean_len} bytes in a packet");
    }
}

#[test]
fn virtio_user_and_vhost_exchange_large_packets_if_negotiated() {
    let topology = create_topology_or_skip!();
    let (server, client) = (topology.add_host("server"), topology.add_host("client"));
    let addresses = |host: u8| format!("address = ['192.0.2.{host}/24', '2001:db8::{host}/64']");
    let vhost = "net_vhost0,iface=../vhost.sock,tso=1";
    server.write_config("vdev", vhost, &(addresses(1) + "\n[target]"));
    let _server = server.start_rnic();
    // Each client negotiates anew, so the server must follow its peer.
    for (offloads, target) in [
        (true, "192.0.2.1"),
        (false, "192.0.2.1"),
        (true, "[2001:db8::1]"),
    ] {
        let settings = format!("{}\noffloads = {offloads}", addresses(2));
        client.write_config("vdev", "net_virtio_user0,path=../vhost.sock", &settings);
        for (op, direction) in [("write", "received"), ("read", "sent")] {
            let read_counters = || {
                ["_bytes", ""].map(|unit| server.read_counter(&format!("/link/{direction}{unit}")))
            };
            let [bytes_before, packets_before] = read_counters();
            client.run_verified_load(&format!(
                "--to {target}:7471 --op {op} --size 1000003 --count 4"
            ));
            let [bytes, packets] = read_counters();
            let mean_len = (bytes - bytes_before) / (packets - packets_before);
            assert_eq!(
                mean_len > 1514,
                offloads,
                "{op} to {target}: {mean_len} bytes in a packet"
            );
        }
    }
}
