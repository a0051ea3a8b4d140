//! The exception path: forwards traffic that the RNIC does not handle to the kernel, through a tap
//! that shard 0 owns.
//!
//! Frames may have partial checksums or exceed the MTU, and the tap accepts neither, so this module
//! completes checksums and segments packets.

use crate::counters::DropCause;
use crate::device::{DeviceTx, RxChecksum, TxFrame};
use crate::egress::Egress;
use crate::ethernet::{self, Header, Mac, ParsedHeader};
use crate::gso::{ChecksumMode, HeaderTemplate, Segmenter};
use crate::handoff::HandoffAction;
use crate::interface::Interface;
use crate::ip::{self, IpPacket};

pub(crate) enum ExceptionPath {
    None,
    Local(Box<dyn DeviceTx>),
    OnShardZero,
}

impl ExceptionPath {
    #[inline]
    pub fn is_enabled(&self) -> bool {
        !matches!(self, Self::None)
    }

    #[inline]
    pub fn flush(&mut self) -> bool {
        match self {
            Self::Local(tap) => tap.flush(),
            Self::None | Self::OnShardZero => false,
        }
    }

    /// Rebuilds the Ethernet frame in which the verified packet `ip` arrived, and forwards it.
    pub fn forward_packet(
        &mut self,
        interface: &Interface,
        egress: &mut Egress,
        source_mac: Mac,
        ip: &[u8],
    ) {
        let ether_type = match ip.first() {
            Some(0x60..) => ethernet::IPV6,
            _ => ethernet::IPV4,
        };
        let source = ethernet::L2Address {
            mac: source_mac,
            ..interface.l2_address
        };
        let header = source.header(interface.l2_address.mac, ether_type);
        let len = (header.len() + ip.len()).max(ethernet::VLAN_HEADER_LEN);
        let packet_buffer = egress.handoff_mut().reserve_buffer(len).map(|frame| {
            header.write(frame)[..ip.len()].copy_from_slice(ip);
        });
        match packet_buffer.and_then(|()| egress.handoff_mut().take_reserved(len)) {
            Some(mut packet_buffer) => {
                self.forward_frame(
                    egress,
                    interface.mtu,
                    packet_buffer.frame(),
                    RxChecksum::Verified,
                );
                egress.handoff_mut().recycle(packet_buffer);
            }
            None => egress.counters_mut().count_drop(DropCause::KernelFull),
        }
    }

    /// Forwards a frame from the port to the tap, if there is one.
    pub fn forward_frame(
        &mut self,
        egress: &mut Egress,
        mtu: u16,
        frame: &mut [u8],
        checksum_status: RxChecksum,
    ) {
        if !self.is_enabled() {
            return;
        }
        complete_partial_checksum(frame, checksum_status);
        let result = match self {
            Self::Local(tap) => {
                let written = write_to_tap(tap.as_mut(), frame, mtu.into());
                written.map(|()| egress.counters_mut().to_kernel += 1)
            }
            _ => egress
                .handoff_mut()
                .post_copy(0, HandoffAction::Kernel, frame),
        };
        result.unwrap_or_else(|cause| egress.counters_mut().count_drop(cause));
    }
}

/// Computes the TCP or UDP checksum if the sender left it partial. The field of a verified packet
/// may be partial too, or stale after LRO or GRO.
pub(crate) fn complete_partial_checksum(frame: &mut [u8], checksum_status: RxChecksum) {
    if matches!(
        checksum_status,
        RxChecksum::MayBePartial | RxChecksum::Verified
    ) && let Ok(header) = ParsedHeader::parse(frame)
        && let Ok(mut ip) = IpPacket::parse(header.ether_type, &mut frame[header.len..])
        && (checksum_status == RxChecksum::Verified || ip.has_partial_checksum())
    {
        ip.fill_payload_checksum(None);
    }
}

fn write_to_tap(tap: &mut dyn DeviceTx, frame: &mut [u8], mtu: usize) -> Result<(), DropCause> {
    let header = ParsedHeader::parse(frame)?;
    if frame.len() <= header.len + mtu {
        let buffer = tap
            .reserve_buffer(frame.len())
            .ok_or(DropCause::KernelFull)?;
        buffer.copy_from_slice(frame);
        tap.commit(TxFrame::without_offload(frame));
        return Ok(());
    }
    let (ethernet, packet) = frame.split_at_mut(header.len);
    let original = IpPacket::parse(header.ether_type, packet)?;
    if original.protocol() != ip::TCP || original.is_fragment() {
        return Err(DropCause::Unsupported);
    }
    // Verify first: the segments get new checksums, which would hide corruption.
    original.verify(RxChecksum::Unchecked)?;
    let (headers, data) = original
        .bytes
        .split_at(original.header_len + original.tcp_header_len()?);
    let write_headers = |buffer: &mut [u8]| buffer[..headers.len()].copy_from_slice(headers);
    let template = HeaderTemplate::new(&Header::from_bytes(ethernet), headers.len(), write_headers);
    let mss = mtu - headers.len();
    let template = template.ok_or(DropCause::Malformed)?;
    let mut segmenter = Segmenter::new(template, data, mss, ChecksumMode::Software);
    let (count, max_len) = (data.len().div_ceil(mss), segmenter.max_frame_len());
    let sent_count = tap.send_frames(count, max_len, &mut |buffer| segmenter.write_frame(buffer));
    (sent_count == count)
        .then_some(())
        .ok_or(DropCause::KernelFull)
}
