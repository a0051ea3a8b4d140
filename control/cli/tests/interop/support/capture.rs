//! Packet capture with dumpcap, and decoding with tshark.

use super::process::Process;
use super::topology::Host;

/// The only protocols that tshark decodes, as a regular expression. Any other dissector could claim
/// a connection by its random port or payload, and report our packets as malformed.
const PROTOCOLS: &str =
    "frame|raw|eth|ethertype|vlan|arp|ip|ipv6.*|icmp.*|tcp|udp|data|iwarp_.*|infiniband.*|_ws.*";

pub struct Capture<'a> {
    host: Host<'a>,
    interface: &'static str,
    dumpcap: Process,
}

pub struct CaptureFile<'a> {
    host: Host<'a>,
    file_name: &'static str,
    tshark_flags: &'static str,
}

impl<'a> Capture<'a> {
    pub fn start(host: Host<'a>, interface: &'static str) -> Self {
        let script = format!("echo $$ >pid; exec dumpcap -q -B 64 -i {interface} -w - >capture");
        Self {
            host,
            interface,
            dumpcap: host.spawn(&script).wait_for_output("File:"),
        }
    }

    /// Sends a sentinel ARP request, and stops once it is in the file, after all earlier frames.
    pub fn stop(self) -> CaptureFile<'a> {
        self.host.run(&format!(
            "ip address replace 192.0.2.98 peer 192.0.2.99 dev {}
             until [[ $(tshark -r capture -Y 'arp.dst.proto_ipv4 == 192.0.2.99') ]]; do
                 ping -c 1 -W 0.3 192.0.2.99 || true
             done
             kill $(<pid)",
            self.interface
        ));
        self.dumpcap.expect_success();
        CaptureFile::new(self.host, "capture")
    }
}

impl<'a> CaptureFile<'a> {
    /// Refers to the file `file_name` in the directory of `host`, and configures tshark there.
    pub fn new(host: Host<'a>, file_name: &'static str) -> Self {
        host.run(&format!(
            "[[ -e wireshark ]] || {{
                 mkdir wireshark
                 tshark -G protocols | cut -f3 | grep -vxE '{PROTOCOLS}' >wireshark/disabled_protos
             }}"
        ));
        Self {
            host,
            file_name,
            tshark_flags: "",
        }
    }

    /// Makes tshark decode nothing above TCP.
    pub fn disable_mpa_dissector(self) -> Self {
        Self {
            tshark_flags: "--disable-protocol iwarp_mpa",
            ..self
        }
    }

    /// Returns one line of tab-separated `fields` for each frame that matches `filter`.
    pub fn extract_fields(&self, filter: &str, fields: &[&str]) -> Vec<String> {
        let text = self.run_tshark(&format!(
            "-Y '{filter}' -T fields -e {}",
            fields.join(" -e ")
        ));
        text.lines().map(str::to_owned).collect()
    }

    /// Asserts that tshark reports no error and no bad CRC in the frames that match `filter`.
    /// Returns its dissection of their iWARP layers.
    #[track_caller]
    pub fn assert_well_formed(&self, filter: &str) -> String {
        let error_filter = "_ws.malformed || _ws.expert.severity == error";
        assert_eq!(
            self.run_tshark(&format!("-Y '({filter}) && ({error_filter})'")),
            ""
        );
        let text = self.run_tshark(&format!("-Y '{filter}' -O iwarp_mpa,iwarp_ddp_rdmap"));
        assert_eq!(text.matches("Bad CRC32").count(), 0);
        text
    }

    fn run_tshark(&self, arguments: &str) -> String {
        self.host.run(&format!(
            "WIRESHARK_CONFIG_DIR=wireshark tshark -n -r {} -o ip.check_checksum:TRUE {} {arguments}",
            self.file_name, self.tshark_flags
        ))
    }
}
