//! Waits for events with the semantics of `read` on a kernel event descriptor.

mod semaphore;

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use parking_lot::RwLock;
use rnic_api::raw::{Channel, Event};

use self::semaphore::Semaphore;
use crate::call::{self, Error, Result};
use crate::process::Process;

// A thread that is cancelled while it waits unwinds out of these.
unsafe extern "C-unwind" {
    safe fn pthread_testcancel();
    safe fn pause() -> c_int;
}

/// The events behind an event channel, a completion channel or a context's `async_fd`.
pub struct EventQueue {
    pub process: &'static Process,
    /// The descriptor that the program polls and may set `O_NONBLOCK` on. This library never reads it,
    /// because another thread may close it at any time and its number may then be reused.
    pub fd: RawFd,
    semaphore: Arc<Semaphore>,
    /// `None` after `close`. Threads may still be waiting then.
    channel: RwLock<Option<Channel>>,
}

impl EventQueue {
    pub fn new(process: &'static Process) -> Result<Arc<Self>> {
        let semaphore = Semaphore::new();
        let channel = process.rnic.create_channel_with_waker(semaphore.clone())?;
        Ok(Arc::new(Self {
            process,
            fd: channel.descriptor()?.as_raw_fd(),
            semaphore,
            channel: RwLock::new(Some(channel)),
        }))
    }

    pub fn channel(&self) -> Result<Channel> {
        let channel = self.channel.read().clone();
        channel.ok_or_else(|| Error::new(libc::EBADF, "the channel has been destroyed"))
    }

    pub fn close(&self) {
        self.channel.write().take();
    }

    /// Returns the next event for which `translate` returns `Some`. On failure, sets `errno`.
    ///
    /// The wait honors `O_NONBLOCK` and `SA_RESTART`. It is a cancellation point, so neither this frame
    /// nor a caller's may hold a value with a destructor. After the RNIC has stopped, a call that would
    /// block fails with `ENODEV`.
    pub fn wait_for_event<T>(
        self: &Arc<Self>,
        name: &str,
        translate: impl Fn(&'static Process, Event) -> Result<Option<T>> + Copy,
    ) -> Option<T> {
        // Programs destroy a channel while another of their threads waits on it.
        let queue = ManuallyDrop::new(self.clone());
        let result = loop {
            match call::run_guarded(name, || queue.take_event(translate)) {
                Ok(Some(event)) => break Ok(event),
                Ok(None) => {}
                Err(errno) => break Err(errno),
            }
            if let Err(errno) = queue.wait(name) {
                break Err(errno);
            }
        };
        drop(ManuallyDrop::into_inner(queue));
        result.map_err(call::set_errno).ok()
    }

    fn take_event<T>(
        &self,
        translate: impl Fn(&'static Process, Event) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        while let Some(event) = self.try_next()? {
            if let Some(translated) = translate(self.process, event)? {
                return Ok(Some(translated));
            }
        }
        Ok(None)
    }

    fn try_next(&self) -> Result<Option<Event>> {
        match (self.channel.read().as_ref()).map_or(Ok(None), Channel::try_next) {
            Err(_) if self.is_nonblocking() => Err(Error::silent(libc::EAGAIN)),
            result => Ok(result?),
        }
    }

    fn is_nonblocking(&self) -> bool {
        // SAFETY: `F_GETFL` takes no argument and changes nothing, whatever `fd` refers to.
        let flags = unsafe { libc::fcntl(self.fd, libc::F_GETFL) };
        flags >= 0 && flags & libc::O_NONBLOCK != 0
    }

    /// Guarded, because it polls the local shard under its lock.
    fn prepare_to_block(&self, name: &str) -> bool {
        let prepare = || Ok((self.channel.read().as_ref()).is_some_and(Channel::prepare_to_block));
        call::run_guarded(name, prepare) == Ok(true)
    }

    fn is_closed(&self) -> bool {
        self.channel.read().is_none()
    }

    fn wait(&self, name: &str) -> std::result::Result<(), c_int> {
        // A `read` on a closed kernel descriptor stays blocked, and programs exit if this call returns.
        while self.is_closed() {
            pause();
        }
        pthread_testcancel();
        let result = match self.is_nonblocking() {
            true => Err(libc::EAGAIN),
            false if self.prepare_to_block(name) => Ok(()),
            false => self.semaphore.wait(),
        };
        match result {
            Err(errno) if !self.is_closed() => Err(errno),
            _ => Ok(()),
        }
    }
}
