//! Raw Ethernet frames through the port of a configuration file, with no IP, TCP or checksum above them.
//!
//! The client measures against the server, and prints a report in the format of `rnic load --json`.

#![forbid(unsafe_code)]

mod client;
mod frames;

use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::Parser;
use rnic_config::Config;

use crate::frames::{FrameChannel, FrameType};

#[derive(Parser)]
#[command(about)]
struct Args {
    /// A configuration file, of which `[port]` and the first core are used
    config: PathBuf,
    #[command(subcommand)]
    role: Role,
}

#[derive(clap::Subcommand)]
enum Role {
    /// Reply to pings and count flood frames, until killed
    #[command(visible_aliases = ["echo", "sink"])]
    Serve,
    /// Measure round trips, one frame at a time
    Ping(client::Options),
    /// Send as fast as the port allows, and count what arrives
    Flood(client::Options),
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let config = Config::load(&args.config)?;
    rnic_node::check_host(&config)?;
    let mut channel = FrameChannel::open(
        config
            .port
            .as_ref()
            .context("the configuration has no [port] section")?,
    )?;
    if let Some(&id) = config.dataplane.cores.first() {
        let pinned = core_affinity::set_for_current(core_affinity::CoreId { id });
        ensure!(pinned, "cannot set CPU affinity to core {id}");
    }
    let report = match args.role {
        Role::Serve => serve(&mut channel),
        Role::Ping(options) => client::measure_latency(&mut channel, &options)?,
        Role::Flood(options) => client::measure_rate(&mut channel, &options)?,
    };
    println!("{report}");
    Ok(())
}

fn serve(channel: &mut FrameChannel) -> ! {
    println!("ready");
    let mut flood_count = 0;
    loop {
        let mut reply = None;
        channel.receive(|frame_type, number, len| match frame_type {
            FrameType::Ping => reply = Some((FrameType::Ping, number, len)),
            FrameType::Flood => flood_count += 1,
            FrameType::Count => reply = Some((FrameType::Count, flood_count, len)),
        });
        if let Some((frame_type, number, len)) = reply {
            channel.send(frame_type, number, len);
        }
        channel.flush();
    }
}
