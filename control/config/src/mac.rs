//! Parses and formats MAC addresses.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer};

use crate::value::{self, StringValue};

/// A unicast Ethernet address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MacAddress(pub [u8; 6]);

impl StringValue for MacAddress {
    const EXPECTED: &'static str = r#"a unicast Ethernet address, such as "02:00:00:00:00:01""#;
}

impl FromStr for MacAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse_octet = |part: &str| {
            u8::from_str_radix(part, 16)
                .ok()
                .filter(|_| part.len() == 2)
        };
        let octets: Option<Vec<u8>> = text.split([':', '-']).map(parse_octet).collect();
        match octets.and_then(|octets| <[u8; 6]>::try_from(octets).ok()) {
            Some(octets) if octets[0] & 1 == 0 && octets != [0; 6] => Ok(Self(octets)),
            _ => Err(Self::EXPECTED),
        }
    }
}

impl fmt::Display for MacAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|octet| format!("{octet:02x}")).join(":"))
    }
}

impl<'de> Deserialize<'de> for MacAddress {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        value::deserialize_text(input)
    }
}
