//! Which columns of a file hold the ids of an edge.

use std::path::Path;

use crate::error::list;
use crate::format::csv::{Dialect, edge_columns};
use crate::{Error, Result};

pub(super) const GIVE_COLUMNS: &str = "give columns, as source,target or source,relation,target: \
                                       names from the header, or numbers from 0";

/// The places of the source, perhaps the relation, and the target, and whether they are three only
/// because the file has three.
pub(super) fn choose(
    path: &Path,
    dialect: &Dialect,
    asked: Option<&[String]>,
) -> Result<(Vec<usize>, bool)> {
    let names: Vec<_> = dialect.columns.iter().map(|column| column.name.clone()).collect();
    let data: Vec<_> = (0..names.len()).filter(|&at| dialect.columns[at].is_data()).collect();
    let described = match dialect.has_header {
        true => format!("its columns are {}", list(&names)),
        false => format!("it has {} columns and no header", data.len()),
    };
    let refuse = |reason: String| Error::format(path, reason);
    if data.len() < 2 {
        return Err(refuse(
            "an edge has two or three ids, but its lines have one; give separator".into(),
        ));
    } else if let Some(asked) = asked {
        let place = |name: &String| {
            dialect
                .column(path, name)
                .map_err(|_| refuse(format!("no one column is {name:?}; {described}")))
        };
        return Ok((asked.iter().map(place).collect::<Result<_>>()?, false));
    } else if let Some(named) = edge_columns(&names) {
        return Ok((named, false));
    } else if data.len() == 2 || dialect.matrix.is_some() {
        return Ok((data[..2].into(), false));
    }
    let is_numbered = data.iter().all(|&at| names[at].parse::<usize>().is_ok());
    let (&[source, relation, target], true) = (&data[..], is_numbered) else {
        return Err(refuse(format!("{described}; {GIVE_COLUMNS}")));
    };
    let [source, relation, target] = [source, relation, target].map(|at| &dialect.columns[at]);
    let numbers = [source, relation, target].map(|own| own.has_numbers && own.text.is_none());
    match numbers {
        [true, true, false] => {
            Err(refuse(format!("its relation may be its third column; {GIVE_COLUMNS}")))
        }
        [true, false, true] if !target.has_floats || source.has_floats => Ok((data, true)),
        [_, _, true] => Err(refuse(format!(
            "its third column looks like weights or times, not nodes; {GIVE_COLUMNS}"
        ))),
        _ => Ok((data, true)),
    }
}
