//! Hosts that resemble containers: their programs run as an ordinary user, with no capability and
//! under the equivalent of Docker's default seccomp profile.

use std::fs;

use super::process::{Process, wait_until};
use super::topology::{Host, NamespaceTopology};

const HOSTS_FILE: &str = "127.0.0.1 localhost\n192.0.2.1 server\n192.0.2.2 client\n";
const DEFAULT_UID: u32 = 65534;

#[derive(Clone, Copy)]
pub struct Container<'a> {
    /// The same network namespace, for commands that need root.
    pub host: Host<'a>,
    pub uid: u32,
}

impl<'a> Container<'a> {
    /// Creates `server`, at 192.0.2.1 and 2001:db8::1, and `client`, at 192.0.2.2 and 2001:db8::2.
    /// The C `programs` are on their `PATH`.
    pub fn create_pair(topology: &'a NamespaceTopology, programs: &[&str]) -> [Self; 2] {
        topology.compile("gcc", "confine", &[]);
        for name in programs {
            topology.compile("gcc", name, &["-lrdmacm", "-libverbs"]);
        }
        fs::write(topology.directory().join("hosts"), HOSTS_FILE).unwrap();
        let hosts @ [server, client] = ["server", "client"].map(|name| topology.add_host(name));
        // Without duplicate address detection, IPv6 is usable at once.
        for host in hosts {
            host.run("echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad");
        }
        server.connect_veth(&client, 1500);
        for (number, host, interface) in [(1, server, client.name), (2, client, server.name)] {
            host.run(&format!(
                "ip address add 192.0.2.{number}/25 dev {interface}
                 ip address add 2001:db8::{number}/64 dev {interface} nodad
                 until ip -6 address show dev {interface} scope link -tentative | grep -q fe80; do sleep 0.01; done
                 touch ../rnic; chmod 755 ..; chmod 777 ."
            ));
        }
        hosts.map(|host| Self {
            host,
            uid: DEFAULT_UID,
        })
    }

    /// Starts a command, which has no shell syntax. `rnic` is the binary under test.
    pub fn spawn(&self, command: &str) -> Process {
        let uid = self.uid;
        // These mounts are private to the command. Other users may have no access to the checkout.
        self.host.spawn(&format!(
            "mount --bind $RNIC ../rnic; mount --bind ../hosts /etc/hosts
             export PATH=$(realpath ..):$PATH RNIC_RUNTIME_DIR=$PWD/run-{uid}
             exec setpriv --reuid {uid} --regid {uid} --clear-groups --bounding-set -all confine {command}"
        ))
    }

    #[track_caller]
    pub fn run(&self, command: &str) -> String {
        self.spawn(command).expect_success()
    }

    /// Starts `program` with `rnic exec --network host`.
    pub fn spawn_on_host_network(&self, program: &str) -> Process {
        self.spawn(&format!("rnic exec --network host {program}"))
    }

    /// Returns the protocol and the address of each listening TCP socket and bound UDP socket.
    pub fn list_bound_sockets(&self) -> Vec<String> {
        let sockets = self
            .host
            .run("ss -Htuln | awk '{ print $1, $5 }' | LC_ALL=C sort");
        sockets.lines().map(String::from).collect()
    }

    #[track_caller]
    pub fn wait_until_nothing_is_bound(&self) {
        wait_until("the sockets to close", || {
            self.list_bound_sockets().is_empty().then_some(())
        });
    }

    #[track_caller]
    pub fn wait_for_tcp_listener(&self, port: u16) {
        wait_until(&format!("a listener on port {port}"), || {
            (!self
                .host
                .run(&format!("ss -Htln sport = {port}"))
                .is_empty())
            .then_some(())
        });
    }
}
