//! The entries of a manifest, in order.
//!
//! Every change writes the whole manifest again. So that this costs little more than the write
//! itself, one state of a store shares its unchanged entries with the next, text and files too.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use foldhash::fast::RandomState;
use serde_json::{Map, Value};

use crate::os::kept_file::KeptFile;

#[derive(Clone, Default)]
pub(in crate::store) struct Entries {
    in_order: Vec<Arc<Listed>>,
    places: HashMap<Arc<str>, usize, RandomState>,
}

/// One entry as JSON. It is parsed further when it is used, so a strange one spoils only itself.
pub(in crate::store) struct Listed {
    pub name: Arc<str>,
    pub json: Value,
    pub files: Vec<ListedFile>,
    /// Its name and its JSON, as a line of the manifest.
    line: OnceLock<String>,
}

pub(in crate::store) struct ListedFile {
    pub name: String,
    /// The file that had this name when it was first looked for.
    found: OnceLock<Option<KeptFile>>,
}

impl Entries {
    pub(in crate::store) fn get(&self, name: &str) -> Option<&Listed> {
        self.places.get(name).map(|&place| &*self.in_order[place])
    }

    pub(in crate::store) fn iter(&self) -> impl Iterator<Item = &Listed> {
        self.in_order.iter().map(Arc::as_ref)
    }

    pub(in crate::store) fn names(&self) -> Vec<String> {
        self.iter().map(|entry| entry.name.to_string()).collect()
    }

    /// An entry that replaces another takes its place in the order.
    pub(in crate::store) fn insert(&mut self, name: &str, json: Value) {
        let file = |name: &str| ListedFile { name: name.into(), found: OnceLock::new() };
        let files = files_in(&json).into_iter().map(file).collect();
        let entry = Arc::new(Listed { name: name.into(), json, files, line: OnceLock::new() });
        let place = *self.places.entry(Arc::clone(&entry.name)).or_insert(self.in_order.len());
        match self.in_order.get_mut(place) {
            Some(old) => *old = entry,
            None => self.in_order.push(entry),
        }
    }

    pub(in crate::store) fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.in_order.retain(|entry| keep(&entry.name));
        self.places = self.iter().map(|entry| Arc::clone(&entry.name)).zip(0..).collect();
    }

    /// Those that `later` lacks, or has replaced.
    pub(in crate::store) fn dropped_by<'e>(
        &'e self,
        later: &'e Self,
    ) -> impl Iterator<Item = &'e Listed> {
        let is_same = |old, new: Option<&Listed>| new.is_some_and(|new| std::ptr::eq(old, new));
        self.iter().enumerate().filter_map(move |(place, old)| {
            let is_kept = is_same(old, later.in_order.get(place).map(Arc::as_ref))
                || is_same(old, later.get(&old.name));
            (!is_kept).then_some(old)
        })
    }

    /// Adds the entries to `text` as the fields of an object, one to a line.
    pub(in crate::store) fn write(&self, text: &mut String) {
        for (index, Listed { name, json, line, .. }) in self.iter().enumerate() {
            text.push_str(if index == 0 { "\n    " } else { ",\n    " });
            text.push_str(line.get_or_init(|| format!("{}: {json}", Value::from(&**name))));
        }
    }
}

impl From<Map<String, Value>> for Entries {
    fn from(fields: Map<String, Value>) -> Self {
        let mut entries = Self::default();
        fields.into_iter().for_each(|(name, json)| entries.insert(&name, json));
        entries
    }
}

impl ListedFile {
    /// `None` if it is lost.
    pub(in crate::store) fn find(&self, directory: &Path) -> Option<&KeptFile> {
        self.found.get_or_init(|| KeptFile::named(&directory.join(&self.name)).ok()).as_ref()
    }
}

/// Every file name that appears anywhere in `json`, even where this release knows no such field.
pub(in crate::store) fn files_in(json: &Value) -> Vec<&str> {
    // The parser limits the depth.
    fn add<'j>(value: &'j Value, files: &mut Vec<&'j str>) {
        match value {
            Value::String(text) if is_array_file(text) => files.push(text),
            Value::Array(items) => items.iter().rev().for_each(|item| add(item, files)),
            Value::Object(fields) => fields.values().rev().for_each(|field| add(field, files)),
            _ => {}
        }
    }
    let mut files = Vec::new();
    add(json, &mut files);
    files
}

/// Whether a store could have made this name. No other is ever opened or removed.
pub(in crate::store) fn is_array_file(name: &str) -> bool {
    let number = name.strip_prefix("array-").and_then(|name| name.strip_suffix(".npy"));
    number.is_some_and(|number| number.len() >= 6 && number.bytes().all(|c| c.is_ascii_digit()))
}
