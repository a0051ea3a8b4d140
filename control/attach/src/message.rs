//! The messages on the attach socket, and the client side of the handshake.

use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use rnic_config::HostNetworkRequest;
pub use rnic_protocol::ABI_VERSION;
use rnic_protocol::{
    AsyncEvent, LocalCommand, MrAttributes, Reply, Request, SessionInfo, ShardEvent,
};
use rnic_queues::{GuardLayout, QueueAllocator};
use serde::{Deserialize, Serialize};

use crate::error::{Error, IoContext, Refusal};
use crate::socket::HANDSHAKE_TIMEOUT;
use crate::wire::{self, Received};

/// The first message, whose format is the same in every ABI version. An application's memory
/// descriptor comes with it.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    /// [`ABI_VERSION`] in decimal. Release 0.1.0 sends its package version.
    pub abi_version: String,
    pub purpose: Purpose,
}

/// The second message of a client whose purpose is `Use` or `Inspect`.
#[derive(Serialize, Deserialize)]
pub struct ClientLimits {
    /// The largest queue heap that it can map.
    pub max_heap_len: usize,
    /// Present if it was started with `--network host`.
    pub host_network: Option<HostNetworkRequest>,
}

/// The variants are encoded by index and decoded by other ABI versions: do not reorder them.
#[derive(Serialize, Deserialize)]
pub enum Purpose {
    /// Opens a session for the application with this name.
    Use(String),
    /// Keeps a private dataplane running while the socket is open. Each later message is empty, and
    /// carries the descriptor of a new connection.
    Hold,
    /// Asks a private dataplane to exit, so that another RNIC can bind its socket.
    RequestShutdown,
    /// Like `Use`, for an inspection tool. The RNIC's owner is exempt from
    /// `attach.max_applications`.
    Inspect(String),
}

/// The reply to [`Hello`]. A `SessionInfo` is accompanied by the descriptors of the queue heap, of
/// the guard heap if there is a local shard, and of one wakeup socket for each shard of the RNIC.
pub type HelloReply = Result<Option<SessionInfo>, Refusal>;

#[derive(Serialize, Deserialize)]
pub enum ClientMessage {
    Control(Request),
    /// Accompanied by the memfd, if the range is from `Rnic::allocate`.
    Register {
        region: MrAttributes,
        address: u64,
        len: usize,
        offset: usize,
        /// A guard that the client has allocated in its guard heap.
        guard: Option<GuardLayout>,
    },
    /// It has no reply.
    ShardEvent(ShardEvent),
}

#[derive(Serialize, Deserialize)]
pub enum ServerMessage {
    Reply(rnic_protocol::Result<Reply>),
    AsyncEvent(AsyncEvent),
    LocalCommand(LocalCommand),
}

fn send_hello(
    stream: &UnixStream,
    purpose: Purpose,
    host_network: Option<HostNetworkRequest>,
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let needs_heap = matches!(purpose, Purpose::Use(_) | Purpose::Inspect(_));
    let hello = Hello {
        abi_version: ABI_VERSION.to_string(),
        purpose,
    };
    wire::send(stream, &hello, descriptors)?;
    if needs_heap {
        let max_heap_len = QueueAllocator::get_max_mapped_len();
        wire::send(
            stream,
            &ClientLimits {
                max_heap_len,
                host_network,
            },
            &[],
        )?;
    }
    Ok(())
}

/// Connects to `path`, sends [`Hello`] with `descriptors`, and waits for the [`HelloReply`].
#[cfg(feature = "server")]
pub fn perform_handshake(
    path: &Path,
    purpose: Purpose,
    descriptors: &[BorrowedFd<'_>],
) -> Result<(UnixStream, Received<Option<SessionInfo>>), Error> {
    perform_handshake_on(crate::socket::connect(path)?, path, purpose, descriptors)
}

/// Like `perform_handshake`, on a connected `stream`. `path` names the RNIC in errors.
pub fn perform_handshake_on(
    stream: UnixStream,
    path: &Path,
    purpose: Purpose,
    descriptors: &[BorrowedFd<'_>],
) -> Result<(UnixStream, Received<Option<SessionInfo>>), Error> {
    let host_network = match purpose {
        Purpose::Use(_) => HostNetworkRequest::from_environment()?,
        _ => None,
    };
    let exchange = || {
        stream.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
        let sent = send_hello(&stream, purpose, host_network, descriptors);
        // The RNIC may have sent a refusal and closed the socket before reading, which fails the
        // send.
        let reply = wire::receive::<HelloReply>(&stream, wire::MAX_SERVER_MESSAGE_LEN)
            .or_else(|cause| sent.and(Err(cause)))?;
        stream.set_read_timeout(None).map(|()| reply)
    };
    let Received {
        message,
        descriptors,
    } = match exchange() {
        Err(cause) if wire::is_disconnect(&cause) => {
            return Err(Error::NotRunning(path.to_owned()));
        }
        other => other.context("complete the handshake with the RNIC at", path)?,
    };
    let message = message.map_err(|reason| Error::Refused {
        socket: path.to_owned(),
        reason,
    })?;
    Ok((
        stream,
        Received {
            message,
            descriptors,
        },
    ))
}

#[cfg(test)]
mod fingerprint;
#[cfg(all(test, feature = "server"))]
mod tests;
