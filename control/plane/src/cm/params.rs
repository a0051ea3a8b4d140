//! Converts between the protocol's connection parameters and MPA's.

use rnic_config::Config;
use rnic_iwarp::{Extensions, MAX_PRIVATE_DATA, MpaParams, PeerMpaParams};
use rnic_protocol::{Failure, Limits, Params, PeerParams, Result};
use rnic_shard::CloseReason;

use rnic_protocol::checks::require;

/// The configured values of the parameters that an application or a peer leaves out.
pub(super) struct ParamDefaults {
    mpa: MpaParams,
    max_ird: u16,
    max_ord: u16,
}

impl ParamDefaults {
    pub fn new(config: &Config) -> Self {
        Self {
            mpa: MpaParams {
                revision: config.mpa.revision,
                crc: config.mpa.crc,
                markers: config.mpa.markers,
                peer_to_peer: config.mpa.peer_to_peer,
                ..MpaParams::default()
            },
            max_ird: config.rdma.max_ird,
            max_ord: config.rdma.max_ord,
        }
    }

    pub fn mpa(&self) -> &MpaParams {
        &self.mpa
    }

    /// Validates an application's `params`, and clamps IRD and ORD to its `limits`.
    /// Shared memory needs no CRC, so if `is_local` there is none unless `params` requests it.
    pub fn to_mpa_params(
        &self,
        params: Params,
        limits: &Limits,
        is_local: bool,
    ) -> Result<MpaParams> {
        check_private_data(&params.private_data)?;
        if let Some(revision) = params.revision {
            require(
                matches!(revision, 1 | 2),
                format_args!("the MPA revision is {revision}, expected 1 or 2"),
            )?;
        }
        Ok(MpaParams {
            revision: params.revision.unwrap_or(self.mpa.revision),
            crc: params.crc.unwrap_or(self.mpa.crc && !is_local),
            markers: params.markers.unwrap_or(self.mpa.markers),
            peer_to_peer: params.peer_to_peer.unwrap_or(self.mpa.peer_to_peer),
            ird: params.ird.min(limits.ird),
            ord: params.ord.min(limits.ord),
            private_data: params.private_data,
            traffic_class: params.traffic_class,
            extensions: Extensions {
                has_infinite_rnr_retry: params.infinite_rnr_retry,
                requests_acks: params.acknowledged,
            },
            ..MpaParams::default()
        })
    }

    pub fn to_peer_params(&self, peer: PeerMpaParams) -> PeerParams {
        PeerParams {
            private_data: peer.private_data,
            ird: peer.ird.unwrap_or(self.max_ord),
            ord: peer.ord.unwrap_or(self.max_ird),
            crc: peer.crc,
            markers: peer.markers,
            revision: peer.revision,
            peer_to_peer: peer.peer_to_peer,
        }
    }

    /// Converts the close reason of a connection that was never established.
    pub fn to_failure(&self, reason: CloseReason) -> Failure {
        match reason {
            CloseReason::Refused => Failure::Refused,
            CloseReason::Rejected(peer) => Failure::Rejected(self.to_peer_params(peer)),
            CloseReason::Unreachable => Failure::Unreachable,
            CloseReason::SetupTimeout => Failure::TimedOut,
            other => Failure::Other(other.to_string()),
        }
    }
}

pub(super) fn check_private_data(bytes: &[u8]) -> Result<()> {
    let len = bytes.len();
    require(
        len <= MAX_PRIVATE_DATA,
        format_args!("private data of {len} bytes exceeds the limit of {MAX_PRIVATE_DATA}"),
    )
}
