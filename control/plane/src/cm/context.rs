//! What the connection manager borrows for the duration of one request or event.

use std::time::Duration;

use crate::failure_log::FailureLog;
use crate::host::HostNetwork;
use crate::ids::IdAllocator;
use crate::objects::ObjectTable;
use crate::shards::Shards;

pub(crate) struct CmContext<'a> {
    pub now: Duration,
    pub ids: &'a mut IdAllocator,
    pub shards: &'a mut Shards,
    pub objects: &'a mut ObjectTable,
    pub host: &'a mut HostNetwork,
    pub failures: &'a mut FailureLog,
}
