//! Shared receive queues.

use std::num::NonZeroU8;
use std::sync::Arc;

use parking_lot::Mutex;
use rnic_protocol::{Reply, Request, Result, XrcSrqAttributes};
use rnic_queues::{PostError, ReceiveLayout, ReceiveSlots, RqProducer, Sge, SrqId};

use super::client::{Client, reply};
use super::dispatcher::EventSource;
use super::{Channel, Cq, Pd, Rnic};

/// The attributes of a new SRQ.
#[derive(Clone, Copy)]
pub struct SrqConfig<'a> {
    /// The minimum number of WQEs.
    pub depth: u32,
    /// The maximum number of SGEs in a receive.
    pub sges: u32,
    /// The channel for the event that [`Srq::set_limit`] requests.
    pub events: Option<&'a Channel>,
}

/// A shared receive queue (SRQ).
#[derive(Clone)]
pub struct Srq(Arc<Inner>);

struct Inner {
    pd: Pd,
    id: SrqId,
    layout: ReceiveLayout,
    producer: Mutex<RqProducer>,
    slots: ReceiveSlots,
    _xrc: Option<XrcParents>,
}

/// What an XRC SRQ holds until it has been destroyed.
struct XrcParents {
    _domain: Pd,
    cq: Cq,
    cqe_tag: NonZeroU8,
}

impl Drop for XrcParents {
    fn drop(&mut self) {
        self.cq.remove_xrc_srq(self.cqe_tag);
    }
}

impl Rnic {
    /// Returns whether another application has an XRC domain for `file`, a device number and an inode
    /// number. In the same step, `domain` becomes such a domain until it is dropped.
    pub fn open_xrc_file(&self, file: (u64, u64), domain: Option<&Pd>) -> Result<bool> {
        if let Some(domain) = domain {
            self.0.check_same(domain.client(), "XRC domain")?;
        }
        let request = Request::OpenXrcFile(file, domain.map(Pd::id));
        Ok(reply!(self.0.call(request), Flag(is_open_elsewhere)))
    }
}

impl Pd {
    /// Creates an SRQ.
    pub fn create_srq(&self, config: &SrqConfig<'_>) -> Result<Srq> {
        let request = Request::CreateSrq {
            pd: self.id(),
            depth: config.depth,
            sges: config.sges,
        };
        self.request_srq(request, config, None)
    }

    /// Creates an XRC SRQ, whose receives complete in `cq`. A peer names it by its [`Srq::id`],
    /// through any [`QpType::XrcRecv`](super::QpType::XrcRecv) QP of the PD `domain`. Such requests
    /// access the MRs of this PD. Dropping the SRQ removes its completions from `cq`.
    pub fn create_xrc_srq(&self, config: &SrqConfig<'_>, domain: &Pd, cq: &Cq) -> Result<Srq> {
        self.client().check_same(domain.client(), "XRC domain")?;
        let (cq_id, cqe_tag) = (cq.get_checked_id(self.client())?, cq.reserve_xrc_tag()?);
        let parents = XrcParents {
            _domain: domain.clone(),
            cq: cq.clone(),
            cqe_tag,
        };
        let request = Request::CreateXrcSrq(XrcSrqAttributes {
            pd: self.id(),
            depth: config.depth,
            sges: config.sges,
            domain: domain.id(),
            cq: cq_id,
            cqe_tag,
        });
        let srq = self.request_srq(request, config, Some(parents))?;
        cq.add_xrc_srq(cqe_tag, srq.slots().clone());
        Ok(srq)
    }

    fn request_srq(
        &self,
        request: Request,
        config: &SrqConfig<'_>,
        xrc: Option<XrcParents>,
    ) -> Result<Srq> {
        let client = self.client();
        let (id, layout) = reply!(client.call(request), Srq(id, layout));
        let mut producer = RqProducer::new(client.control.heap(), layout)?;
        let srq = Srq(Arc::new(Inner {
            pd: self.clone(),
            id,
            layout,
            slots: producer.hold_slots(),
            producer: Mutex::new(producer),
            _xrc: xrc,
        }));
        if let Some(channel) = config.events {
            channel.subscribe(client, EventSource::Srq(id))?;
        }
        Ok(srq)
    }
}

impl Srq {
    /// The ID that identifies this SRQ in events.
    pub fn id(&self) -> SrqId {
        self.0.id
    }

    pub(super) fn get_checked_id(&self, client: &Client) -> Result<SrqId> {
        client.check_same(self.0.pd.client(), "shared receive queue")?;
        Ok(self.id())
    }

    pub(super) fn slots(&self) -> &ReceiveSlots {
        &self.0.slots
    }

    /// The capacity in WQEs. A WQE occupies its slot until its completion has been polled.
    pub fn depth(&self) -> u32 {
        self.0.layout.depth
    }

    /// The maximum number of SGEs in a receive.
    pub fn sges(&self) -> u32 {
        self.0.layout.max_sges
    }

    /// Whether a QP or another handle refers to this SRQ.
    pub fn in_use(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// Posts a receive.
    ///
    /// # Safety
    ///
    /// As for [`Qp::post_receive`](super::Qp::post_receive).
    #[inline]
    pub unsafe fn post_receive(&self, wr_id: u64, sges: &[Sge]) -> Result<(), PostError> {
        self.0.pd.client().check_can_post()?;
        self.0.producer.lock().post(wr_id, sges)
    }

    /// Requests one event when fewer than `limit` receives are posted. A `limit` of 0 cancels the
    /// request.
    pub fn set_limit(&self, limit: u32) -> Result<()> {
        (self.0.pd.client()).call_unit(Request::SetSrqLimit(self.id(), limit))
    }

    /// The limit, or 0 once its event has been raised.
    pub fn limit(&self) -> u32 {
        match self.0.pd.client().call(Request::SrqLimit(self.id())) {
            Ok(Reply::Count(limit)) => limit,
            _ => 0,
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let client = self.pd.client();
        client.destroy_object(Request::DestroySrq(self.id));
        client.dispatcher.unregister(EventSource::Srq(self.id));
    }
}
