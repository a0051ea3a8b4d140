//! One direction of a multi-packet transfer: windows, acknowledgements and retries.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::mad::{FIRST, LAST, VERSION};
use crate::{Mad, RmppType, SEGMENT_DATA_LEN};

/// The retransmission timeout, and the limit on consecutive retransmissions.
pub const RETRY_TIMEOUT: Duration = Duration::from_millis(200);
pub const MAX_RETRIES: u32 = 20;
/// The timeout for receiving a whole message.
pub const RECEIVE_TIMEOUT: Duration = Duration::from_secs(40);
/// How long a finished transaction is kept, to answer a duplicate request.
pub const RETENTION_TIME: Duration = Duration::from_secs(10);
/// The receive window.
pub const WINDOW_SEGMENTS: u32 = 32;

/// The vendor class header is included in PayloadLength, once for each segment.
const CLASS_HEADER_LEN: usize = 4;

// RMPPStatus values.
pub const RESOURCES_EXHAUSTED: u8 = 1;
pub const TOTAL_TIME_TOO_LONG: u8 = 118;
const BAD_LENGTH: u8 = 119;
const BAD_FIRST: u8 = 120;
const BAD_TYPE: u8 = 121;
const WINDOW_TOO_SMALL: u8 = 122;
const SEGMENT_TOO_BIG: u8 = 123;
const BAD_STATUS: u8 = 124;
const BAD_VERSION: u8 = 125;
const TOO_MANY_RETRIES: u8 = 126;

/// Why a transfer failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TransferError {
    /// The peer did not respond within `MAX_RETRIES` retransmissions.
    #[error("timed out: no response after {MAX_RETRIES} retries")]
    TimedOut,
    /// The peer sent a STOP or an ABORT, with this status.
    #[error("the peer ended the transfer with RMPP status {0}")]
    AbortedByPeer(u8),
    /// We sent a STOP or an ABORT, with this status.
    #[error("the peer's transfer {} (RMPP status {})", if *.0 == TOTAL_TIME_TOO_LONG { "timed out before its last segment" } else { "was aborted" }, .0)]
    AbortedLocally(u8),
}

impl TransferError {
    /// Returns the STOP or ABORT that reports this error to the peer, with the common header `header`.
    pub(crate) fn to_packet(self, header: &Mad) -> Option<Mad> {
        match self {
            Self::AbortedByPeer(_) => None,
            Self::TimedOut => Some(header.to_rmpp_packet(RmppType::Abort, TOO_MANY_RETRIES, 0, 0)),
            Self::AbortedLocally(RESOURCES_EXHAUSTED) => {
                Some(header.to_rmpp_packet(RmppType::Stop, RESOURCES_EXHAUSTED, 0, 0))
            }
            Self::AbortedLocally(status) => {
                Some(header.to_rmpp_packet(RmppType::Abort, status, 0, 0))
            }
        }
    }
}

/// Returns the type of a valid DATA or ACK packet. Any other RMPP packet ends its transfer.
pub fn validate_header(mad: &Mad) -> Result<RmppType, TransferError> {
    match (mad.get_rmpp_type(), mad.rmpp_status) {
        _ if mad.rmpp_version != VERSION => Err(TransferError::AbortedLocally(BAD_VERSION)),
        (None, _) => Err(TransferError::AbortedLocally(BAD_TYPE)),
        (Some(RmppType::Data), 0) if (mad.segment == 1) != (mad.rmpp_flags & FIRST != 0) => {
            Err(TransferError::AbortedLocally(BAD_FIRST))
        }
        (Some(kind @ (RmppType::Data | RmppType::Ack)), 0) => Ok(kind),
        (Some(RmppType::Stop), status @ RESOURCES_EXHAUSTED)
        | (Some(RmppType::Abort), status @ 118..=127) => Err(TransferError::AbortedByPeer(status)),
        _ => Err(TransferError::AbortedLocally(BAD_STATUS)),
    }
}

pub struct Sender {
    header: Mad,
    data: Arc<[u8]>,
    acked: u32,
    sent: u32,
    /// The highest segment that may be sent.
    window: u32,
    retries: u32,
    pub deadline: Duration,
}

impl Sender {
    pub fn start(
        header: Mad,
        data: Arc<[u8]>,
        window: u32,
        now: Duration,
        packets: &mut Vec<Mad>,
    ) -> Self {
        let mut sender = Self {
            header,
            data,
            acked: 0,
            sent: 0,
            window,
            retries: 0,
            deadline: now + RETRY_TIMEOUT,
        };
        sender.fill_window(packets);
        sender
    }

    fn segment_count(&self) -> u32 {
        self.data.len().div_ceil(SEGMENT_DATA_LEN).max(1) as u32
    }

    pub fn is_done(&self) -> bool {
        self.acked == self.segment_count()
    }

    pub fn last_segment(&self) -> Mad {
        self.build_segment(self.segment_count())
    }

    fn build_segment(&self, number: u32) -> Mad {
        let rest = &self.data[(number as usize - 1) * SEGMENT_DATA_LEN..];
        let (payload, is_last) = (
            &rest[..rest.len().min(SEGMENT_DATA_LEN)],
            number == self.segment_count(),
        );
        let length = match number {
            1 => self.data.len() + self.segment_count() as usize * CLASS_HEADER_LEN,
            _ if is_last => payload.len() + CLASS_HEADER_LEN,
            _ => 0,
        };
        let mut mad = self
            .header
            .to_rmpp_packet(RmppType::Data, 0, number, length as u32);
        mad.rmpp_flags |= if number == 1 { FIRST } else { 0 } | if is_last { LAST } else { 0 };
        mad.data[..payload.len()].copy_from_slice(payload);
        mad
    }

    fn fill_window(&mut self, packets: &mut Vec<Mad>) {
        // Linux acknowledges only at the end of its window, which is 128 at most.
        let end = self
            .window
            .min(self.segment_count())
            .min(self.acked.saturating_add(4 * WINDOW_SEGMENTS));
        packets.extend((self.sent + 1..=end).map(|number| self.build_segment(number)));
        self.sent = self.sent.max(end);
    }

    pub fn handle_ack(
        &mut self,
        ack: &Mad,
        now: Duration,
        packets: &mut Vec<Mad>,
    ) -> Result<(), TransferError> {
        let (segment, window) = (ack.segment.get(), ack.length.get());
        if window < segment {
            return Err(TransferError::AbortedLocally(WINDOW_TOO_SMALL));
        }
        if segment > self.segment_count() || segment > self.window {
            return Err(TransferError::AbortedLocally(SEGMENT_TOO_BIG));
        }
        if segment > self.acked {
            (self.acked, self.sent) = (segment, self.sent.max(segment));
            (self.retries, self.deadline) = (0, now + RETRY_TIMEOUT);
        }
        if segment == self.acked {
            self.window = self.window.max(window);
            self.fill_window(packets);
        }
        Ok(())
    }

    /// Retransmits from the first unacknowledged segment.
    pub fn handle_timeout(
        &mut self,
        now: Duration,
        packets: &mut Vec<Mad>,
    ) -> Result<(), TransferError> {
        (self.retries, self.deadline, self.sent) =
            (self.retries + 1, now + RETRY_TIMEOUT, self.acked);
        if self.retries > MAX_RETRIES {
            return Err(TransferError::TimedOut);
        }
        self.fill_window(packets);
        Ok(())
    }
}

pub struct Receiver {
    data: Vec<u8>,
    max_bytes: usize,
    /// The highest segment with no gap before it.
    received: u32,
    window: u32,
    out_of_order_segments: BTreeMap<u32, Mad>,
    pub is_done: bool,
}

impl Receiver {
    pub fn new(window: u32, max_bytes: usize) -> Self {
        Self {
            data: Vec::new(),
            max_bytes,
            received: 0,
            window,
            out_of_order_segments: BTreeMap::new(),
            is_done: false,
        }
    }

    pub fn has_started(&self) -> bool {
        self.received > 0
    }

    /// Processes a DATA packet. Returns the message, once, when it is complete.
    pub fn handle_data(
        &mut self,
        mad: &Mad,
        packets: &mut Vec<Mad>,
    ) -> Result<Option<Vec<u8>>, TransferError> {
        let (number, previously_received) = (mad.segment.get(), self.received);
        let ack = |segment, window| {
            mad.to_reply_header()
                .to_rmpp_packet(RmppType::Ack, 0, segment, window)
        };
        if (1..=previously_received).contains(&number) {
            // A sender that has restarted would abort on an ACK beyond its window.
            packets.push(ack(
                if self.is_done {
                    number
                } else {
                    previously_received
                },
                self.window,
            ));
            return Ok(None);
        }
        if self.is_done || !(1..=self.window).contains(&number) {
            return Ok(None);
        }
        self.out_of_order_segments.insert(number, *mad);
        while !self.is_done
            && let Some(next) = self.out_of_order_segments.remove(&(self.received + 1))
        {
            self.append_segment(&next)?;
        }
        if self.is_done
            || self.received == self.window
            || (previously_received == 0 && self.received > 0)
        {
            self.window = self.window.max(self.received + WINDOW_SEGMENTS);
            packets.push(ack(self.received, self.window));
        }
        Ok(self.is_done.then(|| std::mem::take(&mut self.data)))
    }

    fn append_segment(&mut self, mad: &Mad) -> Result<(), TransferError> {
        self.is_done = mad.rmpp_flags & LAST != 0;
        let len = match self.is_done {
            true => (mad.length.get() as usize).checked_sub(CLASS_HEADER_LEN),
            false => Some(SEGMENT_DATA_LEN),
        };
        let payload = len
            .and_then(|len| mad.data.get(..len))
            .ok_or(TransferError::AbortedLocally(BAD_LENGTH))?;
        if self.data.len() + payload.len() > self.max_bytes {
            return Err(TransferError::AbortedLocally(RESOURCES_EXHAUSTED));
        }
        self.data.extend(payload);
        self.received += 1;
        Ok(())
    }
}
