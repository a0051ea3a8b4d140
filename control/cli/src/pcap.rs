//! Writes captured frames to a pcap file.

use std::fs::{File, Permissions};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapTsResolution, PcapWriter};
use rnic_api::raw::Frame;

/// Larger than any frame, and the maximum that pcap readers accept.
const SNAP_LENGTH: u32 = 262_144;

pub struct PcapFile {
    writer: PcapWriter<BufWriter<Box<dyn Write + Send>>>,
    frame_count: usize,
}

impl PcapFile {
    /// The `path` `-` is standard output.
    pub fn create(path: &Path) -> Result<Self> {
        let header = PcapHeader {
            snaplen: SNAP_LENGTH,
            ts_resolution: PcapTsResolution::NanoSecond,
            ..PcapHeader::default()
        };
        let mut writer = PcapWriter::with_header(BufWriter::new(open_output(path)?), header)?;
        writer.flush()?;
        Ok(Self {
            writer,
            frame_count: 0,
        })
    }

    pub fn frame_count(&self) -> usize {
        self.frame_count
    }

    /// Flushes each batch, so that a reader on a pipe sees frames immediately.
    pub fn write_frames(&mut self, frames: &[Frame]) -> Result<()> {
        for frame in frames {
            let time = frame.time.duration_since(UNIX_EPOCH).unwrap_or_default();
            let packet = PcapPacket::new(time, frame.length as u32, &frame.bytes[..])?;
            self.writer.write_packet(&packet)?;
            self.frame_count += 1;
        }
        Ok(self.writer.flush()?)
    }

    /// Returns the last line of a capture.
    pub fn format_counts(&self, dropped_count: u64) -> String {
        let count = self.frame_count;
        format!(
            "{count} frames written, {dropped_count} dropped because the capture buffer was full"
        )
    }
}

fn open_output(path: &Path) -> Result<Box<dyn Write + Send>> {
    if path == "-" {
        ensure!(
            !io::stdout().is_terminal(),
            "cannot write a capture to a terminal; use a pipe, such as `| tshark -r -`"
        );
        return Ok(Box::new(io::stdout()));
    }
    // Mode 0600, because frames contain application data and STags.
    let file = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(path);
    let file = file.with_context(|| format!("cannot write {}", path.display()))?;
    if file.metadata()?.is_file() {
        file.set_permissions(Permissions::from_mode(0o600))?;
    }
    Ok(Box::new(file))
}
