//! The kinds of backing memory of an MR.

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

use super::*;

pub fn open_own_process() -> Arc<ProcessMemory> {
    open_process_memory(ProcessMemory::open_own().unwrap()).unwrap()
}

fn open_process_memory(fd: std::os::fd::OwnedFd) -> std::io::Result<Arc<ProcessMemory>> {
    let block = QueueAllocator::new(4096).unwrap().create_block(1).unwrap();
    ProcessMemory::new(fd, AtomicLock::new(block))
}

/// Runs `test` on 64 bytes each of private, shared and `/proc/self/mem` memory.
fn for_each_backing(test: impl Fn(Memory)) {
    test(Memory::zeroed(64));
    let mapping = SharedMemory::create(4096).unwrap();
    test(Memory::shared(Arc::clone(&mapping), 128, 64).unwrap());
    test(Memory::foreign(open_own_process(), mapping.as_ptr() as u64, 64).unwrap());
}

#[test]
fn write_modifies_only_requested_range() {
    for_each_backing(|memory| {
        memory.span(1, 8).unwrap().write(b"abc").unwrap();
        memory.span(5, 3).unwrap().write(b"xyz").unwrap();
        memory.span(9, 0).unwrap().write(b"").unwrap();
        assert_eq!(&memory.to_vec()[..10], b"\0abc\0xyz\0\0");
        assert!(memory.span(60, 5).is_none());
    });
}

#[test] // RFC 7306 §5.1
fn update_is_atomic_across_threads_and_requires_alignment() {
    for_each_backing(|memory| {
        assert_eq!(
            memory.span(4, 8).unwrap().update(|_| 1),
            Err(AccessError::Misaligned)
        );
        let add = || memory.span(8, 8).unwrap().update(|old| old + 1).unwrap();
        let mut original_values: Vec<u64> = std::thread::scope(|scope| {
            let shards =
                [(); 3].map(|()| scope.spawn(|| (0..2000).map(|_| add()).collect::<Vec<_>>()));
            shards
                .into_iter()
                .flat_map(|shard| shard.join().unwrap())
                .collect()
        });
        original_values.sort();
        assert!(original_values.into_iter().eq(0..6000));
    });
}

#[test]
fn access_to_unmapped_process_memory_faults() {
    let memory = Memory::foreign(open_own_process(), 8, 8).unwrap();
    let span = memory.span(0, 8).unwrap();
    assert_eq!(span.write(&[0; 8]), Err(AccessError::Fault));
    assert_eq!(span.read(&mut [0; 8]), Err(AccessError::Fault));
    assert_eq!(span.update(|old| old), Err(AccessError::Fault));
    assert!(Memory::foreign(open_own_process(), u64::MAX - 4, 8).is_none());
}

#[test]
fn process_memory_rejects_other_files() {
    let directory = tempfile::tempdir().unwrap();
    assert!(
        open_process_memory(File::create(directory.path().join("mem")).unwrap().into()).is_err()
    );
    assert!(open_process_memory(File::open("/proc/self/status").unwrap().into()).is_err());
}

#[test]
fn shared_memory_cannot_shrink() {
    let created = SharedMemory::create(8192).unwrap();
    assert!(ftruncate(&*created, 0).is_err());
    let mapped = SharedMemory::map(created.as_fd().try_clone_to_owned().unwrap()).unwrap();
    Memory::shared(created, 8000, 2).unwrap().write(0, b"hi");
    assert_eq!(
        Memory::shared(Arc::clone(&mapped), 8000, 2)
            .unwrap()
            .to_vec(),
        b"hi"
    );
    assert!(Memory::shared(mapped, 8000, 193).is_none());

    let unsealed = memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
    ftruncate(&unsealed, 4096).unwrap();
    assert!(SharedMemory::map(unsealed).is_err());
    assert!(SharedMemory::map(tempfile::tempfile().unwrap().into()).is_err());
}
