//! Valid files parse to the expected values.

use std::time::Duration;

use rnic_config::{Config, Idle, MacAddress};

use crate::MINIMAL_PORT;

#[test]
fn empty_file_gives_default_config() {
    let config = Config::parse("").unwrap();
    assert_eq!(config, Config::default());
    assert_eq!(
        (config.port, config.dataplane.idle_mode()),
        (None, Idle::Sleep)
    );
}

#[test]
fn addresses_sizes_and_durations_are_parsed() {
    let config = Config::parse(
        r#"
        [port]
        kind = "pci"
        device = "3B:00.0"
        address = ["192.0.2.1/24", "2001:db8::1/64"]
        gateway = ["192.0.2.254", "fe80::1"]
        mac = "02:00:00:00:00:AB"
        [tcp]
        send_buffer = "1 MiB"
        receive_buffer = 65536
        keepalive = "250ms"
        [faults]
        drop = 1
        "#,
    )
    .unwrap();
    let port = config.port.unwrap();
    assert_eq!((port.address.len(), port.gateway.len()), (2, 2));
    assert_eq!(port.mac, Some(MacAddress([2, 0, 0, 0, 0, 0xAB])));
    assert_eq!(port.pci_address(), "0000:3b:00.0");
    assert!(port.uses_hugepages());
    assert_eq!(
        (config.tcp.send_buffer, config.tcp.receive_buffer),
        (1 << 20, 1 << 16)
    );
    assert_eq!(config.tcp.keepalive, Duration::from_millis(250));
    assert_eq!(config.faults.unwrap().drop, 1.0);
}

#[test]
fn crlf_and_byte_order_mark_are_accepted() {
    let windows_text = format!("\u{feff}{}", MINIMAL_PORT.replace('\n', "\r\n"));
    assert_eq!(
        Config::parse(&windows_text).unwrap(),
        Config::parse(MINIMAL_PORT).unwrap()
    );
}

#[test]
fn relative_socket_path_is_resolved_against_file_directory() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("a.toml");
    std::fs::write(&file, MINIMAL_PORT).unwrap();
    let socket = directory.path().canonicalize().unwrap().join("link.sock");
    assert_eq!(
        Config::load(file).unwrap().port.unwrap().device,
        socket.to_str().unwrap()
    );
}

#[test]
fn example_files_are_valid() {
    let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/../../configs");
    let files = std::fs::read_dir(directory)
        .unwrap()
        .map(|file| file.unwrap().path());
    let examples = files.filter(|path| path.extension().is_some_and(|it| it == "toml"));
    let configs: Vec<_> = examples.map(|path| Config::load(path).unwrap()).collect();
    assert!(configs.len() >= 4);
}
