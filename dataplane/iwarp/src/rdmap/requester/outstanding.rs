//! Outstanding Reads and atomics, and the placement of their responses (RFC 5040 §5.2.2).

use std::collections::VecDeque;

use rnic_qp::{EngineContext, QueuePair, WqeError};
use rnic_queues::{Remote, ScatterState, SendOp};

use crate::ddp::{Msn, PlacedRanges};
use crate::error::StreamError;
use crate::mpa::FpduWriter;
use crate::rdmap::messages::{AtomicRequest, AtomicResponse, ReadRequest};
use crate::rdmap::opcode::Opcode;
use crate::rdmap::segment::{TaggedSegment, UntaggedSegment};

#[derive(Clone, Copy, Debug)]
struct Request {
    /// The index of its WQE. A Read that is the RTR message has none.
    wqe_index: Option<u32>,
    /// The sink and the length of a Read. `None` for an atomic.
    read: Option<(Remote, u32)>,
}

/// The outbound Read queue.
#[derive(Debug)]
pub(super) struct OutstandingReads {
    /// Oldest first, which is the order of their responses.
    requests: VecDeque<Request>,
    next_request_msn: Msn,
    next_atomic_response_msn: Msn,
    placed: PlacedRanges,
    scatter: ScatterState,
}

impl OutstandingReads {
    pub fn new(ord: u16, first_msn: Msn) -> Self {
        Self {
            requests: VecDeque::with_capacity(ord.into()),
            next_request_msn: first_msn,
            next_atomic_response_msn: first_msn,
            placed: PlacedRanges::default(),
            scatter: ScatterState::default(),
        }
    }

    pub fn reserve(&mut self, ord: u16) {
        self.requests
            .reserve_exact(usize::from(ord).saturating_sub(self.len()));
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.requests.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// The index of the oldest WQE that awaits a response.
    #[inline]
    pub fn oldest_wqe_index(&self) -> Option<u32> {
        self.requests.iter().find_map(|request| request.wqe_index)
    }

    /// The index of the WQE whose request had `msn`, or else the oldest, since siw echoes a wrong MSN.
    pub fn find_wqe_index(&self, msn: Msn) -> Option<u32> {
        let position = msn.since(self.next_request_msn.minus(self.len() as u32));
        let request = self.requests.get(position as usize);
        request
            .and_then(|request| request.wqe_index)
            .or_else(|| self.oldest_wqe_index())
    }

    /// Removes the requests of the WQEs after `index`, which the peer has dropped. `oldest` is the
    /// index of the send queue's oldest WQE.
    pub fn discard_after(&mut self, index: u32, oldest: u32) {
        let is_later = |other: u32| other.wrapping_sub(oldest) > index.wrapping_sub(oldest);
        while (self.requests)
            .pop_back_if(|request| request.wqe_index.is_some_and(is_later))
            .is_some()
        {
            self.next_request_msn = self.next_request_msn.minus(1);
        }
    }

    /// Writes a Read Request. Returns false if it does not fit.
    pub fn write_read_request(
        &mut self,
        writer: &mut FpduWriter,
        wqe_index: Option<u32>,
        message: &ReadRequest,
    ) -> bool {
        let request = Request {
            wqe_index,
            read: Some((message.sink, message.len)),
        };
        self.write_request(writer, Opcode::ReadRequest, &message.encode(), request)
    }

    /// Writes an Atomic Request, whose `id` is the index of its WQE. Returns false if it does not fit.
    pub fn write_atomic_request(
        &mut self,
        writer: &mut FpduWriter,
        message: &AtomicRequest,
    ) -> bool {
        let request = Request {
            wqe_index: Some(message.id),
            read: None,
        };
        self.write_request(writer, Opcode::AtomicRequest, &message.encode(), request)
    }

    #[inline]
    fn write_request(
        &mut self,
        writer: &mut FpduWriter,
        opcode: Opcode,
        payload: &[u8],
        request: Request,
    ) -> bool {
        let header = opcode.create_untagged_header(self.next_request_msn);
        let is_written = writer.try_write(header.encode(), payload);
        if is_written {
            self.next_request_msn = self.next_request_msn.plus(1);
            self.requests.push_back(request);
        }
        is_written
    }

    /// Places a segment of a Read Response. Returns whether the response is complete.
    pub fn handle_read_response(
        &mut self,
        context: &mut EngineContext,
        qp: &QueuePair,
        TaggedSegment {
            header, payload, ..
        }: &TaggedSegment,
    ) -> Result<bool, StreamError> {
        let request = self
            .requests
            .front()
            .ok_or(StreamError::UnexpectedResponse)?;
        let (sink, len) = request.read.ok_or(StreamError::UnexpectedResponse)?;
        let mut offset = 0;
        if !payload.is_empty() {
            if header.sink.stag != sink.stag {
                return Err(StreamError::ResponseStag(header.sink.stag));
            }
            let start = header.sink.offset.wrapping_sub(sink.offset);
            if start.saturating_add(payload.len() as u64) > len.into() {
                return Err(StreamError::ResponseBounds);
            }
            offset = start as u32;
            self.placed.add(offset..offset + payload.len() as u32)?;
        }
        if header.is_last && !self.placed.is_exactly(len) {
            return Err(StreamError::Hole { is_tagged: true });
        }
        if let Some(index) = request.wqe_index {
            let (wqe, memory) = (qp.reload_send_wqe(index)?, qp.memory(context));
            let wr_id = wqe.work.wr_id;
            memory
                .scatter_segment(
                    &mut self.scatter,
                    wqe.sges(),
                    offset,
                    payload,
                    header.is_last,
                )
                .map_err(|error| WqeError::Sge(error).with_wr_id(wr_id))?;
            if header.is_last && matches!(wqe.work.op, SendOp::ReadInvalidate(_)) {
                (memory.invalidate_local(sink.stag)).map_err(|error| error.with_wr_id(wr_id))?;
            }
        }
        context.counters.received.payload_bytes += payload.len() as u64;
        if header.is_last {
            self.requests.pop_front();
            self.placed = PlacedRanges::default();
        }
        Ok(header.is_last)
    }

    /// Stores the buffered segments of the current Read Response, if any.
    pub fn flush_buffer(
        &mut self,
        context: &EngineContext,
        qp: &QueuePair,
    ) -> Result<(), StreamError> {
        if self.scatter.needs_flush()
            && let Some(index) = self.oldest_wqe_index()
        {
            let wqe = qp.reload_send_wqe(index)?;
            (qp.memory(context)
                .flush_scatter_buffer(&mut self.scatter, wqe.sges()))
            .map_err(|error| WqeError::Sge(error).with_wr_id(wqe.work.wr_id))?;
        }
        Ok(())
    }

    /// Stores the original value from an Atomic Response in its WQE's SGEs.
    pub fn handle_atomic_response(
        &mut self,
        context: &EngineContext,
        qp: &QueuePair,
        segment: &UntaggedSegment,
    ) -> Result<(), StreamError> {
        segment
            .header
            .msn
            .check_equals(self.next_atomic_response_msn)?;
        let AtomicResponse { id, old } = AtomicResponse::parse(segment.get_whole_payload()?)?;
        let is_match = |request: &Request| request.read.is_none() && request.wqe_index == Some(id);
        if !self.requests.front().is_some_and(is_match) {
            return Err(StreamError::UnexpectedResponse);
        }
        let wqe = qp.reload_send_wqe(id)?;
        (qp.memory(context).store_atomic_result(&wqe, old))
            .map_err(|error| error.with_wr_id(wqe.work.wr_id))?;
        self.requests.pop_front();
        self.next_atomic_response_msn = self.next_atomic_response_msn.plus(1);
        Ok(())
    }
}
