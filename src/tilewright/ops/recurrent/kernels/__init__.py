"""The recurrence in chunks, in plain Triton. docs/linear-attention.md derives it.

Each token *writes* to the state along `beta k`, and *reads* from it along `q` and, under the delta rule, along `k`. In
a chunk that starts from the state `S`, with a row for each token:

    P = Q W'  on and below the diagonal       A = K W'  below it       T = inverse(I + A)
    E = T (V - K S)                           O = Q S + P E            S <- S + W' E

`W` holds the `beta k`, and each product also carries the decay between its two places. Without the delta rule, E is V.

    prepare     For all chunks at once: P, T, and the decays from a chunk's start and to its end
    scan        Chunk after chunk: the last line above, and its transpose for the backward pass
    gradients   For all chunks at once again: the gradients of q, k and the gates
    step        Sequences of one token, which need no chunk
    decay       What differs between a decay for each head and one for each channel
"""
