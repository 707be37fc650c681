//! Copying a block of rows whose addresses are known, with a loop for each class of width.

#[cfg(target_arch = "x86_64")]
use super::line::x86;
use super::line::{
    InstructionSet, LINE, Line, Portable, Vectors, end_streaming, prefetch, prefetch_output,
};

/// Lines asked for ahead of the one being copied: enough to cover memory's latency.
const LINES_AHEAD: usize = 32;
/// A row's first line is asked for this much earlier still, to have its address translated by then.
const TRANSLATION_LEAD: usize = 4;

pub(super) struct Block<'a> {
    pub sources: &'a [*const u8],
    pub row_bytes: usize,
    pub out: *mut u8,
    pub out_stride: usize,
    /// Whether to write round the caches, where the rows allow it.
    pub stream: bool,
}

/// # Safety
/// Each source must be readable for a row, and `out` writable for as many rows, with no overlap.
#[inline]
pub(super) unsafe fn copy_block(block: &Block<'_>, instructions: InstructionSet) {
    // SAFETY: the caller vouches for the memory, each arm has the widths that its loop needs, and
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
    let (sources, last) = (block.sources, block.row_bytes - N);
    let ask_for = |source: *const u8| {
        prefetch(source);
        prefetch(source.wrapping_add(block.row_bytes - 1));
    };
    sources.iter().take(LINES_AHEAD).copied().for_each(ask_for);
    for (index, &source) in sources.iter().enumerate() {
        if let Some(&ahead) = sources.get(index + LINES_AHEAD) {
            ask_for(ahead);
        }
        // SAFETY: both moves lie within one row, on each side.
        unsafe {
            let out = block.out.add(index * block.out_stride);
            source.copy_to_nonoverlapping(out, N);
            source.add(last).copy_to_nonoverlapping(out.add(last), N);
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn copy_wide_avx2(block: &Block<'_>) {
    // SAFETY: the caller's promises, and AVX2 is enabled.
    unsafe { copy_wide::<x86::Avx2>(block) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512bw")]
unsafe fn copy_wide_avx512(block: &Block<'_>) {
    // SAFETY: the caller's promises, and AVX-512 is enabled.
    unsafe { copy_wide::<x86::Avx512>(block) }
}

/// Rows of at least a line.
#[inline(always)]
unsafe fn copy_wide<L: Line>(block: &Block<'_>) {
    let rows_ahead = (LINES_AHEAD * LINE).div_ceil(block.row_bytes);
    for &source in block.sources.iter().take(rows_ahead) {
        let head = block.row_bytes.min(LINES_AHEAD * LINE);
        (0..head).step_by(LINE).for_each(|at| prefetch(source.wrapping_add(at)));
    }
    // SAFETY: the caller's promises, and streaming is chosen only for contiguous output.
    unsafe {
        match block.stream && block.out_stride == block.row_bytes {
            true => stream_rows::<L>(block, rows_ahead),
            false => store_rows::<L>(block, rows_ahead),
        }
    }
}

/// The row to prefetch while row `index` is copied. Near the end it is that row itself.
#[inline(always)]
pub(super) fn row_ahead(sources: &[*const u8], index: usize, rows_ahead: usize) -> *const u8 {
    if let Some(&far) = sources.get(index + TRANSLATION_LEAD * (rows_ahead + 1)) {
        prefetch(far);
    }
    *sources.get(index + rows_ahead).unwrap_or(&sources[index])
}

#[inline(always)]
unsafe fn store_rows<L: Line>(block: &Block<'_>, rows_ahead: usize) {
    let last = block.row_bytes - LINE;
    let is_contiguous = block.out_stride == block.row_bytes;
    let out_lead =
        if is_contiguous { LINES_AHEAD * LINE } else { block.out_stride.wrapping_mul(rows_ahead) };
    for (index, &source) in block.sources.iter().enumerate() {
        let ahead = row_ahead(block.sources, index, rows_ahead);
        // SAFETY: every line starts at or before `last`, so it lies within the row on each side.
        unsafe {
            let out = block.out.add(index * block.out_stride);
            let out_ahead = out.wrapping_add(out_lead);
            let mut at = 0;
            while at < last {
                prefetch(ahead.add(at));
                prefetch_output(out_ahead.wrapping_add(at));
                L::load(source.add(at)).store(out.add(at));
                at += LINE;
            }
            prefetch_output(out_ahead.wrapping_add(last));
            prefetch(ahead.add(last));
            prefetch(ahead.add(last + LINE - 1));
            L::load(source.add(last)).store(out.add(last));
        }
    }
}

/// Streams contiguous output as whole aligned lines. A line that two rows share is put together
/// first, because streaming part of a line costs more than storing it.
#[inline(always)]
unsafe fn stream_rows<L: Line>(block: &Block<'_>, rows_ahead: usize) {
    let row_bytes = block.row_bytes;
    let mut out = block.out;
    let mut previous_end: *const u8 = std::ptr::null();
    // SAFETY: loads stay within a row, which is at least a line long. The stores cover the output
    // once, in order: the bytes before its first aligned line, the aligned lines, and the rest.
    unsafe {
        for (index, &source) in block.sources.iter().enumerate() {
            let ahead = row_ahead(block.sources, index, rows_ahead);
            let head = out.addr().wrapping_neg() % LINE;
            match (head, index) {
                (0, _) => {}
                (_, 0) => source.copy_to_nonoverlapping(out, head),
                _ => L::seam(previous_end, source, head).stream(out.add(head).sub(LINE)),
            }
            prefetch(ahead);
            let mut at = head;
            while at + LINE <= row_bytes {
                prefetch(ahead.add(at + LINE - 1));
                L::load(source.add(at)).stream(out.add(at));
                at += LINE;
            }
            prefetch(ahead.add(row_bytes - 1));
            previous_end = source.add(row_bytes);
            out = out.add(row_bytes);
        }
        if !block.sources.is_empty() {
            let tail = out.addr() % LINE;
            previous_end.sub(tail).copy_to_nonoverlapping(out.sub(tail), tail);
        }
    }
    end_streaming();
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The conformance suite sees only this CPU's best instructions, and streams only large results.
    #[test]
    fn every_loop_copies_exactly_its_rows() {
        let table: Vec<u8> = (0..8000).map(|at| (at % 251) as u8).collect();
        let starts = [4100, 3, 1777, 64, 3, 2900];
        let sources = starts.map(|start| table[start..].as_ptr());
        for instructions in InstructionSet::available() {
            for row_bytes in (0..=200).chain([400, 512, 2408]) {
                for (stream, gap, offset) in [(false, 0, 1), (true, 5, 0)]
                    .into_iter()
                    .chain((0..LINE).step_by(7).map(|offset| (true, 0, offset)))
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
