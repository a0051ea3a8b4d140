//! Management datagrams (MADs) in a vendor class, with the multi-packet protocol RMPP, without IO.
//!
//! [`Requester`] and [`Responder`] are the two state machines of a transaction. The `handle_*`
//! methods take packets and the current time; `next_packet` and `next_event` return the output.
//! [`sidr`] has the connection manager's messages for `RDMA_PS_UDP`. MADs travel on QP 1.

#![forbid(unsafe_code)]

mod admission;
mod mad;
mod requester;
mod responder;
mod rmpp;
pub mod sidr;

pub use mad::{Mad, Method, RmppType, SEGMENT_DATA_LEN};
pub use requester::{Requester, Response};
pub use responder::{Counters, Event, Responder, Transaction};
pub use rmpp::TransferError;
