//! Initializes DPDK's EAL once, without changing the application's threads or signal handling.

use std::ffi::{CString, c_char, c_int};
use std::sync::OnceLock;
use std::{io, process, ptr};

use parking_lot::{Mutex, MutexGuard};
use rnic_os::spawn_without_signals;
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::error::{Error, Parameter, check_status};
use crate::log;
use crate::params::{PortKind, PortParams};

/// The address space reserved for DPDK's heap without hugepages. Only touched pages become
/// resident.
const HEAP_MIB: usize = 1024;

/// The options and result of EAL's initialization, which cannot be repeated.
struct EalState {
    process_id: u32,
    uses_hugepages: bool,
    has_pci_bus: bool,
    error: Option<String>,
}

static EAL: OnceLock<EalState> = OnceLock::new();

/// Serializes calls to DPDK's control functions, which are not thread-safe.
pub(crate) type ControlLock = MutexGuard<'static, ()>;

pub(crate) fn lock_control() -> ControlLock {
    static CONTROL: Mutex<()> = Mutex::new(());
    CONTROL.lock()
}

/// Initializes EAL for `params`, or checks that the earlier initialization supports `params`.
pub(crate) fn ensure_initialized(params: &PortParams) -> Result<(), Error> {
    if params.prints_dpdk_log {
        log::enable_stderr();
    }
    let (uses_hugepages, has_pci_bus) = (params.uses_hugepages, params.kind == PortKind::Pci);
    let arguments = build_arguments(params)?;
    let eal = EAL.get_or_init(|| EalState {
        process_id: process::id(),
        uses_hugepages,
        has_pci_bus,
        error: initialize_on_new_thread(arguments).err(),
    });
    let order_error = |parameter, feature| {
        let message = format!("this process's first port had no {feature}; open this port first");
        Err(Error::invalid(parameter, message))
    };
    match &eal.error {
        _ if eal.process_id != process::id() => Err(Error::Forked),
        Some(cause) => Err(Error::Dpdk {
            operation: "start".into(),
            cause: cause.clone(),
        }),
        None if has_pci_bus && !eal.has_pci_bus => order_error(Parameter::Kind, "PCI bus"),
        None if uses_hugepages && !eal.uses_hugepages => {
            order_error(Parameter::Hugepages, "hugepages")
        }
        None => Ok(()),
    }
}

fn build_arguments(params: &PortParams) -> io::Result<String> {
    // A single lcore with the caller's affinity, so that EAL starts no worker threads.
    let affinity = sched_getaffinity(None)?;
    let cpus = (0..CpuSet::MAX_CPU)
        .filter(|&cpu| affinity.is_set(cpu))
        .map(|cpu| cpu.to_string());
    let cpus = cpus.collect::<Vec<_>>().join(",");
    let memory = match params.uses_hugepages {
        true => "--in-memory".to_owned(),
        false => format!("--no-huge --no-shconf -m {HEAP_MIB}"),
    };
    // EAL selects the IOVA mode from the devices that it probes during initialization.
    let bus = match params.kind {
        PortKind::Pci => format!("--allow {}", params.device),
        _ => "--no-pci".to_owned(),
    };
    let level = if params.prints_dpdk_log {
        "info"
    } else {
        "warning"
    };
    Ok(format!(
        "rnic --lcores=0@({cpus}) {memory} {bus} --no-telemetry --log-level=*:{level}"
    ))
}

/// EAL renames and pins the calling thread, and its own threads inherit that thread's signal mask.
fn initialize_on_new_thread(arguments: String) -> Result<(), String> {
    let init = move || {
        // EAL keeps pointers into its arguments.
        let c_strings = arguments
            .split(' ')
            .flat_map(CString::new)
            .map(CString::into_raw);
        let argv: &mut [*mut c_char] = c_strings
            .chain([ptr::null_mut()])
            .collect::<Vec<_>>()
            .leak();
        log::install_callback();
        // SAFETY: `argv` holds `argc` C strings and a null pointer, all of which are leaked.
        let status =
            unsafe { rnic_dpdk_sys::rte_eal_init(argv.len() as c_int - 1, argv.as_mut_ptr()) };
        check_status(status, "start").map_err(|error| match error {
            Error::Dpdk { cause, .. } => cause,
            other => other.to_string(),
        })
    };
    let thread = spawn_without_signals("rnic-eal", init).map_err(|error| error.to_string())?;
    thread
        .join()
        .unwrap_or_else(|_| Err("its thread panicked".into()))
}
