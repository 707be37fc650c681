//! Vectors whose length the user chooses. `Vec` aborts the process when it cannot allocate, and
//! Linux grants more than it has and kills the process later; these return an error in both cases.

use bytemuck::Zeroable;

use crate::os::limits::MemoryLimits;
use crate::{Error, Result};

/// Smaller requests skip the look at the free memory, which reads several files.
const CHECKED_FROM: usize = 64 << 20;

fn refused<T>(len: usize) -> Error {
    let needed = len.saturating_mul(size_of::<T>());
    Error::OutOfMemory { needed, reason: "the system refused".into() }
}

fn check_room<T>(len: usize) -> Result<()> {
    match len.saturating_mul(size_of::<T>()) {
        bytes @ CHECKED_FROM.. => MemoryLimits::now().check(bytes),
        _ => Ok(()),
    }
}

/// Makes room for `more` items, growing as `Vec::reserve` does.
#[inline]
pub(crate) fn reserve<T>(items: &mut Vec<T>, more: usize) -> Result<()> {
    if items.capacity() - items.len() >= more {
        return Ok(());
    }
    check_room::<T>(more.max(items.len()))?;
    items.try_reserve(more).map_err(|_| refused::<T>(items.len().saturating_add(more)))
}

pub(crate) fn with_capacity<T>(capacity: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    reserve(&mut items, capacity)?;
    Ok(items)
}

pub(crate) fn zeroed<T: Zeroable>(len: usize) -> Result<Vec<T>> {
    check_room::<T>(len)?;
    bytemuck::try_zeroed_vec(len).map_err(|()| refused::<T>(len))
}

pub(crate) fn collect<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut collected = with_capacity(items.len())?;
    collected.extend(items);
    Ok(collected)
}

/// Adds default items until there are at least `len`.
pub(crate) fn lengthen<T: Clone + Default>(items: &mut Vec<T>, len: usize) -> Result<()> {
    let more = len.saturating_sub(items.len());
    reserve(items, more)?;
    items.resize(items.len() + more, T::default());
    Ok(())
}
