//! The QPs, CQs and SRQs of a simulated application.

use std::cell::RefCell;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use rnic_protocol::{
    AsyncEvent, Capacity, EndpointId, HandPeer, Params, QpChange, QpInitAttributes, QpState,
    QpStatus, Request,
};
use rnic_queues::{
    Arm, Completion, CqConsumer, CqId, Destination, Payload, PostError, QpId, QpType, RqProducer,
    SendFlags, SendOp, SendWork, Sge, SqProducer, SrqId,
};

use crate::{App, Network, reply};

/// A CQ.
#[derive(Clone)]
pub struct Cq(pub CqId, Rc<RefCell<CqConsumer>>);

impl Cq {
    /// Polls every available completion.
    pub fn drain(&self) -> Vec<Completion> {
        std::iter::from_fn(|| self.1.borrow_mut().pop()).collect()
    }

    /// Arms the CQ for one completion event.
    pub fn arm(&self, arm: Arm) {
        self.1.borrow().arm(arm);
    }
}

/// A QP that uses one CQ for both its SQ and its RQ.
pub struct TestQp {
    /// The application that owns the QP.
    pub app: App,
    /// The QP number.
    pub id: QpId,
    /// The send and receive CQ.
    pub cq: Cq,
    /// The connection manager's endpoint for this QP.
    pub endpoint: EndpointId,
    sq: SqProducer,
    rq: Option<RqProducer>,
}

impl App {
    /// Creates a CQ with a completion channel.
    pub fn create_cq(&self, depth: u32) -> Cq {
        let (id, layout) = reply!(
            self.call(Request::CreateCq {
                depth,
                notify: true
            }),
            Cq(id, layout)
        );
        Cq(
            id,
            Rc::new(RefCell::new(
                CqConsumer::new(&self.heap, layout).expect("the CQ layout is valid"),
            )),
        )
    }

    /// Creates an SRQ in the default PD.
    pub fn create_srq(&self, depth: u32) -> (SrqId, RqProducer) {
        let (id, layout) = reply!(
            self.call(Request::CreateSrq {
                pd: self.pd,
                depth,
                sges: 2
            }),
            Srq(id, layout)
        );
        (
            id,
            RqProducer::new(&self.heap, layout).expect("the SRQ layout is valid"),
        )
    }

    /// Creates a QP in the INIT state, with its own CQ.
    pub fn create_qp(&self) -> TestQp {
        self.create_qp_with(&self.create_cq(256), |_| {})
    }

    /// Creates a QP on `cq`, with the default attributes as modified by `configure`.
    pub fn create_qp_with(&self, cq: &Cq, configure: impl FnOnce(&mut QpInitAttributes)) -> TestQp {
        let mut attributes = QpInitAttributes {
            qp_type: QpType::Rc,
            pd: self.pd,
            send_cq: cq.0,
            receive_cq: cq.0,
            srq: None,
            shared_hard_limit: None,
            shared_soft_limit: None,
            capacity: Capacity {
                sends: 32,
                receives: 32,
                send_sges: 4,
                receive_sges: 4,
                inline: 64,
            },
            signal_all: false,
            initial: QpState::Init,
        };
        configure(&mut attributes);
        let layout = reply!(self.call(Request::CreateQp(attributes)), Qp(layout));
        TestQp {
            app: self.clone(),
            id: layout.id,
            cq: cq.clone(),
            endpoint: self.allocate_endpoint(),
            sq: SqProducer::new(&self.heap, layout.send, layout.doorbell)
                .expect("the SQ layout is valid"),
            rq: layout
                .receive
                .map(|layout| RqProducer::new(&self.heap, layout).expect("the RQ layout is valid")),
        }
    }
}

impl TestQp {
    /// Posts a send work request, and transmits it on the local shard or rings the doorbell.
    pub fn try_post(&mut self, work: &SendWork, payload: Payload<'_>) -> Result<(), PostError> {
        self.sq.post(work, payload)?;
        self.transmit_posted();
        Ok(())
    }

    fn transmit_posted(&self) {
        if !self.app.transmit_inline(self.sq.doorbell_slot()) {
            self.ring_doorbell();
        }
    }

    /// Like [`post`](Self::post), for a QP whose work requests have a destination.
    pub fn post_to(&mut self, wr_id: u64, op: SendOp, sges: &[Sge], destination: Destination) {
        let work = SendWork {
            wr_id,
            op,
            flags: SendFlags::SIGNALED,
        };
        (self
            .sq
            .post_to(&work, Payload::Sges(sges), Some(&destination), |_, _| false))
        .expect("the SQ accepts the work request");
        self.transmit_posted();
    }

    /// Posts a signaled send work request. Panics if the SQ rejects it.
    pub fn post(&mut self, wr_id: u64, op: SendOp, sges: &[Sge]) {
        self.post_with_flags(wr_id, op, SendFlags::SIGNALED, sges);
    }

    /// Like [`post`](Self::post), with the given `flags`.
    pub fn post_with_flags(&mut self, wr_id: u64, op: SendOp, flags: SendFlags, sges: &[Sge]) {
        self.try_post(&SendWork { wr_id, op, flags }, Payload::Sges(sges))
            .expect("the SQ accepts the work request");
    }

    /// Posts a receive work request. Panics if the RQ rejects it.
    pub fn post_receive(&mut self, wr_id: u64, sges: &[Sge]) {
        let rq = self.rq.as_mut().expect("the QP has an RQ, not an SRQ");
        rq.post(wr_id, sges)
            .expect("the RQ accepts the work request");
    }

    /// Rings the doorbell, as an application does after posting receive WQEs to a disconnected QP.
    pub fn ring_doorbell(&self) {
        self.sq.ring_doorbell(&self.app.doorbells);
    }

    /// Reports `count` SRQ WQEs as polled, so that they no longer count against the QP's limits.
    pub fn return_receives(&mut self, count: u32) {
        self.sq.return_receives(count);
    }

    /// Queries the QP's state and attributes.
    pub fn query_status(&self) -> QpStatus {
        reply!(self.app.call(Request::QueryQp(self.id)), QpStatus(status))
    }

    /// Starts connecting to `destination`.
    pub fn start_connect(&self, destination: SocketAddr, params: Params) {
        self.app.call_ok(Request::Connect(
            self.endpoint,
            destination,
            self.id,
            params,
        ));
    }

    /// Accepts the oldest connection request, if there is one.
    pub fn try_accept(&mut self, params: &Params) -> Option<()> {
        self.endpoint = self.app.take_event(|event| match event {
            AsyncEvent::Request { endpoint, .. } => Some(*endpoint),
            _ => None,
        })?;
        self.app
            .call(Request::Accept(self.endpoint, self.id, params.clone()))
            .ok()
            .map(drop)
    }

    /// Removes this QP's `Established` event, if there is one.
    pub fn take_established_event(&self) -> Option<()> {
        let is_ours = |it: &AsyncEvent| matches!(it, AsyncEvent::Established { endpoint, .. } if *endpoint == self.endpoint);
        self.app.take_event(|event| is_ours(event).then_some(()))
    }

    /// Removes this QP's `Disconnected` event, if there is one, and returns its error message,
    /// which is `None` after a graceful close.
    pub fn take_disconnected_event(&self) -> Option<Option<String>> {
        self.app.take_event(|event| match event {
            AsyncEvent::Disconnected(endpoint, error) if *endpoint == self.endpoint => {
                Some(error.clone())
            }
            _ => None,
        })
    }

    /// Moves the QP to `state`, and sets the other attributes of `change`.
    pub fn modify(&self, state: QpState, change: QpChange) {
        let state = Some(state);
        self.app
            .call_ok(Request::ModifyQp(self.id, QpChange { state, ..change }));
    }

    /// Moves the QP to RTR and RTS, with `remote_qp` at `address` as its destination.
    pub fn connect_out_of_band(&self, address: IpAddr, remote_qp: QpId, change: QpChange) {
        let peer = Some(HandPeer {
            address: Some(address),
            source: None,
            qp: remote_qp,
        });
        self.modify(QpState::ReadyToReceive, QpChange { peer, ..change });
        self.modify(QpState::ReadyToSend, change);
    }
}

impl Network {
    /// Connects two QPs. The application of `passive` must be listening at `destination`.
    pub fn connect(
        &mut self,
        active: &TestQp,
        passive: &mut TestQp,
        destination: SocketAddr,
        params: &Params,
    ) -> Option<()> {
        const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
        active.start_connect(destination, params.clone());
        self.run_until(CONNECT_TIMEOUT, || passive.try_accept(params))?;
        self.run_until(CONNECT_TIMEOUT, || active.take_established_event())?;
        self.run_until(CONNECT_TIMEOUT, || passive.take_established_event())
    }
}
