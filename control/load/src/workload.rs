//! The parameters of one measurement, derived from the options: buffers, batching and confirmation.

use anyhow::{Result, ensure};

use crate::handshake::BufferRequest;
use crate::options::{MAX_BYTES, MemoryKind, Op, Options};
use crate::units::format_bytes;

/// The maximum payload bytes in a batch of several operations.
const MAX_BATCH_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub op: Op,
    pub size: usize,
    pub depth: u32,
    pub connections: u32,
    pub verify: bool,
    /// Whether the target echoes Sends and Immediate Data.
    pub echo: bool,
    pub read_percent: u8,
    /// Whether payloads are inline in the WQE.
    pub inline: bool,
    pub memory: MemoryKind,
    /// The number of `size`-byte buffers that each connection cycles through, at both ends.
    pub slot_count: usize,
    /// The offset of the first buffer from an aligned address.
    pub offset: usize,
    /// The number of operations that are posted together and share one confirmation.
    pub batch_size: u32,
}

impl Workload {
    pub fn new(options: &Options, size: usize) -> Result<Self> {
        let Options {
            op,
            depth,
            connections,
            verify,
            ..
        } = *options;
        let is_connect = op == Op::Connect;
        ensure!(
            !is_connect || depth == 1,
            "--op connect has one Send for each connection; use --connections, not --depth"
        );
        let offset = usize::from(options.offset);
        ensure!(
            offset == 0 || op.fixed_size().is_none(),
            "--offset does not apply to --op {op}"
        );
        ensure!(
            options.read_percent.is_none() || op == Op::Mix,
            "--read-percent applies only to --op mix"
        );
        ensure!(
            options.echo != Some(true) || op.needs_receive(),
            "--echo does not apply to --op {op}, which consumes no receive WQE at the target"
        );
        // With `verify`, each operation in flight needs its own buffer.
        let min_slots = if verify { depth as usize } else { 1 };
        let slot_count = options
            .working_set
            .div_ceil(size.max(1) * connections as usize)
            .max(min_slots);
        ensure!(
            slot_count.saturating_mul(size.max(1)) <= MAX_BYTES - offset,
            "each connection would need {slot_count} buffers of {size} bytes, and the limit is 1 GiB: \
             lower --size, --depth or --working-set"
        );
        let echo = is_connect || verify || options.echo.unwrap_or(depth == 1);
        Ok(Self {
            op,
            size,
            depth,
            connections,
            verify,
            echo: echo && op.needs_receive(),
            read_percent: options.read_percent.unwrap_or(50),
            inline: size <= options.inline as usize,
            memory: options.memory,
            slot_count,
            offset,
            // Four batches in flight keep both ends busy while one is being confirmed.
            batch_size: (depth / 4)
                .min((MAX_BATCH_BYTES / size.max(1)) as u32)
                .max(1),
        })
    }

    /// Returns the workload of `--probe`: 64-byte Send round trips at depth 1.
    pub fn derive_probe(&self) -> Self {
        Self {
            op: Op::Send,
            size: 64,
            depth: 1,
            connections: 1,
            echo: true,
            inline: true,
            slot_count: 1,
            batch_size: 1,
            ..*self
        }
    }

    /// Returns the total length of one connection's slots.
    pub fn total_slot_bytes(&self) -> usize {
        self.slot_count * self.size
    }

    pub fn build_request(&self) -> BufferRequest {
        let is_send = matches!(self.op, Op::Send | Op::Connect);
        let receive_depth = match self.op {
            Op::Connect => 1,
            op if !op.needs_receive() => 0,
            // The target reposts a receive WQE only after its echo has completed.
            _ if self.echo => 2 * self.depth,
            _ => self.depth,
        };
        let echo_buffer_count = if self.echo { receive_depth as usize } else { 0 };
        BufferRequest {
            scratch_len: if is_send {
                0
            } else {
                self.offset + self.total_slot_bytes()
            },
            uses_shared_scratch: false,
            receive_depth,
            receive_len: if is_send { self.size } else { 0 },
            receive_buffer_count: self.slot_count.max(echo_buffer_count),
            echo: self.echo && is_send,
            echo_immediate: self.echo && !is_send,
        }
    }

    /// Whether each Write is followed by a Read of what it wrote.
    #[inline]
    pub fn reads_back(&self) -> bool {
        self.verify && matches!(self.op, Op::Write | Op::WriteImm | Op::Mix)
    }

    /// Formats the operation, size and depth.
    pub fn format_title(&self) -> String {
        format!(
            "{} {}, depth {}",
            self.op,
            format_bytes(self.size as u64),
            self.depth
        )
    }

    /// Returns the name of the mechanism that confirms delivery to the target.
    pub fn confirmation_method(&self) -> &'static str {
        match self.op {
            Op::Read | Op::FetchAdd | Op::CmpSwap => "response",
            _ if self.reads_back() => "read back",
            _ if self.echo => "echo",
            _ => "zero-length Read",
        }
    }
}
