//! Turns the RNIC's connection events into CM events, and updates the ids that they concern.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::sync::atomic::Ordering;

use rnic_api::raw::{Endpoint, EndpointId, Event, Failure, PeerParams};

use super::channel::EventChannel;
use super::datagram;
use super::event::{CmEvent, RDMA_CM_EVENT_USER, UserEvent, encode_note};
use super::id::{IDS, Id, Phase};
use crate::call::{self, Error, Result, log_once};
use crate::device;
use crate::object::{Owned, field};
use crate::process::Process;
use crate::qp::QPS;
use crate::sys::*;

/// Runs the entry point `name`. On a synchronous id, it then waits for the operation's event.
pub fn run_operation(id: &Id, name: &str, call: impl FnOnce() -> Result<()>) -> c_int {
    match call::return_minus_one(name, call) {
        0 => wait_if_synchronous(id, name),
        failed => failed,
    }
}

fn wait_if_synchronous(id: &Id, name: &str) -> c_int {
    if !id.is_synchronous() {
        return 0;
    }
    id.release_event();
    let Some(event) = wait_for_sync_event(id.channel(), name) else {
        return -1;
    };
    field!(id, id.event).set(event.as_c());
    match field!(event, status).get() {
        0 => 0,
        // The status of a SIDR reply.
        1.. => call::return_minus_one(name, || Err(Error::silent(libc::ECONNREFUSED))),
        status => call::return_minus_one(name, || Err(Error::silent(-status))),
    }
}

/// Waits for the event of a synchronous call. Fails with `ENODEV` if the device is removed.
pub fn wait_for_sync_event<'a>(channel: &EventChannel, name: &str) -> Option<&'a CmEvent> {
    channel.wait_for_event(name, |process, event| match event {
        Event::Note { token, .. } if token == encode_note(RDMA_CM_EVENT_DEVICE_REMOVAL, 0) => {
            Err(Error::new(libc::ENODEV, "the RNIC has stopped"))
        }
        event => translate_event(process, event),
    })
}

fn translate_event<'a>(process: &'static Process, event: Event) -> Result<Option<&'a CmEvent>> {
    let ids = IDS.get(process);
    match event {
        Event::Request {
            listener,
            endpoint,
            local,
            remote,
            peer,
            ..
        } => return handle_request(process, listener, endpoint, [local, remote], &peer),
        Event::Established {
            endpoint,
            local,
            remote,
            peer,
        } => ids.with(endpoint, |id| {
            handle_established(id, [local, remote], &peer)
        }),
        Event::ServiceResolved {
            endpoint,
            qp,
            qkey,
            private_data,
        } => ids.with(endpoint, |id| {
            Ok(datagram::handle_resolved(id, qp, qkey, private_data))
        }),
        Event::Failed { endpoint, failure } => ids.with(endpoint, |id| match id.is_udp() {
            true => Ok(datagram::handle_failure(id, &failure)),
            false => Ok(handle_failure(id, &failure)),
        }),
        Event::Note { endpoint, token } if token >> 16 == RDMA_CM_EVENT_MULTICAST_JOIN => ids
            .with(endpoint, datagram::take_join_event)
            .flatten()
            .map(Ok),
        Event::Disconnected { endpoint, error } => ids.with(endpoint, |id| {
            mark_closed(id, error);
            Ok(id.create_event(RDMA_CM_EVENT_DISCONNECTED, 0, None))
        }),
        Event::Note { endpoint, token } if token >> 16 == RDMA_CM_EVENT_USER => {
            ids.with(endpoint, take_user_event).flatten().map(Ok)
        }
        Event::Note { endpoint, token } => ids.with(endpoint, |id| {
            Ok(id.create_event(token >> 16, (token as u16).into(), None))
        }),
        _ => None,
    }
    .transpose()
}

fn handle_request<'a>(
    process: &'static Process,
    listener: EndpointId,
    endpoint: Endpoint,
    [local, remote]: [SocketAddr; 2],
    peer: &PeerParams,
) -> Result<Option<&'a CmEvent>> {
    let listener_fields = IDS.get(process).with(listener, |listener| {
        let channel = (!listener.is_synchronous()).then(|| listener.channel());
        (
            listener.as_id(),
            channel,
            field!(listener, id.context).get(),
            listener.connection.lock().tos,
            field!(listener, id.ps).get(),
        )
    });
    let Some((listen_id, channel, context, tos, port_space)) = listener_fields else {
        return Ok(None);
    };
    let id = Id::with_endpoint(channel, context, port_space, |private_channel| {
        if channel.is_none() {
            endpoint.migrate(&private_channel.channel()?)?;
        }
        Ok(endpoint)
    })?;
    id.set_local_address(local)?;
    id.set_remote_address(remote);
    // As in librdmacm, the event counts against the listener, because programs destroy or migrate the
    // new id before they acknowledge it. A synchronous id stores the event itself, and acknowledges it
    // before either.
    let create_event =
        |holder: &Id| holder.create_event(RDMA_CM_EVENT_CONNECT_REQUEST, 0, Some(peer));
    let event = match channel {
        Some(_) => IDS.get(process).with(listener, create_event),
        None => Some(create_event(id)),
    };
    let Some(event) = event else {
        // SAFETY: the id was created above, and the program has no pointer to it.
        return Id::destroy(unsafe { Owned::new(id.as_c()) }).map(|()| None);
    };
    field!(event, id).set(id.as_id());
    field!(event, listen_id).set(listen_id);
    let conn = field!(event, param.conn).get();
    let mut connection = id.connection.lock();
    (connection.phase, connection.tos) = (Phase::Requested, tos);
    connection.requested = Some((conn.responder_resources, conn.initiator_depth));
    Ok(Some(event))
}

fn handle_established<'a>(
    id: &Id,
    [local, remote]: [SocketAddr; 2],
    peer: &PeerParams,
) -> Result<&'a CmEvent> {
    id.set_local_address(local)?;
    id.set_remote_address(remote);
    let mut connection = id.connection.lock();
    connection.phase = Phase::Connected;
    connection.qp.and_then(|qp| {
        QPS.get(id.process).with(qp, |qp| {
            qp.is_established.store(true, Ordering::Relaxed);
            qp.set_c_state(IBV_QPS_RTS);
        })
    });
    let is_active = connection.requested.is_none();
    // On InfiniBand, a program that created its own QP completes the connection with `rdma_establish`.
    let event = match is_active && device::is_roce() && field!(id, id.qp).get().is_null() {
        true => RDMA_CM_EVENT_CONNECT_RESPONSE,
        false => RDMA_CM_EVENT_ESTABLISHED,
    };
    Ok(id.create_event(event, 0, is_active.then_some(peer)))
}

fn handle_failure<'a>(id: &Id, failure: &Failure) -> &'a CmEvent {
    let (event, errno, peer) = match failure {
        Failure::Refused => (RDMA_CM_EVENT_REJECTED, libc::ECONNREFUSED, None),
        Failure::Rejected(peer) => (RDMA_CM_EVENT_REJECTED, libc::ECONNREFUSED, Some(peer)),
        Failure::Unreachable => (RDMA_CM_EVENT_UNREACHABLE, libc::EHOSTUNREACH, None),
        Failure::TimedOut => (RDMA_CM_EVENT_UNREACHABLE, libc::ETIMEDOUT, None),
        Failure::Other(_) => (RDMA_CM_EVENT_CONNECT_ERROR, libc::ECONNRESET, None),
    };
    // A remote program may reject a request, or withdraw its own, so neither is logged.
    let is_logged = peer.is_none() && id.connection.lock().requested.is_none();
    mark_closed(id, is_logged.then(|| failure.to_string()));
    id.create_event(event, errno, peer)
}

fn mark_closed(id: &Id, error: Option<String>) {
    let mut connection = id.connection.lock();
    connection.phase = Phase::Closed;
    if let Some((remote, reason)) = connection.remote.zip(error) {
        log_once(format_args!("connection with {}: {reason}", remote.ip()));
    }
}

/// Creates the event for the oldest `rdma_write_cm_event` on `id`.
fn take_user_event<'a>(id: &Id) -> Option<&'a CmEvent> {
    let UserEvent { status, arg } = id.connection.lock().user_events.pop_front()?;
    let event = id.create_event(RDMA_CM_EVENT_USER, 0, None);
    field!(event, status).set(status);
    // SAFETY: `param` is a union that starts with a pointer, so it has the size and alignment for
    // `param.arg`, which older headers lack. No other thread has the event yet.
    unsafe { field!(event, param).as_ptr().cast::<u64>().write(arg) };
    Some(event)
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_get_cm_event(
    channel: &EventChannel,
    out: &mut MaybeUninit<*mut rdma_cm_event>,
) -> c_int {
    let event = channel.wait_for_event("rdma_get_cm_event", translate_event);
    event.map(|event| out.write(event.as_c())).map_or(-1, |_| 0)
}
