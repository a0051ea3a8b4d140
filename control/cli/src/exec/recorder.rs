//! The pcap file of `rnic exec --capture`, which the captures of several RNICs can share.

use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use rnic_api::raw::Capture;

use crate::pcap::PcapFile;

/// More batches than an RNIC buffers. The limit ends a flush while other programs keep sending.
const MAX_FLUSH_BATCHES: usize = 64;

pub struct Recorder(Mutex<State>);

struct State {
    file: PcapFile,
    dropped_count: u64,
    /// The first error that has made the file incomplete.
    error: Option<anyhow::Error>,
}

impl Recorder {
    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self(Mutex::new(State {
            file: PcapFile::create(path)?,
            dropped_count: 0,
            error: None,
        })))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn record_error(&self, error: anyhow::Error) {
        self.lock().error.get_or_insert(error);
    }

    /// Writes the frames that `capture` has buffered. An RNIC that has stopped has none.
    pub fn flush(&self, capture: &mut Capture) {
        for _ in 0..MAX_FLUSH_BATCHES {
            let previous_dropped_count = capture.lost();
            let frames = capture.next(Duration::ZERO).unwrap_or_default();
            let state = &mut *self.lock();
            state.dropped_count += capture.lost() - previous_dropped_count;
            if state.error.is_none() {
                state.error = state.file.write_frames(&frames).err();
            }
            if frames.is_empty() {
                return;
            }
        }
    }

    /// Returns the numbers of written and dropped frames as text, or else the first error.
    pub fn finish(&self) -> Result<String> {
        let mut state = self.lock();
        let counts = state.file.format_counts(state.dropped_count);
        // A process that outlives the program must not leave a partial record at our exit.
        let error = state
            .error
            .replace(anyhow::anyhow!("the capture has ended"));
        error.map_or(Ok(counts), Err)
    }
}
