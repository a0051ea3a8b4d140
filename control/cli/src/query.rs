//! `rnic query`: reads a remote RNIC's state over the data network.

use std::io::{self, Write};
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use rnic_api::raw::{ConnectionReport, Node, NodeInfo, Statistics, Topic};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{check, tables};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum QueryTopic {
    /// Addresses, version and limits
    Node,
    /// Port and shard counters
    Counters,
    /// The connection list
    Connections,
}

#[derive(clap::Args)]
pub struct Args {
    /// Configuration file of the embedded RNIC that sends the query
    config: PathBuf,
    /// Address of the remote RNIC
    #[arg(long, value_name = "ADDR")]
    to: IpAddr,
    /// The state to read
    topic: QueryTopic,
    /// List only the connections with these IDs (`conn` in the JSON output)
    #[arg(long, value_name = "ID,...", value_delimiter = ',')]
    only: Option<Vec<u64>>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    ensure!(
        args.only.is_none() || args.topic == QueryTopic::Connections,
        "--only applies only to `connections`"
    );
    let mut config = check::load_config(&args.config)?;
    config.dataplane.idle = Some(rnic_config::Idle::Sleep);
    let node = Node::open(&config)?;
    let _running = node.run(Vec::new())?;
    let send_query = |topic| node.query(args.to, topic, args.only.as_deref());
    match args.topic {
        QueryTopic::Node => print_response(&send_query(Topic::Node)?, args.json, write_node_info),
        QueryTopic::Counters => print_response(
            &send_query(Topic::Counters)?,
            args.json,
            |out, value: &Statistics| tables::write_statistics(out, value),
        ),
        QueryTopic::Connections => print_response(
            &send_query(Topic::Connections)?,
            args.json,
            |out, value: &Vec<ConnectionReport>| {
                tables::write_connections(out, value)
                    .and_then(|()| writeln!(out, "{} connections", value.len()))
            },
        ),
    }
}

/// Prints `response`. It is parsed even for `--json`, so that only the expected fields of a remote
/// host's response reach the terminal.
fn print_response<T: Serialize + DeserializeOwned>(
    response: &[u8],
    json: bool,
    write_text: fn(&mut io::Stdout, &T) -> io::Result<()>,
) -> Result<ExitCode> {
    let response: T =
        serde_json::from_slice(response).context("malformed response from the remote RNIC")?;
    match json {
        true => writeln!(io::stdout(), "{}", serde_json::to_string(&response)?)?,
        false => write_text(&mut io::stdout(), &response)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn write_node_info(out: &mut io::Stdout, node: &NodeInfo) -> io::Result<()> {
    let device = &node.device;
    let mut rows = vec![
        format!("version\t{}", node.version.escape_debug()),
        format!("guid\t{:016x}", device.guid),
    ];
    rows.extend(
        device
            .addresses
            .iter()
            .map(|address| format!("address\t{address}")),
    );
    rows.extend([
        format!("shards\t{}", device.shards),
        format!("max connections\t{}", node.max_connections),
    ]);
    let limits = serde_json::to_value(device.limits)?;
    let limits = limits.as_object().into_iter().flatten();
    rows.extend(limits.map(|(name, limit)| format!("max {}\t{limit}", name.replace('_', " "))));
    tables::write_table(out, "NODE\t", rows)
}
