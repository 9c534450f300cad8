"""The `trainer` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from envlib.config.fields import AnyCase, Device, Dtype, Listed, Section, first_gpu

Algorithm = Literal["grpo", "rloo", "dr_grpo", "gspo", "cispo"]
Aggregation = Literal["token", "episode", "constant"]
Estimator = Literal["k1", "k2", "k3"]
ImportanceSampling = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask", "none"]
Beta = Annotated[float, Field(ge=0, lt=1)]

_ALGORITHM_DEFAULTS: dict[str, dict[str, Any]] = {
    "dr_grpo": {"aggregation": "constant"},
    "gspo": {"aggregation": "episode", "clip_low": 3e-4, "clip_high": 4e-4},
    "cispo": {"clip_low": 1.0, "clip_high": 4.0},
}


class TrainerConfig(Section):
    """The `trainer` section: the RL objective, the optimizer, memory use, parallelism and checkpoints."""

    steps: int = Field(
        100, ge=1, description="The number of steps. Each step trains on one batch and publishes new weights."
    )
    groups_per_step: int = Field(
        8,
        ge=1,
        description="The number of groups in a batch. If a task gives several groups, they count as one, and "
        "the same step trains on all of them.",
    )
    max_tasks_per_step: int | None = Field(
        None,
        ge=1,
        description="The most tasks that a step tries in order to fill its batch. It then trains on the "
        "groups that it has, or ends the run if it has none. Default: 16 times `groups_per_step`.",
    )
    algorithm: Annotated[Algorithm, AnyCase] = Field(
        "grpo",
        description="`grpo`, `rloo`, `dr_grpo`, `gspo` or `cispo`. The last three set different defaults for "
        "[aggregation and clipping](architecture.md#objectives).",
    )
    loss: str | None = Field(
        None,
        description="[Your own loss](algorithms.md#your-own-loss) in place of the algorithm's, as "
        "`FILE.py:name` or `module:name`.",
    )
    advantage: str | None = Field(
        None,
        description="[Your own advantage function](algorithms.md#your-own-advantages) in place of the "
        "algorithm's, written in the same way.",
    )
    importance_sampling: Annotated[ImportanceSampling, AnyCase] = Field(
        "token_truncate",
        description="The [off-policy correction](algorithms.md#importance-sampling): `token_truncate`, "
        "`token_mask`, `sequence_truncate`, `sequence_mask` or `none`.",
    )
    importance_low: float = Field(0.0, ge=0, le=1, description="The lower bound of that correction's ratio.")
    importance_high: float = Field(2.0, ge=1, description="The upper bound of that ratio.")
    turn_discount: float = Field(
        1.0,
        ge=0,
        le=1,
        description="The discount per turn with which a turn gets credit for later "
        "[turn rewards](rewards.md#rewards-for-single-turns).",
    )
    aggregation: Annotated[Aggregation, AnyCase] = Field(
        "token",
        description="How token losses are averaged. `token` averages over all tokens. `episode` averages "
        "each episode's mean. `constant` averages each episode's sum divided by `aggregation_constant`.",
    )
    aggregation_constant: float = Field(
        1024.0, gt=0, description="The divisor for `constant`, such as the maximum completion length."
    )
    updates_per_step: int = Field(
        1,
        ge=1,
        description="The number of optimizer updates that a batch is split into. Clipping has no effect on "
        "the first update.",
    )
    clip_low: float = Field(0.2, ge=0, le=1, description="The importance ratio's lower clip is 1 minus this.")
    clip_high: float = Field(0.2, ge=0, description="The importance ratio's upper clip is 1 plus this.")
    kl_coef: float = Field(
        0.0, ge=0, description="The weight of the KL penalty to the initial model. 0 loads no reference."
    )
    kl_estimator: Annotated[Estimator, AnyCase] = Field(
        "k3", description="The estimator of the KL penalty: `k1`, `k2` or `k3`."
    )
    learning_rate: float = Field(1e-6, ge=0, description="The peak learning rate of AdamW.")
    warmup_steps: int = Field(0, ge=0, description="The number of learning rate warmup steps.")
    lr_decay: Annotated[Literal["constant", "linear", "cosine"], AnyCase] = Field(
        "constant", description="The learning rate schedule after warmup: `constant`, `linear` or `cosine`."
    )
    lr_floor: float = Field(
        0.0, ge=0, le=1, description="The fraction of `learning_rate` that the decay reaches after `steps`."
    )
    optimizer: Annotated[Literal["adamw", "adamw_8bit", "paged_adamw_8bit"], AnyCase] = Field(
        "adamw",
        description="`adamw`, `adamw_8bit` or `paged_adamw_8bit`. The 8-bit optimizers need the `[8bit]` "
        "extra. The paged one moves its state to host memory when the GPU is full.",
    )
    betas: tuple[Beta, Beta] = Field((0.9, 0.999), description="AdamW's two beta coefficients.")
    weight_decay: float = Field(0.0, ge=0, description="AdamW's weight decay. It applies to matrices only.")
    max_grad_norm: float = Field(1.0, gt=0, description="The gradient is clipped to this norm.")
    micro_batch_tokens: int | None = Field(
        None,
        ge=1,
        description="The number of tokens whose activations are in memory at once. A shared prefix counts "
        "once, and longer samples are processed in chunks. Default: 2,048 on a CPU and 16,384 on a GPU.",
    )
    prefix_tree: bool = Field(
        True, description="Compute shared prefixes once. `false` pads samples: the same result, but slower."
    )
    gradient_checkpointing: bool = Field(
        False, description="Recompute each layer's activations in the backward pass, to save memory."
    )
    checkpointed_layers: int | None = Field(
        None, ge=1, description="Apply `gradient_checkpointing` to the first N layers only. Default: all."
    )
    compile: bool | None = Field(
        None,
        description="Use `torch.compile` on the layers and the LM head. Default: true on a GPU, for a dense "
        "model without tensor parallelism.",
    )
    ranks: int = Field(
        1,
        ge=1,
        le=1024,
        description="The number of trainer processes that `distaff run` starts, on consecutive GPUs from "
        "`device`. They shard the model with FSDP2. Under `torchrun`, the world size overrides this key.",
    )
    tensor_parallel: int = Field(
        1,
        ge=1,
        description="The number of ranks that split each layer (tensor parallelism) and the tokens between "
        "layers (sequence parallelism). It must divide `ranks`.",
    )
    bucket_mib: int = Field(
        256,
        ge=1,
        le=2**16,
        description="The MiB that a rank may use beyond its shard to load, publish or save weights.",
    )
    routing_replay: bool = Field(
        False,
        description="For a mixture-of-experts model, train on the experts that the inference server routed "
        "each token to.",
    )
    lora_rank: int = Field(
        0, ge=0, le=512, description="Train a LoRA adapter of this rank. 0 trains all weights."
    )
    lora_alpha: float = Field(32.0, gt=0, description="LoRA's output is scaled by this divided by its rank.")
    lora_targets: Annotated[list[str], Listed] = Field(
        [],
        description="The linear layers to adapt, such as `[q_proj, v_proj]`. Default: all except the LM head "
        "and expert routers.",
    )
    load_in_4bit: bool = Field(
        False,
        description="With LoRA, hold the frozen linear layers in [4 bits](checkpoints.md#4-bit-loading), as "
        "QLoRA does. The inference servers get the same rounded weights.",
    )
    max_logprob_gap: float | None = Field(
        None,
        gt=0,
        description="The train/inference log-probability mismatch above which a server is taken to have the "
        "wrong weights. Default: four times the first measurement, clamped to between 0.001 and 0.02 in "
        "fp32, and between 0.1 and 0.3 otherwise.",
    )
    device: Device = "auto"
    dtype: Dtype = Field(
        "auto",
        description="The compute dtype. `auto` is `bfloat16` on a GPU that supports it. Trained weights are "
        "kept in fp32.",
    )
    eval_every: int = Field(
        20, ge=1, description="Steps between evaluations. A run also evaluates at its start and end."
    )
    eval_staleness: int = Field(
        0,
        ge=0,
        description="In an asynchronous run, training goes on during an evaluation for up to this many "
        "[weight updates](evaluation.md#evaluating-without-a-pause). With 0, training waits.",
    )
    best_metric: str | None = Field(
        None,
        min_length=1,
        description="Also keep [the best checkpoint](evaluation.md#the-best-checkpoint) by this held-out "
        "metric, such as `reward`, `pass@4` or `eval/ENV/reward`.",
    )
    best_mode: Annotated[Literal["max", "min"], AnyCase] = Field(
        "max",
        description="Whether that metric is best at its `max` or its `min`. A loss defaults to `min`.",
    )
    checkpoint_every: int = Field(
        20, ge=1, description="Steps between checkpoints. The last step is also saved."
    )
    keep_checkpoints: int = Field(2, ge=1, description="The number of checkpoints kept on disk.")

    @model_validator(mode="before")
    @classmethod
    def _algorithm_defaults(cls, values: Any) -> Any:
        """Fill in the defaults that depend on the algorithm, or on the metric of the best checkpoint."""
        if not isinstance(values, dict):
            return values
        of_metric = {"best_mode": "min"} if str(values.get("best_metric")).endswith("loss") else {}
        return _ALGORITHM_DEFAULTS.get(str(values.get("algorithm")).lower(), {}) | of_metric | values

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.importance_sampling == "none" and (self.importance_low, self.importance_high) != (0, 2):
            raise ValueError(
                "importance_low and importance_high have no effect with `importance_sampling: none`"
            )
        if self.best_mode != "max" and not self.best_metric:
            raise ValueError("best_mode needs best_metric")
        if self.best_metric and self.eval_staleness:
            raise ValueError("best_metric needs evaluations of one checkpoint each. Set eval_staleness to 0")
        if self.eval_staleness >= self.eval_every:
            raise ValueError(f"eval_staleness must be less than eval_every ({self.eval_every})")
        if self.ranks % self.tensor_parallel:
            raise ValueError(f"tensor_parallel must divide ranks ({self.ranks})")
        if self.ranks > 1 and self.optimizer != "adamw":
            raise ValueError("an 8-bit optimizer needs `ranks: 1`. Use `adamw`, which several ranks shard")
        if self.tensor_parallel > 1 and not self.prefix_tree:
            raise ValueError("tensor_parallel needs `prefix_tree: true`. `ranks` alone does not")
        if self.load_in_4bit and not self.lora_rank:
            raise ValueError("4-bit weights cannot be trained, so load_in_4bit needs a `lora_rank`")
        if self.load_in_4bit and self.tensor_parallel > 1:
            raise ValueError("4-bit layers cannot be split. Remove tensor_parallel or load_in_4bit")
        if self.checkpointed_layers and not self.gradient_checkpointing:
            raise ValueError("checkpointed_layers needs `gradient_checkpointing: true`")
        if self.max_tasks_per_step is not None and self.max_tasks_per_step < self.groups_per_step:
            raise ValueError(f"max_tasks_per_step must be at least groups_per_step ({self.groups_per_step})")
        if self.updates_per_step > self.groups_per_step:
            raise ValueError(f"updates_per_step must be at most groups_per_step ({self.groups_per_step})")
        return self

    def user_functions(self) -> dict[str, str]:
        """Return the import paths of the user's own loss and advantage function, by their keys."""
        return {key: path for key in ("loss", "advantage") if (path := getattr(self, key)) is not None}

    def compiles(self, gpu: bool, tree: bool, experts: bool) -> bool:
        """Return whether the trainer uses `torch.compile`.

        The arguments say whether it runs on a GPU, uses the prefix tree, and trains a mixture-of-experts
        model.
        """
        by_default = gpu and tree and self.tensor_parallel == 1 and not experts
        return by_default if self.compile is None else self.compile

    def gpus(self) -> range:
        """Return the GPU indices that the ranks use on a machine that has GPUs."""
        first = first_gpu(self.device)
        return range(first, first + self.ranks * (self.device != "cpu"))
