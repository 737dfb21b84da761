"""The lane IR, to which a graph is lowered, and the vector machine that executes it.

A lane is one environment or one sample, as in SIMD. Every tensor operation is unrolled into scalar
instructions that all lanes execute together, and runs of instructions are fused into loops over the
lanes. Intermediate values therefore stay in the CPU's cache, and nothing is dispatched per tensor.

`lowering` translates a graph into the instructions of `ir`, with the rules in `elementwise`,
`primitives` and `decompositions`, while `indexing` tracks where each element is. `schedule` groups
the instructions into fused loops, and `dense_layers` simplifies those. `operations.h` says what
each instruction computes.

On the CPU, `machine.cpp` interprets them, with the matrix products in `products.h` and `tiles.h`,
and `library` builds and loads it. For a GPU, `threads` changes the choice of lanes and primitives.
"""
