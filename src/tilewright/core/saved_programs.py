"""The operations that programs saved by `torch.export` call, with their arguments in order. This is a stored format.

A new argument goes at the end, after a `|`, which makes it optional. A released forward operation gets a line here.
"""

# They pass these fields by other names.
SAVED_AS = {"preact": "pre", "keep_preact": "keep_pre", "needs_grad": "wanted"}

ARGUMENTS = {
    "activated_matmul": (
        "a b bias dtype out_dtype split_k backend activation keep_preact | transposed extra_names extra_numbers extras"
    ),
    "attention": (
        "q k v bias sinks slopes mask keep key_start key_end q_offsets cu_q cu_k seed scale left right q_offset "
        "block softcap dropout tile accumulator saved_dtype out_dtype deterministic backend | extra_names "
        "extra_numbers extras score_mod mask_mod for_backward"
    ),
    "attention_indexed": "q k v indices sinks scale block causal deterministic backend | for_backward",
    "attention_paged": (
        "q k v page_table key_lengths cu_q sinks slopes key_start key_end scale left right q_offset block softcap "
        "dropout tile accumulator saved_dtype out_dtype backend"
    ),
    "causal_conv": "x weight bias initial_state offsets silu return_state backend",
    "clamped_gate": "preact alpha limit backend",
    "combine": "values weights rows offsets backend",
    "distillation": (
        "x target weight bias teacher_x teacher_weight teacher_bias beta scale softcap teacher_scale teacher_softcap "
        "summed backend needs_grad"
    ),
    "distributed_attention": (
        "q k v sinks out_dtype scale left right softcap tile accumulator saved_dtype deterministic backend "
        "strategy group_name"
    ),
    "fp8_linear": (
        "weight x bias offsets values scales kept_values kept_scales activation keep_preact dtype out_dtype "
        "backend | extra_names extra_numbers extras"
    ),
    "fp8_quantize": "x offsets needs_grad backend | row_factors column_factors",
    "gated": "gate up activation backend",
    "gated_mlp": (
        "x gate up down activation keep_preact backend | fp8 values scales kept_values kept_scales extra_names "
        "extra_numbers extras"
    ),
    "grouped_linear": "x weight offsets bias activation keep_preact out_dtype backend",
    "grouped_weight_grad": "x grad_output offsets out_dtype backend",
    "grouped_weight_grad_into": "x grad_output offsets out dtype accumulate backend",
    "indices_as_mask": "q k v indices scale block causal deterministic backend",
    "layer_norm": "x weight bias residual out_dtype eps offset centred backend",
    "linear": (
        "weight x bias offsets values scales kept_values kept_scales activation keep_preact out_dtype backend "
        "| extra_names extra_numbers extras"
    ),
    "matmul": "a b bias dtype out_dtype split_k backend | transposed extra_names extra_numbers extras",
    "matmul_into": (
        "a b bias out activation dtype accumulate split_k backend | transposed extra_names extra_numbers extras"
    ),
    "moe": (
        "x ids weights offsets tokens rows up down up_bias down_bias activation keep_preact backend | fp8 "
        "extra_names extra_numbers extras up_scales down_scales block only_preact"
    ),
    "recurrence": "q k v log_decay beta initial_state offsets scale normalize return_state backend | keeps",
    "rms_norm": (
        "x weight residual cos sin out_dtype normalise eps offset pairs interleaved backend | gate gate_activation"
    ),
    "rope": "x weight residual cos sin out_dtype normalise eps offset pairs interleaved backend",
    "route": "ids experts | backend",
    "sparse_product": "a b keep block nnz name transpose backend | tables cuts",
    "sparse_softmax": (
        "values first_bias second_bias third_bias keep mask key_mask q_offsets scale causal q_offset backend | "
        "tables cuts"
    ),
    "sparse_tables": "keep block nnz",
    "spread": "x tokens rows offsets backend",
    "summed_loss": (
        "x target weight bias ignore_index scale softcap label_smoothing backend z_loss needs_grad | token_weights"
    ),
    "token_statistics": (
        "x target weight bias ignore_index scale softcap label_smoothing backend with_entropy "
        "| scales smoothing_weights"
    ),
}
