//! The peer's Reads and atomics, from request to response (RFC 5040 §5.2, RFC 7306 §5).

use std::collections::VecDeque;

use rnic_qp::{EngineContext, QpError, QpMemory, QueuePair, RemoteAccess, RemoteOperation};
use rnic_queues::{PartialWord, ReadAhead, Remote};

use super::messages::{AtomicRequest, AtomicResponse, ReadRequest};
use super::opcode::Opcode;
use super::receiver::{MessageCounts, Receiver};
use super::segment::UntaggedSegment;
use super::terminate::Terminate;
use crate::ddp::{Msn, TaggedHeader, UntaggedHeader};
use crate::error::StreamError;
use crate::mpa::FpduWriter;

#[derive(Clone, Copy, Debug)]
enum PendingResponse {
    /// The part of the Read that has not been sent.
    Read(ReadRequest),
    Atomic(AtomicRequest),
    ExecutedAtomic(AtomicResponse),
}

/// An entry of the inbound Read queue.
#[derive(Debug)]
struct Slot {
    response: PendingResponse,
    msn: Msn,
    /// RFC 5040 §5.5: the response starts once these messages have been delivered.
    preceding: MessageCounts,
    /// Whether it is a Read of another process's private memory.
    is_foreign: bool,
}

impl Slot {
    #[inline]
    fn may_start(&self, delivered: MessageCounts) -> bool {
        self.preceding.writes <= delivered.writes && self.preceding.sends <= delivered.sends
    }
}

#[derive(Debug)]
pub(crate) struct Responder {
    slots: VecDeque<Slot>,
    ird: u16,
    next_request_msn: Msn,
    next_atomic_response_msn: Msn,
    /// Whether a Read Response is partly sent.
    is_mid_message: bool,
    source: SourceState,
}

/// The bytes of the current Read Response that have been loaded and not sent.
#[derive(Debug, Default)]
struct SourceState {
    read_ahead: ReadAhead,
    /// The bytes after `read_ahead`, if the previous load ended inside a word.
    partial: PartialWord,
}

impl Responder {
    pub fn new(ird: u16, first_msn: Msn) -> Self {
        Self {
            slots: VecDeque::with_capacity(ird.into()),
            ird,
            next_request_msn: first_msn,
            next_atomic_response_msn: first_msn,
            is_mid_message: false,
            source: SourceState::default(),
        }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.slots.is_empty()
    }

    #[inline]
    pub fn is_mid_message(&self) -> bool {
        self.is_mid_message
    }

    /// Whether the oldest response can be sent.
    #[inline]
    pub fn is_ready(&self, delivered: MessageCounts) -> bool {
        self.slots
            .front()
            .is_some_and(|slot| slot.may_start(delivered))
    }

    /// Consumes the MSN of a zero-length Read that is the RTR message.
    pub fn skip_request(&mut self) {
        self.next_request_msn = self.next_request_msn.plus(1);
    }

    pub fn discard_responses(&mut self) {
        self.slots.clear();
        self.is_mid_message = false;
        self.source = SourceState::default();
    }

    /// Checks a Read Request or an Atomic Request, and queues its response.
    pub fn handle_request(
        &mut self,
        context: &mut EngineContext,
        qp: &QueuePair,
        receiver: &Receiver,
        segment: &UntaggedSegment,
    ) -> Result<(), StreamError> {
        let msn = segment.header.msn;
        msn.check_equals(self.next_request_msn)?;
        if self.slots.len() >= self.ird.into() {
            return Err(StreamError::IrdExceeded(self.ird));
        }
        let payload = segment.get_whole_payload()?;
        let mut is_foreign = false;
        let response = if segment.opcode == Opcode::ReadRequest {
            let read = ReadRequest::parse(payload)?;
            // RFC 5040 §5.2.1: the source of a zero-length Read is not checked.
            if read.len > 0 {
                let access = RemoteAccess::new(RemoteOperation::Read, read.source, read.len);
                is_foreign = (qp.memory(context))
                    .with_remote_access(access, |span| Ok(span.is_foreign()))?;
            }
            context.counters.received.reads += 1;
            PendingResponse::Read(read)
        } else {
            context.counters.received.atomics += 1;
            PendingResponse::Atomic(AtomicRequest::parse(payload)?)
        };
        let mut slot = Slot {
            response,
            msn,
            preceding: receiver.started_counts(),
            is_foreign,
        };
        // An atomic executes before any later Write is placed, unless an earlier request is pending.
        if let PendingResponse::Atomic(request) = response
            && slot.may_start(receiver.delivered_counts())
            && (self.slots.back())
                .is_none_or(|last| matches!(last.response, PendingResponse::ExecutedAtomic(_)))
        {
            slot.response = execute_atomic(context, qp, &request)?;
        }
        self.slots.push_back(slot);
        self.next_request_msn = msn.plus(1);
        Ok(())
    }

    /// Writes as much of the oldest response as fits. Returns false if nothing fits.
    ///
    /// The slot is freed before the last FPDU reaches the LLP, so before the peer can reuse it.
    #[inline(never)]
    pub fn transmit(
        &mut self,
        context: &mut EngineContext,
        qp: &QueuePair,
        writer: &mut FpduWriter,
    ) -> Result<bool, QpError> {
        let Some(slot) = self.slots.front_mut() else {
            return Ok(false);
        };
        if let PendingResponse::Atomic(request) = &slot.response {
            slot.response = execute_atomic(context, qp, request)?;
        }
        match &mut slot.response {
            PendingResponse::Read(read) => {
                let mut next_len = writer.get_next_payload_len(TaggedHeader::LEN, read.len);
                if next_len.is_none() {
                    return Ok(false);
                }
                while let Some(mut len) = next_len {
                    if !slot.is_foreign
                        && let Some(max_len) = writer.get_one_pass_len(read.len)
                        && let partial = &mut self.source.partial
                        && let run_len @ 1.. = write_read_response_run(
                            qp.memory(context),
                            writer,
                            read,
                            partial,
                            max_len,
                        )
                    {
                        len = run_len;
                    } else {
                        let source = (&mut self.source, slot.is_foreign);
                        write_read_response_segment(context, qp, writer, read, source, len)?;
                    }
                    context.counters.sent.payload_bytes += u64::from(len);
                    self.is_mid_message = read.len > 0;
                    next_len = (writer.get_next_payload_len(TaggedHeader::LEN, read.len))
                        .filter(|_| read.len > 0);
                }
            }
            PendingResponse::ExecutedAtomic(response) => {
                let msn = self.next_atomic_response_msn;
                let header = Opcode::AtomicResponse.create_untagged_header(msn);
                if !writer.try_write(header.encode(), &response.encode()) {
                    return Ok(false);
                }
                self.next_atomic_response_msn = msn.plus(1);
            }
            PendingResponse::Atomic(_) => return Ok(false),
        }
        if !self.is_mid_message {
            self.slots.pop_front();
        }
        Ok(true)
    }

    /// The Terminate for an `error` of [`Self::transmit`]. It echoes the unsent part of the request
    /// (RFC 5040 §4.8).
    pub fn create_terminate(&self, error: &StreamError) -> Terminate {
        let mut ulpdu = [0; UntaggedHeader::LEN + AtomicRequest::LEN];
        let mut echo = |opcode: Opcode, msn, request: &[u8]| {
            let len = UntaggedHeader::LEN + request.len();
            ulpdu[..UntaggedHeader::LEN]
                .copy_from_slice(&opcode.create_untagged_header(msn).encode());
            ulpdu[UntaggedHeader::LEN..len].copy_from_slice(request);
            len
        };
        let len = match self.slots.front().map(|slot| (slot.response, slot.msn)) {
            Some((PendingResponse::Read(read), msn)) => {
                echo(Opcode::ReadRequest, msn, &read.encode())
            }
            Some((PendingResponse::Atomic(atomic), msn)) => {
                echo(Opcode::AtomicRequest, msn, &atomic.encode())
            }
            Some((PendingResponse::ExecutedAtomic(_), _)) | None => 0,
        };
        Terminate::new(error.terminate_code(), &ulpdu[..len])
    }
}

/// Sends the next `len` bytes of `read`. The rkey is checked again, since it may have been revoked.
#[inline]
fn write_read_response_segment(
    context: &EngineContext,
    qp: &QueuePair,
    writer: &mut FpduWriter,
    read: &mut ReadRequest,
    (source, is_foreign): (&mut SourceState, bool),
    len: u32,
) -> Result<(), QpError> {
    let header = Opcode::ReadResponse.create_tagged_header(read.sink, len == read.len);
    writer.write(header.encode(), len as usize, |output| match output.len() {
        0 => Ok(()),
        _ if is_foreign => source.load_foreign_segment(context, qp, read, output),
        _ => load_segment(
            qp.memory(context),
            (read.source, read.len),
            &mut source.partial,
            output,
        ),
    })?;
    advance_read(read, len);
    Ok(())
}

/// Sends up to `max_len` bytes of `read` from local memory, with one access check. Returns their
/// number, which is 0 if the check fails.
#[inline(never)]
fn write_read_response_run(
    memory: QpMemory,
    writer: &mut FpduWriter,
    read: &mut ReadRequest,
    partial: &mut PartialWord,
    max_len: u32,
) -> u32 {
    let initial_len = read.len;
    // `max_len` counts headers too, so the range includes the word in which the last segment ends.
    let access = RemoteAccess::new(RemoteOperation::Read, read.source, max_len);
    let _ = memory.with_remote_access(access, |mut source| {
        while let Some(len @ 1..) = writer.get_next_payload_len(TaggedHeader::LEN, read.len) {
            let header = Opcode::ReadResponse.create_tagged_header(read.sink, len == read.len);
            writer.write_from_span(header.encode(), len as usize, &mut source, partial)?;
            advance_read(read, len);
        }
        Ok(())
    });
    initial_len - read.len
}

#[inline]
fn advance_read(read: &mut ReadRequest, len: u32) {
    read.len -= len;
    read.sink.offset = read.sink.offset.wrapping_add(len.into());
    read.source.offset = read.source.offset.wrapping_add(len.into());
}

/// Fills `output` from `start`, where a Read has `remaining` bytes left.
#[inline(always)]
fn load_segment(
    memory: QpMemory,
    (start, remaining): (Remote, u32),
    partial: &mut PartialWord,
    output: &mut [u8],
) -> Result<(), QpError> {
    // The range includes the rest of the word in which the segment ends.
    let len = remaining.min(output.len() as u32 + 7);
    let access = RemoteAccess::new(RemoteOperation::Read, start, len);
    memory.with_remote_access(access, |span| span.read_segment(partial, output))
}

impl SourceState {
    /// Fills `output` with the next bytes of `read`, through `read_ahead`.
    #[inline(never)]
    fn load_foreign_segment(
        &mut self,
        context: &EngineContext,
        qp: &QueuePair,
        read: &ReadRequest,
        output: &mut [u8],
    ) -> Result<(), QpError> {
        let memory = qp.memory(context);
        let access = RemoteAccess::new(RemoteOperation::Read, read.source, output.len() as u32);
        memory.with_remote_access(access, |_| Ok(()))?;
        let load = |skip: u32, output: &mut [u8]| {
            // A load that fails is repeated with a shorter `output`.
            let mut partial = self.partial;
            let rest = (read.source.plus(skip.into()), read.len - skip);
            load_segment(memory, rest, &mut partial, output).inspect(|()| self.partial = partial)
        };
        let position = (read.source.offset, read.len);
        (context.memory.buffers()).read_segment(&mut self.read_ahead, position, output, load)
    }
}

fn execute_atomic(
    context: &EngineContext,
    qp: &QueuePair,
    request: &AtomicRequest,
) -> Result<PendingResponse, QpError> {
    let old = qp
        .memory(context)
        .execute_atomic(request.target, request.operation)?;
    Ok(PendingResponse::ExecutedAtomic(AtomicResponse {
        id: request.id,
        old,
    }))
}
