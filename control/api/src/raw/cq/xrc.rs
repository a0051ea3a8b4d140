//! The XRC SRQs that complete in a CQ. Their CQEs have a tag beside the QP number.

use std::num::NonZeroU8;

use rnic_queues::{QpId, ReceiveSlots};
use slab::Slab;

/// Indexed by tag, minus 1.
#[derive(Default)]
pub(super) struct XrcSrqs(Slab<Option<ReceiveSlots>>);

fn get_index(tag: NonZeroU8) -> usize {
    usize::from(tag.get() - 1)
}

impl XrcSrqs {
    /// Returns an unused tag, if there is one.
    pub fn reserve_tag(&mut self) -> Option<NonZeroU8> {
        let entry = self.0.vacant_entry();
        let tag = NonZeroU8::new(u8::try_from(entry.key() + 1).ok()?)?;
        entry.insert(None);
        Some(tag)
    }

    pub fn set_slots(&mut self, tag: NonZeroU8, slots: ReceiveSlots) {
        self.0[get_index(tag)] = Some(slots);
    }

    pub fn free_tag(&mut self, tag: NonZeroU8) {
        self.0.remove(get_index(tag));
    }

    /// Releases the SRQ slot of a CQE whose QP field is `tagged_qp`, and returns the QP number.
    #[inline(never)]
    pub fn release_slot(&self, tagged_qp: QpId) -> QpId {
        let (qp, tag) = tagged_qp.split_tag();
        if let Some(Some(slots)) = tag.and_then(|tag| self.0.get(get_index(tag))) {
            slots.release_shared(1);
        }
        qp
    }
}
