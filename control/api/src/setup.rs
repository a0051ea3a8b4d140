//! Listening, connecting and accepting.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::io::Errno;

use crate::deadline::Deadline;
use crate::queue_pair::UnconnectedEndpoint;
use crate::raw::{Channel, Endpoint, Event};
use crate::{
    Access, Buffer, Connection, Error, ErrorKind, Exposed, Params, PeerParams, Result, Rnic,
    WorkError,
};

/// The parameters of a new connection.
#[derive(Clone, Debug)]
pub struct Options {
    /// The depth of the send queue, and of the receive queue.
    pub depth: u32,
    /// The private data, and the parameters to negotiate with the peer.
    pub params: Params,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            depth: 128,
            params: Params::default(),
        }
    }
}

impl Options {
    /// Returns the default options with `bytes`, at most 508, as private data.
    pub fn with_private_data(bytes: &[u8]) -> Self {
        Self {
            params: Params {
                private_data: bytes.into(),
                ..Params::default()
            },
            ..Self::default()
        }
    }
}

/// Receives connection requests until it is dropped.
pub struct Listener {
    rnic: Rnic,
    pub(crate) channel: Channel,
    address: SocketAddr,
    pub(crate) endpoint: Endpoint,
}

/// A connection request. Dropping it rejects the request.
pub struct Incoming {
    /// The peer's address.
    pub remote: SocketAddr,
    /// The peer's private data and requested parameters.
    pub peer: PeerParams,
    rnic: Rnic,
    endpoint: UnconnectedEndpoint,
}

/// A connection that has not connected or accepted yet. It can post receives, and expose memory
/// whose address its private data then carries. Dropping it rejects a connection request.
pub struct PendingConnection {
    pub(crate) connection: Connection,
    pub(crate) params: Params,
}

impl Rnic {
    /// Listens on `address`. Port 0 selects a free port, and `[::]` includes IPv4.
    pub fn listen(&self, address: SocketAddr) -> Result<Listener> {
        Listener::bind(self, self.raw().create_channel()?, address)
    }

    /// Connects, and waits until the peer has accepted.
    pub fn connect(&self, remote: SocketAddr, options: &Options) -> Result<Connection> {
        self.prepare_connection(remote, options)?.establish()
    }

    /// Creates a connection to `remote`, but does not connect yet.
    pub fn prepare_connection(
        &self,
        remote: SocketAddr,
        options: &Options,
    ) -> Result<PendingConnection> {
        let endpoint = UnconnectedEndpoint::new_initiator(self.raw().create_channel()?, remote)?;
        PendingConnection::new(self, endpoint, options)
    }
}

impl Listener {
    pub(crate) fn bind(rnic: &Rnic, channel: Channel, address: SocketAddr) -> Result<Self> {
        let endpoint = channel.create_endpoint()?;
        let address = endpoint.bind(address)?;
        endpoint.listen()?;
        Ok(Self {
            rnic: rnic.clone(),
            channel,
            address,
            endpoint,
        })
    }

    /// The bound address.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Waits for the next connection request.
    pub fn next(&self) -> Result<Incoming> {
        let incoming = self.wait_for_request(Deadline::after(None))?;
        Ok(incoming.expect("a wait without a timeout returns a request"))
    }

    /// Like [`next`](Self::next), but returns `None` after `timeout`, which may be zero.
    pub fn next_timeout(&self, timeout: Duration) -> Result<Option<Incoming>> {
        self.wait_for_request(Deadline::after(Some(timeout)))
    }

    /// A descriptor for `poll`, `epoll` or another event loop. When it is readable, call
    /// [`next_timeout`](Self::next_timeout) with zero until that returns `None`. Do not read it.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.channel.descriptor()
    }

    fn wait_for_request(&self, deadline: Deadline) -> Result<Option<Incoming>> {
        while let Some(event) = deadline.wait_for_event(&self.channel)? {
            if let Some(incoming) = self.convert_request(event)? {
                return Ok(Some(incoming));
            }
        }
        Ok(None)
    }

    /// Returns `None` unless `event` is a connection request.
    pub(crate) fn convert_request(&self, event: Event) -> Result<Option<Incoming>> {
        let Event::Request {
            endpoint,
            remote,
            peer,
            ..
        } = event
        else {
            return Ok(None);
        };
        let channel = self.rnic.raw().create_channel()?;
        Ok(Some(Incoming {
            endpoint: UnconnectedEndpoint::new_responder(channel, endpoint, &peer)?,
            remote,
            peer,
            rnic: self.rnic.clone(),
        }))
    }
}

impl Incoming {
    /// Accepts the request, and waits until the connection is established. The IRD is raised to the
    /// peer's ORD if it is lower.
    pub fn accept(self, options: &Options) -> Result<Connection> {
        self.prepare_connection(options)?.establish()
    }

    /// Creates the connection, but does not accept yet.
    pub fn prepare_connection(self, options: &Options) -> Result<PendingConnection> {
        PendingConnection::new(&self.rnic, self.endpoint, options)
    }

    /// Rejects the request, with at most 508 bytes of private data.
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        self.endpoint.reject(private_data)
    }
}

impl PendingConnection {
    fn new(rnic: &Rnic, endpoint: UnconnectedEndpoint, options: &Options) -> Result<Self> {
        Ok(Self {
            connection: Connection::new(rnic, endpoint, options.depth)?,
            params: options.params.clone(),
        })
    }

    /// Posts a receive, as [`Connection::receive`] does.
    pub fn receive(&mut self, buffer: Buffer) -> Result<(), WorkError> {
        self.connection.receive(buffer)
    }

    /// Creates an MR that only this connection's peer can access.
    pub fn expose(&self, len: usize, access: Access) -> Result<Exposed> {
        self.connection.expose(len, access)
    }

    /// Replaces the private data of the [`Options`] with `bytes`, at most 508.
    pub fn set_private_data(&mut self, bytes: &[u8]) {
        self.params.private_data = bytes.into();
    }

    /// Connects or accepts, and waits until the connection is established.
    pub fn establish(self) -> Result<Connection> {
        self.establish_timeout(Duration::MAX)
    }

    /// Like [`establish`](Self::establish), but after `timeout` cancels the setup, and fails with
    /// [`ErrorKind::System`] and `ETIMEDOUT`.
    pub fn establish_timeout(self, timeout: Duration) -> Result<Connection> {
        let (queue_pair, deadline) = (&self.connection.queue_pair, Deadline::after(Some(timeout)));
        queue_pair.start_setup(self.params)?;
        while let Some(event) = deadline.wait_for_event(queue_pair.channel())? {
            if queue_pair.handle_setup_event(event)? {
                return Ok(self.connection);
            }
        }
        Err(Error::new(
            ErrorKind::System(Errno::TIMEDOUT.raw_os_error()),
            format_args!("connection setup timed out after {timeout:?}"),
        ))
    }
}
