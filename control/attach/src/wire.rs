//! Messages with descriptors, over a Unix stream.
//!
//! A message is its length in four little-endian bytes, then its postcard encoding. Its descriptors
//! travel with its first byte.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rnic_config::DataplaneConfig;
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The queue heap, the guard heap, and one wakeup socket per shard.
const MAX_DESCRIPTORS: usize = 2 + DataplaneConfig::MAX_SHARDS;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));

/// The maximum length in bytes of a message from a client. A captured FPDU is the longest.
#[cfg(feature = "server")]
pub const MAX_CLIENT_MESSAGE_LEN: usize = 68 << 10;
/// The maximum length in bytes of a message from the server.
pub const MAX_SERVER_MESSAGE_LEN: usize = 1 << 30;

/// A decoded message, with the descriptors that accompanied it.
pub struct Received<T> {
    pub message: T,
    pub descriptors: Vec<OwnedFd>,
}

pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; 4];
    postcard::to_extend(message, &mut bytes).map_err(io::Error::other)?;
    let len = u32::try_from(bytes.len() - 4).map_err(io::Error::other)?;
    bytes[..4].copy_from_slice(&len.to_le_bytes());
    Ok(bytes)
}

pub fn send(
    stream: &UnixStream,
    message: &impl Serialize,
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<()> {
    Sender {
        stream,
        descriptors,
    }
    .write_all(&encode(message)?)
}

/// Reads one message of at most `max_len` bytes. If this process has too few free descriptors, the
/// result has none.
pub fn receive<T: DeserializeOwned>(
    stream: &UnixStream,
    max_len: usize,
) -> io::Result<Received<T>> {
    let mut receiver = Receiver {
        stream,
        descriptors: Vec::new(),
    };
    let mut len = [0; 4];
    receiver.read_exact(&mut len)?;
    let len = u32::from_le_bytes(len) as usize;
    if len > max_len {
        let message = format!("a message of {len} bytes exceeds the limit of {max_len} bytes");
        return Err(io::Error::new(ErrorKind::InvalidData, message));
    }
    let mut bytes = vec![0; len];
    receiver.read_exact(&mut bytes)?;
    Ok(Received {
        message: postcard::from_bytes(&bytes)
            .map_err(|_| io::Error::new(ErrorKind::InvalidData, "malformed message"))?,
        descriptors: receiver.descriptors,
    })
}

/// Whether `error` means that the peer has closed the socket.
pub fn is_disconnect(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), UnexpectedEof | BrokenPipe | ConnectionReset)
}

struct Sender<'a> {
    stream: &'a UnixStream,
    descriptors: &'a [BorrowedFd<'a>],
}

/// Sends a prefix of `bytes`, with `descriptors`, and returns its length.
pub fn send_bytes(
    stream: &UnixStream,
    bytes: &[u8],
    descriptors: &[BorrowedFd<'_>],
    flags: SendFlags,
) -> io::Result<usize> {
    let mut buffer = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = SendAncillaryBuffer::new(&mut buffer);
    if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
        return Err(io::Error::other("too many descriptors for one message"));
    }
    // C programs do not ignore `SIGPIPE` by default.
    let flags = flags | SendFlags::NOSIGNAL;
    Ok(sendmsg(
        stream,
        &[IoSlice::new(bytes)],
        &mut control,
        flags,
    )?)
}

impl Write for Sender<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent_len = send_bytes(self.stream, bytes, self.descriptors, SendFlags::empty())?;
        self.descriptors = &[];
        Ok(sent_len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Receiver<'a> {
    stream: &'a UnixStream,
    descriptors: Vec<OwnedFd>,
}

impl Read for Receiver<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let mut buffer = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut buffer);
        let (mut buffers, flags) = ([IoSliceMut::new(bytes)], RecvFlags::CMSG_CLOEXEC);
        let received = retry_on_intr(|| recvmsg(self.stream, &mut buffers, &mut control, flags))?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                self.descriptors.extend(descriptors);
            }
        }
        if self.descriptors.len() > MAX_DESCRIPTORS {
            let message = format!("a message has more than {MAX_DESCRIPTORS} descriptors");
            return Err(io::Error::new(ErrorKind::InvalidData, message));
        }
        if received.flags.contains(ReturnFlags::CTRUNC) {
            self.descriptors.clear();
        }
        Ok(received.bytes)
    }
}
