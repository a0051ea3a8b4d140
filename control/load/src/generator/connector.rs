//! Connection setup, and detection of disconnects.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use rnic_api::raw::{
    Capacity, Channel, Completion, Cq, CqConfig, Endpoint, Event, Failure, Params, Pd, Qp,
    QpConfig, Remote, Rnic, Stag, Status,
};
use rustc_hash::FxHashMap;

use super::Host;
use super::progress::create_progress_bar;
use crate::handshake::{BufferReply, BufferRequest};
use crate::options::Options;

/// The maximum number of concurrent connection attempts.
const MAX_PENDING_CONNECTS: usize = 64;
/// A message is logged if the link is still down after this delay.
const LINK_LOG_DELAY: Duration = Duration::from_secs(1);
/// The timeout is extended by the time that the bytes in flight take at this rate.
const MIN_BYTES_PER_SECOND: f64 = 50e6;

/// A connection to the target. Dropping it closes it gracefully.
pub struct Connection {
    pub endpoint: Endpoint,
    pub qp: Qp,
    /// The STag and tagged offset of the connection's scratch buffer at the target.
    pub scratch: Remote,
}

/// The parameters of a new connection.
pub struct ConnectionConfig<'a> {
    pub cq: &'a Cq,
    pub capacity: Capacity,
    pub request: BufferRequest,
}

pub struct Connector<'a> {
    pub pd: Pd,
    channel: Channel,
    to: SocketAddr,
    /// The target's first port and its port count. Connections use the ports round-robin, because
    /// the source port range limits the number of connections to each.
    ports: (u16, u16),
    /// The target's `target.per_stream_limit`, once a connection is established.
    pub per_stream_limit: Option<u32>,
    attempt_count: usize,
    timeout: Duration,
    host: &'a mut Host,
}

impl<'a> Connector<'a> {
    pub fn new(host: &'a mut Host, options: &Options) -> Result<Self> {
        let mut connector = Self {
            pd: host.rnic.create_pd()?,
            channel: host.rnic.create_channel()?,
            to: options.to,
            ports: (options.to.port(), 1),
            per_stream_limit: None,
            attempt_count: 0,
            timeout: options.timeout,
            host,
        };
        connector.wait_for_link()?;
        Ok(connector)
    }

    fn wait_for_link(&mut self) -> Result<()> {
        let (rnic, to, timeout) = (&self.host.rnic, self.to, self.timeout * 2);
        let source = rnic
            .source_for(to.ip())
            .with_context(|| format!("cannot reach {to}"))?;
        let is_local_address = rnic
            .device()
            .addresses
            .iter()
            .any(|net| net.addr() == to.ip());
        let start = Instant::now();
        let mut has_logged = false;
        while !(is_local_address || source.is_loopback() || rnic.link_up()) {
            ensure!(!self.is_stopping(), "interrupted");
            ensure!(
                start.elapsed() < timeout,
                "cannot reach {to}: the link is still down after {timeout:?}; is the peer running?"
            );
            if !has_logged && start.elapsed() > LINK_LOG_DELAY {
                tracing::info!("waiting for the link to come up");
                has_logged = true;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }

    pub fn rnic(&self) -> &Rnic {
        &self.host.rnic
    }

    /// Creates a CQ for `cqe_count` CQEs, clamped to the device's maximum depth.
    pub fn create_cq(&self, cqe_count: usize) -> Result<Cq> {
        let max_depth = self.rnic().device().limits.cq_depth;
        Ok(self.rnic().create_cq(&CqConfig {
            depth: cqe_count.clamp(16, max_depth as usize) as u32,
            ..CqConfig::default()
        })?)
    }

    /// Starts a connection attempt. Work requests may be posted immediately, and stay queued until
    /// the connection is established.
    pub fn start_connection(&mut self, config: &ConnectionConfig) -> Result<Connection> {
        let qp = self.pd.create_qp(&QpConfig {
            capacity: config.capacity,
            ..QpConfig::new(config.cq, config.cq)
        })?;
        let params = Params {
            private_data: config.request.encode(),
            ird: 1,
            ord: config.capacity.sends.clamp(1, u16::MAX.into()) as u16,
            ..Params::default()
        };
        let (first, count) = self.ports;
        let port = first.saturating_add((self.attempt_count % usize::from(count)) as u16);
        self.attempt_count += 1;
        let endpoint = self.channel.create_endpoint()?;
        endpoint.connect(SocketAddr::new(self.to.ip(), port), &qp, &params)?;
        let scratch = Remote {
            stag: Stag(0),
            offset: 0,
        };
        Ok(Connection {
            endpoint,
            qp,
            scratch,
        })
    }

    /// Opens `count` connections, and waits until all are established.
    pub fn connect(&mut self, count: usize, config: &ConnectionConfig) -> Result<Vec<Connection>> {
        let bar = create_progress_bar("connecting", count as u64);
        let mut connections: Vec<Connection> = Vec::new();
        let mut pending = FxHashMap::default();
        let mut established_count = 0;
        let mut last_reply = Instant::now();
        while established_count < count {
            ensure!(!self.is_stopping(), "interrupted");
            // Connect once first: the reply holds the target's port range, or rejects the request.
            let max_pending = if established_count == 0 {
                1
            } else {
                MAX_PENDING_CONNECTS
            };
            while connections.len() < count && pending.len() < max_pending {
                let number = connections.len() + 1;
                let connection = self.start_connection(config);
                let connection =
                    connection.with_context(|| format!("connection {number} to {}", self.to))?;
                pending.insert(connection.endpoint.id(), connections.len());
                connections.push(connection);
            }
            self.run_poll_callbacks();
            let Some(event) = self.channel.try_next()? else {
                let (to, timeout) = (self.to, self.timeout * 2);
                ensure!(
                    last_reply.elapsed() < timeout,
                    "cannot connect to {to}: timed out after {timeout:?}"
                );
                self.yield_cpu();
                continue;
            };
            if let Some(reply) = self.handle_event(&event)?
                && let Event::Established { endpoint, .. } = event
                && let Some(index) = pending.remove(&endpoint)
            {
                connections[index].scratch = Remote {
                    stag: Stag(reply.scratch.stag.get()),
                    offset: reply.scratch.offset.get(),
                };
                established_count += 1;
                last_reply = Instant::now();
                bar.inc(1);
            }
        }
        Ok(connections)
    }

    /// Drains the event channel. Fails if a connection attempt failed or a connection closed.
    pub fn check_connections(&mut self) -> Result<()> {
        while let Some(event) = self.channel.try_next()? {
            self.handle_event(&event)?;
        }
        Ok(())
    }

    fn handle_event(&mut self, event: &Event) -> Result<Option<BufferReply>> {
        let to = self.to;
        match event {
            Event::Established { peer, .. } => {
                let (reply, per_stream_limit) = BufferReply::decode(&peer.private_data)
                    .ok_or_else(|| {
                        anyhow!("{to} is not an rnic target: its private data is not a valid reply")
                    })?;
                self.per_stream_limit = per_stream_limit;
                // With port forwarding, the target's range does not contain the port that we
                // connected to, and is ignored.
                let (first, count) = (reply.first_port.get(), reply.port_count.get());
                if to
                    .port()
                    .checked_sub(first)
                    .is_some_and(|index| index < count)
                {
                    self.ports = (first, count);
                }
                Ok(Some(reply))
            }
            Event::Failed {
                failure: Failure::Rejected(peer),
                ..
            } if !peer.private_data.is_empty() => {
                bail!(
                    "{to} rejected the connection: {}",
                    peer.private_data.escape_ascii()
                )
            }
            Event::Failed { failure, .. } => bail!("cannot connect to {to}: {failure}"),
            Event::Disconnected {
                error: Some(reason),
                ..
            } => bail!("lost a connection to {to}: {reason}"),
            Event::Disconnected { .. } => bail!("the target at {to} closed a connection"),
            _ => Ok(None),
        }
    }

    /// If `error` is a failed work request, waits up to 1 s for the disconnect event and returns
    /// its more specific error. A flushed CQE does not carry the close reason.
    pub fn resolve_close_reason(&mut self, error: Error) -> Error {
        let start = Instant::now();
        while error.is::<CompletionError>() && start.elapsed() < Duration::from_secs(1) {
            if let Err(reason) = self.check_connections() {
                return reason;
            }
            std::thread::yield_now();
        }
        error
    }

    /// Returns the timeout for a confirmation with `bytes` in flight.
    pub fn get_timeout(&self, bytes: usize) -> Duration {
        self.timeout + Duration::from_secs_f64(bytes as f64 / MIN_BYTES_PER_SECOND)
    }

    pub fn target(&self) -> SocketAddr {
        self.to
    }

    pub fn is_stopping(&self) -> bool {
        self.host.stop.load(Relaxed)
    }

    #[inline]
    pub fn run_poll_callbacks(&mut self) {
        for callback in &mut self.host.poll_callbacks {
            callback();
        }
    }

    /// Yields the CPU if it may be shared. Called after an empty poll.
    #[inline]
    pub fn yield_cpu(&self) {
        if self.host.shares_cpu {
            std::thread::yield_now();
        }
    }
}

/// A work request completed with an error status.
#[derive(Debug, thiserror::Error)]
#[error("a work request failed: {0}")]
pub struct CompletionError(pub Status);

/// Polls `cq` and passes each successful completion to `on_completion`. Returns whether there was
/// any completion, or the first error status.
#[inline]
pub fn poll_cq(cq: &Cq, mut on_completion: impl FnMut(Completion)) -> Result<bool> {
    let mut first_error = None;
    let count = cq.poll(256, |completion| match completion.status {
        Status::Success => on_completion(completion),
        status => first_error = first_error.or(Some(status)),
    })?;
    match first_error {
        Some(status) => Err(CompletionError(status).into()),
        None => Ok(count > 0),
    }
}
