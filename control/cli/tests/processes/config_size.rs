//! Every command that reads a configuration file enforces its size limit.

use std::fs::File;

use crate::environment::{TARGET_ADDRESS, TestEnvironment};
use crate::process::Process;

const ERROR: &str = "exceeds the 1 MiB size limit";

#[test]
fn every_command_rejects_unbounded_input() {
    let env = TestEnvironment::new();
    let sparse_file = File::create(env.path("huge.toml")).unwrap();
    sparse_file.set_len(64 << 30).unwrap();
    for command in [
        "./rnic check $FILE",
        "./rnic run $FILE",
        &format!("./rnic load $FILE --to {TARGET_ADDRESS}"),
        "./rnic query $FILE --to 192.0.2.1 node",
        "./rnic exec --config $FILE -- true",
        "RNIC_CONFIG=$FILE ./rnic exec -- true",
    ] {
        for file in ["/dev/zero", "/dev/stdin", "huge.toml"] {
            // The address space limit stops a regression from exhausting the machine's memory.
            let script = format!("ulimit -v 1048576; FILE={file}; yes '#' | {command}");
            Process::spawn(&script, env.create_command("sh").args(["-c", &script]))
                .expect_failure(&format!("{file}: {ERROR}"));
        }
    }
}

#[test]
fn size_limit_is_inclusive() {
    let env = TestEnvironment::new();
    env.write_file("padded.toml", &"#".repeat(1 << 20));
    assert!(
        env.spawn_rnic("check padded.toml")
            .expect_success()
            .contains("ok")
    );
    env.write_file("padded.toml", &"#".repeat((1 << 20) + 1));
    env.spawn_rnic("check padded.toml").expect_failure(ERROR);
}
