//! The files that identify an application's XRC domains.

use std::collections::BTreeMap;

use rnic_protocol::Result;
use rnic_protocol::checks::require;
use rnic_queues::PdId;

/// A device number and an inode number.
pub(crate) type FileId = (u64, u64);

/// Each domain is a PD, and has at most one file.
#[derive(Default)]
pub(super) struct XrcFiles {
    files: BTreeMap<PdId, FileId>,
    /// A file has two domains if one is being destroyed while the next is created.
    domain_counts: BTreeMap<FileId, usize>,
}

impl XrcFiles {
    pub fn contains(&self, file: FileId) -> bool {
        self.domain_counts.contains_key(&file)
    }

    pub fn insert(&mut self, domain: PdId, file: FileId) -> Result<()> {
        require(
            !self.files.contains_key(&domain),
            format_args!("XRC domain {domain} already has a file"),
        )?;
        self.files.insert(domain, file);
        *self.domain_counts.entry(file).or_default() += 1;
        Ok(())
    }

    pub fn remove(&mut self, domain: PdId) {
        if let Some(file) = self.files.remove(&domain)
            && let Some(count @ 2..) = self.domain_counts.remove(&file)
        {
            self.domain_counts.insert(file, count - 1);
        }
    }
}
