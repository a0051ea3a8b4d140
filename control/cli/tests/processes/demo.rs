//! `rnic demo`.

use std::fs;

use crate::environment::TestEnvironment;

#[test]
fn demo_verifies_each_operation_and_removes_its_files() {
    let env = TestEnvironment::new();
    let text = env.spawn_rnic("demo --duration 100ms").expect_success();
    for op in ["send", "write", "read"] {
        assert!(text.contains(&format!("{op} 64 B, depth 1,")), "{text}");
        assert!(text.contains(&format!("{op} 64 KiB, depth 16")), "{text}");
    }
    assert_eq!(text.matches("0 errors, every byte verified").count(), 3);
    assert!(text.contains("p99") && text.contains("|#"), "{text}");
    let mut names = fs::read_dir(env.path(""))
        .unwrap()
        .map(|entry| entry.unwrap().file_name());
    assert!(!names.any(|name| name.to_string_lossy().starts_with("rnic-demo")));
}
