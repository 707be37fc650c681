//! Each feature from Rust, beside what a Rust program would use instead, on the very same memory.
//!
//!     cargo bench --bench peers [FILTER]
//!
//! After criterion's own output comes a table of ratios, from the same timings. As a test
//! (`cargo test --bench peers`) it only checks that the answers agree, on a small table.

mod graphs;
mod race;
mod raw_ids;
mod reading;
mod table;
mod writing;

use race::Races;
use table::Table;

fn main() {
    let mut races = Races::new();
    let table = Table::new(races.rows());
    for ids in races.batch_sizes() {
        reading::gather(&mut races, &table, ids);
        reading::allocate_and_gather(&mut races, &table, ids);
        reading::convert(&mut races, &table, ids);
        reading::pool(&mut races, &table, ids);
        reading::collection(&mut races, &table, ids);
        reading::epoch(&mut races, &table, ids);
        writing::write(&mut races, &table, ids);
        writing::index_add(&mut races, &table, ids);
        writing::step(&mut races, &table, ids);
        graphs::build(&mut races, ids);
    }
    raw_ids::look_up(&mut races);
    raw_ids::growing_table(&mut races);
    graphs::sample(&mut races);
    races.finish();
}
