//! The names and contents of the device files, in the formats of Linux's `sysfs-class-infiniband`.

use std::cell::OnceCell;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use crate::device::{self, DEVICE_DIRECTORY, NAME, NODE_NAME, PKEY, PORT, VERBS_DIRECTORY};
use crate::process::Process;
use crate::sys::*;
use crate::{gid, interfaces, query};
use rnic_api::raw::ShardReport;

/// The version of the kernel's interface that every current libibverbs requires.
const UVERBS_ABI_VERSION: &str = "6";

pub struct DeviceFile {
    pub path: PathBuf,
    pub contents: Contents,
}

pub enum Contents {
    Directory,
    /// A character device.
    Node,
    Text(String),
    Live(Formatter),
}

/// Returns the text of a file that depends on the running RNIC, or `None` if this user may not read it.
type Formatter = fn(&LiveState) -> Option<String>;

/// Queries the RNIC at most once for each kind of value.
pub struct LiveState<'a> {
    process: &'a Process,
    port: OnceCell<ibv_port_attr>,
    shards: OnceCell<Option<Vec<ShardReport>>>,
}

impl<'a> LiveState<'a> {
    pub fn new(process: &'a Process) -> Self {
        Self {
            process,
            port: OnceCell::new(),
            shards: OnceCell::new(),
        }
    }

    fn get_port(&self) -> &ibv_port_attr {
        (self.port).get_or_init(|| query::get_port_attributes(self.process))
    }

    fn format_guid(&self) -> Option<String> {
        Some(format_groups(
            &self.process.rnic.device().guid.to_be_bytes(),
        ))
    }

    /// Formats the sum of a counter over all shards, in multiples of `unit`.
    fn format_counter(&self, unit: u64, get_counter: fn(&ShardReport) -> u64) -> Option<String> {
        let query_shards = || Some(self.process.rnic.statistics().ok()?.shards);
        let shards = self.shards.get_or_init(query_shards).as_ref()?;
        let sum = shards.iter().map(get_counter).fold(0, u64::wrapping_add);
        Some((sum / unit).to_string())
    }
}

/// Formats a GUID or a GID as groups of four hexadecimal digits.
fn format_groups(bytes: &[u8]) -> String {
    let groups = (bytes.chunks(2)).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]));
    groups.collect::<Vec<_>>().join(":")
}

/// The files of the port's directory that change, or that the RNIC chooses.
#[rustfmt::skip]
const LIVE_PORT_FILES: &[(&str, Formatter)] = &[
    ("state", |live| Some(match live.get_port().state {
        IBV_PORT_ACTIVE => "4: ACTIVE".into(),
        _ => "1: DOWN".into(),
    })),
    ("phys_state", |live| Some(match live.get_port().phys_state {
        query::LINK_UP => "5: LinkUp".into(),
        _ => "3: Disabled".into(),
    })),
    ("lid", |live| Some(format!("{:#x}", live.get_port().lid))),
    ("cap_mask", |live| Some(format!("{:#010x}", live.get_port().port_cap_flags))),
    // InfiniBand counts data in units of four bytes.
    ("counters/port_xmit_data", |live| live.format_counter(4, |shard| shard.engine.sent.payload_bytes)),
    ("counters/port_rcv_data", |live| live.format_counter(4, |shard| shard.engine.received.payload_bytes)),
    ("counters/port_xmit_packets", |live| live.format_counter(1, |shard| shard.engine.sent.fpdus + shard.engine.sent.datagrams)),
    ("counters/port_rcv_packets", |live| live.format_counter(1, |shard| shard.engine.received.fpdus + shard.engine.received.datagrams)),
];

/// Returns every file of a device whose GID table has `addresses`.
pub fn list_files(addresses: &[IpAddr]) -> Vec<DeviceFile> {
    let mut files = Vec::new();
    let mut add_file = |directory: &Path, name: &str, contents| {
        let path = directory.join(name);
        files.push(DeviceFile { path, contents });
    };
    let to_text = |text: &str| Contents::Text(text.into());

    for name in [NODE_NAME, "rdma_cm"] {
        add_file(Path::new("/dev/infiniband"), name, Contents::Node);
    }
    let verbs = Path::new(VERBS_DIRECTORY);
    add_file(verbs, "ibdev", to_text(&NAME.to_string_lossy()));
    let class = verbs.parent().unwrap_or(verbs);
    add_file(class, "abi_version", to_text(UVERBS_ABI_VERSION));

    let device = Path::new(DEVICE_DIRECTORY);
    let node_type = if device::is_roce() {
        "1: CA"
    } else {
        "4: RNIC"
    };
    add_file(device, "node_type", to_text(node_type));
    add_file(device, "node_desc", to_text("rnic"));
    add_file(device, "fw_ver", to_text(env!("CARGO_PKG_VERSION")));
    for name in ["node_guid", "sys_image_guid"] {
        add_file(device, name, Contents::Live(|live| live.format_guid()));
    }
    add_file(device, "device/numa_node", to_text("-1"));

    let port = &device.join(format!("ports/{PORT}"));
    for (name, text) in [
        ("link_layer", "Ethernet"),
        ("rate", query::PORT_RATE),
        ("lid_mask_count", "0"),
        ("sm_lid", "0x0"),
        ("sm_sl", "0"),
        ("pkeys/0", &format!("{PKEY:#x}")),
    ] {
        add_file(port, name, to_text(text));
    }
    for &(name, format) in LIVE_PORT_FILES {
        add_file(port, name, Contents::Live(format));
    }
    for (index, &address) in addresses.iter().enumerate() {
        // SAFETY: both members of the union are 16 bytes with no padding.
        let gid = format_groups(&unsafe { gid::from_address(address).raw });
        let interface = interfaces::find_interface_name(address);
        let interface = &*interface.to_string_lossy();
        for (directory, text) in [
            ("gids", &*gid),
            ("gid_attrs/types", "RoCE v2"),
            ("gid_attrs/ndevs", interface),
        ] {
            add_file(port, &format!("{directory}/{index}"), to_text(text));
        }
        add_file(&device.join("device/net"), interface, Contents::Directory);
    }
    for index in addresses.len()..gid::get_table_len(addresses.len()) {
        add_file(
            port,
            &format!("gids/{index}"),
            to_text(&format_groups(&[0; 16])),
        );
    }
    files.sort_by(|a, b| a.path.cmp(&b.path));
    files.dedup_by(|a, b| a.path == b.path);
    files
}
