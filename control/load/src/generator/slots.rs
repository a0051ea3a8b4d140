//! The generator's buffers. Each connection has an array of source slots and an array of sink
//! slots. With `--verify`, the data returned to a sink slot must equal the source slot at the same
//! offset.

use std::time::Duration;

use anyhow::{Result, ensure};
use nix::sys::sysinfo::sysinfo;
use rnic_api::raw::Sge;

use super::connector::Connector;
use crate::buffer::{Buffer, UnregisteredBuffer};
use crate::pattern;
use crate::workload::Workload;

pub struct Slots {
    source_buffer: Buffer,
    sink_buffer: Buffer,
    size: usize,
    /// The distance in bytes between the first slots of consecutive connections.
    stride: usize,
    base_offset: usize,
    /// The time taken to register both buffers.
    pub registration_time: Duration,
}

impl Slots {
    pub fn new(connector: &Connector, workload: &Workload) -> Result<Self> {
        let stride = (workload.offset + workload.total_slot_bytes()).next_multiple_of(64);
        let len = stride * workload.connections as usize;
        ensure!(
            2 * len as u64 <= sysinfo()?.ram_total(),
            "the buffers need {} bytes, which exceeds this machine's RAM: lower --size, --working-set or --connections",
            2 * len
        );
        let create_buffer = || {
            UnregisteredBuffer::allocate(connector.rnic(), workload.memory, len)?
                .register_local(&connector.pd)
        };
        let ((mut source_buffer, source_time), (sink_buffer, sink_time)) =
            (create_buffer()?, create_buffer()?);
        // Untouched pages all map the zero page, which would inflate the cache hit rate.
        // SAFETY: no work request has been posted.
        pattern::fill(unsafe { source_buffer.bytes_mut(0, len) }, u64::MAX - 1);
        Ok(Self {
            source_buffer,
            sink_buffer,
            size: workload.size,
            stride,
            base_offset: workload.offset,
            registration_time: source_time + sink_time,
        })
    }

    /// Returns the byte offset of a connection's first slot. Its slots are contiguous.
    pub fn get_first_offset(&self, connection: usize) -> usize {
        connection * self.stride + self.base_offset
    }

    /// Returns the SGE for `slot_count` source slots at `offset`.
    #[inline]
    pub fn source_sge(&self, offset: usize, slot_count: usize) -> Sge {
        self.source_buffer.sge(offset, slot_count * self.size)
    }

    #[inline]
    pub fn sink_sge(&self, offset: usize) -> Sge {
        self.sink_buffer.sge(offset, self.size)
    }

    #[inline]
    pub fn source_bytes(&self, offset: usize) -> &[u8] {
        // SAFETY: no work request writes the source buffer, and its MR has no remote access.
        unsafe { self.source_buffer.bytes(offset, self.size) }
    }

    /// Fills the source slot from `seed`, if given, and poisons the sink slot.
    ///
    /// # Safety
    /// No outstanding work request may reference either slot at `offset`.
    pub unsafe fn prepare(&mut self, offset: usize, seed: Option<u64>) {
        // SAFETY: the caller guarantees that no work request references the slots, and neither MR
        // has remote access.
        let (payload, sink) = unsafe {
            (
                self.source_buffer.bytes_mut(offset, self.size),
                self.sink_buffer.bytes_mut(offset, self.size),
            )
        };
        if let Some(seed) = seed {
            pattern::fill(payload, seed);
        }
        pattern::poison(sink, payload);
    }

    /// Returns the contents of the sink slot.
    ///
    /// # Safety
    /// No outstanding work request may reference the sink slot at `offset`.
    pub unsafe fn sink_bytes(&self, offset: usize) -> &[u8] {
        // SAFETY: the caller guarantees that no work request references the slot, and the MR has no
        // remote access.
        unsafe { self.sink_buffer.bytes(offset, self.size) }
    }
}
