//! One link: a ring of datagram records to and from another shard, which is untrusted.

use std::collections::VecDeque;
use std::sync::Arc;

use rnic_queues::{RingEnd, RingFault, Wake, Wakeup};
use rnic_roce::{CONTROLLED_QKEY, Header, record};
use rnic_stats::DatagramDrop;

use super::{BURST_SIZE, Disposition, LinkPeer, QpPrefix, STALL_TIMEOUT, drop_datagram};
use crate::context::ShardContext;
use crate::time::Nanos;

/// The maximum number of bytes that the gateway queues behind a full ring. A port cannot be paused.
const MAX_BACKLOG_LEN: usize = 4 << 20;

/// A ring that has been found full.
struct Stall {
    /// The stall ends once the peer has consumed this many bytes: all that the ring held. A peer
    /// that reads slowly therefore cannot extend it.
    written_len: u64,
    deadline: Nanos,
}

pub(super) struct Link {
    peer: LinkPeer,
    end: RingEnd,
    wake: Arc<dyn Wake>,
    /// The ring's length at the last wakeup. Until the peer has consumed it, it needs no other.
    woken_len: u64,
    stall: Option<Stall>,
    backlog: VecDeque<(Header, Vec<u8>)>,
    backlog_len: usize,
    /// The ring's length at the last call of [`Self::trim_pages`].
    trimmed_len: u64,
    /// Whether the first unread datagram has been refused.
    is_input_blocked: bool,
    is_corrupt: bool,
    /// Whether the input is limited to the bytes that have been found so far.
    is_closed: bool,
}

impl Link {
    pub fn new(peer: LinkPeer, mut end: RingEnd, wake: Arc<dyn Wake>) -> Self {
        end.set_wakeup(Wakeup::Never);
        Self {
            peer,
            end,
            wake,
            woken_len: 0,
            stall: None,
            backlog: VecDeque::new(),
            backlog_len: 0,
            trimmed_len: 0,
            is_input_blocked: false,
            is_corrupt: false,
            is_closed: false,
        }
    }

    #[inline]
    pub fn prefix(&self) -> QpPrefix {
        self.peer.prefix
    }

    /// Writes a datagram. Call [`Self::wake_peer`] after a burst.
    #[inline]
    pub fn write(&mut self, cx: &mut ShardContext, header: &Header, payload: &[u8]) -> Disposition {
        let len = record::get_len(payload.len());
        match self.end.reserve(len) {
            Ok(Some(buffer)) => {
                record::encode(header, payload, buffer);
                self.end.commit(len);
                Disposition::Consumed
            }
            Ok(None) => self.handle_full_ring(cx),
            Err(RingFault) => drop_datagram(cx, DatagramDrop::Malformed),
        }
    }

    #[cold]
    fn handle_full_ring(&mut self, cx: &mut ShardContext) -> Disposition {
        self.stall
            .take_if(|stall| self.end.consumed_len() >= stall.written_len);
        let stall = self.stall.get_or_insert(Stall {
            written_len: self.end.written_len(),
            deadline: cx.now() + STALL_TIMEOUT,
        });
        match cx.now() < stall.deadline {
            true => Disposition::Blocked,
            false => drop_datagram(cx, DatagramDrop::QueueFull),
        }
    }

    /// Like [`Self::write`], for a datagram that cannot wait at its source.
    #[inline]
    pub fn write_or_queue(&mut self, cx: &mut ShardContext, header: &Header, payload: &[u8]) {
        if self.backlog.is_empty() && self.write(cx, header, payload) == Disposition::Consumed {
            return;
        }
        let backlog_len = self.backlog_len + record::get_len(payload.len());
        if backlog_len > MAX_BACKLOG_LEN {
            drop_datagram(cx, DatagramDrop::QueueFull);
        } else {
            self.backlog.push_back((*header, payload.to_vec()));
            self.backlog_len = backlog_len;
        }
    }

    /// Moves queued datagrams to the ring. Returns true if there was space for any.
    #[cold]
    fn write_backlog(&mut self, cx: &mut ShardContext) -> bool {
        let initial_len = self.backlog_len;
        while let Some((header, payload)) = self.backlog.pop_front() {
            if self.write(cx, &header, &payload) == Disposition::Blocked {
                self.backlog.push_front((header, payload));
                break;
            }
            self.backlog_len -= record::get_len(payload.len());
        }
        self.wake_peer();
        self.backlog_len < initial_len
    }

    /// Wakes the peer if it sleeps.
    #[inline]
    pub fn wake_peer(&mut self) {
        if self.end.needs_wakeup(true) && self.end.load_peer_progress().1 >= self.woken_len {
            self.woken_len = self.end.written_len();
            self.wake.wake();
        }
    }

    #[inline(always)]
    pub fn has_input(&self) -> bool {
        (self.end.unread_len() > 0 || self.end.has_new_input() && !self.is_closed)
            && !self.is_corrupt
    }

    /// Offers a burst of input to `deliver`, and writes the backlog. Returns true on any progress.
    #[inline(always)]
    pub fn poll(
        &mut self,
        cx: &mut ShardContext,
        deliver: &mut impl FnMut(&mut ShardContext, &Header, &[u8]) -> Disposition,
    ) -> bool {
        let has_written = !self.backlog.is_empty() && self.write_backlog(cx);
        if !self.has_input() {
            return has_written;
        }
        let read_len = self.end.read_len();
        if self.read_burst(cx, deliver).is_err() {
            self.is_corrupt = true;
            drop_datagram(cx, DatagramDrop::Malformed);
        }
        has_written || self.end.read_len() != read_len
    }

    #[inline(always)]
    fn read_burst(
        &mut self,
        cx: &mut ShardContext,
        deliver: &mut impl FnMut(&mut ShardContext, &Header, &[u8]) -> Disposition,
    ) -> Result<(), RingFault> {
        self.is_input_blocked = false;
        if !self.is_closed {
            self.end.refresh()?;
        }
        for _ in 0..BURST_SIZE {
            if self.end.unread_len() == 0 {
                break;
            }
            let (header, payload) = record::decode(self.end.peek()?).ok_or(RingFault)?;
            let disposition = match is_authentic(self.peer, cx, &header) {
                true => deliver(cx, &header, payload),
                false => drop_datagram(cx, DatagramDrop::Forged),
            };
            if disposition == Disposition::Blocked {
                self.is_input_blocked = true;
                break;
            }
            let len = record::get_len(payload.len());
            self.end.consume(len);
        }
        Ok(())
    }

    /// Whether [`Self::poll`] must be retried without a wakeup.
    pub fn is_blocked(&self) -> bool {
        self.is_input_blocked || !self.backlog.is_empty()
    }

    /// Requests a wakeup on input. Returns false if input is already pending.
    pub fn prepare_to_sleep(&mut self) -> bool {
        self.end.set_wakeup(Wakeup::OnInput);
        self.is_input_blocked || !self.has_input()
    }

    pub fn clear_sleeping(&mut self) {
        self.end.set_wakeup(Wakeup::Never);
    }

    /// Limits the input to what the peer has written so far, because its WQEs have completed.
    pub fn close(&mut self) {
        if !self.is_closed {
            self.is_corrupt |= self.end.refresh().is_err();
            self.is_closed = true;
            self.backlog.clear();
        }
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    #[inline]
    pub fn has_surplus_pages(&self) -> bool {
        self.end.has_surplus_pages()
    }

    /// Frees the ring's pages if nothing has been written since the last call.
    pub fn trim_pages(&mut self) {
        let written_len = self.end.written_len();
        if std::mem::replace(&mut self.trimmed_len, written_len) == written_len
            && self.has_surplus_pages()
        {
            // The next write finds a corrupt ring too, and counts it.
            let _ = self.end.free_pages();
            self.backlog.shrink_to_fit();
        }
    }
}

/// Whether a QP of `peer` can have sent a datagram with `header`.
#[inline(always)]
fn is_authentic(peer: LinkPeer, cx: &ShardContext, header: &Header) -> bool {
    peer.prefix == QpPrefix::GATEWAY
        || QpPrefix::from_qp(header.source_qp) == peer.prefix
            && cx.params().datagram.is_local(header.source)
            && (peer.is_privileged || header.qkey & CONTROLLED_QKEY == 0)
}
