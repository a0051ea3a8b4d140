//! The unreliable datagram (UD) transport, without IO.
//!
//! A datagram is a [`Header`] and a payload. A [`UdQp`] turns send WQEs into datagrams, and places
//! datagrams in receive WQEs. In between, a datagram is a RoCEv2 [`packet`] on a port, or a [`record`]
//! in a ring between two processes.

#![forbid(unsafe_code)]

mod header;
pub mod packet;
mod qp;
pub mod record;

pub use header::{
    CONTROLLED_QKEY, GRH_LEN, GSI_QKEY, GSI_QP, Header, MAX_PAYLOAD_LEN, MULTICAST_QP, PortParams,
};
pub use qp::{Outbound, ReceiveError, UdAttributes, UdQp};
