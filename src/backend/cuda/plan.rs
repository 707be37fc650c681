//! Choosing a gather's launch from the rows, the batch and the GPU. `kernels/rows.cuh` explains the terms.

use crate::backend::Plan;
use crate::backend::interface::DeviceRows;

const WORD: u64 = 16;
const LINE: u64 = 128;
const WARP: u32 = 32;
const LANES_PER_LINE: u32 = (LINE / WORD) as u32;
pub(super) const MOST_THREADS: u32 = 512;
/// With 512 threads, 32 KiB in flight on each multiprocessor. PCIe 5 holds about 110 KiB.
const LOADS: u32 = 4;
/// The kernel adds two window numbers in 32 bits, and the narrowest window of a wide row is a line.
pub(super) const WIDEST_ROW: usize = 1 << 37;

/// Where rows start and how long they are, in the device's addresses.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rows {
    pub start: u64,
    pub count: u64,
    pub stride: u64,
    pub bytes: u64,
}

impl From<DeviceRows> for Rows {
    fn from(rows: DeviceRows) -> Self {
        Self {
            start: rows.start.pointer(),
            count: rows.rows as u64,
            stride: rows.row_stride as u64,
            bytes: rows.row_bytes as u64,
        }
    }
}

/// The most that a row of any of `sources` reaches. They have one width.
pub(super) fn reach(sources: &[Rows], align: u64) -> u64 {
    sources.iter().map(|rows| rows.reach(align)).max().expect("there is a source")
}

impl Rows {
    /// The most bytes from a row's start, rounded down to `align`, to its end.
    fn reach(self, align: u64) -> u64 {
        let step = 1 << (self.stride | align).trailing_zeros();
        align - step + self.start % step + self.bytes
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Launch {
    /// One for each multiprocessor that is used.
    pub blocks: u32,
    pub threads: u32,
    pub loads: u32,
    pub lanes: u32,
    pub windows: u32,
    pub window_align: u32,
}

/// The multiprocessors to use when the caller sets no budget.
pub(super) fn default_sms(sms: u32, behind_pcie: bool) -> u32 {
    // A handful fills PCIe. A quarter leaves a margin for that, and most of the GPU for training.
    if behind_pcie { (sms / 4).max(8).min(sms) } else { sms }
}

impl Launch {
    /// For at least one id, whose row may be in any of `rows`, on at most `sms` multiprocessors.
    pub(super) fn new(rows: &[Rows], ids: u64, sms: u32, plan: Plan) -> Self {
        let words = reach(rows, WORD).div_ceil(WORD);
        let whole_row = (words <= WARP.into()).then(|| (words as u32).next_power_of_two());
        let lanes = plan.lanes.or(whole_row).unwrap_or_else(|| lanes_for_wide_rows(rows));
        let (lanes, windows, window_align) = match whole_row {
            Some(needed) if lanes >= needed => (lanes, 1, WORD),
            // Fewer lanes than a line has words would ask for a line twice.
            Some(needed) if needed <= LANES_PER_LINE => (needed, 1, WORD),
            _ => {
                let lanes = lanes.max(LANES_PER_LINE);
                (lanes, windows_of(rows, lanes), LINE)
            }
        };

        // A small batch is spread over all the multiprocessors, so that it is all in flight at
        // once.
        let work = ids.saturating_mul(windows * u64::from(lanes));
        let per_sm = work.div_ceil(sms.into());
        let threads = plan
            .threads
            .unwrap_or(per_sm.clamp(WARP.into(), MOST_THREADS.into()).next_power_of_two() as u32);
        let turns = per_sm.div_ceil(threads.into());
        Self {
            blocks: work.div_ceil(threads.into()).min(sms.into()) as u32,
            threads,
            loads: plan.loads.unwrap_or(turns.min(LOADS.into()).next_power_of_two() as u32),
            lanes,
            windows: windows as u32,
            window_align: window_align as u32,
        }
    }

    /// Limits the reads in flight. Ordering the ids gains less as those reads span more of the
    /// table.
    pub(super) fn keep_reads_close(&mut self) {
        /// 256 KiB, which is still twice what fills PCIe 5.
        const WORDS_IN_FLIGHT: u32 = 16_384;
        let enough = WORDS_IN_FLIGHT.div_ceil(self.blocks * self.threads).next_power_of_two();
        self.loads = self.loads.min(enough);
    }
}

fn windows_of(rows: &[Rows], lanes: u32) -> u64 {
    reach(rows, LINE).div_ceil(u64::from(lanes) * WORD)
}

/// The widest window that keeps three lanes in four busy. Wider ones have fewer edges to store in parts.
fn lanes_for_wide_rows(rows: &[Rows]) -> u32 {
    let busy =
        |&lanes: &u32| 4 * rows[0].bytes >= 3 * windows_of(rows, lanes) * u64::from(lanes) * WORD;
    [WARP, WARP / 2].into_iter().find(busy).unwrap_or(LANES_PER_LINE)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn launch(start: u64, bytes: u64, ids: u64, plan: &str) -> Launch {
        Launch::new(
            &[Rows { start, count: 1 << 20, stride: bytes, bytes }],
            ids,
            16,
            plan.parse().unwrap(),
        )
    }

    #[test]
    fn windows_cover_every_row_and_split_no_line() {
        for plan in ["auto", "lanes=1", "lanes=4", "lanes=8", "lanes=32"] {
            for bytes in (1..700).chain([2408, 5732]) {
                for start in [0, 1, 16, 64, 127] {
                    let Launch { lanes, windows, window_align, .. } =
                        launch(start, bytes, 1000, plan);
                    let lead = |row| (start + row * bytes) % u64::from(window_align);
                    let covered = u64::from(lanes * windows) * WORD;
                    assert!(
                        (0..LINE).all(|row| lead(row) + bytes <= covered),
                        "{plan} {bytes} {start}"
                    );
                    assert!(windows == 1 || (lanes >= 8 && window_align == 128));
                }
            }
        }
    }

    #[test]
    fn an_ordered_gather_keeps_only_enough_reads_in_flight() {
        let loads = |blocks| {
            let mut launch = Launch { blocks, ..launch(0, 512, 1 << 20, "auto") };
            launch.keep_reads_close();
            launch.loads
        };
        assert_eq!([1, 8, 16, 33, 132].map(loads), [4, 4, 2, 1, 1]);
    }

    #[test]
    fn narrow_rows_share_a_warp() {
        let lanes = |bytes| launch(0, bytes, 1000, "auto").lanes;
        assert_eq!([4, 47, 64, 188, 400, 512, 4096].map(lanes), [1, 4, 4, 16, 32, 32, 32]);
    }

    #[test]
    fn the_grid_follows_the_batch_up_to_the_budget() {
        let shape = |ids| {
            let launch = launch(0, 512, ids, "auto");
            (launch.blocks, launch.threads, launch.loads)
        };
        assert_eq!(shape(1), (1, 32, 1));
        assert_eq!(shape(64), (16, 128, 1));
        assert_eq!(shape(1 << 40), (16, 512, 4));
        assert_eq!([6, 40, 132].map(|sms| default_sms(sms, true)), [6, 10, 33]);
    }
}
