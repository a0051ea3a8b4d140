//! The client, which measures round trips with one message in flight on each connection.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use clap::value_parser;
use hdrhistogram::Histogram;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use serde_json::{Value, json};

use crate::{BULK_CHUNK_BYTES, BULK_STREAM_TAG, MAX_MESSAGE_BYTES, ignore_would_block};

#[derive(clap::Args)]
pub struct Options {
    /// The server's address.
    to: SocketAddr,
    /// The message size in bytes.
    #[arg(long, default_value_t = 64, value_parser = value_parser!(u16).range(1..=MAX_MESSAGE_BYTES as i64))]
    size: u16,
    /// Connections, each with one message in flight.
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    connections: u16,
    /// How long to measure. A warm-up of a tenth of this time runs first.
    #[arg(long, default_value_t = 1000)]
    milliseconds: u64,
    /// Make a new connection for each message.
    #[arg(long)]
    reconnect: bool,
    /// Saturate one more connection with bulk data, which is not measured.
    #[arg(long)]
    bulk: bool,
}

struct EchoConnection {
    stream: TcpStream,
    start_time: Instant,
    received_bytes: usize,
}

impl EchoConnection {
    fn open(to: SocketAddr, poll: &Poll, index: usize) -> anyhow::Result<Self> {
        let start_time = Instant::now();
        let stream = connect(to)?;
        let descriptor = stream.as_raw_fd();
        poll.registry()
            .register(&mut SourceFd(&descriptor), Token(index), Interest::READABLE)?;
        Ok(Self {
            stream,
            start_time,
            received_bytes: 0,
        })
    }

    /// Reads the available bytes into `message`. Returns whether the echo is complete.
    fn receive(&mut self, message: &mut [u8]) -> anyhow::Result<bool> {
        match ignore_would_block(self.stream.read(&mut message[self.received_bytes..]))? {
            Some(0) => bail!("the server closed a connection"),
            length => self.received_bytes += length.unwrap_or(0),
        }
        Ok(self.received_bytes == message.len())
    }
}

fn connect(to: SocketAddr) -> anyhow::Result<TcpStream> {
    let stream = TcpStream::connect(to).with_context(|| format!("cannot connect to {to}"))?;
    stream.set_nodelay(true)?;
    stream.set_nonblocking(true)?;
    Ok(stream)
}

pub fn run_load(options: &Options) -> anyhow::Result<Value> {
    let mut poll = Poll::new()?;
    let mut events = Events::with_capacity(1024);
    let mut latency = Histogram::<u64>::new(3)?;
    let mut message = vec![0; options.size.into()];
    let bulk_chunk = vec![BULK_STREAM_TAG; BULK_CHUNK_BYTES];
    let mut bulk = options.bulk.then(|| connect(options.to)).transpose()?;
    let mut connections = (0..options.connections.into())
        .map(|index| EchoConnection::open(options.to, &poll, index))
        .collect::<anyhow::Result<Vec<_>>>()?;
    for connection in &mut connections {
        connection.start_time = Instant::now();
        connection.stream.write_all(&message)?;
    }

    let duration = Duration::from_millis(options.milliseconds);
    let start = Instant::now() + duration / 10;
    while Instant::now() < start + duration {
        poll.poll(&mut events, Some(Duration::ZERO))?;
        for event in &events {
            let index = event.token().0;
            let connection = &mut connections[index];
            if !connection.receive(&mut message)? {
                continue;
            }
            let now = Instant::now();
            if now >= start {
                latency.record((now - connection.start_time).as_nanos().try_into()?)?;
            }
            if options.reconnect {
                *connection = EchoConnection::open(options.to, &poll, index)?;
            } else {
                (connection.start_time, connection.received_bytes) = (now, 0);
            }
            connection.stream.write_all(&message)?;
        }
        if let Some(stream) = &mut bulk {
            ignore_would_block(stream.write(&bulk_chunk))?;
        }
    }
    ensure!(
        !latency.is_empty(),
        "no echo was received during the measurement"
    );

    let seconds = start.elapsed().as_secs_f64();
    let rate = latency.len() as f64 / seconds;
    Ok(json!({
        "ops": latency.len(),
        "seconds": seconds,
        "ops_per_second": rate,
        "gbit_per_second": rate * f64::from(options.size) * 8e-9,
        "latency_ns": {
            "p50": latency.value_at_quantile(0.5),
            "p99": latency.value_at_quantile(0.99),
            "p999": latency.value_at_quantile(0.999),
            "max": latency.max(),
        },
    }))
}
