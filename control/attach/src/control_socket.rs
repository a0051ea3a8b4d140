//! The client's end of the attach socket.
//!
//! During a call, the calling thread reads the socket, so a reply wakes only that thread. The events
//! thread reads it at other times.

use std::io;
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rnic_protocol::{Error, MemoryRange, MrAttributes, Reply, Request, Result, ShardEvent};
use rnic_queues::{GuardLayout, SharedMemory};
use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};
use rustix::io::retry_on_intr;

use crate::message::{ClientMessage, ServerMessage};
use crate::wire::{self, Received};

const EPOLL_DATA: epoll::EventData = epoll::EventData::new_u64(0);

/// Where the bytes of an MR are in this process.
pub struct MrLocation {
    address: u64,
    len: usize,
    /// As in [`MemoryRange::shared`].
    shared: Option<(Arc<SharedMemory>, usize)>,
}

impl From<MemoryRange> for MrLocation {
    fn from(MemoryRange { start, len, shared }: MemoryRange) -> Self {
        Self {
            address: start.addr() as u64,
            len,
            shared,
        }
    }
}

/// Handles a message that is not a reply.
type MessageHandler = Box<dyn Fn(Received<ServerMessage>) + Send + Sync>;

pub struct ControlSocket {
    stream: UnixStream,
    /// Held while a message is written.
    send_lock: Mutex<()>,
    /// Whether reading has failed. Locked by the reading thread, and for the duration of a call.
    has_failed: Mutex<bool>,
    /// The events thread sleeps on this. It monitors `stream`, except during a call.
    epoll_fd: OwnedFd,
    handler: OnceLock<MessageHandler>,
    /// Set once calls may return [`Error::stopped`].
    is_stopped: OnceLock<()>,
}

impl ControlSocket {
    pub fn new(stream: UnixStream) -> io::Result<Arc<Self>> {
        let epoll_fd = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&epoll_fd, &stream, EPOLL_DATA, epoll::EventFlags::IN)?;
        Ok(Arc::new(Self {
            stream,
            send_lock: Mutex::default(),
            has_failed: Mutex::new(false),
            epoll_fd,
            handler: OnceLock::new(),
            is_stopped: OnceLock::new(),
        }))
    }

    /// Call this before the first call, and before [`Self::read_until_closed`].
    pub fn set_handler(&self, handler: impl Fn(Received<ServerMessage>) + Send + Sync + 'static) {
        let _ = self.handler.set(Box::new(handler));
    }

    /// The loop of the events thread. Returns once the RNIC has closed its end.
    pub fn read_until_closed(&self) {
        loop {
            let _ = epoll::wait(&self.epoll_fd, &mut [MaybeUninit::uninit(); 1], None);
            let mut has_failed = self.has_failed.lock();
            // A call may have read the message meanwhile.
            if !*has_failed && self.is_readable(Some(&Timespec::default())) {
                *has_failed = self.read_message().is_err();
            }
            if *has_failed {
                break;
            }
        }
        self.close();
        let _ = io::copy(&mut &self.stream, &mut io::sink());
    }

    /// Makes the calls that have found the socket closed return their error.
    pub fn fail_calls(&self) {
        let _ = self.is_stopped.set(());
    }

    /// Unlike a blocked `recvmsg`, this does not wake up when the RNIC reads the socket.
    fn is_readable(&self, timeout: Option<&Timespec>) -> bool {
        let mut poll_fds = [PollFd::new(&self.stream, PollFlags::IN)];
        retry_on_intr(|| poll(&mut poll_fds, timeout)) != Ok(0)
    }

    /// Reads one message. Returns it if it is a reply, and otherwise passes it to the handler.
    fn read_message(&self) -> io::Result<Option<Result<Reply>>> {
        let received = wire::receive(&self.stream, wire::MAX_SERVER_MESSAGE_LEN)?;
        if let ServerMessage::Reply(reply) = received.message {
            return Ok(Some(reply));
        }
        let handle = || self.handler.get().map(|handler| handler(received));
        catch_unwind(AssertUnwindSafe(handle)).map_err(|_| io::ErrorKind::Other)?;
        Ok(None)
    }

    fn read_reply(&self) -> io::Result<Result<Reply>> {
        loop {
            self.is_readable(None);
            if let Some(reply) = self.read_message()? {
                return Ok(reply);
            }
        }
    }

    fn set_events_thread_flags(&self, flags: epoll::EventFlags) {
        // This fails only if the program has closed a descriptor that it does not own.
        let _ = epoll::modify(&self.epoll_fd, &self.stream, EPOLL_DATA, flags);
    }

    /// Ends the session. The RNIC closes its end once it no longer accesses this process's memory.
    pub fn close(&self) {
        let _ = self.stream.shutdown(Shutdown::Write);
    }

    pub fn call(&self, request: Request) -> Result<Reply> {
        self.send_and_wait(&ClientMessage::Control(request), &[])
    }

    /// `guard` is in the guard heap of a local shard.
    pub fn register_mr(
        &self,
        region: MrAttributes,
        location: &MrLocation,
        guard: Option<GuardLayout>,
    ) -> Result<Reply> {
        let message = ClientMessage::Register {
            region,
            address: location.address,
            len: location.len,
            offset: location.shared.as_ref().map_or(0, |(_, offset)| *offset),
            guard,
        };
        let memfd = location.shared.as_ref().map(|(mapping, _)| mapping.as_fd());
        self.send_and_wait(&message, memfd.as_slice())
    }

    /// This fails only if the RNIC has stopped, which the reading thread reports.
    pub fn send_event(&self, event: ShardEvent) {
        let _ = self.send(&ClientMessage::ShardEvent(event), &[]);
    }

    fn send(&self, message: &ClientMessage, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let _send_guard = self.send_lock.lock();
        wire::send(&self.stream, message, descriptors)
    }

    fn send_and_wait(&self, call: &ClientMessage, descriptors: &[BorrowedFd<'_>]) -> Result<Reply> {
        let mut has_failed = self.has_failed.lock();
        if !*has_failed {
            self.set_events_thread_flags(epoll::EventFlags::empty());
            let result = match self.send(call, descriptors) {
                Err(cause) if !wire::is_disconnect(&cause) => Ok(Err(cause.into())),
                _ => self.read_reply(),
            };
            self.set_events_thread_flags(epoll::EventFlags::IN);
            if let Ok(reply) = result {
                return reply;
            }
            *has_failed = true;
            self.close();
        }
        drop(has_failed);
        self.is_stopped.wait();
        Err(Error::stopped())
    }
}
