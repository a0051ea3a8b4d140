//! Safe wrappers of the ethdev control functions.

use std::collections::BTreeSet;
use std::ffi::CString;

use parking_lot::Mutex;
use rnic_dpdk_sys as sys;
use rnic_link::Rss;

use crate::counters::Counters;
use crate::eal::ControlLock;
use crate::error::{Error, Parameter, check_status};
use crate::log;
use crate::profile::{DriverProfile, MacFilter};

static OPEN_PORT_IDS: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());

/// The ethdev port ID of a probed device. Its methods require the control lock.
#[derive(Clone, Copy)]
pub(crate) struct EthDevice(pub u16);

impl EthDevice {
    pub fn probe(profile: &DriverProfile, _: &ControlLock) -> Result<Self, Error> {
        let device_string = &profile.device_string;
        // A string with a NUL becomes empty, which DPDK rejects.
        let [name, c_device_string] = [&profile.name, device_string]
            .map(|text| CString::new(text.as_str()).unwrap_or_default());
        let mut port_id = 0;
        // SAFETY: `name` is a C string, and `port_id` is writable.
        let mut find_port =
            || unsafe { sys::rte_eth_dev_get_port_by_name(name.as_ptr(), &mut port_id) };
        log::take_recent_lines();
        // EAL has already probed a PCI device that was in its arguments.
        if find_port() < 0 {
            check_status(
                // SAFETY: `c_device_string` is a C string.
                unsafe { sys::rte_dev_probe(c_device_string.as_ptr()) },
                &format!("attach {device_string}"),
            )?;
            check_status(
                find_port(),
                &format!("find a network port on {device_string}"),
            )?;
        }
        if !OPEN_PORT_IDS.lock().insert(port_id) {
            let message = format!("{} is already open in this process", profile.name);
            return Err(Error::invalid(Parameter::Device, message));
        }
        Ok(Self(port_id))
    }

    pub fn get_info(self, _: &ControlLock) -> Result<sys::rte_eth_dev_info, Error> {
        let mut info = sys::rte_eth_dev_info::default();
        check_status(
            // SAFETY: `info` is writable.
            unsafe { sys::rte_eth_dev_info_get(self.0, &mut info) },
            "query the port",
        )?;
        Ok(info)
    }

    /// Makes the device receive frames for `mac`, or for its own address if that is `None`, and all
    /// multicast frames if `receives_multicast`. Returns the address, and whether promiscuous mode
    /// was enabled.
    pub fn set_rx_filter(
        self,
        filter: MacFilter,
        mac: Option<[u8; 6]>,
        receives_multicast: bool,
        _: &ControlLock,
    ) -> Result<([u8; 6], bool), Error> {
        let mut device_mac = sys::rte_ether_addr::default();
        check_status(
            // SAFETY: `device_mac` is writable.
            unsafe { sys::rte_eth_macaddr_get(self.0, &mut device_mac) },
            "read the MAC address",
        )?;
        let mut mac = sys::rte_ether_addr {
            addr_bytes: mac.unwrap_or(device_mac.addr_bytes),
        };
        if filter == MacFilter::None {
            return Ok((mac.addr_bytes, false));
        }
        // SAFETY: `mac` is a local, and the control lock is held.
        let is_promiscuous = unsafe {
            let has_unicast = mac.addr_bytes == device_mac.addr_bytes
                || filter == MacFilter::Programmable
                    && sys::rte_eth_dev_default_mac_addr_set(self.0, &mut mac) == 0;
            let has_multicast =
                !receives_multicast || sys::rte_eth_allmulticast_enable(self.0) == 0;
            !(has_unicast && has_multicast) && sys::rte_eth_promiscuous_enable(self.0) == 0
        };
        Ok((mac.addr_bytes, is_promiscuous))
    }

    pub fn disable_promiscuous_mode(self, _: &ControlLock) {
        // SAFETY: the control lock is held.
        unsafe { sys::rte_eth_promiscuous_disable(self.0) };
    }

    /// Returns the RSS key and redirection table, if the driver reports both.
    pub fn get_rss(self, info: &sys::rte_eth_dev_info, _: &ControlLock) -> Option<Rss> {
        const GROUP_SIZE: usize = sys::RTE_ETH_RETA_GROUP_SIZE as usize;
        let entry_count = usize::from(info.reta_size);
        let mut key = vec![0; usize::from(u8::MAX)];
        let mut conf = sys::rte_eth_rss_conf {
            rss_key: key.as_mut_ptr(),
            rss_key_len: info.hash_key_size,
            rss_hf: 0,
        };
        let group = sys::rte_eth_rss_reta_entry64 {
            mask: u64::MAX,
            reta: [0; GROUP_SIZE],
        };
        let mut groups = vec![group; entry_count.div_ceil(GROUP_SIZE)];
        // SAFETY: `key` holds the longest possible key, and `groups` holds `reta_size` entries.
        let is_reported = unsafe {
            sys::rte_eth_dev_rss_hash_conf_get(self.0, &mut conf) == 0
                && sys::rte_eth_dev_rss_reta_query(self.0, groups.as_mut_ptr(), info.reta_size) == 0
        };
        key.truncate(info.hash_key_size.into());
        let table: Vec<u16> = groups
            .iter()
            .flat_map(|group| group.reta)
            .take(entry_count)
            .collect();
        (is_reported && !key.is_empty() && !table.is_empty()).then_some(Rss { key, table })
    }

    /// No queue may be in the driver.
    pub fn start(self, _: &ControlLock) -> Result<(), Error> {
        // SAFETY: the control lock is held, and the link is down, so no queue can enter the driver.
        check_status(unsafe { sys::rte_eth_dev_start(self.0) }, "start the port")
    }

    /// No queue may be in the driver.
    pub fn stop(self, _: &ControlLock) {
        // SAFETY: as in `start`.
        unsafe { sys::rte_eth_dev_stop(self.0) };
    }

    pub fn is_link_up(self, _: &ControlLock) -> bool {
        let mut link = sys::rte_eth_link::default();
        // SAFETY: `link` is writable.
        unsafe { sys::rte_eth_link_get_nowait(self.0, &mut link) == 0 && link.link_status() != 0 }
    }

    /// Returns the counters that the driver maintains.
    pub fn get_counters(self, _: &ControlLock) -> Counters {
        let mut stats = sys::rte_eth_stats::default();
        // SAFETY: `stats` is writable. It stays zero if the driver keeps none.
        unsafe { sys::rte_eth_stats_get(self.0, &mut stats) };
        Counters {
            rx_missed: stats.imissed,
            rx_errors: stats.ierrors,
            rx_no_buffer: stats.rx_nombuf,
            tx_errors: stats.oerrors,
            ..Counters::default()
        }
    }

    /// Stops, closes and removes the device, which no queue may use again. `after_close` runs just
    /// before the removal.
    pub fn remove(self, control: &ControlLock, after_close: impl FnOnce()) {
        let info = self.get_info(control);
        OPEN_PORT_IDS.lock().remove(&self.0);
        // SAFETY: the control lock is held, and `info.device` lives until it is removed.
        unsafe {
            self.stop(control);
            sys::rte_eth_dev_close(self.0);
            after_close();
            if let Ok(info) = info {
                sys::rte_dev_remove(info.device);
            }
        }
    }
}
