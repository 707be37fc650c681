//! The simulator's memory is sequentially consistent, so a missing fence is looked for in the PTX.

use crate::shipped::{files, read};

/// For each volatile store that an `atom.min` follows, whether a system-wide fence comes between.
fn fenced_stores(ptx: &str) -> Vec<bool> {
    let (mut since_store, mut verdicts) = (None, Vec::new());
    for opcode in
        ptx.lines().filter_map(|line| line.split([' ', '\t', ';']).find(|w| !w.is_empty()))
    {
        if opcode.starts_with("st.volatile") {
            since_store = Some(false);
        } else if ["membar.sys", "fence.sc.sys"].contains(&opcode) {
            since_store = since_store.map(|_| true);
        } else if opcode.starts_with("atom") && opcode.contains(".min.") {
            verdicts.extend(since_store.take());
        }
    }
    verdicts
}

/// `report_bad_id` stores an id and then checks that its position is still the lowest. Without the
/// fence the store could land after the check, over the id of a lower position.
#[test]
fn a_bad_id_is_stored_before_its_position_is_checked_again() {
    let mut checked = 0;
    for file in files(".ptx") {
        let verdicts = fenced_stores(&read(&file));
        assert!(verdicts.iter().all(|&fenced| fenced), "{file}: {verdicts:?}");
        checked += verdicts.len();
    }
    assert!(checked >= 7, "the five gathers, convert and group_count all report bad ids");
    assert_eq!(fenced_stores(&read("gather.ptx").replace("membar.sys", "membar.gl")), [false; 5]);
}
