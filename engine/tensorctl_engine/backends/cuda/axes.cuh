// A layout, as `kernels.py` packs it. Lengths and strides count elements.
struct Axes {
    long long rank, offset, length[32], stride[32];
};

// The cell of the element that comes `index`th when the last axis moves fastest.
__device__ inline long long cell_of(const Axes& axes, long long index) {
    long long cell = axes.offset;
    for (int axis = axes.rank - 1; axis > 0; --axis) {
        const long long outer = index / axes.length[axis];
        cell += (index - outer * axes.length[axis]) * axes.stride[axis];
        index = outer;
    }
    return cell + index * axes.stride[0];
}
