//! One active connection: posts its operations, confirms them and verifies their data.
//!
//! A Send or Write completes locally once TCP has accepted it, which does not prove that the target
//! has received it. An operation is therefore confirmed by its own response, by its echo, or by a
//! later Read, whose response follows the delivery of all earlier messages (RFC 5040 §5.5).

use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};
use rnic_api::raw::{
    Completion, Extra, Opcode, Payload, Remote, SendFlags, SendOp, SendWork, Sender,
};

use super::connector::Connection;
use super::meter::Meter;
use super::slots::Slots;
use crate::options::Op;
use crate::pattern;
use crate::workload::Workload;

/// Operations have sequence numbers from 0, so each counter is also the next sequence number.
pub struct Flow {
    pub connection: Connection,
    index: u32,
    /// The byte offset of the connection's first slot in [`Slots`].
    pub first_slot: usize,
    /// The byte offset of the next operation's slot, relative to `first_slot`.
    next_slot: usize,
    posted_count: u64,
    response_count: u64,
    echo_count: u64,
    confirmed_count: u64,
    /// The start times of the operations in flight, run-length encoded as `(time, count)`.
    start_times: VecDeque<(u64, u64)>,
}

impl Flow {
    pub fn new(connection: Connection, index: usize, slots: &Slots, workload: &Workload) -> Self {
        Self {
            connection,
            index: index as u32,
            first_slot: slots.get_first_offset(index),
            next_slot: 0,
            posted_count: 0,
            response_count: 0,
            echo_count: 0,
            confirmed_count: 0,
            start_times: VecDeque::with_capacity(workload.depth as usize),
        }
    }

    /// Returns the index of the flow that a completion belongs to: the upper half of `wr_id`.
    #[inline]
    pub fn get_flow_index(completion: &Completion) -> usize {
        (completion.wr_id >> 32) as usize
    }

    #[inline]
    pub fn available_depth(&self, workload: &Workload) -> u64 {
        u64::from(workload.depth) - (self.posted_count - self.confirmed_count)
    }

    /// Returns the remote address of the slot that is `offset` bytes past the first.
    #[inline]
    pub fn get_remote_address(&self, offset: usize, workload: &Workload) -> Remote {
        let Remote {
            stag,
            offset: start,
        } = self.connection.scratch;
        let offset = start.wrapping_add((workload.offset + offset) as u64);
        Remote { stag, offset }
    }

    /// Posts `count` operations that share one confirmation. `count` must not exceed
    /// [`Self::available_depth`].
    #[inline]
    pub fn post(
        &mut self,
        count: u64,
        workload: &Workload,
        slots: &mut Slots,
        meter: &mut Meter,
    ) -> Result<()> {
        let wr_id = u64::from(self.index) << 32;
        let advance_slot = |slot| {
            Some(slot + workload.size)
                .filter(|&next| next < workload.total_slot_bytes())
                .unwrap_or(0)
        };
        if workload.echo || workload.verify {
            let mut slot = self.next_slot;
            for sequence in self.posted_count..self.posted_count + count {
                self.prepare_operation(sequence, self.first_slot + slot, workload, slots)?;
                slot = advance_slot(slot);
            }
        }
        let mut sender = self.connection.qp.sender();
        let mut slot = self.next_slot;
        for remaining in (0..count).rev() {
            let template = SendWork {
                wr_id: wr_id | count,
                op: SendOp::Send,
                flags: if remaining == 0 {
                    SendFlags::SIGNALED
                } else {
                    SendFlags::empty()
                },
            };
            self.push_operation(
                &mut sender,
                self.posted_count,
                slot,
                template,
                workload,
                slots,
            )?;
            self.posted_count += 1;
            slot = advance_slot(slot);
        }
        drop(sender);
        meter.start_many(count, |start, run_length| {
            self.start_times.push_back((start, run_length))
        });
        self.next_slot = slot;
        Ok(())
    }

    /// Initializes the slot for verification, and posts the receive WQE for the echo.
    #[inline]
    fn prepare_operation(
        &self,
        sequence: u64,
        buffer_offset: usize,
        workload: &Workload,
        slots: &mut Slots,
    ) -> Result<()> {
        if workload.verify {
            let has_new_payload = self.select_op(sequence, workload) != Op::Read;
            // SAFETY: with `verify` there are at least `depth` slots, used round-robin, so no work
            // request in flight references this one.
            unsafe {
                slots.prepare(
                    buffer_offset,
                    has_new_payload.then(|| self.get_seed(sequence)),
                )
            };
        }
        if workload.echo {
            let sink = (workload.op == Op::Send).then(|| slots.sink_sge(buffer_offset));
            let wr_id = u64::from(self.index) << 32;
            // SAFETY: the slot is not read until this operation is confirmed.
            unsafe { self.connection.qp.post_receive(wr_id, sink.as_slice()) }?;
        }
        Ok(())
    }

    /// Pushes the work requests of one operation. The one that gets a response takes its `wr_id`
    /// and flags from `template`.
    #[inline]
    fn push_operation(
        &self,
        sender: &mut Sender,
        sequence: u64,
        slot: usize,
        template: SendWork,
        workload: &Workload,
        slots: &Slots,
    ) -> Result<()> {
        let buffer_offset = self.first_slot + slot;
        let remote = self.get_remote_address(slot, workload);
        let (source, sink) = (
            [slots.source_sge(buffer_offset, 1)],
            [slots.sink_sge(buffer_offset)],
        );
        // SAFETY: the slot is not modified until this operation is confirmed.
        let mut push = |op, flags, payload| unsafe {
            sender.push(
                &SendWork {
                    op,
                    flags,
                    ..template
                },
                payload,
            )
        };
        let mut push_request = |op| Ok(push(op, template.flags, Payload::Sges(&sink))?);
        // Atomic number `n` expects the remote word to be `n`, and sets it to `n + 1`.
        let target = self.get_remote_address(0, workload);
        let kind = self.select_op(sequence, workload);
        let op = match kind {
            Op::Read => return push_request(SendOp::Read(remote)),
            Op::FetchAdd => {
                return push_request(SendOp::FetchAdd {
                    target,
                    add: 1,
                    mask: 0,
                });
            }
            Op::CmpSwap => {
                return push_request(SendOp::CmpSwap {
                    target,
                    compare: sequence,
                    compare_mask: !0,
                    swap: sequence + 1,
                    swap_mask: !0,
                });
            }
            Op::Send | Op::Connect => SendOp::Send,
            Op::Write | Op::Mix => SendOp::Write(remote),
            Op::WriteImm => SendOp::WriteImmediate(remote, self.get_immediate_data(sequence)),
            Op::Immediate => SendOp::Immediate(self.get_immediate_data(sequence)),
        };
        let payload = match kind {
            Op::Immediate => Payload::Sges(&[]),
            _ if workload.inline => Payload::Inline(slots.source_bytes(buffer_offset)),
            _ => Payload::Sges(&source),
        };
        // An echo confirms the operation but frees no send queue slot. The queue holds twice
        // `depth`, so at least one completion in every `depth` operations keeps it from filling up.
        let frees_slots = workload.echo
            && !workload.reads_back()
            && sequence.trailing_zeros() >= workload.depth.ilog2();
        push(
            op,
            if frees_slots {
                SendFlags::SIGNALED
            } else {
                SendFlags::empty()
            },
            payload,
        )?;
        if workload.reads_back() {
            push(SendOp::Read(remote), template.flags, Payload::Sges(&sink))?;
        } else if !workload.echo && template.flags == SendFlags::SIGNALED {
            push(SendOp::Read(remote), template.flags, Payload::Sges(&[]))?;
        }
        Ok(())
    }

    /// Returns the workload's operation. For `Op::Mix`, returns `Op::Read` for a pseudorandom
    /// `read_percent` of the sequence numbers.
    #[inline]
    fn select_op(&self, sequence: u64, workload: &Workload) -> Op {
        match workload.op {
            Op::Mix
                if pattern::hash(!self.get_seed(sequence)) % 100 < workload.read_percent.into() =>
            {
                Op::Read
            }
            op => op,
        }
    }

    fn get_seed(&self, sequence: u64) -> u64 {
        u64::from(self.index) << 40 ^ sequence
    }

    fn get_immediate_data(&self, sequence: u64) -> u64 {
        pattern::hash(self.get_seed(sequence))
    }

    /// Counts a response or an echo, and checks an echo's length or immediate data.
    #[inline]
    pub fn handle_completion(
        &mut self,
        completion: &Completion,
        workload: &Workload,
    ) -> Result<()> {
        match completion.opcode {
            Opcode::Receive => {
                let (actual, expected) = (completion.byte_len as usize, workload.size);
                ensure!(
                    actual == expected,
                    "echo has {actual} bytes, expected {expected}"
                );
                self.echo_count += 1;
            }
            Opcode::ReceiveImmediate => {
                let (actual, expected) = (
                    completion.extra,
                    Extra::Immediate(self.get_immediate_data(self.echo_count)),
                );
                ensure!(
                    actual == expected,
                    "echo has {actual:x?}, expected {expected:x?}"
                );
                self.echo_count += 1;
            }
            Opcode::Send | Opcode::Write => {}
            _ => self.response_count += u64::from(completion.wr_id as u32),
        }
        Ok(())
    }

    /// Verifies the newly confirmed operations and records their latencies.
    #[inline]
    pub fn confirm(&mut self, workload: &Workload, slots: &Slots, meter: &mut Meter) -> Result<()> {
        let confirmed_end = match (workload.echo, workload.reads_back()) {
            (true, true) => self.echo_count.min(self.response_count),
            (true, false) => self.echo_count,
            (false, _) => self.response_count,
        };
        if workload.verify {
            for sequence in self.confirmed_count..confirmed_end {
                let result = self.verify_operation(sequence, workload, slots);
                result.with_context(|| {
                    format!("operation {sequence} on connection {}", self.index)
                })?;
            }
        }
        while self.confirmed_count < confirmed_end
            && let Some((start, run_length)) = self.start_times.front_mut()
        {
            let count = (confirmed_end - self.confirmed_count).min(*run_length);
            meter.confirm(*start, count);
            self.confirmed_count += count;
            *run_length -= count;
            if *run_length == 0 {
                self.start_times.pop_front();
            }
        }
        Ok(())
    }

    fn verify_operation(&self, sequence: u64, workload: &Workload, slots: &Slots) -> Result<()> {
        let buffer_offset =
            self.first_slot + (sequence % workload.slot_count as u64) as usize * workload.size;
        // SAFETY: the operation has completed, and no later one has been posted for this slot.
        let actual = unsafe { slots.sink_bytes(buffer_offset) };
        match workload.op {
            Op::Immediate => Ok(()),
            Op::FetchAdd | Op::CmpSwap => pattern::compare(actual, &sequence.to_ne_bytes()),
            _ => pattern::compare(actual, slots.source_bytes(buffer_offset)),
        }
    }
}
