//! Interoperability with third-party software: the kernel's TCP, tshark, Linux siw and Open MPI.
//!
//! Every test creates private network namespaces, which requires root.

mod deployment;
mod host_checks;
mod host_datagrams;
mod host_network;
mod kernel_tcp;
mod management;
mod mpi;
mod offloads;
mod rocev2;
mod siw;
mod socket_connections;
mod support;
mod tshark;
mod uc_xrc;
