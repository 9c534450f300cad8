"""The checks, most important first.

Each time limit is about twice the expected time. A correctness check mostly compiles: about 40 s for a layer
and the LM head, the same again at the second sequence length, and then FlexAttention's kernels.
"""

from gpu_check.context import Check

MACHINE = Check("machine", "gpu_check.machine:describe", 90)
WARM_UP = Check("warm_up", "gpu_check.checks.speed:warm_up", 240)

CHECKS = [
    Check("tree_gradient", "gpu_check.checks.gradients:eager", 240),
    Check("tree_gradient_compiled_bf16", "gpu_check.checks.gradients:compiled_bf16", 240),
    Check("tree_gradient_compiled_fp32", "gpu_check.checks.gradients:compiled_fp32", 240),
    Check("run_kill_resume", "gpu_check.checks.whole_run:kill_and_resume", 300),
    Check("chunked_backward", "gpu_check.checks.gradients:chunked", 240),
    Check("routing_replay", "gpu_check.checks.routing:replay", 180),
    Check("lora", "gpu_check.checks.lora:adapter_gradient", 240),
    Check("hybrid_linear_attention", "gpu_check.checks.architectures:linear_attention", 300),
    Check("attention_sinks", "gpu_check.checks.architectures:sinks", 240),
    Check("fsdp_one_rank", "gpu_check.checks.fsdp:one_rank", 240),
    Check("fsdp_two_ranks", "gpu_check.checks.fsdp:two_ranks", 240),
    Check("hybrid_mamba", "gpu_check.checks.architectures:mamba", 300),
    Check("soft_caps", "gpu_check.checks.architectures:soft_caps", 240),
    Check("gpu_tests", "gpu_check.checks.marked_tests:run", 150),
    Check("tree_speed", "gpu_check.checks.speed:tree_against_padded", 180, timed=True),
    Check("utilization", "gpu_check.checks.speed:utilization", 120, timed=True),
    Check("weight_update", "gpu_check.checks.weight_update:measure", 180, timed=True),
    Check("versus_trl", "gpu_check.checks.trl_comparison:compare", 180, timed=True),
]
