//! Wakes a task when a channel has an event, without a file descriptor.

use std::sync::Arc;

use tokio::sync::Notify;

use crate::Result;
use crate::raw::{self, Channel, Event, Wake};

/// A wakeup that no task waits for is kept for the next wait.
#[derive(Default)]
pub(super) struct Signal(Notify);

impl Wake for Signal {
    fn wake(&self) {
        self.0.notify_one();
    }
}

impl Signal {
    /// Creates a channel, and the signal that its events raise.
    pub fn create_with_channel(rnic: &raw::Rnic) -> Result<(Arc<Self>, Channel)> {
        let signal = Arc::<Self>::default();
        Ok((signal.clone(), rnic.create_channel_with_waker(signal)?))
    }

    pub async fn wait(&self) {
        self.0.notified().await;
    }

    /// Waits for the next event of `channel`, which must raise this signal.
    pub async fn wait_for_event(&self, channel: &Channel) -> Result<Event> {
        loop {
            if let Some(event) = channel.try_next()? {
                return Ok(event);
            }
            channel.yield_shard();
            self.wait().await;
        }
    }
}
