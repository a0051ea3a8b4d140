//! The state that all handles of one application share.

use std::sync::{Arc, OnceLock};

use rnic_attach::Supervision;
use rnic_protocol::{ControlChannel, EndpointId, Error, InlineProgress, Reply, Request, Result};
use rnic_queues::{AppId, DoorbellWriter, PostError};

use super::allocations::Allocations;
use super::dispatcher::{EventDispatcher, EventSource};

pub(super) struct Client {
    /// Present under the debugging flags of `rnic exec`. It is dropped while the RNIC still runs.
    pub supervision: OnceLock<Supervision>,
    pub control: Box<dyn ControlChannel>,
    pub progress: Option<Arc<dyn InlineProgress>>,
    pub app: AppId,
    pub is_attached: bool,
    pub dispatcher: Arc<EventDispatcher>,
    pub doorbells: Arc<DoorbellWriter>,
    pub allocations: Allocations,
}

impl Client {
    pub fn call(&self, request: Request) -> Result<Reply> {
        self.check_running()?;
        self.control.call(request)
    }

    /// Present when the application's own calls run the shard.
    #[inline]
    pub fn progress(&self) -> Option<&dyn InlineProgress> {
        self.progress
            .as_deref()
            .filter(|_| !self.dispatcher.is_stopped())
    }

    /// Makes a control call whose reply has no payload.
    pub fn call_unit(&self, request: Request) -> Result<()> {
        self.call(request).map(drop)
    }

    /// Destroys an object. The call fails only if the RNIC has stopped, which has freed the object.
    pub fn destroy_object(&self, request: Request) {
        let _ = self.call_unit(request);
    }

    /// Closes an endpoint. If it is a listener, also rejects its pending connection requests.
    pub fn close_endpoint(&self, id: EndpointId) {
        self.destroy_object(Request::CloseEndpoint(id));
        for pending_endpoint in self.dispatcher.unregister(EventSource::Endpoint(id)) {
            self.destroy_object(Request::CloseEndpoint(pending_endpoint));
        }
    }

    /// Fails once the RNIC has stopped.
    #[inline]
    pub fn check_running(&self) -> Result<()> {
        match self.dispatcher.is_stopped() {
            true => Err(Error::stopped()),
            false => Ok(()),
        }
    }

    /// Fails in a forked child. Work that is posted after the RNIC has stopped is flushed.
    #[inline]
    pub fn check_can_post(&self) -> Result<(), PostError> {
        match self.dispatcher.is_disowned() {
            true => Err(PostError::Stopped),
            false => Ok(()),
        }
    }

    /// Fails unless `other`, the owner of the object, is this client. Object IDs are unique only
    /// within one RNIC.
    pub fn check_same(&self, other: &Self, object_kind: &str) -> Result<()> {
        let message = format_args!("the {object_kind} belongs to another `Rnic`");
        std::ptr::eq(self, other)
            .then_some(())
            .ok_or_else(|| Error::invalid(message))
    }

    /// See [`InlineProgress::poll_until`]. Returns false at once if this process has no shard.
    pub fn poll_until(&self, is_done: &mut dyn FnMut() -> bool) -> bool {
        (self.progress()).is_some_and(|progress| progress.poll_until(is_done))
    }

    /// Yields the shard to the progress thread, because the application may block on an event.
    pub fn prepare_to_block(&self) {
        self.progress()
            .inspect(|progress| progress.prepare_to_block());
    }
}

/// Returns the fields of the expected `Reply` variant, or returns early with an error.
macro_rules! reply {
    ($result:expr, $variant:ident($($field:ident),+)) => {
        match $result? {
            rnic_protocol::Reply::$variant($($field),+) => ($($field),+),
            _ => return Err(rnic_protocol::Error::unfitting()),
        }
    };
}

pub(super) use reply;
