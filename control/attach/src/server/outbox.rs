//! The send queue of a client's socket. Shard threads append to it, so appending never blocks:
//! every send is non-blocking, and the writer thread waits for `POLLOUT` without the lock.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex, MutexGuard};
use rnic_protocol::{AsyncEvent, EventSink, LocalCommand, LocalShardSink};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::SendFlags;

use crate::message::ServerMessage;
use crate::wire;

/// A client with more unsent bytes than this is disconnected.
const MAX_BACKLOG_BYTES: usize = 64 << 20;

#[derive(Default)]
struct Backlog {
    bytes: VecDeque<u8>,
    /// The number of bytes that have been sent.
    sent_len: usize,
    /// The descriptors of each message that has any, with the stream offset of its first byte.
    descriptors: VecDeque<(usize, Vec<OwnedFd>)>,
    /// Whether the writer thread has started. Until then nothing is sent.
    is_started: bool,
}

impl Backlog {
    /// Sends some bytes. Descriptors go with the first byte of a send, so it ends before the next.
    fn send_some(&mut self, stream: &UnixStream) -> std::io::Result<()> {
        let mut offsets = self
            .descriptors
            .iter()
            .map(|(offset, _)| offset - self.sent_len);
        let limit = offsets.find(|&offset| offset > 0).unwrap_or(usize::MAX);
        let due = self
            .descriptors
            .front()
            .filter(|entry| entry.0 == self.sent_len);
        let descriptors = Vec::from_iter(due.iter().flat_map(|entry| &entry.1).map(AsFd::as_fd));
        let bytes = self.bytes.as_slices().0;
        let bytes = &bytes[..bytes.len().min(limit)];
        let len = wire::send_bytes(stream, bytes, &descriptors, SendFlags::DONTWAIT)?;
        self.descriptors
            .pop_front_if(|entry| entry.0 == self.sent_len);
        self.bytes.drain(..len);
        self.sent_len += len;
        Ok(())
    }
}

pub struct Outbox {
    stream: Arc<UnixStream>,
    /// `None` once it is closed.
    backlog: Mutex<Option<Backlog>>,
    writer_condvar: Condvar,
}

impl Outbox {
    pub fn new(stream: Arc<UnixStream>) -> Self {
        Self {
            stream,
            backlog: Mutex::new(Some(Backlog::default())),
            writer_condvar: Condvar::new(),
        }
    }

    pub fn push(&self, message: &ServerMessage, descriptors: Vec<OwnedFd>) {
        let mut backlog = self.backlog.lock();
        if let (Some(backlog), Ok(message)) = (&mut *backlog, wire::encode(message)) {
            if !descriptors.is_empty() {
                let offset = backlog.sent_len + backlog.bytes.len();
                backlog.descriptors.push_back((offset, descriptors));
            }
            backlog.bytes.extend(message);
        }
        if self.try_send_backlog(&mut backlog) {
            self.writer_condvar.notify_one();
        }
    }

    /// Sends as much of the backlog as fits in the socket. Returns whether the writer thread has to
    /// wake up, because bytes remain or the outbox is closed.
    fn try_send_backlog(&self, slot: &mut Option<Backlog>) -> bool {
        while let Some(backlog) = slot
            && backlog.is_started
            && !backlog.bytes.is_empty()
        {
            match backlog
                .send_some(&self.stream)
                .map_err(|error| error.kind())
            {
                Ok(()) => {}
                Err(ErrorKind::WouldBlock | ErrorKind::Interrupted)
                    if backlog.bytes.len() <= MAX_BACKLOG_BYTES =>
                {
                    return true;
                }
                Err(_) => {
                    let _ = self.stream.shutdown(Shutdown::Both);
                    *slot = None;
                }
            }
        }
        slot.is_none()
    }

    /// Sends the backlog whenever the socket is writable. Returns when the outbox is closed.
    pub fn run_writer(&self) {
        let mut backlog = self.backlog.lock();
        while let Some(state) = &mut *backlog {
            state.is_started = true;
            if self.try_send_backlog(&mut backlog) {
                let wait_until_writable =
                    || poll(&mut [PollFd::new(&self.stream, PollFlags::OUT)], None);
                let _ = MutexGuard::unlocked(&mut backlog, wait_until_writable);
            } else {
                self.writer_condvar.wait(&mut backlog);
            }
        }
    }

    pub fn close(&self) {
        *self.backlog.lock() = None;
        let _ = self.stream.shutdown(Shutdown::Both);
        self.writer_condvar.notify_one();
    }
}

impl EventSink for Outbox {
    fn notify(&self, event: AsyncEvent) {
        self.push(&ServerMessage::AsyncEvent(event), Vec::new());
    }
}

impl LocalShardSink for Outbox {
    fn send_command(&self, command: LocalCommand, descriptors: Vec<OwnedFd>) {
        self.push(&ServerMessage::LocalCommand(command), descriptors);
    }
}
