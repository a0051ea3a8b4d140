//! CM events, which the program holds from `rdma_get_cm_event` to `rdma_ack_cm_event`.

use std::ffi::c_int;
use std::ptr;

use rnic_api::raw::{Endpoint, PeerParams};

use crate::call::{self, Result};
use crate::object::{Object, Owned, UnackedEvents, field};
use crate::sys::*;

pub const RDMA_CM_EVENT_USER: rdma_cm_event_type = 18;

/// The values of an `RDMA_CM_EVENT_USER` that is queued on its id's channel.
pub struct UserEvent {
    pub status: c_int,
    pub arg: u64,
}

pub struct EventState {
    /// librdmacm pads private data with zeroes, and programs read past its length.
    private_data: [u8; 256],
    unacknowledged: UnackedEvents,
}

pub type CmEvent = Object<rdma_cm_event, EventState>;

impl CmEvent {
    /// Creates an event for `id`, which counts in `unacknowledged` until `rdma_ack_cm_event`.
    pub(super) fn new<'a>(
        id: *mut rdma_cm_id,
        unacknowledged: &UnackedEvents,
        event: rdma_cm_event_type,
        errno: c_int,
        peer: Option<&PeerParams>,
    ) -> &'a Self {
        let data = peer.map_or(&[][..], |peer| &peer.private_data);
        let to_u8 = |count: usize| u8::try_from(count).unwrap_or(u8::MAX);
        let c = rdma_cm_event {
            id,
            event,
            status: -errno,
            ..Default::default()
        };
        unacknowledged.add();
        let state = EventState {
            private_data: std::array::from_fn(|index| data.get(index).copied().unwrap_or(0)),
            unacknowledged: unacknowledged.clone(),
        };
        let event = Self::create(c, state);
        let conn = rdma_conn_param {
            private_data: match data {
                [] => ptr::null(),
                _ => event.private_data.as_ptr().cast(),
            },
            private_data_len: to_u8(data.len()),
            // Our `responder_resources` (IRD) matches the peer's ORD, and our `initiator_depth` its
            // IRD.
            responder_resources: peer.map_or(0, |peer| to_u8(peer.ord.into())),
            initiator_depth: peer.map_or(0, |peer| to_u8(peer.ird.into())),
            ..Default::default()
        };
        field!(event, param.conn).set(conn);
        event
    }
}

/// Queues a locally generated event on the channel of `endpoint`.
pub fn post_local_event(
    endpoint: &Endpoint,
    event: rdma_cm_event_type,
    errno: c_int,
) -> Result<()> {
    Ok(endpoint.note(encode_note(event, errno))?)
}

/// Makes `endpoint` receive one `RDMA_CM_EVENT_DEVICE_REMOVAL` when the RNIC stops.
pub fn subscribe_to_removal(endpoint: &Endpoint) {
    endpoint.set_stop_note(encode_note(RDMA_CM_EVENT_DEVICE_REMOVAL, 0));
}

pub fn encode_note(event: rdma_cm_event_type, errno: c_int) -> u32 {
    event << 16 | errno as u32
}

#[unsafe(no_mangle)]
pub extern "C" fn rdma_ack_cm_event(event: Owned<CmEvent>) -> c_int {
    call::return_minus_one("rdma_ack_cm_event", || {
        event.get()?.unacknowledged.acknowledge(1);
        event.free();
        Ok(())
    })
}
