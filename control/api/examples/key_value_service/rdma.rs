//! The transport on rnic: each message is one Send.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use rnic_api::tokio::{Connection, Incoming, Listener, PendingConnection, Rnic};
use rnic_api::{Buffer, ErrorKind, Options};

use crate::transport::{MAX_MESSAGE_LEN, MessageStream, Transport};

/// One receive stays posted while the message in the other is in use.
const RECEIVE_COUNT: u32 = 2;
/// Each allocation holds a file descriptor until all of its buffers have been dropped.
const BUFFERS_PER_ALLOCATION: usize = 256;

#[derive(Clone)]
pub struct Rdma {
    rnic: Rnic,
    options: Options,
    unused_buffers: Arc<Mutex<Vec<Buffer>>>,
}

pub struct RdmaStream {
    connection: Connection,
    /// `None` while it is posted.
    send_buffer: Option<Buffer>,
    /// The buffer of the last message.
    received: Option<Buffer>,
}

impl Rdma {
    pub fn open() -> Result<Self> {
        Ok(Self {
            rnic: Rnic::open()?,
            options: Options {
                depth: RECEIVE_COUNT,
                ..Options::default()
            },
            unused_buffers: Arc::default(),
        })
    }

    fn allocate_buffer(&self) -> Result<Buffer> {
        let mut buffers = self.unused_buffers.lock().expect("no thread has panicked");
        if buffers.is_empty() {
            *buffers = self.rnic.buffers(BUFFERS_PER_ALLOCATION, MAX_MESSAGE_LEN)?;
        }
        Ok(buffers.pop().expect("the list has been refilled"))
    }

    /// Posts the receives first, so that the peer's first message finds one.
    async fn establish(&self, mut pending: PendingConnection) -> Result<RdmaStream> {
        for _ in 0..RECEIVE_COUNT {
            pending.post_receive(self.allocate_buffer()?);
        }
        Ok(RdmaStream {
            send_buffer: Some(self.allocate_buffer()?),
            connection: pending.establish().await?,
            received: None,
        })
    }
}

impl Transport for Rdma {
    type Listener = Listener;
    type Incoming = Incoming;
    type Stream = RdmaStream;

    async fn listen(&self, address: SocketAddr) -> Result<(Listener, SocketAddr)> {
        let listener = self.rnic.listen(address)?;
        let address = listener.address();
        Ok((listener, address))
    }

    async fn wait_for_request(listener: &Listener) -> Result<Incoming> {
        Ok(listener.next().await?)
    }

    async fn accept(self, incoming: Incoming) -> Result<RdmaStream> {
        (self.establish(incoming.prepare_connection(&self.options)?)).await
    }

    async fn connect(self, address: SocketAddr) -> Result<RdmaStream> {
        (self.establish(self.rnic.prepare_connection(address, &self.options)?)).await
    }
}

impl MessageStream for RdmaStream {
    async fn send(&mut self, message: &[u8]) -> Result<()> {
        let mut buffer = (self.send_buffer.take()).context("an earlier send has not completed")?;
        buffer.set_len(message.len());
        buffer.copy_from_slice(message);
        self.send_buffer = Some(self.connection.send(buffer).await?.buffer);
        Ok(())
    }

    async fn receive(&mut self) -> Result<Option<&[u8]>> {
        if let Some(buffer) = self.received.take() {
            self.connection.post_receive(buffer);
        }
        match self.connection.next_message().await {
            Ok(done) => Ok(Some(self.received.insert(done.buffer))),
            Err(failed) if failed.error.kind == ErrorKind::Closed => Ok(None),
            Err(failed) => Err(failed.into()),
        }
    }
}
