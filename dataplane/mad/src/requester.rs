//! The requester's state machine: the cookie challenge, the request and its response.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::mad::NEEDS_COOKIE;
use crate::rmpp::{
    self, MAX_RETRIES, RECEIVE_TIMEOUT, RETRY_TIMEOUT, Receiver, Sender, TOTAL_TIME_TOO_LONG,
    TransferError, WINDOW_SEGMENTS,
};
use crate::{Mad, Method, RmppType};

const MAX_RESPONSE_BYTES: usize = 64 << 20;
/// Bounds the retries against a responder that rejects the cookies that it has issued.
const MAX_COOKIE_CHALLENGES: u32 = 4;

/// A response.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Response {
    /// The MAD status. 0 is success.
    pub status: u16,
    /// The reassembled payload.
    pub data: Vec<u8>,
}

/// One transaction. Every retry uses the same TID, so the responder can detect duplicates.
pub struct Requester {
    peer: IpAddr,
    header: Mad,
    /// The request's payload, if the transaction is dual-sided.
    data: Option<Arc<[u8]>>,
    sender: Option<Sender>,
    response: Receiver,
    cookie_challenges: u32,
    retries: u32,
    /// When to retransmit the request or, once the response has started, to abort it.
    timeout_time: Duration,
    is_finished: bool,
    result: Option<Result<Response, TransferError>>,
    packets: VecDeque<Mad>,
}

impl Requester {
    /// Requests `attribute` from `peer`. With `data`, the transaction is dual-sided.
    pub fn new(
        random: &mut impl rand::RngExt,
        now: Duration,
        peer: IpAddr,
        attribute: u16,
        data: Option<Vec<u8>>,
    ) -> Self {
        let method = if data.is_some() {
            Method::GetMulti
        } else {
            Method::Get
        };
        let mut requester = Self {
            peer,
            header: Mad::request(method, random.random(), attribute),
            response: Receiver::new(
                if data.is_some() { WINDOW_SEGMENTS } else { 1 },
                MAX_RESPONSE_BYTES,
            ),
            data: data.map(Into::into),
            sender: None,
            cookie_challenges: 0,
            retries: 0,
            timeout_time: now,
            is_finished: false,
            result: None,
            packets: VecDeque::new(),
        };
        requester.update_state(|this, packets| Ok(this.send_request(now, packets)));
        requester
    }

    /// Returns the next packet to send to the peer.
    pub fn next_packet(&mut self) -> Option<Mad> {
        self.packets.pop_front()
    }

    /// Returns the result, once. Duplicate segments are still acknowledged afterwards.
    pub fn next_event(&mut self) -> Option<Result<Response, TransferError>> {
        self.result.take()
    }

    fn send_request(&mut self, now: Duration, packets: &mut Vec<Mad>) -> Option<Response> {
        self.timeout_time = now + RETRY_TIMEOUT;
        match &self.data {
            Some(data) => {
                self.sender = Some(Sender::start(self.header, data.clone(), 1, now, packets))
            }
            None => packets.push(self.header),
        }
        None
    }

    fn update_state(
        &mut self,
        action: impl FnOnce(&mut Self, &mut Vec<Mad>) -> Result<Option<Response>, TransferError>,
    ) {
        let mut packets = Vec::new();
        if let Some(result) = action(self, &mut packets)
            .transpose()
            .filter(|_| !self.is_finished)
        {
            let has_rmpp = self.sender.is_some() || self.response.has_started();
            packets.extend(
                result
                    .as_ref()
                    .err()
                    .filter(|_| has_rmpp)
                    .and_then(|error| error.to_packet(&self.header)),
            );
            (self.is_finished, self.result) = (true, Some(result));
        }
        self.packets.extend(packets);
    }

    /// Processes `mad`. It is dropped unless it is a response from the peer with this request's TID.
    pub fn handle_packet(&mut self, now: Duration, source: IpAddr, mad: &Mad) {
        if source == self.peer
            && mad.is_supported_class()
            && mad.is_response()
            && mad.tid == self.header.tid
        {
            self.update_state(|this, packets| this.process_response(now, mad, packets));
        }
    }

    fn process_response(
        &mut self,
        now: Duration,
        mad: &Mad,
        packets: &mut Vec<Mad>,
    ) -> Result<Option<Response>, TransferError> {
        let status = mad.status.get();
        if !mad.is_rmpp_active() {
            if status != NEEDS_COOKIE || self.cookie_challenges == MAX_COOKIE_CHALLENGES {
                return Ok(Some(Response {
                    status,
                    data: mad.data.into(),
                }));
            }
            if mad.cookie() != self.header.cookie()
                && !self.response.has_started()
                && !self.is_finished
            {
                self.cookie_challenges += 1;
                self.header.set_cookie(mad.cookie());
                self.send_request(now, packets);
            }
            return Ok(None);
        }
        match (rmpp::validate_header(mad)?, &mut self.sender) {
            (RmppType::Ack, Some(sender)) if !self.is_finished && !self.response.has_started() => {
                sender.handle_ack(mad, now, packets)?;
                if sender.is_done() && mad.segment == sender.last_segment().segment {
                    // The ACK of segment 0 switches the direction of the transfer.
                    packets.push(
                        self.header
                            .to_rmpp_packet(RmppType::Ack, 0, 0, WINDOW_SEGMENTS),
                    );
                    self.timeout_time = now + RETRY_TIMEOUT;
                }
                Ok(None)
            }
            (RmppType::Data, _) => {
                let had_started = self.response.has_started();
                let data = self.response.handle_data(mad, packets)?;
                if self.response.has_started() && !had_started {
                    self.timeout_time = now + RECEIVE_TIMEOUT;
                }
                Ok(data.map(|data| Response { status, data }))
            }
            _ => Ok(None),
        }
    }

    fn get_active_sender(&self) -> Option<&Sender> {
        self.sender
            .as_ref()
            .filter(|sender| !sender.is_done() && !self.response.has_started())
    }

    /// When [`Self::handle_timeout`] is due.
    pub fn deadline(&self) -> Option<Duration> {
        (!self.is_finished).then(|| {
            self.get_active_sender()
                .map_or(self.timeout_time, |sender| sender.deadline)
        })
    }

    /// Retransmits, or fails the transaction if its retries or its receive timeout are exhausted.
    pub fn handle_timeout(&mut self, now: Duration) {
        if self.deadline().is_none_or(|at| at > now) {
            return;
        }
        let is_sending = self.get_active_sender().is_some();
        self.update_state(|this, packets| {
            match &mut this.sender {
                Some(sender) if is_sending => sender.handle_timeout(now, packets)?,
                _ if this.response.has_started() => {
                    return Err(TransferError::AbortedLocally(TOTAL_TIME_TOO_LONG));
                }
                _ if this.retries == MAX_RETRIES => return Err(TransferError::TimedOut),
                sender => {
                    (this.retries, this.timeout_time) = (this.retries + 1, now + RETRY_TIMEOUT);
                    packets.push(sender.as_ref().map_or(this.header, Sender::last_segment));
                }
            }
            Ok(None)
        });
    }
}
