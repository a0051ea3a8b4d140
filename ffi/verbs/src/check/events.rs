//! Events that the program has received and never acknowledges.

use std::collections::BTreeMap;
use std::fmt::Arguments;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::report::{Bug, is_enabled, report_bug};
use crate::call::{Error, Result};
use crate::call_site::CallSite;
use crate::object::UnackedEvents;
use crate::process::{Process, ProcessLocal};

/// How long another thread has to acknowledge an event, after a destroy call or `exit`.
const ACK_TIMEOUT: Duration = Duration::from_secs(2);

/// A signal handler may call `exit` while its own thread holds a lock.
pub(super) const EXIT_LOCK_TIMEOUT: Duration = Duration::from_millis(200);

struct Source {
    /// Its object, such as "CQ 7".
    name: String,
    /// The call that has received its first event.
    site: CallSite,
    events: UnackedEvents,
}

/// The objects that have had events, by the ID of their counter.
static SOURCES: ProcessLocal<Mutex<BTreeMap<usize, Source>>> = ProcessLocal::new();

/// Adds to `events` an event of the object `name`, which the program is about to receive.
#[inline]
pub fn count_event(process: &'static Process, events: &UnackedEvents, name: Arguments<'_>) {
    events.add();
    record_event(process, events, name);
}

/// Like [`count_event`], for an event that has been added.
#[inline]
pub fn record_event(process: &'static Process, events: &UnackedEvents, name: Arguments<'_>) {
    if is_enabled() {
        let mut sources = SOURCES.get(process).lock();
        let source = sources.entry(events.id()).or_insert_with(|| Source {
            name: name.to_string(),
            site: CallSite::default(),
            events: events.clone(),
        });
        if events.count() <= 1 {
            source.site = CallSite::capture();
        }
    }
}

/// Call before the object of `events` is destroyed. With `--check`, it fails with `EBUSY` if the wait
/// for their acknowledgment would not end.
pub fn require_acks(process: &'static Process, events: &UnackedEvents) -> Result<()> {
    if !is_enabled() || !process.is_current() {
        return Ok(());
    }
    let source = SOURCES.get(process).lock().remove(&events.id());
    let Some(source) = source.filter(|it| !it.wait_until(Instant::now() + ACK_TIMEOUT)) else {
        return Ok(());
    };
    let site = CallSite::capture();
    source.report(format_args!(
        "\n    destroyed by {site}, which would block forever"
    ));
    SOURCES.get(process).lock().insert(events.id(), source);
    Err(Error::silent(libc::EBUSY))
}

pub(super) fn report_unacknowledged(process: &'static Process) {
    let sources = SOURCES.get(process).try_lock_for(EXIT_LOCK_TIMEOUT);
    let sources = sources
        .map(|mut it| std::mem::take(&mut *it))
        .unwrap_or_default();
    let deadline = Instant::now() + ACK_TIMEOUT;
    for source in sources.values().filter(|it| !it.wait_until(deadline)) {
        source.report(format_args!("\n    the process is exiting"));
    }
}

impl Source {
    /// Returns whether every event has been acknowledged by `deadline`.
    fn wait_until(&self, deadline: Instant) -> bool {
        while self.events.count() > 0 {
            if Instant::now() >= deadline {
                return false;
            }
            thread::sleep(Duration::from_millis(1));
        }
        true
    }

    fn report(&self, occasion: Arguments<'_>) {
        let (Self { name, site, .. }, count) = (self, self.events.count());
        let details = format_args!("{name} has {count}\n    received by {site}{occasion}");
        report_bug(Bug::EventsUnacknowledged, *site, details);
    }
}
