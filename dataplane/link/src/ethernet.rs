//! Ethernet II headers, with or without an 802.1Q tag.

use std::net::IpAddr;

use crate::counters::DropCause;

pub type Mac = [u8; 6];

pub const BROADCAST: Mac = [0xFF; 6];

pub const IPV4: u16 = 0x0800;
pub const ARP: u16 = 0x0806;
pub const IPV6: u16 = 0x86DD;
const VLAN: u16 = 0x8100;

const HEADER_LEN: usize = 14;
pub const VLAN_HEADER_LEN: usize = 18;

pub fn get_ether_type(ip: IpAddr) -> u16 {
    if ip.is_ipv4() { IPV4 } else { IPV6 }
}

#[inline]
pub fn is_multicast(mac: Mac) -> bool {
    mac[0] & 1 == 1
}

/// The fields of a received Ethernet header.
#[derive(Clone, Copy)]
pub struct ParsedHeader {
    pub destination: Mac,
    pub source: Mac,
    /// The VLAN ID. 0 for an untagged or priority-tagged frame.
    pub vlan: u16,
    pub ether_type: u16,
    pub len: usize,
}

impl ParsedHeader {
    #[inline(always)]
    pub fn parse(frame: &[u8]) -> Result<Self, DropCause> {
        let bytes: &[u8; VLAN_HEADER_LEN] = frame.first_chunk().ok_or(DropCause::Malformed)?;
        let read_u16 = |offset: usize| u16::from_be_bytes([bytes[offset], bytes[offset + 1]]);
        let (vlan, ether_type, len) = match read_u16(12) {
            VLAN => (read_u16(14) & 0xFFF, read_u16(16), VLAN_HEADER_LEN),
            ether_type => (0, ether_type, HEADER_LEN),
        };
        let (macs, _) = bytes.as_chunks();
        Ok(Self {
            destination: macs[0],
            source: macs[1],
            vlan,
            ether_type,
            len,
        })
    }
}

/// A serialized Ethernet header.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    bytes: [u8; VLAN_HEADER_LEN],
    len: u8,
}

impl Header {
    /// Copies the header of a frame, with or without a VLAN tag.
    pub fn from_bytes(header: &[u8]) -> Self {
        let mut bytes = [0; VLAN_HEADER_LEN];
        bytes[..header.len()].copy_from_slice(header);
        let len = header.len() as u8;
        Self { bytes, len }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len.into()
    }

    pub fn set_destination(&mut self, mac: Mac) {
        self.bytes[..6].copy_from_slice(&mac);
    }

    /// Writes the header at the start of `frame` and returns the rest. `frame` must be at least
    /// `VLAN_HEADER_LEN` bytes long.
    #[inline(always)]
    pub fn write<'a>(&self, frame: &'a mut [u8]) -> &'a mut [u8] {
        frame[..VLAN_HEADER_LEN].copy_from_slice(&self.bytes);
        &mut frame[self.len()..]
    }
}

/// The port's MAC address and VLAN. The default value is used for loopback.
#[derive(Clone, Copy, Default)]
pub struct L2Address {
    pub mac: Mac,
    /// The VLAN ID, or 0 for untagged frames.
    pub vlan: u16,
}

impl L2Address {
    #[inline(always)]
    pub fn filter_frame(&self, header: &ParsedHeader) -> Result<(), DropCause> {
        if header.destination != self.mac && !is_multicast(header.destination) {
            Err(DropCause::OtherHost)
        } else if is_multicast(header.source) {
            Err(DropCause::ImpossibleSource)
        } else if header.vlan != self.vlan {
            Err(DropCause::OtherVlan)
        } else {
            Ok(())
        }
    }

    pub fn header(&self, destination: Mac, ether_type: u16) -> Header {
        let (words, len) = match self.vlan {
            0 => ([ether_type, 0, 0], HEADER_LEN),
            vlan => ([VLAN, vlan, ether_type], VLAN_HEADER_LEN),
        };
        let mut bytes = [0; VLAN_HEADER_LEN];
        bytes[..6].copy_from_slice(&destination);
        bytes[6..12].copy_from_slice(&self.mac);
        bytes[12..].copy_from_slice(words.map(u16::to_be_bytes).as_flattened());
        Header {
            bytes,
            len: len as u8,
        }
    }
}
