//! One shard's neighbor table: IP-to-MAC mappings and their retry timers.
//!
//! Each route caches its MAC address, so evicting an entry does not affect a connection.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use crate::ethernet::Mac;

const CAPACITY: usize = 1024;
/// How long a confirmed MAC address is used before it is resolved again.
pub const REACHABLE_TIME: Duration = Duration::from_secs(30);
/// The maximum age of an entry for a new route, whose peer may have restarted with another MAC
/// address. Also the lifetime of a failed entry.
pub const REVALIDATE_TIME: Duration = Duration::from_secs(1);
const MIN_RETRY_INTERVAL: Duration = Duration::from_millis(10);
const MAX_RETRY_INTERVAL: Duration = Duration::from_millis(500);
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
enum State {
    Confirmed {
        at: Duration,
    },
    Pending {
        since: Duration,
        next_request: Duration,
    },
    Failed {
        at: Duration,
    },
}

struct Entry {
    ip: IpAddr,
    mac: Option<Mac>,
    state: State,
}

/// The result of [`NeighborTable::look_up`].
pub enum LookupResult {
    /// The MAC address, and the time until which it may be cached.
    Resolved(Mac, Duration),
    Resolving,
    Unreachable,
}

pub struct NeighborTable {
    entries: Vec<Entry>,
    index: HashMap<IpAddr, usize>,
    /// The slot at which the next search for an entry to evict starts.
    eviction_cursor: usize,
    deadline: Option<Duration>,
    epoch: u32,
}

impl NeighborTable {
    pub fn new() -> Self {
        Self {
            entries: Vec::with_capacity(CAPACITY),
            // With twice the capacity, tombstones are rehashed in place and the map never
            // reallocates.
            index: HashMap::with_capacity(2 * CAPACITY),
            eviction_cursor: 0,
            deadline: None,
            epoch: 0,
        }
    }

    /// A counter that changes whenever a result of `look_up` may have changed.
    #[inline]
    pub fn epoch(&self) -> u32 {
        self.epoch
    }

    /// The time at which `poll` next has work.
    #[inline]
    pub fn deadline(&self) -> Option<Duration> {
        self.deadline
    }

    /// Looks up `ip`, and starts resolution unless its entry was confirmed within `max_age`.
    pub fn look_up(&mut self, now: Duration, ip: IpAddr, max_age: Duration) -> LookupResult {
        let pending = State::Pending {
            since: now,
            next_request: now,
        };
        let Some(slot) = self.find_slot(ip).or_else(|| self.insert(ip, pending)) else {
            return LookupResult::Resolving;
        };
        let entry = &mut self.entries[slot];
        let next_request = match (entry.state, entry.mac) {
            (State::Confirmed { at }, Some(mac)) if now < at + max_age => {
                return LookupResult::Resolved(mac, at + REACHABLE_TIME);
            }
            (State::Failed { at }, _) if now < at + REVALIDATE_TIME => {
                return LookupResult::Unreachable;
            }
            (State::Pending { next_request, .. }, _) => next_request,
            (State::Confirmed { .. } | State::Failed { .. }, _) => {
                entry.state = pending;
                now
            }
        };
        self.deadline = Some(
            self.deadline
                .map_or(next_request, |deadline| deadline.min(next_request)),
        );
        let stale = |mac| LookupResult::Resolved(mac, now + REVALIDATE_TIME);
        entry.mac.map_or(LookupResult::Resolving, stale)
    }

    /// Returns the MAC address of `ip` if its entry was confirmed at or after `since`.
    pub fn get_mac_confirmed_since(&self, ip: IpAddr, since: Duration) -> Option<Mac> {
        let entry = &self.entries[self.find_slot(ip)?];
        let is_confirmed = matches!(entry.state, State::Confirmed { at } if at >= since);
        entry.mac.filter(|_| is_confirmed)
    }

    /// RFC 826: any message from a host updates its entry, and one that targets a local address
    /// creates it.
    pub fn update_entry(&mut self, now: Duration, ip: IpAddr, mac: Mac, is_targeted_at_us: bool) {
        let state = State::Confirmed { at: now };
        let changed = match self.find_slot(ip) {
            Some(slot) => {
                self.entries[slot].state = state;
                self.entries[slot].mac.replace(mac) != Some(mac)
            }
            None => {
                if is_targeted_at_us && let Some(slot) = self.insert(ip, state) {
                    self.entries[slot].mac = Some(mac);
                }
                // A route may cache an older MAC address whose entry was evicted or never existed.
                is_targeted_at_us
            }
        };
        self.epoch = self.epoch.wrapping_add(changed.into());
    }

    /// Restarts the timeout of every pending entry and makes its request due at `now`.
    pub fn retry_pending_now(&mut self, now: Duration) {
        for entry in &mut self.entries {
            if let State::Pending {
                since,
                next_request,
            } = &mut entry.state
            {
                (*since, *next_request, self.deadline) = (now, now, Some(now));
            }
        }
    }

    /// Returns the next address whose request is due, and fails entries that are older than
    /// `RESOLVE_TIMEOUT`. `cursor` holds the scan position between calls and must start at 0.
    pub fn poll(&mut self, now: Duration, link_up: bool, cursor: &mut usize) -> Option<IpAddr> {
        if *cursor == 0 {
            self.deadline = None;
        }
        while let Some(entry) = self.entries.get_mut(*cursor) {
            *cursor += 1;
            let State::Pending {
                since,
                next_request,
            } = &mut entry.state
            else {
                continue;
            };
            let (is_due, elapsed) = (*next_request <= now, now.saturating_sub(*since));
            if is_due && link_up && elapsed >= RESOLVE_TIMEOUT {
                (entry.state, entry.mac) = (State::Failed { at: now }, None);
                self.epoch = self.epoch.wrapping_add(1);
                continue;
            }
            if is_due {
                *next_request = now + elapsed.clamp(MIN_RETRY_INTERVAL, MAX_RETRY_INTERVAL);
            }
            self.deadline = Some(
                self.deadline
                    .map_or(*next_request, |deadline| deadline.min(*next_request)),
            );
            if is_due && link_up {
                return Some(entry.ip);
            }
        }
        None
    }

    fn find_slot(&self, ip: IpAddr) -> Option<usize> {
        self.index.get(&ip).copied()
    }

    /// Inserts an entry and returns its slot. A full table evicts round-robin, skipping pending
    /// entries.
    fn insert(&mut self, ip: IpAddr, state: State) -> Option<usize> {
        let entry = Entry {
            ip,
            mac: None,
            state,
        };
        let slot = if self.entries.len() < CAPACITY {
            self.entries.push(entry);
            self.entries.len() - 1
        } else {
            let is_evictable =
                |&slot: &usize| !matches!(self.entries[slot].state, State::Pending { .. });
            let mut candidates = (0..CAPACITY).map(|step| (self.eviction_cursor + step) % CAPACITY);
            let slot = candidates.find(is_evictable)?;
            self.eviction_cursor = slot + 1;
            let old = std::mem::replace(&mut self.entries[slot], entry);
            self.index.remove(&old.ip);
            slot
        };
        self.index.insert(ip, slot);
        Some(slot)
    }
}
