//! Times the safe Rust API against the built-in target, on the RNIC that `Rnic::open` finds.

use std::net::SocketAddr;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::Parser;
use hdrhistogram::Histogram;
use rnic_api::{Buffer, Opcode, Options, PeerParams, Remote, Rnic};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Op {
    Send,
    Write,
    Read,
}

/// Runs rounds of `depth` operations. A round ends when the target has confirmed all of them
#[derive(Parser)]
struct Args {
    /// Await each operation, in a task of a single-threaded tokio runtime
    #[arg(long)]
    tokio: bool,
    to: SocketAddr,
    op: Op,
    size: usize,
    depth: usize,
    seconds: f64,
}

impl Args {
    fn build_options(&self) -> Options {
        Options {
            depth: self.depth as u32 + 1,
            ..Options::default()
        }
    }
}

struct Buffers {
    free: Vec<Buffer>,
    receive: Vec<Buffer>,
    /// For the Read that confirms a round of Writes.
    zero_length: Vec<Buffer>,
}

impl Buffers {
    fn new(rnic: &Rnic, args: &Args) -> Result<Self> {
        Ok(Self {
            free: rnic.buffers(args.depth, args.size)?,
            receive: rnic.buffers(args.depth, args.size)?,
            zero_length: rnic.buffers(1, 0)?,
        })
    }

    fn recycle(&mut self, op: Op, completion: rnic_api::Done) {
        match completion.opcode {
            Opcode::Receive => self.receive.push(completion.buffer),
            Opcode::Read if op == Op::Write => self.zero_length.push(completion.buffer),
            _ => self.free.push(completion.buffer),
        }
    }
}

struct Meter {
    start: Instant,
    round_start: Instant,
    latency: Histogram<u64>,
}

impl Meter {
    fn new() -> Result<Self> {
        let (latency, start) = (Histogram::new(3)?, Instant::now());
        Ok(Self {
            start,
            round_start: start,
            latency,
        })
    }

    fn get_seconds(&self) -> f64 {
        (self.round_start - self.start).as_secs_f64()
    }

    fn finish_round(&mut self, args: &Args) -> Result<()> {
        let now = Instant::now();
        let time = now - std::mem::replace(&mut self.round_start, now);
        Ok((self.latency).record_n(time.as_nanos() as u64, args.depth as u64)?)
    }

    fn print_report(&self, args: &Args) {
        let rate = self.latency.len() as f64 / self.get_seconds();
        let [p50, p99, p999] =
            [0.5, 0.99, 0.999].map(|quantile| self.latency.value_at_quantile(quantile));
        let report = serde_json::json!({
            "ops_per_second": rate,
            "gbit_per_second": rate * args.size as f64 * 8e-9,
            "latency_ns": { "p50": p50, "p99": p99, "p999": p999 },
            "errors": 0,
        });
        println!("{report}");
    }
}

fn parse_scratch_address(peer: &PeerParams) -> Result<Remote> {
    let bytes = (peer.private_data.first_chunk())
        .context("the private data of the target has no scratch buffer")?;
    Ok(Remote::from_bytes(*bytes))
}

const NO_RECEIVE_BUFFER: &str = "no receive buffer is free for the echo";

fn run_blocking(args: Args) -> Result<()> {
    let rnic = Rnic::open()?;
    let mut connection = rnic.connect(args.to, &args.build_options())?;
    let scratch = parse_scratch_address(connection.peer())?;
    let (mut buffers, mut meter) = (Buffers::new(&rnic, &args)?, Meter::new()?);
    while meter.get_seconds() < args.seconds {
        let mut posted_count = args.depth;
        for buffer in buffers.free.drain(..) {
            match args.op {
                Op::Send => {
                    connection.receive(buffers.receive.pop().context(NO_RECEIVE_BUFFER)?)?;
                    posted_count += 1;
                    connection.send(buffer)
                }
                Op::Write => connection.write(buffer, scratch),
                Op::Read => connection.read(buffer, scratch),
            }?;
        }
        if args.op == Op::Write {
            connection.read(buffers.zero_length.remove(0), scratch)?;
            posted_count += 1;
        }
        for _ in 0..posted_count {
            buffers.recycle(args.op, connection.wait()?);
        }
        meter.finish_round(&args)?;
    }
    meter.print_report(&args);
    Ok(())
}

async fn run_async(args: Args) -> Result<()> {
    let rnic = rnic_api::tokio::Rnic::open()?;
    let mut connection = rnic.connect(args.to, &args.build_options()).await?;
    let scratch = parse_scratch_address(connection.peer())?;
    let (mut buffers, mut meter) = (Buffers::new(&rnic, &args)?, Meter::new()?);
    let mut operations = Vec::new();
    while meter.get_seconds() < args.seconds {
        for buffer in buffers.free.drain(..) {
            operations.push(match args.op {
                Op::Send => {
                    connection.post_receive(buffers.receive.pop().context(NO_RECEIVE_BUFFER)?);
                    connection.send(buffer)
                }
                Op::Write => connection.write(buffer, scratch),
                Op::Read => connection.read(buffer, scratch),
            });
        }
        if args.op == Op::Write {
            operations.push(connection.read(buffers.zero_length.remove(0), scratch));
        }
        for operation in operations.drain(..) {
            buffers.recycle(args.op, operation.await?);
        }
        while buffers.receive.len() < args.depth {
            buffers.recycle(args.op, connection.next_message().await?);
        }
        meter.finish_round(&args)?;
    }
    meter.print_report(&args);
    Ok(())
}

fn main() -> Result<()> {
    let args = Args::parse();
    if !args.tokio {
        return run_blocking(args);
    }
    let runtime = (tokio::runtime::Builder::new_current_thread().enable_all()).build()?;
    runtime.block_on(runtime.spawn(run_async(args)))?
}
