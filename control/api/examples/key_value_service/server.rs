//! The server, and its store.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use anyhow::Result;

use crate::protocol::{NOT_FOUND, OK, Request, STORE_FULL};
use crate::transport::{MessageStream, Transport};

const MAX_ENTRY_COUNT: usize = 1 << 18;

#[derive(Default)]
struct Store(Mutex<HashMap<Vec<u8>, Vec<u8>>>);

impl Store {
    fn execute_request(&self, request: Request<'_>, reply: &mut Vec<u8>) {
        let mut entries = self.0.lock().expect("no thread has panicked");
        reply.clear();
        reply.push(OK);
        match request {
            Request::Get { key } => match entries.get(key) {
                Some(value) => reply.extend(value),
                None => reply[0] = NOT_FOUND,
            },
            Request::Set { key, value } => {
                if let Some(stored) = entries.get_mut(key) {
                    value.clone_into(stored);
                } else if entries.len() < MAX_ENTRY_COUNT {
                    entries.insert(key.into(), value.into());
                } else {
                    reply[0] = STORE_FULL;
                }
            }
        }
    }
}

pub async fn serve<T: Transport>(transport: T, address: SocketAddr) -> Result<()> {
    let (listener, address) = transport.listen(address).await?;
    println!("listening on {address}");
    let store = Arc::<Store>::default();
    loop {
        let stream = (transport.clone()).accept(T::wait_for_request(&listener).await?);
        let store = store.clone();
        tokio::spawn(async move {
            if let Err(error) = async { serve_client(stream.await?, &store).await }.await {
                eprintln!("a client's connection failed: {error:#}");
            }
        });
    }
}

async fn serve_client(mut stream: impl MessageStream, store: &Store) -> Result<()> {
    let mut reply = Vec::new();
    while let Some(message) = stream.receive().await? {
        store.execute_request(Request::decode(message)?, &mut reply);
        stream.send(&reply).await?;
    }
    Ok(())
}
