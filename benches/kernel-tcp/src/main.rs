//! Echoes over the kernel's TCP, as a peer for `benches/compare`: many connections on epoll,
//! connect-and-close cycles, and round trips beside a bulk stream.
//!
//! Client and server each busy-poll on one thread, as rnic does, with Nagle's algorithm off.

#![forbid(unsafe_code)]

mod client;
mod server;

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use clap::Parser;

/// The length of each `read` and `write` on the bulk stream.
const BULK_CHUNK_BYTES: usize = 64 << 10;
/// A message of this size fits in an empty socket buffer, so a write never blocks.
const MAX_MESSAGE_BYTES: usize = 4096;
/// The first byte of a bulk stream, which the server discards. Messages are all zeroes.
const BULK_STREAM_TAG: u8 = 1;

#[derive(Parser)]
#[command(about)]
enum Command {
    /// Echo every message, until killed.
    Serve {
        /// The address to listen on.
        address: SocketAddr,
    },
    /// Measure round trips, and print them as `rnic load --json` does.
    Load(client::Options),
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Serve { address } => server::serve(address),
        Command::Load(options) => client::run_load(&options).map(|report| println!("{report}")),
    }
}

/// Maps `ErrorKind::WouldBlock` to `None`.
fn ignore_would_block<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}
