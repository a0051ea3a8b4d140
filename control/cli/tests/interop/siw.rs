//! Linux's siw, unmodified, with rnic as client and as server. It runs in a guest; see `ci/siw-guest`.
//!
//! A boot takes longer than most scenarios, so each test runs several on one guest.

use crate::support::capture::Capture;
use crate::support::create_topology_or_skip;
use crate::support::guest::{self, Guest, wait_for_listener};
use crate::support::process::Process;
use crate::support::topology::{Host, NamespaceTopology};

#[derive(Clone, Copy)]
enum Side {
    Rnic,
    Siw,
}

/// siw never accepts a connection that arrives while it starts to listen, as perftest's second can.
/// Each later connection makes it accept the oldest pending one, so this script opens another.
const WAKE_STALLED_LISTENERS: &str = r#"list_stalled_ports() { ss -Hltn | awk '$2 == 1 { sub(/.*:/, "", $4); print $4 }'; }
    while sleep 2; do
        for port in $(list_stalled_ports); do
            sleep 1; if list_stalled_ports | grep -qx $port; then sleep 5 </dev/tcp/192.0.2.2/$port; fi
        done
    done"#;

/// Delays each FIN and RST from our address inside the guest. If one arrives before siw's call to
/// `sendmsg` has returned, `siw_qp_sq_proc_tx` finds `tx_suspend` set and fails a Send that the peer
/// has received. An emulated CPU is slow enough for that, and the server then exits with an error.
const DELAY_CLOSE: &str = "set -e; modprobe ifb numifbs=1; ip link set ifb0 up
    tc qdisc add dev ifb0 root netem delay 250ms
    tc qdisc add dev eth0 ingress
    for flag in 1 4; do
        tc filter add dev eth0 ingress protocol ip u32 match ip src 192.0.2.1 \\
            match ip protocol 6 0xff match u8 $flag $flag at 33 action mirred egress redirect dev ifb0
    done";

/// Each pair is the server and the client.
const BOTH_DIRECTIONS: [(Side, Side); 2] = [(Side::Rnic, Side::Siw), (Side::Siw, Side::Rnic)];

impl Side {
    fn address(self) -> &'static str {
        match self {
            Self::Rnic => "192.0.2.1",
            Self::Siw => guest::ADDRESS,
        }
    }

    fn address_v6(self) -> &'static str {
        match self {
            Self::Rnic => "2001:db8::1",
            Self::Siw => "2001:db8::2",
        }
    }
}

/// The rnic host and the guest, connected by a bridge.
struct Network<'a> {
    rnic_host: Host<'a>,
    switch: Host<'a>,
    guest: Guest<'a>,
    verbs_peer: String,
    mtu: usize,
}

fn format_port_settings(mtu: usize, settings: &str) -> String {
    format!("address = ['192.0.2.1/25', '2001:db8::1/64']\nmtu = {mtu}\n{settings}")
}

impl<'a> Network<'a> {
    fn new(topology: &'a NamespaceTopology, mtu: usize, settings: &str) -> Self {
        let verbs_peer = topology.compile("gcc", "verbs-peer", &["-lrdmacm", "-libverbs"]);
        let (rnic_host, switch) = (topology.add_host("ours"), topology.add_host("switch"));
        rnic_host.connect_to_guest_switch(&switch, mtu, &format_port_settings(mtu, settings));
        let guest = Guest::boot(switch, &format!("--mtu {mtu}"));
        guest.run("ip address add 2001:db8::2/64 dev eth0 nodad");
        Self {
            rnic_host,
            switch,
            guest,
            verbs_peer,
            mtu,
        }
    }

    /// Replaces the `settings` of [`Self::new`].
    fn set_settings(&self, settings: &str) {
        let settings = format_port_settings(self.mtu, settings);
        (self.rnic_host).write_config("af_packet", "switch", &settings);
    }

    fn spawn(&self, side: Side, program: &str) -> Process {
        match side {
            Side::Rnic => {
                // Both ends of perftest must report the same transport.
                let flag = if program.starts_with("ib_") {
                    "--iwarp"
                } else {
                    ""
                };
                (self.rnic_host).spawn(&format!(
                    "$RNIC exec {flag} --config rnic.toml -- {program}"
                ))
            }
            Side::Siw => self.guest.spawn(program),
        }
    }

    /// Runs each role of `verbs-peer` with `connections` connections, in both directions.
    #[track_caller]
    fn run_peer_both_ways(
        &self,
        address: fn(Side) -> &'static str,
        roles: &[&str],
        connections: usize,
    ) {
        let (program, total) = (&self.verbs_peer, roles.len() * connections);
        for (server, client) in BOTH_DIRECTIONS {
            let address = address(server);
            let server = self.spawn(server, &format!("{program} serve {address} {total}"));
            let server = server.wait_for_output("listening");
            for role in roles {
                let command = format!("{program} {role} {address} {connections}");
                self.spawn(client, &command).expect_success();
            }
            server.expect_success();
        }
    }

    /// Runs a Debian program's server and client both ways, with `$A` as the server's address.
    #[track_caller]
    fn run_program_both_ways(&self, port: u16, commands: [&str; 2], expected: &str) {
        for (server, client) in BOTH_DIRECTIONS {
            let [serve, connect] = commands.map(|line| line.replace("$A", server.address()));
            let server_process = self.spawn(server, &serve);
            match server {
                Side::Rnic => wait_for_listener(self.switch, server.address(), port),
                // siw can lose its listener to a connection that closes before it is accepted.
                Side::Siw => drop(self.guest.run(&format!(
                    "until rdma resource show cm_id | grep -q 'LISTEN.*:{port}'; do sleep 0.1; done"
                ))),
            }
            let output = self.spawn(client, &connect).expect_success();
            assert!(output.contains(expected), "`{connect}` printed: {output}");
            server_process.expect_success();
        }
    }
}

/// Verified Sends, Writes and Reads over IPv4 and IPv6. Every MPA Reply must have the CRC flag `crc`.
fn verify_transfers(network: &Network, settings: &str, crc: &str) {
    network.set_settings(settings);
    let capture = Capture::start(network.switch, "tap");
    network.run_peer_both_ways(Side::address, &["transfer"], 1);
    network.run_peer_both_ways(Side::address_v6, &["transfer"], 1);

    let capture_file = capture.stop();
    let flags = capture_file.extract_fields("iwarp_mpa.rep", &["iwarp_mpa.crc_flag"]);
    assert_eq!(flags, [crc; 4]);
    let from_rnic = "ip.src == 192.0.2.1 || ipv6.src == 2001:db8::1";
    let large = format!("({from_rnic}) && frame.len > {}", network.mtu - 100);
    assert!(
        !capture_file
            .extract_fields(&large, &["frame.number"])
            .is_empty()
    );
}

fn verify_transfers_on_a_vlan(network: &Network) {
    network.set_settings("vlan = 5");
    network.guest.run(
        "echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad &&
         modprobe 8021q && ip link add link eth0 name tagged up type vlan id 5 &&
         ip address delete 2001:db8::2/64 dev eth0 &&
         ip address add 2001:db8::2/64 dev tagged nodad &&
         rdma link add siw1 type siw netdev tagged",
    );
    network.run_peer_both_ways(Side::address_v6, &["transfer"], 1);
}

fn verify_reject_and_terminate(network: &Network) {
    network.run_peer_both_ways(Side::address, &["rejected", "overrun", "transfer"], 1);
    let log = network.guest.run("dmesg");
    assert!(
        log.contains("got TERMINATE. layer 1, type 1, code 1"),
        "{log}"
    );
}

fn verify_bulk_transfer_with_1_percent_loss(network: &Network) {
    for (port, field) in [("ours", "saddr"), ("tap", "daddr")] {
        network.switch.run(&format!(
            "nft 'table netdev {port} {{ chain loss {{
                 type filter hook ingress device {port} priority 0
                 ip {field} 192.0.2.1 numgen inc mod 100 == 20 counter drop; }}; }}'"
        ));
    }
    network.run_peer_both_ways(Side::address, &["bulk"], 1);
    let rules = network.switch.run("nft list ruleset");
    assert!(
        !rules.contains("packets 0 "),
        "no frame was dropped: {rules}"
    );
}

fn verify_built_in_target(network: &Network) {
    network.set_settings("[target]");
    let _server = network.rnic_host.start_rnic();
    for role in ["transfer", "overrun", "bulk"] {
        let program = &network.verbs_peer;
        network.guest.run(&format!("{program} {role} 192.0.2.1"));
    }
}

#[test]
fn transfers_errors_churn_and_loss() {
    let topology = create_topology_or_skip!();
    let network = Network::new(&topology, 1500, "");
    verify_transfers(&network, "[mpa]\ncrc = false", "0");
    verify_built_in_target(&network);
    verify_transfers(&network, "", "1");
    // The built-in target has sent a Terminate already.
    network.guest.run("dmesg --clear");
    verify_reject_and_terminate(&network);
    network.run_peer_both_ways(Side::address, &["churn"], 200);
    verify_bulk_transfer_with_1_percent_loss(&network);
}

/// The switch's own kernel is the peer, with `--network host`.
fn verify_transfers_on_the_host_network(network: &Network) {
    let (switch, program) = (network.switch, &network.verbs_peer);
    let spawn = |side, arguments: String| match side {
        Side::Rnic => switch.spawn(&format!("$RNIC exec --network host {program} {arguments}")),
        Side::Siw => network.guest.spawn(&format!("{program} {arguments}")),
    };
    for ((server, client), address) in BOTH_DIRECTIONS
        .into_iter()
        .zip(["192.0.2.3", guest::ADDRESS])
    {
        let server = spawn(server, format!("serve {address} 1")).wait_for_output("listening");
        spawn(client, format!("transfer {address}")).expect_success();
        server.expect_success();
    }
}

#[test]
fn transfers_in_jumbo_frames_and_on_a_vlan() {
    let topology = create_topology_or_skip!();
    let network = Network::new(&topology, 9000, "");
    verify_transfers(&network, "", "1");
    verify_transfers_on_the_host_network(&network);
    verify_transfers_on_a_vlan(&network);
}

#[test]
fn rping_ucmatose_and_perftest() {
    let topology = create_topology_or_skip!();
    // ucmatose's server sends first, and siw sends no RTR message.
    let network = Network::new(&topology, 1500, "[mpa]\nspeak_first = true");
    network.guest.run(DELAY_CLOSE);
    let rping = ["rping -s -a $A -C 10 -V", "rping -c -a $A -C 10 -V -v"];
    network.run_program_both_ways(7174, rping, "rdma-ping-9:");
    let ucmatose = ["ucmatose -b $A", "ucmatose -s $A"];
    network.run_program_both_ways(7471, ucmatose, "return status 0");
    let _listener_waker = network.guest.spawn(WAKE_STALLED_LISTENERS);
    let tests = [
        "send_lat",
        "write_lat",
        "read_lat",
        "send_bw",
        "write_bw",
        "read_bw",
    ];
    for (port, test) in (18515..).zip(tests) {
        let server = format!("ib_{test} -R -F -n 20 -p {port}");
        network.run_program_both_ways(port, [&server, &format!("{server} $A")], "#iterations");
    }
}
