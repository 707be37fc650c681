//! Reading a data set's own description, within limits.

use std::path::{Component, Path, PathBuf};

use serde::de::DeserializeOwned;
use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::{Yaml, YamlLoader};

use crate::format::Input;
use crate::{Error, Result};

const MOST_JSON_BYTES: usize = 256 << 20;
const MOST_YAML_BYTES: usize = 1 << 20;
const MOST_YAML_DEPTH: usize = 32;
/// Each alias can double the size of a document, and each anchor keeps a copy of its part.
const MOST_YAML_ALIASES: usize = 4;

/// A path that `manifest` gives, which must stay inside the data set.
pub(super) fn inner_path(manifest: &Path, path: &str) -> Result<PathBuf> {
    let is_inward = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    match Path::new(path).components().all(is_inward) {
        true => Ok(path.into()),
        false => Err(Error::format(manifest, format!("path {path:?} leaves the data set"))),
    }
}

/// The file that `manifest` lists as `path`, from `folder`. It must be there.
pub(super) fn listed_file(manifest: &Path, folder: &Path, path: &str) -> Result<PathBuf> {
    let file = folder.join(inner_path(manifest, path)?);
    match file.is_file() {
        true => Ok(file),
        false if file.exists() => {
            Err(Error::format(manifest, format!("it lists {path:?}, which is not a file")))
        }
        false => Err(Error::format(manifest, format!("it lists {path:?}, which is missing"))),
    }
}

/// Each JSON document of a file.
pub(super) fn read_json_lines<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>> {
    let input = Input::open(path, false)?;
    if input.len() > MOST_JSON_BYTES as u64 {
        return Err(input.damaged(format!("it is over the limit of {MOST_JSON_BYTES} bytes")));
    }
    let bytes = input.head(MOST_JSON_BYTES)?;
    let documents = serde_json::Deserializer::from_slice(&bytes).into_iter();
    documents.collect::<Result<_, _>>().map_err(|error| input.damaged(error))
}

pub(super) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    read_json_lines(path)?.pop().ok_or_else(|| Error::format(path, "the file is empty"))
}

pub(super) fn read_yaml(path: &Path) -> Result<Yaml> {
    let input = Input::open(path, false)?;
    let over = |what, most| input.damaged(format!("it is over the limit of {most} {what}"));
    if input.len() > MOST_YAML_BYTES as u64 {
        return Err(over("bytes", MOST_YAML_BYTES));
    }
    let bytes = input.head(MOST_YAML_BYTES)?;
    let text = String::from_utf8_lossy(&bytes);
    let text = text.trim_start_matches('\u{feff}');
    let (mut parser, mut depth) = (Parser::new_from_str(text), 0);
    let (mut aliases, mut anchors) = (0, 0);
    loop {
        match parser.next_token().map_err(|error| input.damaged(error))?.0 {
            Event::StreamEnd => break,
            // Anchors are numbered from 1.
            Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _) => {
                (depth, anchors) = (depth + 1, anchors.max(anchor));
            }
            Event::SequenceEnd | Event::MappingEnd => depth -= 1,
            Event::Alias(_) => aliases += 1,
            _ => {}
        }
        if depth > MOST_YAML_DEPTH {
            return Err(over("levels of nesting", MOST_YAML_DEPTH));
        } else if aliases.max(anchors) > MOST_YAML_ALIASES {
            return Err(over("aliases or anchors", MOST_YAML_ALIASES));
        }
    }
    let documents = YamlLoader::load_from_str(text).map_err(|error| input.damaged(error))?;
    Ok(documents.into_iter().next().unwrap_or(Yaml::Null))
}

/// Decodes a URI's escapes, such as `%20`.
pub(super) fn unescape(uri: &str) -> String {
    let mut parts = uri.split('%');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        let escape = part.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok());
        bytes.push(escape.unwrap_or(b'%'));
        bytes.extend(&part.as_bytes()[if escape.is_some() { 2 } else { 0 }..]);
    }
    String::from_utf8_lossy(&bytes).into()
}
