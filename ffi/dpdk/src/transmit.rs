//! The TX half of a queue.

use std::sync::Arc;
use std::{ptr, slice};

use rnic_dpdk_sys as sys;
use rnic_link::{DeviceTx, TcpOffload, TxBuffer, TxFrame};

use crate::BURST_SIZE;
use crate::access::{LinkState, QueueState};
use crate::counters::QueueCounters;
use crate::handle::PortHandle;
use crate::port_buffer::PortBuffer;

const TCP_HEADER_LEN: usize = 20;
/// i40e treats a smaller TSO segment size as an attack, and its driver rejects it.
const MIN_TSO_SEGMENT_SIZE: u16 = 256;

/// A TX queue. Any thread may use it, one at a time.
pub(crate) struct TxQueue {
    port: Arc<PortHandle>,
    index: u16,
    /// Frames that the driver has not yet accepted, oldest first. Never reallocates.
    staged: Vec<*mut sys::rte_mbuf>,
    /// The link state when the oldest staged frame was built.
    staged_link: LinkState,
    /// The number of frames staged since that link came up, modulo 2^16.
    staged_sequence: u16,
    /// An allocated mbuf that has not been staged, and the address of its data.
    reserved_mbuf: Option<(*mut sys::rte_mbuf, *mut u8)>,
    /// The length of the slice of `reserved_mbuf` that `buffer` last returned.
    reserved_len: usize,
}

// SAFETY: the queue owns the mbufs that it points to, and mbufs have no thread affinity.
unsafe impl Send for TxQueue {}

impl TxQueue {
    pub(crate) fn new(port: Arc<PortHandle>, index: u16) -> Self {
        let (staged, staged_link) = (
            Vec::with_capacity(port.info.max_staged_frames),
            port.access.link(),
        );
        Self {
            port,
            index,
            staged,
            staged_link,
            staged_sequence: 0,
            reserved_mbuf: None,
            reserved_len: 0,
        }
    }

    #[inline]
    fn queue_state(&self) -> &QueueState {
        &self.port.access.queue_states[usize::from(self.index)]
    }

    #[inline]
    fn counters(&self) -> &QueueCounters {
        &self.queue_state().counters
    }

    #[inline]
    fn reserve_mbuf(&mut self, len: usize) -> Option<*mut u8> {
        if len > self.port.info.tx_buffer_size || self.count_free_slots() == 0 {
            return None;
        }
        if self.reserved_mbuf.is_none() {
            let mut data = ptr::null_mut();
            // SAFETY: only this queue uses this pool.
            let mbuf =
                unsafe { sys::rnic_mbuf_alloc(self.queue_state().tx_pool.as_ptr(), &mut data) };
            self.reserved_mbuf = (!mbuf.is_null()).then_some((mbuf, data));
        }
        self.reserved_mbuf.map(|(_, data)| data)
    }

    /// Takes `reserved_mbuf` for a frame that has its first `len` bytes in it. Returns `None` if
    /// those were not reserved, or `offload` is invalid.
    #[inline]
    fn take_reserved_mbuf(
        &mut self,
        len: usize,
        offload: Option<TcpOffload>,
    ) -> Option<(*mut sys::rte_mbuf, *mut u8)> {
        let reserved_len = std::mem::take(&mut self.reserved_len);
        let is_valid_offload = |offload: TcpOffload| {
            self.port.info.has_tcp_checksum_offload
                && offload.l3_len >= if offload.ipv6 { 40 } else { 20 }
                && usize::from(offload.l2_len) + usize::from(offload.l3_len) + TCP_HEADER_LEN <= len
        };
        if !(1..=reserved_len).contains(&len) || !offload.is_none_or(is_valid_offload) {
            self.counters().tx_refused.add(1);
            return None;
        }
        self.reserved_mbuf.take()
    }

    /// Appends `mbuf` to `staged`. Frees it and returns false if the driver rejects `offload`.
    ///
    /// # Safety
    ///
    /// `mbuf` is from [`Self::take_reserved_mbuf`] with this `offload`, and has its length set.
    #[inline]
    unsafe fn stage(&mut self, mut mbuf: *mut sys::rte_mbuf, offload: Option<TcpOffload>) -> bool {
        if let Some(TcpOffload {
            l2_len,
            l3_len,
            ipv6,
            segment_size,
        }) = offload
        {
            let (port_id, has_ip_checksum) = (
                self.port.info.device.0,
                self.port.info.has_ip_checksum_offload,
            );
            // SAFETY: the queue owns `mbuf` and its pools, and the headers are within it. Devices
            // with offloads are started, and do not share their queues.
            unsafe {
                sys::rnic_mbuf_offload_tcp(
                    mbuf,
                    l2_len,
                    l3_len,
                    ipv6,
                    segment_size,
                    has_ip_checksum,
                );
                if !sys::rnic_mbuf_prepare(port_id, self.index, mbuf) {
                    sys::rnic_mbufs_free(&mut mbuf, 1);
                    return false;
                }
            }
        }
        let link = self.port.access.link();
        self.discard_if_stale(link);
        self.staged.push(mbuf);
        self.staged_sequence = self.staged_sequence.wrapping_add(1);
        true
    }

    /// Sends `tail` in place during this call, or else copies it into the frame's mbuf.
    fn commit_with_external_tail(&mut self, frame: TxFrame, tail: &[u8]) -> Option<()> {
        let head_len = frame.len.checked_sub(tail.len())?;
        (frame.len <= self.port.info.tx_buffer_size).then_some(())?;
        let (mbuf, data) = self.take_reserved_mbuf(head_len, frame.offload)?;
        // SAFETY: the queue owns `mbuf`, which holds `frame.len` bytes. If any frame remains staged
        // after `transmit`, this newest one does.
        unsafe {
            sys::rnic_mbuf_set_len(mbuf, frame.len as u16);
            self.stage(mbuf, frame.offload).then_some(())?;
            self.transmit(tail);
            if !self.staged.is_empty() {
                (data.add(head_len)).copy_from_nonoverlapping(tail.as_ptr(), tail.len());
            }
        }
        Some(())
    }

    /// Chains `tail` to the frame's mbuf, and transmits at once.
    fn commit_with_chained_tail(&mut self, frame: TxFrame, tail: &[u8]) -> Option<()> {
        let head_len = frame.len.checked_sub(tail.len())?;
        self.queue_state().gather_pools.as_ref()?;
        if let Some(offload) = frame.offload.filter(|offload| offload.segment_size > 0) {
            let (driver, device) = (&self.queue_state().driver, self.port.info.device);
            (offload.segment_size >= MIN_TSO_SEGMENT_SIZE
                && driver.accepts_tso(device, offload.ipv6))
            .then_some(())?;
        }
        let (mut mbuf, _) = self.take_reserved_mbuf(head_len, frame.offload)?;
        let pools = self.queue_state().gather_pools.as_ref();
        // SAFETY: the queue owns `mbuf`, which holds `head_len` bytes, and is the only user of its pool.
        unsafe {
            sys::rnic_mbuf_set_len(mbuf, head_len as u16);
            if !pools.is_some_and(|pools| pools.append_tail(mbuf, tail)) {
                sys::rnic_mbufs_free(&mut mbuf, 1);
                return None;
            }
            self.stage(mbuf, frame.offload).then_some(())?;
        }
        self.transmit(&[]);
        Some(())
    }

    /// Builds frames in the driver's ring, if it allows that and no older frame is waiting. Returns
    /// their number.
    #[inline]
    fn transmit_in_place(
        &mut self,
        frames: (usize, usize),
        build: &mut dyn FnMut(&mut [u8]) -> TxFrame,
    ) -> usize {
        if !self.queue_state().driver.can_transmit_in_place() {
            return 0;
        }
        self.transmit(&[]);
        if !self.staged.is_empty() {
            return 0;
        }
        let (access, link) = (&self.port.access, self.port.access.link());
        let Some(driver_queue) = self.index.checked_rem(link.queue_count()) else {
            return 0;
        };
        let Some(guard) = access.enter(driver_queue, link) else {
            return 0;
        };
        let driver = &access.queue_states[usize::from(driver_queue)].driver;
        let sent_count = driver.transmit_in_place(&guard, frames, |buffer| build(buffer).len);
        self.counters().tx_frames.add(sent_count);
        self.staged_sequence = self.staged_sequence.wrapping_add(sent_count as u16);
        sent_count
    }

    /// Drops the staged frames if the link is down or has changed, so they never reach another
    /// peer.
    #[inline]
    fn discard_if_stale(&mut self, link: LinkState) {
        if !link.is_up() || link.up_count() != self.staged_link.up_count() {
            self.counters().tx_link_down.add(self.staged.len());
            // SAFETY: the queue owns the staged mbufs, and is the only user of their pool.
            unsafe { sys::rnic_mbufs_free(self.staged.as_mut_ptr(), self.staged.len() as u32) };
            self.staged.clear();
            (self.staged_link, self.staged_sequence) = (link, 0);
        }
    }

    /// Passes the staged frames to the driver. A nonempty `tail` replaces the last bytes of the
    /// newest.
    fn transmit(&mut self, tail: &[u8]) {
        let link = self.port.access.link();
        self.discard_if_stale(link);
        if self.staged.is_empty() {
            return;
        }
        // If the peer has fewer queues than this port, several TX queues share one driver queue.
        let driver_queue = if self.index < link.queue_count() {
            self.index
        } else {
            self.index % link.queue_count()
        };
        let Some(_guard) = self.port.access.enter(driver_queue, link) else {
            return;
        };
        let count = self.staged.len().min(u16::MAX.into());
        let tail = if count == self.staged.len() {
            tail
        } else {
            &[]
        };
        let driver = &self.port.access.queue_states[usize::from(self.index)].driver;
        // SAFETY: `_guard` gives exclusive access to `driver_queue`. The queue owns the staged mbufs and is
        // the only user of their pool, and the newest frame includes `tail`.
        let (consumed_count, error_count) = unsafe {
            driver.transmit(
                self.port.info.device,
                driver_queue,
                &mut self.staged[..count],
                tail,
            )
        };
        self.counters().tx_errors.add(error_count.into());
        self.staged.drain(..usize::from(consumed_count));
        self.counters().tx_frames.add(consumed_count.into());
        self.counters()
            .tx_ring_full
            .add((usize::from(consumed_count) < count).into());
    }
}

impl DeviceTx for TxQueue {
    /// Falls to zero while the TX ring is full.
    fn count_free_slots(&mut self) -> usize {
        self.port.info.max_staged_frames - self.staged.len()
    }

    fn reserve_buffer(&mut self, len: usize) -> Option<&mut [u8]> {
        let Some(data) = self.reserve_mbuf(len) else {
            self.counters().tx_refused.add(1);
            return None;
        };
        self.reserved_len = len;
        self.queue_state()
            .driver
            .prefetch_tx_slot(self.staged_sequence, len);
        // SAFETY: the queue owns `reserved_mbuf`, and `reserve_mbuf` checked that it holds `len`
        // bytes.
        Some(unsafe { slice::from_raw_parts_mut(data, len) })
    }

    /// Transmits as soon as a full burst is staged.
    fn commit(&mut self, frame: TxFrame) {
        let Some((mbuf, _)) = self.take_reserved_mbuf(frame.len, frame.offload) else {
            return;
        };
        // SAFETY: the queue owns `mbuf`, and `frame.len` bytes of it were reserved.
        let is_staged = unsafe {
            sys::rnic_mbuf_set_len(mbuf, frame.len as u16);
            self.stage(mbuf, frame.offload)
        };
        if !is_staged {
            self.counters().tx_errors.add(1);
        } else if self.staged.len().is_multiple_of(BURST_SIZE) {
            self.transmit(&[]);
        }
    }

    fn commit_with_tail(&mut self, frame: TxFrame, tail: &[u8]) -> bool {
        match self.queue_state().driver.supports_external_tail() {
            true => self.commit_with_external_tail(frame, tail),
            false => self.commit_with_chained_tail(frame, tail),
        }
        .is_some()
    }

    fn allocate_buffer(&mut self) -> Option<Box<dyn TxBuffer>> {
        Some(Box::new(PortBuffer::allocate(&self.port, self.index)?))
    }

    fn send_frames(
        &mut self,
        count: usize,
        max_len: usize,
        build: &mut dyn FnMut(&mut [u8]) -> TxFrame,
    ) -> usize {
        let sent_count = self.transmit_in_place((count, max_len), build);
        sent_count + rnic_link::stage_frames(self, count - sent_count, max_len, build)
    }

    fn flush(&mut self) -> bool {
        if !self.staged.is_empty() {
            self.transmit(&[]);
        }
        !self.staged.is_empty()
    }

    fn link_up_count(&self) -> Option<u32> {
        let link = self.port.access.link();
        link.is_up().then(|| link.up_count())
    }
}
