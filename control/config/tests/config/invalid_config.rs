//! Errors for invalid files name the file, the key and the expected value.

use rnic_config::Config;

use crate::MINIMAL_PORT;

#[test]
fn each_error_names_key_and_expected_value() {
    let append = |extra_lines: &str| format!("{MINIMAL_PORT}{extra_lines}");
    let replace = |from: &str, to: &str| MINIMAL_PORT.replace(from, to);
    for (text, key, expected) in [
        (append("mut = 1500"), "port.mut", "`mtu`"),
        (append("[prot]"), "prot", "`port`"),
        (append("mtu = 65001"), "port.mtu", "576 to 65000"),
        (
            append("mtu = 9000\nkernel_tap = 'rnic0'"),
            "port.mtu",
            "with kernel_tap",
        ),
        (
            append("mtu = \"big\""),
            "port.mtu",
            "expected a whole number",
        ),
        (
            append("gateway = \"198.51.100.1\""),
            "port.gateway",
            "not on-link",
        ),
        (append("mac = \"01:00:00:00:00:01\""), "port.mac", "unicast"),
        (
            append("port_offset = 1"),
            "port.port_offset",
            "only a socket port",
        ),
        (replace("memif", "socket"), "port.device", "does not apply"),
        (
            "[port]\nkind = 'socket'\nport_offset = 60001".into(),
            "port.port_offset",
            "0 to 60000",
        ),
        (
            "[port]\nkind = 'tap'\ndevice = 'tap0'".into(),
            "port",
            "missing key `address`",
        ),
        (append("ring_size = 100"), "port.ring_size", "power of two"),
        (replace("/24", ""), "port.address", "prefix length"),
        (
            replace(".1/", ".0/"),
            "port.address",
            "unicast host address",
        ),
        (replace("memif", "memfi"), "port.kind", "`af_xdp`"),
        (
            replace("link.sock", "a,id=3"),
            "port.device",
            "socket's path",
        ),
        (replace("role = \"server\"", ""), "port.role", "\"client\""),
        (
            replace("device = \"link.sock\"", ""),
            "port",
            "missing key `device`",
        ),
        (
            append("[dataplane]\ncores = [1, 1]"),
            "dataplane.cores",
            "twice",
        ),
        (
            append("[tcp]\nsend_buffer = \"32MiB\""),
            "tcp.send_buffer",
            "16MiB",
        ),
        (append("[tcp]\nkeepalive = 5"), "tcp.keepalive", "unit"),
        (append("[target]\nport = 70000"), "target.port", "65535"),
        (append("[faults]\ndrop = nan"), "faults.drop", "0.0 to 1.0"),
    ] {
        let error = Config::parse(&text).unwrap_err();
        assert_eq!(error.key.as_deref(), Some(key), "{error}");
        assert!(error.message.contains(expected), "{error}");
    }
}

#[test]
fn syntax_error_names_file_and_line() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "[port]\naddress = 192.0.2.1/24\n").unwrap();
    let error = Config::load(&file).unwrap_err().to_string();
    assert!(
        error.starts_with(&format!("{}:2: ", file.path().display())),
        "{error}"
    );
    assert!(error.contains("address = "), "{error}");
}

#[test]
fn control_characters_in_key_are_escaped() {
    let error = Config::parse(r#""\u001b[2J\n" = 1"#)
        .unwrap_err()
        .to_string();
    assert!(!error.contains(char::is_control), "{error:?}");
}
