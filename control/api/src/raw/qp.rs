//! Queue pairs, and posting work to them.

use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use rnic_protocol::{
    Capacity, QpChange, QpInitAttributes, QpLayout, QpState, QpStatus, Request, Result,
};
use rnic_queues::{
    AccessContext, Bind, Destination, Opcode, Payload, PdId, PeerQp, PostError, QpId, QpType,
    RqProducer, SendOp, SendSlots, SendWork, Sge, SqHandle, SqProducer,
};

use super::client::{Client, reply};
use super::dispatcher::EventSource;
use super::receiver::Receiver;
use super::slots::QpSlots;
use super::{Channel, Cq, Pd, Srq};

/// The attributes of a new QP.
#[derive(Clone, Copy)]
pub struct QpConfig<'a> {
    /// The transport service.
    pub qp_type: QpType,
    /// The CQ of the send queue.
    pub send_cq: &'a Cq,
    /// The CQ of the receive queue.
    pub receive_cq: &'a Cq,
    /// The SRQ to use instead of a receive queue.
    pub srq: Option<&'a Srq>,
    /// The maximum number of receives that it may hold from `srq`; one more terminates the
    /// connection. A receive is held from the first segment of its message until
    /// [`Qp::return_receives`]. Applies only with `srq`.
    pub shared_hard_limit: Option<u32>,
    /// Holding more than this raises [`QpEvent::ReceiveLimit`](super::QpEvent::ReceiveLimit).
    pub shared_soft_limit: Option<u32>,
    /// The channel for the QP's asynchronous events.
    pub events: Option<&'a Channel>,
    /// The requested queue depths, SGE counts and inline size.
    pub capacity: Capacity,
    /// Whether every send work request is signaled.
    pub signal_all: bool,
    /// The initial state: [`QpState::Init`], with all remote access flags, or [`QpState::Reset`],
    /// with none.
    pub initial: QpState,
}

impl<'a> QpConfig<'a> {
    /// Returns the attributes of a small RC QP that is ready to be connected.
    pub fn new(send_cq: &'a Cq, receive_cq: &'a Cq) -> Self {
        Self {
            qp_type: QpType::Rc,
            send_cq,
            receive_cq,
            srq: None,
            shared_hard_limit: None,
            shared_soft_limit: None,
            events: None,
            capacity: Capacity::default(),
            signal_all: false,
            initial: QpState::Init,
        }
    }
}

/// A queue pair (QP). Dropping it closes its connection, releases the buffers of its work requests,
/// and removes its completions from its CQs.
///
/// A work request occupies its slot until its completion has been polled; an unsignaled send, until
/// a later completion of the send queue has been.
#[derive(Clone)]
pub struct Qp(Arc<Inner>);

struct Inner {
    pd: Pd,
    qp_type: QpType,
    layout: QpLayout,
    sends: Mutex<SqProducer>,
    /// For the status in the send queue's header, which is read without a lock.
    send_queue: SqHandle,
    receiver: Arc<Receiver>,
    /// The send CQ and the receive CQ.
    cqs: [Cq; 2],
    srq: Option<Srq>,
}

impl Pd {
    /// Creates a QP.
    pub fn create_qp(&self, config: &QpConfig<'_>) -> Result<Qp> {
        let client = self.client();
        let request = Request::CreateQp(QpInitAttributes {
            qp_type: config.qp_type,
            pd: self.id(),
            send_cq: config.send_cq.get_checked_id(client)?,
            receive_cq: config.receive_cq.get_checked_id(client)?,
            srq: config
                .srq
                .map(|srq| srq.get_checked_id(client))
                .transpose()?,
            shared_hard_limit: config.shared_hard_limit,
            shared_soft_limit: config.shared_soft_limit,
            capacity: config.capacity,
            signal_all: config.signal_all,
            initial: config.initial,
        });
        let layout = reply!(client.call(request), Qp(layout));
        let mut sends = create_sq_producer(client, &layout)?;
        let receiver = create_receiver(client, &layout, config, sends.hold_slots())?;
        let qp = Qp(Arc::new(Inner {
            pd: self.clone(),
            qp_type: config.qp_type,
            layout,
            sends: Mutex::new(sends),
            send_queue: SqHandle::from_layout(client.control.heap(), layout.send)?,
            receiver: Arc::new(receiver),
            cqs: [config.send_cq.clone(), config.receive_cq.clone()],
            srq: config.srq.cloned(),
        }));
        for cq in qp.0.distinct_cqs() {
            cq.add_qp(qp.0.receiver.slots());
        }
        client
            .dispatcher
            .register_receiver(layout.id, qp.0.receiver.clone());
        if let Some(channel) = config.events {
            channel.subscribe(client, EventSource::Qp(layout.id))?;
        }
        Ok(qp)
    }
}

fn create_receiver(
    client: &Client,
    layout: &QpLayout,
    config: &QpConfig<'_>,
    send_slots: SendSlots,
) -> Result<Receiver> {
    let open = |layout| RqProducer::new(client.control.heap(), layout);
    let mut producer = layout.receive.map(open).transpose()?;
    let receive_slots = match (&mut producer, config.srq) {
        (Some(producer), None) => producer.hold_slots(),
        (None, Some(srq)) => srq.slots().clone(),
        _ => return Err(rnic_protocol::Error::unfitting()),
    };
    let uses_srq = config.srq.is_some();
    let slots = QpSlots::new(
        layout.id,
        config.signal_all,
        send_slots,
        receive_slots,
        uses_srq,
    );
    Ok(Receiver::new(
        producer.filter(|_| !is_xrc(config.qp_type)),
        create_sq_producer(client, layout)?,
        client.doorbells.clone(),
        slots,
        [config.send_cq, config.receive_cq].map(|cq| cq.notifier().clone()),
    ))
}

/// An XRC QP takes no receives.
fn is_xrc(qp_type: QpType) -> bool {
    matches!(qp_type, QpType::XrcSend | QpType::XrcRecv)
}

fn create_sq_producer(client: &Client, layout: &QpLayout) -> Result<SqProducer> {
    Ok(SqProducer::new(
        client.control.heap(),
        layout.send,
        layout.doorbell,
    )?)
}

impl Qp {
    /// The QP number, as in completions and events.
    #[inline]
    pub fn id(&self) -> QpId {
        self.0.layout.id
    }

    /// The transport service.
    #[inline]
    pub fn qp_type(&self) -> QpType {
        self.0.qp_type
    }

    pub(super) fn get_checked_id(&self, client: &Client) -> Result<QpId> {
        client.check_same(self.0.pd.client(), "queue pair")?;
        Ok(self.id())
    }

    /// The actual queue depths, SGE counts and inline size.
    #[inline]
    pub fn capacity(&self) -> Capacity {
        let QpLayout { send, receive, .. } = self.0.layout;
        let receive = receive.filter(|_| !is_xrc(self.0.qp_type));
        Capacity {
            sends: send.depth,
            receives: receive.map_or(0, |receive| receive.depth),
            send_sges: send.max_sges,
            receive_sges: receive.map_or(0, |receive| receive.max_sges),
            inline: send.max_inline,
        }
    }

    /// Changes its state or attributes. [`QpState::Reset`] removes its completions from its CQs.
    pub fn modify(&self, change: &QpChange) -> Result<()> {
        (self.0.pd.client()).call_unit(Request::ModifyQp(self.id(), *change))?;
        if change.state == Some(QpState::Reset) {
            self.0.discard_work();
            self.0.receiver.set_stopped(false);
        }
        if change.state == Some(QpState::ReadyToSend) && self.has_send_queue_error() {
            self.0.sends.lock().resume();
        }
        Ok(())
    }

    /// Whether a send of this UD or UC QP has failed, so that later sends are flushed while receives
    /// continue: the SQE state. A [`modify`](Self::modify) to [`QpState::ReadyToSend`] ends it.
    pub fn has_send_queue_error(&self) -> bool {
        self.0.send_queue.is_halted()
    }

    /// Returns the remote QP of a connection that an endpoint has made.
    pub fn get_peer_qp(&self) -> PeerQp {
        self.0.send_queue.load_peer_qp()
    }

    /// Returns the QP's state and attributes, and the cause of its error state.
    pub fn query(&self) -> Result<QpStatus> {
        let reply = self.0.pd.client().call(Request::QueryQp(self.id()));
        Ok(reply!(reply, QpStatus(status)))
    }

    /// Makes a UD QP receive the datagrams of the multicast `group`, until it is detached or dropped.
    pub fn attach_multicast(&self, group: IpAddr) -> Result<()> {
        (self.0.pd.client()).call_unit(Request::AttachMulticast(self.id(), group))
    }

    /// Reverses [`attach_multicast`](Self::attach_multicast).
    pub fn detach_multicast(&self, group: IpAddr) -> Result<()> {
        (self.0.pd.client()).call_unit(Request::DetachMulticast(self.id(), group))
    }

    /// Returns a value that grows by 2 after the peer's one-sided operations, and is odd while input is
    /// being processed. It changes only if [`Rnic::activity`](super::Rnic::activity) is present.
    #[inline]
    pub fn load_remote_access_epoch(&self) -> u64 {
        self.0.sends.lock().load_remote_access_epoch()
    }

    /// Locks the send queue for a batch of work requests. Dropping the result rings the doorbell.
    #[inline]
    pub fn sender(&self) -> Sender<'_> {
        Sender {
            producer: self.0.sends.lock(),
            client: self.0.pd.client(),
            pd: self.0.pd.id(),
            id: self.id(),
            qp_type: self.0.qp_type,
            has_pushed: false,
        }
    }

    /// Posts one send work request.
    ///
    /// # Safety
    ///
    /// As for [`Sender::push`].
    #[inline]
    pub unsafe fn post_send(&self, work: &SendWork, payload: Payload<'_>) -> Result<(), PostError> {
        // SAFETY: `Sender::push` has the same requirements on `payload` as this function.
        unsafe { self.sender().push(work, payload) }
    }

    /// Posts a receive. Fails with [`PostError::Full`] if the QP uses an SRQ or XRC.
    ///
    /// # Safety
    ///
    /// No reference may cover the buffer until the receive completes, or the queue is reset or dropped.
    #[inline]
    pub unsafe fn post_receive(&self, wr_id: u64, sges: &[Sge]) -> Result<(), PostError> {
        let client = self.0.pd.client();
        client.check_can_post()?;
        self.0.receiver.post(wr_id, sges)?;
        if client.dispatcher.is_stopped() {
            client.dispatcher.request_flush(self.id());
        }
        Ok(())
    }

    /// Returns the credit for `count` completed receives from its SRQ, so that they no longer count
    /// against [`QpConfig::shared_hard_limit`] and [`QpConfig::shared_soft_limit`].
    ///
    /// Return one for each receive completion of the current connection, after refilling the SRQ
    /// and before sending a reply that lets the peer send more. Any excess raises both limits for
    /// that connection. It takes no lock, so it may be called while a [`Sender`] exists.
    #[inline]
    pub fn return_receives(&self, count: u32) {
        self.0.receiver.return_receives(count);
    }
}

impl Inner {
    fn distinct_cqs(&self) -> &[Cq] {
        match &self.cqs {
            [send_cq, receive_cq] if send_cq.id() == receive_cq.id() => &self.cqs[..1],
            both => both,
        }
    }

    /// Removes the CQEs and releases the slots of a QP that has just been reset.
    fn discard_work(&self) {
        for cq in self.distinct_cqs() {
            cq.remove_cqes(self.layout.id);
        }
        self.receiver.slots().release_all();
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let client = self.pd.client();
        client
            .dispatcher
            .unregister(EventSource::Qp(self.layout.id));
        // The count of SRQ slots to release lies in the send ring, which `DestroyQp` frees.
        if self.srq.is_some() && !client.dispatcher.is_disowned() {
            let reset = QpChange {
                state: Some(QpState::Reset),
                ..QpChange::default()
            };
            client.destroy_object(Request::ModifyQp(self.layout.id, reset));
            self.discard_work();
        }
        client.destroy_object(Request::DestroyQp(self.layout.id));
        for cq in self.distinct_cqs() {
            cq.remove_qp(self.receiver.slots());
        }
    }
}

/// A batch of send work requests.
pub struct Sender<'a> {
    producer: MutexGuard<'a, SqProducer>,
    client: &'a Client,
    pd: PdId,
    id: QpId,
    qp_type: QpType,
    has_pushed: bool,
}

impl Sender<'_> {
    /// Adds a work request.
    ///
    /// # Safety
    ///
    /// Until this or a later work request completes, or the QP is reset or dropped, its source
    /// buffers must not be modified, and no reference may cover its destination buffers.
    #[inline(always)]
    pub unsafe fn push(&mut self, work: &SendWork, payload: Payload<'_>) -> Result<(), PostError> {
        // SAFETY: `push_to` has the same requirements on `payload` as this function.
        unsafe { self.push_to(work, payload, None) }
    }

    /// Adds a work request with the `destination` that a UD or XRC QP requires.
    ///
    /// # Safety
    ///
    /// As for [`push`](Self::push).
    #[inline(always)]
    pub unsafe fn push_to(
        &mut self,
        work: &SendWork,
        payload: Payload<'_>,
        destination: Option<&Destination>,
    ) -> Result<(), PostError> {
        self.client.check_can_post()?;
        self.check_qp_type(&work.op, destination)?;
        if let SendOp::Bind(bind) = &work.op {
            self.report_bind(work, payload, bind)?;
        }
        let (client, pd, qp) = (self.client, self.pd, self.id);
        (self.producer).post_to(work, payload, destination, move |sges, output| {
            (client.control).gather(sges, AccessContext { pd, qp }, output)
        })?;
        self.has_pushed = true;
        Ok(())
    }

    /// Reports a bind that can be posted, before a shard can execute it.
    #[cold]
    fn report_bind(
        &mut self,
        work: &SendWork,
        payload: Payload<'_>,
        bind: &Bind,
    ) -> Result<(), PostError> {
        self.check(work, payload)?;
        if self.room() > 0 {
            self.client.control.report_bind(self.pd, self.id, bind);
        }
        Ok(())
    }

    /// Validates a work request as [`push`](Self::push) does, except for the free slot check.
    #[inline]
    pub fn check(&self, work: &SendWork, payload: Payload<'_>) -> Result<(), PostError> {
        self.producer.check(work, payload)
    }

    /// Checks that the QP's type permits `op` with `destination`, as [`push_to`](Self::push_to) does.
    #[inline(always)]
    pub fn check_qp_type(
        &self,
        op: &SendOp,
        destination: Option<&Destination>,
    ) -> Result<(), PostError> {
        use Opcode::{Bind, LocalInvalidate, Send, Write};
        let is_permitted = match (self.qp_type, destination) {
            (QpType::Rc, None) => true,
            (QpType::Uc, None) => matches!(op.opcode(), Send | Write | Bind | LocalInvalidate),
            (QpType::Ud, Some(Destination::Ud(_))) => {
                matches!(op, SendOp::Send | SendOp::SendImmediate(_))
            }
            (QpType::XrcSend, None | Some(Destination::RemoteSrq(_))) => {
                destination.is_none() == matches!(op.opcode(), Bind | LocalInvalidate)
            }
            _ => false,
        };
        is_permitted.then_some(()).ok_or(PostError::WrongQpType)
    }

    /// The number of free slots in the send queue.
    #[inline]
    pub fn room(&mut self) -> u32 {
        self.producer.count_free_slots()
    }
}

impl Drop for Sender<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.has_pushed {
            let (client, slot) = (self.client, self.producer.doorbell_slot());
            if !matches!(client.progress(), Some(progress) if progress.transmit(client.app, slot)) {
                self.producer.ring_doorbell(&client.doorbells);
                if client.dispatcher.is_stopped() {
                    client.dispatcher.request_flush(self.id);
                }
            }
        }
    }
}
