//! Runs unmodified RDMA programs, and the C test programs in `programs/`, through `rnic exec`.

#[macro_use]
mod environment;

mod api_conformance;
mod check;
mod connections;
mod datagram;
mod device_files;
mod device_limits;
mod events;
mod exec;
mod faults;
mod local;
mod memory;
mod modify_qp;
mod out_of_band;
mod perftest;
#[path = "../common/process.rs"]
mod process;
mod rdma_cm;
mod rdma_core;
mod remote_memory;
mod sanitizers;
mod stalls;
mod supervisor;
