//! The WQEs of a UD QP.

use rnic_qp::{
    EngineContext, FailedWqe, QpError, QpEvent, QpFailure, QueuePair, ReceiveAllocator,
    ReceiveBuffer, Traffic, WqeError,
};
use rnic_queues::{
    Completion, Extra, Opcode, QpSpec, ReadAhead, SendFlags, SendOp, SendWork, Status,
};
use rnic_stats::DatagramDrop;
use serde::{Deserialize, Serialize};

use crate::header::{
    CONTROLLED_QKEY, DEFAULT_HOP_LIMIT, GRH_LEN, Header, MAX_PAYLOAD_LEN, PortParams,
};
use crate::packet;

/// The attributes that `ibv_modify_qp` sets on a UD QP in RTR or RTS.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct UdAttributes {
    /// The Q_Key that inbound datagrams must have.
    pub qkey: u32,
    /// The PSN of the first outbound datagram.
    pub sq_psn: u32,
    /// Whether the QP is in RTS.
    pub can_send: bool,
}

/// The datagram of the oldest send WQE.
pub struct Outbound {
    /// Its header, which is valid.
    pub header: Header,
    /// The length of its payload.
    pub len: usize,
    work: SendWork,
}

/// Why a datagram was not delivered.
#[derive(Debug)]
pub enum ReceiveError {
    /// The datagram is not deliverable, and the QP continues.
    Dropped(DatagramDrop),
    /// The QP has entered the error state.
    Failed(QpError),
}

/// A UD QP in RTR, RTS or the error state.
#[derive(Debug)]
pub struct UdQp {
    qp: QueuePair,
    receives: ReceiveAllocator,
    attributes: UdAttributes,
    sent_count: u32,
    /// Whether it has ever entered the send queue error (SQE) state.
    has_halted: bool,
}

impl UdQp {
    /// Opens the rings of `spec`.
    pub fn new(spec: QpSpec, attributes: UdAttributes) -> Self {
        let qp = QueuePair::new(spec);
        Self {
            receives: ReceiveAllocator::new(&qp),
            qp,
            attributes,
            sent_count: 0,
            has_halted: false,
        }
    }

    /// The transport-independent state.
    #[inline]
    pub fn queue_pair(&self) -> &QueuePair {
        &self.qp
    }

    /// The transport-independent state, for flushing.
    pub fn queue_pair_mut(&mut self) -> &mut QueuePair {
        &mut self.qp
    }

    /// Replaces its attributes.
    pub fn set_attributes(&mut self, attributes: UdAttributes) {
        self.attributes = attributes;
    }

    /// Whether [`Self::load_next`] would find a WQE.
    #[inline]
    pub fn has_new_work(&self) -> bool {
        let queue = self.qp.send_queue();
        queue.is_posted(queue.oldest()) && self.attributes.can_send && !self.qp.is_in_error_state()
    }

    /// Returns the datagram of the oldest send WQE, and copies its payload to the start of `buffer`.
    /// The WQE stays in the queue until [`Self::complete_send`]. An invalid WQE completes in error,
    /// and moves the QP to the SQE state.
    #[inline]
    pub fn load_next(
        &mut self,
        context: &mut EngineContext,
        port: &PortParams,
        buffer: &mut [u8; MAX_PAYLOAD_LEN],
    ) -> Result<Option<Outbound>, QpError> {
        if !self.has_new_work() || self.has_halted && self.qp.try_flush_halted_send(context) {
            return Ok(None);
        }
        (self.load_oldest(context, port, buffer).map(Some))
            .or_else(|error| self.handle_wqe_error(context, error).map(|()| None))
    }

    #[cold]
    fn handle_wqe_error(
        &mut self,
        context: &mut EngineContext,
        error: QpError,
    ) -> Result<(), QpError> {
        self.has_halted = true;
        match self.qp.try_halt_send_queue(context, error) {
            true => Ok(()),
            false => Err(self.fail(context, error)),
        }
    }

    #[inline(always)]
    fn load_oldest(
        &self,
        context: &EngineContext,
        port: &PortParams,
        buffer: &mut [u8; MAX_PAYLOAD_LEN],
    ) -> Result<Outbound, QpError> {
        let index = self.qp.send_queue().oldest();
        let wqe = self.qp.reload_send_wqe(index)?;
        let (work, len, mtu) = (wqe.work, wqe.len, port.mtu);
        let to_error = |error: WqeError| error.with_wr_id(work.wr_id);
        let immediate = match work.op {
            SendOp::Send => None,
            SendOp::SendImmediate(value) => Some(value as u32),
            _ => return Err(to_error(WqeError::Malformed)),
        };
        let payload = (buffer.get_mut(..len as usize).filter(|_| len <= mtu))
            .ok_or(to_error(WqeError::ExceedsMtu { len, mtu }))?;
        if len > 0 {
            (self.qp.memory(context))
                .gather_payload(&mut ReadAhead::default(), &wqe, 0, payload)
                .map_err(to_error)?;
        }
        let destination = self.qp.send_queue().load_ud_destination(index);
        let path = destination.path;
        let header = Header {
            source: port.select_source(path.source_index, path.address),
            destination: path.address,
            source_qp: self.qp.spec().id,
            destination_qp: destination.qp,
            qkey: match destination.qkey & CONTROLLED_QKEY {
                0 => destination.qkey,
                _ => self.attributes.qkey,
            },
            psn: self.attributes.sq_psn.wrapping_add(self.sent_count),
            immediate,
            is_solicited: work.flags.contains(SendFlags::SOLICITED),
            traffic_class: path.traffic_class,
            hop_limit: match path.hop_limit {
                0 => DEFAULT_HOP_LIMIT,
                hop_limit => hop_limit,
            },
            flow_label: path.flow_label,
        };
        Ok(Outbound {
            header,
            len: payload.len(),
            work,
        })
    }

    /// Completes the WQE of `outbound`, which has been sent or dropped. An error fails the QP.
    #[inline]
    pub fn complete_send(
        &mut self,
        context: &mut EngineContext,
        outbound: &Outbound,
    ) -> Result<(), QpError> {
        self.sent_count = self.sent_count.wrapping_add(1);
        count_datagram(&mut context.counters.sent, outbound.len);
        (self
            .qp
            .complete_send(context, &outbound.work, outbound.len as u32))
        .map_err(|error| self.fail(context, error))
    }

    /// Places a datagram and its GRH in the next receive WQE, and completes that.
    #[inline]
    pub fn receive(
        &mut self,
        context: &mut EngineContext,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), ReceiveError> {
        if self.qp.is_in_error_state() {
            return Err(ReceiveError::Dropped(DatagramDrop::NoQp));
        }
        if header.qkey != self.attributes.qkey {
            return Err(ReceiveError::Dropped(DatagramDrop::Qkey));
        }
        match self.place_datagram(context, header, payload) {
            Ok(result) => result.map_err(ReceiveError::Dropped),
            Err(error) => Err(ReceiveError::Failed(self.fail(context, error))),
        }
    }

    #[inline(always)]
    fn place_datagram(
        &mut self,
        context: &mut EngineContext,
        header: &Header,
        payload: &[u8],
    ) -> Result<Result<(), DatagramDrop>, QpError> {
        let Some(wqe) = self.receives.claim_wqe(context, &self.qp)? else {
            return Ok(Err(DatagramDrop::NoReceive));
        };
        let mut buffer = ReceiveBuffer::new(wqe);
        let wr_id = buffer.wr_id();
        // Any host can send a long datagram, so it fails only the WQE.
        let Ok(len) = buffer.check_bounds(0, GRH_LEN + payload.len()) else {
            let cqe = Completion::new(
                wr_id,
                self.qp.spec().id,
                Opcode::Receive,
                Status::LocalLength,
                0,
            );
            self.qp.complete_receive(context, &cqe)?;
            return Ok(Err(DatagramDrop::TooLong));
        };
        let memory = self.qp.memory(context);
        let grh = header.to_grh(packet::get_udp_len(header, payload.len()));
        (buffer.store_segment(memory, 0, &grh, true))
            .and_then(|()| buffer.store_segment(memory, GRH_LEN as u32, payload, true))
            .inspect_err(|_| {
                self.qp
                    .fail_receive(context, wr_id, Status::LocalProtection)
            })?;
        count_datagram(&mut context.counters.received, payload.len());
        let cqe = Completion {
            solicited: header.is_solicited,
            extra: Extra::Datagram {
                source_qp: header.source_qp,
                immediate: header.immediate,
            },
            ..Completion::new(
                wr_id,
                self.qp.spec().id,
                Opcode::Receive,
                Status::Success,
                len,
            )
        };
        self.qp.complete_receive(context, &cqe).map(Ok)
    }

    /// Moves the QP to the error state, and returns `error`.
    #[cold]
    pub fn fail(&mut self, context: &mut EngineContext, error: QpError) -> QpError {
        let index = self.qp.send_queue().oldest();
        let failed_wqe = error
            .send_status()
            .map(|status| FailedWqe { index, status });
        self.qp.fail_and_flush(context, failed_wqe);
        let failure = match error {
            QpError::CqOverflow(_) | QpError::SrqHardLimit(_) => QpFailure::Fatal,
            _ => QpFailure::Reported,
        };
        self.qp.raise_event(context, QpEvent::Failed(failure));
        error
    }
}

#[inline(always)]
fn count_datagram(traffic: &mut Traffic, payload_len: usize) {
    traffic.sends += 1;
    traffic.datagrams += 1;
    traffic.payload_bytes += payload_len as u64;
}
