//! UD against Linux's rxe, and between two RNICs in different namespaces.

use crate::support::capture::CaptureFile;
use crate::support::create_topology_or_skip;
use crate::support::guest::{self, Guest};
use crate::support::process::{Process, wait_until};
use crate::support::topology::Host;

/// The addresses of the RNIC and of the guest, in the order of the RNIC's GID table.
const ADDRESSES: [(&str, &str); 2] = [
    ("192.0.2.1", guest::ADDRESS),
    ("2001:db8::1", "2001:db8::2"),
];
/// The same two addresses of the guest, as the ends of its GIDs in sysfs.
const GUEST_GIDS: [&str; 2] = ["ffff:c000:0202", "2001:0db8:0000:0000:0000:0000:0000:0002"];

/// Starts a program in the namespace of `kernel_host`, attached to the RNIC of `rnic_host`.
fn spawn_attached(kernel_host: Host, rnic_host: Host, program: &str) -> Process {
    let runtime_directory = rnic_host.directory().join("run");
    kernel_host.spawn(&format!(
        "RNIC_SOCKET=$(echo {}/net-*.sock) RNIC_LOG=warn,rnic_verbs=debug exec $RNIC exec -- {program}",
        runtime_directory.display()
    ))
}

fn wait_for_side_channel(list_sockets: impl Fn(&str) -> String) {
    wait_until("the side channel", || {
        (!list_sockets("ss -Htln sport = 18515").is_empty()).then_some(())
    });
}

/// Runs rdma-core's UD programs with rxe. Each exchanges datagrams in both directions, and rxe drops
/// a packet with a wrong ICRC. The side channels use the kernel of `switch`.
pub fn exchange_with_rxe(rnic_host: Host, switch: Host, guest: &Guest) {
    let spawn = |program: &str| spawn_attached(switch, rnic_host, program);
    // The odd length needs padding.
    for (gid_index, (guest_gid, len)) in GUEST_GIDS.into_iter().zip([1024, 61]).enumerate() {
        let pingpong = format!("ibv_ud_pingpong -e -c -n 10 -r 20 -s {len} -g");
        let server = spawn(&format!("{pingpong} {gid_index}"));
        wait_for_side_channel(|command| switch.run(command));
        guest.run(&format!("cd /sys/class/infiniband/rxe0/ports/1/gids; {pingpong} $(grep -ls {guest_gid} ?) 192.0.2.3"));
        assert!(server.expect_success().contains("10 iters in"));
    }
    for (rnic_address, guest_address) in ADDRESSES {
        let server = spawn(&format!("udaddy -b {rnic_address}")).wait_for_output("listening on");
        guest.run(&format!("udaddy -s {rnic_address}"));
        server.expect_success();

        let server = guest.spawn(&format!("udaddy -b {guest_address}"));
        wait_until("udaddy's listener", || {
            guest
                .run("rdma resource show cm_id")
                .contains("LISTEN")
                .then_some(())
        });
        spawn(&format!("udaddy -s {guest_address}")).expect_success();
        server.expect_success();
    }
    // Each side sends to one group, and receives from the other.
    let [rnic_mckey, guest_mckey] =
        [ADDRESSES[0].0, guest::ADDRESS].map(|local| format!("stdbuf -oL mckey -b {local} -m"));
    let receivers = [
        spawn(&format!("{rnic_mckey} 233.252.0.1")),
        guest.spawn(&format!("{guest_mckey} 233.252.0.2")),
    ];
    let receivers = receivers.map(|receiver| receiver.wait_for_output("joined dgid"));
    let senders = [
        guest.spawn(&format!("{guest_mckey} 233.252.0.1 -s")),
        spawn(&format!("{rnic_mckey} 233.252.0.2 -s")),
    ];
    for process in receivers.into_iter().chain(senders) {
        assert!(process.expect_success().contains("data transfers complete"));
    }
}

/// Exchanges datagrams between rxe and the kernel's UDP on `switch`. Each checks the other's ICRC.
pub fn exchange_with_rxe_on_the_host_network(switch: Host, guest: &Guest) {
    let pingpong = "ibv_ud_pingpong -e -c -n 10 -r 20 -s 1024 -g";
    let server = switch.spawn(&format!("exec $RNIC exec --network host -- {pingpong} 0"));
    wait_for_side_channel(|command| switch.run(command));
    let gid = GUEST_GIDS[0];
    guest.run(&format!(
        "cd /sys/class/infiniband/rxe0/ports/1/gids; {pingpong} $(grep -ls {gid} ?) 192.0.2.3"
    ));
    assert!(server.expect_success().contains("10 iters in"));
}

/// Checks tshark's dissection of the packets that the RNIC has sent in [`exchange_with_rxe`].
pub fn check_packets(capture_file: &CaptureFile) {
    let filter = "udp.dstport == 4791 && (ip.src == 192.0.2.1 || ipv6.src == 2001:db8::1)";
    capture_file.assert_well_formed(filter);
    let fields = [
        "bth.opcode",
        "bth.padcnt",
        "bth.p_key",
        "deth.q_key",
        "mad.attributeid",
    ]
    .map(|name| format!("infiniband.{name}"));
    let rows = capture_file.extract_fields(filter, &fields.each_ref().map(String::as_str));
    let count_rows = |expected: &str| rows.iter().filter(|row| *row == expected).count();
    let counts = [
        "100\t0\t65535\t0x0000000011111111\t",
        "100\t3\t65535\t0x0000000011111111\t",
        "101\t0\t65535\t0x0000000001234567\t",
    ];
    assert_eq!(counts.map(count_rows), [10, 10, 50], "{rows:?}");
    for sidr_attribute in ["0x0017", "0x0018"] {
        assert!(
            count_rows(&format!(
                "100\t0\t65535\t0x0000000080010000\t{sidr_attribute}"
            )) >= 2,
            "{rows:?}"
        );
    }
}

#[test]
fn attached_programs_exchange_datagrams_across_namespaces() {
    let topology = create_topology_or_skip!();
    let hosts @ [first, second] = ["first", "second"].map(|name| topology.add_host(name));
    first.connect_veth(&second, 4200);
    first.write_config(
        "af_packet",
        second.name,
        "address = '192.0.2.1/24'\nmtu = 4200",
    );
    second.write_config(
        "af_packet",
        first.name,
        "address = '192.0.2.2/24'\nmtu = 4200",
    );
    let _rnics = hosts.map(|host| host.start_rnic());
    for program in [
        "ibv_ud_pingpong -e -c -n 20 -s 4096 -g 0",
        "ib_send_bw -c UD -n 20 -s 64 -x 0",
    ] {
        let server = spawn_attached(first, first, program);
        wait_for_side_channel(|command| first.run(command));
        spawn_attached(first, second, &format!("{program} 127.0.0.1")).expect_success();
        server.expect_success();
    }
    assert_eq!(
        hosts.map(|host| host.read_counter("/engine/received/datagrams")),
        [40, 20]
    );
}
