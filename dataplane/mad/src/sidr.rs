//! Service ID resolution (SIDR, InfiniBand specification §12.11), with which `RDMA_PS_UDP` finds the
//! QP number and Q_Key at an IP address and port (annex A11).

use std::net::{IpAddr, Ipv6Addr};

use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The length of a request's private data, after the addressing header.
pub const REQUEST_DATA_LEN: usize = 180;
/// The length of a reply's private data.
pub const REPLY_DATA_LEN: usize = 136;

/// The base version, the communication management class, its version, and the method Send.
const CM_SEND: [u8; 4] = [1, 0x07, 2, 0x03];
const SIDR_REQ: u16 = 0x17;
const SIDR_REP: u16 = 0x18;
/// A service ID of `RDMA_PS_UDP`, without its port.
const UDP_SERVICE: u64 = 0x0111 << 16;
const DEFAULT_PKEY: u16 = 0xffff;

/// The fields that a reply copies from its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transaction {
    /// The MAD's transaction ID.
    pub tid: u64,
    /// The ID that the requester has chosen.
    pub request_id: u32,
    /// The service ID.
    pub service_id: u64,
}

impl Transaction {
    /// Creates the transaction of a request for `port` of `RDMA_PS_UDP`.
    pub fn new(request_id: u32, port: u16) -> Self {
        Self {
            tid: request_id.into(),
            request_id,
            service_id: UDP_SERVICE | u64::from(port),
        }
    }

    /// Returns the port, if the service ID belongs to `RDMA_PS_UDP`.
    pub fn get_port(&self) -> Option<u16> {
        (self.service_id & !0xffff == UDP_SERVICE).then_some(self.service_id as u16)
    }
}

/// The result that a reply reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resolution {
    /// The service has this QP.
    Found {
        /// The QP number.
        qp: u32,
        /// The Q_Key.
        qkey: u32,
    },
    /// Nothing listens at the service ID.
    Unsupported,
    /// The service has rejected the request.
    Rejected,
}

/// The body of a SIDR message. Its private data is padded with zeros, or truncated, to a fixed length.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    /// `SIDR_REQ`, with the requester's port and private data.
    Request(u16, Vec<u8>),
    /// `SIDR_REP`, with the service's private data.
    Reply(Resolution, Vec<u8>),
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct CommonFields {
    class_and_method: [u8; 4],
    status: U32,
    tid: U64,
    attribute: U16,
    reserved: [u8; 6],
    request_id: U32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RequestFields {
    pkey: U16,
    reserved: U16,
    service_id: U64,
    header_version: u8,
    /// In the high four bits.
    ip_version: u8,
    source_port: U16,
    addresses: [[u8; 16]; 2],
    private_data: [u8; REQUEST_DATA_LEN],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct ReplyFields {
    status: u8,
    reserved: [u8; 3],
    /// In the high 24 bits.
    qp: U32,
    service_id: U64,
    qkey: U32,
    class_port_info: [u8; 72],
    private_data: [u8; REPLY_DATA_LEN],
}

/// Whether `mad` belongs to the communication management class.
pub fn is_cm_class(mad: &[u8]) -> bool {
    mad.get(1) == Some(&CM_SEND[1])
}

/// Returns the MAD of a message from `source` to `destination`.
pub fn encode(
    transaction: Transaction,
    message: &Message,
    source: IpAddr,
    destination: IpAddr,
) -> Vec<u8> {
    let copy_data = |field: &mut [u8], data: &[u8]| {
        (field.iter_mut().zip(data)).for_each(|(to, from)| *to = *from);
    };
    let mut common = CommonFields::new_zeroed();
    common.class_and_method = CM_SEND;
    (common.tid, common.request_id) = (transaction.tid.into(), transaction.request_id.into());
    match message {
        Message::Request(source_port, private_data) => {
            let mut fields = RequestFields::new_zeroed();
            (fields.pkey, fields.service_id) = (DEFAULT_PKEY.into(), transaction.service_id.into());
            fields.ip_version = if source.is_ipv4() { 4 << 4 } else { 6 << 4 };
            fields.source_port = (*source_port).into();
            fields.addresses = [source, destination].map(|address| match address {
                IpAddr::V4(address) => Ipv6Addr::from_bits(address.to_bits().into()).octets(),
                IpAddr::V6(address) => address.octets(),
            });
            copy_data(&mut fields.private_data, private_data);
            common.attribute = SIDR_REQ.into();
            [common.as_bytes(), fields.as_bytes()].concat()
        }
        Message::Reply(resolution, private_data) => {
            let mut fields = ReplyFields::new_zeroed();
            fields.service_id = transaction.service_id.into();
            match *resolution {
                Resolution::Found { qp, qkey } => {
                    (fields.qp, fields.qkey) = ((qp << 8).into(), qkey.into())
                }
                Resolution::Unsupported => fields.status = 1,
                Resolution::Rejected => fields.status = 2,
            }
            copy_data(&mut fields.private_data, private_data);
            common.attribute = SIDR_REP.into();
            [common.as_bytes(), fields.as_bytes()].concat()
        }
    }
}

/// Returns `None` unless `mad` is a SIDR message. A request's addresses are those of its IP packet.
pub fn decode(mad: &[u8]) -> Option<(Transaction, Message)> {
    let (common, body) = CommonFields::read_from_prefix(mad).ok()?;
    let (service_id, message) = match (common.class_and_method, common.attribute.get()) {
        (CM_SEND, SIDR_REQ) => {
            let fields = RequestFields::read_from_bytes(body).ok()?;
            let message = Message::Request(fields.source_port.get(), fields.private_data.to_vec());
            (fields.service_id, message)
        }
        (CM_SEND, SIDR_REP) => {
            let fields = ReplyFields::read_from_bytes(body).ok()?;
            let resolution = match fields.status {
                0 => Resolution::Found {
                    qp: fields.qp.get() >> 8,
                    qkey: fields.qkey.get(),
                },
                1 => Resolution::Unsupported,
                _ => Resolution::Rejected,
            };
            (
                fields.service_id,
                Message::Reply(resolution, fields.private_data.to_vec()),
            )
        }
        _ => return None,
    };
    let transaction = Transaction {
        tid: common.tid.get(),
        request_id: common.request_id.get(),
        service_id: service_id.get(),
    };
    Some((transaction, message))
}
