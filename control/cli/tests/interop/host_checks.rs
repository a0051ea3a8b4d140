//! `rnic check` and `rnic run` agree on the capabilities and addresses that a port can start with.

use crate::support::create_topology_or_skip;
use crate::support::peer::Peer;
use crate::support::process::Process;
use crate::support::topology::{Host, NamespaceTopology};

const ADDRESSES: &str = "address = ['192.0.2.1/24', '2001:db8::1/64']";

/// Returns the RNIC's host and a peer host. The veth interface on the former is named `linux`.
fn create_hosts(topology: &NamespaceTopology) -> (Host<'_>, Host<'_>) {
    let (host, peer) = (topology.add_host("ours"), topology.add_host("linux"));
    host.connect_veth(&peer, 1500);
    // An unprivileged user may have no access to the build directory or the test's directory.
    host.run("install -D $RNIC /run/user/rnic; chown 4242 /run/user");
    (host, peer)
}

/// A command prefix that runs a program as an unprivileged user with only `capabilities`.
fn with_capabilities(capabilities: &str) -> String {
    format!(
        "prlimit --memlock=65536 setpriv --reuid 4242 --regid 4242 --clear-groups \
         --inh-caps {capabilities} --ambient-caps {capabilities}"
    )
}

fn spawn_rnic(host: Host, prefix: &str, subcommand: &str) -> Process {
    host.spawn(&format!(
        "install -m 644 rnic.toml /run/user; cd /run/user
         RNIC_RUNTIME_DIR=$(mktemp -u /run/user/XXXXXX) exec {prefix} ./rnic {subcommand} rnic.toml"
    ))
}

#[track_caller]
fn assert_starts(host: Host, prefix: &str) -> Process {
    assert!(
        spawn_rnic(host, prefix, "check")
            .expect_success()
            .contains(": ok")
    );
    spawn_rnic(host, prefix, "run").wait_for_output("ready")
}

#[track_caller]
fn assert_rejected(host: Host, prefix: &str, expected: &str) {
    for subcommand in ["check", "run"] {
        spawn_rnic(host, prefix, subcommand).expect_failure(expected);
    }
}

fn get_promiscuity(host: Host) -> u64 {
    let links = host.run("ip -details -json link show dev linux");
    let links: serde_json::Value = serde_json::from_str(&links).unwrap();
    links[0]["promiscuity"].as_u64().unwrap()
}

#[test]
fn af_packet_transfers_data_with_only_cap_net_raw() {
    let topology = create_topology_or_skip!();
    let (host, peer) = create_hosts(&topology);
    peer.run("ip address add 192.0.2.2/24 dev ours; ip address add 2001:db8::2/64 dev ours nodad");
    let settings = format!("{ADDRESSES}\nmac = '02:00:00:00:00:77'\n[target]");
    host.write_config("af_packet", "linux", &settings);
    let server = assert_starts(host, &with_capabilities("+net_raw"));
    for target in ["192.0.2.1:7471", "[2001:db8::1]:7471"] {
        Peer::connect(peer, target).verify_transfers();
    }
    // A veth does not filter by MAC address, but a NIC would drop these frames otherwise.
    assert_eq!(get_promiscuity(host), 1);
    // SIGKILL.
    drop(server);
    crate::support::process::wait_until("promiscuous mode to end", || {
        (get_promiscuity(host) == 0).then_some(())
    });
}

#[test]
fn af_packet_preserves_promiscuous_mode_set_by_administrator() {
    let topology = create_topology_or_skip!();
    let (host, _) = create_hosts(&topology);
    host.run("ip link set dev linux promisc on");
    host.write_config("af_packet", "linux", "address = '192.0.2.1/24'");
    let _server = host.start_rnic();
    assert_eq!(get_promiscuity(host), 1);
}

#[test]
fn each_port_kind_needs_exactly_its_documented_capabilities() {
    let topology = create_topology_or_skip!();
    let (host, _) = create_hosts(&topology);
    for (kind, device, settings, required) in [
        ("af_packet", "linux", "", "+net_raw"),
        ("tap", "tap0", "", "+net_admin"),
        (
            "af_packet",
            "linux",
            "kernel_tap = 'tap1'",
            "+net_raw,+net_admin",
        ),
        (
            "af_xdp",
            "linux",
            "",
            "+net_raw,+net_admin,+sys_admin,+ipc_lock",
        ),
    ] {
        host.write_config(kind, device, &format!("{ADDRESSES}\n{settings}"));
        for missing in required.split(',').map(|flag| &flag[1..]) {
            let prefix = with_capabilities(&format!("{required},-{missing}"));
            assert_rejected(host, &prefix, &format!("CAP_{}", missing.to_uppercase()));
        }
        assert_starts(host, &with_capabilities(required));
    }
}

#[test]
fn capabilities_in_a_user_namespace_apply_only_to_its_network_namespace() {
    let topology = create_topology_or_skip!();
    let (host, _) = create_hosts(&topology);
    host.run("chown 0 /run/user");
    for (kind, device) in [("af_packet", "linux"), ("tap", "tap0"), ("af_xdp", "linux")] {
        host.write_config(kind, device, ADDRESSES);
        assert_rejected(host, "unshare --map-root-user", "user namespace that owns");
    }
    let own_network = r#"unshare --map-root-user --net --mount sh -ec 'mount -t sysfs sysfs /sys
        ip link add name linux up type veth peer name peer; exec "$@"' sh"#;
    assert_rejected(host, own_network, "cannot load its XDP program");
    host.write_config("af_packet", "linux", ADDRESSES);
    assert_starts(host, own_network);
}

#[test]
fn address_assigned_to_the_kernel_is_rejected() {
    let topology = create_topology_or_skip!();
    let (host, _) = create_hosts(&topology);
    for (address, interface) in [
        ("192.0.2.1", "linux"),
        ("192.0.2.1", "lo"),
        ("2001:db8::1", "linux"),
    ] {
        host.run(&format!("ip address add {address} dev {interface}"));
        for (kind, device, settings) in [
            ("af_packet", "linux", ""),
            ("af_packet", "linux", "kernel_tap = 'tap0'"),
            ("tap", "tap0", ""),
        ] {
            host.write_config(kind, device, &format!("{ADDRESSES}\n{settings}"));
            let expected = format!("port.address: the kernel has {address} on {interface}");
            assert_rejected(host, "", &expected);
        }
        host.run(&format!("ip address flush dev {interface} scope global"));
    }
}

#[test]
fn address_may_be_shared_where_the_kernel_does_not_receive_the_frames() {
    let topology = create_topology_or_skip!();
    let (host, _) = create_hosts(&topology);
    let settings = format!("{ADDRESSES}\nkernel_tap = 'tap0'");
    host.write_config("af_packet", "linux", &settings);
    let server = assert_starts(host, "");
    host.run("ip address add 192.0.2.1/24 dev tap0; $RNIC check rnic.toml");
    drop(server);

    host.run("ip address add 192.0.2.9/24 dev linux; ip address add fe80::9/64 dev lo");
    for (kind, settings) in [
        ("af_xdp", "address = '192.0.2.9/24'"),
        ("af_packet", "address = '192.0.2.9/24'\nvlan = 5"),
        ("af_packet", "address = 'fe80::9/64'"),
    ] {
        host.write_config(kind, "linux", settings);
        host.run("$RNIC check rnic.toml");
    }
}

#[test]
fn port_errors_name_the_configuration_key() {
    let topology = create_topology_or_skip!();
    let (host, _) = create_hosts(&topology);
    host.write_config("af_packet", "missing0", ADDRESSES);
    assert_rejected(host, "", "port.device: there is no interface missing0");
    host.write_config("af_xdp", "linux", &format!("{ADDRESSES}\nbuffers = 64"));
    spawn_rnic(host, "", "run").expect_failure("port.buffers: expected at least");
}
