//! The Prometheus exporter: serves the statistics over HTTP, in the text format.

use std::net::SocketAddr;

use anyhow::{Result, anyhow};
use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry, TEXT_FORMAT, TextEncoder};
use rnic_api::raw::{Rnic, Statistics};
use tiny_http::{Header, Response, Server};

/// Starts a thread that serves `/metrics` on `listen` until the process exits.
pub fn start_exporter(rnic: Rnic, listen: SocketAddr) -> Result<()> {
    let server = Server::http(listen)
        .map_err(|error| anyhow!("metrics.listen: cannot listen on {listen}: {error}"))?;
    let content_type = Header::from_bytes("Content-Type", TEXT_FORMAT)
        .map_err(|()| anyhow!("invalid Content-Type header"))?;
    let build_response = move |url: &str| match (url.split('?').next(), || {
        encode_statistics(&rnic.statistics()?)
    }) {
        (Some("/metrics"), encode) => match encode() {
            Ok(text) => Response::from_string(text).with_header(content_type.clone()),
            Err(error) => Response::from_string(error.to_string()).with_status_code(503),
        },
        _ => Response::from_string("see /metrics\n").with_status_code(404),
    };
    std::thread::Builder::new()
        .name("rnic-metrics".into())
        .spawn(move || {
            for request in server.incoming_requests() {
                let response = build_response(request.url());
                // This fails if the client has disconnected.
                let _ = request.respond(response);
            }
        })?;
    Ok(())
}

fn encode_statistics(statistics: &Statistics) -> Result<String> {
    let registry = Registry::new_custom(Some("rnic".into()), None)?;
    let register_counter = |name, help, labels: &[&str]| {
        let family = IntCounterVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(family.clone())).map(|()| family)
    };
    let register_gauge = |name, help, labels: &[&str]| {
        let family = IntGaugeVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(family.clone())).map(|()| family)
    };

    register_gauge("uptime_seconds", "Time since the RNIC started.", &[])?
        .with_label_values::<&str>(&[])
        .set(statistics.uptime.as_secs() as i64);
    if let Some(port) = &statistics.port {
        register_gauge("link_up", "Whether the port's link is up.", &["kind"])?
            .with_label_values(&[&port.kind])
            .set(port.link_up.into());
        let events = register_counter(
            "port_events_total",
            "The device's packet, byte and error counters.",
            &["event"],
        )?;
        port.counters
            .iter()
            .for_each(|(name, &count)| events.with_label_values(&[name]).inc_by(count));
    }

    let connections = register_gauge("connections", "Connections in any state.", &["shard"])?;
    let messages = register_counter(
        "messages_total",
        "RDMA messages sent and received.",
        &["shard", "direction", "kind"],
    )?;
    let payload = register_counter(
        "payload_bytes_total",
        "Payload bytes of RDMA messages.",
        &["shard", "direction"],
    )?;
    let link = register_counter(
        "link_events_total",
        "Link layer frame and byte counters.",
        &["shard", "event"],
    )?;
    let drops = register_counter(
        "drops_total",
        "Dropped frames and TCP segments.",
        &["shard", "cause"],
    )?;
    let retransmissions = register_counter(
        "retransmissions_total",
        "TCP retransmissions.",
        &["shard", "cause"],
    )?;
    let close_reasons = register_counter(
        "connection_endings_total",
        "Closed connections, by close reason.",
        &["shard", "cause"],
    )?;
    for shard in &statistics.shards {
        let index = &*shard.index.to_string();
        connections
            .with_label_values(&[index])
            .set(shard.connections as i64);
        for (direction, traffic) in [("in", shard.engine.received), ("out", shard.engine.sent)] {
            payload
                .with_label_values(&[index, direction])
                .inc_by(traffic.payload_bytes);
            for (kind, count) in traffic.by_kind() {
                messages
                    .with_label_values(&[index, direction, kind])
                    .inc_by(count);
            }
        }
        let labeled_counters = [
            (&link, &shard.link),
            (&drops, &shard.drops),
            (&retransmissions, &shard.retransmissions),
            (&close_reasons, &shard.endings),
        ];
        for (family, counters) in labeled_counters {
            counters
                .iter()
                .for_each(|(name, &count)| family.with_label_values(&[index, name]).inc_by(count));
        }
    }

    let objects = register_gauge(
        "application_objects",
        "QPs, CQs, SRQs, MRs and MWs of an application.",
        &["application", "name", "kind"],
    )?;
    let registered = register_gauge(
        "application_registered_bytes",
        "Total length of an application's MRs.",
        &["application", "name"],
    )?;
    for app in &statistics.applications {
        let (id, name) = (&*app.id.to_string(), &*app.name);
        registered
            .with_label_values(&[id, name])
            .set(app.region_bytes as i64);
        for (kind, count) in [
            ("qp", app.qps),
            ("cq", app.cqs),
            ("srq", app.srqs),
            ("region", app.regions),
            ("window", app.windows),
        ] {
            objects
                .with_label_values(&[id, name, kind])
                .set(count as i64);
        }
    }
    Ok(TextEncoder::new().encode_to_string(&registry.gather())?)
}
