//! The client, which measures latency or frame rate.

use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use hdrhistogram::Histogram;
use serde_json::{Value, json};

use crate::frames::{FrameChannel, FrameType, MIN_FRAME_LEN};

const WARM_UP: Duration = Duration::from_millis(100);
/// The timeout of a request, and the limit on its transmissions.
const RETRY_TIMEOUT: Duration = Duration::from_millis(100);
const MAX_ATTEMPTS: usize = 50;
/// The number of polls or frames between clock reads.
const BATCH_SIZE: usize = 256;

#[derive(clap::Args)]
pub struct Options {
    /// Bytes in each frame, its Ethernet header included
    #[arg(long, default_value_t = 64)]
    size: usize,
    /// How long to measure
    #[arg(long, default_value = "1s", value_parser = humantime::parse_duration)]
    duration: Duration,
}

impl Options {
    /// Waits until the server replies, then calls `step` repeatedly for `WARM_UP`.
    fn warm_up(
        &self,
        channel: &mut FrameChannel,
        mut step: impl FnMut(&mut FrameChannel) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        ensure!(
            (MIN_FRAME_LEN..=channel.max_frame_len).contains(&self.size),
            "--size: expected {MIN_FRAME_LEN} to {}",
            channel.max_frame_len
        );
        send_request(channel, FrameType::Ping, 0, MIN_FRAME_LEN)?;
        let start = Instant::now();
        while start.elapsed() < WARM_UP {
            step(channel)?;
        }
        Ok(())
    }

    fn build_report(&self, ops: u64, elapsed: Duration) -> Value {
        let rate = ops as f64 / elapsed.as_secs_f64();
        json!({
            "ops": ops,
            "seconds": elapsed.as_secs_f64(),
            "ops_per_second": rate,
            "gbit_per_second": rate * self.size as f64 * 8e-9,
        })
    }
}

pub fn measure_latency(channel: &mut FrameChannel, options: &Options) -> anyhow::Result<Value> {
    let mut numbers = 1..;
    let mut run_round_trip = |channel: &mut FrameChannel| {
        let number = numbers.next().unwrap_or_default();
        send_request(channel, FrameType::Ping, number, options.size).map(drop)
    };
    options.warm_up(channel, &mut run_round_trip)?;
    let mut latency = Histogram::<u64>::new(3)?;
    let start = Instant::now();
    let mut last = start;
    while last - start < options.duration {
        run_round_trip(channel)?;
        let now = Instant::now();
        latency.record((now - last).as_nanos().try_into()?)?;
        last = now;
    }
    let mut report = options.build_report(latency.len(), last - start);
    report["latency_ns"] = json!({
        "p50": latency.value_at_quantile(0.5),
        "p99": latency.value_at_quantile(0.99),
        "p999": latency.value_at_quantile(0.999),
        "max": latency.max(),
    });
    Ok(report)
}

pub fn measure_rate(channel: &mut FrameChannel, options: &Options) -> anyhow::Result<Value> {
    let send_batch = |channel: &mut FrameChannel| {
        for _ in 0..BATCH_SIZE {
            if !channel.send(FrameType::Flood, 0, options.size) {
                channel.flush();
            }
        }
        Ok(())
    };
    options.warm_up(channel, send_batch)?;
    let before = send_request(channel, FrameType::Count, 0, MIN_FRAME_LEN)?;
    let start = Instant::now();
    while start.elapsed() < options.duration {
        send_batch(channel)?;
    }
    let received_count =
        send_request(channel, FrameType::Count, 0, MIN_FRAME_LEN)?.saturating_sub(before);
    Ok(options.build_report(received_count, start.elapsed()))
}

/// Retransmits a frame of `len` bytes until the server replies. Returns the reply's `number`.
fn send_request(
    channel: &mut FrameChannel,
    frame_type: FrameType,
    number: u64,
    len: usize,
) -> anyhow::Result<u64> {
    for _ in 0..MAX_ATTEMPTS {
        let (mut is_sent, mut wait_start, mut reply) = (false, None, None);
        // The clock is not read if the reply arrives within the first batch of polls.
        while wait_start.is_none_or(|wait_start: Instant| wait_start.elapsed() < RETRY_TIMEOUT) {
            for _ in 0..BATCH_SIZE {
                is_sent = is_sent || channel.send(frame_type, number, len);
                channel.flush();
                channel.receive(|reply_type, reply_number, _| {
                    if reply_type == frame_type
                        && (frame_type == FrameType::Count || reply_number == number)
                    {
                        reply = Some(reply_number);
                    }
                });
                if let Some(reply) = reply {
                    return Ok(reply);
                }
            }
            wait_start.get_or_insert_with(Instant::now);
        }
    }
    bail!("no reply from the server after {MAX_ATTEMPTS} attempts of {RETRY_TIMEOUT:?}")
}
