//! One connection to the target: its buffers, and the handling of its completions.

use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};
use rnic_api::raw::{
    Capacity, Completion, Cq, Endpoint, Extra, Opcode, Payload, Qp, QpConfig, SendFlags, SendOp,
    SendWork, Sge, Status,
};

use super::Target;
use super::budget::Reservation;
use super::srq::SrqPool;
use crate::buffer::{Buffer, UnregisteredBuffer};
use crate::handshake::{BufferRequest, DEFAULT_RECEIVE_BYTES, ScratchDescriptor};

/// With an SRQ, the minimum send queue depth: the echoes that can be queued for a stalled peer.
const MIN_SRQ_ECHO_DEPTH: u32 = 256;

/// Set in the `wr_id` of an echo. The other bits are the buffer index, as in a receive WQE.
pub const WR_ID_ECHO: u64 = 1 << 63;

pub struct Session {
    endpoint: Endpoint,
    pub qp: Qp,
    /// Whether the connection has been aborted, and only its disconnect event is outstanding.
    pub is_aborted: bool,
    request: BufferRequest,
    scratch: Option<Buffer>,
    /// The receive buffers, or `None` with an SRQ or zero-length receives.
    buffers: Option<Buffer>,
    /// The indices of the SRQ buffers whose echoes have not completed, oldest first.
    pending_echoes: VecDeque<u64>,
    _reservation: Reservation,
}

impl Session {
    /// Returns the QP capacity for `request`.
    fn compute_capacity(target: &Target, request: &BufferRequest) -> Capacity {
        let (sends, receives) = match target.srq {
            Some(_) => (request.receive_depth.max(MIN_SRQ_ECHO_DEPTH), 0),
            None => (request.receive_depth, request.receive_depth),
        };
        Capacity {
            sends: if request.echo || request.echo_immediate {
                sends
            } else {
                0
            },
            receives,
            inline: 0,
            ..Capacity::default()
        }
    }

    pub fn new(
        target: &Target,
        cq: &Cq,
        endpoint: Endpoint,
        request: BufferRequest,
    ) -> Result<Self> {
        let srq = target.srq.as_ref();
        ensure!(
            srq.is_none() || request.receive_len <= DEFAULT_RECEIVE_BYTES,
            "Sends of {} bytes requested, the maximum with target.shared_receives is {DEFAULT_RECEIVE_BYTES}",
            request.receive_len
        );
        let capacity = Self::compute_capacity(target, &request);
        let receive_bytes = srq.map_or(request.receive_bytes(), |_| 0);
        let estimate_bytes = |request: &BufferRequest, receive_bytes, wqe_count| {
            request.scratch_len + receive_bytes + 128 * wqe_count
        };
        let default_request = &BufferRequest::DEFAULT;
        let uncharged_bytes = estimate_bytes(
            default_request,
            default_request.receive_bytes(),
            MIN_SRQ_ECHO_DEPTH as usize,
        );
        let wqe_count = (capacity.sends + capacity.receives) as usize;
        let reservation = target.budget.reserve(
            estimate_bytes(&request, receive_bytes, wqe_count).saturating_sub(uncharged_bytes),
        )?;

        let pd = &target.pd;
        let qp = pd.create_qp(&QpConfig {
            capacity,
            srq: srq.map(|srq| &srq.queue),
            shared_hard_limit: target.config.per_stream_limit,
            ..QpConfig::new(cq, cq)
        })?;
        let allocate = |len| (len > 0).then(|| UnregisteredBuffer::allocate_heap(len));
        let scratch =
            allocate(request.scratch_len).map(|memory| memory?.register_remote(pd, Some(qp.id())));
        let buffers =
            allocate(receive_bytes).map(|memory| anyhow::Ok(memory?.register_local(pd)?.0));
        let session = Self {
            endpoint,
            qp,
            is_aborted: false,
            request,
            scratch: scratch.transpose()?,
            buffers: buffers.transpose()?,
            pending_echoes: VecDeque::new(),
            _reservation: reservation,
        };
        for index in 0..capacity.receives {
            session.post_receive(index as usize)?;
        }
        Ok(session)
    }

    /// Returns the scratch buffer to advertise to the peer.
    pub fn describe_scratch(&self, target: &Target) -> ScratchDescriptor {
        let shared_scratch = self
            .request
            .uses_shared_scratch
            .then_some(&target.shared_scratch);
        let buffer = self.scratch.as_ref().or(shared_scratch);
        buffer.map(Buffer::to_descriptor).unwrap_or_default()
    }

    /// Posts the echo or the next receive WQE for `completion`.
    #[inline]
    pub fn handle_completion(&mut self, completion: &Completion, target: &Target) -> Result<()> {
        if let Some(srq) = &target.srq {
            return self.handle_srq_completion(completion, srq, target);
        }
        if completion.status != Status::Success {
            return Ok(());
        }
        let index = (completion.wr_id & !WR_ID_ECHO) as usize;
        if let Some(op) = self.get_echo_op(completion) {
            return self.post_echo(op, self.get_buffer_sge(index), completion);
        }
        // Receive WQE `i` cycles through buffers `i`, `i + receives` and so on, which no other
        // uses.
        let receives = self.request.receive_depth as usize;
        self.post_receive(match index + receives {
            next if next < self.request.receive_buffer_count => next,
            _ if index < receives => index,
            _ => index % receives,
        })
    }

    fn handle_srq_completion(
        &mut self,
        completion: &Completion,
        srq: &SrqPool,
        target: &Target,
    ) -> Result<()> {
        if completion.wr_id & WR_ID_ECHO != 0 {
            srq.release_buffers(self.pending_echoes.pop_front());
            return Ok(());
        }
        let Some(op) = self.get_echo_op(completion) else {
            srq.repost_buffer(completion.wr_id)?;
            self.qp.return_receives(1);
            return Ok(());
        };
        let buffer = srq.acquire_buffer(completion.wr_id, &target.pd, &target.budget)?;
        // The SRQ is full again. The credit precedes the echo, which lets the peer send more.
        self.qp.return_receives(1);
        self.pending_echoes.push_back(completion.wr_id);
        self.post_echo(op, Some(buffer), completion)
    }

    #[inline]
    fn get_echo_op(&self, completion: &Completion) -> Option<SendOp> {
        match (completion.status, completion.opcode, completion.extra) {
            (Status::Success, Opcode::Receive, _) if self.request.echo => Some(SendOp::Send),
            (Status::Success, Opcode::ReceiveImmediate, Extra::Immediate(value))
                if self.request.echo_immediate =>
            {
                Some(SendOp::Immediate(value))
            }
            _ => None,
        }
    }

    #[inline]
    fn post_echo(&self, op: SendOp, buffer: Option<Sge>, completion: &Completion) -> Result<()> {
        let work = SendWork {
            wr_id: completion.wr_id | WR_ID_ECHO,
            op,
            flags: SendFlags::SIGNALED,
        };
        let len = completion.byte_len;
        let bytes = buffer
            .filter(|_| op == SendOp::Send)
            .map(|buffer| Sge { len, ..buffer });
        // SAFETY: only the RNIC accesses these buffers, and they are deregistered before they are
        // freed.
        unsafe { self.qp.post_send(&work, Payload::Sges(bytes.as_slice())) }
            .context("cannot post an echo: the peer is not receiving earlier ones")
    }

    #[inline]
    fn get_buffer_sge(&self, index: usize) -> Option<Sge> {
        let (len, last) = (
            self.request.receive_len,
            self.request.receive_buffer_count.saturating_sub(1),
        );
        Some(self.buffers.as_ref()?.sge(index.min(last) * len, len))
    }

    #[inline]
    fn post_receive(&self, index: usize) -> Result<()> {
        // SAFETY: only the RNIC accesses these buffers, and they are deregistered before they are
        // freed.
        Ok(unsafe {
            self.qp
                .post_receive(index as u64, self.get_buffer_sge(index).as_slice())
        }?)
    }

    /// Aborts the connection after an error in [`Self::handle_completion`].
    #[cold]
    pub fn abort(&mut self, error: &anyhow::Error) {
        tracing::debug!("target aborted a connection: {error:#}");
        self.is_aborted = true;
        // This fails only if the connection has already closed.
        let _ = self.endpoint.abort();
    }

    /// Returns the maximum number of CQEs that this connection can have in the CQ.
    pub fn max_cqe_count(&self) -> usize {
        let capacity = self.qp.capacity();
        capacity.sends.max(capacity.receives) as usize
    }

    /// Destroys the connection, and returns the indices of the SRQ buffers that it held.
    pub fn close(self) -> VecDeque<u64> {
        self.pending_echoes
    }
}
