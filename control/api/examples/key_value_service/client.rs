//! The client, and a load generator that runs many of them.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tokio::task::JoinSet;

use crate::protocol::{NOT_FOUND, OK, Request, STORE_FULL};
use crate::transport::{MessageStream, Transport};

pub struct Client<S> {
    stream: S,
    message: Vec<u8>,
}

impl<S: MessageStream> Client<S> {
    pub fn new(stream: S) -> Self {
        let message = Vec::new();
        Self { stream, message }
    }

    pub async fn get(&mut self, key: &[u8]) -> Result<Option<&[u8]>> {
        self.send_request(Request::Get { key }).await
    }

    pub async fn set(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        (self.send_request(Request::Set { key, value }).await).map(drop)
    }

    async fn send_request(&mut self, request: Request<'_>) -> Result<Option<&[u8]>> {
        request.encode(&mut self.message)?;
        self.stream.send(&self.message).await?;
        match (self.stream.receive().await?).context("the server closed the connection")? {
            [OK, value @ ..] => Ok(Some(value)),
            [NOT_FOUND] => Ok(None),
            [STORE_FULL] => bail!("the store is full"),
            reply => bail!("malformed reply of {} bytes", reply.len()),
        }
    }
}

#[derive(Clone, Copy, clap::Args)]
pub struct LoadOptions {
    /// The number of connections, each with one request outstanding
    #[arg(long, default_value_t = 1000)]
    clients: u64,
    /// The length of each value in bytes
    #[arg(long, default_value_t = 64)]
    value_len: u16,
    /// Each client repeats a SET and a GET at least this often
    #[arg(long, default_value_t = 1)]
    rounds: u64,
    /// It also repeats them for at least this many seconds
    #[arg(long, default_value_t = 1.0)]
    seconds: f64,
}

async fn connect_clients<T: Transport>(
    transport: T,
    address: SocketAddr,
    count: u64,
) -> Result<Vec<Client<T::Stream>>> {
    const MAX_CONCURRENT_CONNECTS: usize = 64;
    let (mut clients, mut tasks) = (Vec::new(), JoinSet::<Result<_>>::new());
    for _ in 0..count {
        if tasks.len() == MAX_CONCURRENT_CONNECTS {
            clients.push(tasks.join_next().await.expect("the set is not empty")??);
        }
        let stream = transport.clone().connect(address);
        tasks.spawn(async move {
            let mut client = Client::new(stream.await?);
            // The first request of a connection allocates its memory, and is not timed.
            client.get(b"").await?;
            Ok(client)
        });
    }
    for result in tasks.join_all().await {
        clients.push(result?);
    }
    Ok(clients)
}

pub async fn generate_load(
    transport: impl Transport,
    address: SocketAddr,
    options: LoadOptions,
) -> Result<()> {
    let duration = Duration::try_from_secs_f64(options.seconds).context("invalid --seconds")?;
    let clients = connect_clients(transport, address, options.clients).await?;
    let (start, mut tasks) = (Instant::now(), JoinSet::new());
    for (client_index, mut client) in (0_u64..).zip(clients) {
        tasks.spawn(async move {
            let (key, mut round) = (format!("client-{client_index}"), 0);
            let mut value = vec![0; options.value_len.into()];
            while round < options.rounds || start.elapsed() < duration {
                // Each client and round has its own value.
                let pattern = (client_index << 32 ^ round).to_le_bytes();
                (value.chunks_mut(8)).for_each(|it| it.copy_from_slice(&pattern[..it.len()]));
                client.set(key.as_bytes(), &value).await?;
                let is_equal = client.get(key.as_bytes()).await? == Some(&value);
                ensure!(
                    is_equal,
                    "GET {key} did not return the value of round {round}"
                );
                round += 1;
            }
            // The connection stays open, so that closing it is not timed.
            Ok((2 * round, client))
        });
    }
    let results = tasks.join_all().await;
    let seconds = start.elapsed().as_secs_f64();
    let mut request_count = 0;
    for result in results {
        request_count += result?.0;
    }
    println!(r#"{{"ops": {request_count}, "seconds": {seconds}}}"#);
    Ok(())
}
