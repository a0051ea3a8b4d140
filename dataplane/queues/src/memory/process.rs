//! Access to another process's private memory, through a descriptor that it passed to the RNIC.

use std::fs::{self, File};
use std::io::{self, IoSlice, IoSliceMut};
use std::num::NonZero;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use arrayvec::ArrayVec;

use super::words::{WORD_SIZE, get_word_size};
use super::{AccessError, AtomicLock};

/// A process's `/proc/self/mem`.
///
/// The descriptor refers to one address space. Accesses fail after the process exits or execs,
/// whereas a PID could be reused by another process. Each access costs a system call.
#[derive(Debug)]
pub struct ProcessMemory {
    file: File,
    atomic_lock: AtomicLock,
}

impl ProcessMemory {
    /// Opens the calling process's memory, to be passed to an RNIC.
    pub fn open_own() -> io::Result<OwnedFd> {
        Ok(File::options()
            .read(true)
            .write(true)
            .open("/proc/self/mem")?
            .into())
    }

    /// Wraps a descriptor from [`open_own`](Self::open_own). Rejects other files, on which a shard
    /// could block. The process's own shard must take `atomic_lock` too.
    pub fn new(fd: OwnedFd, atomic_lock: AtomicLock) -> io::Result<Arc<Self>> {
        // Check the path first: `fstatfs` on a FUSE file system can block too.
        let path = fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd()))?;
        if !path.ends_with("mem")
            || rustix::fs::fstatfs(&fd)?.f_type != rustix::fs::PROC_SUPER_MAGIC
        {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                format!("the memory descriptor refers to {path:?}, expected /proc/PID/mem"),
            ));
        }
        Ok(Arc::new(Self {
            file: fd.into(),
            atomic_lock,
        }))
    }

    pub(super) fn read(&self, address: usize, output: &mut [u8]) -> Result<(), AccessError> {
        self.read_parts(address, output)?;
        for (word, window) in find_halfwords(address, output.len()) {
            let contents = self.read_window(address + window)?;
            output[word..][..2].copy_from_slice(&contents[word - window..][..2]);
        }
        Ok(())
    }

    /// Stores `bytes`. If `is_ordered`, the last word is stored last.
    pub(super) fn write(
        &self,
        address: usize,
        bytes: &[u8],
        is_ordered: bool,
    ) -> Result<(), AccessError> {
        let mut offset = 0;
        for (word, window) in find_halfwords(address, bytes.len()) {
            self.write_parts(address + offset, &bytes[offset..word], false)?;
            // The window's other two bytes keep their current values.
            let mut contents = self.read_window(address + window)?;
            contents[word - window..][..2].copy_from_slice(&bytes[word..][..2]);
            check_transfer(WINDOW_SIZE, || {
                rustix::io::pwrite(&self.file, &contents, (address + window) as u64)
            })?;
            offset = word + 2;
        }
        self.write_parts(address + offset, &bytes[offset..], is_ordered)
    }

    fn read_window(&self, address: usize) -> Result<[u8; WINDOW_SIZE], AccessError> {
        let mut contents = [0; WINDOW_SIZE];
        check_transfer(WINDOW_SIZE, || {
            rustix::io::pread(&self.file, &mut contents, address as u64)
        })?;
        Ok(contents)
    }

    fn read_parts(&self, address: usize, output: &mut [u8]) -> Result<(), AccessError> {
        let (expected_len, mut rest) = (output.len(), output);
        let mut parts: ArrayVec<_, MAX_PARTS> = split_at_words(address, expected_len, false)
            .filter_map(|len| rest.split_off_mut(..len).map(IoSliceMut::new))
            .collect();
        check_transfer(expected_len, || {
            rustix::io::preadv(&self.file, &mut parts, address as u64)
        })
    }

    /// The kernel copies each part separately, so they are stored in order.
    fn write_parts(
        &self,
        address: usize,
        bytes: &[u8],
        is_ordered: bool,
    ) -> Result<(), AccessError> {
        let mut rest = bytes;
        let parts: ArrayVec<_, MAX_PARTS> = split_at_words(address, bytes.len(), is_ordered)
            .filter_map(|len| rest.split_off(..len).map(IoSlice::new))
            .collect();
        check_transfer(bytes.len(), || {
            rustix::io::pwritev(&self.file, &parts, address as u64)
        })
    }

    /// Replaces the word at `address` with `f` of it, and returns the original value. Atomic with
    /// respect to every shard, but not to the process's own stores.
    pub(super) fn update(
        &self,
        address: usize,
        f: impl Fn(u64) -> u64,
    ) -> Result<u64, AccessError> {
        let _guard = self.atomic_lock.lock()?;
        let mut bytes = [0; 8];
        self.read(address, &mut bytes)?;
        let old = u64::from_ne_bytes(bytes);
        let new = f(old);
        if new != old {
            self.write(address, &new.to_ne_bytes(), false)?;
        }
        Ok(old)
    }
}

/// Up to three words before the aligned body, the body, and up to three words after it.
const MAX_PARTS: usize = 7;

/// Yields the lengths of the iovecs for a copy of `len` bytes at `address`. The kernel's `memcpy`
/// avoids tearing only within a run of aligned 8-byte words, so each smaller word gets its own
/// iovec. If `is_ordered`, so does the last word.
fn split_at_words(
    mut address: usize,
    mut len: usize,
    is_ordered: bool,
) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let part_len = match get_word_size(address, NonZero::new(len)?.get()) {
            WORD_SIZE => ((len - usize::from(is_ordered)) & !(WORD_SIZE - 1)).max(WORD_SIZE),
            size => size,
        };
        (address, len) = (address + part_len, len - part_len);
        Some(part_len)
    })
}

/// The kernel's `memcpy` moves fewer bytes than this one at a time.
const WINDOW_SIZE: usize = 4;

/// Yields the offset of each 2-byte word at the edges of a copy, and the offset of a window of
/// `WINDOW_SIZE` bytes of that copy that contains it. A shorter copy has no such window.
fn find_halfwords(address: usize, len: usize) -> impl Iterator<Item = (usize, usize)> {
    let mut offset = 0;
    split_at_words(address, len, false).filter_map(move |part_len| {
        let word = offset;
        offset += part_len;
        (part_len == 2).then_some((word, word.min(len.checked_sub(WINDOW_SIZE)?)))
    })
}

/// Runs a transfer of `len` bytes, which is short only if a page is not mapped.
fn check_transfer(
    len: usize,
    transfer: impl FnOnce() -> rustix::io::Result<usize>,
) -> Result<(), AccessError> {
    (len == 0 || transfer() == Ok(len))
        .then_some(())
        .ok_or(AccessError::Fault)
}
