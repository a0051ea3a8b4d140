//! The control plane's record of a QP: its attributes, its state and its shard.

use rnic_protocol::{QpChange, QpLayout, QpReport, QpState, QpStatus, QpWait, Result};
use rnic_qp::RcRetryAttributes;
use rnic_queues::{Access, QpSpec, QpType};
use rnic_roce::UdAttributes;

use rnic_protocol::checks::require;

use crate::shards::ShardId;

pub(crate) struct Qp {
    spec: QpSpec,
    state: QpState,
    ird: u16,
    ord: u16,
    retry_attributes: RcRetryAttributes,
    ud_attributes: UdAttributes,
    /// The shard that may be accessing the QP's rings.
    shard: Option<ShardId>,
    error: Option<String>,
    /// Whether the application moved the QP to `Closing`, and so expects `QpEvent::Drained`.
    is_draining: bool,
}

impl Qp {
    pub(super) fn new(spec: QpSpec, state: QpState) -> Self {
        Self {
            spec,
            state,
            ird: 0,
            ord: 0,
            retry_attributes: RcRetryAttributes::default(),
            ud_attributes: UdAttributes::default(),
            shard: None,
            error: None,
            is_draining: false,
        }
    }

    pub fn spec(&self) -> &QpSpec {
        &self.spec
    }

    pub fn state(&self) -> QpState {
        self.state
    }

    pub fn ird(&self) -> u16 {
        self.ird
    }

    pub fn ord(&self) -> u16 {
        self.ord
    }

    pub fn retry_attributes(&self) -> RcRetryAttributes {
        self.retry_attributes
    }

    /// Returns the attributes of a UD QP that a shard must run: one in RTR or RTS.
    pub fn get_ud_attributes(&self) -> Option<UdAttributes> {
        let can_send = self.state == QpState::ReadyToSend;
        (self.spec.qp_type == QpType::Ud && (can_send || self.state == QpState::ReadyToReceive))
            .then_some(UdAttributes {
                can_send,
                ..self.ud_attributes
            })
    }

    pub fn shard(&self) -> Option<ShardId> {
        self.shard
    }

    pub(super) fn get_layout(&self) -> QpLayout {
        let spec = &self.spec;
        QpLayout {
            id: spec.id,
            send: spec.send.layout(),
            receive: spec.shared.is_none().then(|| spec.receive.layout()),
            doorbell: spec.doorbell,
        }
    }

    pub fn get_status(&self) -> QpStatus {
        QpStatus {
            state: self.state,
            access: self.spec.access,
            ird: self.ird,
            ord: self.ord,
            error: self.error.clone(),
        }
    }

    /// Reads the QP's rings. `setup_wait` is what the setup of its connection waits for.
    pub fn create_report(&self, setup_wait: Option<QpWait>) -> QpReport {
        let QpSpec { send, receive, .. } = &self.spec;
        let sends = send.count_unretired();
        let waiting_for = match self.state {
            QpState::Reset | QpState::Error => None,
            _ if setup_wait.is_some() => setup_wait,
            _ if send.has_receive_wait(receive) => Some(QpWait::Receive),
            _ if send.has_rnr_nak() => Some(QpWait::PeerReceive),
            _ => (sends > 0).then_some(QpWait::Response),
        };
        QpReport {
            qp: self.spec.id,
            app: self.spec.app,
            state: self.state,
            sends,
            send_capacity: send.layout().depth,
            receives: receive.count_unclaimed(),
            receive_capacity: receive.depth(),
            send_cq_entries: self.spec.send_cq.count_unpolled(),
            receive_cq_entries: self.spec.receive_cq.count_unpolled(),
            waiting_for,
        }
    }

    /// Records that `shard` runs the QP, and returns the spec to send to it.
    pub fn assign_shard(&mut self, shard: ShardId) -> QpSpec {
        self.shard = Some(shard);
        self.spec.clone()
    }

    pub fn take_shard(&mut self) -> Option<ShardId> {
        self.shard.take()
    }

    pub fn set_error(&mut self, message: Option<String>) {
        self.error = message;
    }

    /// Checks a state transition that the application requests.
    pub fn check_transition(&self, next: QpState, is_out_of_band: bool) -> Result<()> {
        use QpState::{Closing, Error, Init, ReadyToReceive, ReadyToSend, Reset};
        let is_allowed = match (self.state, next) {
            (_, Reset | Error) | (Reset | Init, Init) | (Init, ReadyToReceive) => true,
            (ReadyToReceive | ReadyToSend, ReadyToSend) => true,
            (ReadyToSend | Closing | Error, Closing) => {
                !is_out_of_band && self.spec.qp_type != QpType::Ud
            }
            _ => false,
        };
        let (id, state) = (self.spec.id, self.state);
        require(
            is_allowed,
            format_args!("QP {id}: invalid state transition from {state:?} to {next:?}"),
        )
    }

    pub(super) fn replace_state(&mut self, next: QpState) -> QpState {
        std::mem::replace(&mut self.state, next)
    }

    /// Applies the attributes in `change`, and a transition to Init, RTR or RTS. The other
    /// transitions involve the QP's shard and connection.
    pub fn apply_change(&mut self, change: &QpChange) {
        use QpState::{Init, ReadyToReceive, ReadyToSend};
        if let Some(state @ (Init | ReadyToReceive | ReadyToSend)) = change.state {
            self.state = state;
        }
        // This transition ends the SQE state.
        if change.state == Some(ReadyToSend) && matches!(self.spec.qp_type, QpType::Ud | QpType::Uc)
        {
            self.error = None;
        }
        self.spec.access = change.access.unwrap_or(self.spec.access);
        self.ird = change.ird.unwrap_or(self.ird);
        self.ord = change.ord.unwrap_or(self.ord);
        let ud = &mut self.ud_attributes;
        (ud.qkey, ud.sq_psn) = (
            change.qkey.unwrap_or(ud.qkey),
            change.sq_psn.unwrap_or(ud.sq_psn),
        );
        let old = self.retry_attributes;
        self.retry_attributes = RcRetryAttributes {
            rnr_retry: change.rnr_retry.unwrap_or(old.rnr_retry),
            min_rnr_timer: change.min_rnr_timer.unwrap_or(old.min_rnr_timer),
            timeout: change.timeout.unwrap_or(old.timeout),
            retry_cnt: change.retry_count.unwrap_or(old.retry_cnt),
        };
    }

    /// Moves the QP to RTS with the negotiated IRD and ORD, as rdma_cm does.
    pub fn mark_established(&mut self, ird: u16, ord: u16) {
        (self.ird, self.ord) = (ird, ord);
        if matches!(self.state, QpState::Init | QpState::ReadyToReceive) {
            self.state = QpState::ReadyToSend;
        }
    }

    pub fn start_draining(&mut self) {
        (self.state, self.is_draining) = (QpState::Closing, true);
    }

    /// Returns whether the QP was draining.
    pub fn finish_draining(&mut self) -> bool {
        std::mem::take(&mut self.is_draining)
    }

    /// Restores the attributes of a new QP in the reset state.
    pub fn reset(&mut self) {
        let spec = QpSpec {
            access: Access::empty(),
            ..self.spec.clone()
        };
        *self = Self::new(spec, QpState::Reset);
    }
}
