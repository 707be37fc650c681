//! Damaged files give an error or a table, never a panic. `HOSTGATHER_FUZZ_CASES` runs more.

use std::{fs, panic};

use hostgather::{Error, OpenOptions, Residency};

use super::fixture;

/// Text that takes a parser somewhere new.
const WORDS: [&str; 20] = [
    "\"",
    "\n",
    "\r",
    ",",
    ";",
    "\t",
    " ",
    "#",
    "-",
    ".",
    "0",
    "(",
    "[",
    "'",
    "nan",
    "a,b\n",
    ",,\n",
    "\u{a0}",
    "True",
    "99999999999999999999",
];

fn mutate(bytes: &mut Vec<u8>, rng: &mut fastrand::Rng) {
    let at = rng.usize(..=bytes.len());
    let end = bytes.len().min(at + rng.usize(1..9));
    match rng.u8(..8) {
        0 => bytes.truncate(at),
        1 => drop(bytes.drain(at..end)),
        2 => bytes[at..end].fill([0, 0xff][rng.usize(..2)]),
        3 | 4 => bytes[at..end].iter_mut().take(1).for_each(|byte| *byte = rng.u8(..)),
        _ => drop(bytes.splice(at..at, WORDS[rng.usize(..WORDS.len())].bytes())),
    }
}

#[test]
fn damaged_files_never_panic() {
    let cases = std::env::var("HOSTGATHER_FUZZ_CASES").map_or(300, |cases| cases.parse().unwrap());
    let (folder, mut failures) = (tempfile::tempdir().unwrap(), Vec::new());
    for seed in fs::read_dir(fixture("seeds")).unwrap().map(Result::unwrap) {
        let (name, original) = (seed.file_name(), fs::read(seed.path()).unwrap());
        let directory = folder.path().join(&name);
        fs::create_dir(&directory).unwrap();
        let rows = "array-000000.npy";
        fs::copy(fixture("store-v1").join(rows), directory.join(rows)).unwrap();
        fs::write(directory.join(&name), &original).unwrap();
        let describes_directory = name == "hostgather.json" || name == "metadata.yaml";
        let path = if describes_directory { directory.clone() } else { directory.join(&name) };
        let open = || hostgather::open(&path, &OpenOptions::new().residency(Residency::Load));
        match open() {
            Err(error) if error.to_string().contains("cargo feature") => continue,
            outcome => assert!(!outcome.unwrap().is_empty()),
        }
        for case in 0..cases {
            let (mut rng, mut bytes) = (fastrand::Rng::with_seed(case), original.clone());
            (0..rng.u8(1..5)).for_each(|_| mutate(&mut bytes, &mut rng));
            // Some file systems flush a file that is overwritten.
            fs::remove_file(directory.join(&name)).unwrap();
            fs::write(directory.join(&name), &bytes).unwrap();
            match panic::catch_unwind(panic::AssertUnwindSafe(open)) {
                Ok(Ok(_) | Err(Error::Format { .. } | Error::Io { .. })) => {}
                Ok(Err(Error::OutOfMemory { .. })) => {}
                other => failures.push(format!("{name:?}, case {case}: {other:?}")),
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}
