// The fields of `Summary` in one pass. Each thread strides over the tensor and writes its own
// record, and `merge` then folds the records. `source.py` defines Part, the carrier of a real
// element; PARTS, which is 2 for complex numbers; Wide, with its LOWEST and HIGHEST; and INEXACT.

#define NO_POSITION 0x7fffffffffffffffLL

struct Summary {
    long long finite, nan, inf, zeros;
    Wide low, high;
    double total, squares;
    long long first_nonfinite;  // counted in C order
};

struct alignas(sizeof(Part) * PARTS) Element {
    Part part[PARTS];
};
constexpr int PER_LOAD = 16 / sizeof(Element);
struct alignas(16) Load {
    Element element[PER_LOAD];
};

__device__ inline Summary of_nothing() {
    return {0, 0, 0, 0, HIGHEST, LOWEST, 0.0, 0.0, NO_POSITION};
}

__device__ inline void add(Summary& found, Element element, long long index, const Axes& positions,
                           Wide center, double scale) {
    Wide value = widen_element(element.part[0]);
#if INEXACT
    const double last = widen_element(element.part[PARTS - 1]);
    if (!isfinite(value) || !isfinite(last)) {
        const bool is_nan = isnan(value) || isnan(last);
        found.nan += is_nan;
        found.inf += !is_nan;
        found.first_nonfinite = min(found.first_nonfinite, cell_of(positions, index));
        return;
    }
    if (PARTS == 2) value = fmin(hypot(value, last), 1.7976931348623157e308);
    const double term = value * scale - center * scale;
#else
    const unsigned long long distance = (unsigned long long)value - (unsigned long long)center;
    const double term = value < center ? (double)(0 - distance) * -scale : (double)distance * scale;
#endif
    found.finite += 1;
    found.zeros += value == 0;
    found.low = min(found.low, value);
    found.high = max(found.high, value);
    found.total += term;
    found.squares += term * term;
}

// The elements from `head` on make `loads` aligned runs of 16 bytes. Any others, which is all of
// them where there are gaps, are read one at a time.
extern "C" __global__ void summarise(Summary* records, const Element* __restrict__ memory,
                                     Axes cells, Axes positions, long long size, long long head,
                                     long long loads, Wide center, double scale) {
    const long long thread = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    const long long threads = (long long)gridDim.x * blockDim.x;
    Summary found = of_nothing();
    const Load* runs = (const Load*)(memory + cells.offset + head);
    for (long long at = thread; at < loads; at += threads) {
        const Load run = runs[at];
#pragma unroll
        for (int lane = 0; lane < PER_LOAD; ++lane)
            add(found, run.element[lane], head + at * PER_LOAD + lane, positions, center, scale);
    }
    for (long long at = thread; at < size - loads * PER_LOAD; at += threads) {
        const long long index = at < head ? at : at + loads * PER_LOAD;
        add(found, memory[cell_of(cells, index)], index, positions, center, scale);
    }
    records[thread] = found;
}

// Folds `count` records into the first `kept` of them.
extern "C" __global__ void merge(Summary* records, long long count, long long kept) {
    const long long thread = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (thread >= kept) return;
    Summary found = records[thread];
    for (long long at = thread + kept; at < count; at += kept) {
        const Summary other = records[at];
        found.finite += other.finite;
        found.nan += other.nan;
        found.inf += other.inf;
        found.zeros += other.zeros;
        found.low = min(found.low, other.low);
        found.high = max(found.high, other.high);
        found.total += other.total;
        found.squares += other.squares;
        found.first_nonfinite = min(found.first_nonfinite, other.first_nonfinite);
    }
    records[thread] = found;
}
