//! Prints the bugs that `--check` finds.

use std::collections::BTreeMap;
use std::fmt::Arguments;
use std::io::Write;
use std::sync::LazyLock;

use parking_lot::Mutex;

use crate::call;
use crate::call_site::CallSite;
use crate::process::{self, Process, ProcessLocal};

/// The maximum number of reports that a process prints.
const MAX_REPORTS: usize = 100;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Bug {
    SendBufferChanged,
    ReceivePostedTwice,
    ReceivesOverlap,
    MrDeregistered,
    MrUnmapped,
    CqTooSmall,
    OnlyUnsignaledSends,
    EventsUnacknowledged,
}

impl Bug {
    fn title(self) -> &'static str {
        match self {
            Self::SendBufferChanged => "send buffer changed before its completion",
            Self::ReceivePostedTwice => "receive buffer posted twice",
            Self::ReceivesOverlap => "receive buffer overlaps another",
            Self::MrDeregistered => "MR deregistered under a posted request",
            Self::MrUnmapped => "MR unmapped under a posted request",
            Self::CqTooSmall => "CQ smaller than its queues",
            Self::OnlyUnsignaledSends => "send queue is full of unsignaled requests",
            Self::EventsUnacknowledged => "events never acknowledged",
        }
    }
}

/// Whether the program runs under `rnic exec --check`.
pub fn is_enabled() -> bool {
    static IS_ENABLED: LazyLock<bool> = LazyLock::new(|| process::is_flag_set("RNIC_CHECK"));
    *IS_ENABLED
}

/// Prints `bug` with its `details`, once for each `site`.
#[cold]
pub fn report_bug(bug: Bug, site: CallSite, details: Arguments<'_>) {
    /// The description of each site that has been seen. Sites that differ may have the same.
    static SITES: ProcessLocal<Mutex<BTreeMap<(Bug, CallSite), String>>> = ProcessLocal::new();
    let Some(process) = Process::get_if_open().filter(|_| is_enabled()) else {
        return;
    };
    call::return_errno("--check", || {
        let mut sites = SITES.get(process).lock();
        let is_new_bug = sites.keys().all(|&(known, _)| known != bug);
        if sites.contains_key(&(bug, site)) || sites.len() >= MAX_REPORTS && !is_new_bug {
            return Ok(());
        }
        let description = site.to_string();
        if !(sites.iter()).any(|(&(known, _), text)| known == bug && *text == description) {
            (process.rnic.activity()).inspect(|activity| activity.count_finding());
            let text = format!("rnic: check: {}: {details}\n", bug.title());
            let _ = std::io::stderr().write_all(text.as_bytes());
        }
        sites.insert((bug, site), description);
        Ok(())
    });
}
