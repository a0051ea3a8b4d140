//! Regions whose memory the program may unmap or protect while they are registered.

use std::ops::Range;
use std::sync::Arc;

use rnic_protocol::Result;
use rnic_queues::{DeniedAccess, GuardControl, GuardLayout, PageState};

use super::client::Client;

/// Blocks the RNIC's access to pages of one MR. See
/// [`Pd::register_guarded`](super::Pd::register_guarded).
///
/// The caller serializes its calls. None allocates, so that they can be made from inside `malloc`.
pub struct RegionGuard {
    control: GuardControl,
    client: Arc<Client>,
}

impl RegionGuard {
    pub(super) fn new(client: &Arc<Client>, layout: GuardLayout) -> Result<Self> {
        Ok(Self {
            control: GuardControl::new(client.control.guard_heap(), layout)?,
            client: client.clone(),
        })
    }

    /// Restricts the pages that overlap `addresses` to `state`. When it returns, no access that
    /// `state` forbids is in progress, and later ones fail with a protection error.
    pub fn restrict_pages(&self, addresses: Range<usize>, state: PageState) {
        self.control.restrict_pages(addresses, state);
        self.control
            .wait_for_accesses(|| self.client.dispatcher.is_stopped());
    }

    /// Relaxes the pages that overlap `addresses` to `state`, except those that were unmapped.
    pub fn relax_pages(&self, addresses: Range<usize>, state: PageState) {
        self.control.relax_pages(addresses, state);
    }

    /// Whether it is open, and no page has been unmapped.
    pub fn is_mapped(&self) -> bool {
        self.control.is_mapped()
    }

    /// Returns the last access that has failed because its page was unmapped.
    pub fn get_denied_access(&self) -> Option<DeniedAccess> {
        self.control.get_denied_access()
    }

    /// Refuses all later accesses. Call it before the region is dropped or replaced, if the guard
    /// may be used after that.
    pub fn close(&self) {
        self.control.close();
    }
}
