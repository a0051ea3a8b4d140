//! The examples, as processes that attach.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use crate::support::Dataplane;

fn create_example_command(dataplane: &Dataplane, line: &str) -> Command {
    let (name, arguments) = line.split_once(' ').unwrap();
    let test = std::env::current_exe().unwrap();
    let mut candidates = test
        .ancestors()
        .map(|directory| directory.join("examples").join(name));
    let mut command = Command::new(
        candidates
            .find(|path| path.exists())
            .expect("the example is not built; run `cargo build --examples`"),
    );
    command
        .args(arguments.split(' '))
        .env("RNIC_SOCKET", &dataplane.socket)
        .env_remove("RNIC_CONFIG");
    command
}

/// Returns the server, and the address at which it listens.
fn start_server(dataplane: &Dataplane, line: &str) -> (Child, String) {
    let mut server = create_example_command(dataplane, line)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let first_line = BufReader::new(server.stdout.as_mut().unwrap())
        .lines()
        .next();
    let first_line = first_line.unwrap().unwrap();
    (
        server,
        first_line.strip_prefix("listening on ").unwrap().into(),
    )
}

#[test]
fn echo() {
    let dataplane = Dataplane::new("");
    let (mut server, _) = start_server(&dataplane, "echo serve 127.0.0.1:7000");
    assert_eq!(
        create_example_command(&dataplane, "echo ask 127.0.0.1:7000 hello")
            .output()
            .unwrap()
            .stdout,
        b"echo: hello\n"
    );
    assert!(server.wait().unwrap().success());
}

#[test]
fn key_value() {
    let dataplane = Dataplane::new("");
    // The first two keys have the same hash.
    let (mut server, _) = start_server(
        &dataplane,
        "key_value serve 127.0.0.1:7000 Aa=one BB=two c=three",
    );
    let get = |key| {
        create_example_command(&dataplane, &format!("key_value get 127.0.0.1:7000 {key}"))
            .output()
            .unwrap()
            .stdout
    };
    let found = ["BB", "Aa", "c", "d"].map(get);
    server.kill().and_then(|()| server.wait()).unwrap();
    assert_eq!(found, [&b"two\n"[..], b"one\n", b"three\n", b""]);
}

/// Runs the service with `flags`, and its load generator with `client_count` clients.
#[cfg(feature = "tokio")]
fn check_key_value_service(flags: &str, client_count: usize) {
    let dataplane = Dataplane::new("");
    let program = format!("key_value_service {flags}");
    let (mut server, address) = start_server(&dataplane, &format!("{program} 127.0.0.1:0 serve"));
    let [set, found, missing, load] = [
        "set color blue",
        "get color",
        "get shape",
        &format!("load --clients {client_count} --rounds 5 --seconds 0"),
    ]
    .map(|command| {
        let line = format!("{program} {address} {command}");
        let output = create_example_command(&dataplane, &line).output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    });
    server.kill().and_then(|()| server.wait()).unwrap();
    assert_eq!([set, found], ["", "blue\n"]);
    assert!(missing.starts_with("Error: no such key"), "{missing}");
    let expected = format!(r#"{{"ops": {},"#, client_count * 10);
    assert!(load.starts_with(&expected), "{load}");
}

#[cfg(feature = "tokio")]
#[test]
fn key_value_service_serves_1000_clients() {
    check_key_value_service("--threads 2", 1000);
}

#[cfg(feature = "tokio")]
#[test]
fn key_value_service_runs_on_tcp() {
    check_key_value_service("--tcp", 10);
}
