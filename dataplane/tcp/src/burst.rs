//! A run of records, and the positions at which its segments may end.
//!
//! The writer's records are whole FPDUs, and segments end only at record boundaries, also when they
//! are retransmitted. The peer can then place each segment on arrival (RFC 5044 §5.1), and siw
//! never receives a CRC split across segments, which it reports as a CRC error. A record that
//! exceeds the MSS is split every MSS bytes.

/// Consecutive records, of which all but the last are `record_len` bytes long.
#[derive(Clone, Copy)]
pub(crate) struct Burst {
    pub start: i64,
    pub end: i64,
    record_len: u32,
    /// The offset of `start` in its record.
    record_offset: u32,
}

impl Burst {
    #[inline]
    pub fn new(start: i64, len: usize, record_len: usize) -> Self {
        Self {
            start,
            end: start + len as i64,
            record_len: record_len as u32,
            record_offset: 0,
        }
    }

    #[inline]
    pub fn len(&self) -> i64 {
        self.end - self.start
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }

    /// Returns the part before `end`.
    #[inline]
    pub fn get_prefix(&self, end: i64) -> Self {
        Self { end, ..*self }
    }

    /// Removes and returns the part before `position`.
    #[inline]
    pub fn split_prefix(&mut self, position: i64) -> Self {
        let prefix = self.get_prefix(position);
        self.start = position;
        if position < self.end {
            self.record_offset = (self.record_offset + prefix.len() as u32) % self.record_len;
        }
        prefix
    }

    /// Returns the start of the record that contains `position`.
    fn get_record_start(&self, position: i64) -> i64 {
        let offset = position - self.start + i64::from(self.record_offset);
        position - offset % i64::from(self.record_len)
    }

    /// Returns the last segment boundary at or before `position`, or `start` if there is none.
    #[inline]
    pub fn round_down(&self, position: i64, mss: usize) -> i64 {
        if position >= self.end || position <= self.start {
            return position.clamp(self.start, self.end);
        }
        (position - (position - self.get_record_start(position)) % mss as i64).max(self.start)
    }

    /// Returns the end of the segment that contains `position`.
    pub fn get_segment_end(&self, position: i64, mss: usize) -> i64 {
        let record_start = self.get_record_start(position);
        let segment_start = position - (position - record_start) % mss as i64;
        let record_end = record_start + i64::from(self.record_len);
        (segment_start + mss as i64).min(record_end).min(self.end)
    }

    /// Returns the end of the longest prefix in which all segments but the last have one length,
    /// and that length.
    #[inline]
    pub fn get_uniform_prefix(&self, mss: usize) -> (i64, usize) {
        match self.record_offset == 0 && self.record_len as usize <= mss {
            true => (self.end, self.record_len as usize),
            false => (self.get_segment_end(self.start, mss), mss),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_segment_ends(burst: Burst, mss: usize) -> Vec<i64> {
        let get_next = |&end: &i64| (end < burst.end).then(|| burst.get_segment_end(end, mss));
        std::iter::successors(get_next(&burst.start), get_next).collect()
    }

    #[test]
    fn boundaries_survive_a_split_within_a_record() {
        let mut burst = Burst::new(50, 2500, 1000);
        assert_eq!(list_segment_ends(burst, 1000), [1050, 2050, 2550]);
        burst.split_prefix(1100);
        assert_eq!(list_segment_ends(burst, 1000), [2050, 2550]);
        assert_eq!(
            list_segment_ends(burst, 400),
            [1450, 1850, 2050, 2450, 2550]
        );
        assert_eq!(burst.get_uniform_prefix(1000), (2050, 1000));
        let rounded = [0, 2049, 2050, 2549, 9000].map(|position| burst.round_down(position, 1000));
        assert_eq!(rounded, [1100, 1100, 2050, 2050, 2550]);
    }
}
