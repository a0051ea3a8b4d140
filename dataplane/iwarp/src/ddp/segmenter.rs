//! The segmentation of an outbound message (RFC 5041 §5.2).

use rnic_qp::{EngineContext, QpMemory, QueuePair, WqeError};
use rnic_queues::{Access, PartialWord, ReadAhead, SendWqe};

use crate::mpa::FpduWriter;

/// How much of a message one call has written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Progress {
    BufferFull,
    Partial,
    Complete,
}

/// The position within the message that is being sent.
#[derive(Debug, Default)]
pub(crate) struct Segmenter {
    offset: u32,
    read_ahead: ReadAhead,
}

impl Segmenter {
    #[inline]
    pub fn is_mid_message(&self) -> bool {
        self.offset > 0
    }

    /// Writes as much of the payload of `wqe` as fits. `encode_header` gets each segment's message
    /// offset and L flag.
    #[inline(always)]
    pub fn write_segments<const H: usize>(
        &mut self,
        context: &mut EngineContext,
        writer: &mut FpduWriter,
        qp: &QueuePair,
        wqe: &SendWqe,
        encode_header: impl Fn(u32, bool) -> [u8; H],
    ) -> Result<Progress, WqeError> {
        let mut progress = Progress::BufferFull;
        let mut remaining = wqe
            .len
            .checked_sub(self.offset)
            .ok_or(WqeError::Malformed)?;
        while let Some(len) = writer.get_next_payload_len(H, remaining) {
            if let Some(max_len) = writer.get_one_pass_len(remaining)
                && let run_len @ 1.. =
                    self.write_run(qp.memory(context), writer, wqe, max_len, &encode_header)?
            {
                context.counters.sent.payload_bytes += u64::from(run_len);
                (remaining, progress) = (remaining - run_len, Progress::Partial);
                if remaining > 0 {
                    self.offset += run_len;
                    continue;
                }
                self.offset = 0;
                return Ok(Progress::Complete);
            }
            let (offset, is_last, memory) = (self.offset, len == remaining, qp.memory(context));
            if offset == 0 && !is_last {
                // Send no part of a message that has an invalid SGE.
                memory.check_sges(wqe, Access::empty())?;
            }
            writer.write(
                encode_header(offset, is_last),
                len as usize,
                #[inline(always)]
                |output| memory.gather_payload(&mut self.read_ahead, wqe, offset, output),
            )?;
            context.counters.sent.payload_bytes += u64::from(len);
            if is_last {
                self.offset = 0;
                return Ok(Progress::Complete);
            }
            (self.offset, remaining, progress) = (offset + len, remaining - len, Progress::Partial);
        }
        Ok(progress)
    }

    /// Writes the next segments that lie in one SGE of local memory, up to `max_len` payload bytes,
    /// with one access check. Returns their payload length, which may be 0.
    #[inline(never)]
    fn write_run<const H: usize>(
        &self,
        memory: QpMemory,
        writer: &mut FpduWriter,
        wqe: &SendWqe,
        max_len: u32,
        encode_header: impl Fn(u32, bool) -> [u8; H],
    ) -> Result<u32, WqeError> {
        let Some(mut source) = memory.find_local_payload(wqe, self.offset, max_len) else {
            return Ok(0);
        };
        if self.offset == 0 && source.len() < wqe.len as usize {
            memory.check_sges(wqe, Access::empty())?;
        }
        let (mut offset, mut partial) = (self.offset, PartialWord::default());
        while offset < wqe.len
            && let Some(len) = writer.get_next_payload_len(H, wqe.len - offset)
            && let header = encode_header(offset, offset + len == wqe.len)
            && (writer.write_from_span(header, len as usize, &mut source, &mut partial)).is_ok()
        {
            offset += len;
        }
        Ok(offset - self.offset)
    }
}
