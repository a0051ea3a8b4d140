//! Tests of TCP between two in-memory hosts on a virtual clock.

mod autotuning;
mod congestion;
mod ecn;
mod host;
mod lifecycle;
mod loss;
mod network;
mod path_mtu;
mod smoltcp_peer;
mod transfer;
