//! The generator's command-line options.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use clap::{ValueEnum, value_parser};

/// The maximum message size, and the maximum buffer memory per connection and direction.
pub const MAX_BYTES: usize = 1 << 30;
/// The maximum number of operations in flight on one connection.
pub const MAX_DEPTH: u32 = 4096;

/// The operation type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Op {
    /// A Send
    Send,
    /// An RDMA Write
    Write,
    /// An RDMA Read
    Read,
    /// A Read or a Write, by --read-percent
    Mix,
    /// An atomic FetchAdd of 8 bytes
    FetchAdd,
    /// An atomic CmpSwap of 8 bytes
    CmpSwap,
    /// An RDMA Write with Immediate Data
    WriteImm,
    /// Immediate Data without a payload
    Immediate,
    /// Connect, exchange one echoed Send, and disconnect
    Connect,
}

impl Op {
    /// Returns the payload size of an operation that has a fixed one.
    pub fn fixed_size(self) -> Option<usize> {
        matches!(self, Self::FetchAdd | Self::CmpSwap | Self::Immediate).then_some(8)
    }

    /// Whether the operation consumes a receive WQE at the target.
    pub(crate) fn needs_receive(self) -> bool {
        matches!(
            self,
            Self::Send | Self::WriteImm | Self::Immediate | Self::Connect
        )
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// The memory type of the generator's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum MemoryKind {
    /// Shared memory from the RNIC's allocator, which an attached RNIC accesses directly
    Allocator,
    /// This process's private memory, which an attached RNIC accesses with system calls
    Heap,
}

/// The message sizes of a run. Each is measured separately.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sizes(pub Vec<usize>);

/// The parameters of the generated load.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Options {
    /// The target's address and port
    #[arg(long, value_name = "ADDR:PORT", value_parser = parse_address)]
    pub to: SocketAddr,
    /// The operation
    #[arg(long, default_value = "send")]
    pub op: Op,
    /// Message size: one value (64, 4KiB), a list (64,1500) or a doubling sweep (1..64MiB)
    /// [default: 64]
    #[arg(long, value_name = "BYTES", value_parser = parse_sizes)]
    pub size: Option<Sizes>,
    /// Operations in flight on each connection
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=MAX_DEPTH as i64))]
    pub depth: u32,
    /// Number of connections that carry the load
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=1 << 22))]
    pub connections: u32,
    /// Number of additional connections that stay open without traffic
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = value_parser!(u32).range(..=1 << 22))]
    pub idle_connections: u32,
    /// Write and read 1 MiB on each idle connection before measuring
    #[arg(long)]
    pub exercise_idle: bool,
    /// Measurement time for each size [default: 2s, or no limit with --count]
    #[arg(long, value_name = "TIME", value_parser = parse_positive_duration)]
    pub duration: Option<Duration>,
    /// Stop after this many operations
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub count: Option<u64>,
    /// Warmup time before each measurement
    #[arg(long, value_name = "TIME", default_value = "100ms", value_parser = parse_duration, alias = "warm-up")]
    pub warmup: Duration,
    /// Operations to start per second, over all connections [default: closed loop]
    #[arg(long, value_name = "OPS", value_parser = parse_rate)]
    pub rate: Option<f64>,
    /// Percentage of Reads in --op mix [default: 50]
    #[arg(long, value_name = "PERCENT", value_parser = value_parser!(u8).range(..=100))]
    pub read_percent: Option<u8>,
    /// Verify every byte: Sends are echoed, Writes are read back
    #[arg(long)]
    pub verify: bool,
    /// Whether the target echoes Sends and Immediate Data [default: true at depth 1, or if the target
    /// has a per_stream_limit]
    #[arg(long, value_name = "BOOL", conflicts_with = "verify", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub echo: Option<bool>,
    /// Buffer memory to cycle through at each end, over all connections
    #[arg(long, value_name = "BYTES", default_value = "0", value_parser = parse_bytes)]
    pub working_set: usize,
    /// Offset from an aligned address of the local buffers, and of the remote buffers of Writes and
    /// Reads
    #[arg(long, value_name = "BYTES", default_value_t = 0, value_parser = value_parser!(u16).range(..4096))]
    pub offset: u16,
    /// Memory type of the local buffers
    #[arg(long, default_value = "allocator")]
    pub memory: MemoryKind,
    /// Maximum size of a payload that is sent inline in the WQE
    #[arg(long, value_name = "BYTES", default_value_t = 64, value_parser = value_parser!(u32).range(..=1024))]
    pub inline: u32,
    /// Also measure 64-byte Send round trips on a separate connection
    #[arg(long)]
    pub probe: bool,
    /// Fail if the target confirms no operation for this long
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_positive_duration)]
    pub timeout: Duration,
}

impl Options {
    /// Returns the message sizes to measure.
    pub fn list_sizes(&self) -> Vec<usize> {
        match (self.op.fixed_size(), &self.size) {
            (Some(size), _) => vec![size],
            (None, Some(Sizes(sizes))) => sizes.clone(),
            (None, None) => vec![64],
        }
    }

    /// Returns a warning for each given flag that has no effect with the other flags.
    pub fn list_ignored_flags(&self) -> Vec<String> {
        let (op, is_connect) = (self.op, self.op == Op::Connect);
        let has_other_size = self
            .size
            .as_ref()
            .is_some_and(|it| it.0 != self.list_sizes());
        let flags = [
            (
                has_other_size,
                "--size",
                format!("{op} always carries 8 bytes"),
            ),
            (
                self.working_set > 0 && (is_connect || op.fixed_size().is_some()),
                "--working-set",
                format!("{op} does not cycle through buffers"),
            ),
            (
                is_connect && self.echo == Some(false),
                "--echo=false",
                format!("{op} is confirmed by its echo"),
            ),
            (
                self.exercise_idle && self.idle_connections == 0,
                "--exercise-idle",
                "--idle-connections is 0".to_owned(),
            ),
        ];
        (flags.into_iter().filter(|(is_ignored, ..)| *is_ignored))
            .map(|(_, flag, reason)| format!("{flag} is ignored: {reason}"))
            .collect()
    }

    /// Returns the time limit of each measurement.
    pub fn time_limit(&self) -> Option<Duration> {
        let default = self.count.is_none().then_some(Duration::from_secs(2));
        self.duration.or(default)
    }
}

fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    let address = text.parse().ok().filter(|to: &SocketAddr| to.port() != 0);
    address.ok_or("expected an address and a port, such as 192.0.2.1:7471 or [2001:db8::1]:7471")
}

fn parse_bytes(text: &str) -> Result<usize, String> {
    let parsed = parse_size::Config::new().with_binary().parse_size(text);
    let parsed = parsed.ok().and_then(|bytes| usize::try_from(bytes).ok());
    parsed.ok_or_else(|| "expected a number of bytes, such as 64, 4KiB or 1MiB".to_owned())
}

fn parse_sizes(text: &str) -> Result<Sizes, String> {
    let size = |text: &str| match parse_bytes(text.trim())? {
        size @ ..=MAX_BYTES => Ok(size),
        _ => Err("the maximum size is 1GiB".to_owned()),
    };
    let mut sizes = Vec::new();
    for part in text.split(',') {
        let (first, last) = part.split_once("..").unwrap_or((part, part));
        let (mut next, last) = (size(first)?, size(last)?);
        if next > last {
            return Err(format!("range {part} is descending; expected MIN..MAX"));
        }
        while next < last {
            sizes.push(next);
            next = (next * 2).max(1);
        }
        sizes.push(last);
    }
    Ok(Sizes(sizes))
}

/// Parses a duration such as `500ms`. A number without a unit is in seconds.
fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = || Duration::try_from_secs_f64(text.parse().ok()?).ok();
    let parsed = humantime::parse_duration(text).ok().or_else(seconds);
    let parsed = parsed.filter(|time| time.as_secs() <= 366 * 86_400);
    parsed.ok_or("expected a duration of at most one year, such as 500ms, 2s or 10m")
}

/// Parses a nonzero duration.
pub fn parse_positive_duration(text: &str) -> Result<Duration, &'static str> {
    match parse_duration(text)? {
        Duration::ZERO => Err("expected a duration greater than zero"),
        time => Ok(time),
    }
}

fn parse_rate(text: &str) -> Result<f64, &'static str> {
    let rate = text.parse().ok().filter(|rate| (1e-3..=1e9).contains(rate));
    rate.ok_or("expected operations per second, from 0.001 to 1e9")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_accept_lists_and_doubling_sweeps() {
        assert_eq!(parse_sizes("64, 4k,1MiB").unwrap().0, [64, 4096, 1 << 20]);
        assert_eq!(parse_sizes("0..4").unwrap().0, [0, 1, 2, 4]);
        assert_eq!(parse_sizes("3..20,7").unwrap().0, [3, 6, 12, 20, 7]);
        for invalid in ["", "8..4", "2GiB", "-1", "many", "1..", "1,,2"] {
            assert!(parse_sizes(invalid).is_err(), "{invalid}");
        }
    }

    #[test]
    fn durations_and_rates_are_range_checked() {
        assert_eq!(parse_duration("1.5"), Ok(Duration::from_millis(1500)));
        assert_eq!(parse_duration("250ms"), Ok(Duration::from_millis(250)));
        for invalid in ["0s", "-1", "NaN", "1e18", "soon"] {
            assert!(parse_positive_duration(invalid).is_err(), "{invalid}");
        }
        for invalid in ["0", "-5", "inf", "NaN"] {
            assert!(parse_rate(invalid).is_err(), "{invalid}");
        }
    }
}
