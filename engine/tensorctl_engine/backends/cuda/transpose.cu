// Copies between two layouts whose innermost axes differ. Each block of 32 x 8 threads moves one
// tile through shared memory, reading along the source's axis and writing along the target's.
// `source.py` defines Word and TILE.

// One of the two axes of a tile.
struct Side {
    long long length, from_stride, to_stride;
};

// `from_tiles` and `to_tiles` give each tile's corner. Their last two axes step along `read` and
// along `written`, and the others are the batch.
extern "C" __global__ void transpose(Word* __restrict__ to, const Word* __restrict__ from,
                                     Axes to_tiles, Axes from_tiles, Side read, Side written) {
    // The extra column puts the cells of one column in different banks.
    __shared__ Word tile[TILE][TILE + 1];
    const unsigned int reads = from_tiles.length[from_tiles.rank - 2];
    const unsigned int writes = from_tiles.length[from_tiles.rank - 1];
    const long long read_left = read.length - (long long)(blockIdx.x / writes % reads) * TILE;
    const long long written_left = written.length - (long long)(blockIdx.x % writes) * TILE;
    from += cell_of(from_tiles, blockIdx.x);
    to += cell_of(to_tiles, blockIdx.x);

#pragma unroll
    for (int row = 0; row < TILE; row += 8) {
#pragma unroll
        for (int column = 0; column < TILE; column += 32) {
            const int w = row + threadIdx.y, r = column + threadIdx.x;
            if (r < read_left && w < written_left)
                tile[w][r] = from[r * read.from_stride + w * written.from_stride];
        }
    }
    __syncthreads();
#pragma unroll
    for (int row = 0; row < TILE; row += 8) {
#pragma unroll
        for (int column = 0; column < TILE; column += 32) {
            const int r = row + threadIdx.y, w = column + threadIdx.x;
            if (r < read_left && w < written_left)
                to[r * read.to_stride + w * written.to_stride] = tile[w][r];
        }
    }
}
