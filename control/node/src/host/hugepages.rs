//! Checks that hugepages are available.

use rnic_config::Error;

use super::files::read_attribute;

pub(super) fn check_available() -> Result<(), Error> {
    let sizes = std::fs::read_dir("/sys/kernel/mm/hugepages")
        .into_iter()
        .flatten()
        .flatten();
    let mut free_counts =
        sizes.filter_map(|size| read_attribute(size.path().join("free_hugepages")));
    if free_counts.any(|count| count != "0") {
        return Ok(());
    }
    Err(Error::at(
        "port.hugepages",
        "no hugepages are free; as root run `dpdk-hugepages.py --pagesize 2M --setup 256M`, which \
         reserves them and mounts hugetlbfs at /dev/hugepages, or set hugepages = false",
    ))
}
