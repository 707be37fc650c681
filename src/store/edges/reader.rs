//! Reading files of edges, and numbering them a batch at a time.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::EdgeOptions;
use super::column_numbers::ColumnNumbers;
use super::columns::{self, GIVE_COLUMNS};
use super::numbering::{Numbering, plain_integer};
use crate::error::invalid;
use crate::format::csv::{Content, Dialect, Rows};
use crate::format::{Input, Monitor, Spool};
use crate::memory::fallible;
use crate::{Error, FeatureStore, Result};

const NODES: &str = "nodes";
pub(super) const RELATIONS: &str = "relations";
const BATCH_EDGES: usize = 1 << 15;
const BATCH_BYTES: usize = 8 << 20;
/// With fewer edges, or fewer relations, their statistics mean nothing.
const ENOUGH_TO_JUDGE: usize = 8;

/// Marks of how an id has been used: bit 0, 1 or 2 for its column, leaving out possible headers.
type Uses = Vec<u8>;

/// An id map, and how each of its ids has been used.
struct Map {
    numbering: Numbering,
    uses: Uses,
}

pub(super) struct Reader<'a> {
    store: &'a FeatureStore,
    options: &'a EdgeOptions,
    maps: Vec<Map>,
    /// For each column of an edge, its place in `maps`. The first file settles them.
    map_of: Vec<usize>,
    /// The line of each edge whose ids are waiting.
    lines: Vec<usize>,
    edges: usize,
    /// Files whose first line was taken for an edge, unchecked, with that line and that edge. The
    /// edge is empty until it has been numbered.
    first_edges: Vec<(PathBuf, usize, Vec<i64>)>,
    /// A file whose three columns were taken for a triple, unchecked.
    assumed_triples: Option<PathBuf>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(store: &'a FeatureStore, options: &'a EdgeOptions) -> Result<Self> {
        if [&options.nodes, &options.targets].iter().any(|name| name.as_deref() == Some(RELATIONS))
        {
            return Err(invalid!("{RELATIONS:?} names the map of relations, not one of nodes"));
        }
        let (maps, map_of, lines, first_edges) = Default::default();
        let (edges, assumed_triples) = (0, None);
        Ok(Self { store, options, maps, map_of, lines, edges, first_edges, assumed_triples })
    }

    /// The numbers in an edge.
    pub(super) fn width(&self) -> usize {
        self.map_of.len().max(2)
    }

    /// Adds the edges of a file to `spool`.
    pub(super) fn read(&mut self, path: &Path, spool: &Spool) -> Result<()> {
        let options = &self.options.reading.read;
        let input = Input::open(path, false)?;
        let dialect = Arc::new(Dialect::of(&input, options, Content::Ids)?);
        let rows = Rows::of_ids(&input, Arc::clone(&dialect), options)?;
        if rows.len() == 0 {
            return Ok(());
        } else if dialect.matrix.is_some_and(|m| !m.is_square) && self.options.targets.is_none() {
            let reason = "its matrix is not square, so rows and columns are different kinds of \
                          node; give targets a name of their own";
            return Err(Error::format(path, reason));
        }
        let (picked, is_assumed) = columns::choose(path, &dialect, options.columns.as_deref())?;
        self.expect_width(path, picked.len())?;
        if is_assumed {
            self.assumed_triples.get_or_insert(path.into());
        }
        let is_symmetric = dialect.matrix.is_some_and(|matrix| matrix.is_symmetric);
        let mut may_be_header =
            options.header.is_none() && !dialect.has_header && dialect.matrix.is_none();
        let (monitor, mut bytes) = (Monitor::new(options.progress.as_ref(), 0), 0);
        let mut column_numbers = None::<ColumnNumbers>;
        rows.for_each(&picked, |line, ids| {
            column_numbers.iter_mut().for_each(|doubt| doubt.add_edge(ids));
            if std::mem::take(&mut may_be_header) && could_be_names(ids) {
                self.first_edges.push((path.into(), line, Vec::new()));
                column_numbers = ColumnNumbers::in_line(line, ids);
            }
            bytes += self.take(path, line, ids.iter())?;
            if is_symmetric && ids.first() != ids.last() {
                bytes += self.take(path, line, ids.iter().rev())?;
            }
            if self.lines.len() >= BATCH_EDGES || bytes > BATCH_BYTES {
                monitor.advance(std::mem::take(&mut bytes))?;
                self.flush(path, spool)?;
            }
            Ok(())
        })?;
        column_numbers.map_or(Ok(()), |doubt| doubt.check(path))?;
        self.flush(path, spool)
    }

    fn expect_width(&mut self, path: &Path, width: usize) -> Result<()> {
        if self.map_of.is_empty() {
            let sources = self.options.nodes.as_deref().unwrap_or(NODES);
            let targets = self.options.targets.as_deref().unwrap_or(sources);
            let relations = (width == 3).then_some(RELATIONS);
            for name in [sources].into_iter().chain(relations).chain([targets]) {
                let place = self.maps.iter().position(|map| map.numbering.name == name);
                self.map_of.push(place.unwrap_or(self.maps.len()));
                if place.is_none() {
                    let map = Numbering::open(self.store, name, self.options.text_ids)?;
                    self.maps.push(Map { numbering: map, uses: Uses::new() });
                }
            }
        }
        match self.map_of.len() {
            earlier if earlier == width => Ok(()),
            earlier => Err(Error::format(
                path,
                format!("its edges have {width} ids, but those of an earlier file have {earlier}"),
            )),
        }
    }

    /// Queues the ids of an edge, and returns their size.
    fn take<'i>(
        &mut self,
        path: &Path,
        line: usize,
        ids: impl Iterator<Item = &'i Cow<'i, [u8]>>,
    ) -> Result<usize> {
        let mut bytes = 0;
        for (id, &map) in ids.zip(&self.map_of) {
            let id = match str::from_utf8(id) {
                Ok("") => Err("an id is empty"),
                Ok(id)
                    if id.bytes().any(|byte| byte == b'\n')
                        && self.options.reading.read.quotes.is_none() =>
                {
                    Err("an id runs on to the next line; set quotes to false if they are plain \
                     characters here, or else to true")
                }
                Ok(id) => Ok(id),
                Err(_) => Err("it is not UTF-8; save the file as that"),
            };
            let id = id.map_err(|cause| Error::format(path, format!("line {line}: {cause}")))?;
            self.maps[map].numbering.waiting.push(id)?;
            bytes += id.len();
        }
        self.lines.push(line);
        Ok(bytes)
    }

    /// Numbers the waiting edges, and adds them to `spool`.
    fn flush(&mut self, path: &Path, spool: &Spool) -> Result<()> {
        let (width, lines) = (self.width(), std::mem::take(&mut self.lines));
        let mut edges = vec![0; lines.len() * width];
        for (place, Map { numbering: map, uses }) in self.maps.iter_mut().enumerate() {
            let columns: Vec<_> = (0..width).filter(|&at| self.map_of[at] == place).collect();
            let rows = map.number()?.map_err(|position| {
                let line = lines[position / columns.len()];
                Error::format(path, format!("line {line}: {}", map.refusal(position)))
            })?;
            map.waiting.clear();
            fallible::reserve(uses, map.map.len() - uses.len())?;
            uses.resize(map.map.len(), 0);
            for (edge, rows) in rows.chunks(columns.len()).enumerate() {
                for (&column, &row) in columns.iter().zip(rows) {
                    edges[edge * width + column] = row;
                }
            }
        }
        let first = self.first_edges.last_mut().filter(|first| first.0 == path);
        let first = first.map(|(_, _, first)| {
            first.extend(edges.iter().take(width - first.len()));
            &first[..]
        });
        // Joined files repeat their header.
        for edge in edges.chunks(width).filter(|&edge| Some(edge) != first) {
            for (column, (&row, &map)) in edge.iter().zip(&self.map_of).enumerate() {
                self.maps[map].uses[row as usize] |= 1 << column;
            }
        }
        self.edges += lines.len();
        spool.write_at(spool.len()?, bytemuck::cast_slice(&edges))
    }

    /// The number of relations that are also the source of an edge.
    fn relations_among_sources(&self) -> Result<usize> {
        let [Map { numbering: nodes, uses }, Map { numbering: relations, .. }] =
            [0, 1].map(|column| &self.maps[self.map_of[column]]);
        if nodes.map.is_text() != relations.map.is_text() {
            return Ok(0);
        }
        let rows = nodes.map.to_rows_or(relations.map.ids(), -1)?.to_vec::<i64>()?;
        Ok(rows
            .iter()
            .filter(|&&row| uses.get(row as usize).is_some_and(|used| used & 1 == 1))
            .count())
    }

    /// The maps, unless the edges as a whole show that a guess about the files was wrong.
    pub(super) fn finish(self) -> Result<Vec<Numbering>> {
        if self.edges == 0 {
            return Err(invalid!("the files hold no edges"));
        }
        let uses = |column: usize| &self.maps[self.map_of[column]].uses;
        let distinct =
            |column| uses(column).iter().filter(|&&used| used >> column & 1 == 1).count();
        let counts: Vec<_> = (0..self.width()).map(distinct).collect();
        // If ids recur across edges, a first line whose ids appear nowhere else is probably a
        // header.
        let nodes = uses(0).iter().filter(|&&used| used != 0).count();
        let ids_recur = self.edges >= ENOUGH_TO_JUDGE
            && (counts.iter().any(|count| 2 * count <= self.edges)
                || self.maps.len() < self.width() && nodes <= self.edges);
        for (path, line, edge) in self.first_edges.iter().filter(|_| ids_recur) {
            if edge.iter().enumerate().all(|(column, &row)| uses(column)[row as usize] == 0) {
                let reason = format!(
                    "line {line} may be a header, as its ids are in no other edge; \
                     set header to true or false"
                );
                return Err(Error::format(path, reason));
            }
        }
        if let (Some(path), &[sources, relations, targets]) = (&self.assumed_triples, &counts[..])
            && (relations >= ENOUGH_TO_JUDGE && 2 * targets <= sources.min(relations)
                || self.edges >= ENOUGH_TO_JUDGE && 2 * self.relations_among_sources()? > relations)
        {
            let reason = format!(
                "its second column has {relations} values and its third {targets}, \
                 so the relation may not be the second; {GIVE_COLUMNS}"
            );
            return Err(Error::format(path, reason));
        }
        Ok(self.maps.into_iter().map(|map| map.numbering).collect())
    }
}

/// Whether a line may be a header: no integers, or the 0, 1 of pandas' unnamed columns.
fn could_be_names(ids: &[Cow<'_, [u8]>]) -> bool {
    let values = ids.iter().map(|id| plain_integer(id));
    values.clone().all(|value| value.is_none()) || values.eq((0..ids.len() as i128).map(Some))
}
