//! An async connection, and its two halves.

use std::collections::VecDeque;
use std::sync::Arc;

use super::operation::Operation;
use super::reactor::RegisteredQp;
use crate::raw::SendOp;
use crate::work::Work;
use crate::{Access, Buffer, Done, Error, Exposed, PeerParams, Remote, Result, WorkError};

/// A reliable connection. It is closed once it, or both of its halves, and all of its
/// [`Operation`]s have been dropped. That discards outstanding work requests.
///
/// Requests are executed in the order of their calls. Those beyond `Options::depth` wait for a slot.
pub struct Connection {
    send_half: SendHalf,
    receive_half: ReceiveHalf,
}

/// The send queue of a [`Connection`]. Clones post to the same queue.
#[derive(Clone)]
pub struct SendHalf(Arc<RegisteredQp>);

/// The receive queue of a [`Connection`].
pub struct ReceiveHalf {
    qp: Arc<RegisteredQp>,
    /// The receives whose results have not been returned, in posting order.
    receives: VecDeque<Operation>,
}

impl Connection {
    pub(super) fn new(qp: RegisteredQp) -> Self {
        let qp = Arc::new(qp);
        Self {
            send_half: SendHalf(qp.clone()),
            receive_half: ReceiveHalf {
                qp,
                receives: VecDeque::new(),
            },
        }
    }

    /// Returns the halves, which can be moved to different tasks.
    pub fn split(self) -> (SendHalf, ReceiveHalf) {
        (self.send_half, self.receive_half)
    }

    #[inline]
    pub(super) fn get_qp(&self) -> &Arc<RegisteredQp> {
        &self.send_half.0
    }

    /// See [`ReceiveHalf::post_receive`].
    #[inline]
    pub fn post_receive(&mut self, buffer: Buffer) {
        self.receive_half.post_receive(buffer);
    }

    /// See [`ReceiveHalf::next_message`].
    #[inline]
    pub fn next_message(&mut self) -> impl Future<Output = Result<Done, WorkError>> {
        self.receive_half.next_message()
    }

    /// See [`ReceiveHalf::receive`].
    #[inline]
    pub fn receive(&mut self, buffer: Buffer) -> impl Future<Output = Result<Done, WorkError>> {
        self.receive_half.receive(buffer)
    }
}

impl ReceiveHalf {
    /// Posts a receive for the whole capacity of `buffer`. [`next_message`](Self::next_message)
    /// returns its result.
    #[inline]
    pub fn post_receive(&mut self, buffer: Buffer) {
        (self.receives).push_back(Operation::submit(&self.qp, Work::Receive, buffer));
    }

    /// Waits for the oldest posted receive. If the future is dropped, the next call returns that
    /// receive's message.
    #[inline]
    pub async fn next_message(&mut self) -> Result<Done, WorkError> {
        let Some(receive) = self.receives.front_mut() else {
            return Err(Error::invalid("no receive is posted, so none can complete").into());
        };
        let result = receive.await;
        self.receives.pop_front();
        result
    }

    /// Calls [`post_receive`](Self::post_receive), and then [`next_message`](Self::next_message).
    /// If the future is dropped, `buffer` stays posted: resume with `next_message`.
    #[inline]
    pub fn receive(&mut self, buffer: Buffer) -> impl Future<Output = Result<Done, WorkError>> {
        self.post_receive(buffer);
        self.next_message()
    }
}

impl SendHalf {
    #[inline]
    fn get_qp(&self) -> &Arc<RegisteredQp> {
        &self.0
    }
}

/// Defines the methods that a connection and its send half have in common.
macro_rules! define_send_methods {
    ($type:ty) => {
        impl $type {
            /// The private data and parameters that the peer sent during connection setup.
            pub fn peer(&self) -> &PeerParams {
                self.get_qp().queue_pair.peer()
            }

            /// Creates an MR that only this connection's peer can access.
            pub fn expose(&self, len: usize, access: Access) -> Result<Exposed> {
                self.get_qp().queue_pair.expose(len, access)
            }

            /// Closes the connection once the earlier Sends, Writes, Reads and atomics have completed.
            /// Receives then fail with [`ErrorKind::Closed`](crate::ErrorKind::Closed).
            pub fn disconnect(&self) -> Result<()> {
                self.get_qp().disconnect()
            }

            /// Posts a Send. It completes when the payload is in TCP's send buffer.
            #[inline]
            pub fn send(&self, buffer: Buffer) -> Operation {
                Operation::submit(self.get_qp(), Work::Send(SendOp::Send), buffer)
            }

            /// Posts an RDMA Write. It completes when the payload is in TCP's send buffer.
            #[inline]
            pub fn write(&self, buffer: Buffer, to: Remote) -> Operation {
                Operation::submit(self.get_qp(), Work::Send(SendOp::Write(to)), buffer)
            }

            /// Posts an RDMA Write with Immediate, which completes one of the peer's receives with
            /// `immediate`.
            pub fn write_with(&self, buffer: Buffer, to: Remote, immediate: u64) -> Operation {
                let work = Work::Send(SendOp::WriteImmediate(to, immediate));
                Operation::submit(self.get_qp(), work, buffer)
            }

            /// Posts an RDMA Read from `from` into `buffer`.
            #[inline]
            pub fn read(&self, buffer: Buffer, from: Remote) -> Operation {
                Operation::submit(self.get_qp(), Work::Send(SendOp::Read(from)), buffer)
            }

            /// Atomically adds `add` to the 64-bit word at `target`. `buffer` must be 8 bytes long,
            /// and receives the original value in native byte order.
            pub fn fetch_add(&self, buffer: Buffer, target: Remote, add: u64) -> Operation {
                Operation::submit(self.get_qp(), Work::fetch_add(target, add), buffer)
            }

            /// Atomically sets the 64-bit word at `target` to `swap` if it equals `compare`.
            /// `buffer` receives the original value, as for [`fetch_add`](Self::fetch_add).
            pub fn compare_swap(
                &self,
                buffer: Buffer,
                target: Remote,
                compare: u64,
                swap: u64,
            ) -> Operation {
                let work = Work::compare_swap(target, compare, swap);
                Operation::submit(self.get_qp(), work, buffer)
            }
        }
    };
}

define_send_methods!(Connection);
define_send_methods!(SendHalf);
