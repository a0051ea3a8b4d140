//! Embeds `librnic_verbs.so` in the binary at link time. `ffi/verbs/embed.rs` explains the mechanism.
//!
//! `include_bytes!` cannot do this, because `cargo check` never builds the library.

use std::path::Path;
use std::{env, fs};

#[path = "../../ffi/verbs/embed.rs"]
mod embed;

fn main() {
    let source = Path::new(&env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("embed.s");
    let assembly = format!(
        r#"
        .section .rodata
        .globl rnic_verbs_start, rnic_verbs_end
        rnic_verbs_start: .incbin "{}"
        rnic_verbs_end:
        .section .note.GNU-stack, "", %progbits
        "#,
        embed::FILE_NAME
    );
    fs::write(&source, assembly).expect("OUT_DIR is writable");
    // The C compiler that links the binary assembles `source` first.
    println!("cargo::rustc-link-arg-bins={}", source.display());
    println!("cargo::rustc-link-arg-bins=-Xassembler");
    let include_directory = embed::get_directory();
    println!(
        "cargo::rustc-link-arg-bins=-I{}",
        include_directory.display()
    );
    println!("cargo::rerun-if-changed=build.rs");
}
