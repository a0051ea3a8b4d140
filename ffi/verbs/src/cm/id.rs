//! Creates, migrates and destroys CM ids.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};

use parking_lot::Mutex;
use rnic_api::raw::{self, Endpoint, ObjectKind, PeerParams, QpId};

use super::address_list::AddressList;
use super::channel::EventChannel;
use super::event::{self, CmEvent, UserEvent};
use super::{SharedDevice, address};
use crate::call::{self, Error, Result, require};
use crate::check;
use crate::device::{PKEY, PORT};
use crate::gid;
use crate::object::{LiveObject, Object, Owned, Registry, UnackedEvents, field};
use crate::process::{Process, ProcessLocal};

use crate::sys::*;

/// An `rdma_cm_id` with the private fields that librdmacm's rsockets code reads. They are not ABI: this
/// is the layout of rdma-core 44.
#[repr(C)]
#[derive(Default)]
pub struct CId {
    pub id: rdma_cm_id,
    /// The first word is librdmacm's device pointer, which must be null.
    reserved_pointers: [usize; 3],
    reserved_ints: [c_int; 2],
    /// Nonzero if the id has a private channel, on which each call waits for its event.
    synchronous: c_int,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Phase {
    #[default]
    New,
    AddressResolved,
    RouteResolved,
    Listening,
    /// A connection request is pending: the program has not accepted or rejected it.
    Requested,
    Connecting,
    Connected,
    /// The connection's last event has been delivered to the program.
    Closed,
}

/// The fields of the `rdma_conn_param` that the program passed to connect or accept.
#[derive(Clone, Copy)]
pub struct ConnectionParams {
    pub ird: u8,
    pub ord: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
}

#[derive(Default)]
pub struct ConnectionState {
    pub phase: Phase,
    pub bound: Option<SocketAddr>,
    /// `RDMA_OPTION_ID_AFONLY`.
    pub v6_only: bool,
    /// `RDMA_OPTION_ID_ACK_TIMEOUT`.
    pub ack_timeout: Option<u8>,
    /// `RDMA_OPTION_ID_TOS`.
    pub tos: u8,
    /// Present after a connect or an accept.
    pub params: Option<ConnectionParams>,
    pub remote: Option<SocketAddr>,
    pub qp: Option<QpId>,
    /// The IRD and ORD that match the peer's request.
    pub requested: Option<(u8, u8)>,
    /// The attributes of the QPs that `rdma_get_request` creates.
    pub qp_attributes: Option<ibv_qp_init_attr>,
    /// The result of `rdma_resolve_addrinfo`, until `rdma_query_addrinfo` takes it.
    pub address_list: Option<AddressList>,
    pub user_events: VecDeque<UserEvent>,
    pub memberships: Vec<Membership>,
}

/// A multicast group that an id has joined.
pub struct Membership {
    pub group: IpAddr,
    /// The program's pointer, which the event returns.
    pub context: usize,
    pub is_send_only: bool,
    /// Whether the program has received the event.
    pub is_reported: bool,
}

pub struct IdState {
    _live: LiveObject,
    pub endpoint: Endpoint,
    pub process: &'static Process,
    pub events: UnackedEvents,
    pub connection: Mutex<ConnectionState>,
}

pub type Id = Object<CId, IdState>;

/// The live objects, by the ID that their events carry.
pub static IDS: ProcessLocal<Registry<raw::EndpointId, Id>> = ProcessLocal::new();

impl Id {
    /// Creates an id, which is synchronous if `channel` is `None`.
    pub fn new<'a>(
        channel: Option<&EventChannel>,
        context: *mut c_void,
        port_space: rdma_port_space,
    ) -> Result<&'a Self> {
        Self::with_endpoint(channel, context, port_space, |channel| match port_space {
            RDMA_PS_TCP => Ok(channel.channel()?.create_endpoint()?),
            RDMA_PS_UDP => Ok(channel.channel()?.create_udp_endpoint()?),
            _ => Err(Error::unsupported(
                "the port spaces RDMA_PS_IPOIB and RDMA_PS_IB",
            )),
        })
    }

    /// Creates an id for the endpoint that the closure `endpoint` returns for the id's channel.
    pub fn with_endpoint<'a>(
        channel: Option<&EventChannel>,
        context: *mut c_void,
        port_space: rdma_port_space,
        endpoint: impl FnOnce(&EventChannel) -> Result<Endpoint>,
    ) -> Result<&'a Self> {
        let synchronous = channel.is_none();
        let (channel, endpoint) = with_channel(channel, endpoint)?;
        let c = CId {
            id: rdma_cm_id {
                channel: channel.as_c(),
                context,
                ps: port_space,
                qp_type: match port_space {
                    RDMA_PS_UDP => IBV_QPT_UD,
                    _ => IBV_QPT_RC,
                },
                ..Default::default()
            },
            synchronous: synchronous.into(),
            ..Default::default()
        };
        let state = IdState {
            _live: LiveObject::new(channel.process, ObjectKind::CmId),
            endpoint,
            process: channel.process,
            events: UnackedEvents::default(),
            connection: Mutex::default(),
        };
        let id = Self::create(c, state);
        // SAFETY: `destroy` removes the id from the registry before it frees it.
        unsafe { IDS.get(id.process).insert(id.endpoint.id(), id) };
        Ok(id)
    }

    pub fn as_id(&self) -> *mut rdma_cm_id {
        self.as_c().cast()
    }

    pub fn is_udp(&self) -> bool {
        field!(self, id.ps).get() == RDMA_PS_UDP
    }

    pub fn is_synchronous(&self) -> bool {
        field!(self, synchronous).get() != 0
    }

    pub fn channel<'a>(&self) -> &'a EventChannel {
        // SAFETY: the program's channels are never freed, and a private one is freed only after the id
        // stops pointing to it.
        unsafe { &*field!(self, id.channel).get().cast() }
    }

    /// Sets the id's source address and, unless it is a wildcard, its device, port and default PD.
    pub fn set_local_address(&self, local: SocketAddr) -> Result<()> {
        self.set_source_address(local);
        if !local.ip().is_unspecified() {
            let device = SharedDevice::get_or_open(self.process)?;
            field!(self, id.verbs).set(device.context.as_c());
            field!(self, id.port_num).set(PORT);
            field!(self, id.route.addr.addr.ibaddr.sgid).set(gid::from_address(local.ip()));
            field!(self, id.route.addr.addr.ibaddr.pkey).set(PKEY);
            field!(self, id.pd).update(|pd| if pd.is_null() { device.pd.as_c() } else { pd });
        }
        Ok(())
    }

    /// Sets the id's source address. Even with a wildcard, the id now receives the device removal
    /// event.
    pub fn set_source_address(&self, local: SocketAddr) {
        event::subscribe_to_removal(&self.endpoint);
        field!(self, id.route.addr.__bindgen_anon_1.src_storage).set(address::to_c(local));
    }

    pub fn set_remote_address(&self, remote: SocketAddr) {
        self.connection.lock().remote = Some(remote);
        field!(self, id.route.addr.__bindgen_anon_2.dst_storage).set(address::to_c(remote));
        field!(self, id.route.addr.addr.ibaddr.dgid).set(gid::from_address(remote.ip()));
    }

    /// Creates an event that blocks `rdma_destroy_id` on this id until it is acknowledged.
    pub fn create_event<'a>(
        &self,
        event_type: rdma_cm_event_type,
        errno: c_int,
        peer: Option<&PeerParams>,
    ) -> &'a CmEvent {
        let event = CmEvent::new(self.as_id(), &self.events, event_type, errno, peer);
        // A synchronous id keeps its last event until it is destroyed.
        if !self.is_synchronous() {
            let name = format_args!("rdma_cm_id {:p}", self.as_id());
            check::events::record_event(self.process, &self.events, name);
        }
        event
    }

    /// Acknowledges the event that a synchronous call stored in `id.event`.
    pub fn release_event(&self) {
        let event = field!(self, id.event).take();
        // SAFETY: `id.event` was null or the only pointer to a live event, and is now null.
        event::rdma_ack_cm_event(unsafe { Owned::new(event) });
    }

    pub fn destroy(owned: Owned<Self>) -> Result<()> {
        let id = owned.get()?;
        id.release_event();
        check::events::require_acks(id.process, &id.events)?;
        IDS.get(id.process).remove(id.endpoint.id());
        id.events.wait();
        let private_channel = id.is_synchronous().then(|| id.channel());
        owned.free();
        // SAFETY: the channel was private to this id, which no longer points to it.
        private_channel.inspect(|private_channel| unsafe { private_channel.free() });
        Ok(())
    }
}

/// Runs `prepare` on `given`, or on a new private channel, which is freed if `prepare` fails.
fn with_channel<T>(
    given: Option<&EventChannel>,
    prepare: impl FnOnce(&EventChannel) -> Result<T>,
) -> Result<(&EventChannel, T)> {
    let channel = given.map_or_else(EventChannel::new, Ok)?;
    let prepared = prepare(channel);
    if prepared.is_err() && given.is_none() {
        // SAFETY: the channel was created above, and no pointer to it was stored.
        unsafe { channel.free() };
    }
    Ok((channel, prepared?))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_id(
    channel: Option<&EventChannel>,
    out: &mut MaybeUninit<*mut rdma_cm_id>,
    context: *mut c_void,
    port_space: rdma_port_space,
) -> c_int {
    // Not logged: librdmacm creates such an id at startup to test for `AF_IB` support.
    if port_space == RDMA_PS_IB && channel.is_none() && context.is_null() {
        return call::return_minus_one("rdma_create_id", || Err(Error::silent(libc::EOPNOTSUPP)));
    }
    call::return_minus_one("rdma_create_id", || {
        out.write(Id::new(channel, context, port_space)?.as_id());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_id(id: Owned<Id>) -> c_int {
    call::return_minus_one("rdma_destroy_id", || Id::destroy(id))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_migrate_id(id: &Id, to: Option<&EventChannel>) -> c_int {
    call::return_minus_one("rdma_migrate_id", || {
        let private_channel = id.is_synchronous().then(|| id.channel());
        require(
            private_channel.is_none() || to.is_some(),
            "channel is NULL, and the id is already synchronous",
        )?;
        let (channel, ()) = with_channel(to, |to| Ok(id.endpoint.migrate(&to.channel()?)?))?;
        field!(id, id.channel).set(channel.as_c());
        field!(id, synchronous).set(to.is_none().into());
        id.release_event();
        // SAFETY: the channel was private to this id, which no longer points to it.
        private_channel.inspect(|private_channel| unsafe { private_channel.free() });
        id.events.wait();
        Ok(())
    })
}

/// REUSEADDR has no effect, because address reuse is always allowed.
#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_set_option(
    id: &Id,
    level: u32,
    name: u32,
    value: *const c_void,
    len: usize,
) -> c_int {
    call::return_minus_one("rdma_set_option", || {
        let expected = match (level, name) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS | RDMA_OPTION_ID_ACK_TIMEOUT) => 1,
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR | RDMA_OPTION_ID_AFONLY) => 4,
            _ => {
                return Err(Error::new(
                    libc::ENOSYS,
                    format_args!("level {level} has no option {name} on iWARP"),
                ));
            }
        };
        let reason = format_args!("optlen is {len}, and must be {expected}");
        require(len == expected, reason)?;
        if name == RDMA_OPTION_ID_AFONLY {
            // SAFETY: `value` points to `len` bytes, and `len` is the size of an `int`.
            id.connection.lock().v6_only = unsafe { value.cast::<c_int>().read_unaligned() } != 0;
        }
        if name == RDMA_OPTION_ID_TOS {
            // SAFETY: `value` points to `len` bytes, and `len` is 1.
            id.connection.lock().tos = unsafe { value.cast::<u8>().read() };
        }
        if name == RDMA_OPTION_ID_ACK_TIMEOUT {
            // SAFETY: `value` points to `len` bytes, and `len` is 1.
            id.connection.lock().ack_timeout = Some(unsafe { value.cast::<u8>().read() });
        }
        Ok(())
    })
}
