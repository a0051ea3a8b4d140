//! Handoff of frames and neighbor updates between shards. Each buffer returns to the pool of the
//! shard that owns it.

use std::net::IpAddr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, fence};
use std::sync::{Arc, OnceLock};

use crossbeam_queue::ArrayQueue;

use crate::counters::DropCause;
use crate::ethernet::{self, Mac};
use crate::ip;

/// The capacity of each buffer. Its pages become resident only as frames reach them.
const MAX_FRAME_LEN: usize = ethernet::VLAN_HEADER_LEN + ip::IPV6_HEADER_LEN + u16::MAX as usize;
/// A single shard uses its buffers only for loopback, so its pool is smaller.
const SINGLE_SHARD_BUFFER_COUNT: usize = 128;
const MULTI_SHARD_BUFFER_COUNT: usize = 512;
const FRAME_QUEUE_CAPACITY: usize = 2 * MULTI_SHARD_BUFFER_COUNT;
const UPDATE_QUEUE_CAPACITY: usize = 256;

/// A frame in a pooled buffer.
pub struct PacketBuffer {
    bytes: Vec<u8>,
    len: usize,
    owner_shard: usize,
}

impl PacketBuffer {
    #[inline]
    pub fn frame(&mut self) -> &mut [u8] {
        &mut self.bytes[..self.len]
    }
}

/// What the destination shard does with a frame.
#[derive(Clone, Copy)]
pub enum HandoffAction {
    /// Deliver the frame. It has been validated and belongs to a flow of the destination shard.
    Deliver,
    /// Transmit the frame through the port.
    Transmit,
    /// Forward the frame to the kernel tap.
    Kernel,
}

/// An IP-to-MAC mapping that one shard learned from ARP or NDP.
#[derive(Clone, Copy)]
pub struct NeighborUpdate {
    pub ip: IpAddr,
    pub mac: Mac,
    /// Whether the message targeted a local address. Only such a message creates a new entry.
    pub is_targeted_at_us: bool,
}

struct Mailbox {
    frames: [ArrayQueue<PacketBuffer>; 3],
    returned: ArrayQueue<Vec<u8>>,
    updates: ArrayQueue<NeighborUpdate>,
    sleeping: AtomicBool,
    wake: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

/// The state that all links of one RNIC share.
pub struct SharedState {
    mailboxes: Vec<Mailbox>,
    accepts_datagrams: AtomicBool,
    /// The port's link-up count plus 1, or 0 while the link is down. Read by shards that have no
    /// queue.
    link_up_count: AtomicU64,
}

impl SharedState {
    pub fn new(shard_count: usize, accepts_datagrams: bool) -> Arc<Self> {
        let size = |size| if shard_count > 1 { size } else { 1 };
        let mailbox = |_| Mailbox {
            frames: std::array::from_fn(|_| ArrayQueue::new(size(FRAME_QUEUE_CAPACITY))),
            returned: ArrayQueue::new(size(MULTI_SHARD_BUFFER_COUNT)),
            updates: ArrayQueue::new(size(UPDATE_QUEUE_CAPACITY)),
            sleeping: AtomicBool::new(false),
            wake: OnceLock::new(),
        };
        Arc::new(Self {
            mailboxes: (0..shard_count).map(mailbox).collect(),
            accepts_datagrams: accepts_datagrams.into(),
            link_up_count: AtomicU64::new(0),
        })
    }

    pub fn accepts_datagrams(&self) -> bool {
        self.accepts_datagrams.load(Relaxed)
    }

    pub fn enable_datagrams(&self) {
        self.accepts_datagrams.store(true, Relaxed);
    }

    pub fn link_up_count(&self) -> Option<u32> {
        self.link_up_count
            .load(Relaxed)
            .checked_sub(1)
            .map(|count| count as u32)
    }

    pub fn set_link_up_count(&self, link_up_count: Option<u32>) {
        let value = link_up_count.map_or(0, |count| u64::from(count) + 1);
        self.link_up_count.store(value, Relaxed);
    }
}

/// One shard's buffer pool and its access to the mailboxes of all shards.
pub struct ShardHandoff {
    shared: Arc<SharedState>,
    index: usize,
    shard_count: usize,
    /// LIFO, so that a reused buffer is likely to be in the cache.
    free_buffers: Vec<Vec<u8>>,
    /// Bit N is set if shard N was sent a message since the last flush.
    wakeup_mask: u64,
}

impl ShardHandoff {
    pub fn new(shared: Arc<SharedState>, index: usize) -> Self {
        let shard_count = shared.mailboxes.len();
        let buffers = if shard_count > 1 {
            MULTI_SHARD_BUFFER_COUNT
        } else {
            SINGLE_SHARD_BUFFER_COUNT
        };
        Self {
            shared,
            index,
            shard_count,
            free_buffers: (0..buffers)
                .map(|_| Vec::with_capacity(MAX_FRAME_LEN))
                .collect(),
            wakeup_mask: 0,
        }
    }

    pub fn shared(&self) -> &SharedState {
        &self.shared
    }

    #[inline]
    pub fn index(&self) -> usize {
        self.index
    }

    #[inline]
    pub fn shard_count(&self) -> usize {
        self.shard_count
    }

    fn mailbox(&self) -> &Mailbox {
        &self.shared.mailboxes[self.index]
    }

    #[inline]
    pub fn free_buffer_count(&self) -> usize {
        self.free_buffers.len()
    }

    /// Returns `len` bytes of the next free buffer. It stays in the pool until
    /// [`Self::take_reserved`].
    #[inline]
    pub fn reserve_buffer(&mut self, len: usize) -> Option<&mut [u8]> {
        let bytes = self
            .free_buffers
            .last_mut()
            .filter(|_| len <= MAX_FRAME_LEN)?;
        if bytes.len() < len {
            bytes.resize(len, 0);
        }
        Some(&mut bytes[..len])
    }

    /// Removes the reserved buffer from the pool, as a frame of `len` bytes.
    #[inline]
    pub fn take_reserved(&mut self, len: usize) -> Option<PacketBuffer> {
        let owner_shard = self.index;
        self.free_buffers.pop().map(|bytes| PacketBuffer {
            bytes,
            len,
            owner_shard,
        })
    }

    /// Enqueues the reserved buffer for `shard`, as a frame of `len` bytes.
    pub fn post_reserved(
        &mut self,
        shard: usize,
        action: HandoffAction,
        len: usize,
    ) -> Result<(), DropCause> {
        let packet_buffer = self.take_reserved(len).ok_or(DropCause::HandOverFull)?;
        self.wakeup_mask |= 1 << shard;
        let posted = self.shared.mailboxes[shard].frames[action as usize].push(packet_buffer);
        posted.map_err(|packet_buffer| {
            self.recycle(packet_buffer);
            DropCause::HandOverFull
        })
    }

    pub fn post_copy(
        &mut self,
        shard: usize,
        action: HandoffAction,
        frame: &[u8],
    ) -> Result<(), DropCause> {
        let buffer = self
            .reserve_buffer(frame.len())
            .ok_or(DropCause::HandOverFull)?;
        buffer.copy_from_slice(frame);
        self.post_reserved(shard, action, frame.len())
    }

    pub fn pop_frame(&self, action: HandoffAction) -> Option<PacketBuffer> {
        pop_if_nonempty(&self.mailbox().frames[action as usize])
    }

    #[inline]
    pub fn recycle(&mut self, packet_buffer: PacketBuffer) {
        if packet_buffer.owner_shard == self.index {
            self.free_buffers.push(packet_buffer.bytes);
        } else {
            // Cannot fail: the queue's capacity equals the owner's buffer count.
            let _ = self.shared.mailboxes[packet_buffer.owner_shard]
                .returned
                .push(packet_buffer.bytes);
        }
    }

    /// Moves the buffers that other shards have returned into the pool.
    pub fn reclaim_buffers(&mut self) {
        while let Some(bytes) = pop_if_nonempty(&self.mailbox().returned) {
            self.free_buffers.push(bytes);
        }
    }

    /// Sends `update` to every other shard. A shard whose queue is full misses it and repeats its
    /// own request.
    pub fn broadcast_neighbor_update(&mut self, update: NeighborUpdate) {
        for (shard, mailbox) in self.shared.mailboxes.iter().enumerate() {
            if shard != self.index && mailbox.updates.push(update).is_ok() {
                self.wakeup_mask |= 1 << shard;
            }
        }
    }

    pub fn pop_neighbor_update(&self) -> Option<NeighborUpdate> {
        pop_if_nonempty(&self.mailbox().updates)
    }

    pub fn set_waker(&self, wake: Box<dyn Fn() + Send + Sync>) {
        let _ = self.mailbox().wake.set(wake);
    }

    /// Wakes each sleeping shard that was sent a message since the last flush.
    #[inline]
    pub fn flush(&mut self) {
        if self.wakeup_mask == 0 {
            return;
        }
        // Pairs with the fence in `prepare_to_sleep`: either the destination sees the message, or
        // this shard sees its `sleeping` flag.
        fence(SeqCst);
        while self.wakeup_mask != 0 {
            let mailbox = &self.shared.mailboxes[self.wakeup_mask.trailing_zeros() as usize];
            self.wakeup_mask &= self.wakeup_mask - 1;
            if mailbox.sleeping.load(Relaxed) && mailbox.sleeping.swap(false, Relaxed) {
                mailbox.wake.get().inspect(|wake| wake());
            }
        }
    }

    /// Sets the `sleeping` flag. Returns false if a message is already pending.
    pub fn prepare_to_sleep(&self) -> bool {
        let mailbox = self.mailbox();
        mailbox.sleeping.store(true, Relaxed);
        fence(SeqCst);
        mailbox.updates.is_empty() && mailbox.frames.iter().all(ArrayQueue::is_empty)
    }

    pub fn clear_sleeping(&self) {
        let sleeping = &self.mailbox().sleeping;
        if sleeping.load(Relaxed) {
            sleeping.store(false, Relaxed);
        }
    }
}

/// Checks for emptiness first, because `ArrayQueue::pop` executes a fence on an empty queue.
fn pop_if_nonempty<T>(queue: &ArrayQueue<T>) -> Option<T> {
    if queue.is_empty() { None } else { queue.pop() }
}
