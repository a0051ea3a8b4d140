//! Generates rdma-core's types from its headers.

use std::env;
use std::path::PathBuf;

use bindgen::callbacks::{DeriveTrait, ImplementsTrait, ParseCallbacks};

mod embed;

/// Tells bindgen that the socket address types, which come from the `libc` crate, are `Copy`.
#[derive(Debug)]
struct CopySocketAddresses;

impl ParseCallbacks for CopySocketAddresses {
    fn blocklisted_type_implements_trait(
        &self,
        _: &str,
        derive_trait: DeriveTrait,
    ) -> Option<ImplementsTrait> {
        (derive_trait == DeriveTrait::Copy).then_some(ImplementsTrait::Yes)
    }
}

/// Makes gcc run its linker under a script that copies the output file for [`embed`].
fn copy_library_after_link() {
    const SCRIPT: &str = r#""$@" || exit; for word; do [ "$last" != -o ] || exec cp -f "$word" "$RNIC_VERBS_COPY"; last=$word; done"#;
    let destination = embed::get_directory().join(embed::FILE_NAME);
    println!("cargo::rustc-env=RNIC_VERBS_COPY={}", destination.display());
    for argument in ["-Wl,--build-id", "-wrapper", &format!("sh,-c,{SCRIPT},sh")] {
        println!("cargo::rustc-link-arg-cdylib={argument}");
    }
}

fn main() {
    copy_library_after_link();
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    println!("cargo::rerun-if-changed=build.rs");

    // Calls that use none of our objects (rsockets, `rdma_getaddrinfo`, `*_str`) remain rdma-core's. A
    // program that gets this library from `dlopen` finds them through these dependencies.
    println!(
        "cargo::rustc-link-arg=-Wl,--push-state,--no-as-needed,-libverbs,-lrdmacm,--pop-state"
    );
    // Stripping the `rnic` binary does not strip the copy that it embeds.
    if env::var("PROFILE").is_ok_and(|profile| profile == "release") {
        println!("cargo::rustc-link-arg=-Wl,--strip-debug");
    }

    bindgen::builder()
        .header_contents("verbs.h", "#include <rdma/rdma_cma.h>")
        .allowlist_type("(ibv|rdma|ib_uverbs)_.*|verbs_context")
        .allowlist_var("(IBV|RDMA|RAI)_.*")
        .blocklist_type("sockaddr.*|in6?_addr.*")
        .parse_callbacks(Box::new(CopySocketAddresses))
        .no_debug(".*")
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .layout_tests(false)
        .generate()
        .expect("rdma-core's headers are needed (on Debian: apt-get install librdmacm-dev)")
        .write_to_file(out.join("bindings.rs"))
        .expect("OUT_DIR is writable");
}
