//! Deserializers and range checks that several sections share.

use std::fmt::{self, Debug};
use std::marker::PhantomData;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use ipnet::IpNet;
use serde::de::{self, Deserializer, SeqAccess, Unexpected, Visitor};

use crate::Error;

/// Fails if `value` is outside `range`.
pub(crate) fn check_range<T>(key: &str, value: T, range: RangeInclusive<T>) -> Result<(), Error>
where
    T: PartialOrd + Debug,
{
    if range.contains(&value) {
        return Ok(());
    }
    let (min, max) = range.into_inner();
    Err(Error::at(
        key,
        format!("expected {min:?} to {max:?}, found {value:?}"),
    ))
}

/// Fails for a timeout that would expire immediately or overflow a clock.
pub(crate) fn check_timeout(key: &str, value: Duration) -> Result<(), Error> {
    check_range(
        key,
        value,
        Duration::from_millis(1)..=Duration::from_hours(24),
    )
}

/// A value that is written as a string.
pub(crate) trait StringValue: FromStr {
    /// The description of the format that follows "expected" in an error message.
    const EXPECTED: &'static str;
}

impl StringValue for IpNet {
    const EXPECTED: &'static str =
        r#"an address with a prefix length, such as "192.0.2.1/24" or "2001:db8::1/64""#;
}

impl StringValue for IpAddr {
    const EXPECTED: &'static str = r#"an address, such as "192.0.2.254" or "2001:db8::fe""#;
}

impl StringValue for SocketAddr {
    const EXPECTED: &'static str = r#"an address with a port, such as "127.0.0.1:9471""#;
}

impl StringValue for humantime::Duration {
    const EXPECTED: &'static str = r#"a time with its unit, such as "10s" or "250ms""#;
}

struct StringVisitor<T>(PhantomData<T>);

impl<T: StringValue> Visitor<'_> for StringVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(T::EXPECTED)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse()
            .map_err(|_| E::invalid_value(Unexpected::Str(text), &self))
    }
}

pub(crate) fn deserialize_text<'de, D: Deserializer<'de>, T: StringValue>(
    input: D,
) -> Result<T, D::Error> {
    input.deserialize_str(StringVisitor(PhantomData))
}

pub(crate) fn deserialize_duration<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Duration, D::Error> {
    deserialize_text::<D, humantime::Duration>(input).map(Into::into)
}

struct ListVisitor<T>(PhantomData<T>);

impl<'de, T: StringValue> Visitor<'de> for ListVisitor<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, or a list of them", T::EXPECTED)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
        Ok(vec![StringVisitor(PhantomData).visit_str(text)?])
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Vec<T>, A::Error> {
        let mut list = Vec::new();
        while let Some(text) = items.next_element::<String>()? {
            list.push(StringVisitor(PhantomData).visit_str::<A::Error>(&text)?);
        }
        Ok(list)
    }
}

pub(crate) fn deserialize_list<'de, D: Deserializer<'de>, T: StringValue>(
    input: D,
) -> Result<Vec<T>, D::Error> {
    input.deserialize_any(ListVisitor(PhantomData))
}

struct SizeVisitor;

impl Visitor<'_> for SizeVisitor {
    type Value = usize;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"a number of bytes, such as 262144 or "256KiB""#)
    }

    fn visit_i64<E: de::Error>(self, bytes: i64) -> Result<usize, E> {
        usize::try_from(bytes).map_err(|_| E::invalid_value(Unexpected::Signed(bytes), &self))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<usize, E> {
        let bytes = parse_size::parse_size(text)
            .ok()
            .and_then(|bytes| bytes.try_into().ok());
        bytes.ok_or_else(|| E::invalid_value(Unexpected::Str(text), &self))
    }
}

pub(crate) fn deserialize_size<'de, D: Deserializer<'de>>(input: D) -> Result<usize, D::Error> {
    input.deserialize_any(SizeVisitor)
}
