//! One wait over many connections and listeners.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustc_hash::FxHashMap;
use slab::Slab;

use crate::deadline::Deadline;
use crate::raw::{Channel, CqId, EndpointId, Event};
use crate::{Connection, Done, Incoming, Listener, PendingConnection, Result, Rnic, WorkError};

/// Connections and listeners that one thread waits for together. The cost of an event does not
/// depend on their number, and connections that have completions are served round-robin.
pub struct ConnectionSet {
    members: Slab<Member>,
    keys: FxHashMap<CqId, usize>,
    /// The keys of the members that may have completions. The CQs of all others are armed.
    ready_keys: VecDeque<usize>,
    listeners: FxHashMap<EndpointId, Listener>,
    /// The connections that are being established, with their tags.
    pending: FxHashMap<EndpointId, (Connection, u64)>,
    channel: Channel,
}

struct Member {
    connection: Connection,
    cq: CqId,
    /// Whether its key is in `ready_keys`. A key there may also be stale.
    is_ready: bool,
}

/// An event of a [`ConnectionSet`].
#[non_exhaustive]
pub enum SetEvent {
    /// A work request has completed on the connection with this key.
    Completion(usize, Result<Done, WorkError>),
    /// A listener has received a connection request.
    Request(Incoming),
    /// The setup that [`ConnectionSet::insert_pending`] started with this tag has ended. On
    /// success, the set has the connection under this key.
    Established(u64, Result<usize>),
}

impl ConnectionSet {
    /// Creates an empty set for the connections and listeners of `rnic`.
    pub fn new(rnic: &Rnic) -> Result<Self> {
        Ok(Self {
            members: Slab::new(),
            keys: FxHashMap::default(),
            ready_keys: VecDeque::new(),
            listeners: FxHashMap::default(),
            pending: FxHashMap::default(),
            channel: rnic.raw().create_channel()?,
        })
    }

    /// Adds a connection, and returns its key. The key of a removed connection is reused.
    pub fn insert(&mut self, mut connection: Connection) -> Result<usize> {
        connection.redirect_events(Some(&self.channel))?;
        let cq = connection.get_cq_id();
        let key = self.members.insert(Member {
            connection,
            cq,
            is_ready: false,
        });
        self.keys.insert(cq, key);
        Ok(key)
    }

    /// Starts to connect or accept, without waiting. A [`SetEvent::Established`] with `tag` follows.
    pub fn insert_pending(&mut self, pending: PendingConnection, tag: u64) -> Result<()> {
        let PendingConnection { connection, params } = pending;
        let endpoint = connection.queue_pair.endpoint();
        endpoint.migrate(&self.channel)?;
        connection.queue_pair.start_setup(params)?;
        self.pending.insert(endpoint.id(), (connection, tag));
        Ok(())
    }

    /// Removes a connection. Its outstanding work requests stay posted.
    pub fn remove(&mut self, key: usize) -> Option<Connection> {
        let mut member = self.members.try_remove(key)?;
        self.keys.remove(&member.cq);
        (member.connection.redirect_events(None)).expect("a connection has its channel's RNIC");
        Some(member.connection)
    }

    /// Returns a connection, to post work requests to it. Do not replace it through this reference,
    /// because the set would not monitor the new one: use [`remove`](Self::remove) and
    /// [`insert`](Self::insert).
    pub fn get_mut(&mut self, key: usize) -> Option<&mut Connection> {
        Some(&mut self.members.get_mut(key)?.connection)
    }

    /// The number of connections.
    pub fn len(&self) -> usize {
        self.members.len()
    }

    /// Whether there is no connection.
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    /// Adds a listener, which listens until the set is dropped.
    pub fn add_listener(&mut self, listener: Listener) -> Result<()> {
        listener.endpoint.migrate(&self.channel)?;
        self.listeners.insert(listener.endpoint.id(), listener);
        Ok(())
    }

    /// Takes the next event, if there is one. Once the RNIC has stopped, each connection that had
    /// outstanding work reports errors until it is removed, and then this call fails.
    pub fn poll(&mut self) -> Result<Option<SetEvent>> {
        loop {
            // This fails only if the RNIC has stopped, and the channel is empty.
            let channel_result = match self.channel.try_next() {
                Ok(Some(event)) => match self.handle_event(event)? {
                    Some(event) => return Ok(Some(event)),
                    None => continue,
                },
                Ok(None) => Ok(None),
                Err(error) => Err(error),
            };
            let Some(key) = self.ready_keys.pop_front() else {
                return channel_result;
            };
            let Some(member) = self.members.get_mut(key).filter(|member| member.is_ready) else {
                continue;
            };
            if let Some(result) = member.connection.take_completion().transpose() {
                self.ready_keys.push_back(key);
                return Ok(Some(SetEvent::Completion(key, result)));
            }
            member.is_ready = false;
            member.connection.request_event();
        }
    }

    /// Waits for the next event.
    pub fn wait(&mut self) -> Result<SetEvent> {
        let event = self.wait_until_deadline(Deadline::after(None))?;
        Ok(event.expect("a wait without a timeout returns an event"))
    }

    /// Like [`wait`](Self::wait), but returns `None` after `timeout`.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<Option<SetEvent>> {
        self.wait_until_deadline(Deadline::after(Some(timeout)))
    }

    fn wait_until_deadline(&mut self, deadline: Deadline) -> Result<Option<SetEvent>> {
        loop {
            if let Some(event) = self.poll()? {
                return Ok(Some(event));
            }
            match deadline.wait_for_event(&self.channel)? {
                Some(event) => {
                    if let Some(event) = self.handle_event(event)? {
                        return Ok(Some(event));
                    }
                }
                None if deadline.has_expired() => return Ok(None),
                None => {}
            }
        }
    }

    /// A descriptor for `poll`, `epoll` or another event loop. Call [`poll`](Self::poll) until it
    /// returns `None`, and then wait until the descriptor is readable. Do not read it.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.channel.descriptor()
    }

    /// Returns `None` if `event` is not one to report.
    fn handle_event(&mut self, event: Event) -> Result<Option<SetEvent>> {
        match event {
            Event::Completion { cq } if let Some(&key) = self.keys.get(&cq) => {
                if !std::mem::replace(&mut self.members[key].is_ready, true) {
                    self.ready_keys.push_back(key);
                }
                Ok(None)
            }
            Event::Request { listener, .. }
                if let Some(listener) = self.listeners.get(&listener) =>
            {
                Ok(listener.convert_request(event)?.map(SetEvent::Request))
            }
            Event::Established { endpoint, .. } | Event::Failed { endpoint, .. }
                if let Some((connection, tag)) = self.pending.remove(&endpoint) =>
            {
                let queue_pair = &connection.queue_pair;
                let result = (queue_pair.handle_setup_event(event))
                    .and_then(|_| queue_pair.endpoint().migrate(queue_pair.channel()));
                let key = result.and_then(|()| self.insert(connection));
                Ok(Some(SetEvent::Established(tag, key)))
            }
            _ => Ok(None),
        }
    }
}
