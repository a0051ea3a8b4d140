//! The target MR of a flow, with guard bytes around it and a model of its contents.

use std::sync::Arc;

use rnic_protocol::Request;
use rnic_queues::{Access, Memory, SharedMemory};

use crate::{App, Region};

const GUARD_LEN: usize = 64;
const GUARD_BYTE: u8 = 0xA5;

pub(super) struct Target {
    pub region: Region,
    /// The expected contents once every posted work request has taken effect.
    pub shadow: Vec<u8>,
    /// The offset and bytes of every write so far.
    writes: Vec<(usize, Vec<u8>)>,
    whole: Memory,
    /// The contents at deregistration.
    final_contents: Option<Vec<u8>>,
}

impl Target {
    /// Also returns the mapping, so that the caller can check that no reference to it leaks.
    pub fn new(app: &App, len: usize) -> (Self, Arc<SharedMemory>) {
        let mapping = SharedMemory::create(len + 2 * GUARD_LEN).expect("the memfd is created");
        let part = |offset, len| {
            Memory::shared(mapping.clone(), offset, len).expect("the range is within the mapping")
        };
        let whole = part(0, len + 2 * GUARD_LEN);
        whole.write(0, &[GUARD_BYTE; GUARD_LEN]);
        whole.write(GUARD_LEN + len, &[GUARD_BYTE; GUARD_LEN]);
        let region = app.register(
            part(GUARD_LEN, len),
            app.pd,
            Access::LOCAL_WRITE | Access::REMOTE,
            None,
        );
        (
            Self {
                region,
                shadow: vec![0; len],
                writes: Vec::new(),
                whole,
                final_contents: None,
            },
            mapping,
        )
    }

    pub fn record_write(&mut self, offset: usize, bytes: &[u8]) {
        self.shadow[offset..][..bytes.len()].copy_from_slice(bytes);
        self.writes.push((offset, bytes.to_vec()));
    }

    pub fn deregister(&mut self, app: &App) {
        app.call_ok(Request::Deregister(self.region.stag));
        self.final_contents = Some(self.region.memory.to_vec());
    }

    /// Whether each of `bytes` at `offset` is either the initial 0 or a value that was written
    /// there.
    pub fn is_possible_content(&self, offset: usize, bytes: &[u8]) -> bool {
        let was_written = |index: usize, byte| {
            let mut writes = self.writes.iter().rev();
            writes.any(|(start, new)| {
                index.checked_sub(*start).and_then(|it| new.get(it)) == Some(&byte)
            })
        };
        (offset..).zip(bytes).all(|(index, &byte)| {
            byte == self.shadow[index] || byte == 0 || was_written(index, byte)
        })
    }

    pub fn check(&self, is_complete: bool) {
        let whole = self.whole.to_vec();
        let (before, rest) = whole.split_at(GUARD_LEN);
        let (actual, after) = rest.split_at(self.shadow.len());
        assert!(
            [before, after] == [[GUARD_BYTE; GUARD_LEN]; 2],
            "guard bytes outside an MR have changed"
        );
        assert!(
            self.final_contents.as_ref().is_none_or(|it| it == actual),
            "bytes changed after deregistration"
        );
        assert!(
            actual == self.shadow || !is_complete,
            "an MR's contents differ from the model"
        );
        assert!(
            self.is_possible_content(0, actual),
            "an MR contains a byte that was never written"
        );
    }
}
