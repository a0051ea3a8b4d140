//! `[management]`: access control for management queries.

use ipnet::IpNet;
use serde::Deserialize;

use crate::value;

/// The `[management]` section.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ManagementConfig {
    /// The source networks from which queries are accepted.
    #[serde(deserialize_with = "value::deserialize_list")]
    pub allow: Vec<IpNet>,
}
