//! In-band management: the MAD responder, and queries to other RNICs.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use rnic_config::IpNet;
use rnic_mad::{Event, Mad, Requester, Responder, Response};
use rnic_protocol::{
    AsyncEvent, ConnectionReport, ControlChannel, Datagram, Device, Error, ErrorKind, EventSink,
    Inspect, Reply, Request, Result,
};
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, IntoBytes};

use crate::Session;
use crate::runtime::Runtime;

/// The maximum number of datagrams queued for the management thread. Further ones are dropped.
const QUEUE_CAPACITY: usize = 1024;
/// MAD status codes, as in InfiniBand.
const STATUS_UNSUPPORTED_ATTRIBUTE: u16 = 3 << 2;
const STATUS_INVALID_VALUE: u16 = 7 << 2;

/// The subject of a query. The discriminant is the MAD attribute ID, and the response is JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    /// A [`NodeInfo`].
    Node = 0x10,
    /// Its [`Statistics`](rnic_protocol::Statistics), without applications and failures.
    Counters = 0x11,
    /// A list of [`ConnectionReport`]s: all, or those whose ids the request lists.
    Connections = 0x12,
}

/// The version, limits and addresses of an RNIC.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeInfo {
    /// The rnic version.
    pub version: String,
    /// `dataplane.max_connections`.
    pub max_connections: usize,
    /// The device's addresses and limits.
    #[serde(flatten)]
    pub device: Device,
}

struct EventQueue(mpsc::SyncSender<AsyncEvent>);

impl EventSink for EventQueue {
    fn notify(&self, event: AsyncEvent) {
        let _ = self.0.try_send(event);
    }
}

/// Sends and receives MADs on QP 1.
pub(crate) struct MadSocket {
    session: Session,
    events: mpsc::Receiver<AsyncEvent>,
    start: Instant,
}

impl MadSocket {
    pub fn open(runtime: &Arc<Runtime>) -> Result<Self> {
        let (sender, events) = mpsc::sync_channel(QUEUE_CAPACITY);
        let mut client_info = runtime.get_own_client_info();
        client_info.name = "management".into();
        let session = Session::new(
            runtime.clone(),
            client_info,
            Arc::new(EventQueue(sender)),
            None,
        )?;
        session.call(Request::Inspect(Inspect::ReceiveDatagrams))?;
        Ok(Self {
            session,
            events,
            start: Instant::now(),
        })
    }

    fn now(&self) -> Duration {
        self.start.elapsed()
    }

    fn send(&self, from: IpAddr, to: IpAddr, mad: &Mad) -> Result<()> {
        let datagram = Datagram {
            local: from,
            remote: to,
            mad: mad.as_bytes().to_vec(),
        };
        self.session
            .call(Request::Inspect(Inspect::SendDatagram(datagram)))
            .map(drop)
    }

    /// Returns the next datagram, or `None` at `deadline`. Fails once the RNIC has stopped.
    fn receive(&self, deadline: Option<Duration>) -> Result<Option<Datagram>> {
        match self
            .events
            .recv_timeout(deadline.map_or(Duration::MAX, |at| at.saturating_sub(self.now())))
        {
            Ok(AsyncEvent::Datagram(datagram)) => Ok(Some(datagram)),
            Err(mpsc::RecvTimeoutError::Timeout) => Ok(None),
            Ok(_) | Err(_) => Err(Error::stopped()),
        }
    }

    /// Responds to queries from the networks in `allow` until the RNIC stops.
    pub fn serve(&self, allow: &[IpNet]) -> Result<()> {
        let (mut responder, mut not_allowed_count) = (Responder::new(rand::random()), 0);
        loop {
            match self.receive(responder.deadline())? {
                Some(datagram) if !allow.iter().any(|net| net.contains(&datagram.remote)) => {
                    not_allowed_count += 1
                }
                Some(Datagram { local, remote, mad }) => match Mad::read_from_bytes(&mad).ok() {
                    // A response to a query from this RNIC, which `Node::query` handles.
                    Some(mad) if mad.is_response() => {}
                    Some(mad) => responder.handle_packet(self.now(), local, remote, &mad),
                    None => responder.counters.malformed += 1,
                },
                None => {}
            }
            responder.handle_timeout(self.now());
            let rnic_mad::Counters {
                malformed,
                without_cookie,
                rate_limited,
                duplicates,
            } = responder.counters;
            *self.session.runtime().management_drops.lock() = vec![
                ("not_allowed", not_allowed_count),
                ("malformed", malformed),
                ("without_cookie", without_cookie),
                ("rate_limited", rate_limited),
                ("duplicate", duplicates),
            ];
            loop {
                while let Some((from, to, mad)) = responder.next_packet() {
                    self.send(from, to, &mad)?;
                }
                match responder.next_event() {
                    Some(Event::Request {
                        transaction,
                        attribute,
                        data,
                    }) => {
                        let Response { status, data } = self.build_response(attribute, &data)?;
                        responder.respond(self.now(), transaction, status, data);
                    }
                    Some(Event::DirectionSwitched(..)) => {}
                    None => break,
                }
            }
        }
    }

    fn build_response(&self, attribute: u16, request: &[u8]) -> Result<Response> {
        let error_response = |status| {
            Ok(Response {
                status,
                data: Vec::new(),
            })
        };
        let topic = [Topic::Node, Topic::Counters, Topic::Connections]
            .into_iter()
            .find(|&it| it as u16 == attribute);
        let data = match topic {
            None => return error_response(STATUS_UNSUPPORTED_ATTRIBUTE),
            Some(Topic::Node) => serde_json::to_vec(&NodeInfo {
                version: env!("CARGO_PKG_VERSION").into(),
                max_connections: self.session.runtime().config.dataplane.max_connections,
                device: self.session.session_info().device.clone(),
            }),
            Some(Topic::Counters) => {
                let mut statistics = self.session.query_statistics()?;
                // Failure messages may contain STags, and the other fields are private to this
                // host.
                statistics.failures.clear();
                statistics.applications.clear();
                statistics
                    .port
                    .iter_mut()
                    .for_each(|port| port.device.clear());
                serde_json::to_vec(&statistics)
            }
            Some(Topic::Connections) => {
                let requested_ids =
                    (!request.is_empty()).then(|| serde_json::from_slice::<HashSet<u64>>(request));
                let Ok(requested_ids) = requested_ids.transpose() else {
                    return error_response(STATUS_INVALID_VALUE);
                };
                let mut connections = self.session.list_connections()?;
                connections.retain(|it: &ConnectionReport| {
                    requested_ids
                        .as_ref()
                        .is_none_or(|ids| ids.contains(&it.conn.0))
                });
                serde_json::to_vec(&connections)
            }
        };
        Ok(Response {
            status: 0,
            data: data.map_err(Error::invalid)?,
        })
    }

    /// Runs one query as the requester, and returns the response's JSON.
    pub fn query(&self, to: IpAddr, topic: Topic, connections: Option<&[u64]>) -> Result<Vec<u8>> {
        let Reply::Source(from) = self.session.call(Request::SelectSource(to))? else {
            return Err(Error::stopped());
        };
        let request = connections
            .map(serde_json::to_vec)
            .transpose()
            .map_err(Error::invalid)?;
        let mut requester = Requester::new(&mut rand::rng(), self.now(), to, topic as u16, request);
        let result = loop {
            while let Some(mad) = requester.next_packet() {
                self.send(from, to, &mad)?;
            }
            if let Some(result) = requester.next_event() {
                break result;
            }
            if let Some(datagram) = self.receive(requester.deadline())?
                && let Ok(mad) = Mad::read_from_bytes(&datagram.mad)
            {
                requester.handle_packet(self.now(), datagram.remote, &mad);
            }
            requester.handle_timeout(self.now());
        };
        let reason = match result {
            Ok(Response { status: 0, data }) => return Ok(data),
            Ok(Response { status, .. }) => {
                format!("the peer responded with MAD status {status:#06x}")
            }
            Err(failure @ rnic_mad::TransferError::TimedOut) => {
                format!("{failure}; does its management.allow include {from}?")
            }
            Err(failure) => failure.to_string(),
        };
        Err(Error::new(
            ErrorKind::PeerGone,
            format_args!("the query of {to} failed: {reason}"),
        ))
    }
}
