//! Binding, using and unbinding MWs.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rnic_queues::AccessError::*;

use super::*;

const WINDOW: Stag = Stag::new(0x99, 1);
const BIND: Bind = Bind {
    window: WINDOW,
    region: REGION,
    addr: BASE + 8,
    len: 8,
    access: Access::REMOTE_WRITE,
};
const BINDABLE: Access = Access::BIND.union(Access::LOCAL_WRITE);

fn create_table_with_mw(access: Access, kind: WindowKind) -> (MemoryTable, Memory) {
    let (mut table, memory) = create_table(access, None);
    table.insert(StagEntry::new_mw(
        Stag::new(WINDOW.index(), 0),
        CONTEXT.pd,
        kind,
    ));
    (table, memory)
}

fn write(
    table: &MemoryTable,
    stag: Stag,
    addr: u64,
    bytes: &[u8],
    access_context: AccessContext,
) -> Result<(), AccessError> {
    table
        .resolve(
            stag,
            addr,
            bytes.len() as u64,
            Access::REMOTE_WRITE,
            access_context,
        )?
        .write(bytes)
}

#[test]
fn mw_grants_access_only_to_bound_range() {
    let (table, memory) = create_table_with_mw(BINDABLE, WindowKind::Domain);
    assert_eq!(
        write(&table, WINDOW, BASE + 8, b"x", CONTEXT),
        Err(InvalidStag)
    );
    table.bind(&BIND, CONTEXT).unwrap();
    assert_eq!(
        write(&table, WINDOW, BASE + 8, b"12345678", OTHER_QP),
        Ok(())
    );
    assert_eq!(&memory.to_vec()[7..17], b"\x0012345678\0");
    assert_eq!(
        write(&table, WINDOW, BASE + 7, b"x", CONTEXT),
        Err(BeforeStart { by: 1 })
    );
    assert_eq!(
        write(&table, WINDOW, BASE + 16, b"x", CONTEXT),
        Err(PastEnd { by: 1 })
    );
    assert_eq!(
        write(&table, WINDOW, BASE + 8, b"x", OTHER_PD),
        Err(WrongDomain)
    );
    assert_eq!(write(&table, REGION, BASE + 8, b"x", CONTEXT), Err(Rights));
    assert_eq!(
        table
            .resolve(WINDOW, BASE + 8, 1, Access::empty(), CONTEXT)
            .err(),
        Some(Rights)
    );
}

#[test]
fn type_1_mw_is_replaced_by_bind_and_unbound_by_zero_length_bind() {
    let (table, memory) = create_table_with_mw(BINDABLE, WindowKind::Domain);
    table.bind(&BIND, CONTEXT).unwrap();
    assert_eq!(
        table.invalidate(WINDOW, CONTEXT, Invalidator::Peer),
        Err(CannotInvalidate)
    );
    let next = Bind {
        window: Stag(WINDOW.0 + 1),
        access: BIND.access | Access::ZERO_BASED,
        ..BIND
    };
    table.bind(&next, OTHER_QP).unwrap();
    assert_eq!(
        write(&table, WINDOW, BASE + 8, b"x", CONTEXT),
        Err(InvalidStag)
    );
    assert_eq!(write(&table, next.window, 1, b"x", CONTEXT), Ok(()));
    assert_eq!(memory.to_vec()[9], b'x');
    table
        .bind(
            &Bind {
                len: 0,
                region: Stag(0),
                ..next
            },
            CONTEXT,
        )
        .unwrap();
    assert_eq!(
        write(&table, next.window, 1, b"x", CONTEXT),
        Err(InvalidStag)
    );
}

#[test]
fn type_2_mw_is_valid_for_one_qp_until_invalidated() {
    let (mut table, _) = create_table_with_mw(BINDABLE, WindowKind::Stream);
    table.bind(&BIND, CONTEXT).unwrap();
    assert_eq!(
        write(&table, WINDOW, BASE + 8, b"x", OTHER_QP),
        Err(WrongStream)
    );
    assert_eq!(table.bind(&BIND, CONTEXT), Err(CannotBind));
    assert_eq!(
        table.invalidate(WINDOW, OTHER_QP, Invalidator::Peer),
        Err(WrongStream)
    );
    table
        .invalidate(WINDOW, CONTEXT, Invalidator::Peer)
        .unwrap();
    assert_eq!(
        write(&table, WINDOW, BASE + 8, b"x", CONTEXT),
        Err(InvalidStag)
    );
    table.bind(&BIND, OTHER_QP).unwrap();

    let region = table.remove(REGION.index()).unwrap();
    assert_eq!(
        write(&table, WINDOW, BASE + 8, b"x", OTHER_QP),
        Err(InvalidStag)
    );
    assert_eq!(region.count_bound_windows(), 1);
    table.remove(WINDOW.index());
    assert_eq!(region.count_bound_windows(), 0);
}

#[test]
fn bind_checks_access_flags_pd_and_bounds() {
    let get_bind_error = |access, bind, access_context| {
        create_table_with_mw(access, WindowKind::Stream)
            .0
            .bind(&bind, access_context)
            .err()
    };
    assert_eq!(
        get_bind_error(Access::LOCAL_WRITE, BIND, CONTEXT),
        Some(Rights)
    );
    assert_eq!(get_bind_error(Access::BIND, BIND, CONTEXT), Some(Rights));
    assert_eq!(
        get_bind_error(
            Access::BIND,
            Bind {
                access: Access::REMOTE_READ,
                ..BIND
            },
            CONTEXT
        ),
        None
    );
    assert_eq!(get_bind_error(BINDABLE, BIND, OTHER_PD), Some(WrongDomain));
    assert_eq!(
        get_bind_error(BINDABLE, Bind { len: 57, ..BIND }, CONTEXT),
        Some(PastEnd { by: 1 })
    );
    assert_eq!(
        get_bind_error(
            BINDABLE,
            Bind {
                region: WINDOW,
                ..BIND
            },
            CONTEXT
        ),
        Some(CannotBind)
    );
    assert_eq!(
        get_bind_error(
            BINDABLE,
            Bind {
                window: REGION,
                ..BIND
            },
            CONTEXT
        ),
        Some(CannotBind)
    );
}

#[test] // RFC 5042 §6.2.2
fn unbind_waits_for_copy_on_another_shard() {
    let region = StagEntry::new_mr(REGION, CONTEXT.pd, Memory::zeroed(64), BASE, BINDABLE, None);
    let window = StagEntry::new_mw(WINDOW, CONTEXT.pd, WindowKind::Domain);
    let [copier, closer] = [(); 2].map(|()| {
        let mut table = MemoryTable::new();
        table.insert(Arc::clone(&region));
        table.insert(Arc::clone(&window));
        table
    });
    copier.bind(&BIND, CONTEXT).unwrap();
    let closed = &AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _copying = copier
            .resolve(WINDOW, BASE + 8, 8, Access::REMOTE_WRITE, CONTEXT)
            .unwrap();
        scope.spawn(move || {
            closer.bind(&Bind { len: 0, ..BIND }, OTHER_QP).unwrap();
            closed.store(true, Relaxed);
        });
        std::thread::sleep(std::time::Duration::from_millis(50));
        assert!(!closed.load(Relaxed));
    });
    assert_eq!(
        write(&copier, WINDOW, BASE + 8, b"x", CONTEXT),
        Err(InvalidStag)
    );
}
