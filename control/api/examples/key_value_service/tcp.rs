//! The transport on `tokio::net`: each message follows its 16-bit length, in one `write`.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::transport::{MAX_MESSAGE_LEN, MessageStream, Transport};

#[derive(Clone)]
pub struct Tcp;

pub struct FramedStream {
    stream: BufReader<TcpStream>,
    buffer: Vec<u8>,
}

impl Transport for Tcp {
    type Listener = TcpListener;
    type Incoming = TcpStream;
    type Stream = FramedStream;

    async fn listen(&self, address: SocketAddr) -> Result<(TcpListener, SocketAddr)> {
        let listener = TcpListener::bind(address).await?;
        let address = listener.local_addr()?;
        Ok((listener, address))
    }

    async fn wait_for_request(listener: &TcpListener) -> Result<TcpStream> {
        Ok(listener.accept().await?.0)
    }

    async fn accept(self, stream: TcpStream) -> Result<FramedStream> {
        FramedStream::new(stream)
    }

    async fn connect(self, address: SocketAddr) -> Result<FramedStream> {
        FramedStream::new(TcpStream::connect(address).await?)
    }
}

impl FramedStream {
    fn new(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self {
            stream: BufReader::new(stream),
            buffer: Vec::new(),
        })
    }
}

impl MessageStream for FramedStream {
    async fn send(&mut self, message: &[u8]) -> Result<()> {
        self.buffer.clear();
        self.buffer
            .extend(u16::try_from(message.len())?.to_be_bytes());
        self.buffer.extend(message);
        Ok(self.stream.write_all(&self.buffer).await?)
    }

    async fn receive(&mut self) -> Result<Option<&[u8]>> {
        if self.stream.fill_buf().await?.is_empty() {
            return Ok(None);
        }
        let len = usize::from(self.stream.read_u16().await?);
        ensure!(
            len <= MAX_MESSAGE_LEN,
            "a message of {len} bytes exceeds {MAX_MESSAGE_LEN}"
        );
        self.buffer.resize(len, 0);
        self.stream.read_exact(&mut self.buffer).await?;
        Ok(Some(&self.buffer))
    }
}
