//! The readiness of a shard's sockets.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rnic_shard::socket::{Interest, Poller, Readiness};
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

const MAX_EVENTS_PER_POLL: usize = 32;

/// A [`Poller`] that makes no system call while it has no socket.
pub struct EpollPoller {
    epoll_fd: OwnedFd,
    socket_count: AtomicUsize,
}

impl EpollPoller {
    /// Creates one with no sockets.
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            epoll_fd: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            socket_count: AtomicUsize::new(0),
        })
    }
}

impl AsFd for EpollPoller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll_fd.as_fd()
    }
}

impl Poller for EpollPoller {
    fn set_interest(
        &self,
        socket: BorrowedFd,
        key: usize,
        (previous, next): (Interest, Interest),
    ) -> io::Result<()> {
        let mut flags = EventFlags::IN | EventFlags::RDHUP | EventFlags::ET;
        flags.set(EventFlags::OUT, next == Interest::InputAndOutput);
        let data = EventData::new_u64(key as u64);
        match (previous, next) {
            (Interest::None, Interest::None) => {}
            (Interest::None, _) => {
                epoll::add(&self.epoll_fd, socket, data, flags)?;
                self.socket_count.fetch_add(1, Relaxed);
            }
            (_, Interest::None) => {
                epoll::delete(&self.epoll_fd, socket)?;
                self.socket_count.fetch_sub(1, Relaxed);
            }
            _ => epoll::modify(&self.epoll_fd, socket, data, flags)?,
        }
        Ok(())
    }

    fn get_max_pending_count(&self) -> usize {
        crate::monitor::get_max_socket_count()
    }

    fn poll(&self, on_event: &mut dyn FnMut(usize, Readiness)) {
        let mut buffer = [MaybeUninit::uninit(); MAX_EVENTS_PER_POLL];
        if self.socket_count.load(Relaxed) > 0
            && let Ok((events, _)) =
                epoll::wait(&self.epoll_fd, &mut buffer, Some(&Timespec::default()))
        {
            for &mut epoll::Event { flags, data, .. } in events {
                let hangup_flags = EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR;
                let readiness = Readiness {
                    is_readable: flags.contains(EventFlags::IN),
                    is_writable: flags.contains(EventFlags::OUT),
                    has_hangup: flags.intersects(hangup_flags),
                };
                on_event(data.u64() as usize, readiness);
            }
        }
    }
}
