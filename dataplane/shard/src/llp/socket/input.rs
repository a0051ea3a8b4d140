//! The receive direction of a socket.

use std::io;

use super::buffer::{Buffer, BufferPool};
use super::faults::StreamFaults;
use crate::llp::{InputGate, Ulp};
use crate::socket::Socket;
use crate::time::{NEVER, Nanos};

pub(super) struct Input {
    buffer: Buffer,
    pub gate: InputGate,
    pub faults: Option<Box<StreamFaults>>,
    /// The number of bytes that the ULP has consumed.
    pub consumed_len: u64,
    /// Whether the kernel may have bytes, or the end of the stream, that no new event will report.
    pub is_readable: bool,
    /// Whether the kernel has all the bytes that will arrive.
    pub has_hangup: bool,
    /// Whether `recv` has reported the end of the stream, or an error.
    is_ended: bool,
    /// Whether the ULP has declined bytes that it could parse. Later bytes then stay in the kernel.
    is_declined: bool,
}

impl Input {
    pub fn new(gate: InputGate, faults: Option<Box<StreamFaults>>) -> Self {
        Self {
            buffer: Buffer::default(),
            gate,
            faults,
            consumed_len: 0,
            is_readable: false,
            has_hangup: false,
            is_ended: false,
            is_declined: false,
        }
    }

    fn get_delayed_len(&self) -> usize {
        (self.faults.as_ref()).map_or(0, |faults| faults.delayed_len())
    }

    pub fn get_unread_len(&self) -> usize {
        self.buffer.len() - self.get_delayed_len()
    }

    /// Whether [`Self::receive`] would call `recv`.
    pub fn can_receive(&self) -> bool {
        self.is_readable && !self.is_ended && !self.is_declined && self.gate != InputGate::Closed
    }

    /// Whether the ULP has been offered all the bytes that it can take now.
    pub fn is_drained(&self) -> bool {
        !self.can_receive() && self.gate != InputGate::Closed && self.get_delayed_len() == 0
    }

    /// Whether the peer has closed, and the ULP has been offered all the bytes that it can take now.
    pub fn is_peer_closed(&self) -> bool {
        (self.is_ended || self.has_hangup && self.is_declined) && self.is_drained()
    }

    /// Calls `recv` once, if it can. Returns whether there were bytes or the end of the stream.
    pub fn receive(
        &mut self,
        socket: &dyn Socket,
        pool: &BufferPool,
        ulp: &impl Ulp,
        now: Nanos,
    ) -> io::Result<bool> {
        if !self.can_receive() {
            return Ok(false);
        }
        let space = self.buffer.reserve(pool);
        if space.is_empty() {
            // The buffer is full of delayed bytes. Their release restores this.
            self.is_readable = false;
            return Ok(false);
        }
        match socket.receive(space) {
            Ok(0) => self.is_ended = true,
            Ok(len) => {
                self.is_readable = len == space.len() || self.has_hangup;
                if let Some(faults) = &mut self.faults {
                    faults.apply(&mut space[..len], ulp.checks_crc(), now);
                }
                self.buffer.commit(len);
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.is_readable = false;
                return Ok(false);
            }
            Err(error) => {
                self.is_ended = true;
                return Err(error);
            }
        }
        Ok(true)
    }

    /// Offers the unread bytes to `ulp`. `written_len` is the offset of the opposite direction.
    pub fn offer(&mut self, ulp: &mut impl Ulp, written_len: u64, now: Nanos) {
        if let Some(faults) = self.faults.as_mut().filter(|it| it.get_deadline() <= now) {
            faults.release_due_frames(now);
            self.is_readable = true;
        }
        self.is_declined = false;
        while self.gate != InputGate::Closed && self.get_unread_len() >= ulp.min_read_len().max(1) {
            let bytes = &self.buffer.as_slice()[..self.get_unread_len()];
            let len = ulp.consume(bytes);
            if len == 0 {
                self.is_declined = bytes.len() >= ulp.min_read_len();
                break;
            }
            super::capture(ulp, false, (self.consumed_len, written_len), &bytes[..len]);
            self.buffer.consume(len);
            self.consumed_len += len as u64;
            if self.gate == InputGate::ClosesAfterReply {
                self.gate = InputGate::Closed;
            }
        }
    }

    pub fn release_buffer(&mut self, pool: &BufferPool) {
        self.buffer.release_if_empty(pool);
    }

    pub fn get_deadline(&self) -> Nanos {
        (self.faults.as_ref()).map_or(NEVER, |faults| faults.get_deadline())
    }
}
