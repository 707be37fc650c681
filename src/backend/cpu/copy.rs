//! Copying a block of rows whose addresses are known, with a loop for each class of width.

use super::ahead::{LINES_AHEAD, for_each_row};
#[cfg(target_arch = "x86_64")]
use super::line::x86;
use super::line::{
    InstructionSet, LINE, Line, Portable, Prefetcher, Vectors, end_streaming, prefetch_near,
};

pub(super) struct Block<'a> {
    /// Each row's address, and then [`PADDING`](super::ahead::PADDING).
    pub sources: &'a [*const u8],
    pub row_bytes: usize,
    pub out: *mut u8,
    pub out_stride: usize,
    /// Whether to use streaming stores, which bypass the caches, where the rows allow it.
    pub stream: bool,
}

/// # Safety
/// Each row's address must be readable for a row, and `out` writable for as many rows, with no overlap.
#[inline]
pub(super) unsafe fn copy_block(block: &Block<'_>, instructions: InstructionSet) {
    // SAFETY: the rows are valid on both sides, each arm has the widths that its loop needs, and
    // an `InstructionSet` proves that the CPU has it.
    unsafe {
        match (block.row_bytes, instructions.0) {
            (0, _) => {}
            (1, _) => copy_narrow::<1>(block),
            (2..4, _) => copy_narrow::<2>(block),
            (4..8, _) => copy_narrow::<4>(block),
            (8..16, _) => copy_narrow::<8>(block),
            (16..32, _) => copy_narrow::<16>(block),
            (32..LINE, _) => copy_narrow::<32>(block),
            (_, Vectors::Portable) => copy_wide::<Portable>(block),
            #[cfg(target_arch = "x86_64")]
            (_, Vectors::Avx2) => copy_wide_avx2(block),
            #[cfg(target_arch = "x86_64")]
            (_, Vectors::Avx512) => copy_wide_avx512(block),
        }
    }
}

/// Rows of `N` to `2 * N` bytes, as two moves of `N` that overlap in the middle.
unsafe fn copy_narrow<const N: usize>(block: &Block<'_>) {
    let &Block { sources, row_bytes, mut out, out_stride, .. } = block;
    let (prefetcher, last) = (Prefetcher::new(), row_bytes - N);
    for_each_row(
        sources,
        row_bytes,
        prefetcher,
        #[inline(always)]
        |source, ahead| {
            prefetcher.ask(ahead.wrapping_add(row_bytes - 1));
            // SAFETY: both moves lie within one row, on each side.
            unsafe {
                source.copy_to_nonoverlapping(out, N);
                source.add(last).copy_to_nonoverlapping(out.add(last), N);
            }
            out = out.wrapping_add(out_stride);
        },
    );
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn copy_wide_avx2(block: &Block<'_>) {
    // SAFETY: the block is as `copy_block` requires, and AVX2 is enabled.
    unsafe { copy_wide::<x86::Avx2>(block) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512bw")]
unsafe fn copy_wide_avx512(block: &Block<'_>) {
    // SAFETY: the block is as `copy_block` requires, and AVX-512 is enabled.
    unsafe { copy_wide::<x86::Avx512>(block) }
}

/// Rows of at least a line.
#[inline(always)]
unsafe fn copy_wide<L: Line>(block: &Block<'_>) {
    let &Block { row_bytes, out, out_stride, stream, .. } = block;
    // SAFETY: the block is as `copy_block` requires, and each loop gets the output that it needs.
    unsafe {
        match (stream && out_stride == row_bytes, (out.addr() | row_bytes) % LINE) {
            (false, _) => store_rows::<L>(block),
            (true, 0) => stream_whole_lines::<L>(block),
            (true, _) => stream_rows::<L>(block),
        }
    }
}

#[inline(always)]
unsafe fn store_rows<L: Line>(block: &Block<'_>) {
    let &Block { sources, row_bytes, mut out, out_stride, .. } = block;
    let (prefetcher, last) = (Prefetcher::new(), row_bytes - LINE);
    let asks_for_output = !prefetcher.is_deep() || out_stride != row_bytes;
    let out_lead = match out_stride == row_bytes {
        true => LINES_AHEAD * LINE,
        false => out_stride.wrapping_mul((LINES_AHEAD * LINE).div_ceil(row_bytes)),
    };
    for_each_row(
        sources,
        row_bytes,
        prefetcher,
        #[inline(always)]
        |source, ahead| {
            let copy_line = |at: usize| {
                prefetcher.ask(ahead.wrapping_add(at + LINE - 1));
                if asks_for_output {
                    prefetch_near(out.wrapping_add(out_lead).wrapping_add(at));
                }
                // SAFETY: every line starts at or before `last`, so it lies within the row on each side.
                unsafe { L::load(source.add(at)).store(out.add(at)) };
            };
            let mut at = 0;
            while at < last {
                copy_line(at);
                at += LINE;
            }
            copy_line(last);
            out = out.wrapping_add(out_stride);
        },
    );
}

/// Streams contiguous output whose rows are whole aligned lines.
#[inline(always)]
unsafe fn stream_whole_lines<L: Line>(block: &Block<'_>) {
    let (&Block { sources, row_bytes, mut out, .. }, prefetcher) = (block, Prefetcher::new());
    for_each_row(
        sources,
        row_bytes,
        prefetcher,
        #[inline(always)]
        |source, ahead| {
            let mut at = 0;
            while at < row_bytes {
                prefetcher.ask(ahead.wrapping_add(at + LINE - 1));
                // SAFETY: the line lies within the row on each side, and is aligned in the output.
                unsafe { L::load(source.add(at)).stream(out.add(at)) };
                at += LINE;
            }
            out = out.wrapping_add(row_bytes);
        },
    );
    end_streaming();
}

/// Streams any contiguous output as whole aligned lines. A line that two rows share is put together
/// first, because streaming part of a line costs more than storing it.
#[inline(always)]
unsafe fn stream_rows<L: Line>(block: &Block<'_>) {
    let (&Block { sources, row_bytes, mut out, .. }, prefetcher) = (block, Prefetcher::new());
    let mut previous_end: *const u8 = std::ptr::null();
    for_each_row(
        sources,
        row_bytes,
        prefetcher,
        #[inline(always)]
        |source, ahead| {
            let head = out.addr().wrapping_neg() % LINE;
            // SAFETY: loads stay within a row, which is at least a line long. The stores cover the
            // output once, in order: the bytes before its first aligned line, then the aligned lines.
            unsafe {
                match (head, previous_end.is_null()) {
                    (0, _) => {}
                    (_, true) => source.copy_to_nonoverlapping(out, head),
                    _ => L::seam(previous_end, source, head).stream(out.add(head).sub(LINE)),
                }
                let mut at = head;
                while at + LINE <= row_bytes {
                    prefetcher.ask(ahead.wrapping_add(at - head + LINE));
                    L::load(source.add(at)).stream(out.add(at));
                    at += LINE;
                }
                prefetcher.ask(ahead.wrapping_add(row_bytes - 1));
                (previous_end, out) = (source.add(row_bytes), out.add(row_bytes));
            }
        },
    );
    if !previous_end.is_null() {
        let tail = out.addr() % LINE;
        // SAFETY: these are the last row's bytes past the last aligned line.
        unsafe { previous_end.sub(tail).copy_to_nonoverlapping(out.sub(tail), tail) };
    }
    end_streaming();
}

#[cfg(test)]
mod tests {
    use super::super::ahead::PADDING;
    use super::*;

    /// The conformance suite sees only this CPU's best instructions, and streams only large results.
    #[test]
    fn every_loop_copies_exactly_its_rows() {
        let table: Vec<u8> = (0..8000).map(|at| (at % 251) as u8).collect();
        let starts = [4100, 3, 1777, 64, 3, 2900];
        let rows = starts.map(|start| table[start..].as_ptr());
        let sources = [&rows[..], &[std::ptr::null(); PADDING]].concat();
        for instructions in InstructionSet::available() {
            for row_bytes in (0..=200).chain([400, 512, 2408]) {
                for (stream, gap, offset) in [(false, 0, 1), (true, 5, 0)]
                    .into_iter()
                    .chain((0..LINE).map(|offset| (true, 0, offset)))
                {
                    let out_stride = row_bytes + gap;
                    let mut out = vec![0xEE; offset + starts.len() * out_stride + LINE];
                    let mut expected = out.clone();
                    for (row, start) in starts.into_iter().enumerate() {
                        expected[offset + row * out_stride..][..row_bytes]
                            .copy_from_slice(&table[start..][..row_bytes]);
                    }
                    let block = Block {
                        sources: &sources,
                        row_bytes,
                        out: out[offset..].as_mut_ptr(),
                        out_stride,
                        stream,
                    };
                    // SAFETY: the slicing above shows that every row is in bounds.
                    unsafe { copy_block(&block, instructions) };
                    assert!(out == expected, "{instructions:?}, {row_bytes} bytes at {offset}");
                }
            }
        }
    }
}
