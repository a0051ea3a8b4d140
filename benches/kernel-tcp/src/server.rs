//! The echo server.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Context;
use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token};
use slab::Slab;

use crate::{BULK_CHUNK_BYTES, BULK_STREAM_TAG, MAX_MESSAGE_BYTES, ignore_would_block};

const LISTENER: Token = Token(usize::MAX);

pub fn serve(address: SocketAddr) -> anyhow::Result<()> {
    let mut listener =
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    let mut poll = Poll::new()?;
    poll.registry()
        .register(&mut listener, LISTENER, Interest::READABLE)?;
    println!("ready on {}", listener.local_addr()?);

    let mut events = Events::with_capacity(1024);
    let mut streams = Slab::<TcpStream>::new();
    let mut bulk = Vec::<TcpStream>::new();
    let mut buffer = vec![0; BULK_CHUNK_BYTES];
    loop {
        poll.poll(&mut events, Some(Duration::ZERO))?;
        for event in &events {
            if event.token() == LISTENER {
                while let Some((mut stream, _)) = ignore_would_block(listener.accept())? {
                    stream.set_nodelay(true)?;
                    let token = Token(streams.vacant_key());
                    poll.registry()
                        .register(&mut stream, token, Interest::READABLE)?;
                    streams.insert(stream);
                }
                continue;
            }
            let key = event.token().0;
            let stays_open =
                match ignore_would_block(streams[key].read(&mut buffer[..MAX_MESSAGE_BYTES])) {
                    Ok(None) => true,
                    Ok(Some(0)) | Err(_) => false,
                    Ok(Some(_)) if buffer[0] == BULK_STREAM_TAG => {
                        let mut stream = streams.remove(key);
                        poll.registry().deregister(&mut stream)?;
                        bulk.push(stream);
                        continue;
                    }
                    Ok(Some(length)) => streams[key].write_all(&buffer[..length]).is_ok(),
                };
            if !stays_open || event.is_read_closed() {
                streams.remove(key);
            }
        }
        // One read per bulk stream and poll iteration, which bounds the delay of an echo.
        bulk.retain_mut(|stream| {
            matches!(
                ignore_would_block(stream.read(&mut buffer)),
                Ok(None | Some(1..))
            )
        });
    }
}
