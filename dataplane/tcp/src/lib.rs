//! TCP, built on one unmodified smoltcp socket for each connection.
//!
//! The socket is the slow path. It runs the state machine: open, option negotiation, close, reset
//! and TIME-WAIT. Data bypasses it:
//!
//! - `receiver` passes in-order bytes from the frame directly to the [`Reader`], and acknowledges
//!   them. Other bytes wait in the `receive_buffer`.
//! - `sender` takes records from the [`Writer`] into the `send_queue`, and sends them in bursts as
//!   `congestion` and the `pacer` allow. `recovery` detects their loss.
//! - `keepalive` detects a dead or stalled peer.
//!
//! Call [`Connection::receive`] for each segment and [`Connection::handle_timeout`] at
//! [`Connection::deadline`]. Call [`Connection::transmit`] after either, and when the writer has
//! new data. Pass a segment of no connection to [`receive_in_time_wait`] first.
//!
//! A *position* is a 64-bit offset in one direction's byte stream. The SYN has position -1.

#![deny(unsafe_code)]

mod ack;
mod autotuning;
#[allow(unsafe_code)]
mod buffers;
mod burst;
mod clock;
mod congestion;
mod connection;
mod counters;
mod endpoint;
mod header;
mod keepalive;
mod pacer;
mod params;
mod path_mtu;
mod quantum;
mod rack;
mod receive_buffer;
mod receiver;
mod recovery;
mod retransmit_queue;
mod rtt;
mod segment;
mod send_queue;
mod sender;
mod socket;
mod stack;
mod status;
mod syn_timer;
mod time_wait;
mod tx_context;

pub use clock::{NEVER, Nanos, to_nanos};
pub use connection::Connection;
pub use counters::Counters;
pub use header::send_reset;
pub use params::{BufferSize, CongestionControl, TcpParams};
pub use receiver::Reader;
pub use segment::Segment;
pub use sender::Writer;
pub use stack::{Stack, TcpContext, receive_in_time_wait};
pub use status::{State, Statistics, TcpError, TransmitStatus};
