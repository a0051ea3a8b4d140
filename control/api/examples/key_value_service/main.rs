//! A key-value service on tokio, with one task for each client, and its load generator. With `--tcp`
//! the same service runs on `tokio::net`. Only `rdma.rs` uses rnic.

mod client;
mod protocol;
mod rdma;
mod server;
mod tcp;
mod transport;

use std::net::SocketAddr;
use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use clap::Parser;
use tokio::runtime::Builder;

use crate::client::{Client, LoadOptions};
use crate::transport::Transport;

/// A key-value service, over RDMA or TCP
#[derive(Parser)]
struct Args {
    /// Use `tokio::net` instead of the RNIC
    #[arg(long)]
    tcp: bool,
    /// The number of threads of the runtime
    #[arg(long, default_value = "1")]
    threads: NonZeroUsize,
    /// The server's address and port
    address: SocketAddr,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Run the server
    Serve,
    /// Store a value
    Set { key: String, value: String },
    /// Print a value
    Get { key: String },
    /// Run many clients that verify each reply, and print the totals as JSON
    Load(LoadOptions),
}

fn main() -> Result<()> {
    let args = Args::parse();
    let mut builder = match args.threads.get() {
        1 => Builder::new_current_thread(),
        _ => Builder::new_multi_thread(),
    };
    builder.worker_threads(args.threads.get()).enable_all();
    builder.build()?.block_on(async {
        match args.tcp {
            true => run_command(tcp::Tcp, args).await,
            false => run_command(rdma::Rdma::open()?, args).await,
        }
    })
}

async fn run_command(transport: impl Transport, args: Args) -> Result<()> {
    match args.command {
        Command::Serve => server::serve(transport, args.address).await,
        Command::Set { key, value } => {
            let mut client = Client::new(transport.connect(args.address).await?);
            client.set(key.as_bytes(), value.as_bytes()).await
        }
        Command::Get { key } => {
            let mut client = Client::new(transport.connect(args.address).await?);
            let value = client.get(key.as_bytes()).await?.context("no such key")?;
            println!("{}", value.escape_ascii());
            Ok(())
        }
        Command::Load(options) => client::generate_load(transport, args.address, options).await,
    }
}
