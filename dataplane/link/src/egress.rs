//! Frame output: to the port's queue, to another shard's queue, or to loopback.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use crate::capture::Capture;
use crate::counters::{Counters, DropCause};
use crate::device::{DeviceTx, TxBuffer, TxFrame};
use crate::ethernet::Header;
use crate::handoff::{HandoffAction, PacketBuffer, ShardHandoff};

/// The transmit queue through which a shard reaches the port.
pub enum PortQueue {
    Owned(Box<dyn DeviceTx>),
    /// The queue of the shard with this index.
    Shard(usize),
    /// There is no port.
    None,
}

/// One shard's frame output, with the capture tap and the counters.
pub struct Egress {
    queue: PortQueue,
    handoff: ShardHandoff,
    loopback: VecDeque<PacketBuffer>,
    capture: Option<Capture>,
    counters: Counters,
    /// The time of the current poll iteration.
    now: Duration,
}

impl Egress {
    pub fn new(queue: PortQueue, handoff: ShardHandoff) -> Self {
        Self {
            queue,
            loopback: VecDeque::with_capacity(handoff.free_buffer_count()),
            handoff,
            capture: None,
            counters: Counters::default(),
            now: Duration::ZERO,
        }
    }

    #[inline]
    pub fn now(&self) -> Duration {
        self.now
    }

    #[inline]
    pub fn set_now(&mut self, now: Duration) {
        self.now = now;
    }

    #[inline]
    pub fn handoff(&self) -> &ShardHandoff {
        &self.handoff
    }

    #[inline]
    pub fn handoff_mut(&mut self) -> &mut ShardHandoff {
        &mut self.handoff
    }

    #[inline]
    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    #[inline]
    pub fn counters_mut(&mut self) -> &mut Counters {
        &mut self.counters
    }

    pub fn set_capture(&mut self, capture: Option<Capture>) {
        self.capture = capture;
    }

    #[inline]
    pub fn is_capturing(&self) -> bool {
        self.capture.is_some()
    }

    pub fn has_port(&self) -> bool {
        !matches!(self.queue, PortQueue::None)
    }

    pub fn owns_queue(&self) -> bool {
        matches!(self.queue, PortQueue::Owned(_))
    }

    #[inline]
    pub fn loopback_len(&self) -> usize {
        self.loopback.len()
    }

    /// Dequeues the oldest loopback frame. The caller recycles its buffer.
    #[inline]
    pub fn pop_loopback(&mut self) -> Option<PacketBuffer> {
        self.loopback.pop_front()
    }

    /// Counts and captures a frame received from the port.
    #[inline(always)]
    pub fn record_received(&mut self, frame: &[u8]) {
        self.counters.received += 1;
        self.counters.received_bytes += frame.len() as u64;
        if let Some(capture) = &self.capture {
            capture.record(self.now, frame);
        }
    }

    /// Counts and captures an IP packet from `source` that a kernel socket has sent.
    pub fn record_socket_packet(&mut self, source: IpAddr, packet: &[u8]) {
        self.counters.sent += 1;
        self.counters.sent_bytes += packet.len() as u64;
        if let Some(capture) = &self.capture {
            capture.record_packet(self.now, source, packet.len(), |ip| {
                ip.copy_from_slice(packet)
            });
        }
    }

    /// Returns the number of frames that can be sent now, to loopback or to the port.
    #[inline]
    pub fn count_free_slots(&mut self, is_loopback: bool) -> usize {
        match &mut self.queue {
            PortQueue::Owned(queue) if !is_loopback => queue.count_free_slots(),
            _ => self.handoff.free_buffer_count(),
        }
    }

    /// Wakes the shards that were sent frames and flushes the port's queue. Returns true if frames
    /// remain staged.
    #[inline]
    pub fn flush(&mut self) -> bool {
        self.handoff.flush();
        match &mut self.queue {
            PortQueue::Owned(queue) => queue.flush(),
            PortQueue::Shard(_) | PortQueue::None => false,
        }
    }

    /// Sends a frame with `header` and a zeroed payload of `len` bytes that `fill` writes. Returns
    /// false if no buffer is available.
    pub fn send_packet(
        &mut self,
        is_loopback: bool,
        header: &Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        /// Ethernet's minimum frame length without the FCS. Not every port pads to it.
        const MIN_FRAME_LEN: usize = 60;
        let frame_len = (header.len() + len).max(MIN_FRAME_LEN);
        self.send(is_loopback, frame_len, |frame| {
            let buffer = header.write(frame);
            buffer.fill(0);
            fill(&mut buffer[..len]);
            TxFrame::without_offload(frame)
        })
    }

    /// Sends a complete Ethernet frame through the port.
    pub fn send_frame(&mut self, frame: &[u8]) {
        self.send(false, frame.len(), |buffer| {
            buffer.copy_from_slice(frame);
            TxFrame::without_offload(buffer)
        });
    }

    /// Returns memory that the port transmits in place, if it has any.
    #[inline]
    pub fn allocate_buffer(&mut self) -> Option<Box<dyn TxBuffer>> {
        match &mut self.queue {
            PortQueue::Owned(queue) => queue.allocate_buffer(),
            PortQueue::Shard(_) | PortQueue::None => None,
        }
    }

    /// Has the port gather `frame` from `headers` and `tail`. Returns false if it cannot. The frame
    /// is not captured.
    pub fn send_with_tail(&mut self, frame: TxFrame, headers: &[u8], tail: &[u8]) -> bool {
        let PortQueue::Owned(queue) = &mut self.queue else {
            return false;
        };
        let Some(buffer) = queue.reserve_buffer(headers.len()) else {
            return false;
        };
        buffer.copy_from_slice(headers);
        let is_sent = queue.commit_with_tail(frame, tail);
        if is_sent {
            self.counters.sent += 1;
            self.counters.sent_bytes += frame.len as u64;
        }
        is_sent
    }

    /// Sends `count` frames of at most `max_len` bytes, each written by `build`. Returns false, and
    /// sends none, unless the queue has slots for all. If it then runs out of buffers, the remaining
    /// frames are lost.
    #[inline(always)]
    pub fn send_frames(
        &mut self,
        is_loopback: bool,
        (count, max_len): (usize, usize),
        mut build: impl FnMut(&mut [u8]) -> TxFrame,
    ) -> bool {
        if self.count_free_slots(is_loopback) < count {
            self.counters.count_drop(DropCause::TransmitFull);
            return false;
        }
        match &mut self.queue {
            PortQueue::Owned(queue) if !is_loopback && self.capture.is_none() => {
                let sent_bytes = &mut self.counters.sent_bytes;
                let sent_count = queue.send_frames(count, max_len, &mut |buffer| {
                    let frame = build(buffer);
                    *sent_bytes += frame.len as u64;
                    frame
                });
                self.counters.sent += sent_count as u64;
                sent_count > 0
            }
            _ => {
                (0..count)
                    .take_while(|_| self.send(is_loopback, max_len, &mut build))
                    .count()
                    > 0
            }
        }
    }

    /// Sends a frame of at most `len` bytes, which `build` writes. Returns false if no buffer is
    /// available.
    #[inline(always)]
    pub fn send(
        &mut self,
        is_loopback: bool,
        len: usize,
        build: impl FnOnce(&mut [u8]) -> TxFrame,
    ) -> bool {
        let (buffer, relayed) = match &mut self.queue {
            PortQueue::Owned(queue) if !is_loopback => (queue.reserve_buffer(len), false),
            _ => (self.handoff.reserve_buffer(len), !is_loopback),
        };
        let Some(buffer) = buffer else {
            self.counters.count_drop(DropCause::TransmitFull);
            return false;
        };
        let frame = build(buffer);
        // The shard that owns the queue captures and counts a relayed frame.
        if let Some(capture) = self.capture.as_ref().filter(|_| !relayed) {
            capture.record(self.now, &buffer[..frame.len]);
        }
        match &mut self.queue {
            PortQueue::Owned(queue) if !is_loopback => {
                queue.commit(frame);
                self.counters.sent += 1;
                self.counters.sent_bytes += frame.len as u64;
            }
            _ => self.commit_pooled(is_loopback, frame.len),
        }
        true
    }

    fn commit_pooled(&mut self, is_loopback: bool, len: usize) {
        if is_loopback {
            self.loopback.extend(self.handoff.take_reserved(len));
            self.counters.local += 1;
        } else if let PortQueue::Shard(shard) = self.queue
            && let Err(cause) = self
                .handoff
                .post_reserved(shard, HandoffAction::Transmit, len)
        {
            self.counters.count_drop(cause);
        }
    }

    /// Whether this shard owns a transmit queue that has a free slot.
    pub fn can_relay(&mut self) -> bool {
        match &mut self.queue {
            PortQueue::Owned(queue) => queue.count_free_slots() > 0,
            PortQueue::Shard(_) | PortQueue::None => false,
        }
    }

    /// The number of link-up transitions so far, or `None` while the link is down.
    pub fn link_up_count(&self) -> Option<u32> {
        match &self.queue {
            PortQueue::Owned(queue) => queue.link_up_count(),
            PortQueue::Shard(_) => self.handoff.shared().link_up_count(),
            PortQueue::None => None,
        }
    }
}
