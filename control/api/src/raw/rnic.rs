//! The RNIC as one application sees it.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use rnic_attach::Supervision;
use rnic_protocol::{Activity, ControlChannel, Device, EventSink, Reply, Request, Result};
use rnic_queues::{AppId, DoorbellWriter};

use super::client::{Client, reply};
use super::dispatcher::EventDispatcher;

/// One application's session with an RNIC.
#[derive(Clone)]
pub struct Rnic(pub(super) Arc<Client>);

impl Rnic {
    /// Creates a session over the control channel that `open` returns.
    pub(super) fn new(
        is_attached: bool,
        open: impl FnOnce(Arc<dyn EventSink>) -> Result<Box<dyn ControlChannel>>,
    ) -> Result<Self> {
        let dispatcher = Arc::new(EventDispatcher::default());
        let control = open(dispatcher.clone())?;
        let doorbells = control.session_info().doorbells.iter().copied();
        let doorbells = DoorbellWriter::new(control.heap(), doorbells.zip(control.wakers()))?;
        Ok(Self(Arc::new(Client {
            supervision: Default::default(),
            progress: control.progress(),
            app: control.session_info().app,
            control,
            is_attached,
            dispatcher,
            doorbells: Arc::new(doorbells),
            allocations: Default::default(),
        })))
    }

    /// Applies the debugging flags of the `rnic exec` that has started this process, if any.
    pub(super) fn start_supervision(self) -> Result<Self> {
        if let Some(supervision) = Supervision::start(&*self.0.control, !self.0.is_attached)? {
            let _ = self.0.supervision.set(supervision);
        }
        Ok(self)
    }

    /// This application's counters, if it runs under a debugging flag of `rnic exec`.
    #[inline]
    pub fn activity(&self) -> Option<&Activity> {
        self.0.supervision.get().map(Supervision::activity)
    }

    /// Lets `rnic exec` see all traffic so far, even if the process exits next.
    fn flush_supervision(&self) {
        if let Some(supervision) = self.0.supervision.get() {
            // Any control call waits for the local shard, which counts a message after it delivers it.
            self.link_up();
            supervision.flush_capture();
        }
    }

    /// The ID that identifies this application in statistics.
    pub fn app(&self) -> AppId {
        self.0.app
    }

    /// Whether the RNIC is in another process.
    pub fn is_attached(&self) -> bool {
        self.0.is_attached
    }

    /// The device's addresses, and this application's limits.
    pub fn device(&self) -> &Device {
        &self.0.control.session_info().device
    }

    /// Whether the RNIC has a port whose link is up.
    pub fn link_up(&self) -> bool {
        let reply = self.0.call(Request::IsLinkUp);
        matches!(reply, Ok(Reply::Flag(true)))
    }

    /// The verbs port state, which follows the link. An RNIC without a port is active. So is a memif
    /// port that has had no peer since this application's first call of this method or of
    /// [`Channel::subscribe_to_device`](super::Channel::subscribe_to_device).
    pub fn is_port_active(&self) -> bool {
        matches!(self.0.call(Request::WatchPort), Ok(Reply::Flag(true)))
    }

    /// Returns the source address that a connection to `remote` would use.
    pub fn source_for(&self, remote: IpAddr) -> Result<IpAddr> {
        let reply = self.0.call(Request::SelectSource(remote));
        Ok(reply!(reply, Source(source)))
    }

    /// Whether any application of this RNIC has a QP with the number `id`, other than a UD QP.
    pub fn has_qp(&self, id: rnic_queues::QpId) -> bool {
        matches!(self.0.call(Request::HasQp(id)), Ok(Reply::Flag(true)))
    }

    /// Sets whether QPs created later reject the operations that an iWARP adapter would reject.
    pub fn set_strict(&self, strict: bool) -> Result<()> {
        self.0.call_unit(Request::SetStrict(strict))
    }

    /// Call before blocking in an event loop that monitors a channel's descriptor. It polls a shard
    /// in this process for up to 50 µs, and calls `is_done` after each poll iteration. Returns whether
    /// that returned true. If not, the shard is left to its progress thread, and the caller may block.
    pub fn poll_until(&self, mut is_done: impl FnMut() -> bool) -> bool {
        self.0.poll_until(&mut is_done)
    }

    /// Call in a forked child, which shares its parent's queues and port. Later calls fail without
    /// accessing either.
    pub fn disown(&self) {
        self.0.dispatcher.disown();
    }

    /// Call before the process exits with live handles. An embedded RNIC closes its connections
    /// gracefully, and waits for up to `timeout` until the peers have acknowledged all data.
    pub fn drain(&self, timeout: Duration) {
        self.0.control.drain(timeout);
        self.flush_supervision();
    }

    /// Waits like [`drain`](Self::drain), but only for connections that are already closing.
    pub fn linger(&self, timeout: Duration) {
        if !self.0.dispatcher.is_stopped() {
            self.0.control.linger(timeout);
            self.flush_supervision();
        }
    }
}
