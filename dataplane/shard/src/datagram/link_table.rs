//! A shard's links, and the link that leads to each QP prefix.

use std::collections::BTreeMap;

use rnic_roce::Header;
use rnic_stats::DatagramDrop;
use slab::Slab;

use super::link::Link;
use super::{DatagramEvent, Disposition, QpPrefix, drop_datagram};
use crate::Event;
use crate::context::ShardContext;
use crate::time::{NEVER, Nanos};

/// An idle ring frees its surplus pages after one to two of these intervals.
const TRIM_INTERVAL: Nanos = 1_000_000_000;

#[derive(Clone, Copy)]
enum Route {
    /// [`DatagramEvent::RouteNeeded`] has been posted.
    Pending,
    /// The link with this index.
    Link(usize),
    Gateway,
}

#[derive(Default)]
pub(super) struct LinkTable {
    links: Slab<Link>,
    routes: BTreeMap<QpPrefix, Route>,
    /// The links that have been written since the last call of [`Self::wake_peers`].
    written_links: Vec<usize>,
    has_closed_links: bool,
    trim_deadline: Option<Nanos>,
}

impl LinkTable {
    /// Adds a link, on which later datagrams for its prefix are sent.
    pub fn insert(&mut self, link: Link) {
        self.routes
            .insert(link.prefix(), Route::Link(self.links.insert(link)));
    }

    pub fn close(&mut self, prefix: QpPrefix) {
        self.routes.remove(&prefix);
        for (_, link) in self
            .links
            .iter_mut()
            .filter(|(_, link)| link.prefix() == prefix)
        {
            link.close();
            self.has_closed_links = true;
        }
    }

    pub fn use_gateway(&mut self, prefix: QpPrefix) {
        self.close(prefix);
        self.routes.insert(prefix, Route::Gateway);
    }

    /// Sends a datagram of a local shard's QP.
    #[inline]
    pub fn send(&mut self, cx: &mut ShardContext, header: &Header, payload: &[u8]) -> Disposition {
        let mut prefix = QpPrefix::from_qp(header.destination_qp);
        if !cx.params().datagram.is_local(header.destination) {
            prefix = QpPrefix::GATEWAY;
        }
        let index = loop {
            match (self.routes.get(&prefix), prefix) {
                (Some(&Route::Link(index)), _) => break index,
                (_, QpPrefix::GATEWAY) => return drop_datagram(cx, DatagramDrop::NoRoute),
                (Some(Route::Gateway), _) => prefix = QpPrefix::GATEWAY,
                (Some(Route::Pending), _) => return Disposition::Blocked,
                (None, _) => {
                    self.routes.insert(prefix, Route::Pending);
                    cx.post_event(Event::Datagram(DatagramEvent::RouteNeeded(prefix)));
                    return Disposition::Blocked;
                }
            }
        };
        let disposition = self.links[index].write(cx, header, payload);
        self.record_write(index, cx.now());
        // The gateway captures its own frames.
        if cx.is_capturing() && prefix != QpPrefix::GATEWAY && disposition == Disposition::Consumed
        {
            cx.post_event(Event::Datagram(DatagramEvent::Captured(
                *header,
                payload.to_vec(),
            )));
        }
        disposition
    }

    /// Forwards a datagram that the gateway has received. Returns false if no link leads to its QP.
    #[inline]
    pub fn forward(&mut self, cx: &mut ShardContext, header: &Header, payload: &[u8]) -> bool {
        let Some(&Route::Link(index)) = self.routes.get(&QpPrefix::from_qp(header.destination_qp))
        else {
            return false;
        };
        self.links[index].write_or_queue(cx, header, payload);
        self.record_write(index, cx.now());
        true
    }

    #[inline(always)]
    fn record_write(&mut self, index: usize, now: Nanos) {
        if self.written_links.last() != Some(&index) {
            self.written_links.push(index);
        }
        if self.trim_deadline.is_none() && self.links[index].has_surplus_pages() {
            self.trim_deadline = Some(now + TRIM_INTERVAL);
        }
    }

    /// Ends a burst of [`Self::send`] or [`Self::forward`].
    #[inline]
    pub fn wake_peers(&mut self) {
        while let Some(index) = self.written_links.pop() {
            self.links[index].wake_peer();
        }
    }

    /// Offers each link's input to `deliver`. Returns true if any datagram made progress.
    #[inline(always)]
    pub fn poll(
        &mut self,
        cx: &mut ShardContext,
        mut deliver: impl FnMut(&mut ShardContext, &Header, &[u8]) -> Disposition,
    ) -> bool {
        let mut is_busy = false;
        for (_, link) in &mut self.links {
            is_busy |= link.poll(cx, &mut deliver);
        }
        if self.has_closed_links || cx.now() >= self.trim_deadline() {
            self.free_memory(cx.now());
        }
        is_busy
    }

    #[cold]
    fn free_memory(&mut self, now: Nanos) {
        self.links
            .retain(|_, link| !link.is_closed() || link.has_input());
        self.has_closed_links = self.links.iter().any(|(_, link)| link.is_closed());
        if now >= self.trim_deadline() {
            self.links
                .iter_mut()
                .for_each(|(_, link)| link.trim_pages());
            let has_surplus_pages = self.links.iter().any(|(_, link)| link.has_surplus_pages());
            self.trim_deadline = has_surplus_pages.then_some(now + TRIM_INTERVAL);
        }
    }

    #[inline]
    pub fn trim_deadline(&self) -> Nanos {
        self.trim_deadline.unwrap_or(NEVER)
    }

    /// Whether a closed link may still have input.
    pub fn has_closed_links(&self) -> bool {
        self.has_closed_links
    }

    pub fn is_blocked(&self) -> bool {
        self.links.iter().any(|(_, link)| link.is_blocked())
    }

    pub fn has_input(&self) -> bool {
        self.links.iter().any(|(_, link)| link.has_input())
    }

    pub fn prepare_to_sleep(&mut self) -> bool {
        self.links
            .iter_mut()
            .all(|(_, link)| link.prepare_to_sleep())
    }

    pub fn clear_sleeping(&mut self) {
        self.links
            .iter_mut()
            .for_each(|(_, link)| link.clear_sleeping());
    }
}
