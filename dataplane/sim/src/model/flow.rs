//! One direction of a connection: the work requests of one QP, and their expected effects at its
//! peer.

use std::collections::VecDeque;

use rand::rngs::SmallRng;
use rand::{Rng, RngExt};
use rnic_queues::{
    Access, Completion, Extra, Opcode, Payload, SendFlags, SendOp, SendWork, Sge, Status,
};

use super::memory::Target;
use super::parameters::choose_random;
use crate::{App, Region, TestQp};

/// The maximum message length, and the length of a target MR.
pub(super) const MAX_MESSAGE_LEN: usize = 40_000;
/// The maximum number of outstanding work requests. Each has its own buffer slot.
const DEPTH: usize = 12;

struct Posted {
    work: SendWork,
    /// For a Read or an atomic, the bytes that its buffer slot must hold on completion.
    expected_response: Option<Vec<u8>>,
}

/// The expected contents of one of the peer's receive completions.
pub(super) struct Message {
    opcode: Opcode,
    extra: Extra,
    bytes: Vec<u8>,
    /// The offset and length of a Write that must be placed before this completion.
    preceding_write: Option<(usize, usize)>,
}

pub(super) struct Flow {
    pub target: Target,
    /// The number of work requests that remain to be posted.
    pub remaining: u64,
    pub has_failed: bool,
    pub completed: u64,
    pub messages: VecDeque<Message>,
    /// Whether the QPs were connected out of band, in which case Send with Immediate is used too.
    out_of_band: bool,
    slots: Region,
    posted: VecDeque<Posted>,
    next_id: u64,
}

/// Splits a buffer at random offsets into up to three SGEs.
pub(super) fn split_into_sges(
    random: &mut SmallRng,
    region: &Region,
    start: usize,
    len: usize,
) -> Vec<Sge> {
    let mut offsets = vec![0, len];
    offsets.extend((0..choose_random(random, &[0, 0, 1, 2])).map(|_| random.random_range(0..=len)));
    offsets.sort();
    offsets
        .windows(2)
        .map(|range| region.make_sge(start + range[0], range[1] - range[0]))
        .collect()
}

impl Flow {
    pub fn new(sender: &App, target: Target, remaining: u64, out_of_band: bool) -> Self {
        Self {
            target,
            remaining,
            has_failed: false,
            completed: 0,
            messages: VecDeque::new(),
            out_of_band,
            slots: sender.create_mr(DEPTH * MAX_MESSAGE_LEN, Access::LOCAL_WRITE),
            posted: VecDeque::new(),
            next_id: 0,
        }
    }

    pub fn is_done(&self) -> bool {
        self.remaining == 0 && self.posted.is_empty()
    }

    /// Drops the outstanding and remaining work requests, after the QP has been destroyed.
    pub fn abandon(&mut self) {
        (self.remaining, self.has_failed) = (0, true);
        self.posted.clear();
    }

    pub fn fill_sq(&mut self, random: &mut SmallRng, qp: &mut TestQp) {
        while self.remaining > 0 && self.posted.len() < DEPTH {
            self.post(random, qp, false);
        }
    }

    /// Posts one random work request. If `is_invalid`, it is a Write that exceeds the target MR.
    pub fn post(&mut self, random: &mut SmallRng, qp: &mut TestQp, is_invalid: bool) {
        if self.posted.len() == DEPTH {
            return;
        }
        let max_len = choose_random(random, &[0, 8, 64, 64, 600, 3000, 3000, MAX_MESSAGE_LEN]);
        let (mut len, slot) = (
            random.random_range(0..=max_len),
            self.next_id as usize % DEPTH * MAX_MESSAGE_LEN,
        );
        let (offset, value) = (
            random.random_range(0..=MAX_MESSAGE_LEN - len),
            random.random(),
        );
        let (remote, word) = (
            self.target.region.make_remote(offset),
            offset.min(MAX_MESSAGE_LEN - 8) & !7,
        );
        let target = self.target.region.make_remote(word);
        let old = u64::from_ne_bytes(
            self.target.shadow[word..][..8]
                .try_into()
                .expect("the slice has 8 bytes"),
        );
        let mut bytes = vec![0; len];
        random.fill_bytes(&mut bytes);

        let op = match random.random_range(0..12) {
            _ if is_invalid => {
                SendOp::Write(self.target.region.make_remote(MAX_MESSAGE_LEN + 1 - len))
            }
            0 if self.out_of_band => SendOp::SendImmediate(value),
            0..=2 => SendOp::Send,
            3..=5 => SendOp::Write(remote),
            6 => SendOp::WriteImmediate(remote, value),
            7 => SendOp::Immediate(value),
            8 | 9 => SendOp::Read(remote),
            10 => SendOp::FetchAdd {
                target,
                add: value,
                mask: 0,
            },
            _ => SendOp::CmpSwap {
                target,
                compare: old ^ value & 1,
                compare_mask: !0,
                swap: value,
                swap_mask: !0,
            },
        };
        let message = |opcode, extra, bytes: &[u8], preceding_write| Message {
            opcode,
            extra,
            bytes: bytes.to_vec(),
            preceding_write,
        };
        let mut expected_response = None;
        match op {
            SendOp::Write(_) if is_invalid => self
                .target
                .record_write(MAX_MESSAGE_LEN + 1 - len.max(1), &bytes[..len.max(1) - 1]),
            SendOp::Send => {
                self.messages
                    .push_back(message(Opcode::Receive, Extra::None, &bytes, None))
            }
            SendOp::SendImmediate(_) => self.messages.push_back(message(
                Opcode::Receive,
                Extra::Immediate(value),
                &bytes,
                None,
            )),
            SendOp::Write(_) => self.target.record_write(offset, &bytes),
            SendOp::WriteImmediate(..) => {
                self.target.record_write(offset, &bytes);
                self.messages.push_back(message(
                    Opcode::ReceiveImmediate,
                    Extra::Immediate(value),
                    &[],
                    Some((offset, len)),
                ));
            }
            SendOp::Immediate(_) => {
                len = 0;
                self.messages.push_back(message(
                    Opcode::ReceiveImmediate,
                    Extra::Immediate(value),
                    &[],
                    None,
                ));
            }
            SendOp::Read(_) => {
                expected_response = Some(self.target.shadow[offset..][..len].to_vec())
            }
            _ => {
                let new = match op {
                    SendOp::FetchAdd { .. } => old.wrapping_add(value),
                    _ if value & 1 == 0 => value,
                    _ => old,
                };
                self.target.record_write(word, &new.to_ne_bytes());
                (len, expected_response) = (8, Some(old.to_ne_bytes().to_vec()));
            }
        }

        self.remaining = self.remaining.saturating_sub(1);
        let mut flags = SendFlags::empty();
        // RFC 5040 §5.5: without a fence, a Write may overtake earlier Reads and atomics.
        flags.set(
            SendFlags::FENCE,
            op.opcode() == Opcode::Write
                && self.posted.iter().any(|it| it.expected_response.is_some()),
        );
        let must_signal = is_invalid || self.remaining == 0 || self.posted.len() + 1 == DEPTH;
        flags.set(SendFlags::SIGNALED, must_signal || random.random_bool(0.5));
        self.slots.memory.write(slot, &bytes);
        let (work, sges) = (
            SendWork {
                wr_id: self.next_id,
                op,
                flags,
            },
            split_into_sges(random, &self.slots, slot, len),
        );
        let payload = match expected_response.is_none() && len <= 64 && random.random() {
            true => Payload::Inline(&bytes[..len]),
            false => Payload::Sges(&sges),
        };
        qp.try_post(&work, payload).expect("the SQ has a free slot");
        self.posted.push_back(Posted {
            work,
            expected_response,
        });
        self.next_id += 1;
    }

    pub fn check_send_completion(&mut self, completion: &Completion) {
        loop {
            let Posted {
                work,
                expected_response,
            } = self
                .posted
                .pop_front()
                .expect("each work request completes only once");
            let is_this = work.wr_id == completion.wr_id;
            if is_this && completion.status != Status::Success {
                return self.has_failed = true;
            }
            assert!(
                !self.has_failed,
                "a work request after a failure was not flushed: {completion:?}"
            );
            assert_eq!(
                work.flags.contains(SendFlags::SIGNALED),
                is_this,
                "out of order: {completion:?}"
            );
            let slot = work.wr_id as usize % DEPTH * MAX_MESSAGE_LEN;
            assert!(
                expected_response.is_none_or(|it| self.slots.read_bytes(slot, it.len()) == it),
                "incorrect response data for {work:?}"
            );
            self.completed += 1;
            if is_this {
                return assert_eq!(completion.opcode, work.op.opcode());
            }
        }
    }

    /// Checks a successful receive completion at the peer. `read_buffer` returns its first bytes.
    pub fn check_receive_completion(
        &mut self,
        completion: &Completion,
        read_buffer: impl FnOnce(usize) -> Vec<u8>,
    ) {
        let message = self
            .messages
            .pop_front()
            .expect("a message is delivered only once");
        assert_eq!(
            (completion.opcode, completion.extra),
            (message.opcode, message.extra)
        );
        if completion.opcode == Opcode::Receive {
            assert!(
                read_buffer(completion.byte_len as usize) == message.bytes,
                "the payload of a Send differs from the model"
            );
        }
        if let Some((offset, len)) = message.preceding_write {
            assert_eq!(completion.byte_len as usize, len);
            assert!(
                self.target
                    .is_possible_content(offset, &self.target.region.read_bytes(offset, len))
            );
        }
    }
}
