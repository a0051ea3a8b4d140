//! What the service needs from a network.

use std::net::SocketAddr;

use anyhow::Result;

/// The maximum length of a request or a reply, in bytes.
pub const MAX_MESSAGE_LEN: usize = 1024;

pub trait Transport: Clone + Send + 'static {
    type Listener;
    /// A connection request.
    type Incoming: Send;
    type Stream: MessageStream;

    /// Returns the listener and its bound address.
    async fn listen(&self, address: SocketAddr) -> Result<(Self::Listener, SocketAddr)>;

    async fn wait_for_request(listener: &Self::Listener) -> Result<Self::Incoming>;

    fn accept(self, incoming: Self::Incoming) -> impl Future<Output = Result<Self::Stream>> + Send;

    fn connect(self, address: SocketAddr) -> impl Future<Output = Result<Self::Stream>> + Send;
}

/// A connection that carries messages of up to [`MAX_MESSAGE_LEN`] bytes.
pub trait MessageStream: Send + 'static {
    fn send(&mut self, message: &[u8]) -> impl Future<Output = Result<()>> + Send;

    /// Returns `None` once the peer has closed the connection.
    fn receive(&mut self) -> impl Future<Output = Result<Option<&[u8]>>> + Send;
}
