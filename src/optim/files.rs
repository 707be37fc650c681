//! The state of a table that is a file, kept in .npy files beside it:
//!
//! ```text
//! emb.npy   emb.npy.adam.exp_avg.npy   emb.npy.adam.exp_avg_sq.npy   emb.npy.adam.steps.npy
//! ```

mod steps;
mod table_file;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use self::steps::Owner;
pub(super) use self::steps::StepsFile;
use self::table_file::{TableFile, identity};
use crate::backend::rule::Algorithm;
use crate::error::{invalid, shown};
use crate::os::permissions::FileMode;
use crate::os::stop;
use crate::store::{self, OpenOptions, ROWS_OFFSET, create_npy_with_mode};
use crate::table::UnifiedTensor;
use crate::tensor::{HostTensor, Layout};
use crate::{Error, Result};

pub(super) struct StateFiles {
    pub tables: Vec<UnifiedTensor>,
    pub steps_file: StepsFile,
}

/// Opens the state of `table`, which maps the file at `path`, or makes it if there is none.
pub(super) fn open_or_create(
    table: &HostTensor,
    path: &Path,
    algorithm: Algorithm,
    layout: &Layout,
) -> Result<StateFiles> {
    let table_file = TableFile::lock(path)?;
    let (prefix, mode) = (prefix(table, path, algorithm)?, table_file.mode()?);
    let path_of = |name: &str| with_suffix(&prefix, &format!(".{name}.npy"));
    let paths: Vec<_> = algorithm.state_names().iter().copied().map(path_of).collect();
    let steps_path = path_of("steps");
    let unusable = |why: &str| {
        let prefix = shown(&prefix);
        invalid!(
            "the optimiser's state in {prefix}.*.npy {why}; delete those files to start afresh"
        )
    };

    let steps_file = StepsFile::open(&steps_path, mode)?;
    let recorded = steps_file.owner();
    let is_complete = recorded.is_some() && paths.iter().all(|path| path.exists());
    let tables = if is_complete {
        open_all(&paths, mode)?
    } else if steps_file.count() == 0 && are_untrained(&paths)? {
        // They are new, or a process was killed while it made them.
        steps_file.set_owner(None);
        create_all(&paths, layout, mode)?
    } else {
        return Err(unusable("lacks a file"));
    };
    if tables.iter().any(|table| table.layout() != layout) {
        return Err(unusable("has another shape or type than the table needs"));
    }

    let (file, own_file) = (identity(path)?, identity(&steps_path)?);
    let header = table_file.header_hash()?;
    let is_anothers = recorded.filter(|_| is_complete).is_some_and(|recorded| {
        // If both identities have changed, the files were copied together and still match.
        recorded.file != file && recorded.steps_file == own_file
            || recorded.header != 0 && recorded.header != header
    });
    match (is_anothers, paths.is_empty()) {
        (true, false) => return Err(unusable("belongs to an earlier file of the table's name")),
        // The step count is the only state, so a reset loses nothing.
        (true, true) => steps_file.reset(),
        (false, _) if steps_file.has_unfinished_step()? => {
            return Err(unusable(
                "and its table hold half a step, since a process ended in the middle of one; \
                 to resume from a checkpoint or to keep the rows as they are",
            ));
        }
        (false, _) => {}
    }
    // A kill between the mark and its record must not make the table look like another.
    steps_file.set_owner(Some(Owner { file, steps_file: own_file, header: 0 }));
    table_file.mark_header()?;
    let header = table_file.header_hash()?;
    steps_file.set_owner(Some(Owner { file, steps_file: own_file, header }));
    Ok(StateFiles { tables, steps_file })
}

/// What the names of the state's files start with. A file may hold several tables, so all but the
/// one that ends it are told apart by where they start.
fn prefix(table: &HostTensor, path: &Path, algorithm: Algorithm) -> Result<PathBuf> {
    let file_len = fs::metadata(path).map_err(|error| Error::at("read", path, error))?.len();
    let offset = table.shared_fd().map_or(0, |(_, offset)| offset);
    Ok(match offset + table.layout().extent() as u64 == file_len {
        true => with_suffix(path, &format!(".{algorithm}")),
        false => with_suffix(path, &format!("@{offset}.{algorithm}")),
    })
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// The table may have been made private since the files were made, so they take its `mode` again.
fn open_all(paths: &[PathBuf], mode: FileMode) -> Result<Vec<UnifiedTensor>> {
    let open = |path: &PathBuf| {
        let table = store::open(path, &OpenOptions::new().writable(true))?;
        mode.apply(&File::open(path).map_err(|error| Error::at("open", path, error))?);
        Ok(table)
    };
    paths.iter().map(open).collect()
}

/// Makes all of the files, or none, in place of any that exist.
fn create_all(paths: &[PathBuf], layout: &Layout, mode: FileMode) -> Result<Vec<UnifiedTensor>> {
    let remove_all = || paths.iter().for_each(|path| _ = fs::remove_file(path));
    remove_all();
    let create = |path: &PathBuf| create_npy_with_mode(path, layout, Some(mode)).map(Into::into);
    paths.iter().map(create).collect::<Result<_>>().inspect_err(|_| remove_all())
}

/// Whether those of the files that exist hold only zeros, so that making them again loses nothing.
fn are_untrained(paths: &[PathBuf]) -> Result<bool> {
    let mut chunk = vec![0; 1 << 20];
    for path in paths {
        let failed = |error: io::Error| Error::at("read", path, error);
        let mut file = match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            opened => opened.map_err(failed)?,
        };
        // What follows the header's dictionary is padding and then rows, wherever those start.
        let len = file.read(&mut chunk[..ROWS_OFFSET]).map_err(failed)?;
        let header = chunk[..len].iter().skip(10).position(|&byte| byte == b'\n');
        file.seek(SeekFrom::Start(header.map_or(0, |end| end as u64 + 11))).map_err(failed)?;
        while let len @ 1.. = file.read(&mut chunk).map_err(failed)? {
            stop::check()?;
            if chunk[..len].iter().fold(0, |any, byte| any | byte) != 0 {
                return Ok(false);
            }
        }
    }
    Ok(true)
}
