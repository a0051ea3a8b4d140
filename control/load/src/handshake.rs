//! The private data that the generator and the target exchange when they connect.

use anyhow::{Result, anyhow, ensure};
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::options::{MAX_BYTES, MAX_DEPTH};

const MAGIC: [u8; 6] = *b"rnic/1";
const FLAG_ECHO: u16 = 1;
const FLAG_ECHO_IMMEDIATE: u16 = 2;
const FLAG_SHARED_SCRATCH: u16 = 4;

/// The length of the default scratch buffer, and of the shared one.
pub const DEFAULT_SCRATCH_BYTES: usize = 1 << 20;
/// The length of a default receive buffer, and of an SRQ buffer.
pub const DEFAULT_RECEIVE_BYTES: usize = 64 << 10;

/// The buffers and the echo behavior that a connection requests from the target.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BufferRequest {
    /// The length of the connection's private scratch buffer.
    pub scratch_len: usize,
    /// Whether to use the scratch buffer that is shared between connections instead.
    pub uses_shared_scratch: bool,
    /// The number of receive WQEs to keep posted.
    pub receive_depth: u32,
    /// The length of each receive buffer.
    pub receive_len: usize,
    /// The number of buffers that the receive WQEs cycle through.
    pub receive_buffer_count: usize,
    /// Whether the target echoes Sends.
    pub echo: bool,
    /// Whether the target echoes Immediate Data.
    pub echo_immediate: bool,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct WireRequest {
    magic: [u8; 6],
    flags: U16,
    scratch_len: U32,
    receive_depth: U32,
    receive_len: U32,
    receive_buffer_count: U32,
}

impl BufferRequest {
    /// The parameters for a peer whose private data holds no request.
    pub const DEFAULT: Self = Self {
        scratch_len: DEFAULT_SCRATCH_BYTES,
        uses_shared_scratch: false,
        receive_depth: 16,
        receive_len: DEFAULT_RECEIVE_BYTES,
        receive_buffer_count: 16,
        echo: true,
        echo_immediate: false,
    };

    pub fn encode(&self) -> Vec<u8> {
        let flags = (u16::from(self.echo) * FLAG_ECHO)
            | (u16::from(self.echo_immediate) * FLAG_ECHO_IMMEDIATE)
            | (u16::from(self.uses_shared_scratch) * FLAG_SHARED_SCRATCH);
        let bytes = WireRequest {
            magic: MAGIC,
            flags: flags.into(),
            scratch_len: (self.scratch_len as u32).into(),
            receive_depth: self.receive_depth.into(),
            receive_len: (self.receive_len as u32).into(),
            receive_buffer_count: (self.receive_buffer_count as u32).into(),
        };
        bytes.as_bytes().to_vec()
    }

    /// Returns `None` if `private_data` does not start with the magic string.
    pub fn decode(private_data: &[u8]) -> Option<Result<Self>> {
        private_data.starts_with(&MAGIC).then(|| {
            let bytes = WireRequest::read_from_bytes(private_data).map_err(|_| {
                let (actual, expected) = (private_data.len(), size_of::<WireRequest>());
                anyhow!("buffer request has {actual} bytes, expected {expected}")
            })?;
            let request = Self {
                scratch_len: bytes.scratch_len.get() as usize,
                uses_shared_scratch: bytes.flags.get() & FLAG_SHARED_SCRATCH != 0,
                receive_depth: bytes.receive_depth.get(),
                receive_len: bytes.receive_len.get() as usize,
                receive_buffer_count: bytes.receive_buffer_count.get() as usize,
                echo: bytes.flags.get() & FLAG_ECHO != 0,
                echo_immediate: bytes.flags.get() & FLAG_ECHO_IMMEDIATE != 0,
            };
            request.validate().map(|()| request)
        })
    }

    fn validate(&self) -> Result<()> {
        // An echo is sent from its receive buffer, so each receive WQE needs a buffer of its own.
        let min_buffer_count = match self.echo {
            true => self.receive_depth,
            false => self.receive_depth.min(1),
        };
        let (receive_depth, buffer_count) = (self.receive_depth, self.receive_buffer_count);
        ensure!(
            receive_depth <= 2 * MAX_DEPTH,
            "{receive_depth} receive WQEs requested, the maximum is {}",
            2 * MAX_DEPTH
        );
        ensure!(
            buffer_count >= min_buffer_count as usize,
            "{buffer_count} receive buffers requested, the minimum is {min_buffer_count}"
        );
        let max_len = self.scratch_len.max(self.receive_len);
        ensure!(
            max_len <= MAX_BYTES,
            "buffer of {max_len} bytes requested, the maximum is 1 GiB"
        );
        Ok(())
    }

    /// Returns the total length of the receive buffers.
    pub fn receive_bytes(&self) -> usize {
        self.receive_len * self.receive_buffer_count
    }
}

/// The target's scratch buffer. This is the whole reply to a peer that sent no request.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ScratchDescriptor {
    pub stag: U32,
    pub offset: U64,
    pub len: U64,
}

/// The reply to an [`BufferRequest`].
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct BufferReply {
    pub scratch: ScratchDescriptor,
    /// The first port that the target listens on.
    pub first_port: U16,
    /// The number of consecutive ports that it listens on.
    pub port_count: U16,
}

impl BufferReply {
    /// Appends `per_stream_limit` as 4 big-endian bytes, if the target has one.
    pub fn encode(&self, per_stream_limit: Option<u32>) -> Vec<u8> {
        let mut bytes = self.as_bytes().to_vec();
        bytes.extend(per_stream_limit.into_iter().flat_map(u32::to_be_bytes));
        bytes
    }

    /// Returns the arguments of [`Self::encode`], or `None` if `private_data` has another length.
    pub fn decode(private_data: &[u8]) -> Option<(Self, Option<u32>)> {
        match Self::read_from_prefix(private_data).ok()? {
            (reply, []) => Some((reply, None)),
            (reply, limit) => Some((reply, Some(u32::from_be_bytes(limit.try_into().ok()?)))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_reply_is_20_bytes_big_endian() {
        let scratch = ScratchDescriptor {
            stag: 0x0102_0304.into(),
            offset: 5.into(),
            len: (1 << 20).into(),
        };
        let expected = b"\x01\x02\x03\x04\0\0\0\0\0\0\0\x05\0\0\0\0\0\x10\0\0";
        assert_eq!(scratch.as_bytes(), expected);
    }

    #[test]
    fn decode_validates_requests() {
        let valid = BufferRequest::DEFAULT;
        assert_eq!(
            BufferRequest::decode(&valid.encode()).unwrap().unwrap(),
            valid
        );
        assert!(BufferRequest::decode(b"").is_none());
        assert!(BufferRequest::decode(b"another program's").is_none());
        assert!(
            BufferRequest::decode(&valid.encode()[..10])
                .unwrap()
                .is_err()
        );
        let (scratch_len, receive_depth) = (MAX_BYTES + 1, 17);
        for invalid in [
            BufferRequest {
                scratch_len,
                ..valid
            },
            BufferRequest {
                receive_depth,
                ..valid
            },
        ] {
            assert!(BufferRequest::decode(&invalid.encode()).unwrap().is_err());
        }
    }
}
