// An optimiser's step, in place across the link. cpu/formulas.rs has the same arithmetic.
//
//   step_describe   for each id: its row, its bag, and its share of that bag's gradient
//   (group.cu)      for each distinct row, a leader among its ids
//   step_count, step_allot, step_list   for each leader, a list of its row's shares
//   step_winners    for max pooling only: which id gets each column's gradient
//   step_apply      sums each list in registers, and reads and writes the row and its state
//
// So the scratch holds a few words for each id, and no row. A list is in no fixed order.
//
// Several parts share one scratch, in which each has a range of places for its ids. Their tables' rows
// are numbered in one range of keys, so one grouping serves them all.
#include "bags.cuh"
#include "cache.cuh"
#include "grouping.cuh"
#include "parts.cuh"

constexpr int LOADS = 4;

enum Algorithm : u32 { SGD, ADAGRAD, ROWWISE_ADAGRAD, ADAM };

// Rows that are aligned to their elements.
struct Table {
    u64 start;
    u64 stride;
};

struct Rule {
    u64 rounding_seed;
    u32 rounds_stochastically;
    Algorithm algorithm;
    float lr;
    float eps;
    float rate_m;
    float rate_v;
    float weight_decay;
    float kept;  // multiplies a row before it moves
};

struct Totals {
    u32 is_called_off;  // by a bad id or offset; then no row changes
    u32 listed;
};

// What an id gets of the gradient of `bag`.
struct Share {
    u32 bag;
    u32 amount;  // the bits of a float or, for max pooling, the id's position
    u32 part;
};

struct Step {
    Ids ids;
    Bags bags;
    Grouping grouping;
    Rule rule;
    Table weights;
    Table m;  // Adam's first state
    Table v;  // Adam's second, or Adagrad's only one
    Table gradients;
    Cache cache;     // of the weights, which is written with them
    Totals* totals;  // zeros at first
    u32* counts;     // for each leader, the length of its list; zeros at first
    u32* ends;       // for each leader, where its list ends so far
    u64* keys;       // for each place; NONE at first
    Share* shares;   // for each place
    Share* lists;
    u32* winners;  // for each column of each bag
    u64 first_key;
    u64 first_place;
    u64 elements;
    Number weight_type;
    Number gradient_type;
    u32 lanes_log2;
    u32 part;
};

DEVICE u64 row_at(const Table& table, u64 row) { return table.start + row * table.stride; }

// A bad offset calls the step off.
DEVICE Span checked_span(const Step& s, u64 bag) {
    const Span span = span_of(s.bags, s.ids, bag);
    if (span.bad_offset != NONE) {
        s.totals->is_called_off = 1;
        report_bad_offset(s.ids, span.bad_offset);
    }
    return span;
}

// A thread for each bag.
DEVICE void describe_ids(const Step& s, Threads threads) {
    u64 first_bad = NONE;
    for (u64 bag = threads.index; bag < s.bags.count; bag += threads.count) {
        const Span span = checked_span(s, s.bags.first + bag);
        u32 members = 0;
#pragma unroll 1
        for (u64 position = span.begin; position < span.end; ++position) {
            const u64 row = row_of(s.ids, load_id(s.ids, position));
            const bool valid = row < s.ids.table_rows, is_padding = valid && row == s.bags.padding_row;
            if (!valid) first_bad = min(first_bad, position);
            if (valid && !is_padding) s.keys[s.first_place + position] = s.first_key + row;
            members += !is_padding;
        }
        const float equal_share = s.bags.mode == MEAN ? 1.0f / members : 1.0f;
#pragma unroll 1
        for (u64 position = span.begin; position < span.end; ++position) {
            const float share = s.bags.weights ? load_float<float>(s.bags.weight_type, s.bags.weights, position) : equal_share;
            s.shares[s.first_place + position] = {(u32)bag, s.bags.mode == MAX ? (u32)position : __float_as_uint(share), s.part};
        }
    }
    if (first_bad == NONE || s.ids.bounds != RAISE) return;
    s.totals->is_called_off = 1;
    report_bad_id(s.ids, first_bad);
}

KERNEL step_describe(const Step s) { describe_ids(s, whole_grid()); }

KERNEL step_describe_parts(const Parts parts) {
    for_each_part<Step>(parts, [](const Step& s, Threads threads) {
        describe_ids(s, threads);
        // Offsets that fall between two parts' bags would give both parts the same places.
        if (s.part != 0) return;
        for (u64 bag = threads.index; bag < s.bags.total; bag += threads.count) checked_span(s, bag);
    });
}

// In the next three, `ids.count` is the number of places.
KERNEL step_count(const Step s) {
    for (u32 position = thread_index(); position < s.ids.count; position += thread_count()) {
        if (s.keys[position] != NONE) atomicAdd(s.counts + s.grouping.leaders[position], 1);
    }
}

KERNEL step_allot(const Step s) {
    for (u32 position = thread_index(); position < s.ids.count; position += thread_count()) {
        if (const u32 count = s.counts[position]) s.ends[position] = atomicAdd(&s.totals->listed, count);
    }
}

KERNEL step_list(const Step s) {
    for (u32 position = thread_index(); position < s.ids.count; position += thread_count()) {
        if (s.keys[position] != NONE) s.lists[atomicAdd(s.ends + s.grouping.leaders[position], 1)] = s.shares[position];
    }
}

// A thread for each column of each bag. Of equal values the first wins, as in pool.cu.
KERNEL step_winners(const Step s) {
    for (u64 item = thread_index(); item < s.bags.count * s.elements; item += thread_count()) {
        const Span span = span_of(s.bags, s.ids, s.bags.first + item / s.elements);
        u32 winner = ~0u;
        float largest = 0;
#pragma unroll 1
        for (u64 position = span.begin; position < span.end; ++position) {
            const u64 row = row_of(s.ids, load_id(s.ids, position));
            const bool valid = row < s.ids.table_rows;
            if (valid && row == s.bags.padding_row) continue;
            const float value = valid ? load_float<float>(s.weight_type, row_at(s.weights, row), item % s.elements) : 0;
            if (winner == ~0u || value > largest) winner = position, largest = value;
        }
        s.winners[item] = winner;
    }
}

// As `split_seed` in rule.rs.
DEVICE u64 split_seed(u64 seed, u64 index) {
    u64 bits = seed + (index + 1) * 0x9E3779B97F4A7C15ull;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
    return bits ^ bits >> 31;
}

// As the functions of cpu/floats.rs, which say why this works.
DEVICE u16 round_stochastically(Number type, float value, u32 row_seed, u32 column) {
    u32 noise = row_seed + column * 0x9E3779B9u;
    noise = (noise ^ noise >> 16) * 0x85EBCA6Bu;
    noise = (noise ^ noise >> 13) * 0xC2B2AE35u;
    const u32 bits = __float_as_uint(value), magnitude = bits & 0x7FFFFFFF;
    const bool is_nan = magnitude > 0x7F800000;
    if (type == BF16) return is_nan ? 0x7FC0 : (bits + (noise >> 16)) >> 16;
    const u32 LEAST_NORMAL = 113 << 23, REBIAS = 112 << 23;
    const u32 lifted = __float_as_uint(__fadd_rn(__uint_as_float(magnitude), __uint_as_float(LEAST_NORMAL)));
    const u32 fields = magnitude < LEAST_NORMAL ? lifted - LEAST_NORMAL : magnitude - REBIAS;
    return (bits >> 16 & 0x8000) | (is_nan ? 0x7E00 : min((fields + (noise >> 19)) >> 13, 0x7C00u));
}

// `cached` is the row's copy in the cache, or 0.
DEVICE void store_weight(const Step& s, u64 row, u64 cached, u64 column, float value) {
    auto store = [&](auto element) {
        global<decltype(element)>(row_at(s.weights, row))[column] = element;
        if (cached) global<decltype(element)>(cached)[column] = element;
    };
    if (s.weight_type == F32) {
        store(value);
    } else if (s.rule.rounds_stochastically) {
        store(round_stochastically(s.weight_type, value, split_seed(s.rule.rounding_seed, row), column));
    } else {
        store(s.weight_type == F16 ? to_f16(value) : to_bf16(value));
    }
}

// A lane's columns of one stretch of a row: `first`, and every `lanes`-th after it.
struct Columns {
    float g[LOADS], w[LOADS], m[LOADS], v[LOADS];
};

// Starts the reads across the link, and sums the row's gradient while they are under way.
// `parts` is null if `s` is the only one.
DEVICE Columns read_columns(const Step& s, const Step* parts, u32 leader, u64 row, u64 first, u32 lanes, bool wants_weights) {
    const Algorithm algorithm = s.rule.algorithm;
    Columns c = {};
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
        const u64 column = first + i * lanes;
        if (column >= s.elements) continue;
        if (wants_weights) c.w[i] = load_float<float>(s.weight_type, row_at(s.weights, row), column);
        if (algorithm == ADAM) c.m[i] = global<float>(row_at(s.m, row))[column];
        if (algorithm == ADAM || algorithm == ADAGRAD) c.v[i] = global<float>(row_at(s.v, row))[column];
    }
    const u32 end = s.ends[leader];
#pragma unroll 2
    for (u32 entry = end - s.counts[leader]; entry < end; ++entry) {
        const Share share = s.lists[entry];
        const u64 gradients = parts ? row_at(parts[share.part].gradients, share.bag) : row_at(s.gradients, share.bag);
#pragma unroll
        for (int i = 0; i < LOADS; ++i) {
            const u64 column = first + i * lanes;
            if (column >= s.elements) continue;
            if (s.bags.mode == MAX && s.winners[share.bag * s.elements + column] != share.amount) continue;
            const float gradient = load_float<float>(s.gradient_type, gradients, column);
            c.g[i] = __fadd_rn(c.g[i], s.bags.mode == MAX ? gradient : __fmul_rn(__uint_as_float(share.amount), gradient));
        }
    }
    if (s.rule.weight_decay == 0) return c;
#pragma unroll
    for (int i = 0; i < LOADS; ++i) c.g[i] = __fadd_rn(c.g[i], __fmul_rn(s.rule.weight_decay, c.w[i]));
    return c;
}

DEVICE float moved(float average, float towards, float rate) {
    return __fadd_rn(average, __fmul_rn(__fsub_rn(towards, average), rate));
}

DEVICE void write_columns(const Step& s, const Columns& c, u64 row, u64 first, u32 lanes, float distance) {
    const Rule& rule = s.rule;
    const u64 row_bytes = s.elements * (s.weight_type == F32 ? 4 : 2);
    const u64 cached = s.cache.index ? cached_row(s.cache, row_bytes, s.cache.index[row / 32], row) : 0;
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
        const u64 column = first + i * lanes;
        if (column >= s.elements) continue;
        float direction = c.g[i];
        if (rule.algorithm == ADAM || rule.algorithm == ADAGRAD) {
            const float square = __fmul_rn(c.g[i], c.g[i]);
            const float v = rule.algorithm == ADAM ? moved(c.v[i], square, rule.rate_v) : __fadd_rn(c.v[i], square);
            global<float>(row_at(s.v, row))[column] = v;
            if (rule.algorithm == ADAM) global<float>(row_at(s.m, row))[column] = direction = moved(c.m[i], c.g[i], rule.rate_m);
            direction /= __fadd_rn(sqrtf(v), rule.eps);
        }
        store_weight(s, row, cached, column, __fsub_rn(__fmul_rn(rule.kept, c.w[i]), __fmul_rn(distance, direction)));
    }
}

// A group of lanes for each distinct row. The groups of a warp may be in different parts.
template <bool IS_JOINED>
DEVICE void apply_rows(const Step& any, const Step* parts) {
    if (any.totals->is_called_off) return;
    const u32 lanes = 1 << any.lanes_log2, lane = threadIdx.x & (lanes - 1), stretch = LOADS * lanes;
    const u32 items = any.grouping.summary->distinct, groups = thread_count() >> any.lanes_log2;

    for (u32 item = thread_index() >> any.lanes_log2; __any_sync(WHOLE_WARP, item < items); item += groups) {
        const u32 leader = item < items ? any.grouping.order[item] : 0;
        const u64 key = item < items ? any.keys[leader] : NONE;
        const Step& s = IS_JOINED ? parts[key == NONE ? 0 : any.shares[leader].part] : any;
        const u64 row = key - s.first_key, elements = key == NONE ? 0 : s.elements;
        const bool is_rowwise = s.rule.algorithm == ROWWISE_ADAGRAD, fits = s.elements <= stretch;
        float distance = s.rule.lr;
        Columns c;
        if (IS_JOINED ? __any_sync(WHOLE_WARP, is_rowwise) : is_rowwise) {
            // No column can move until the whole gradient is known, so a wide row sums it twice.
            const u64 summed = is_rowwise ? elements : 0;
            float* state = global<float>(row_at(s.v, row));
            float sum = summed && lane == 0 ? *state : 0, squares = 0;
#pragma unroll 1
            for (u64 first = lane; first < summed; first += stretch) {
                c = read_columns(s, parts, leader, row, first, lanes, fits || s.rule.weight_decay != 0);
#pragma unroll
                for (int i = 0; i < LOADS; ++i) squares += c.g[i] * c.g[i];
            }
            for (u32 apart = lanes / 2; apart; apart /= 2) squares += __shfl_xor_sync(WHOLE_WARP, squares, apart);
            sum = __shfl_sync(WHOLE_WARP, sum, 0, lanes) + squares / s.elements;
            if (summed && lane == 0) *state = sum;
            if (summed) distance /= sqrtf(sum) + s.rule.eps;
        }
#pragma unroll 1
        for (u64 first = lane; first < elements; first += stretch) {
            if (!(is_rowwise && fits)) c = read_columns(s, parts, leader, row, first, lanes, true);
            write_columns(s, c, row, first, lanes, distance);
        }
    }
}

KERNEL step_apply(const Step s) { apply_rows<false>(s, nullptr); }

KERNEL step_apply_parts(const Parts parts) {
    const Step* steps = global<const Step>(parts.parameters);
    apply_rows<true>(steps[0], steps);
}
