//! A memfd mapping that is shared between processes, and that none of them can truncate.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::Arc;

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

const TMPFS_MAGIC: fs::FsWord = 0x0102_1994;

/// A mapping of a whole memfd that is sealed against shrinking. Pages are allocated on first
/// access.
#[derive(Debug)]
pub struct SharedMemory {
    /// `None` after [`map_and_close`](Self::map_and_close).
    fd: Option<OwnedFd>,
    start: *mut u8,
    len: usize,
}

// SAFETY: a mapping is not tied to a thread, and any thread may unmap it.
unsafe impl Send for SharedMemory {}
// SAFETY: the fields are immutable, and this type creates no reference into the mapping.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// The largest `len` that [`create`](Self::create) accepts: `RLIMIT_FSIZE` applies to a memfd.
    pub fn get_max_len() -> usize {
        let limit = getrlimit(Resource::Fsize).current;
        limit.map_or(usize::MAX, |limit| limit as usize)
    }

    /// Creates and maps a sealed memfd of `len` zeroed bytes.
    pub fn create(len: usize) -> io::Result<Arc<Self>> {
        Self::map(Self::create_memfd(len)?)
    }

    /// Creates a sealed memfd of `len` zeroed bytes.
    pub fn create_memfd(len: usize) -> io::Result<OwnedFd> {
        // `ftruncate` would raise SIGXFSZ, which terminates the process.
        let max_len = Self::get_max_len();
        if len > max_len {
            let message = format!(
                "{len} bytes of shared memory exceed the file size limit (ulimit -f) of {max_len} bytes"
            );
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
        }
        let fd = fs::memfd_create("rnic", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&fd, len as u64)?;
        fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(fd)
    }

    /// Maps a memfd from another process.
    ///
    /// Rejects any file on which an access could raise SIGBUS: one that can shrink, or one backed
    /// by huge pages, which may be unavailable at the next page fault after a hole is punched.
    pub fn map(fd: OwnedFd) -> io::Result<Arc<Self>> {
        let mut memory = Self::map_borrowed(fd.as_fd())?;
        memory.fd = Some(fd);
        Ok(Arc::new(memory))
    }

    /// Like [`map`](Self::map), for a mapping that is not passed on, and so needs no descriptor.
    pub fn map_and_close(fd: OwnedFd) -> io::Result<Arc<Self>> {
        Self::map_borrowed(fd.as_fd()).map(Arc::new)
    }

    fn map_borrowed(fd: BorrowedFd<'_>) -> io::Result<Self> {
        let sealed = fs::fcntl_get_seals(fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !sealed || fs::fstatfs(fd)?.f_type != TMPFS_MAGIC {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "shared memory must be a memfd of ordinary pages, sealed against shrinking",
            ));
        }
        let len = usize::try_from(fs::fstat(fd)?.st_size).map_err(io::Error::other)?;
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: without `MAP_FIXED` the kernel chooses the address, so no mapping is replaced.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, protection, MapFlags::SHARED, fd, 0) }?;
        let memory = Self {
            fd: None,
            start: start.cast(),
            len,
        };
        // A core dump would allocate every page of a sparse file.
        // SAFETY: the range is the new mapping, and `MADV_DONTDUMP` does not change its contents.
        unsafe { mm::madvise(start, len, Advice::LinuxDontDump) }?;
        Ok(memory)
    }

    /// The page-aligned start address.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    /// The length in bytes, which is never 0.
    #[inline]
    #[expect(clippy::len_without_is_empty, reason = "a mapping cannot be empty")]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Zeroes `len` bytes at `offset`, and frees the whole pages among them.
    pub fn discard(&self, offset: usize, len: usize) {
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // On a memfd this fails only if the range is empty or the creator sealed it against
        // writing.
        let _ = fs::fallocate(self, hole, offset as u64, len as u64);
    }

    /// Frees the pages of `len` bytes at `offset`, which are multiples of the page size. They then
    /// read as zero in every process. It needs no descriptor.
    pub(crate) fn free_pages(&self, offset: usize, len: usize) {
        assert!(offset.checked_add(len).is_some_and(|end| end <= self.len));
        // SAFETY: the range is within the mapping, whose contents may change at any time.
        let _ = unsafe { mm::madvise(self.start.add(offset).cast(), len, Advice::LinuxRemove) };
    }
}

impl AsFd for SharedMemory {
    /// # Panics
    ///
    /// If the mapping is from [`SharedMemory::map_and_close`].
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_ref().expect("the descriptor is open").as_fd()
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: `map` created this mapping, and every holder of a pointer into it also holds the
        // `Arc`.
        let _ = unsafe { mm::munmap(self.start.cast(), self.len) };
    }
}
