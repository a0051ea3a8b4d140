//! A shard with its lock and the descriptors on which its thread sleeps.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;
use rnic_queues::{Wake, WakeupSocket};
use rnic_shard::{Network, Shard, TcpNetwork};
use rustix::event::{Timespec, epoll};

use crate::shutdown::Shutdown;
use crate::wakeup::WakeupFd;

/// The value of `ShardSlot::sleep_deadline` while no thread is asleep.
const AWAKE: u64 = 0;

/// Set when a shard has queued events.
#[derive(Default)]
pub struct PendingEvents(AtomicBool);

impl PendingEvents {
    /// Whether it is set.
    #[inline]
    pub fn is_set(&self) -> bool {
        self.0.load(Relaxed)
    }

    /// Clears it. Call this before taking the events.
    pub fn clear(&self) {
        self.0.swap(false, AcqRel);
    }
}

impl Wake for PendingEvents {
    fn wake(&self) {
        self.0.store(true, Release);
    }
}

/// A shard that any thread may run, and on which one thread may sleep.
#[repr(align(128))]
pub struct ShardSlot<N: Network = TcpNetwork> {
    /// `None` once the RNIC has stopped.
    shard: Mutex<Option<Shard<N>>>,
    wakeup_fd: Arc<WakeupFd>,
    /// While the shard's thread relies on a wakeup, the end of its sleep in nanoseconds. Set under
    /// the shard's lock.
    sleep_deadline: AtomicU64,
    /// The port's RX descriptors, which stay open while the shard exists. Locked during a sleep.
    port_fds: Mutex<Vec<RawFd>>,
    /// Whether all input wakes the shard's thread.
    is_interrupt_driven: bool,
    shutdown: Arc<Shutdown>,
    /// The wakeup sockets of other processes, which `epoll_fd` monitors.
    wakeup_sockets: Mutex<HashMap<u64, Arc<WakeupSocket>>>,
    /// Whether a wakeup socket ended the last wait. Clearing it is deferred until after the work.
    has_readable_sockets: AtomicBool,
    epoll_fd: OwnedFd,
}

impl<N: Network> ShardSlot<N> {
    /// `wakeup_fd` must be the shard's waker, and one of those of `shutdown`.
    pub fn new(
        shard: Shard<N>,
        wakeup_fd: Arc<WakeupFd>,
        shutdown: Arc<Shutdown>,
    ) -> io::Result<Self> {
        let port_fds = shard.list_readiness_fds();
        Ok(Self {
            is_interrupt_driven: port_fds.is_some(),
            port_fds: Mutex::new(port_fds.unwrap_or_default()),
            shutdown,
            shard: Mutex::new(Some(shard)),
            wakeup_fd,
            sleep_deadline: AtomicU64::new(AWAKE),
            wakeup_sockets: Mutex::default(),
            has_readable_sockets: AtomicBool::new(false),
            epoll_fd: epoll::create(epoll::CreateFlags::CLOEXEC)?,
        })
    }

    /// Wakes the shard's thread.
    pub fn wakeup_fd(&self) -> &Arc<WakeupFd> {
        &self.wakeup_fd
    }

    /// A panic in the shard requests this shutdown.
    #[inline]
    pub fn shutdown(&self) -> &Shutdown {
        &self.shutdown
    }

    /// Whether a thread is running the shard.
    pub fn is_locked(&self) -> bool {
        self.shard.is_locked()
    }

    /// Runs `work` on the shard, once it is unlocked. Returns `None` if it has been dropped.
    #[inline(always)]
    pub fn with<T>(&self, work: impl FnOnce(&mut Shard<N>) -> T) -> Option<T> {
        self.run_and_resume_sleep(&mut self.shard.lock(), work)
    }

    /// Like [`Self::with`], but also returns `None` if the shard is locked.
    #[inline(always)]
    pub fn try_with<T>(&self, work: impl FnOnce(&mut Shard<N>) -> T) -> Option<T> {
        self.run_and_resume_sleep(&mut *self.shard.try_lock()?, work)
    }

    /// Like [`Self::with`], but also returns `None` if the shard stays locked for `timeout`.
    pub fn with_timeout<T>(
        &self,
        timeout: Duration,
        work: impl FnOnce(&mut Shard<N>) -> T,
    ) -> Option<T> {
        self.run_and_resume_sleep(&mut *self.shard.try_lock_for(timeout)?, work)
    }

    /// Like [`Self::try_with`], but a sleeping thread gets no wakeup until the next call of that.
    #[inline(always)]
    pub(crate) fn try_with_wakeups_canceled(&self, work: impl FnOnce(&mut Shard<N>) -> bool) {
        self.shard
            .try_lock()
            .map(|mut slot| self.run_shard(&mut slot, work));
    }

    #[inline(always)]
    fn run_and_resume_sleep<T>(
        &self,
        slot: &mut Option<Shard<N>>,
        work: impl FnOnce(&mut Shard<N>) -> T,
    ) -> Option<T> {
        self.run_shard(
            slot,
            #[inline(always)]
            |shard| {
                let result = work(shard);
                if self.is_asleep() {
                    self.resume_sleep(shard);
                }
                result
            },
        )
    }

    /// Running the shard cancels the wakeups that its sleeping thread relies on. This requests them
    /// again, or else wakes the thread.
    #[inline(never)]
    fn resume_sleep(&self, shard: &mut Shard<N>) {
        let sleep_deadline = Duration::from_nanos(self.sleep_deadline.load(Relaxed));
        let may_sleep = self.is_interrupt_driven
            && (shard.prepare_to_sleep()
                || shard.finish_transmission() && shard.prepare_to_sleep())
            && shard.deadline().is_none_or(|time| time >= sleep_deadline);
        if !may_sleep {
            self.wake_sleeper();
        }
    }

    #[inline(always)]
    pub(crate) fn is_asleep(&self) -> bool {
        self.sleep_deadline.load(Relaxed) != AWAKE
    }

    pub(crate) fn wake_sleeper(&self) {
        if self.sleep_deadline.swap(AWAKE, Relaxed) != AWAKE {
            self.wakeup_fd.wake();
        }
    }

    /// Runs `work` on the locked shard. After a panic the shard is dropped before it is unlocked,
    /// so that no other thread runs it in an inconsistent state.
    #[inline(always)]
    fn run_shard<T>(
        &self,
        slot: &mut Option<Shard<N>>,
        work: impl FnOnce(&mut Shard<N>) -> T,
    ) -> Option<T> {
        let shard = slot.as_mut()?;
        let result = self.shutdown.catch_panic(|| work(shard));
        if result.is_none() {
            self.drop_shard(slot);
        }
        result
    }

    /// Drops the shard. Any thread may call this.
    pub fn close(&self) {
        self.drop_shard(&mut self.shard.lock());
    }

    #[cold]
    #[inline(never)]
    fn drop_shard(&self, slot: &mut Option<Shard<N>>) {
        self.wakeup_fd.wake();
        self.port_fds.lock().clear();
        self.shutdown.catch_panic(|| drop(slot.take()));
    }

    /// Whether all input wakes the shard's thread.
    pub fn is_interrupt_driven(&self) -> bool {
        self.is_interrupt_driven
    }

    /// Sleeps until the shard has work, or at most until `max_deadline`.
    pub fn sleep(&self, now: Duration, max_deadline: Duration) {
        self.clear_wakeup_sockets();
        let mut guard = self.shard.lock();
        let prepare = |shard: &mut Shard<N>| shard.prepare_to_sleep().then(|| shard.deadline());
        let Some(deadline) = self.run_shard(&mut guard, prepare).flatten() else {
            return;
        };
        let deadline = deadline.map_or(max_deadline, |time| time.min(max_deadline));
        let deadline_nanos = (deadline.as_nanos() as u64).max(AWAKE + 1);
        self.sleep_deadline.store(deadline_nanos, Relaxed);
        let port_fds = self.port_fds.lock();
        drop(guard);
        // SAFETY: the shard keeps these descriptors open, and `drop_shard` waits for `port_fds`.
        let port = (port_fds.iter()).map(|&fd| unsafe { BorrowedFd::borrow_raw(fd) });
        self.wait(port, deadline.saturating_sub(now));
        self.sleep_deadline.store(AWAKE, Relaxed);
    }

    /// Sleeps for `interval`, and requests no wakeup. Returns true if there was one nevertheless.
    pub(crate) fn pause(&self, interval: Duration) -> bool {
        self.clear_wakeup_sockets();
        self.wait(std::iter::empty(), interval)
    }

    fn wait<'a>(&'a self, port: impl Iterator<Item = BorrowedFd<'a>>, timeout: Duration) -> bool {
        let others = [self.epoll_fd.as_fd()].into_iter().chain(port);
        let [is_woken, has_readable_sockets] = self.wakeup_fd.wait(others, timeout);
        self.has_readable_sockets
            .store(has_readable_sockets, Relaxed);
        is_woken || has_readable_sockets
    }

    /// Lets one other process wake the shard's thread. A socket that several shared would let any
    /// of them suppress the others' wakeups.
    pub fn add_wakeup_socket(&self, key: u64, socket: Arc<WakeupSocket>) -> io::Result<()> {
        let data = epoll::EventData::new_u64(key);
        let mut sockets = self.wakeup_sockets.lock();
        epoll::add(&self.epoll_fd, &socket, data, epoll::EventFlags::IN)?;
        sockets.insert(key, socket);
        Ok(())
    }

    /// Removes the socket that was added with `key`, if any.
    pub fn remove_wakeup_socket(&self, key: u64) {
        if let Some(socket) = self.wakeup_sockets.lock().remove(&key) {
            let _ = epoll::delete(&self.epoll_fd, socket);
        }
    }

    fn clear_wakeup_sockets(&self) {
        let mut buffer = [MaybeUninit::uninit(); 32];
        if self.has_readable_sockets.swap(false, Relaxed)
            && let Ok((events, _)) =
                epoll::wait(&self.epoll_fd, &mut buffer, Some(&Timespec::default()))
        {
            for key in events.iter().map(|event| event.data.u64()) {
                let socket = self.wakeup_sockets.lock().get(&key).cloned();
                if socket.is_some_and(|socket| !socket.clear()) {
                    self.remove_wakeup_socket(key);
                }
            }
        }
    }
}
