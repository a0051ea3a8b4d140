//! The outstanding work requests of every queue, and the rules that they must follow.
//!
//! A request is outstanding until the program has polled its completion, or a later one of its send
//! queue. A program may also know of its delivery from the peer's reply, so the rules for a send work
//! request end with the next receive completion or one-sided operation on its QP.

mod memory;
mod receives;
mod sends;

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::ptr::NonNull;
use std::rc::Rc;

use rnic_api::raw::{self, CqId, Opcode, QpId, QpState, Sge, SrqId};

use super::receive_map::ReceiveMap;
use super::report::{Bug, report_bug};
use super::request::{Buffer, Entry, Region};
use crate::call_site::CallSite;
use crate::sys::*;
use crate::tools::valgrind;

/// A QP's own receive queue, or an SRQ.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReceiveQueueId {
    Qp(QpId),
    Srq(SrqId),
}

impl fmt::Display for ReceiveQueueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Qp(id) => write!(f, "QP {id}"),
            Self::Srq(id) => write!(f, "SRQ {id}"),
        }
    }
}

/// The attributes with which the program has created a QP.
pub struct QpInfo {
    pub send_cq: CqId,
    pub receive_cq: CqId,
    pub srq: Option<SrqId>,
    /// The requested depths. The actual ones are rounded up.
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub signal_all: bool,
}

struct TrackedQp {
    raw: NonNull<raw::Qp>,
    info: QpInfo,
    site: CallSite,
    /// Whether the program has posted to its send queue, and to its receive queue.
    has_posted: [bool; 2],
    sends: VecDeque<Entry>,
    /// The number of entries at the front of `sends` that the program may know to be delivered.
    delivered_count: usize,
    /// The number of consecutive unsignaled requests at the end of `sends`.
    unsignaled_count: u32,
}

impl TrackedQp {
    fn raw(&self) -> &raw::Qp {
        // SAFETY: `Tracker::add_qp` requires that the QP outlives this record.
        unsafe { self.raw.as_ref() }
    }

    /// Whether the RNIC may still execute its requests.
    fn is_active(&self) -> bool {
        use QpState::{Init, ReadyToReceive, ReadyToSend};
        (self.raw().query()).is_ok_and(|it| matches!(it.state, Init | ReadyToReceive | ReadyToSend))
    }
}

#[derive(Default)]
struct ReceiveQueue {
    entries: VecDeque<Entry>,
    /// Whether the program gives several receives one `wr_id`, so that it does not identify a buffer.
    shares_wr_ids: bool,
    /// Whether this is an SRQ of a UD QP.
    has_ud_qp: bool,
    /// For an XRC SRQ, its CQ.
    xrc_cq: Option<CqId>,
}

#[derive(Default)]
struct TrackedCq {
    depth: u32,
    /// The number of outstanding requests that will add a CQE, except those of SRQs.
    expected_count: u32,
}

#[derive(Default)]
pub struct Tracker {
    regions: BTreeMap<u32, Rc<Region>>,
    qps: BTreeMap<QpId, TrackedQp>,
    cqs: BTreeMap<CqId, TrackedCq>,
    receive_queues: BTreeMap<ReceiveQueueId, ReceiveQueue>,
    receive_map: ReceiveMap<ReceiveQueueId>,
}

/// Yields the entries of a request, given the values that they share.
#[inline]
fn create_entries<'a>(
    regions: &'a BTreeMap<u32, Rc<Region>>,
    (wr_id, opcode, site): (u64, Opcode, CallSite),
    sges: &'a [Sge],
) -> impl Iterator<Item = Entry> + 'a {
    (0..sges.len().max(1)).map(move |index| Entry {
        wr_id,
        opcode,
        site,
        buffer: (sges.get(index)).and_then(|sge| Buffer::new(regions.get(&sge.lkey.0)?, sge)),
        is_signaled: true,
        is_last: index + 1 >= sges.len(),
        checksum: None,
        epoch: 0,
        map_key: None,
    })
}

/// Tells valgrind that the RNIC has filled up to `remaining_len` bytes of `entry`, and subtracts them.
#[inline]
fn mark_filled(entry: &Entry, remaining_len: &mut usize) {
    if let Some(Buffer { addresses, .. }) = &entry.buffer {
        let len = addresses.len().min(*remaining_len);
        valgrind::mark_defined(addresses.start, len);
        *remaining_len -= len;
    }
}

impl Tracker {
    /// Records the depth of a new or resized CQ.
    pub fn set_cq_depth(&mut self, id: CqId, depth: u32) {
        self.cqs.entry(id).or_default().depth = depth;
    }

    pub fn remove_cq(&mut self, id: CqId) {
        self.cqs.remove(&id);
    }

    /// # Safety
    /// [`Self::remove_qp`] is called before `qp` is moved or dropped.
    pub unsafe fn add_qp(&mut self, qp: &raw::Qp, info: QpInfo) {
        if let Some(srq) = info.srq.filter(|_| qp.qp_type() == raw::QpType::Ud) {
            let queue = self.receive_queues.entry(ReceiveQueueId::Srq(srq));
            queue.or_default().has_ud_qp = true;
        }
        let tracked = TrackedQp {
            raw: qp.into(),
            info,
            site: CallSite::capture(),
            has_posted: [false; 2],
            sends: VecDeque::new(),
            delivered_count: 0,
            unsignaled_count: 0,
        };
        self.qps.insert(qp.id(), tracked);
    }

    /// Discards the requests of a QP that has been reset.
    pub fn reset_qp(&mut self, id: QpId) {
        let receive_count = self.remove_receive_queue(ReceiveQueueId::Qp(id));
        let Some(qp) = self.qps.get_mut(&id) else {
            return;
        };
        let send_count = (qp.sends.drain(..)).filter(|it| it.is_last && it.is_signaled);
        let counts = [
            (qp.info.send_cq, send_count.count()),
            (qp.info.receive_cq, receive_count),
        ];
        (qp.delivered_count, qp.unsignaled_count) = (0, 0);
        for (cq, count) in counts {
            self.release_cqes(cq, count as u32);
        }
    }

    pub fn remove_qp(&mut self, id: QpId) {
        self.reset_qp(id);
        self.qps.remove(&id);
    }

    /// Processes a completion that the program is about to get from the CQ `cq`.
    #[inline]
    pub fn handle_completion(&mut self, cq: CqId, completion: &ibv_wc) {
        match completion.opcode & IBV_WC_RECV {
            0 => self.complete_sends(cq, completion),
            _ => self.complete_receive(cq, completion),
        }
    }

    #[inline]
    fn release_cqes(&mut self, cq: CqId, count: u32) {
        if let Some(cq) = self.cqs.get_mut(&cq) {
            cq.expected_count = cq.expected_count.saturating_sub(count);
        }
    }
}

impl TrackedQp {
    /// Checks the CQ of a new request, whose last entry is `entry`.
    ///
    /// Libraries create QPs that they never use, signal selectively, and share a CQ among queues that
    /// are never all full. So a depth is compared only for one queue, if its first request has a CQE.
    #[inline]
    fn check_cq(&mut self, cqs: &mut BTreeMap<CqId, TrackedCq>, entry: &Entry) {
        let is_receive = entry.opcode == Opcode::Receive;
        let (id, queue_depth, reason) = match is_receive {
            true => (
                self.info.receive_cq,
                self.info.max_recv_wr,
                "max_recv_wr is",
            ),
            false => (self.info.send_cq, self.info.max_send_wr, "max_send_wr is"),
        };
        let is_first = !std::mem::replace(&mut self.has_posted[usize::from(is_receive)], true);
        let Some(cq) = cqs.get_mut(&id).filter(|_| entry.is_signaled) else {
            return;
        };
        cq.expected_count += 1;
        let (count, reason) = match is_first && queue_depth > cq.depth {
            true => (queue_depth, reason),
            false => (cq.expected_count, "the outstanding requests will add"),
        };
        if count > cq.depth {
            let (qp, depth, site) = (self.raw().id(), cq.depth, self.site);
            let details = format_args!(
                "QP {qp}: {entry}\n    CQ {id} has {depth} entries, but {reason} {count}\n    \
                 QP created by {site}"
            );
            report_bug(Bug::CqTooSmall, site, details);
        }
    }
}
