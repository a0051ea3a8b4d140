//! The load generator: one thread that posts work requests, polls the CQ and records latencies.
//!
//! [`Generator::start`] opens the idle connections. Each [`Generator::measure`] opens the active
//! connections, runs a warmup phase and a measurement phase, and closes them. A phase starts and
//! ends with no operation in flight, so its operation count and its duration cover the same work.

mod connector;
mod cycles;
mod flow;
mod idle;
mod meter;
mod phase;
mod progress;
mod slots;
mod source;
mod traffic;
mod transfer;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use nix::sys::resource::{UsageWho, getrusage};
use rnic_api::raw::Rnic;

use self::connector::Connector;
use self::cycles::ConnectionCycles;
use self::idle::IdleConnections;
use self::meter::Limits;
use self::phase::Phase;
use self::source::OperationSource;
use self::traffic::Traffic;
use crate::options::{Op, Options};
use crate::report::{Report, ResourceUsage};
use crate::target::PollCallback;
use crate::workload::Workload;

/// The RNIC that the generator uses, and the environment of the generator's thread.
pub struct Host {
    /// An embedded or attached RNIC.
    pub rnic: Rnic,
    /// The poll callbacks of a target that runs on the generator's thread.
    pub poll_callbacks: Vec<PollCallback>,
    /// Whether other threads may share this CPU. If so, the generator yields after empty polls.
    pub shares_cpu: bool,
    /// When this is set, the generator starts no more operations.
    pub stop: Arc<AtomicBool>,
}

/// Generates load on one target.
pub struct Generator<'a> {
    options: Options,
    idle: IdleConnections,
    idle_setup_time: Duration,
    connector: Connector<'a>,
}

impl<'a> Generator<'a> {
    /// Validates `options` for every message size, without allocating any resource.
    pub fn validate_options(options: &Options) -> Result<()> {
        let validate = |size| Workload::new(options, size).map(drop);
        options.list_sizes().into_iter().try_for_each(validate)
    }

    /// Waits for the link and opens the idle connections.
    pub fn start(host: &'a mut Host, options: &Options) -> Result<Self> {
        let mut connector = Connector::new(host, options)?;
        let start = Instant::now();
        let mut idle = IdleConnections::connect(&mut connector, options)?;
        let idle_setup_time = start.elapsed();
        if options.exercise_idle {
            idle.exercise(&mut connector)?;
        }
        Ok(Self {
            options: options.clone(),
            idle,
            idle_setup_time,
            connector,
        })
    }

    /// Measures messages of `size` bytes. An error after connection setup is returned in
    /// [`Report::error`].
    pub fn measure(&mut self, size: usize) -> Result<Report> {
        let workload = Workload::new(&self.options, size)?;
        if workload.op == Op::Connect {
            let cycles = ConnectionCycles::new(&self.connector, workload)?;
            self.measure_source(cycles, workload)
        } else {
            let (traffic, workload) = self.connect_traffic(workload)?;
            self.measure_source(traffic, workload)
        }
    }

    /// Connects `workload`, and returns it as adapted to the target's `per_stream_limit`.
    fn connect_traffic(&mut self, workload: Workload) -> Result<(Traffic, Workload)> {
        let traffic = Traffic::connect(&mut self.connector, workload)?;
        let limit = self.connector.per_stream_limit;
        let Some(limit) = limit.filter(|_| workload.op.needs_receive()) else {
            return Ok((traffic, workload));
        };
        if workload.depth > limit {
            tracing::warn!(
                "--depth {} exceeds the target's per_stream_limit of {limit}, so it may terminate \
                 the connection",
                workload.depth
            );
        }
        if workload.echo || self.options.echo.is_some() {
            return Ok((traffic, workload));
        }
        // The target's RNIC can respond to a Read before the target has reposted the receive WQEs
        // of earlier Sends. Only an echo proves that their credit has been returned.
        drop(traffic);
        self.options.echo = Some(true);
        self.connect_traffic(Workload::new(&self.options, workload.size)?)
    }

    fn measure_source(
        &mut self,
        mut source: impl OperationSource,
        workload: Workload,
    ) -> Result<Report> {
        let options = &self.options;
        let connector = &mut self.connector;
        let probe = options
            .probe
            .then(|| Traffic::connect(connector, workload.derive_probe()));
        let mut probe = probe.transpose()?;
        let limits = Limits {
            time: options.time_limit(),
            count: options.count,
            rate: options.rate,
        };
        let mut run_phase = |name, limits| {
            let mut phase = Phase::new(name, &workload, limits);
            let error = phase.run(connector, &mut source, probe.as_mut()).err();
            (phase, error)
        };
        let time = Some(options.warmup);
        let (_, warmup_error) = run_phase("warming up", Limits { time, ..limits });
        let started = SystemTime::now();
        let (phase, error) = match warmup_error {
            Some(error) => (Phase::new("", &workload, limits), Some(error)),
            None => run_phase("measuring", limits),
        };

        let Phase {
            meter, probe_meter, ..
        } = phase;
        let resource_usage = source.resource_usage();
        Ok(Report {
            workload,
            connections: workload.connections as usize
                + self.idle.len()
                + usize::from(options.probe),
            rate: options.rate,
            resource_usage: ResourceUsage {
                setup_time: resource_usage.setup_time + self.idle_setup_time,
                max_rss_kib: getrusage(UsageWho::RUSAGE_SELF)?.max_rss() as u64,
                ..resource_usage
            },
            started,
            elapsed: meter.elapsed(),
            unsent_count: meter.unsent_count(),
            latency: meter.latency,
            probe: options.probe.then_some(probe_meter.latency),
            error,
        })
    }
}
