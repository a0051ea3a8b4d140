//! The program at one or both ends of a memif link.

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rnic_config::Config;
use rnic_link::TxFrame;
use serde_json::Value;
use tempfile::TempDir;

/// Kills the child process when dropped.
struct ChildGuard(Child);

impl Drop for ChildGuard {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn write_config(directory: &TempDir, role: &str) -> PathBuf {
    let path = directory.path().join(role);
    let port = "[port]\nkind = 'memif'\ndevice = 'link.sock'\naddress = '192.0.2.1/24'";
    std::fs::write(&path, format!("{port}\nrole = '{role}'")).unwrap();
    path
}

fn build_command(directory: &TempDir, role: &str, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rnic-raw-port"));
    command
        .arg(write_config(directory, role))
        .args(arguments.split(' '));
    command
}

fn start_server(directory: &TempDir, role: &str) -> ChildGuard {
    let mut command = build_command(directory, role, "serve");
    ChildGuard(command.stdout(Stdio::null()).spawn().unwrap())
}

#[test]
fn ping_and_flood_report_results_and_invalid_size_is_rejected() {
    let directory = TempDir::new().unwrap();
    let _server = start_server(&directory, "server");
    let run = |arguments| {
        build_command(&directory, "client", arguments)
            .output()
            .unwrap()
    };
    for arguments in ["ping --duration 50ms", "flood --duration 50ms --size 1514"] {
        let report: Value = serde_json::from_slice(&run(arguments).stdout).unwrap();
        assert!(report["ops"].as_u64().unwrap() > 0, "{report}");
    }
    let error_text = String::from_utf8(run("ping --size 1515").stderr).unwrap();
    assert!(error_text.contains("expected 60 to 1514"), "{error_text}");
}

/// The driver unmaps the rings when the peer disconnects, while this thread is polling them.
#[test]
fn port_under_load_survives_200_killed_peers() {
    let mut ping = [0; 1514];
    ping[12..14].copy_from_slice(&[0x88, 0xB5]);
    for (local_role, peer_role) in [("server", "client"), ("client", "server")] {
        let directory = TempDir::new().unwrap();
        let config = Config::load(write_config(&directory, local_role))
            .unwrap()
            .port
            .unwrap();
        let (port, mut link) = rnic_node::open_port(&config, 1).unwrap();
        let queue = &mut link.queues[0];
        let mut load_until = |is_done: &dyn Fn(usize) -> bool| {
            let deadline = Instant::now() + Duration::from_secs(60);
            let mut reply_count = 0;
            while !is_done(reply_count) {
                assert!(
                    Instant::now() < deadline,
                    "timed out after 60 s, with {reply_count} replies"
                );
                if let Some(buffer) = queue.tx.reserve_buffer(ping.len()) {
                    buffer.copy_from_slice(&ping);
                    let len = ping.len();
                    queue.tx.commit(TxFrame { len, offload: None });
                }
                queue.tx.flush();
                reply_count += queue.rx.receive(&mut |_, _| {});
            }
        };
        for _ in 0..100 {
            let mut peer = start_server(&directory, peer_role);
            load_until(&|reply_count| reply_count > 3);
            peer.0.kill().unwrap();
            load_until(&|_| !port.link_up());
        }
        assert_eq!(port.counters().link_ups, 100);
    }
}
