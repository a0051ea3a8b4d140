//! The target's listeners, and the handling of connection events.

use std::net::{Ipv6Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rnic_api::raw::{Channel, Endpoint, EndpointId, Event, QpId, Rnic};
use rnic_config::TargetConfig;
use rustc_hash::FxHashMap;

use super::worker::Worker;

/// The maximum number of events handled in one poll.
const MAX_EVENTS_PER_POLL: usize = 16;
/// The maximum length of the reason in a rejection's private data.
const MAX_REASON_BYTES: usize = 200;

pub struct Acceptor {
    channel: Channel,
    _listeners: Vec<Endpoint>,
    workers: Vec<Arc<Mutex<Worker>>>,
    /// The worker index and the QP of each connection.
    connections: FxHashMap<EndpointId, (usize, QpId)>,
}

impl Acceptor {
    pub fn listen(
        rnic: &Rnic,
        config: &TargetConfig,
        workers: Vec<Arc<Mutex<Worker>>>,
    ) -> Result<Self> {
        let channel = rnic.create_channel()?;
        let listen = |port| -> Result<_> {
            let listener = channel.create_endpoint()?;
            listener.bind(SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)))?;
            listener.listen()?;
            Ok(listener)
        };
        let listeners = (0..config.ports)
            .map(|index| config.port + index)
            .map(|port| listen(port).with_context(|| format!("target.port: {port}")))
            .collect::<Result<_>>()?;
        Ok(Self {
            channel,
            _listeners: listeners,
            workers,
            connections: FxHashMap::default(),
        })
    }

    pub fn poll(&mut self) -> bool {
        let mut event_count = 0;
        while event_count < MAX_EVENTS_PER_POLL
            && let Ok(Some(event)) = self.channel.try_next()
        {
            self.handle_event(event);
            event_count += 1;
        }
        event_count > 0
    }

    fn handle_event(&mut self, event: Event) {
        match event {
            Event::Request {
                endpoint,
                remote,
                peer,
                shard,
                ..
            } => {
                match self.workers[shard]
                    .lock()
                    .accept_connection(&endpoint, &peer)
                {
                    Ok(qp) => drop(self.connections.insert(endpoint.id(), (shard, qp))),
                    Err(error) => {
                        let reason = format!("{error:#}");
                        tracing::debug!(%remote, "target rejected a connection: {reason}");
                        // This fails if the peer has already disconnected.
                        let _ = endpoint
                            .reject(&reason.as_bytes()[..reason.len().min(MAX_REASON_BYTES)]);
                    }
                }
            }
            Event::Failed { endpoint, .. } | Event::Disconnected { endpoint, .. } => {
                if let Some((shard, qp)) = self.connections.remove(&endpoint) {
                    self.workers[shard].lock().close_connection(qp);
                }
            }
            _ => {}
        }
    }
}
