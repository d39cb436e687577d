"""Users' functions of scalars, FlexAttention's `score_mod` and `mask_mod`, as programs that every backend runs."""
