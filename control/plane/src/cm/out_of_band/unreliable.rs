//! UC QPs without a connection. Their sends succeed, as on InfiniBand, and the peer may come later.
//!
//! A shard holds such a QP and drops its messages. Before the next connection, which any shard may
//! get, that shard must have released it.

use std::time::Duration;

use rnic_protocol::QpState;
use rnic_queues::{QpId, QpType};
use rnic_shard::{Command, ConnectionCommand, QpCommand};

use super::{Attempt, MAX_BACKOFF, OutOfBandManager, QpPath, Setup, may_use_dataplane};
use crate::cm::connections::ConnectionTable;
use crate::cm::context::CmContext;
use crate::shards::ShardId;

/// How long the first sends wait for the peer to reach RTR.
pub(super) const SETUP_TIMEOUT: Duration = Duration::from_secs(2);
/// The interval at which a pending release is checked.
const RELEASE_POLL_INTERVAL: Duration = Duration::from_millis(1);

impl OutOfBandManager {
    /// Handles the loss of QP `id`'s established connection. Its shard has retained it.
    pub fn handle_peer_lost(
        &mut self,
        cx: &mut CmContext,
        connections: &mut ConnectionTable,
        id: QpId,
    ) {
        if let (Some(&path), Some(qp)) = (self.qps.get(&id), cx.objects.get_qp(id))
            && qp.spec().qp_type == QpType::Uc
            && !self.setups.contains_key(&id)
        {
            qp.set_error(None);
            self.insert_setup(cx, id, path);
            self.mark_dropping(cx, id);
            // The peer may have been reset and reached RTR again, while this QP could not accept.
            if path.local != path.remote || self.find_waiting_local_peer(id, path).is_some() {
                self.stop_dropping(cx, connections, id);
            }
        }
    }

    /// Returns the peer's setup, if the peer is on this RNIC and waits for QP `id`.
    fn find_waiting_local_peer(&self, id: QpId, path: QpPath) -> Option<&Setup> {
        self.find_path(path.remote_qp, path.local, id)?;
        (self.setups.get(&path.remote_qp)).filter(|_| path.local == path.remote)
    }

    /// Makes a peer on this RNIC keep the messages that it posts after QP `id` has reached RTR.
    pub(super) fn resume_local_peer(
        &mut self,
        cx: &mut CmContext,
        connections: &mut ConnectionTable,
        id: QpId,
        path: QpPath,
    ) {
        if (self.find_waiting_local_peer(id, path))
            .is_some_and(|peer| peer.attempt == Attempt::Dropping)
        {
            self.stop_dropping(cx, connections, path.remote_qp);
        }
    }

    /// Gives a QP whose attempt has failed to a shard that drops its messages.
    pub(super) fn start_dropping(
        &mut self,
        cx: &mut CmContext,
        connections: &mut ConnectionTable,
        id: QpId,
    ) {
        // Binds must execute where the MWs are.
        if (self.qps.get(&id)).is_some_and(|path| !may_use_dataplane(cx, id, path))
            && let Some(qp) = cx.objects.get_qp(id)
            && cx.shards.has_local(qp.spec().app)
        {
            qp.assign_shard(ShardId::Local(qp.spec().app));
        }
        connections.fail_qp(cx, id, QpCommand::MarkPeerUnreachable);
        self.mark_dropping(cx, id);
    }

    /// A peer connects when it reaches RTR. If it is remote, a network failure may have left both
    /// ends waiting, so the QP also repeats its own attempt.
    fn mark_dropping(&mut self, cx: &CmContext, id: QpId) {
        self.replace_attempt(id, Attempt::Dropping);
        if let Some(setup) = self.setups.get_mut(&id) {
            setup.work_since.get_or_insert(cx.now);
            let is_remote = setup.path.local != setup.path.remote;
            self.set_timer(id, is_remote.then(|| cx.now + MAX_BACKOFF));
        }
    }

    /// Has the QP's shard release it. Then accepts the deferred request, or else makes one attempt.
    pub(super) fn stop_dropping(
        &mut self,
        cx: &mut CmContext,
        connections: &mut ConnectionTable,
        id: QpId,
    ) {
        let (Some(setup), Some(qp)) = (self.setups.get_mut(&id), cx.objects.get_qp(id)) else {
            return;
        };
        if qp.state() == QpState::Error {
            return self.end_setup(cx, connections, id);
        }
        // The QP keeps its shard until then, so that a destroy or a reset waits for that shard.
        let barrier = setup.release_barrier.get_or_insert_with(|| {
            if let Some(shard) = qp.shard() {
                (cx.shards).send(shard, Command::Connection(ConnectionCommand::ReleaseQp(id)));
            }
            cx.shards.create_barrier(qp.shard())
        });
        if !cx.shards.have_passed(barrier) {
            return self.set_timer(id, Some(cx.now + RELEASE_POLL_INTERVAL));
        }
        qp.take_shard();
        (setup.attempt, setup.release_barrier, setup.is_last_attempt) = (Attempt::Idle, None, true);
        let request = setup.deferred_request.take();
        self.set_timer(id, None);
        match request.filter(|&conn| connections.contains(conn)) {
            Some(conn) => self.accept(cx, connections, conn, id),
            None => self.queue_attempt(id),
        }
    }
}
