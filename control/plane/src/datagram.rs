//! UD QPs: their numbers, the links between their shards, and their multicast groups.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use rand::RngExt;
use rnic_link::Capture;
use rnic_protocol::checks::{check_quota, require};
use rnic_protocol::{
    Error, ErrorKind, LocalCommand, MAX_MULTICAST_ATTACHMENTS, QpInitAttributes, Reply, Result,
};
use rnic_queues::{AppId, QpId, QpType, RingEnd, SharedMemory, Side, create_wakeup_pair};
use rnic_roce::packet;
use rnic_shard::{Command, DatagramCommand, DatagramEvent, LinkPeer, PeerId, QpPrefix};

use crate::call::CallStatus;
use crate::cm::CmContext;
use crate::shards::{GATEWAY_SHARD, ShardId};

/// An application that has created a UD QP.
struct DatagramApp {
    peer: LinkPeer,
    has_gateway_link: bool,
    /// The applications, itself included, that it has or has had a link to.
    linked_apps: BTreeSet<AppId>,
    /// Those of them whose link it has reported as failed. Each gets only one command for that.
    failed_apps: BTreeSet<AppId>,
    attachments: BTreeSet<(QpId, IpAddr)>,
}

#[derive(Default)]
pub(crate) struct DatagramManager {
    apps: BTreeMap<AppId, DatagramApp>,
    owners: BTreeMap<QpPrefix, AppId>,
}

impl DatagramManager {
    /// Creates a UD QP, whose number has the application's prefix, and links a local shard to the gateway.
    pub fn create_qp(
        &mut self,
        cx: &mut CmContext,
        app: AppId,
        attributes: &QpInitAttributes,
    ) -> Result<Reply> {
        let prefix = match self.apps.get(&app) {
            Some(record) => record.peer.prefix,
            None => self.insert_app(cx, app)?,
        };
        if let Some(record) = self.apps.get_mut(&app)
            && !record.has_gateway_link
            && cx.shards.has_local(app)
        {
            link_to_gateway(cx, app, record.peer)?;
            record.has_gateway_link = true;
        }
        let start = cx.ids.rng().random_range(0..QpPrefix::QP_COUNT);
        let mut numbers = (start..start + QpPrefix::QP_COUNT).map(|index| prefix.to_qp(index));
        let id = numbers
            .find(|&id| cx.objects.get_qp(id).is_none())
            .ok_or_else(|| {
                let message = format_args!(
                    "the application has used all of its {} UD QP numbers",
                    QpPrefix::QP_COUNT
                );
                Error::new(ErrorKind::Quota, message)
            })?;
        cx.objects.insert_qp(app, id, attributes)
    }

    /// Allocates the prefix of `app`.
    fn insert_app(&mut self, cx: &mut CmContext, app: AppId) -> Result<QpPrefix> {
        let all = QpPrefix::APPLICATIONS;
        let start = cx.ids.rng().random_range(all.clone());
        let mut prefixes = (start..all.end).chain(all.start..start).map(QpPrefix);
        let prefix = prefixes
            .find(|prefix| !self.owners.contains_key(prefix))
            .ok_or_else(|| {
                let message = format_args!(
                    "the RNIC has reached its limit of {} applications with UD QPs",
                    all.len()
                );
                Error::new(ErrorKind::Quota, message)
            })?;
        let is_privileged = cx.objects.get_app(app)?.is_owner();
        let peer = LinkPeer {
            prefix,
            is_privileged,
        };
        cx.host.open_datagrams(cx.shards, app)?;
        cx.shards.enable_datagrams();
        (cx.shards).send_to_gateway(DatagramCommand::SetExposed(prefix, cx.host.has_access(app)));
        self.owners.insert(prefix, app);
        let (linked_apps, failed_apps, attachments) = Default::default();
        self.apps.insert(
            app,
            DatagramApp {
                peer,
                has_gateway_link: false,
                linked_apps,
                failed_apps,
                attachments,
            },
        );
        Ok(prefix)
    }

    /// Attaches a QP to a multicast group, unless it is attached already.
    pub fn attach_qp(
        &mut self,
        cx: &mut CmContext,
        app: AppId,
        qp: QpId,
        group: IpAddr,
    ) -> Result<CallStatus> {
        let (group, qp_type) = (
            group.to_canonical(),
            cx.objects.get_owned_qp(app, qp)?.spec().qp_type,
        );
        require(
            group.is_multicast(),
            format_args!("{group} is not a multicast address"),
        )?;
        let record = self
            .apps
            .get_mut(&app)
            .filter(|_| qp_type == QpType::Ud)
            .ok_or_else(|| {
                Error::invalid(format_args!(
                    "QP {qp} has the type {qp_type}, but multicast needs UD"
                ))
            })?;
        if !record.attachments.contains(&(qp, group)) {
            check_quota(
                "multicast attachments",
                record.attachments.len(),
                MAX_MULTICAST_ATTACHMENTS,
            )?;
            cx.host.join_group(app, group)?;
            record.attachments.insert((qp, group));
            cx.shards
                .send_to_gateway(DatagramCommand::Attach(group, qp));
        }
        Ok(CallStatus::finish_after_shard(
            cx.shards,
            Some(GATEWAY_SHARD),
        ))
    }

    pub fn detach_qp(
        &mut self,
        cx: &mut CmContext,
        app: AppId,
        qp: QpId,
        group: IpAddr,
    ) -> Result<CallStatus> {
        let group = group.to_canonical();
        let was_attached =
            (self.apps.get_mut(&app)).is_some_and(|record| record.attachments.remove(&(qp, group)));
        require(
            was_attached,
            format_args!("QP {qp} is not attached to {group}"),
        )?;
        remove_attachment(cx, app, qp, group);
        Ok(CallStatus::finish_after_shard(
            cx.shards,
            Some(GATEWAY_SHARD),
        ))
    }

    /// Detaches a QP that is being destroyed from its multicast groups.
    pub fn remove_qp(&mut self, cx: &mut CmContext, app: AppId, qp: QpId) {
        let first_group = IpAddr::from([0; 4]);
        if let Some(record) = self.apps.get_mut(&app) {
            let range = (qp, first_group)..(QpId(qp.0 + 1), first_group);
            for (qp, group) in record.attachments.extract_if(range, |_| true) {
                remove_attachment(cx, app, qp, group);
            }
        }
    }

    /// Closes the links of a closed session. The datagrams that it has written are still delivered.
    pub fn remove_app(&mut self, cx: &mut CmContext, app: AppId) {
        let Some(record) = self.apps.remove(&app) else {
            return;
        };
        let prefix = record.peer.prefix;
        self.owners.remove(&prefix);
        for (qp, group) in record.attachments {
            remove_attachment(cx, app, qp, group);
        }
        cx.shards
            .send_to_gateway(DatagramCommand::CloseLinks(prefix));
        for peer_app in record.linked_apps {
            if let Some(peer) = self.apps.get_mut(&peer_app) {
                peer.linked_apps.remove(&app);
                peer.failed_apps.remove(&app);
                send_to_local(cx, peer_app, DatagramCommand::CloseLinks(prefix));
            }
        }
    }

    /// Handles an event of the local shard of `app`. It is untrusted input.
    pub fn handle_local_event(
        &mut self,
        cx: &mut CmContext,
        app: AppId,
        event: DatagramEvent,
        capture: Option<&Capture>,
    ) {
        let Some(record) = self.apps.get_mut(&app) else {
            return;
        };
        let own_prefix = record.peer.prefix;
        match event {
            DatagramEvent::RouteNeeded(prefix) if prefix != QpPrefix::GATEWAY => {
                // The gateway reaches every QP, and counts the datagrams for QPs that do not exist.
                if self.try_link(cx, app, prefix).is_none() {
                    send_to_local(cx, app, DatagramCommand::UseGateway(prefix));
                }
            }
            DatagramEvent::LinkFailed(QpPrefix::GATEWAY) if record.has_gateway_link => {
                record.has_gateway_link = false;
                cx.shards
                    .send_to_gateway(DatagramCommand::CloseLinks(own_prefix));
            }
            DatagramEvent::LinkFailed(prefix)
                if let Some(&peer_app) = self.owners.get(&prefix)
                    && record.linked_apps.contains(&peer_app)
                    && !record.failed_apps.contains(&peer_app) =>
            {
                record.failed_apps.insert(peer_app);
                send_to_local(cx, app, DatagramCommand::UseGateway(prefix));
                send_to_local(cx, peer_app, DatagramCommand::UseGateway(own_prefix));
            }
            DatagramEvent::QpFailed(qp, error) if let Ok(qp) = cx.objects.get_owned_qp(app, qp) => {
                qp.set_error(Some(error.to_string()));
            }
            DatagramEvent::Captured(header, payload)
                if let Some(capture) = capture
                    && QpPrefix::from_qp(header.source_qp) == own_prefix
                    && header.is_valid()
                    && payload.len() <= rnic_roce::MAX_PAYLOAD_LEN =>
            {
                let len = packet::get_len(&header, payload.len());
                capture.record_packet(cx.now, header.source, len, |ip| {
                    packet::encode(&header, &payload, ip)
                });
            }
            _ => {}
        }
    }

    /// Links `app` to the owner of `prefix`, unless they have been linked before.
    fn try_link(&mut self, cx: &mut CmContext, app: AppId, prefix: QpPrefix) -> Option<()> {
        let peer_app = *self
            .owners
            .get(&prefix)
            .filter(|&&owner| cx.shards.has_local(owner))?;
        if self.apps[&app].linked_apps.contains(&peer_app) {
            return Some(());
        }
        let memfd = SharedMemory::create_memfd(RingEnd::MEMORY_LEN).ok()?;
        let (sockets, pair) = (create_wakeup_pair().ok()?, cx.ids.allocate_serial());
        for (side, app, peer_app, descriptors) in [
            (
                Side::First,
                app,
                peer_app,
                vec![memfd.try_clone().ok()?, sockets.0.into()],
            ),
            (Side::Second, peer_app, app, vec![memfd, sockets.1.into()]),
        ] {
            let command =
                LocalCommand::AddDatagramLink(PeerId { pair, side }, self.apps[&peer_app].peer);
            cx.shards.send_local(app, command, descriptors);
            self.apps.get_mut(&app)?.linked_apps.insert(peer_app);
        }
        Some(())
    }
}

fn remove_attachment(cx: &mut CmContext, app: AppId, qp: QpId, group: IpAddr) {
    cx.host.leave_group(app, group);
    (cx.shards).send_to_gateway(DatagramCommand::Detach(group, qp));
}

fn send_to_local(cx: &mut CmContext, app: AppId, command: DatagramCommand) {
    cx.shards
        .send(ShardId::Local(app), Command::Datagram(command));
}

fn link_to_gateway(cx: &mut CmContext, app: AppId, peer: LinkPeer) -> io::Result<()> {
    let memfd = SharedMemory::create_memfd(RingEnd::MEMORY_LEN)?;
    let end = RingEnd::map(memfd.try_clone()?, Side::First)?;
    let (gateway_socket, app_socket) = create_wakeup_pair()?;
    let wake = Arc::new(gateway_socket);
    cx.shards.send(
        GATEWAY_SHARD,
        Command::AddDatagramLink(peer, Box::new(end), wake),
    );
    let id = PeerId {
        pair: cx.ids.allocate_serial(),
        side: Side::Second,
    };
    let gateway = LinkPeer {
        prefix: QpPrefix::GATEWAY,
        is_privileged: true,
    };
    let command = LocalCommand::AddDatagramLink(id, gateway);
    cx.shards
        .send_local(app, command, vec![memfd, app_socket.into()]);
    Ok(())
}
