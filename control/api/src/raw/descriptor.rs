//! A channel's file descriptor, which polls like the kernel's RDMA event descriptors.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};
use rustix::ioctl::{Opcode, Setter, ioctl, opcode};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

/// Sets a timerfd's expiration count, and wakes its pollers.
const TFD_IOC_SET_TICKS: Opcode = opcode::write::<u64>(b'T', 0);

/// One descriptor whose readability is set and cleared explicitly. It is created in blocking mode,
/// and its `O_NONBLOCK` flag belongs to the application.
pub(super) enum EventDescriptor {
    /// A timer that is never armed. Like the kernel's descriptors, it never reports `POLLOUT`.
    Timer(OwnedFd),
    /// For kernels without `CONFIG_CHECKPOINT_RESTORE`, which lack `TFD_IOC_SET_TICKS`.
    Counter(OwnedFd),
}

impl EventDescriptor {
    pub fn new() -> io::Result<Self> {
        let timer =
            timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC).map(Self::Timer);
        if let Ok(timer) = timer
            && timer.set_readable().is_ok()
        {
            timer.clear_readable()?;
            return Ok(timer);
        }
        Ok(Self::Counter(eventfd(0, EventfdFlags::CLOEXEC)?))
    }

    /// Every call is a new edge for `EPOLLET`, even if the descriptor is readable already.
    pub fn set_readable(&self) -> rustix::io::Result<()> {
        match self {
            // SAFETY: `timer` is a timerfd, and `TFD_IOC_SET_TICKS` reads one `u64`.
            Self::Timer(timer) => unsafe { ioctl(timer, Setter::<TFD_IOC_SET_TICKS, u64>::new(1)) },
            Self::Counter(counter) => rustix::io::write(counter, &1_u64.to_ne_bytes()).map(drop),
        }
    }

    /// The descriptor must be readable: reading an eventfd whose count is 0 would block.
    pub fn clear_readable(&self) -> rustix::io::Result<()> {
        match self {
            Self::Timer(timer) => {
                let disarmed = Itimerspec {
                    it_interval: Default::default(),
                    it_value: Default::default(),
                };
                timerfd_settime(timer, TimerfdTimerFlags::empty(), &disarmed).map(drop)
            }
            Self::Counter(counter) => rustix::io::read(counter, &mut [0; 8]).map(drop),
        }
    }
}

impl AsFd for EventDescriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        let (Self::Timer(descriptor) | Self::Counter(descriptor)) = self;
        descriptor.as_fd()
    }
}
