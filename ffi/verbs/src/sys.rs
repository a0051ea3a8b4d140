//! rdma-core's types and constants.

#![allow(
    dead_code,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals
)]
#![allow(unsafe_op_in_unsafe_fn, clippy::undocumented_unsafe_blocks)]

use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};

include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
