//! Access checks on MRs.

use rnic_queues::AccessError::*;

use super::*;

fn write(
    table: &MemoryTable,
    stag: Stag,
    addr: u64,
    len: u64,
    access_context: AccessContext,
) -> Result<usize, AccessError> {
    table
        .resolve(stag, addr, len, Access::REMOTE_WRITE, access_context)
        .map(|span| span.len())
}

#[test] // RFC 5042 §6.2.1
fn bounds_check_is_byte_exact() {
    let (table, _) = create_table(Access::REMOTE_WRITE, None);
    assert_eq!(write(&table, REGION, BASE, 64, CONTEXT), Ok(64));
    assert_eq!(write(&table, REGION, BASE + 64, 0, CONTEXT), Ok(0));
    assert_eq!(
        write(&table, REGION, BASE - 1, 2, CONTEXT),
        Err(BeforeStart { by: 1 })
    );
    assert_eq!(
        write(&table, REGION, BASE + 60, 7, CONTEXT),
        Err(PastEnd { by: 3 })
    );
    assert_eq!(write(&table, REGION, u64::MAX - 3, 8, CONTEXT), Err(Wraps));
    assert_eq!(write(&table, REGION, BASE, u64::MAX, CONTEXT), Err(Wraps));
    let span = table
        .resolve(REGION, BASE, 4, Access::REMOTE_WRITE, CONTEXT)
        .unwrap();
    assert_eq!(span.write(&[1; 5]), Err(PastEnd { by: 1 }));
}

#[test] // RFC 5042 §6.1.1
fn key_pd_qp_and_access_flags_are_checked() {
    let (table, _) = create_table(Access::REMOTE_WRITE, Some(CONTEXT.qp));
    assert_eq!(
        write(&table, Stag(REGION.0 + 1), BASE, 1, CONTEXT),
        Err(InvalidStag)
    );
    assert_eq!(write(&table, Stag(0), BASE, 1, CONTEXT), Err(InvalidStag));
    assert_eq!(write(&table, REGION, BASE, 1, OTHER_PD), Err(WrongDomain));
    assert_eq!(write(&table, REGION, BASE, 1, OTHER_QP), Err(WrongStream));
    for required in [
        Access::REMOTE_READ,
        Access::REMOTE_ATOMIC,
        Access::LOCAL_WRITE,
    ] {
        assert_eq!(
            table.resolve(REGION, BASE, 1, required, CONTEXT).err(),
            Some(Rights)
        );
    }
}

#[test] // RFC 5042 §6.2.2
fn removed_or_replaced_mr_is_evicted_from_cache() {
    let (mut table, _) = create_table(Access::REMOTE_WRITE, None);
    assert!(write(&table, REGION, BASE, 1, CONTEXT).is_ok());
    table.insert(StagEntry::new_mr(
        REGION,
        CONTEXT.pd,
        Memory::zeroed(1),
        BASE,
        Access::REMOTE_WRITE,
        None,
    ));
    assert_eq!(
        write(&table, REGION, BASE, 2, CONTEXT),
        Err(PastEnd { by: 1 })
    );
    table.remove(REGION.index());
    assert_eq!(write(&table, REGION, BASE, 1, CONTEXT), Err(InvalidStag));
}

#[test]
fn colliding_stag_indices_resolve_to_their_own_mr() {
    let mut table = MemoryTable::new();
    let stag = |n: u64| Stag::new((n as u32) << 12, 0);
    for n in 1..100 {
        table.insert(StagEntry::new_mr(
            stag(n),
            CONTEXT.pd,
            Memory::zeroed(n as usize),
            0,
            Access::REMOTE_WRITE,
            None,
        ));
    }
    for n in (1..100).chain(1..100) {
        assert_eq!(
            write(&table, stag(n), 0, 100, CONTEXT),
            Err(PastEnd { by: 100 - n })
        );
    }
}

#[test] // RFC 5040 §8.1.1
fn only_mr_bound_to_one_qp_can_be_invalidated() {
    let (shared, _) = create_table(Access::REMOTE_WRITE, None);
    assert_eq!(
        shared.invalidate(REGION, CONTEXT, Invalidator::Peer),
        Err(CannotInvalidate)
    );
    assert_eq!(
        shared.invalidate(REGION, CONTEXT, Invalidator::Local),
        Err(CannotInvalidate)
    );

    let (local_only, _) = create_table(Access::LOCAL_WRITE, Some(CONTEXT.qp));
    assert_eq!(
        local_only.invalidate(REGION, CONTEXT, Invalidator::Peer),
        Err(Rights)
    );

    let (own, _) = create_table(Access::REMOTE_WRITE, Some(CONTEXT.qp));
    assert_eq!(
        own.invalidate(REGION, OTHER_QP, Invalidator::Peer),
        Err(WrongStream)
    );
    assert_eq!(
        own.invalidate(Stag(REGION.0 + 1), CONTEXT, Invalidator::Local),
        Err(InvalidStag)
    );
    assert_eq!(
        own.check_invalidate(REGION, CONTEXT, Invalidator::Peer),
        Ok(())
    );
    assert_eq!(write(&own, REGION, BASE, 1, CONTEXT), Ok(1));
    assert_eq!(own.invalidate(REGION, CONTEXT, Invalidator::Peer), Ok(()));
    assert_eq!(write(&own, REGION, BASE, 1, CONTEXT), Err(InvalidStag));
    assert_eq!(
        own.invalidate(REGION, CONTEXT, Invalidator::Peer),
        Err(InvalidStag)
    );
    assert_eq!(own.invalidate(REGION, CONTEXT, Invalidator::Local), Ok(()));
}

#[test]
fn scatter_and_gather_work_at_every_offset() {
    let make_sge = |at: u64, len| Sge {
        addr: BASE + at,
        len,
        lkey: REGION,
    };
    let unchecked = Sge {
        addr: 1,
        len: 0,
        lkey: Stag(0),
    };
    let sges = [make_sge(40, 3), unchecked, make_sge(8, 1), make_sge(20, 4)];
    let offsets = [40, 41, 42, 8, 20, 21, 22, 23];
    for (offset, end) in (0..8).flat_map(|offset| (offset..=8).map(move |end| (offset, end))) {
        let (table, memory) = create_table(Access::LOCAL_WRITE, None);
        assert_eq!(table.check(sges, Access::LOCAL_WRITE, CONTEXT), Ok(()));
        let bytes = &b"abcdefgh"[offset..end];
        table.scatter(sges, offset as u32, bytes, CONTEXT).unwrap();
        let mut expected = [0; 64];
        offsets[offset..]
            .iter()
            .zip(bytes)
            .for_each(|(&offset, &byte)| expected[offset] = byte);
        assert_eq!(memory.to_vec(), expected);

        let mut gathered = vec![0; bytes.len()];
        table
            .gather(sges, offset as u32, &mut gathered, CONTEXT)
            .unwrap();
        assert_eq!(gathered, bytes);
        assert_eq!(
            table.gather(sges, offset as u32, &mut [0; 9][offset..], CONTEXT),
            Err(ListTooShort)
        );
    }
}
