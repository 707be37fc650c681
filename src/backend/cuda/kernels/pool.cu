// Pooling bags of rows, without ever storing the rows themselves.
//
// A group of threads takes one bag, or of wide rows one stretch of a bag's columns. It reads each
// row's stretch as one window of aligned words, as rows.cuh says, with LOADS rows in flight. It then
// shifts the words to the start of the stretch, so that a lane always holds the same columns, and
// adds them up in registers. That is in the order of the ids, and so gives the CPU's bits.
#include "bags.cuh"
#include "rows.cuh"

constexpr int LOADS = 4;
constexpr int SCALE_BYTES = 4;

// The output is aligned to its elements, and `rows.window_align` is a word.
struct Pool {
    Rows rows;
    Bags bags;
    u64 elements;  // in a row
    u64 stretches;
    u32 stretch_bytes;  // a lane's word fewer than a window, unless every row starts on a word
    Number from;
    Number to;
    u32 from_size_log2;
};

// A lane's columns of the bag so far.
struct Sums {
    float single[WORD];
    double twice[2];  // for a table of F64
    u64 members;
};

DEVICE float weighted(float sum, float weight, float value) { return __fadd_rn(sum, __fmul_rn(weight, value)); }
DEVICE double weighted(double sum, double weight, double value) { return __dadd_rn(sum, __dmul_rn(weight, value)); }

// Takes in the N values of the row at `position`.
template <int N, typename Real, typename Value>
DEVICE void merge(const Bags& bags, Real* sums, bool is_first, u64 position, Value value) {
    const Real weight = bags.weights ? load_float<Real>(bags.weight_type, bags.weights, position) : 1;
#pragma unroll
    for (int i = 0; i < N; ++i) {
        const Real x = value(i), larger = is_first || x > sums[i] ? x : sums[i];
        sums[i] = bags.mode == MAX ? larger : weighted(sums[i], weight, x);
    }
}

DEVICE void merge_word(const Pool& p, Sums& sums, uint4 word, float scale, u64 position) {
    const bool is_first = sums.members++ == 0;
    auto at = [=](int byte) { return quarter_of(word, byte) >> 8 * (byte & 3); };
    float* single = sums.single;
    if (p.from == F32) return merge<4>(p.bags, single, is_first, position, [=](int i) { return __uint_as_float(at(4 * i)); });
    if (p.from == F16) return merge<8>(p.bags, single, is_first, position, [=](int i) { return from_f16(at(2 * i)); });
    if (p.from == BF16) return merge<8>(p.bags, single, is_first, position, [=](int i) { return from_bf16(at(2 * i)); });
    if (p.from == E4M3) return merge<16>(p.bags, single, is_first, position, [=](int i) { return from_e4m3(at(i)); });
    if (p.from == E5M2) return merge<16>(p.bags, single, is_first, position, [=](int i) { return from_e5m2(at(i)); });
    if (p.from == INT8_ROWWISE) {
        return merge<16>(p.bags, single, is_first, position, [=](int i) { return __fmul_rn((signed char)at(i), scale); });
    }
    merge<2>(p.bags, sums.twice, is_first, position, [=](int i) { return __hiloint2double(at(8 * i + 4), at(8 * i)); });
}

template <typename Real>
DEVICE void store_element(const Pool& p, u64 out, u64 column, Real sum, u64 members) {
    if (column >= p.elements) return;
    if (p.bags.mode == MEAN && members) sum /= (Real)members;
    if (p.to == F32) {
        global<float>(out)[column] = sum;
    } else if (p.to == F64) {
        global<double>(out)[column] = sum;
    } else {
        global<u16>(out)[column] = p.to == F16 ? to_f16(sum) : to_bf16(sum);
    }
}

// `byte` is where this lane's word lies in a stored row. A scale's columns wrap to beyond the row.
DEVICE void store_sums(const Pool& p, Sums sums, u64 out, u64 byte) {
    const u64 first = (byte >> p.from_size_log2) - (p.from == INT8_ROWWISE ? SCALE_BYTES : 0);
    if (p.from == F64) {
        store_element(p, out, first, sums.twice[0], sums.members);
        return store_element(p, out, first + 1, sums.twice[1], sums.members);
    }
#pragma unroll 1
    for (int i = 0; i < WORD >> p.from_size_log2; ++i) {
        store_element(p, out, first + i, sums.single[0], sums.members);
        // An array that is indexed at run time would leave the registers.
#pragma unroll
        for (int j = 1; j < WORD; ++j) sums.single[j - 1] = sums.single[j];
    }
}

// One of a bag's rows on its way across the link.
struct Read {
    u64 source;  // 0 for a row of zeros
    bool is_member;
    uint4 word;
};

// Finds the rows of the LOADS ids from `position` on, and starts reading this lane's word of each.
DEVICE void begin_reads(const Pool& p, u64 position, u64 end, u64 byte, Tally& tally, Read (&reads)[LOADS]) {
    const Rows& r = p.rows;
    u64 at[LOADS], row[LOADS] = {}, source[LOADS];
    bool tallied[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) at[i] = min(position + i, end - 1);
    if (position < end) load_ids(r.ids, at, row);
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
        row[i] = row_of(r.ids, row[i]);
        const bool valid = row[i] < r.ids.table_rows;
        reads[i].is_member = position + i < end && !(valid && row[i] == p.bags.padding_row);
        source[i] = reads[i].is_member && valid ? r.source + row[i] * r.source_stride : 0;
        tallied[i] = byte == 0;
        if (reads[i].is_member && !valid) tally.first_bad = min(tally.first_bad, at[i]);
    }
    if (r.cache.index) prefer_cached(r, row, tallied, tally, source);
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
        reads[i].source = source[i];
        reads[i].word = begin_read(r, source[i], byte - source[i] % WORD);
    }
}

// The row's sixteen bytes from `byte` on. Every lane of the warp must call this together.
DEVICE uint4 finish(const Rows& r, const Read& read, u64 byte, u32 lanes) {
    const u32 lead = read.source % WORD;
    const uint4 word = finish_read(r, read.source, byte - lead, read.word);
    if (!__any_sync(WHOLE_WARP, lead)) return word;
    auto from_next_lane = [=](u32 quarter) { return __shfl_down_sync(WHOLE_WARP, quarter, 1, lanes); };
    const uint4 next = make_uint4(from_next_lane(word.x), from_next_lane(word.y), from_next_lane(word.z), from_next_lane(word.w));
    return lead ? shift_in(word, next, WORD - lead) : word;
}

// The first stretch holds the scale. The others have to read it.
DEVICE float scale_of(u64 source, uint4 word, bool is_first_stretch, u32 lanes) {
    u32 bits = __shfl_sync(WHOLE_WARP, word.x, 0, lanes);
    if (is_first_stretch || !source) return __uint_as_float(bits);
    if (source % SCALE_BYTES == 0) return __ldg((const float*)source);
#pragma unroll
    for (int i = SCALE_BYTES - 1; i >= 0; --i) bits = bits << 8 | __ldg((const u8*)source + i);
    return __uint_as_float(bits);
}

DEVICE void pool_bags(const Pool& p, Threads threads) {
    const Rows& r = p.rows;
    const u32 lanes = 1 << r.lanes_log2, lane = threadIdx.x & (lanes - 1);
    const u64 items = p.bags.count * p.stretches, groups = threads.count >> r.lanes_log2;
    Tally tally;

    for (u64 item = threads.index >> r.lanes_log2; __any_sync(WHOLE_WARP, item < items); item += groups) {
        const u64 bag = item / p.stretches, stretch = item - bag * p.stretches;
        const u64 byte = stretch * p.stretch_bytes + lane * WORD;
        const Span span = item < items ? span_of(p.bags, r.ids, p.bags.first + bag) : Span{0, 0, NONE};
        if (span.bad_offset != NONE && byte == 0) report_bad_offset(r.ids, span.bad_offset);

        Sums sums = {};
        for (u64 position = span.begin; __any_sync(WHOLE_WARP, position < span.end);) {
            Read reads[LOADS];
            begin_reads(p, position, span.end, byte, tally, reads);
#pragma unroll 1
            for (int left = LOADS; left; --left, ++position) {
                const uint4 word = finish(r, reads[0], byte, lanes);
                const float scale = p.from == INT8_ROWWISE ? scale_of(reads[0].source, word, stretch == 0, lanes) : 0;
                if (reads[0].is_member) merge_word(p, sums, word, scale, position);
#pragma unroll
                for (int i = 1; i < LOADS; ++i) reads[i - 1] = reads[i];
            }
        }
        if (item < items && lane * WORD < p.stretch_bytes) store_sums(p, sums, r.out + bag * r.out_stride, byte);
    }
    const u64 begin = offset_at(p.bags, r.ids, p.bags.first), end = offset_at(p.bags, r.ids, p.bags.first + p.bags.count);
    const u64 asked = begin <= end && end <= r.ids.count ? end - begin : 0;
    report(r, threads, tally, asked, asked, lane);
}

KERNEL pool(const Pool p) { pool_bags(p, whole_grid()); }

KERNEL pool_parts(const Parts parts) {
    for_each_part<Pool>(parts, [](const Pool& p, Threads threads) { pool_bags(p, threads); });
}
