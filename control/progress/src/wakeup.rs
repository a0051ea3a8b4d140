//! The eventfd on which a shard's thread sleeps.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rnic_queues::Wake;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

/// An eventfd that wakes a shard's thread.
pub struct WakeupFd(OwnedFd);

impl WakeupFd {
    /// Creates one with no wakeup pending.
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self(eventfd(
            0,
            EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK,
        )?)))
    }

    /// Sleeps until a wakeup, until one of `others` is readable, or for `timeout`. Returns
    /// whether there was a wakeup, and whether the first of `others` is readable.
    pub(crate) fn wait<'a>(
        &'a self,
        others: impl Iterator<Item = BorrowedFd<'a>>,
        timeout: Duration,
    ) -> [bool; 2] {
        let mut poll_fds: [_; 4] = std::array::from_fn(|_| PollFd::new(&self.0, PollFlags::IN));
        let fill = |(entry, fd): (&mut PollFd<'a>, _)| {
            *entry = PollFd::from_borrowed_fd(fd, PollFlags::IN)
        };
        let count = 1 + poll_fds[1..].iter_mut().zip(others).map(fill).count();
        // Errors such as `EINTR` are harmless, because the caller polls for work afterwards.
        let _ = poll(
            &mut poll_fds[..count],
            Timespec::try_from(timeout).ok().as_ref(),
        );
        let [is_woken, is_readable] = [0, 1].map(|index| !poll_fds[index].revents().is_empty());
        if is_woken {
            let _ = rustix::io::read(&self.0, &mut [0; 8]);
        }
        [is_woken, is_readable]
    }
}

impl Wake for WakeupFd {
    fn wake(&self) {
        // The write fails only if the counter is full, and the eventfd is then readable already.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }
}
