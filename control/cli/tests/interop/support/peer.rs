//! An iWARP initiator on the kernel's TCP, written from the RFCs with none of our code.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use super::process::TEST_TIMEOUT;
use super::topology::Host;

pub const WRITE: u8 = 0;
pub const READ_REQUEST: u8 = 1;
pub const READ_RESPONSE: u8 = 2;
pub const SEND: u8 = 3;
pub const TERMINATE: u8 = 7;

const TAGGED: u8 = 0x80;
const LAST: u8 = 0x40;

/// A connection to the built-in target: MPA revision 1, with CRCs and without markers.
pub struct Peer {
    pub stream: TcpStream,
    /// The scratch buffer that the target granted.
    pub stag: u32,
    pub base: u64,
    pub length: u64,
    /// The maximum payload of an FPDU, in bytes.
    pub max_payload: usize,
    /// The last message sequence number on each queue.
    last_msn: [u32; 2],
}

/// Returns `length` pseudorandom bytes that differ between seeds and between offsets.
pub fn make_pattern(seed: usize, length: usize) -> Vec<u8> {
    let byte =
        |index: usize| ((index + seed * 7919).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as u8;
    (0..length).map(byte).collect()
}

/// Frames a DDP segment as an FPDU (RFC 5044 §4.1).
pub fn build_fpdu(segment: &[u8]) -> Vec<u8> {
    let mut fpdu = [&(segment.len() as u16).to_be_bytes(), segment].concat();
    fpdu.resize(fpdu.len().next_multiple_of(4), 0);
    fpdu.extend(crc32c::crc32c(&fpdu).to_le_bytes());
    fpdu
}

/// RFC 5041 §4.2.
pub fn build_tagged_segment(
    opcode: u8,
    last: bool,
    stag: u32,
    offset: u64,
    payload: &[u8],
) -> Vec<u8> {
    let control = [TAGGED | (LAST * u8::from(last)) | 1, 0x40 | opcode];
    [
        &control[..],
        &stag.to_be_bytes(),
        &offset.to_be_bytes(),
        payload,
    ]
    .concat()
}

/// RFC 5041 §4.3. `qn_msn_mo` is the queue number, the MSN and the message offset.
pub fn build_untagged_segment(
    opcode: u8,
    last: bool,
    qn_msn_mo: [u32; 3],
    payload: &[u8],
) -> Vec<u8> {
    let control = [(LAST * u8::from(last)) | 1, 0x40 | opcode, 0, 0, 0, 0];
    [
        &control,
        qn_msn_mo.map(u32::to_be_bytes).as_flattened(),
        payload,
    ]
    .concat()
}

impl Peer {
    pub fn connect(from: Host, to: &str) -> Self {
        let to: SocketAddr = to.parse().unwrap();
        let mut stream =
            from.run_in_namespace(|| TcpStream::connect_timeout(&to, TEST_TIMEOUT).unwrap());
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        stream.set_write_timeout(Some(TEST_TIMEOUT)).unwrap();
        stream.write_all(b"MPA ID Req Frame\x40\x01\0\0").unwrap();
        let mut reply = [0; 40];
        stream.read_exact(&mut reply).unwrap();
        assert_eq!(&reply[..20], b"MPA ID Rep Frame\x40\x01\0\x14");
        Self {
            stream,
            stag: u32::from_be_bytes(reply[20..24].try_into().unwrap()),
            base: u64::from_be_bytes(reply[24..32].try_into().unwrap()),
            length: u64::from_be_bytes(reply[32..].try_into().unwrap()),
            max_payload: 32_000,
            last_msn: [0; 2],
        }
    }

    pub fn send_segment(&mut self, segment: &[u8]) {
        self.stream.write_all(&build_fpdu(segment)).unwrap();
    }

    pub fn send(&mut self, message: &[u8]) {
        self.last_msn[0] += 1;
        for (offset, last, payload) in split_message(message, self.max_payload) {
            let qn_msn_mo = [0, self.last_msn[0], offset as u32];
            self.send_segment(&build_untagged_segment(SEND, last, qn_msn_mo, payload));
        }
    }

    pub fn write(&mut self, tagged_offset: u64, message: &[u8]) {
        for (offset, last, payload) in split_message(message, self.max_payload) {
            self.send_segment(&build_tagged_segment(
                WRITE,
                last,
                self.stag,
                tagged_offset + offset as u64,
                payload,
            ));
        }
    }

    /// Sends a Read Request whose data sink is offset 0 of STag 1 (RFC 5040 §4.4).
    pub fn send_read_request(&mut self, stag: u32, tagged_offset: u64, length: usize) {
        self.last_msn[1] += 1;
        let words = [1, 0, 0, length as u32, stag].map(u32::to_be_bytes);
        let request = [words.as_flattened(), &tagged_offset.to_be_bytes()].concat();
        self.send_segment(&build_untagged_segment(
            READ_REQUEST,
            true,
            [1, self.last_msn[1], 0],
            &request,
        ));
    }

    /// Receives one message. Asserts that each FPDU has `opcode`, a valid CRC and the next offset.
    #[track_caller]
    pub fn receive(&mut self, opcode: u8) -> Vec<u8> {
        let mut message = Vec::new();
        loop {
            let mut frame = vec![0; 2];
            self.stream.read_exact(&mut frame).unwrap();
            let length = usize::from(u16::from_be_bytes([frame[0], frame[1]]));
            frame.resize((2 + length).next_multiple_of(4) + 4, 0);
            self.stream.read_exact(&mut frame[2..]).unwrap();
            let segment = &frame[2..2 + length];
            assert!(frame == build_fpdu(segment), "invalid CRC or pad");
            assert_eq!(segment[1], 0x40 | opcode);
            let (header, payload) =
                segment.split_at(if segment[0] & TAGGED == 0 { 18 } else { 14 });
            assert!(header.ends_with(&(message.len() as u32).to_be_bytes()));
            message.extend(payload);
            if segment[0] & LAST != 0 {
                return message;
            }
        }
    }

    /// Echoes, writes and reads back messages from 1 byte to 1 MiB.
    pub fn verify_transfers(&mut self) {
        for (seed, size) in [1, 61, 1500, 10_001, 65_536, 1 << 20]
            .into_iter()
            .enumerate()
        {
            let message = make_pattern(seed, size);
            if size <= 65_536 {
                self.send(&message);
                assert!(self.receive(SEND) == message, "the echo of {size} bytes");
            }
            self.write(self.base, &message);
            self.send_read_request(self.stag, self.base, size);
            assert!(
                self.receive(READ_RESPONSE) == message,
                "{size} bytes read back"
            );
        }
    }
}

/// Yields the offset, the Last flag and the payload of each DDP segment of `message`.
fn split_message(message: &[u8], max_payload: usize) -> impl Iterator<Item = (usize, bool, &[u8])> {
    let offsets = (0..).step_by(max_payload);
    (offsets.zip(message.chunks(max_payload)))
        .map(|(offset, payload)| (offset, offset + payload.len() == message.len(), payload))
}
