//! The objects behind the program's handles, with their ownership and their lookup by ID.

use std::cell::Cell;
use std::collections::HashMap;
use std::hash::Hash;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};
use rnic_api::raw::ObjectKind;

use crate::call::{Error, Result};
use crate::process::Process;

/// An rdma-core structure `C`, which the program reads and writes, followed by our state `T`.
#[repr(C)]
pub struct Object<C, T> {
    c: Cell<C>,
    state: T,
}

impl<C, T> Object<C, T> {
    /// Allocates an object that lives until [`Owned::free`].
    pub fn create<'a>(c: C, state: T) -> &'a Self {
        let c = Cell::new(c);
        Box::leak(Box::new(Self { c, state }))
    }

    /// # Safety
    /// `c` is null or points to the start of a live object of this type.
    pub unsafe fn from_c<'a, Start>(c: *mut Start) -> Option<&'a Self> {
        // SAFETY: `c` is null or points to a live `Self`, whose first field is the C structure.
        unsafe { c.cast::<Self>().as_ref() }
    }

    pub fn as_c(&self) -> *mut C {
        self.c.as_ptr()
    }

    /// The whole C structure. [`field!`] gives one field of it.
    pub fn c_struct(&self) -> &Cell<C> {
        &self.c
    }

    /// The implementation of [`field!`].
    ///
    /// # Safety
    /// `get_field_pointer` returns an aligned pointer to a field of its argument.
    #[inline]
    pub unsafe fn project<F>(&self, get_field_pointer: impl FnOnce(*mut C) -> *mut F) -> &Cell<F> {
        // SAFETY: the field lies inside `self.c`, a `Cell`, and `Cell<F>` has the layout of `F`.
        unsafe { &*get_field_pointer(self.as_c()).cast() }
    }
}

/// One field of an [`Object`]'s C structure, as a `&Cell`: `field!(cq, cqe).get()`.
///
/// Several threads use an object at once, so no `&C` or `&mut C` may be formed. As with rdma-core,
/// the program keeps a call that writes a field from racing with other accesses to that field.
macro_rules! field {
    ($object:expr, $($name:ident).+) => {{
        let object = $object;
        #[allow(unused_unsafe, reason = "the call may be inside an unsafe block")]
        // SAFETY: `c` points to a live structure, and the closure only computes a field's address.
        let cell = unsafe { object.project(|c| &raw mut (*c).$($name).+) };
        cell
    }};
}

pub(crate) use field;

impl<C, T> Deref for Object<C, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.state
    }
}

/// Counts one object of the program for `rnic exec --stat`, until it is dropped.
pub struct LiveObject(&'static Process, ObjectKind);

impl LiveObject {
    pub fn new(process: &'static Process, kind: ObjectKind) -> Self {
        (process.rnic.activity()).inspect(|activity| activity.count_objects(kind, 1));
        Self(process, kind)
    }
}

impl Drop for LiveObject {
    fn drop(&mut self) {
        if let Some(activity) = self.0.rnic.activity()
            && self.0.is_current()
        {
            activity.count_objects(self.1, -1);
        }
    }
}

/// A boxed value that the program passes to a destroy call. Dropping this does not free it.
#[repr(transparent)]
pub struct Owned<T>(*mut T);

impl<T> Owned<T> {
    /// # Safety
    /// `pointer` is null or a leaked `Box<T>`, and is not used after `free`.
    pub unsafe fn new<Start>(pointer: *mut Start) -> Self {
        Self(pointer.cast())
    }

    pub fn get(&self) -> Result<&T> {
        // SAFETY: the pointer is null or a live `Box<T>`, as `new` and the destroy calls require.
        unsafe { self.0.as_ref() }.ok_or(Error::silent(libc::EINVAL))
    }

    pub fn free(self) {
        if !self.0.is_null() {
            // SAFETY: the pointer is a leaked `Box<T>`, and is not used afterwards.
            drop(unsafe { Box::from_raw(self.0) });
        }
    }
}

/// Fails with `EBUSY` if the object to destroy is `in_use`. `user` names what uses it.
pub fn require_unused(in_use: bool, user: &str) -> Result<()> {
    match in_use {
        true => Err(Error::new(
            libc::EBUSY,
            format_args!("the object is still in use by {user}"),
        )
        .into_quiet()),
        false => Ok(()),
    }
}

/// Counts the events that the program has received and not acknowledged. Destroying their object waits
/// until there are none. Clones share the count.
#[derive(Clone, Default)]
pub struct UnackedEvents(Arc<(Mutex<u32>, Condvar)>);

impl UnackedEvents {
    /// A value that differs from that of every other live counter.
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub fn count(&self) -> u32 {
        *self.0.0.lock()
    }

    pub fn add(&self) {
        *self.0.0.lock() += 1;
    }

    pub fn acknowledge(&self, events: u32) {
        let (mut count, condvar) = (self.0.0.lock(), &self.0.1);
        *count = count.saturating_sub(events);
        condvar.notify_all();
    }

    pub fn wait(&self) {
        let (count, condvar) = &*self.0;
        condvar.wait_while(&mut count.lock(), |count| *count > 0);
    }
}

/// Maps the IDs in events to live objects.
pub struct Registry<K, T>(Mutex<HashMap<K, NonNull<T>>>);

impl<K, T> Default for Registry<K, T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq, T> Registry<K, T> {
    /// # Safety
    /// `object` is removed from the registry before it is freed.
    pub unsafe fn insert(&self, id: K, object: &T) {
        self.0.lock().insert(id, object.into());
    }

    pub fn remove(&self, id: K) {
        self.0.lock().remove(&id);
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// Calls `visit` with the object under the registry's lock, which blocks its removal.
    pub fn with<R>(&self, id: K, visit: impl FnOnce(&T) -> R) -> Option<R> {
        let objects = self.0.lock();
        // SAFETY: an object is live while it is in the map, and the lock is held.
        Some(visit(unsafe { objects.get(&id)?.as_ref() }))
    }
}
