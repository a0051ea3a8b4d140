//! The responder's state machine. It delivers each request once, however often it is retransmitted.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::admission::AdmissionControl;
use crate::mad::NEEDS_COOKIE;
use crate::rmpp::{
    self, RECEIVE_TIMEOUT, RETENTION_TIME, Receiver, Sender, TOTAL_TIME_TOO_LONG, TransferError,
};
use crate::{Mad, Method, RmppType};

const MAX_REQUEST_BYTES: usize = 1 << 20;
/// New requests are dropped while the transaction table is at either of these limits.
const MAX_TRANSACTIONS: usize = 256;
const MAX_STORED_BYTES: usize = 64 << 20;

/// The key of a transaction. It omits the management class, because only one is supported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Transaction {
    /// The requester's address.
    pub source: IpAddr,
    /// The transaction ID.
    pub tid: u64,
}

/// An event for the responder's application.
#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    /// A request awaits [`Responder::respond`].
    Request {
        /// The key to pass to [`Responder::respond`].
        transaction: Transaction,
        /// The attribute ID.
        attribute: u16,
        /// The payload, which is empty unless the transaction is dual-sided.
        data: Vec<u8>,
    },
    /// The requester of a dual-sided transfer has switched its direction, with this initial window.
    DirectionSwitched(Transaction, u32),
}

/// Counters of packets that started no transaction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Packets with an unsupported class or method, an unknown transaction or an RMPP error.
    pub malformed: u64,
    /// Requests answered with a cookie challenge.
    pub without_cookie: u64,
    /// Requests dropped by the rate limit, or because the transaction table was full.
    pub rate_limited: u64,
    /// Retransmitted requests.
    pub duplicates: u64,
}

struct TransactionState {
    /// The source address and the common header of this transaction's outgoing packets.
    local: IpAddr,
    header: Mad,
    /// Reassembles the request, if the transaction is dual-sided.
    request: Option<Receiver>,
    initial_window: Option<u32>,
    response: Option<Arc<[u8]>>,
    sender: Option<Sender>,
    /// Ignored while `sender` is present.
    expiry_time: Duration,
}

/// Receives requests and sends their responses.
pub struct Responder {
    /// Totals since creation.
    pub counters: Counters,
    admission: AdmissionControl,
    transactions: BTreeMap<Transaction, TransactionState>,
    events: VecDeque<Event>,
    packets: VecDeque<(IpAddr, IpAddr, Mad)>,
}

impl Responder {
    /// `key` must be secret, because cookies are derived from it.
    pub fn new(key: [u8; 16]) -> Self {
        let (transactions, events, packets) = Default::default();
        Self {
            counters: Counters::default(),
            admission: AdmissionControl::new(key),
            transactions,
            events,
            packets,
        }
    }

    /// Returns the next packet to send, with its source and destination addresses.
    pub fn next_packet(&mut self) -> Option<(IpAddr, IpAddr, Mad)> {
        self.packets.pop_front()
    }

    /// Removes and returns the oldest event.
    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// The number of transactions in the table.
    pub fn transaction_count(&self) -> usize {
        self.transactions.len()
    }

    /// Processes `mad`, which `source` sent to the local address `local`.
    pub fn handle_packet(&mut self, now: Duration, local: IpAddr, source: IpAddr, mad: &Mad) {
        let (transaction, is_dual_sided) = (
            Transaction {
                source,
                tid: mad.tid.get(),
            },
            mad.method == Method::GetMulti as u8,
        );
        let is_single_sided = mad.method == Method::Get as u8;
        let is_first_packet = if is_dual_sided {
            mad.get_rmpp_type() == Some(RmppType::Data) && mad.segment == 1
        } else {
            !mad.is_rmpp_active()
        };
        let is_known = self
            .transactions
            .get(&transaction)
            .is_some_and(|it| it.header.cookie() == mad.cookie());
        if !mad.is_supported_class()
            || !(is_single_sided || is_dual_sided && mad.is_rmpp_active())
            || !(is_known || is_first_packet)
        {
            self.counters.malformed += 1;
        } else if !is_known && !self.admission.is_valid_cookie(mad.cookie(), source, now) {
            self.counters.without_cookie += 1;
            let mut challenge = mad.to_reply_header();
            challenge.status = NEEDS_COOKIE.into();
            challenge.set_cookie(self.admission.compute_cookie(source, now));
            self.packets.push_back((local, source, challenge));
        } else if self.transactions.contains_key(&transaction) {
            self.counters.duplicates += u64::from(is_first_packet);
            self.continue_transaction(now, transaction, mad);
        } else if self.has_capacity() && self.admission.try_admit(now) {
            let request = is_dual_sided.then(|| Receiver::new(1, MAX_REQUEST_BYTES));
            let (header, expiry_time) = (mad.to_reply_header(), now + RECEIVE_TIMEOUT);
            let state = TransactionState {
                local,
                header,
                request,
                initial_window: None,
                response: None,
                sender: None,
                expiry_time,
            };
            self.transactions.insert(transaction, state);
            match is_dual_sided {
                true => self.continue_transaction(now, transaction, mad),
                false => self.events.push_back(Event::Request {
                    transaction,
                    attribute: mad.attribute.get(),
                    data: Vec::new(),
                }),
            }
        } else {
            self.counters.rate_limited += 1;
        }
    }

    fn has_capacity(&self) -> bool {
        let responses = self
            .transactions
            .values()
            .filter_map(|state| state.response.as_ref());
        self.transactions.len() < MAX_TRANSACTIONS
            && responses.map(|it| it.len()).sum::<usize>() < MAX_STORED_BYTES
    }

    fn continue_transaction(&mut self, now: Duration, transaction: Transaction, mad: &Mad) {
        let mut event = None;
        self.update_transaction(now, transaction, |state, packets| {
            event = state.process_packet(now, transaction, mad, packets)?;
            Ok(())
        });
        self.events.extend(event);
    }

    /// Sends the response, unless `transaction` has expired. A `status` of 0 is success.
    pub fn respond(&mut self, now: Duration, transaction: Transaction, status: u16, data: Vec<u8>) {
        self.update_transaction(now, transaction, |state, packets| {
            (state.header.status, state.response) = (status.into(), Some(data.into()));
            state.start_response(now, packets);
            Ok(())
        });
    }

    /// When [`Self::handle_timeout`] is due.
    pub fn deadline(&self) -> Option<Duration> {
        self.transactions
            .values()
            .map(TransactionState::deadline)
            .min()
    }

    /// Retransmits unacknowledged segments, and removes expired transactions.
    pub fn handle_timeout(&mut self, now: Duration) {
        let expired = self
            .transactions
            .iter()
            .filter(|(_, state)| state.deadline() <= now);
        for transaction in expired
            .map(|(&transaction, _)| transaction)
            .collect::<Vec<_>>()
        {
            self.update_transaction(now, transaction, |state, packets| match &mut state.sender {
                Some(sender) => sender.handle_timeout(now, packets),
                None if state.request.as_ref().is_some_and(|it| !it.is_done) => {
                    Err(TransferError::AbortedLocally(TOTAL_TIME_TOO_LONG))
                }
                None => Ok(()),
            });
        }
        self.transactions.retain(|_, state| state.deadline() > now);
    }

    fn update_transaction(
        &mut self,
        now: Duration,
        transaction: Transaction,
        action: impl FnOnce(&mut TransactionState, &mut Vec<Mad>) -> Result<(), TransferError>,
    ) {
        let (Some(state), mut packets) = (self.transactions.get_mut(&transaction), Vec::new())
        else {
            return;
        };
        let (local, was_receiving) = (state.local, state.is_receiving());
        let error = action(state, &mut packets).err();
        packets.extend(error.and_then(|error| error.to_packet(&state.header)));
        if state
            .sender
            .take_if(|sender| sender.is_done() || error.is_some())
            .is_some()
        {
            state.expiry_time = now + RETENTION_TIME;
        }
        self.counters.malformed +=
            u64::from(matches!(error, Some(TransferError::AbortedLocally(119..))));
        // A delivered request stays in the table, even if its response fails, to detect duplicates.
        if error.is_some() && was_receiving {
            self.transactions.remove(&transaction);
        }
        self.packets.extend(
            packets
                .into_iter()
                .map(|mad| (local, transaction.source, mad)),
        );
    }
}

impl TransactionState {
    fn deadline(&self) -> Duration {
        self.sender
            .as_ref()
            .map_or(self.expiry_time, |sender| sender.deadline)
    }

    fn is_receiving(&self) -> bool {
        self.request
            .as_ref()
            .is_some_and(|request| !request.is_done)
    }

    /// Does nothing until the application has responded, or while the response is being sent.
    fn start_response(&mut self, now: Duration, packets: &mut Vec<Mad>) {
        if let (Some(response), None) = (&self.response, &self.sender) {
            let window = self.initial_window.unwrap_or(1);
            self.sender = Some(Sender::start(
                self.header,
                response.clone(),
                window,
                now,
                packets,
            ));
        }
    }

    fn process_packet(
        &mut self,
        now: Duration,
        transaction: Transaction,
        mad: &Mad,
        packets: &mut Vec<Mad>,
    ) -> Result<Option<Event>, TransferError> {
        if !mad.is_rmpp_active() {
            self.start_response(now, packets);
            return Ok(None);
        }
        match (rmpp::validate_header(mad)?, &mut self.request) {
            (RmppType::Data, Some(request)) => {
                if let Some(data) = request.handle_data(mad, packets)? {
                    self.expiry_time = now + RECEIVE_TIMEOUT;
                    return Ok(Some(Event::Request {
                        transaction,
                        attribute: mad.attribute.get(),
                        data,
                    }));
                }
                if mad.rmpp_flags & crate::mad::LAST != 0 {
                    self.start_response(now, packets);
                }
                Ok(None)
            }
            (RmppType::Ack, request) => {
                let is_switch = mad.segment == 0 && request.as_ref().is_some_and(|it| it.is_done);
                let window = mad.length.get().max(1);
                let is_new = is_switch && self.initial_window.is_none();
                self.initial_window = self.initial_window.or(is_new.then_some(window));
                self.sender
                    .iter_mut()
                    .try_for_each(|sender| sender.handle_ack(mad, now, packets))?;
                Ok(is_new.then_some(Event::DirectionSwitched(transaction, window)))
            }
            _ => Ok(None),
        }
    }
}
