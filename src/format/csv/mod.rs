//! The one reader of delimited text: CSV, TSV, word vectors and lists of edges, plain or gzipped.
//!
//! A [`Dialect`] is worked out from the first lines, by the rules in docs/files.md. [`Rows`] then
//! counts the rows in one pass, and hands them out in another.

mod columns;
mod decimal_commas;
mod declared;
mod dialect;
mod fields;
mod header;
mod names;
mod parse;
mod rows;
mod sample;
mod separator;
mod split;
mod table;
mod text;

pub(crate) use self::dialect::{Content, Dialect};
pub(crate) use self::names::edge_columns;
pub(crate) use self::rows::Rows;
pub(super) use self::table::Csv;
