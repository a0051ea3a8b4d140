//! Compiles the shim, generates the bindings, and links DPDK's archives with `--whole-archive`.
//!
//! Some functions that DPDK calls are interposed by renaming the symbol in a copy of the archive.
//! Unlike the linker's `--wrap`, this applies to every dependent crate, and affects only DPDK's
//! code. The shim documents the reason for each interposer.

use std::path::{Path, PathBuf};
use std::process::Command;

/// Drivers register themselves from constructors, so every object of these archives must be linked.
const ARCHIVES: &str = "eal kvargs telemetry ring rcu hash mempool mempool_ring mbuf net meter \
    ethdev gso timer pci security cryptodev dmadev vhost bus_vdev bus_pci common_iavf \
    net_memif net_af_packet net_af_xdp net_tap net_null net_vhost \
    net_virtio net_vmxnet3 net_ena net_e1000 net_ixgbe net_i40e net_ice net_iavf";

const SHARED_LIBRARIES: [&str; 4] = ["numa", "bsd", "xdp", "bpf"];

const SHIM_SOURCES: [&str; 9] = [
    "ethdev",
    "pool",
    "libc",
    "queue_fds",
    "drivers/af_packet",
    "drivers/af_xdp",
    "drivers/memif",
    "drivers/tap",
    "drivers/vhost",
];

/// Rows of (archive or `*` for all, shim file, functions). Calls go to `rnic_FILE_FUNCTION`.
const INTERPOSERS: [(&str, &str, &str); 6] = [
    (
        "*",
        "libc",
        "open64 socket dup pipe eventfd epoll_create timerfd_create memfd_create",
    ),
    ("eal", "libc", "mkdir openlog nanosleep"),
    ("net_af_packet", "af_packet", "bind setsockopt mmap64 ioctl"),
    (
        "net_af_xdp",
        "af_xdp",
        "xsk_socket__create xsk_socket__delete poll ioctl",
    ),
    ("net_tap", "tap", "open64 sigaction"),
    (
        "net_memif",
        "memif",
        "socket accept sendmsg recvmsg mmap64 rte_intr_callback_register \
         rte_intr_callback_unregister rte_intr_callback_unregister_pending",
    ),
];

const BOUND_FUNCTIONS: &str = "rnic_.*|rte_eal_init|rte_strerror|rte_dev_(probe|remove)|rte_mempool_free|\
    rte_eth_(macaddr_get|link_get_nowait|stats_get|rx_queue_setup|promiscuous_(en|dis)able|\
    allmulticast_enable)|rte_eth_dev_(get_port_by_name|info_get|start|stop|close|socket_id|\
    default_mac_addr_set|adjust_nb_rx_tx_desc|rss_hash_conf_get|rss_reta_query)";

fn main() {
    let output_directory = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let dpdk = pkg_config::Config::new()
        .range_version("22.11".."22.12")
        .cargo_metadata(false)
        .probe("libdpdk")
        .expect("DPDK 22.11 is needed (on Debian 12: apt-get install libdpdk-dev)");
    let libdir = pkg_config::get_variable("libdpdk", "libdir").expect("libdpdk.pc has a libdir");
    println!("cargo::rerun-if-changed=shim");

    let mut shim = cc::Build::new();
    shim.files(SHIM_SOURCES.map(|name| format!("shim/{name}.c")))
        .include("shim")
        .includes(&dpdk.include_paths)
        .define("_GNU_SOURCE", None)
        .define("ALLOW_EXPERIMENTAL_API", None)
        .define("ALLOW_INTERNAL_API", None)
        .flag_if_supported("-msse4.2")
        .opt_level(3)
        .link_lib_modifier("+whole-archive")
        .compile("rnic_shim");

    for name in ARCHIVES.split_whitespace() {
        copy_with_interposers(name, Path::new(&libdir), &output_directory);
        println!("cargo::rustc-link-lib=static:+whole-archive=rnic_{name}");
    }
    for name in SHARED_LIBRARIES {
        println!("cargo::rustc-link-lib={name}");
    }

    bindgen::builder()
        .header("shim/shim.h")
        .clang_args(
            dpdk.include_paths
                .iter()
                .map(|path| format!("-I{}", path.display())),
        )
        .clang_args(cfg!(target_arch = "x86_64").then_some("-msse4.2"))
        .allowlist_function(BOUND_FUNCTIONS)
        .allowlist_var("RNIC_.*|RTE_PKTMBUF_HEADROOM|RTE_ETH_RETA_GROUP_SIZE")
        .allowlist_type("rnic_.*")
        .opaque_type("rte_mbuf|rte_mempool")
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .generate()
        .expect("DPDK's headers parse (libclang is needed)")
        .write_to_file(output_directory.join("bindings.rs"))
        .expect("OUT_DIR is writable");
}

fn copy_with_interposers(name: &str, libdir: &Path, output_directory: &Path) {
    let archive = libdir.join(format!("librte_{name}.a"));
    println!("cargo::rerun-if-changed={}", archive.display());
    // For the same function, a later row overrides an earlier one.
    let renamed: std::collections::BTreeMap<_, _> = INTERPOSERS
        .iter()
        .filter(|(archives, ..)| ["*", name].contains(archives))
        .flat_map(|(_, file, functions)| functions.split_whitespace().map(move |f| (f, file)))
        .collect();
    let status = Command::new("objcopy")
        .args(
            renamed
                .iter()
                .map(|(f, file)| format!("--redefine-sym={f}=rnic_{file}_{f}")),
        )
        .arg(&archive)
        .arg(output_directory.join(format!("librnic_{name}.a")))
        .status()
        .expect("objcopy is needed (on Debian: apt-get install binutils)");
    assert!(status.success(), "objcopy failed on {}", archive.display());
}
