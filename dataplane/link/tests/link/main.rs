//! Tests of the network layer on in-memory ports. smoltcp's wire types build and check the frames.

mod capture;
mod exception_path;
mod faults;
mod host;
mod icmp;
mod multicast;
mod neighbors;
mod offloads;
mod receive;
mod routes;
mod steering;
