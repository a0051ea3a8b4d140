//! The UD QPs of a shard.

use std::collections::BTreeMap;

use rnic_queues::{QpId, QpSpec};
use rnic_roce::{Header, UdAttributes};
use rnic_stats::DatagramDrop;

use super::{Disposition, drop_datagram};
use crate::context::ShardContext;
use crate::scheduler::{EntryIndex, Scheduler};
use crate::transport::Transport;
use crate::ud_transport::UdTransport;

/// The scheduler entry of each UD QP.
#[derive(Default)]
pub(crate) struct QpTable(BTreeMap<QpId, EntryIndex>);

impl QpTable {
    #[inline]
    fn find<'a, L>(
        &self,
        scheduler: &'a mut Scheduler<Transport<L>>,
        id: QpId,
    ) -> Option<(EntryIndex, &'a mut UdTransport)> {
        let index = *self.0.get(&id)?;
        match &mut scheduler[index] {
            Transport::Ud(transport) => Some((index, transport)),
            Transport::Iwarp(..) | Transport::Socket(..) => None,
        }
    }

    /// Adds a QP, or updates its attributes.
    pub fn open<L>(
        &mut self,
        scheduler: &mut Scheduler<Transport<L>>,
        cx: &mut ShardContext,
        spec: QpSpec,
        attributes: UdAttributes,
    ) {
        if let Some((index, transport)) = self.find(scheduler, spec.id) {
            transport.set_attributes(attributes);
            return scheduler.schedule(index);
        }
        spec.send.enable_doorbell(cx.shard_index());
        let index = scheduler.get_vacant_index();
        cx.qps_mut().insert_scheduled(&spec, index);
        self.0.insert(spec.id, index);
        scheduler.insert(Transport::Ud(UdTransport::new(spec, attributes)));
    }

    /// Moves a QP to the error state. Returns false if it is not in this table.
    pub fn set_error<L>(
        &mut self,
        scheduler: &mut Scheduler<Transport<L>>,
        cx: &mut ShardContext,
        id: QpId,
    ) -> bool {
        let Some((_, transport)) = self.find(scheduler, id) else {
            return false;
        };
        transport.set_error_state(cx);
        true
    }

    /// Removes a QP's scheduler entry, if it is in this table.
    pub fn remove<L>(&mut self, scheduler: &mut Scheduler<Transport<L>>, id: QpId) {
        if let Some(index) = self.0.remove(&id) {
            scheduler.remove(index);
        }
    }

    /// Delivers a datagram to its destination QP. It is never blocked unless `can_wait` is true.
    #[inline]
    pub(super) fn deliver<L>(
        &self,
        scheduler: &mut Scheduler<Transport<L>>,
        cx: &mut ShardContext,
        header: &Header,
        payload: &[u8],
        can_wait: bool,
    ) -> Disposition {
        let Some((_, transport)) = self.find(scheduler, header.destination_qp) else {
            return drop_datagram(cx, DatagramDrop::NoQp);
        };
        match transport.receive(cx, header, payload) {
            Ok(()) => Disposition::Consumed,
            Err(DatagramDrop::NoReceive)
                if can_wait && transport.should_wait_for_receive(cx.now()) =>
            {
                Disposition::Blocked
            }
            Err(cause) => drop_datagram(cx, cause),
        }
    }
}
