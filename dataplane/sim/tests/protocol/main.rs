//! Protocol tests, from the viewpoints of a peer on the wire and of an application.
//! `docs/conformance.md` maps RFC sections to these modules.

mod atomics;
mod datagram;
mod ddp;
mod ddp_reordering;
mod delivery;
mod extensions;
mod foreign_memory;
mod framing;
mod ird_accounting;
mod limits;
mod local;
mod model;
mod out_of_band;
mod out_of_order_placement;
mod preemption;
mod rdmap;
mod security;
mod setup;
mod siw_captures;
mod srq_exhaustion;
mod support;
mod traffic_class;
mod verbs;
mod word_atomicity;
