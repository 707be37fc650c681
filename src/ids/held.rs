//! One of an id map's arrays: in memory, or mapped from a store's file.
#![allow(unsafe_code)]

use std::ops::Deref;
use std::sync::Arc;

use crate::backend::cpu::prefetch_near;
use crate::memory::{HUGE_PAGE, fallible};
use crate::tensor::{Element, HostTensor, Layout};
use crate::{DType, Result};

/// Copy-on-write: clones share the elements until one of them changes.
#[derive(Clone)]
pub(super) enum Held<T> {
    Owned(Arc<Vec<T>>),
    /// Contiguous, aligned, and of `T`'s size.
    Mapped(HostTensor),
}

impl<T> Default for Held<T> {
    fn default() -> Self {
        Self::Owned(Arc::default())
    }
}

impl<T: Element> Held<T> {
    pub(super) fn zeroed(len: usize) -> Result<Self> {
        let zeros = fallible::zeroed(len)?;
        prefer_huge_pages(&zeros);
        Ok(Self::Owned(Arc::new(zeros)))
    }

    /// `None` unless `array` is 1-D, aligned and of that type. Nothing may write to it.
    pub(super) fn mapped(array: HostTensor, dtype: DType) -> Option<Self> {
        let fits = (array.dtype(), array.shape().len()) == (dtype, 1)
            && dtype.size() == size_of::<T>()
            && array.layout().is_contiguous()
            && array.as_ptr().cast::<T>().is_aligned();
        fits.then_some(Self::Mapped(array))
    }

    /// The elements as a vector that nothing else sees, with room for `more`.
    pub(super) fn reserve(&mut self, more: usize) -> Result<&mut Vec<T>> {
        if !matches!(self, Self::Owned(items) if Arc::strong_count(items) == 1) {
            self.verify_checksum()?;
            let mut copy = fallible::with_capacity(self.len().saturating_add(more))?;
            prefer_huge_pages(&copy);
            copy.extend_from_slice(self);
            *self = Self::Owned(Arc::new(copy));
        }
        let Self::Owned(items) = self else { unreachable!("copied above") };
        let items = Arc::make_mut(items);
        if items.capacity() - items.len() < more {
            fallible::reserve(items, more)?;
            prefer_huge_pages(items);
        }
        Ok(items)
    }

    /// The same bytes as a read-only table of `dtype`, which has `T`'s size.
    pub(super) fn to_tensor(&self, dtype: DType) -> Result<HostTensor> {
        self.verify_checksum()?;
        let (start, nbytes) = (self.as_ptr().cast_mut().cast(), size_of_val(&self[..]));
        // SAFETY: the clone keeps the bytes where they are, and while it lives `reserve` copies
        // them instead of changing them.
        let bytes = unsafe { HostTensor::from_raw_parts(start, nbytes, false, self.clone()) }?;
        bytes.view(0, Layout::new(&[self.len()], dtype)?)
    }
}

impl<T> Held<T> {
    fn verify_checksum(&self) -> Result<()> {
        match self {
            Self::Owned(_) => Ok(()),
            Self::Mapped(array) => array.verify_checksum(),
        }
    }
}

impl<T> Deref for Held<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        match self {
            Self::Owned(items) => items,
            // SAFETY: `mapped` checked the layout, any bits are a valid `Element`, and a store's
            // files are read-only and never changed in place.
            Self::Mapped(array) => unsafe {
                std::slice::from_raw_parts(array.as_ptr().cast(), array.layout().rows())
            },
        }
    }
}

/// A map is read at random, where small pages add a miss in the TLB to each miss in the cache.
fn prefer_huge_pages<T>(items: &Vec<T>) {
    let (start, nbytes) = (items.as_ptr().cast::<u8>(), items.capacity() * size_of::<T>());
    let page = crate::memory::page_size();
    if nbytes >= 2 * HUGE_PAGE {
        // The advice covers whole pages, so that it never splits the allocator's mapping in two,
        // which would keep the vector from growing without a copy.
        let first = start.map_addr(|address| address / page * page);
        let len = start.addr() + nbytes - first.addr();
        // SAFETY: the pages are mapped, since the vector lies in them, and advice changes no byte.
        unsafe { libc::madvise(first.cast_mut().cast(), len, libc::MADV_HUGEPAGE) };
    }
}

/// Prefetches `items[at]`. An index out of range is harmless.
#[inline(always)]
pub(super) fn prefetch<T>(items: &[T], at: usize) {
    prefetch_near(items.as_ptr().wrapping_add(at).cast());
}
