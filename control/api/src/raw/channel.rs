//! Event channels.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rnic_protocol::{Request, Result};
use rnic_queues::Wake;

use super::Rnic;
use super::client::Client;
use super::descriptor::EventDescriptor;
use super::dispatcher::{ChannelId, EventSource, QueuedEvent};
use super::readiness::Readiness;

/// An event queue. Dropping an object removes its pending events.
#[derive(Clone)]
pub struct Channel(Arc<Inner>);

struct Inner {
    client: Arc<Client>,
    id: ChannelId,
    readiness: Arc<Readiness>,
}

impl Rnic {
    /// Creates an event channel.
    pub fn create_channel(&self) -> Result<Channel> {
        Ok(self.open_channel(None))
    }

    /// Creates a channel for a caller that blocks on a primitive of its own, not in [`Channel::next`].
    ///
    /// `waker` is called, under a lock, whenever one more [`Channel::try_next`] would return an event
    /// or an error. The descriptor is readable only for events, so not after the RNIC has stopped.
    pub fn create_channel_with_waker(&self, waker: Arc<dyn Wake>) -> Result<Channel> {
        Ok(self.open_channel(Some(waker)))
    }

    fn open_channel(&self, waker: Option<Arc<dyn Wake>>) -> Channel {
        let readiness = Arc::new(Readiness::new(waker));
        Channel(Arc::new(Inner {
            client: self.0.clone(),
            id: self.0.dispatcher.open_channel(readiness.clone()),
            readiness,
        }))
    }
}

impl Channel {
    #[inline]
    pub(super) fn client(&self) -> &Arc<Client> {
        &self.0.client
    }

    /// Takes the oldest queued event. If there is none, polls a shard in this process first.
    #[inline]
    pub(super) fn try_pop(&self) -> Result<Option<QueuedEvent>> {
        let Inner {
            client, readiness, ..
        } = &*self.0;
        if !readiness.is_ready()
            && let Some(progress) = client.progress()
        {
            progress.poll();
        }
        if readiness.is_ready() || client.dispatcher.is_stopped() {
            return match client.dispatcher.pop(self.0.id) {
                None => client.check_running().map(|()| None),
                event => Ok(event),
            };
        }
        Ok(None)
    }

    /// Call before blocking until there is an event. A shard in this process is polled for up to
    /// 50 µs, and then left to its progress thread. Returns whether there is an event already.
    pub fn prepare_to_block(&self) -> bool {
        let is_ready = || self.0.readiness.is_ready();
        self.0.client.poll_until(&mut { is_ready }) || is_ready()
    }

    /// Like [`prepare_to_block`](Self::prepare_to_block), but does not poll the shard first.
    #[cfg(feature = "tokio")]
    pub(crate) fn yield_shard(&self) {
        self.0.client.prepare_to_block();
    }

    /// A descriptor that is readable while [`try_next`](Self::try_next) has an event or an error.
    /// Each new event is an edge for `EPOLLET`. Poll it, but do not read it.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        let Inner {
            client, readiness, ..
        } = &*self.0;
        Ok(match readiness.descriptor() {
            Some(descriptor) => descriptor,
            None => (client.dispatcher).set_descriptor(readiness, EventDescriptor::new()?),
        })
    }

    /// Delivers [`Event::Device`](super::Event::Device) to this channel from now on.
    pub fn subscribe_to_device(&self) -> Result<()> {
        self.0.client.dispatcher.subscribe_to_device(self.0.id);
        self.0.client.call_unit(Request::WatchPort)
    }

    /// Delivers the events of `source`, an object of `client`, to this channel.
    pub(super) fn subscribe(&self, client: &Arc<Client>, source: EventSource) -> Result<()> {
        client.check_same(&self.0.client, "channel")?;
        client.dispatcher.set_route(source, self.0.id);
        Ok(())
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        for pending_endpoint in self.client.dispatcher.close_channel(self.id) {
            self.client.close_endpoint(pending_endpoint);
        }
    }
}
