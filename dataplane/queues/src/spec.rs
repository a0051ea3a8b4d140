//! The description of a QP that the control plane passes to a shard.

use std::sync::Arc;

use crate::{
    Access, AccessContext, AppId, CqProducer, Instrumentation, PdId, QpId, QpType, RqConsumer,
    SqHandle, SrqId, XrcSrqTable,
};

/// The attributes and queues that a shard needs to execute a QP.
#[derive(Clone, Debug)]
pub struct QpSpec {
    /// The QP number.
    pub id: QpId,
    /// The transport service.
    pub qp_type: QpType,
    /// The application that owns the QP.
    pub app: AppId,
    /// The QP's PD.
    pub pd: PdId,
    /// The remote operations that the QP permits (`qp_access_flags`).
    pub access: Access,
    /// Whether every send WQE generates a CQE (`sq_sig_all`).
    pub signal_all: bool,
    /// Whether to reject operations that a hardware iWARP adapter would reject.
    pub strict: bool,
    /// Present if the application has requested it.
    pub instrumentation: Option<Arc<Instrumentation>>,
    /// The SQ.
    pub send: SqHandle,
    /// The RQ or SRQ.
    pub receive: RqConsumer,
    /// The per-QP limits, if `receive` is an SRQ.
    pub shared: Option<SharedLimits>,
    /// The SRQs from which an XRC receive QP selects.
    pub xrc_srqs: Option<XrcSrqTable>,
    /// The CQ for send WQEs.
    pub send_cq: CqProducer,
    /// The CQ for receive WQEs.
    pub receive_cq: CqProducer,
    /// The QP's slot index in the application's doorbells.
    pub doorbell: u32,
}

impl QpSpec {
    /// Returns the PD and QP number that memory accesses are checked against.
    #[inline]
    pub fn access_context(&self) -> AccessContext {
        AccessContext {
            pd: self.pd,
            qp: self.id,
        }
    }
}

/// Limits on the number of SRQ WQEs that one QP may hold at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SharedLimits {
    /// The SRQ.
    pub srq: SrqId,
    /// Exceeding this limit terminates the stream.
    pub hard: Option<u32>,
    /// Exceeding this limit raises an asynchronous event.
    pub soft: Option<u32>,
}
