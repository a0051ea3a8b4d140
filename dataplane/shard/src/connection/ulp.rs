//! The LLP's callbacks into a connection, which route bytes according to its state.

use rnic_iwarp::{MAX_FPDU, MpaReply, MpaRequest, Stream};

use super::{Connection, State};
use crate::context::ShardContext;
use crate::flow::Flow;
use crate::llp::Ulp;
use crate::{CapturedBytes, CloseReason, Event};

/// The maximum number of bytes that `State::Echo` buffers.
const MAX_ECHO_BYTES: usize = 64 << 10;

/// A connection and its shard's context, borrowed for one call into the LLP.
pub struct ConnectionUlp<'a> {
    connection: &'a mut Connection,
    cx: &'a mut ShardContext,
}

impl<'a> ConnectionUlp<'a> {
    #[inline(always)]
    pub fn new(connection: &'a mut Connection, cx: &'a mut ShardContext) -> Self {
        Self { connection, cx }
    }

    /// Consumes bytes in any state but RDMA mode.
    #[cold]
    fn consume_outside_rdma_mode(
        connection: &mut Connection,
        cx: &mut ShardContext,
        bytes: &[u8],
    ) -> usize {
        let result = match &connection.state {
            State::AwaitingReply(open) => match open.parse_reply(bytes) {
                Ok(Some((len, MpaReply::Accepted(negotiated, peer)))) => {
                    let (qp, update) = (open.qp().clone(), open.deferred_update());
                    connection.enter_rdma_mode(cx, qp, peer, negotiated, len as u16);
                    connection.modify_qp(update);
                    Ok(Some(len))
                }
                Ok(Some((len, MpaReply::Rejected(peer)))) => {
                    connection.enter_closed(cx, CloseReason::Rejected(peer));
                    Ok(Some(len))
                }
                other => other.map(|_| None),
            },
            &State::AwaitingRequest(listener) => match MpaRequest::parse(bytes) {
                Ok(Some((len, request))) => {
                    let Flow { local, remote } = connection.flow;
                    cx.post_event(Event::Request {
                        conn: connection.id,
                        listener,
                        local,
                        remote,
                        peer: request.peer().clone(),
                    });
                    connection.state = State::AwaitingAccept {
                        request: Box::new(request),
                        request_len: len as u16,
                    };
                    Ok(Some(len))
                }
                other => other.map(|_| None),
            },
            // Bytes that follow a Request stay in the LLP until the application accepts it.
            State::AwaitingAccept { .. } => Ok(None),
            State::Echo => {
                let free_bytes = MAX_ECHO_BYTES.saturating_sub(connection.output.len());
                let len = bytes.len().min(free_bytes);
                connection.output.extend(&bytes[..len]);
                return len;
            }
            State::RdmaMode(_) | State::Closed(_) => return bytes.len(),
        };
        match result {
            Ok(Some(frame_len)) => {
                connection.min_read_len = 1;
                frame_len
            }
            Ok(None) => {
                connection.min_read_len = bytes.len().min(MAX_FPDU) + 1;
                0
            }
            Err(error) => {
                connection.enter_closed(cx, CloseReason::Setup(error));
                bytes.len()
            }
        }
    }
}

impl Ulp for ConnectionUlp<'_> {
    #[inline]
    fn consume(&mut self, bytes: &[u8]) -> usize {
        let connection = &mut *self.connection;
        let State::RdmaMode(rdma) = &mut connection.state else {
            return Self::consume_outside_rdma_mode(connection, self.cx, bytes);
        };
        if let Some(probe) = &mut connection.probe {
            probe.begin_input(self.cx, rdma.stream().queue_pair());
        }
        let consumed;
        (consumed, connection.min_read_len) = rdma.receive(self.cx, bytes);
        if let Some(probe) = &mut connection.probe {
            probe.end_input(self.cx, rdma.stream().queue_pair());
        }
        connection.report_established(self.cx);
        consumed
    }

    #[inline]
    fn min_read_len(&self) -> usize {
        self.connection.min_read_len
    }

    fn preview_out_of_order(&mut self, position: u64, bytes: &[u8]) {
        if let State::RdmaMode(rdma) = &mut self.connection.state {
            rdma.place_out_of_order(self.cx, position, bytes);
        }
    }

    #[inline]
    fn get_accepted_count(&self) -> u32 {
        (self.connection.get_stream()).map_or(0, Stream::accepted_count)
    }

    /// On a ring only the initiator reports bytes, so that both directions appear in their causal order.
    #[inline(always)]
    fn capture(&mut self, copy_bytes: impl FnOnce() -> CapturedBytes) {
        let connection = &*self.connection;
        if self.cx.is_capturing()
            && (connection.has_socket || connection.id.incoming_shard().is_none())
        {
            (self.cx).report_captured(connection.id, connection.flow, copy_bytes());
        }
    }

    fn is_peer_rnic(&self) -> bool {
        (self.connection.get_stream()).is_some_and(Stream::is_peer_rnic)
    }

    fn checks_crc(&self) -> bool {
        (self.connection.get_stream()).is_some_and(Stream::checks_crc)
    }

    #[inline]
    fn awaits_credit(&self) -> bool {
        (self.connection.get_stream()).is_some_and(Stream::has_deferred_wqes)
    }

    #[inline(always)]
    fn is_ready(&self) -> bool {
        let has_output = self.connection.has_output();
        self.connection.is_send_blocked.set(has_output);
        has_output
    }

    #[inline]
    fn write(&mut self, buffer: &mut [u8], record_len: usize) -> usize {
        let Connection { output, state, .. } = &mut *self.connection;
        match state {
            State::RdmaMode(rdma) if output.is_empty() => {
                let engine = &mut self.cx.borrow_engine();
                let len = rdma.stream_mut().transmit(engine, buffer, record_len);
                self.connection.is_send_blocked.set(len > 0);
                len
            }
            _ if buffer.len() < record_len.min(output.len()) => 0,
            _ => {
                let len = output.len().min(buffer.len());
                buffer[..len].copy_from_slice(&output[..len]);
                *output = output.split_off(len);
                len
            }
        }
    }
}
