//! Listening, connecting and accepting in a task.

use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;

use super::connection::Connection;
use super::driver::spawn_driver;
use super::reactor::{Reactor, RegisteredQp};
use super::signal::Signal;
use crate::queue_pair::UnconnectedEndpoint;
use crate::raw::Event;
use crate::{Access, Buffer, Exposed, Options, Params, PeerParams, Result};

/// An RNIC whose connections one tokio runtime serves. It dereferences to the [`crate::Rnic`],
/// which creates buffers and exposed memory.
///
/// Its connections share one CQ and one lock, and clones share those too. Creating and dropping
/// connections and buffers makes short blocking calls to the control plane.
#[derive(Clone)]
pub struct Rnic(Arc<Reactor>);

/// Receives connection requests until it is dropped.
pub struct Listener {
    rnic: Rnic,
    listener: crate::Listener,
    signal: Arc<Signal>,
}

/// A connection request. Dropping it rejects the request.
pub struct Incoming {
    /// The peer's address.
    pub remote: SocketAddr,
    /// The peer's private data and requested parameters.
    pub peer: PeerParams,
    rnic: Rnic,
    endpoint: UnconnectedEndpoint,
    signal: Arc<Signal>,
}

/// A connection that has not connected or accepted yet. It can post receives, and expose memory
/// whose address its private data then carries. Dropping it rejects a connection request.
pub struct PendingConnection {
    connection: Connection,
    params: Params,
    signal: Arc<Signal>,
}

impl Rnic {
    /// Calls [`crate::Rnic::open`], and then [`new`](Self::new).
    pub fn open() -> Result<Self> {
        Self::new(&crate::Rnic::open()?)
    }

    /// Spawns the task that polls for completions on the current runtime. Fails outside a runtime.
    pub fn new(rnic: &crate::Rnic) -> Result<Self> {
        let reactor = Arc::new(Reactor::new(rnic)?);
        spawn_driver(&reactor)?;
        Ok(Self(reactor))
    }

    /// Listens on `address`. Port 0 selects a free port, and `[::]` includes IPv4.
    pub fn listen(&self, address: SocketAddr) -> Result<Listener> {
        let (signal, channel) = Signal::create_with_channel(&self.raw())?;
        Ok(Listener {
            rnic: self.clone(),
            listener: crate::Listener::bind(self, channel, address)?,
            signal,
        })
    }

    /// Connects, and waits until the peer has accepted. Dropping the future cancels the setup.
    pub async fn connect(&self, remote: SocketAddr, options: &Options) -> Result<Connection> {
        self.prepare_connection(remote, options)?.establish().await
    }

    /// Creates a connection to `remote`, but does not connect yet.
    pub fn prepare_connection(
        &self,
        remote: SocketAddr,
        options: &Options,
    ) -> Result<PendingConnection> {
        let (signal, channel) = Signal::create_with_channel(&self.raw())?;
        let endpoint = UnconnectedEndpoint::new_initiator(channel, remote)?;
        PendingConnection::new(self, endpoint, signal, options)
    }
}

impl Deref for Rnic {
    type Target = crate::Rnic;

    fn deref(&self) -> &crate::Rnic {
        &self.0.rnic
    }
}

impl Listener {
    /// The bound address.
    pub fn address(&self) -> SocketAddr {
        self.listener.address()
    }

    /// Waits for the next connection request. Dropping the future loses none.
    pub async fn next(&self) -> Result<Incoming> {
        loop {
            if let Event::Request {
                endpoint,
                remote,
                peer,
                ..
            } = self.signal.wait_for_event(&self.listener.channel).await?
            {
                let (signal, channel) = Signal::create_with_channel(&self.rnic.raw())?;
                return Ok(Incoming {
                    endpoint: UnconnectedEndpoint::new_responder(channel, endpoint, &peer)?,
                    remote,
                    peer,
                    rnic: self.rnic.clone(),
                    signal,
                });
            }
        }
    }

    /// Accepts the next connection request. A server should rather call [`next`](Self::next), and
    /// accept in a new task, so that a slow peer does not delay the others.
    pub async fn accept(&self, options: &Options) -> Result<Connection> {
        self.next().await?.accept(options).await
    }
}

impl Incoming {
    /// Accepts the request, and waits until the connection is established. The IRD is raised to the
    /// peer's ORD if it is lower.
    pub async fn accept(self, options: &Options) -> Result<Connection> {
        self.prepare_connection(options)?.establish().await
    }

    /// Creates the connection, but does not accept yet.
    pub fn prepare_connection(self, options: &Options) -> Result<PendingConnection> {
        PendingConnection::new(&self.rnic, self.endpoint, self.signal, options)
    }

    /// Rejects the request, with at most 508 bytes of private data.
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        self.endpoint.reject(private_data)
    }
}

impl PendingConnection {
    fn new(
        rnic: &Rnic,
        endpoint: UnconnectedEndpoint,
        signal: Arc<Signal>,
        options: &Options,
    ) -> Result<Self> {
        Ok(Self {
            connection: Connection::new(RegisteredQp::new(&rnic.0, endpoint, options.depth)?),
            params: options.params.clone(),
            signal,
        })
    }

    /// Posts a receive, whose result [`Connection::next_message`] returns.
    pub fn post_receive(&mut self, buffer: Buffer) {
        self.connection.post_receive(buffer);
    }

    /// Creates an MR that only this connection's peer can access.
    pub fn expose(&self, len: usize, access: Access) -> Result<Exposed> {
        self.connection.expose(len, access)
    }

    /// Replaces the private data of the [`Options`] with `bytes`, at most 508.
    pub fn set_private_data(&mut self, bytes: &[u8]) {
        self.params.private_data = bytes.into();
    }

    /// Connects or accepts, and waits until the connection is established. Dropping the future
    /// cancels the setup.
    pub async fn establish(self) -> Result<Connection> {
        let queue_pair = &self.connection.get_qp().queue_pair;
        queue_pair.start_setup(self.params)?;
        loop {
            let event = self.signal.wait_for_event(queue_pair.channel()).await?;
            if queue_pair.handle_setup_event(event)? {
                return Ok(self.connection);
            }
        }
    }
}
