//! The translation of a send WQE into its messages.

use rnic_qp::{AtomicOperation, EngineContext, QpMemory, QueuePair, WqeError};
use rnic_queues::{Access, QpType, Remote, SendFlags, SendOp, SendWqe, Stag};

use super::outstanding::OutstandingReads;
use crate::ddp::{Msn, Progress, Segmenter, UntaggedHeader};
use crate::error::{StreamError, UnsupportedWqe};
use crate::mpa::FpduWriter;
use crate::rdmap::control::ControlMessage;
use crate::rdmap::messages::{AtomicRequest, ReadRequest};
use crate::rdmap::opcode::Opcode;

/// The result of one step with a WQE.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    BufferFull,
    /// FPDUs were written, and more follow.
    Partial,
    /// The last FPDU of a Send or a Write was written.
    Sent,
    /// The request of a Read or an atomic was written.
    AwaitingResponse,
    /// A Bind or a Local Invalidate has taken effect.
    ExecutedLocally,
}

/// What the peer supports.
#[derive(Clone, Copy)]
pub(super) struct PeerLimits {
    pub is_rnic: bool,
    pub ord: u16,
    /// If so, errors are InfiniBand's: the lkeys of a Read or an atomic are checked only against its
    /// response, so the peer's error takes precedence.
    pub sends_acks: bool,
}

/// The transmit position in the send queue.
#[derive(Debug)]
pub(super) struct Cursor {
    index: u32,
    segmenter: Segmenter,
    /// Whether the first message of a WQE with two has been sent.
    is_second_message: bool,
    next_msn: Msn,
    /// The number of Sends, Writes and Immediate Data messages sent. It wraps.
    message_count: u32,
}

impl Cursor {
    pub fn new(index: u32, is_second_message: bool, next_msn: Msn, message_count: u32) -> Self {
        Self {
            index,
            segmenter: Segmenter::default(),
            is_second_message,
            next_msn,
            message_count,
        }
    }

    #[inline]
    pub fn index(&self) -> u32 {
        self.index
    }

    #[inline]
    pub fn message_count(&self) -> u32 {
        self.message_count
    }

    #[inline]
    pub fn is_mid_message(&self) -> bool {
        self.segmenter.is_mid_message()
    }

    /// Whether any FPDU of the current WQE has been written.
    pub fn has_started_wqe(&self) -> bool {
        self.is_mid_message() || self.is_second_message
    }

    /// Advances past a WQE that has not been started.
    pub fn skip_wqe(&mut self) {
        (self.index, self.segmenter) = (self.index.wrapping_add(1), Segmenter::default());
    }

    #[inline]
    pub fn take_msn(&mut self) -> Msn {
        let msn = self.next_msn;
        self.next_msn = msn.plus(1);
        msn
    }

    /// Writes as much of the next message of `wqe` as fits, and advances if the WQE is then sent.
    #[inline]
    pub fn process_wqe(
        &mut self,
        context: &mut EngineContext,
        writer: &mut FpduWriter,
        qp: &QueuePair,
        wqe: &SendWqe,
        outstanding: &mut OutstandingReads,
        peer: PeerLimits,
    ) -> Result<Step, StreamError> {
        let step = match wqe.work.op {
            SendOp::Write(sink) => self.transmit_write(context, writer, qp, wqe, sink)?,
            SendOp::Send => self.transmit_send(context, writer, qp, wqe, None)?,
            _ => self.process_other_wqe(context, writer, qp, wqe, outstanding, peer)?,
        };
        if !matches!(step, Step::BufferFull | Step::Partial) {
            self.index = self.index.wrapping_add(1);
            (self.segmenter, self.is_second_message) = (Segmenter::default(), false);
        }
        Ok(step)
    }

    /// Handles the opcodes other than plain Write and Send, out of line to keep their path short.
    #[inline(never)]
    fn process_other_wqe(
        &mut self,
        context: &mut EngineContext,
        writer: &mut FpduWriter,
        qp: &QueuePair,
        wqe: &SendWqe,
        outstanding: &mut OutstandingReads,
        peer: PeerLimits,
    ) -> Result<Step, StreamError> {
        let to_error = |error| wrap_wqe_error(wqe, error);
        let to_step = |is_written| {
            if is_written {
                Step::AwaitingResponse
            } else {
                Step::BufferFull
            }
        };
        let id = self.index;
        let check_result_sges = |context: &EngineContext| match peer.sends_acks {
            true => Ok(()),
            false => (qp.memory(context).check_sges(wqe, Access::LOCAL_WRITE)).map_err(to_error),
        };
        let mut transmit_atomic = |target, operation| {
            check_result_sges(context)?;
            QpMemory::check_atomic_result_len(wqe).map_err(to_error)?;
            let is_written = outstanding.write_atomic_request(
                writer,
                &AtomicRequest {
                    id,
                    target,
                    operation,
                },
            );
            context.counters.sent.atomics += u64::from(is_written);
            Ok(to_step(is_written))
        };
        match wqe.work.op {
            SendOp::FetchAdd { .. }
            | SendOp::CmpSwap { .. }
            | SendOp::Read(_)
            | SendOp::ReadInvalidate(_)
                if peer.ord == 0 =>
            {
                Err(to_error(WqeError::ZeroOrd))
            }
            SendOp::FetchAdd { target, add, mask } => {
                transmit_atomic(target, AtomicOperation::FetchAdd { add, mask })
            }
            SendOp::CmpSwap {
                target,
                compare,
                compare_mask,
                swap,
                swap_mask,
            } => transmit_atomic(
                target,
                AtomicOperation::CmpSwap {
                    compare,
                    compare_mask,
                    swap,
                    swap_mask,
                },
            ),
            SendOp::Read(source) | SendOp::ReadInvalidate(source) => {
                check_result_sges(context)?;
                let request = create_read_request(context, qp, wqe, source)?;
                let is_written = outstanding.write_read_request(writer, Some(id), &request);
                context.counters.sent.reads += u64::from(is_written);
                Ok(to_step(is_written))
            }
            SendOp::SendInvalidate(rkey) => {
                self.transmit_send(context, writer, qp, wqe, Some(rkey))
            }
            SendOp::SendImmediate(_) if !peer.is_rnic => {
                Err(reject_wqe(wqe, UnsupportedWqe::SendImmediate))
            }
            SendOp::SendImmediate(value) if !self.is_second_message => {
                // A UC stream outlives an invalid WQE, whose value must not apply to the next Send.
                if qp.spec().qp_type == QpType::Uc {
                    (qp.memory(context).check_sges(wqe, Access::empty())).map_err(to_error)?;
                }
                self.is_second_message = ControlMessage::Immediate(value).try_write(writer);
                Ok(if self.is_second_message {
                    Step::Partial
                } else {
                    Step::BufferFull
                })
            }
            SendOp::Send | SendOp::SendImmediate(_) => {
                self.transmit_send(context, writer, qp, wqe, None)
            }
            SendOp::WriteImmediate(_, value) if self.is_second_message => {
                Ok(self.transmit_immediate(context, writer, wqe, value))
            }
            SendOp::Write(sink) | SendOp::WriteImmediate(sink, _) => {
                let step = self.transmit_write(context, writer, qp, wqe, sink)?;
                self.is_second_message = step == Step::Sent;
                Ok(if self.is_second_message {
                    Step::Partial
                } else {
                    step
                })
            }
            SendOp::Immediate(value) => Ok(self.transmit_immediate(context, writer, wqe, value)),
            SendOp::AtomicWrite(..) if !peer.is_rnic => {
                Err(reject_wqe(wqe, UnsupportedWqe::AtomicWrite))
            }
            SendOp::AtomicWrite(sink, _) if !sink.offset.is_multiple_of(8) => {
                Err(to_error(WqeError::MisalignedAtomicWrite(sink.offset)))
            }
            SendOp::AtomicWrite(sink, value) => {
                Ok(self.transmit_atomic_write(context, writer, sink, value))
            }
            SendOp::Bind(bind) => {
                qp.memory(context).bind_window(&bind).map_err(to_error)?;
                Ok(Step::ExecutedLocally)
            }
            SendOp::LocalInvalidate(rkey) => {
                qp.memory(context)
                    .invalidate_local(rkey)
                    .map_err(to_error)?;
                Ok(Step::ExecutedLocally)
            }
        }
    }

    #[inline(always)]
    fn transmit_write(
        &mut self,
        context: &mut EngineContext,
        writer: &mut FpduWriter,
        qp: &QueuePair,
        wqe: &SendWqe,
        sink: Remote,
    ) -> Result<Step, StreamError> {
        let step = self.write_segments(context, writer, qp, wqe, |offset, is_last| {
            Opcode::Write
                .create_tagged_header(sink.plus(offset.into()), is_last)
                .encode()
        })?;
        context.counters.sent.writes += u64::from(step == Step::Sent);
        Ok(step)
    }

    #[inline(always)]
    fn transmit_send(
        &mut self,
        context: &mut EngineContext,
        writer: &mut FpduWriter,
        qp: &QueuePair,
        wqe: &SendWqe,
        invalidate: Option<Stag>,
    ) -> Result<Step, StreamError> {
        let msn = self.next_msn;
        let step = self.write_segments(context, writer, qp, wqe, |offset, is_last| {
            let opcode = Opcode::send(is_solicited(wqe), invalidate.is_some());
            let ulp_data = invalidate.unwrap_or_default().0;
            UntaggedHeader {
                is_last,
                ulp_data,
                offset,
                ..opcode.create_untagged_header(msn)
            }
            .encode()
        })?;
        if step == Step::Sent {
            self.take_msn();
            context.counters.sent.sends += 1;
        }
        Ok(step)
    }

    #[inline(always)]
    fn write_segments<const H: usize>(
        &mut self,
        context: &mut EngineContext,
        writer: &mut FpduWriter,
        qp: &QueuePair,
        wqe: &SendWqe,
        encode_header: impl Fn(u32, bool) -> [u8; H],
    ) -> Result<Step, StreamError> {
        match self
            .segmenter
            .write_segments(context, writer, qp, wqe, encode_header)
        {
            Ok(Progress::BufferFull) => Ok(Step::BufferFull),
            Ok(Progress::Partial) => Ok(Step::Partial),
            Ok(Progress::Complete) => {
                self.message_count = self.message_count.wrapping_add(1);
                Ok(Step::Sent)
            }
            Err(error) => Err(wrap_wqe_error(wqe, error)),
        }
    }

    /// An rnic peer stores every aligned word of a Write atomically.
    fn transmit_atomic_write(
        &mut self,
        context: &mut EngineContext,
        writer: &mut FpduWriter,
        sink: Remote,
        value: u64,
    ) -> Step {
        let (header, payload) = (
            Opcode::Write.create_tagged_header(sink, true),
            value.to_ne_bytes(),
        );
        if !writer.try_write(header.encode(), &payload) {
            return Step::BufferFull;
        }
        self.message_count = self.message_count.wrapping_add(1);
        context.counters.sent.writes += 1;
        context.counters.sent.payload_bytes += payload.len() as u64;
        Step::Sent
    }

    fn transmit_immediate(
        &mut self,
        context: &mut EngineContext,
        writer: &mut FpduWriter,
        wqe: &SendWqe,
        value: u64,
    ) -> Step {
        let opcode = if is_solicited(wqe) {
            Opcode::ImmediateSolicited
        } else {
            Opcode::Immediate
        };
        let header = opcode.create_untagged_header(self.next_msn);
        if !writer.try_write(header.encode(), &value.to_be_bytes()) {
            return Step::BufferFull;
        }
        self.take_msn();
        self.message_count = self.message_count.wrapping_add(1);
        context.counters.sent.immediates += 1;
        Step::Sent
    }
}

/// Returns the request of a Read WQE, after the checks of strict mode.
fn create_read_request(
    context: &EngineContext,
    qp: &QueuePair,
    wqe: &SendWqe,
    source: Remote,
) -> Result<ReadRequest, StreamError> {
    let memory = qp.memory(context);
    // The response is matched to its request and scattered by the WQE's SGEs. So the sink is only an
    // identifier, and needs no remote access flag.
    let first = wqe.sges().next().unwrap_or_default();
    if qp.spec().strict {
        if wqe.sges().count() > 1 {
            return Err(reject_wqe(wqe, UnsupportedWqe::SinkSgeCount));
        }
        if memory.check_sges(wqe, Access::REMOTE_WRITE).is_err() {
            return Err(reject_wqe(wqe, UnsupportedWqe::SinkAccess(first.lkey)));
        }
    }
    let sink = Remote {
        stag: first.lkey,
        offset: first.addr,
    };
    Ok(ReadRequest {
        sink,
        len: wqe.len,
        source,
    })
}

#[inline]
fn is_solicited(wqe: &SendWqe) -> bool {
    wqe.work.flags.contains(SendFlags::SOLICITED)
}

#[inline]
fn wrap_wqe_error(wqe: &SendWqe, error: WqeError) -> StreamError {
    error.with_wr_id(wqe.work.wr_id).into()
}

fn reject_wqe(wqe: &SendWqe, reason: UnsupportedWqe) -> StreamError {
    StreamError::UnsupportedWqe {
        wr_id: wqe.work.wr_id,
        reason,
    }
}
