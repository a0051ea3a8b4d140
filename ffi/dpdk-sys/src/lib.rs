//! Declarations for the system's DPDK 22.11, and for the C shim in `shim/`, whose header documents
//! the `rnic_` functions. `rnic-dpdk` is the safe layer over them.

#![allow(
    missing_docs,
    nonstandard_style,
    unsafe_op_in_unsafe_fn,
    unnecessary_transmutes
)]
#![allow(clippy::all, clippy::undocumented_unsafe_blocks)]

include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
