//! The steps of docs/deploying.md: a PCI port in a guest, and a kernel that shares our address.

use crate::support::create_topology_or_skip;
use crate::support::guest::Guest;
use crate::support::peer::Peer;

#[test]
fn vfio_pci_port_transfers_verified_data() {
    let topology = create_topology_or_skip!();
    let (rnic_host, switch) = (topology.add_host("ours"), topology.add_host("switch"));
    rnic_host.connect_to_guest_switch(&switch, 1500, "address = '192.0.2.1/24'");
    switch.run(
        "for tap in e1000 virtio; do ip tuntap add $tap mode tap; ip link set dev $tap master lan up; done",
    );
    let nics = [
        ("e1000", "0000:00:10.0", "192.0.2.9"),
        ("virtio", "0000:00:11.0", "192.0.2.10"),
    ];
    for (name, device, address) in nics {
        let settings =
            format!("address = '{address}/24'\n[dataplane]\ncores = [0]\nidle = 'sleep'\n[target]");
        switch.write_config("pci", device, &settings);
        switch.run(&format!("mv rnic.toml {name}.toml"));
    }
    let guest = Guest::boot(switch, "--nic e1000 --virtio-nic virtio");
    let rnic = crate::support::RNIC;
    let check_output = guest.run(&format!("! {rnic} check e1000.toml"));
    assert!(check_output.contains("vfio-pci"), "{check_output}");

    guest.run("modprobe vfio-pci && echo 128 >/proc/sys/vm/nr_hugepages");
    for (name, device, address) in nics {
        guest.run(&format!(
            "echo vfio-pci >/sys/bus/pci/devices/{device}/driver_override &&
             echo {device} >/sys/bus/pci/drivers_probe"
        ));
        let server = guest
            .spawn(&format!(
                "{rnic} run {name}.toml & echo $! >/run/rnic.pid; wait $!"
            ))
            .wait_for_output("ready");
        for op in ["send", "write", "read"] {
            rnic_host.run_verified_load(&format!(
                "--to {address}:7471 --op {op} --size 100001 --count 10"
            ));
        }
        // The guest's packets exceed the MTU only with TSO, and those to it only with LRO.
        let mean_lens = ["rx", "tx"].map(|direction| {
            let [bytes, packets] = switch.read_interface_counters(name, direction);
            bytes / packets
        });
        let has_offloads = mean_lens.map(|len| len > 1514);
        assert_eq!(has_offloads, [name == "virtio"; 2], "{name}: {mean_lens:?}");
        guest.run("kill $(</run/rnic.pid)");
        server.expect_success();
    }
}

#[test]
fn kernel_tap_shares_port_and_address_with_kernel_tcp() {
    let topology = create_topology_or_skip!();
    let (rnic_host, linux) = (topology.add_host("ours"), topology.add_host("linux"));
    rnic_host.connect_veth(&linux, 1500);
    linux.run("ip address add 192.0.2.2/24 dev ours");
    // Unlike a NIC bound to DPDK, af_packet also delivers each frame to the kernel. Drop those.
    rnic_host.run("nft 'table netdev drop_all { chain input { type filter hook ingress device linux priority 0; policy drop; }; }'");
    rnic_host.write_config(
        "af_packet",
        "linux",
        "address = '192.0.2.1/24'\nkernel_tap = 'rnic0'\n[target]",
    );
    let _server = rnic_host.start_rnic();
    rnic_host.run("ip address add 192.0.2.1/24 dev rnic0; ip link set dev rnic0 up");

    for (server, client, address) in [
        (rnic_host, linux, "192.0.2.1:22"),
        (linux, rnic_host, "192.0.2.2:22"),
    ] {
        use std::io::{Read, Write};
        let listener = server.run_in_namespace(|| std::net::TcpListener::bind(address).unwrap());
        let mut stream = client.run_in_namespace(|| std::net::TcpStream::connect(address).unwrap());
        let (sent, mut received) = (crate::support::peer::make_pattern(1, 1 << 20), Vec::new());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                listener
                    .accept()
                    .unwrap()
                    .0
                    .read_to_end(&mut received)
                    .unwrap()
            });
            stream.write_all(&sent).unwrap();
            drop(stream);
        });
        assert!(received == sent);
    }
    Peer::connect(linux, "192.0.2.1:7471").verify_transfers();
}

#[test]
fn group_attaches_within_limit_and_only_owner_can_inspect() {
    let topology = create_topology_or_skip!();
    let host = topology.add_host("host");
    // Other users may lack access to the checkout and to the test's directory.
    host.run(
        "install -D $RNIC /run/rnic/rnic
         printf '[attach]\ngroup = \"4711\"\nmax_applications = 1' >rnic.toml",
    );
    let _server = host.start_rnic();
    let spawn_as_user = |groups: &str, command: &str| {
        host.spawn(&format!(
            "cd /; export RNIC_SOCKET=/run/rnic/rnic.sock RNIC_RUNTIME_DIR=$(mktemp -d /run/XXXXXX)
             chown 4242 $RNIC_RUNTIME_DIR; RNIC_LOG=rnic_verbs=debug \
             exec setpriv --reuid 4242 --regid 4242 --groups {groups} /run/rnic/rnic {command}"
        ))
    };
    spawn_as_user("1", "exec ibv_devinfo").expect_failure("ermission denied");
    spawn_as_user("4711", "stat").expect_failure("who runs the RNIC");
    let _listener = spawn_as_user("4711", "exec rping -s").wait_for_output("listening");
    assert!(
        !spawn_as_user("4711", "exec ibv_devinfo")
            .wait_for_output("max_applications")
            .wait()
            .success()
    );
    assert!(
        host.run("$RNIC stat --socket /run/rnic/rnic.sock")
            .contains("rping")
    );
}
