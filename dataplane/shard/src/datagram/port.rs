//! The gateway's output: RoCEv2 packets on the port and on loopback.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;

use rnic_link::{Route, RouteStatus, Transmitter};
use rnic_roce::{Header, packet};
use rnic_stats::DatagramDrop;

use super::groups::GroupTable;
use super::host::HostPort;
use super::{Disposition, STALL_TIMEOUT, drop_datagram};
use crate::context::ShardContext;
use crate::time::Nanos;

/// The route cache is cleared when it has this many entries.
const MAX_ROUTE_COUNT: usize = 4096;
/// The maximum number of bytes that wait for next-hop resolution. Beyond it, the oldest are dropped.
const MAX_QUEUED_LEN: usize = 4 << 20;

#[derive(Default)]
pub(super) struct PortSender {
    /// Replaces the port, in an RNIC without a DPDK port.
    pub host: Option<Box<HostPort>>,
    /// By source and destination address.
    routes: BTreeMap<(IpAddr, IpAddr), Route>,
    /// The datagrams whose next hop was being resolved. They do not delay other destinations.
    queue: VecDeque<(Header, Vec<u8>)>,
    queued_len: usize,
    /// The link's route epoch when all of `queue` was last retried.
    route_epoch: u32,
    /// Whether the last retry of `queue` was ended by a full port.
    is_retry_blocked: bool,
    /// Set from the first datagram that finds the port full until one is sent on it.
    stall_deadline: Option<Nanos>,
}

impl PortSender {
    /// Sends a datagram whose header is valid. `groups` has the QPs that get a multicast datagram too.
    #[inline]
    pub fn send(
        &mut self,
        cx: &mut ShardContext,
        tx: &mut Transmitter,
        groups: &GroupTable,
        header: &Header,
        payload: &[u8],
    ) -> Disposition {
        if header.destination.is_multicast() {
            return self.send_multicast(
                cx,
                tx,
                groups.get_qps(header.destination).is_some(),
                header,
                payload,
            );
        }
        if let Some(host) = &mut self.host {
            if !cx.params().datagram.is_local(header.destination) {
                return host.send(cx, tx, header, payload);
            }
            let route = &mut Route::local(header.destination);
            return match send_on_route(cx, tx, route, &mut self.stall_deadline, header, payload) {
                RouteStatus::Full => Disposition::Blocked,
                _ => Disposition::Consumed,
            };
        }
        // A datagram must not overtake the queued ones of a next hop that has just been resolved.
        self.retry_queued(cx, tx);
        if self.is_retry_blocked {
            return Disposition::Blocked;
        }
        match self.try_send(cx, tx, header, payload) {
            RouteStatus::Full => Disposition::Blocked,
            RouteStatus::Resolving => self.enqueue(cx, header, payload),
            RouteStatus::Ready | RouteStatus::Unreachable => Disposition::Consumed,
        }
    }

    /// Sends or drops a unicast datagram, unless the result is `Full` or `Resolving`.
    #[inline(always)]
    fn try_send(
        &mut self,
        cx: &mut ShardContext,
        tx: &mut Transmitter,
        header: &Header,
        payload: &[u8],
    ) -> RouteStatus {
        let key = (header.source, header.destination);
        let route = match self.routes.get_mut(&key) {
            Some(route) => route,
            None => {
                let Ok(route) = tx.find_route(header.source, header.destination) else {
                    drop_datagram(cx, DatagramDrop::NoRoute);
                    return RouteStatus::Unreachable;
                };
                if self.routes.len() == MAX_ROUTE_COUNT {
                    self.routes.clear();
                }
                self.routes.entry(key).or_insert(route)
            }
        };
        send_on_route(cx, tx, route, &mut self.stall_deadline, header, payload)
    }

    fn send_multicast(
        &mut self,
        cx: &mut ShardContext,
        tx: &mut Transmitter,
        has_members: bool,
        header: &Header,
        payload: &[u8],
    ) -> Disposition {
        let (port_route, loopback_route) =
            tx.find_multicast_routes(header.source, header.destination);
        let loopback_route = has_members.then_some(loopback_route);
        let host = (self.host.as_mut())
            .filter(|host| host.is_exposed(header.source_qp) && !header.source.is_loopback());
        if port_route.is_none() && host.is_none() && !has_members {
            return drop_datagram(cx, DatagramDrop::NoQp);
        }
        // Neither copy is sent unless both can be.
        if loopback_route.is_some_and(|route| tx.count_free_slots(&route) == 0)
            || host.is_some_and(|host| host.send(cx, tx, header, payload) == Disposition::Blocked)
        {
            return Disposition::Blocked;
        }
        for mut route in port_route.into_iter().chain(loopback_route) {
            if send_on_route(
                cx,
                tx,
                &mut route,
                &mut self.stall_deadline,
                header,
                payload,
            ) == RouteStatus::Full
            {
                return Disposition::Blocked;
            }
        }
        Disposition::Consumed
    }

    #[cold]
    fn enqueue(&mut self, cx: &mut ShardContext, header: &Header, payload: &[u8]) -> Disposition {
        self.queue.push_back((*header, payload.to_vec()));
        self.queued_len += packet::get_len(header, payload.len());
        while self.queued_len > MAX_QUEUED_LEN
            && let Some((header, payload)) = self.queue.pop_front()
        {
            self.queued_len -= packet::get_len(&header, payload.len());
            drop_datagram(cx, DatagramDrop::NoRoute);
        }
        Disposition::Consumed
    }

    /// Sends the queued datagrams whose next hop has been resolved. Returns true if any left the queue.
    #[inline]
    pub fn retry_queued(&mut self, cx: &mut ShardContext, tx: &mut Transmitter) -> bool {
        let has_new_routes =
            std::mem::replace(&mut self.route_epoch, tx.route_epoch()) != self.route_epoch;
        (has_new_routes || self.is_retry_blocked) && self.retry_all(cx, tx)
    }

    #[cold]
    fn retry_all(&mut self, cx: &mut ShardContext, tx: &mut Transmitter) -> bool {
        let (mut pending, initial_len) = (std::mem::take(&mut self.queue), self.queued_len);
        let mut unresolved = Vec::new();
        self.is_retry_blocked = false;
        while let Some((header, payload)) = pending.pop_front() {
            match self.try_send(cx, tx, &header, &payload) {
                RouteStatus::Resolving => unresolved.push((header, payload)),
                RouteStatus::Full => {
                    pending.push_front((header, payload));
                    self.is_retry_blocked = true;
                    break;
                }
                RouteStatus::Ready | RouteStatus::Unreachable => {
                    self.queued_len -= packet::get_len(&header, payload.len())
                }
            }
        }
        unresolved
            .into_iter()
            .rev()
            .for_each(|datagram| pending.push_front(datagram));
        self.queue = pending;
        self.queued_len < initial_len
    }

    /// Whether [`Self::retry_queued`] must be called without a wakeup.
    pub fn is_blocked(&self) -> bool {
        self.is_retry_blocked
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }
}

/// Sends or drops a datagram, unless the result is `Full` or `Resolving`.
#[inline(always)]
fn send_on_route(
    cx: &mut ShardContext,
    tx: &mut Transmitter,
    route: &mut Route,
    stall_deadline: &mut Option<Nanos>,
    header: &Header,
    payload: &[u8],
) -> RouteStatus {
    let (len, now) = (packet::get_len(header, payload.len()), cx.now());
    let cause = match tx.check_route(cx.time(), route) {
        _ if len > route.mtu() => DatagramDrop::TooLong,
        RouteStatus::Ready => {
            tx.send_ip(route, len, |buffer| packet::encode(header, payload, buffer));
            stall_deadline.take_if(|_| !route.is_local());
            return RouteStatus::Ready;
        }
        RouteStatus::Unreachable => DatagramDrop::NoRoute,
        RouteStatus::Full
            if !route.is_local() && now >= *stall_deadline.get_or_insert(now + STALL_TIMEOUT) =>
        {
            DatagramDrop::QueueFull
        }
        status @ (RouteStatus::Full | RouteStatus::Resolving) => return status,
    };
    drop_datagram(cx, cause);
    RouteStatus::Unreachable
}
