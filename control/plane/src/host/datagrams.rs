//! The kernel's UDP sockets, which are open while an application with access uses datagrams.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv6Addr};

use rnic_protocol::{Error, ErrorKind, Result};
use rnic_queues::AppId;
use rnic_roce::{PortParams, packet::UDP_PORT};
use rnic_shard::{Command, DatagramCommand};

use super::HostNetwork;
use crate::shards::{ShardId, Shards};

#[derive(Default)]
pub(super) struct DatagramState {
    /// The applications that use datagrams, with or without access.
    apps: BTreeSet<AppId>,
    /// The number of them that have access.
    holder_count: usize,
    /// The addresses of the last `DatagramCommand::SetHostAddresses`.
    published_addresses: Vec<IpAddr>,
    /// The number of attachments to each group that the kernel has joined.
    groups: BTreeMap<IpAddr, usize>,
}

impl HostNetwork {
    /// Prepares for the datagrams of `app`, and opens the sockets if it is the first with access.
    pub fn open_datagrams(&mut self, shards: &mut Shards, app: AppId) -> Result<()> {
        let Some(system) = &self.system else {
            return Ok(());
        };
        if self.datagrams.apps.contains(&app) {
            return Ok(());
        }
        let host_addresses = self.list_addresses();
        let addresses = Vec::from_iter(host_addresses.iter().map(|it| it.network.addr()));
        if self.has_access(app) {
            if self.datagrams.holder_count == 0 {
                let bind_addresses = self.list_bind_addresses(Ipv6Addr::UNSPECIFIED.into());
                (system.open_udp(&bind_addresses, self.port_offset)).map_err(|(ip, error)| {
                    self.describe_bind_error("UDP", (ip, UDP_PORT).into(), &error)
                })?;
                shards.send_to_gateway(DatagramCommand::RetainSocket);
            }
            self.datagrams.holder_count += 1;
            let mtu = host_addresses.first().map(|address| address.mtu);
            let params = PortParams::new(addresses.clone(), mtu);
            shards.send_to_gateway(DatagramCommand::SetPortParams(params));
        }
        let state = &mut self.datagrams;
        state.apps.insert(app);
        let has_changed = state.published_addresses != addresses;
        let command = DatagramCommand::SetHostAddresses(addresses.clone());
        for &app in state.apps.iter().filter(|&&it| has_changed || it == app) {
            shards.send(ShardId::Local(app), Command::Datagram(command.clone()));
        }
        shards.send_to_gateway(command);
        state.published_addresses = addresses;
        Ok(())
    }

    pub(super) fn close_datagrams(&mut self, shards: &mut Shards, app: AppId) {
        if self.datagrams.apps.remove(&app) && self.has_access(app) {
            self.datagrams.holder_count -= 1;
            if self.datagrams.holder_count == 0 {
                shards.send_to_gateway(DatagramCommand::ReleaseSocket);
            }
        }
    }

    /// Makes the kernel receive `group` for one more attachment of `app`, if that has access.
    pub fn join_group(&mut self, app: AppId, group: IpAddr) -> Result<()> {
        let Some(system) = self.system.as_ref().filter(|_| self.has_access(app)) else {
            return Ok(());
        };
        let has_version = |it: &super::HostAddress| it.network.addr().is_ipv4() == group.is_ipv4();
        if !self.datagrams.groups.contains_key(&group)
            && let Some(address) = self.list_addresses().into_iter().find(has_version)
        {
            (system.join_group(group, address.interface_index)).map_err(|error| {
                Error::new(
                    ErrorKind::System(error.raw_os_error().unwrap_or_default()),
                    format_args!("the kernel cannot join the multicast group {group}: {error}"),
                )
            })?;
        }
        *self.datagrams.groups.entry(group).or_default() += 1;
        Ok(())
    }

    /// Reverses [`Self::join_group`].
    pub fn leave_group(&mut self, app: AppId, group: IpAddr) {
        if let Some(system) = self.system.as_ref().filter(|_| self.has_access(app))
            && let Some(count) = self.datagrams.groups.get_mut(&group)
        {
            *count -= 1;
            if *count == 0 {
                self.datagrams.groups.remove(&group);
                system.leave_group(group);
            }
        }
    }
}
