//! QP attributes, states and events.

use std::net::IpAddr;
use std::num::NonZeroU8;

use rnic_queues::{
    Access, CqId, CqProducer, PdId, QpId, QpType, ReceiveLayout, RqConsumer, SendLayout,
    SharedLimits, SrqId, XrcSrq,
};
use serde::{Deserialize, Serialize};

/// The queue sizes of a QP, as in `ibv_qp_cap`. The actual sizes may exceed the requested ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capacity {
    /// The maximum number of outstanding send work requests (`max_send_wr`).
    pub sends: u32,
    /// The maximum number of outstanding receive work requests (`max_recv_wr`).
    pub receives: u32,
    /// The maximum number of SGEs in a send work request (`max_send_sge`).
    pub send_sges: u32,
    /// The maximum number of SGEs in a receive work request (`max_recv_sge`).
    pub receive_sges: u32,
    /// The maximum inline payload in bytes (`max_inline_data`).
    pub inline: u32,
}

impl Default for Capacity {
    fn default() -> Self {
        Self {
            sends: 16,
            receives: 16,
            send_sges: 1,
            receive_sges: 1,
            inline: 0,
        }
    }
}

/// The attributes of a QP that is to be created.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QpInitAttributes {
    /// The transport service.
    pub qp_type: QpType,
    /// The PD.
    pub pd: PdId,
    /// The CQ of the send queue.
    pub send_cq: CqId,
    /// The CQ of the receive queue.
    pub receive_cq: CqId,
    /// The SRQ to use instead of a receive queue.
    pub srq: Option<SrqId>,
    /// The connection is terminated if the QP holds more SRQ WQEs than this.
    pub shared_hard_limit: Option<u32>,
    /// [`QpEvent::ReceiveLimit`] is raised if the QP holds more SRQ WQEs than this.
    pub shared_soft_limit: Option<u32>,
    /// The queue sizes.
    pub capacity: Capacity,
    /// Whether every send work request generates a CQE (`sq_sig_all`).
    pub signal_all: bool,
    /// [`QpState::Init`], with all remote access flags, or [`QpState::Reset`], with none.
    pub initial: QpState,
}

impl QpInitAttributes {
    /// The QP's limits on its SRQ, if it has one.
    pub fn get_shared_limits(&self) -> Option<SharedLimits> {
        let (hard, soft) = (self.shared_hard_limit, self.shared_soft_limit);
        self.srq.map(|srq| SharedLimits { srq, hard, soft })
    }
}

/// The attributes of an XRC SRQ that is to be created.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct XrcSrqAttributes {
    /// The PD of its buffers.
    pub pd: PdId,
    /// The minimum number of WQEs.
    pub depth: u32,
    /// The maximum number of SGEs in a WQE.
    pub sges: u32,
    /// Its XRC domain: the PD of the QPs that may use it.
    pub domain: PdId,
    /// The CQ for its WQEs.
    pub cq: CqId,
    /// Identifies it in the CQEs of `cq`.
    pub cqe_tag: NonZeroU8,
}

impl XrcSrqAttributes {
    /// Returns the SRQ as a shard uses it.
    pub fn to_xrc_srq(&self, consumer: RqConsumer, cq: CqProducer) -> XrcSrq {
        XrcSrq {
            domain: self.domain,
            pd: self.pd,
            consumer,
            cq,
            cqe_tag: self.cqe_tag,
        }
    }
}

/// The location of a QP's rings in the queue heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QpLayout {
    /// The QP number.
    pub id: QpId,
    /// The send queue.
    pub send: SendLayout,
    /// The receive queue, or `None` with an SRQ.
    pub receive: Option<ReceiveLayout>,
    /// The QP's slot index in the doorbells.
    pub doorbell: u32,
}

/// The state of a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum QpState {
    /// RESET: the queues are empty.
    Reset,
    /// INIT: the QP can be connected. Posted work is not processed yet.
    Init,
    /// RTR: the QP receives once it is connected.
    ReadyToReceive,
    /// RTS: the QP is connected, or its out-of-band connection is being set up.
    ReadyToSend,
    /// SQD: the QP completes its posted work, and then closes its connection.
    Closing,
    /// ERR: all work is flushed. A QP enters this state when its connection closes.
    Error,
}

/// The remote QP of an out-of-band connection, which is set up without rdma_cm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HandPeer {
    /// The remote RNIC's address, or `None` for this RNIC.
    pub address: Option<IpAddr>,
    /// The local address that the remote QP names as its destination. `None` selects it by route.
    pub source: Option<IpAddr>,
    /// The remote QP number (`dest_qp_num`).
    pub qp: QpId,
}

/// The QP attributes to modify. The RNR and retry attributes are for out-of-band connections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QpChange {
    /// The next state.
    pub state: Option<QpState>,
    /// The remote access flags (`qp_access_flags`).
    pub access: Option<Access>,
    /// The IRD (`max_dest_rd_atomic`). Fixed once the QP is connected.
    pub ird: Option<u16>,
    /// The ORD (`max_rd_atomic`).
    pub ord: Option<u16>,
    /// Starts an out-of-band connection. Valid only in the transition to
    /// [`QpState::ReadyToReceive`].
    pub peer: Option<HandPeer>,
    /// With `peer`: the IP traffic class, whose upper six bits are the DSCP of the QP's packets.
    pub traffic_class: u8,
    /// The encoded delay before the peer retries after an RNR NAK.
    pub min_rnr_timer: Option<u8>,
    /// The number of retries after an RNR NAK. 7 is infinite.
    pub rnr_retry: Option<u8>,
    /// The ACK timeout is 4.096 µs times 2 to this power. 0 is infinite.
    pub timeout: Option<u8>,
    /// The number of retries after an ACK timeout (`retry_cnt`).
    pub retry_count: Option<u8>,
    /// The Q_Key of a UD QP. Only the user who runs the RNIC may set its high bit.
    pub qkey: Option<u32>,
    /// The first PSN that a UD QP sends.
    pub sq_psn: Option<u32>,
}

/// The current state and attributes of a QP.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QpStatus {
    /// The state.
    pub state: QpState,
    /// The remote access flags.
    pub access: Access,
    /// The IRD: the maximum number of inbound Reads and atomics.
    pub ird: u16,
    /// The ORD: the maximum number of outstanding outbound Reads and atomics.
    pub ord: u16,
    /// The reason that the QP failed. `None` if it has not, or if an application requested the
    /// close.
    pub error: Option<String>,
}

/// An asynchronous event of a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum QpEvent {
    /// The QP has failed (`IBV_EVENT_QP_FATAL`).
    Fatal,
    /// The QP has failed on a memory access violation (`IBV_EVENT_QP_ACCESS_ERR`).
    AccessError,
    /// The QP has failed on an invalid request from the peer (`IBV_EVENT_QP_REQ_ERR`).
    RequestError,
    /// The send queue has drained after a transition to [`QpState::Closing`]
    /// (`IBV_EVENT_SQ_DRAINED`).
    Drained,
    /// The QP will consume no more WQEs from its SRQ (`IBV_EVENT_QP_LAST_WQE_REACHED`).
    LastReceive,
    /// The QP holds more SRQ WQEs than its soft limit.
    ReceiveLimit,
}
