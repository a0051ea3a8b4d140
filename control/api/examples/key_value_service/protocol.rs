//! The messages. A request is an opcode, the key's length, the key and any value. A reply is a
//! status and any value.

use anyhow::{Context, Result, bail, ensure};

use crate::transport::MAX_MESSAGE_LEN;

const GET: u8 = 0;
const SET: u8 = 1;

pub const OK: u8 = 0;
pub const NOT_FOUND: u8 = 1;
pub const STORE_FULL: u8 = 2;

pub enum Request<'a> {
    Get { key: &'a [u8] },
    Set { key: &'a [u8], value: &'a [u8] },
}

impl<'a> Request<'a> {
    pub fn encode(&self, output: &mut Vec<u8>) -> Result<()> {
        let (opcode, key, value) = match *self {
            Self::Get { key } => (GET, key, &[][..]),
            Self::Set { key, value } => (SET, key, value),
        };
        let key_len = u8::try_from(key.len()).context("the key exceeds 255 bytes")?;
        let len = 2 + key.len() + value.len();
        ensure!(
            len <= MAX_MESSAGE_LEN,
            "a request of {len} bytes exceeds {MAX_MESSAGE_LEN}"
        );
        output.clear();
        output.extend([opcode, key_len]);
        output.extend(key);
        output.extend(value);
        Ok(())
    }

    pub fn decode(message: &'a [u8]) -> Result<Self> {
        let [opcode, key_len, rest @ ..] = message else {
            bail!("a request of {} bytes has no header", message.len());
        };
        let (key, value) = (rest.split_at_checked(usize::from(*key_len)))
            .context("the key's length exceeds the request")?;
        match *opcode {
            GET => Ok(Self::Get { key }),
            SET => Ok(Self::Set { key, value }),
            _ => bail!("unknown opcode {opcode}"),
        }
    }
}
