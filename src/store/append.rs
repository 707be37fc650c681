//! Adding rows to a stored table, in a file of their own.

use super::FeatureStore;
use super::manifest::{APPENDED_TABLE, Entry, TABLE, rows_role};
use super::save::read_together;
use super::snapshot::Snapshot;
use super::writer::Draft;
use crate::error::invalid;
use crate::format::{Shifted, Source};
use crate::{Device, Error, IdMap, Layout, Result, UnifiedTensor};

/// Small appended files are merged until they reach about this size.
const MOST_MERGED_BYTES: usize = 64 << 20;
/// How many files of like size are merged at a time. With more, rows are copied less often.
const MERGED_FILES: usize = 4;

impl FeatureStore {
    /// Adds `rows` to the end of a stored table, atomically and without rewriting it.
    ///
    /// If the table has raw ids, `rows` must [bring their own](UnifiedTensor::with_id_map), and the
    /// id map is written again. Rows for a quantised table are quantised. Tables that were taken
    /// earlier keep their length.
    ///
    /// ```
    /// use hostgather::{FeatureStore, HostTensor, OpenOptions};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path();
    /// let mut store = FeatureStore::create(path, &OpenOptions::new())?;
    /// store.insert("y", &HostTensor::from_vec(vec![7i64, 8], &[2])?)?;
    /// store.append("y", &HostTensor::from_vec(vec![9i64], &[1])?.into())?;
    /// assert_eq!(store.get("y")?.gather(&[0, 2])?.as_slice::<i64>()?, [7, 9]);
    /// # Ok::<(), hostgather::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Error::MissingKey`] if there is no such entry, and [`Error::Format`] if it is no table
    ///   or is damaged.
    /// - [`Error::WrongDType`] if the rows have another type than the table, or their raw ids
    ///   another kind.
    /// - [`Error::InvalidArgument`] if they have another row shape, unit of time or columns,
    ///   category labels of their own,
    ///   or a quantisation that the table lacks; if they should be quantised and cannot be; if only
    ///   one of the two has raw ids, or an id is in both; or if the table is loaded and has writes
    ///   that were never saved.
    /// - Otherwise those of [`update`](Self::update).
    pub fn append(&mut self, name: &str, rows: &UnifiedTensor) -> Result<()> {
        if self.served.has_unsaved_writes(name)? {
            return Err(invalid!(
                "the loaded table {name:?} has writes that appending would drop; \
                 save it under its name first"
            ));
        }
        rows.synchronize()?;
        self.change(None, rows.layout().nbytes() as u64, &[], |draft| append(draft, name, rows))
    }
}

fn append(draft: &mut Draft<'_>, name: &str, rows: &UnifiedTensor) -> Result<()> {
    // Not the handle's own snapshot, since another writer may have appended since.
    let store = draft.snapshot();
    let (mut entry, table) = store.rows(name)?;
    check_same_meaning(&entry, name, rows)?;
    draft.begin_entry(name, TABLE)?;
    let stored = as_stored_in(&table, name, rows)?;
    let id_map = extended_id_map(&store, name, &entry, rows)?;
    if rows.is_empty() {
        return Ok(());
    }

    let earlier = entry.row_arrays();
    let sizes: Vec<_> = earlier.iter().map(|own| own.shape[0] * table.layout.row_bytes()).collect();
    let kept = files_to_keep(&sizes, stored.layout().nbytes());
    let merged = earlier[kept..].iter().map(|record| store.source_of(name, record));
    let merged = merged.collect::<Result<Vec<_>>>()?;
    let count = merged.iter().map(|array| array.layout.rows()).sum::<usize>() + rows.len();
    let with_rows =
        |count| Layout::new(&[&[count], table.layout.row_shape()].concat(), stored.dtype());
    let (layout, whole) = (with_rows(count)?, with_rows(table.layout.rows() + rows.len())?);
    let array = draft.write_array(&table.path, &layout, |sink| {
        let mut by = 0;
        for array in &merged {
            array.decode(&Shifted { sink, by })?;
            by += array.layout.nbytes();
        }
        read_together(std::slice::from_ref(&stored), |_, stream| stream(&Shifted { sink, by }))
    })?;

    (kept..sizes.len()).for_each(|index| _ = entry.arrays.remove(&rows_role(index)));
    entry.arrays.insert(rows_role(kept), array);
    entry.kind = if kept == 0 { TABLE } else { APPENDED_TABLE }.into();
    entry.shape[0] = whole.rows();
    // A table that has none takes them from these rows, so that later appends must agree.
    entry.take_unit_and_columns(rows.id_maps());
    if let Some(id_map) = id_map {
        entry.id_map = Some(Box::new(draft.write_id_map(&id_map)?));
    }
    draft.manifest.insert(name, &entry);
    Ok(())
}

/// Fails if the rows are times in another unit than the table's, or come from other columns.
fn check_same_meaning(table: &Entry, name: &str, rows: &UnifiedTensor) -> Result<()> {
    let own = (&table.columns()[..], table.unit());
    UnifiedTensor::check_same_meaning(&format!("{name:?}"), own, rows.names_and_unit())
}

/// `rows` in the form that `table` has in its files.
fn as_stored_in(table: &Source, name: &str, rows: &UnifiedTensor) -> Result<UnifiedTensor> {
    let (encoding, layout) = match &table.quantized {
        Some((encoding, layout)) => (Some(*encoding), layout),
        None => (None, &table.layout),
    };
    let (wanted, given) = (layout.row_shape(), rows.layout().row_shape());
    if wanted != given {
        return Err(invalid!("the rows of {name:?} have the shape {wanted:?}, not {given:?}"));
    } else if rows.categories().is_some() {
        return Err(invalid!(
            "rows with category labels of their own cannot be appended; give the codes that {name:?} has for them"
        ));
    }
    match (encoding, rows.encoding()) {
        (Some(encoding), None) => Ok(rows.to(Device::CPU)?.quantize(encoding)?.as_stored()),
        (own, Some(other)) if own != Some(other) => {
            Err(invalid!("rows stored as {other} cannot be appended to {name:?}, which is not"))
        }
        _ if layout.dtype() != rows.dtype() => Err(Error::WrongDType {
            what: "the rows to append",
            expected: layout.dtype().name(),
            found: rows.dtype().name(),
        }),
        _ => Ok(rows.as_stored()),
    }
}

fn extended_id_map(
    store: &Snapshot,
    name: &str,
    table: &Entry,
    rows: &UnifiedTensor,
) -> Result<Option<IdMap>> {
    match (&table.id_map, rows.id_map()) {
        (Some(saved), Some(more)) => {
            let mut id_map = store.id_map(name, saved)?;
            id_map.extend(more.ids()).map(|()| Some(id_map))
        }
        (Some(_), None) if !rows.is_empty() => {
            Err(invalid!("the table {name:?} has raw ids, so the new rows need ids too"))
        }
        (None, Some(_)) if table.shape[0] > 0 => {
            Err(invalid!("the table {name:?} has no raw ids, so the new rows can have none"))
        }
        (_, first) => Ok(first.cloned()),
    }
}

/// How many of a table's files, whose `sizes` are in order, stay as they are when `added` bytes
/// come. The rest are copied into the new file, so that many small appends leave few files.
///
/// Files fall into classes by size, each [`MERGED_FILES`] times the last. The new file takes in the
/// files before it that are of its class or a lower one, once they are that many together. So each
/// class keeps few files, and a row is copied a few times in all. The first file never is.
fn files_to_keep(sizes: &[usize], mut added: usize) -> usize {
    let class = |size: usize| size.max(1).ilog(MERGED_FILES);
    let mut kept = sizes.iter().rposition(|&size| size > 0).map_or(0, |last| last + 1);
    loop {
        let (mut count, mut total) = (0, added);
        for &size in sizes[..kept].iter().skip(1).rev() {
            if class(size) > class(added) || total + size > MOST_MERGED_BYTES {
                break;
            }
            (count, total) = (count + 1, total + size);
        }
        if count + 1 < MERGED_FILES {
            return kept;
        }
        (kept, added) = (kept - count, total);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn appends_of_any_sizes_leave_few_files_and_copy_little() {
        let mut random = fastrand::Rng::with_seed(7);
        let scattered: Vec<_> = (0..3000).map(|_| 1 << random.u32(..15)).collect();
        for appends in [vec![1000; 3000], (1..3000).collect(), (1..3000).rev().collect(), scattered]
        {
            let (mut sizes, mut copied) = (vec![10], 0);
            for &added in &appends {
                let merged: usize = sizes.split_off(files_to_keep(&sizes, added)).iter().sum();
                sizes.push(merged + added);
                copied += merged;
                assert!(sizes.len() <= 24 && sizes[0] == 10, "{sizes:?}");
            }
            assert!(copied < 8 * appends.iter().sum::<usize>());
        }
    }
}
