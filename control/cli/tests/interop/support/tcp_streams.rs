//! Reassembles the TCP streams of a capture, and writes them to a capture with other segmentation.

use std::collections::BTreeMap;
use std::fs::File;
use std::net::SocketAddrV4;
use std::ops::Range;
use std::time::Duration;

use pcap_file::DataLink;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};

use super::capture::CaptureFile;
use super::topology::Host;

/// One direction of a TCP connection.
pub struct Stream {
    source: SocketAddrV4,
    destination: SocketAddrV4,
    pub bytes: Vec<u8>,
}

/// Returns the client's and the server's stream of each connection. The client must send first.
/// Each client gets a distinct port, because separate processes may have used the same one.
pub fn reassemble_connections(capture_file: &CaptureFile) -> Vec<[Stream; 2]> {
    let fields = ["tcp.stream", "ip.src", "tcp.seq", "tcp.payload"];
    let rows = capture_file.extract_fields("tcp.len > 0", &fields);
    let mut connections = BTreeMap::new();
    for row in &rows {
        let [id, source, sequence, hex] = row.split('\t').collect::<Vec<_>>()[..] else {
            panic!("expected 4 fields: {row}");
        };
        let payload: Vec<u8> = (0..hex.len() / 2)
            .map(|index| u8::from_str_radix(&hex[2 * index..][..2], 16).unwrap())
            .collect();
        let (addresses, segments) = connections
            .entry(id.parse::<u16>().unwrap())
            .or_insert_with(|| ([source; 2], [Vec::new(), Vec::new()]));
        let side = usize::from(source != addresses[0]);
        addresses[side] = source;
        segments[side].push((sequence.parse().unwrap(), payload));
    }
    let connections = connections.into_iter().map(|(id, (addresses, segments))| {
        let ports = [50_000 + id, 7471];
        let endpoints =
            [0, 1].map(|side| SocketAddrV4::new(addresses[side].parse().unwrap(), ports[side]));
        [0, 1].map(|side| Stream {
            source: endpoints[side],
            destination: endpoints[1 - side],
            bytes: join_segments(&segments[side]),
        })
    });
    connections.collect()
}

/// Joins payloads by their relative sequence numbers. They may be reordered and may overlap.
fn join_segments(segments: &[(usize, Vec<u8>)]) -> Vec<u8> {
    let mut segments: Vec<_> = segments.iter().collect();
    segments.sort_by_key(|(sequence, _)| sequence);
    let mut bytes = Vec::new();
    for (sequence, payload) in segments {
        // The SYN has sequence number 0.
        let overlap = (bytes.len() + 1).checked_sub(*sequence);
        let overlap = overlap.unwrap_or_else(|| panic!("no data before sequence {sequence}"));
        bytes.extend(payload.iter().skip(overlap));
    }
    bytes
}

/// A capture file whose TCP segments the test chooses.
pub struct SyntheticCapture<'a> {
    capture_file: CaptureFile<'a>,
    writer: PcapWriter<File>,
    frame_count: u64,
}

impl<'a> SyntheticCapture<'a> {
    pub fn create(host: Host<'a>, file_name: &'static str) -> Self {
        let header = PcapHeader {
            datalink: DataLink::RAW,
            ..PcapHeader::default()
        };
        let file = File::create(host.directory().join(file_name)).unwrap();
        Self {
            capture_file: CaptureFile::new(host, file_name),
            writer: PcapWriter::with_header(file, header).unwrap(),
            frame_count: 0,
        }
    }

    /// Appends a segment with the bytes of `stream` in `range`, and returns its frame number.
    pub fn add_segment(&mut self, stream: &Stream, range: Range<usize>) -> u64 {
        let mut packet = [
            // IPv4, with TTL 64 and protocol 6.
            &[0x45, 0][..],
            &u16::try_from(40 + range.len()).unwrap().to_be_bytes(),
            &[0, 0, 0, 0, 64, 6, 0, 0],
            &stream.source.ip().octets(),
            &stream.destination.ip().octets(),
            // TCP, with only PSH set and the largest window. tshark does not verify its checksum.
            &stream.source.port().to_be_bytes(),
            &stream.destination.port().to_be_bytes(),
            &u32::try_from(1 + range.start).unwrap().to_be_bytes(),
            &[0, 0, 0, 0, 0x50, 0x08, 0xff, 0xff, 0, 0, 0, 0],
            &stream.bytes[range],
        ]
        .concat();
        let words = packet[..20].as_chunks().0.iter();
        let sum: u32 = words.map(|&word| u32::from(u16::from_be_bytes(word))).sum();
        packet[10..12].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());

        self.frame_count += 1;
        let timestamp = Duration::from_millis(self.frame_count);
        let packet = PcapPacket::new(timestamp, packet.len() as u32, &packet).unwrap();
        self.writer.write_packet(&packet).unwrap();
        self.frame_count
    }

    pub fn finish(self) -> CaptureFile<'a> {
        self.capture_file
    }
}
