//! Access to the memory that an attached application registers.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use rnic_node::Session;
use rnic_protocol::{ControlChannel, Error, ErrorKind, Result};
use rnic_queues::{
    AtomicLock, GuardLayout, Memory, ProcessMemory, QueueAllocator, SharedBlock, SharedMemory,
};

/// Each mapping holds a descriptor. Further allocations are accessed through `/proc/PID/mem`.
const MAX_MAPPINGS: usize = 128;

pub struct ClientMemory {
    process: Option<Arc<ProcessMemory>>,
    /// The mapped memfds, by inode number.
    mappings: HashMap<u64, Weak<SharedMemory>>,
    max_mapped_bytes: usize,
    /// Where an application with a local shard allocates its mapping guards.
    guard_heap: Option<Arc<SharedMemory>>,
    /// The number of the RNIC's shards, and the local one.
    shard_count: usize,
}

impl ClientMemory {
    /// `process` is the application's `/proc/self/mem`.
    pub fn new(
        session: &Session,
        process: Option<OwnedFd>,
        max_mapped_bytes: usize,
    ) -> Result<Self> {
        let (info, heap) = (session.session_info(), session.heap());
        let shard_count = info.device.shards + 1;
        let (lock, guard_heap) = match &info.local_shard {
            Some(local) => {
                let len = info
                    .device
                    .limits
                    .get_guard_heap_len(shard_count)
                    .min(heap.len());
                let guard_heap = SharedMemory::create(len)?;
                (
                    SharedBlock::open(heap, local.atomic_lock)?,
                    Some(guard_heap),
                )
            }
            None => (QueueAllocator::new(4096)?.create_block(1)?, None),
        };
        Ok(Self {
            process: process.and_then(|fd| ProcessMemory::new(fd, AtomicLock::new(lock)).ok()),
            mappings: HashMap::new(),
            max_mapped_bytes,
            guard_heap,
            shard_count,
        })
    }

    pub fn guard_heap(&self) -> Option<&SharedMemory> {
        self.guard_heap.as_deref()
    }

    /// Resolves `len` bytes at `address` in the application. `shared` is the memfd that backs them
    /// and their offset in it, if there is one. `guard` is in the guard heap.
    pub fn resolve(
        &mut self,
        address: u64,
        len: usize,
        shared: Option<(OwnedFd, usize)>,
        guard: Option<GuardLayout>,
    ) -> Result<Memory> {
        let mut memory = self.find_bytes(address, len, shared)?;
        if let Some((layout, heap)) = guard.zip(self.guard_heap.as_ref()) {
            (memory.open_guard(heap, layout, self.shard_count))
                .map_err(|_| Error::invalid("the MR's mapping guard is invalid"))?;
        }
        Ok(memory)
    }

    fn find_bytes(
        &mut self,
        address: u64,
        len: usize,
        shared: Option<(OwnedFd, usize)>,
    ) -> Result<Memory> {
        let bad_memory = |reason| Error::new(ErrorKind::BadMemory, reason);
        if let Some((fd, offset)) = shared
            && let Some(mapping) = self.map(fd)?
        {
            return Memory::shared(mapping, offset, len)
                .ok_or_else(|| bad_memory("the MR extends past the end of its allocation"));
        }
        let reason = "the dataplane cannot access this program's memory for a remote connection: the program could not open /proc/self/mem";
        let process = self.process.clone().ok_or_else(|| bad_memory(reason))?;
        Memory::foreign(process, address, len)
            .ok_or_else(|| bad_memory("the MR's address and length exceed the address space"))
    }

    fn map(&mut self, fd: OwnedFd) -> Result<Option<Arc<SharedMemory>>> {
        let mapping = SharedMemory::map(fd)?;
        let inode = rustix::fs::fstat(&mapping)
            .map_err(std::io::Error::from)?
            .st_ino;
        self.mappings
            .retain(|_, existing| existing.strong_count() > 0);
        if let Some(existing) = self.mappings.get(&inode).and_then(Weak::upgrade) {
            return Ok(Some(existing));
        }
        let mapped: usize = self
            .mappings
            .values()
            .filter_map(Weak::upgrade)
            .map(|existing| existing.len())
            .sum();
        let fits =
            self.mappings.len() < MAX_MAPPINGS && mapped + mapping.len() <= self.max_mapped_bytes;
        Ok(fits
            .then_some(mapping)
            .inspect(|mapping| drop(self.mappings.insert(inode, Arc::downgrade(mapping)))))
    }
}
