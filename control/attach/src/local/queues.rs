//! The queues that the control plane has created, opened for the local shard. It does no IO.

use std::collections::HashMap;
use std::sync::Arc;

use rnic_protocol::checks::make_not_found_error;
use rnic_protocol::{QpInitAttributes, QpLayout, Reply, Request, Result, ShardEvent};
use rnic_queues::{
    Access, AppId, CqId, CqProducer, Instrumentation, PdId, QpId, QpSpec, QpType, RqConsumer,
    ShardSharing, SharedBlock, SharedMemory, SqHandle, SrqId, Wake, XrcSrqTable,
};
use rnic_shard::{CloseReason, Command, ConnectionCommand, QpCommand, QpDisposition};

struct Qp {
    spec: QpSpec,
    /// Set while the QP is being reset or destroyed, when the control plane may clear its rings.
    is_released: bool,
}

/// The result of translating a [`LocalCommand::Qp`](rnic_protocol::LocalCommand::Qp).
#[expect(clippy::large_enum_variant, reason = "it is matched at once")]
pub enum Translation {
    /// The shard executes this command.
    Execute(Command),
    /// The control plane gets these events instead, because the QP has been released.
    Report(Vec<ShardEvent>),
}

/// The CQs, SRQs and QPs of one application.
pub struct LocalQueues {
    app: AppId,
    heap: Arc<SharedMemory>,
    is_strict: bool,
    instrumentation: Option<Arc<Instrumentation>>,
    cqs: HashMap<CqId, CqProducer>,
    srqs: HashMap<SrqId, RqConsumer>,
    xrc_srqs: XrcSrqTable,
    qps: HashMap<QpId, Qp>,
}

impl LocalQueues {
    /// Creates the table of `app`, whose queues are in `heap`.
    pub fn new(app: AppId, heap: Arc<SharedMemory>) -> Self {
        Self {
            app,
            heap,
            is_strict: false,
            instrumentation: None,
            cqs: HashMap::new(),
            srqs: HashMap::new(),
            xrc_srqs: XrcSrqTable::default(),
            qps: HashMap::new(),
        }
    }

    /// Applies a successful call. `create_waker` returns the target of a CQ's notifications.
    pub fn record_call(
        &mut self,
        request: &Request,
        reply: &Reply,
        create_waker: impl FnOnce(CqId) -> Arc<dyn Wake>,
    ) -> Result<()> {
        match (request, reply) {
            (&Request::SetStrict(is_strict), _) => self.is_strict = is_strict,
            (&Request::Instrument(faults), &Reply::Activity(layout)) => {
                let activity = SharedBlock::open(&self.heap, layout)?;
                self.instrumentation = Some(Arc::new(Instrumentation { activity, faults }));
            }
            (Request::CreateCq { notify, .. }, &Reply::Cq(id, layout)) => {
                let waker = notify.then(|| create_waker(id));
                let producer = CqProducer::open(&self.heap, id, layout, waker)?;
                self.cqs.insert(id, producer);
            }
            (Request::ResizeCq(..), &Reply::Cq(id, layout)) => {
                self.get_cq(id)?.resize(&self.heap, layout)?;
            }
            (Request::DestroyCq(id), _) => drop(self.cqs.remove(id)),
            (_, &Reply::Srq(id, layout)) => {
                let consumer =
                    RqConsumer::from_layout(&self.heap, layout, ShardSharing::ManyShards)?;
                if let Request::CreateXrcSrq(attributes) = request {
                    let cq = self.get_cq(attributes.cq)?.clone();
                    (self.xrc_srqs).insert(id, attributes.to_xrc_srq(consumer, cq));
                } else {
                    self.srqs.insert(id, consumer);
                }
            }
            (Request::DestroySrq(id), _) => drop(self.srqs.remove(id)),
            (Request::CreateQp(attributes), Reply::Qp(layout)) => {
                let spec = self.open_qp(attributes, layout)?;
                let is_released = false;
                self.qps.insert(layout.id, Qp { spec, is_released });
            }
            (Request::DestroyQp(id), _) => drop(self.qps.remove(id)),
            _ => {}
        }
        Ok(())
    }

    fn get_cq(&self, id: CqId) -> Result<&CqProducer> {
        (self.cqs.get(&id)).ok_or_else(|| make_not_found_error("CQ", id))
    }

    fn open_qp(&self, attributes: &QpInitAttributes, layout: &QpLayout) -> Result<QpSpec> {
        let receive = match (attributes.srq, layout.receive) {
            (Some(id), _) => {
                (self.srqs.get(&id).cloned()).ok_or_else(|| make_not_found_error("SRQ", id))?
            }
            (None, Some(layout)) => {
                RqConsumer::from_layout(&self.heap, layout, ShardSharing::OneShard)?
            }
            (None, None) => return Err(rnic_protocol::Error::unfitting()),
        };
        Ok(QpSpec {
            id: layout.id,
            qp_type: attributes.qp_type,
            app: self.app,
            pd: attributes.pd,
            access: Access::empty(),
            signal_all: attributes.signal_all,
            strict: self.is_strict,
            instrumentation: self.instrumentation.clone(),
            send: SqHandle::from_layout(&self.heap, layout.send)?,
            receive,
            shared: attributes.get_shared_limits(),
            xrc_srqs: (attributes.qp_type == QpType::XrcRecv).then(|| self.xrc_srqs.clone()),
            send_cq: self.get_cq(attributes.send_cq)?.clone(),
            receive_cq: self.get_cq(attributes.receive_cq)?.clone(),
            doorbell: layout.doorbell,
        })
    }

    /// Returns the PD of a QP.
    pub fn get_qp_pd(&self, id: QpId) -> Result<PdId> {
        let qp = self.qps.get(&id);
        Ok(qp.ok_or_else(|| make_not_found_error("QP", id))?.spec.pd)
    }

    /// Removes `srq` if it is an XRC SRQ, and returns the commands after which the shard does not
    /// use it. Execute them before the SRQ is destroyed.
    pub fn remove_xrc_srq(&mut self, srq: SrqId) -> Vec<Command> {
        if self.xrc_srqs.remove(srq).is_none() {
            return Vec::new();
        }
        (self.qps.iter())
            .filter(|(_, qp)| qp.spec.qp_type == QpType::XrcRecv)
            .map(|(&qp, _)| Command::Connection(ConnectionCommand::DeselectSrq(qp, srq)))
            .collect()
    }

    /// Sets whether the shard must not get a QP. Before a reset or a destroy, set it and have the
    /// shard execute [`ConnectionCommand::ReleaseQp`].
    pub fn set_released(&mut self, id: QpId, is_released: bool) {
        if let Some(qp) = self.qps.get_mut(&id) {
            qp.is_released = is_released;
        }
    }

    /// Translates the control plane's `command` for QP `id`, which has the flags `access`.
    pub fn translate(&self, id: QpId, access: Access, command: QpCommand) -> Translation {
        if let Some(Qp { spec, .. }) = self.qps.get(&id).filter(|qp| !qp.is_released) {
            let spec = QpSpec {
                access,
                ..spec.clone()
            };
            return Translation::Execute(Command::Qp(spec, command));
        }
        match command {
            QpCommand::Accept { conn, .. } => {
                let graceful = false;
                let command = ConnectionCommand::Disconnect { conn, graceful };
                Translation::Execute(Command::Connection(command))
            }
            QpCommand::Connect { conn, remote, .. } => {
                let closed = ShardEvent::Closed {
                    conn,
                    remote,
                    reason: CloseReason::Canceled,
                    qp: QpDisposition::NotRetained,
                };
                Translation::Report(vec![closed, ShardEvent::RingReleased(conn)])
            }
            _ => Translation::Report(Vec::new()),
        }
    }
}
