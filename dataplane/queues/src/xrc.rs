//! The SRQs of an application's XRC domains, which its XRC receive QPs look up by number.

use std::collections::HashMap;
use std::num::NonZeroU8;
use std::sync::Arc;

use parking_lot::RwLock;

use crate::{CqProducer, PdId, QpId, RqConsumer, SrqId};

/// The bits of a QP number. The others of a CQE's field hold an [`XrcSrq::cqe_tag`].
const QP_NUMBER_BITS: u32 = 24;

/// What an XRC receive QP needs to execute the requests for one SRQ.
#[derive(Clone, Debug)]
pub struct XrcSrq {
    /// Its XRC domain: the PD of the QPs that may use it.
    pub domain: PdId,
    /// The PD of its buffers, and of the MRs that its requests name.
    pub pd: PdId,
    /// Its WQEs.
    pub consumer: RqConsumer,
    /// The CQ for its WQEs.
    pub cq: CqProducer,
    /// Identifies it among the SRQs of `cq`, so that polling a CQE can free the right slot.
    pub cqe_tag: NonZeroU8,
}

/// An application's XRC SRQs. Clones refer to the same table.
#[derive(Clone, Debug, Default)]
pub struct XrcSrqTable(Arc<RwLock<HashMap<SrqId, XrcSrq>>>);

impl XrcSrqTable {
    /// Makes `srq` available as `id`.
    pub fn insert(&self, id: SrqId, srq: XrcSrq) {
        self.0.write().insert(id, srq);
    }

    /// Removes an SRQ. A QP that has selected it still refers to it.
    pub fn remove(&self, id: SrqId) -> Option<XrcSrq> {
        self.0.write().remove(&id)
    }

    /// Whether `id` is an XRC SRQ.
    pub fn contains(&self, id: SrqId) -> bool {
        self.0.read().contains_key(&id)
    }

    /// Returns the SRQ `id`, if it is in `domain`.
    pub fn find(&self, domain: PdId, id: SrqId) -> Option<XrcSrq> {
        (self.0.read().get(&id))
            .filter(|srq| srq.domain == domain)
            .cloned()
    }
}

impl QpId {
    /// Combines this QP number with an [`XrcSrq::cqe_tag`].
    #[must_use]
    pub fn add_tag(self, tag: NonZeroU8) -> Self {
        Self(self.0 | u32::from(tag.get()) << QP_NUMBER_BITS)
    }

    /// Reverses [`add_tag`](Self::add_tag).
    pub fn split_tag(self) -> (Self, Option<NonZeroU8>) {
        let tag = NonZeroU8::new((self.0 >> QP_NUMBER_BITS) as u8);
        (Self(self.0 & ((1 << QP_NUMBER_BITS) - 1)), tag)
    }
}
