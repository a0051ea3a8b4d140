//! `rdma_write_cm_event`, from rdma-core 60 and later.

use std::ffi::c_int;

use super::event::{self, RDMA_CM_EVENT_USER, UserEvent};
use super::id::Id;
use crate::call::{self, require};

use crate::sys::rdma_cm_event_type;

#[unsafe(no_mangle)]
extern "C" fn rdma_write_cm_event(
    id: &Id,
    event_type: rdma_cm_event_type,
    status: c_int,
    arg: u64,
) -> c_int {
    call::return_minus_one("rdma_write_cm_event", || {
        require(
            event_type == RDMA_CM_EVENT_USER,
            format_args!("event is {event_type}, and must be RDMA_CM_EVENT_USER"),
        )?;
        let user_event = UserEvent { status, arg };
        id.connection.lock().user_events.push_back(user_event);
        event::post_local_event(&id.endpoint, RDMA_CM_EVENT_USER, 0)
    })
}
